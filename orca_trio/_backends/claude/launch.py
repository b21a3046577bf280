"""What a Claude process is started with, and whether any of that has changed since.

CLAUDE.md, skills and the state of git are not part of it, since `/clear` reads those again.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..._wire.mcp import SERVER_NAME
from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import RunOptions, ToolKind, UnsupportedFeature, tools_of_kind

PYTHON_TOOL_PREFIX = f"mcp__{SERVER_NAME}__"
QUESTION_TOOL = "AskUserQuestion"
TOOL_KINDS: Mapping[str, ToolKind] = {
    **dict.fromkeys(("Bash", "PowerShell"), "shell"),
    **dict.fromkeys(("Edit", "MultiEdit", "Write", "NotebookEdit"), "edit"),
    **dict.fromkeys(("Read", "Glob", "Grep"), "read"),
    **dict.fromkeys(("WebFetch", "WebSearch"), "web"),
    **dict.fromkeys(("Agent", "Task"), "agent"),
}

ENVIRONMENT = {
    "CLAUDECODE": None,  # inherited from a Claude that runs the host, it would refuse to nest
    # Work that outlives its turn would start turns of its own, which nobody asked for.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_DISABLE_CRON": "1",
    "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1",
}

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_ACTING_TOOLS = "|".join(tools_of_kind(TOOL_KINDS, "shell", "edit"))
_READING_TOOLS = ",".join(tools_of_kind(TOOL_KINDS, "read"))
_TOOLS_THAT_OUTLAST_A_TURN = (
    *("Monitor", "ScheduleWakeup", "Workflow"),  # these start turns later
    *("ListAgents", "SendMessage"),  # these start turns in other runs' processes
    *("EnterPlanMode", "EnterWorktree"),  # these change `access` and `cwd`, even past a `/clear`
)
_PROTOCOL = (
    "--print",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    "--permission-prompt-tool=stdio",
    f"--disallowedTools={','.join(_TOOLS_THAT_OUTLAST_A_TURN)}",
)
_ACCESS = {
    "read-only": (
        "--permission-mode=acceptEdits",  # there is nothing to edit with; it overrides `plan`
        f"--tools={_READING_TOOLS},{QUESTION_TOOL}",
        "--allowedTools=Read",
        # Hooks and MCP servers run commands. Ignoring the project's settings would stop them too,
        # but would also lose its CLAUDE.md and its deny rules.
        "--strict-mcp-config",
        '--settings={"disableAllHooks":true}',
    ),
    "write": ("--permission-mode=acceptEdits", "--allowedTools=Bash,Read"),
    "full": ("--permission-mode=bypassPermissions",),
}

_HOLD_SCHEMAS = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "anyOf", "allOf"}
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_PLAIN = frozenset(
    {
        *("$ref", "type", "enum", "const", "required", "title", "description", "default"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
        *("minProperties", "maxProperties"),
    }
)

_IN_A_CLAUDE_FOLDER = ("settings.json", "settings.local.json", "agents", "output-styles")
_MANAGED = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))


def arguments(options: RunOptions) -> list[str]:
    """Claude's flags for these options. Raises `UnsupportedFeature` for an unknown effort."""
    if options.effort not in (None, *_EFFORTS):
        raise UnsupportedFeature("effort", f"Claude's levels are {', '.join(_EFFORTS)}")
    values = {"--model": options.model, "--effort": options.effort, "--resume": options.resume}
    flags = [*_PROTOCOL, *_ACCESS[options.access]]
    flags += [f"{flag}={value}" for flag, value in values.items() if value is not None]
    if options.fork:
        flags.append("--fork-session")
    if options.resume is not None and options.system_prompt is not None:
        flags.append("--system-prompt-snapshot=off")  # else the session's first one would stand
    if options.tools:
        servers = {"mcpServers": {SERVER_NAME: {"type": "sdk", "name": SERVER_NAME}}}
        flags.append(f"--mcp-config={msgspec.json.encode(servers).decode()}")
        flags.append(f"--allowedTools=mcp__{SERVER_NAME}")
    return flags


def handshake(options: RunOptions) -> dict[str, Any]:
    """The `initialize` request, which carries what is too long or too private for a flag."""
    request: dict[str, Any] = {
        "subtype": "initialize",
        "forwardSubagentText": True,
        # Always there, so that each turn of a process can choose whether to ask for approval.
        "hooks": {"PreToolUse": [{"matcher": _ACTING_TOOLS, "hookCallbackIds": ["approval"]}]},
    }
    if options.system_prompt is not None:
        request["appendSystemPrompt"] = options.system_prompt
    if options.schema is not None:
        request["jsonSchema"] = _loosened(options.schema.json_schema)
    return request


def _loosened(schema: Any) -> Any:
    """Keep the keywords that Claude knows, for any other aborts its start-up.

    That can only loosen the schema, and the answer is checked against the whole of it afterwards.
    """
    if isinstance(schema, list):
        return [_loosened(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS:
            kept[keyword] = {name: _loosened(member) for name, member in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            kept[keyword] = _loosened(value)
        elif keyword in _PLAIN:
            kept[keyword] = value
    if "oneOf" in schema:  # once loosened, two of its members might both match
        kept.setdefault("anyOf", _loosened(schema["oneOf"]))
    if "prefixItems" in schema:
        rest = [kept["items"]] if kept.get("items") else []
        kept["items"] = {"anyOf": [*_loosened(schema["prefixItems"]), *rest]}
    if hints := [f"{key}: {schema[key]}" for key in ("format", "pattern") if key in schema]:
        kept["description"] = " ".join([kept.get("description", ""), *hints]).strip()
    return kept


class _McpSettings(msgspec.Struct, rename="camel"):
    mcp_servers: Any = None
    disabled_mcp_servers: Any = None
    projects: dict[str, _McpSettings] = {}


def configuration_stamp(cwd: Path, environ: Mapping[str, str]) -> Stamp:
    """A stamp of the configuration that a process started now, in `cwd`, would load and keep."""
    moved = environ.get("CLAUDE_CONFIG_DIR")
    users = cwd / moved if moved else home(environ) / ".claude"
    real = Path(os.path.realpath(cwd))
    project = [real, *real.parents]
    folders = {users, *(folder / ".claude" for folder in project)}
    files = stamp_files(
        *(folder / name for folder in folders for name in _IN_A_CLAUDE_FOLDER),
        *(folder / ".mcp.json" for folder in project),
        users / "plugins/installed_plugins.json",
        *_MANAGED,
    )
    state = (users if moved else home(environ)) / ".claude.json"
    return frozenset({*files, *_servers_in(state, project)})


def _servers_in(state: Path, project: list[Path]) -> Iterator[tuple[object, ...]]:
    # Claude rewrites this file as it runs, so only its contents can show a real change.
    try:
        users = msgspec.json.decode(state.read_bytes(), type=_McpSettings)
    except (OSError, ValueError):
        return
    for scope in (users, *(users.projects.get(str(folder)) for folder in project)):
        if scope is not None and (scope.mcp_servers or scope.disabled_mcp_servers):
            yield (msgspec.json.encode([scope.mcp_servers, scope.disabled_mcp_servers]),)
