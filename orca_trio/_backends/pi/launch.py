"""From a run's options to Pi's flags and the extension's settings, or to a refusal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..._values.json_schemas import map_schemas, put_in_words
from ..._wire.program import shipped_text
from ...adapter import (
    Bounds,
    RunOptions,
    ToolKind,
    UnsupportedFeature,
    listed,
    tools_of_kind,
    write_private,
)

_EXTENSIONS = ("extension.mjs", "provider.mjs")
_IMPORTED = "servers.mjs"
ANSWER_TOOL = "StructuredOutput"
QUESTION_TOOL = "ask_user"
TOOL_KINDS: Mapping[str, ToolKind] = {
    **dict.fromkeys(("bash", "powershell"), "shell"),
    **dict.fromkeys(("edit", "write"), "edit"),
    **dict.fromkeys(("read", "grep", "find", "ls"), "read"),
}

_EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
_READING_TOOLS = tools_of_kind(TOOL_KINDS, "read")
_DISPATCHING_TOOLS = ("codemode", "tool_search")  # in code mode, Pi offers no other way to read
_TAKEN_NAMES = {*TOOL_KINDS, ANSWER_TOOL, QUESTION_TOOL}
_ANSWER_RULE = f"When your work is done, give your final answer by calling {ANSWER_TOOL}, alone."
_QUESTION_SCHEMA = {
    "type": "object",
    "properties": {
        "question": {"type": "string"},
        "options": {"type": "array", "items": {"type": "string"}, "description": "Likely answers"},
    },
    "required": ["question"],
}


def copy_extensions(folder: Path) -> list[str]:
    """Put ours where no command can change them, since Pi reads them again for each session."""
    write_private(folder / _IMPORTED, shipped_text(__package__, _IMPORTED))
    return [write_private(folder / name, shipped_text(__package__, name)) for name in _EXTENSIONS]


def arguments(options: RunOptions, extensions: Iterable[str]) -> list[str]:
    """Pi's flags. Unlike its commands, they outlast `new_session` and change no user's settings."""
    flags = ["--mode", "rpc"]
    for extension in extensions:
        flags += ["--extension", str(extension)]
    flags.append("--approve" if options.trust_project else "--no-approve")
    if options.model is not None:
        flags += ["--model", options.model]
    if options.effort is not None:
        if options.effort not in _EFFORTS:  # Pi would only warn
            raise UnsupportedFeature("effort", f"Pi's levels are {', '.join(_EFFORTS)}")
        flags += ["--thinking", options.effort]
    return flags


def turn_settings(options: RunOptions, bounds: Bounds, shell: Path) -> dict[str, Any]:
    """What the extension is to offer, add and guard during one turn.

    `added` names tools to turn on. `permitted` names all that may run, or is None if any may.
    With `gated`, each call waits for our verdict, and with a `shell`, commands run in it.
    With `capped`, each model request waits for our verdict too.
    """
    tools = _our_tools(options)
    added, permitted = [tool["name"] for tool in tools], None
    if bounds.read_only:
        added = [*_READING_TOOLS, *added]
        permitted = [*added, *_DISPATCHING_TOOLS, *(["bash"] if bounds.has_shell else [])]
    answer_rule = _ANSWER_RULE if options.schema else None
    instructions = (bounds.instructions, options.system_prompt, answer_rule)
    return {
        "tools": tools,
        "added": added,
        "permitted": permitted,
        "gated": bounds.confined or options.approvals,
        "capped": options.limits.requests is not None,
        "shell": str(shell) if bounds.confined and bounds.has_shell else None,
        "instructions": "\n\n".join(filter(None, instructions)),
    }


def require_capable_model(options: RunOptions, report: Mapping[str, Any]) -> None:
    """Refuse what Pi would quietly leave out for the model that it has chosen."""
    if not (inputs := listed(report.get("inputs"))):
        return  # it has no model, and the prompt's failure will say why
    model = report.get("model")
    if options.images and "image" not in inputs:
        raise UnsupportedFeature("images", f"Pi lists {model} as a model that takes no images")
    if options.images and report.get("blocksImages"):
        raise UnsupportedFeature("images", "Pi's setting images.blockImages withholds them")
    if options.effort not in (None, nearest := report.get("effort")):
        reason = f"{model} has no level {options.effort!r} in Pi; the nearest is {nearest!r}"
        raise UnsupportedFeature("effort", reason)


def require_offered_tools(settings: Mapping[str, Any], report: Mapping[str, Any]) -> None:
    """Refuse a turn whose tools Pi has filtered out."""
    for name in (tool["name"] for tool in settings["tools"]):
        if name not in listed(report.get("tools")):
            feature = {ANSWER_TOOL: "schema", QUESTION_TOOL: "on_question"}.get(name, "tools")
            reason = f"Pi withholds the tool {name!r}; let it past the tool flags in extra_args"
            raise UnsupportedFeature(feature, reason)


def _our_tools(options: RunOptions) -> list[dict[str, Any]]:
    if taken := sorted(_TAKEN_NAMES.intersection(tool.name for tool in options.tools)):
        reason = f"a tool named {taken[0]!r} would replace the one that Pi has; rename the function"
        raise UnsupportedFeature("tools", reason)
    tools = [_tool(tool.name, tool.description, tool.input_schema) for tool in options.tools]
    if options.questions:
        description = "Ask the user a question, and wait for the answer."
        tools.append(_tool(QUESTION_TOOL, description, _QUESTION_SCHEMA))
    if options.schema is not None:
        description = "Give your final answer. This ends your turn."
        tools.append(_tool(ANSWER_TOOL, description, options.schema.json_schema, final=True))
    return tools


def _tool(
    name: str, description: str, parameters: Mapping[str, Any], *, final: bool = False
) -> dict[str, Any]:
    # Pi checks formats itself, and more narrowly than their types: it refuses a time with no zone.
    parameters = map_schemas(parameters, lambda node: put_in_words(node, ["format"]))
    return {"name": name, "description": description, "parameters": parameters, "final": final}
