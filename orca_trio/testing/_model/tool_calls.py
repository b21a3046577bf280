"""Turns a step into a call of the tool that the asking CLI has for it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, assert_never

import attrs

from .._steps import Answer, Ask, CallTool, Delegate, Say, Shell, ToolStep, WriteFile
from .reply import ModelCall
from .request import (
    ModelRequest,
    ModelTurn,
    OfferedTool,
    api_of,
    deferred_tools,
    items_of,
    offered_tools,
    read_history,
)
from .scripts import UNSCRIPTED_CALL


@attrs.frozen
class _ToolNames:
    """What one CLI calls its tools, and the parameters of the one that writes files."""

    shell: str
    write: str
    delegate: str
    ask: str
    path: str = "path"
    content: str = "content"


# A name is tried even when it is not on offer, as a disobedient model might try it.
_TOOL_NAMES = {
    "claude": _ToolNames("Bash", "Write", "Agent", "AskUserQuestion", "file_path"),
    "codex": _ToolNames("exec_command", "apply_patch", "spawn_agent", "request_user_input"),
    "opencode": _ToolNames("bash", "write", "task", "question", "filePath"),
    "pi": _ToolNames("bash", "write", "subagent", "ask_user"),
    "gemini": _ToolNames(
        "run_shell_command", "write_file", "invoke_agent", "ask_user", "file_path"
    ),
    "copilot": _ToolNames("bash", "create", "task", "ask_user", content="file_text"),
    "qwen": _ToolNames(
        "run_shell_command", "write_file", "agent", "ask_user_question", "file_path"
    ),
}
_WORKING_FOLDER = re.compile(r"working (?:in the )?directory: (/.*)")
_SPAWN_CALL = "call_spawn_"
_AGENT_ID = re.compile(r'"agent_id":\s*"([^"]+)"')


def content_for(step: ToolStep, request: ModelRequest) -> Say | ModelCall:
    """What acts out a step, or else an unscripted call that has to come before that."""
    content = _content_for(step, request)
    if isinstance(content, ModelCall) and content.name in deferred_tools(request):
        return _through_tool_search(content, request)
    return content


def _through_tool_search(call: ModelCall, request: ModelRequest) -> ModelCall:
    """Qwen Code runs a deferred tool only after the model has looked it up."""
    if any(call_id.startswith(UNSCRIPTED_CALL) for call_id in _last_call_ids(request)):
        return ModelCall("tool_call", {"name": call.name, "arguments": call.input})
    return ModelCall("tool_search", {"query": f"select:{call.name}"}, id_prefix=UNSCRIPTED_CALL)


def _last_call_ids(request: ModelRequest) -> tuple[str, ...]:
    """The calls that the request brings the results of."""
    history = read_history(request.body)
    return history[-1].call_ids if history and isinstance(history[-1], ModelTurn) else ()


def _content_for(step: ToolStep, request: ModelRequest) -> Say | ModelCall:
    cli = _cli(request)
    match step:
        case Shell():
            return _shell(step, _choose(request, "shell", "shell_command"))
        case WriteFile():
            return _write(_with_usable_path(step, request), _choose(request, "write"), cli)
        case CallTool():
            return _call(_resolve(step.name, request), dict(step.input))
        case Answer():
            return _answer(step, request)
        case Delegate():
            return _delegate(step, _choose(request, "delegate", "Task"), cli)
        case Ask():
            return _ask(step, _choose(request, "ask"))
        case _:
            assert_never(step)


def wait_for_subagent(request: ModelRequest) -> ModelCall | None:
    """The second half of a `Delegate` on Codex, whose turn would end without its subagent."""
    call_ids = _last_call_ids(request)
    if not "".join(call_ids).startswith(_SPAWN_CALL):
        return None
    results = [item for item in items_of(request.body) if item.get("call_id") in call_ids]
    if not (spawned := _AGENT_ID.search(str(results[-1].get("output")) if results else "")):
        return None
    arguments = {"targets": [spawned[1]], "timeout_ms": 600_000}
    return _call(_resolve("wait_agent", request), arguments, UNSCRIPTED_CALL)


def _cli(request: ModelRequest) -> str:
    if only_client := {"responses": "codex", "gemini": "gemini"}.get(api_of(request)):
        return only_client
    agent = request.headers.get("user-agent", "").lower()
    # Copilot CLI and Pi both send the user agent of the API's own library.
    unnamed = "copilot" if request.headers.keys() & {"x-interaction-type", "x-initiator"} else "pi"
    return next((cli for cli in ("claude", "opencode", "qwen") if cli in agent), unnamed)


def _choose(request: ModelRequest, job: str, *older_names: str) -> OfferedTool:
    """The tool for a job, which is the name of a field of `_ToolNames`."""
    usual = getattr(_TOOL_NAMES[_cli(request)], job)
    offered = {tool.name: tool for tool in offered_tools(request)}
    candidates = (usual, *(getattr(names, job) for names in _TOOL_NAMES.values()), *older_names)
    return next((offered[name] for name in candidates if name in offered), OfferedTool(usual))


def _resolve(name: str, request: ModelRequest) -> OfferedTool:
    tools = offered_tools(request)
    exact = [tool for tool in tools if name in (tool.name, f"{tool.namespace}__{tool.name}")]
    prefixed = [tool for tool in tools if tool.name.endswith((f"_{name}", f".{name}", f"-{name}"))]
    # The shortest, so that `add` finds `orca_add` and not `orca_bulk_add`.
    return min(exact or prefixed, key=lambda tool: len(tool.name), default=OfferedTool(name))


def _call(tool: OfferedTool, arguments: Any, id_prefix: str = "call_") -> ModelCall:
    return ModelCall(tool.name, arguments, tool.namespace, id_prefix)


def _shell(step: Shell, tool: OfferedTool) -> ModelCall:
    if tool.name == "exec_command":  # would hand back a running command after ten seconds
        return _call(tool, {"cmd": step.command, "yield_time_ms": 30_000})
    described = {"description": "Run a command"} if "description" in tool.parameters else {}
    return _call(tool, {"command": step.command, **described})


def _with_usable_path(step: WriteFile, request: ModelRequest) -> WriteFile:
    """Copilot CLI and Qwen Code refuse a relative path, and tell the model where they work."""
    if _cli(request) in ("copilot", "qwen") and (folder := _WORKING_FOLDER.search(request.text)):
        return attrs.evolve(step, path=Path(folder[1], step.path))
    return step


def _write(step: WriteFile, tool: OfferedTool, cli: str) -> ModelCall:
    if tool.name == "apply_patch":
        patch = _patch(step)
        return _call(tool, {tool.parameters[0]: patch} if tool.parameters else patch)
    declared = (name for name in tool.parameters if "path" in name.lower())
    names = _TOOL_NAMES[cli]
    return _call(tool, {next(declared, names.path): step.path, names.content: step.content})


def _patch(step: WriteFile) -> str:
    lines = step.content.removesuffix("\n").split("\n") if step.content else []
    added = "".join(f"+{line}\n" for line in lines)
    return f"*** Begin Patch\n*** Add File: {step.path}\n{added}*** End Patch\n"


def _answer(step: Answer, request: ModelRequest) -> Say | ModelCall:
    for tool in offered_tools(request):
        if tool.name.lower().replace("_", "").endswith("structuredoutput"):
            has_value = isinstance(step.value, dict) and "value" in step.value
            needs_wrapping = tool.parameters == ("value",) and not has_value
            return _call(tool, {"value": step.value} if needs_wrapping else step.value)
    return Say(json.dumps(step.value))


def _delegate(step: Delegate, tool: OfferedTool, cli: str) -> ModelCall:
    if tool.name == "spawn_agent":
        return _call(tool, {"message": step.prompt}, _SPAWN_CALL)
    if cli == "gemini":
        return _call(tool, {"agent_name": "generalist", "prompt": step.prompt})
    task = {"description": "Subtask", "prompt": step.prompt}
    if cli == "copilot":
        return _call(tool, {**task, "name": "subtask", "agent_type": "general-purpose"})
    kind = "general" if tool.name == "task" else "general-purpose"
    foreground = {"run_in_background": False} if cli == "qwen" else {}
    return _call(tool, {**task, "subagent_type": kind, **foreground})


def _ask(step: Ask, tool: OfferedTool) -> ModelCall:
    if tool.name == "ask_user":
        return _call(tool, {"question": step.question, "options": list(step.options)})
    options = [{"label": label, "description": label} for label in step.options]
    question: dict[str, Any] = {"question": step.question, "header": "Question", "options": options}
    if tool.name == "AskUserQuestion":
        question["multiSelect"] = False
    elif tool.name == "request_user_input":
        question["id"] = "question"
    return _call(tool, {"questions": [question]})
