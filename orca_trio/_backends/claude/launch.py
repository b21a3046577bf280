"""From options to Claude's command line, environment and handshake."""

from __future__ import annotations

from typing import Any

import msgspec

from ..._conversation.options import RunOptions
from ..._values.errors import UnsupportedFeature
from ..._wire.mcp import SERVER_NAME
from .schema import for_claude

PYTHON_TOOL_PREFIX = f"mcp__{SERVER_NAME}__"
QUESTION_TOOL = "AskUserQuestion"

ENVIRONMENT = {
    "CLAUDECODE": None,  # inherited from a Claude that runs the host, it would refuse to nest
    # Work that outlives its turn would start turns of its own, which nobody asked for.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_DISABLE_CRON": "1",
    "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1",
}

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_ACTING_TOOLS = "Bash|PowerShell|Edit|MultiEdit|Write|NotebookEdit"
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
        f"--tools=Read,Glob,Grep,{QUESTION_TOOL}",
        "--allowedTools=Read",
        # Hooks and MCP servers run commands. Ignoring the project's settings would stop them too,
        # but would also lose its CLAUDE.md and its deny rules.
        "--strict-mcp-config",
        '--settings={"disableAllHooks":true}',
    ),
    "write": ("--permission-mode=acceptEdits", "--allowedTools=Bash,Read"),
    "full": ("--permission-mode=bypassPermissions",),
}


def arguments(options: RunOptions) -> list[str]:
    """The flags. Raises `UnsupportedFeature`."""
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
        request["jsonSchema"] = for_claude(options.schema.json_schema)
    return request
