"""What a Claude process is started with: its flags, its settings and its handshake.

Claude itself is not confined. It is given a shell that is, in a way that no settings file but an
administrator's can override, and it calls us before every tool (see `requests`).
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ..._values.errors import FileSystemError
from ..._values.sandbox import Sandbox
from ..._wire.mcp import SERVER_NAME
from ...adapter import (
    Bounds,
    Confinement,
    RunOptions,
    UnsupportedFeature,
    dig,
    listed,
    string,
)
from .messages import (
    AFTER_THE_TOOLS,
    BEFORE_A_SKILLS_COMMAND,
    BEFORE_A_SUBAGENT,
    BEFORE_A_TOOL,
    INSTEAD_OF_A_WORKTREE,
)
from .project import Configuration, as_pattern
from .schema import loosened
from .tools import QUESTION_TOOL, SEARCH_TOOLS

OLDEST_VERSION = (2, 1, 345)
"""Older ones run a skill's commands unasked, and some run a tool whose hook has failed."""
SHELL_VARIABLE = "CLAUDE_CODE_SHELL"

_PREFIX_VARIABLE = "CLAUDE_CODE_SHELL_PREFIX"
_DESCRIPTION_VARIABLE = "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH"
_UNCUT_DESCRIPTION = 4096
_ENVIRONMENT = {
    "CLAUDECODE": None,  # inherited from a Claude that runs the host, it would refuse to nest
    # Work that outlives its turn would start turns of its own, which nobody asked for.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_DISABLE_CRON": "1",
    "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1",
    # It would give up on a long Retry-After without telling its length. We bound the retries.
    "CLAUDE_CODE_RETRY_WATCHDOG": "1",
}
_HOOK_SECONDS = 2_000_000  # a person may take days, and JavaScript's timers hold little more

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_TOOLS_THAT_OUTLAST_A_TURN = (
    *("Monitor", "ScheduleWakeup", "Workflow"),  # these start turns later
    *("ListAgents", "SendMessage"),  # these start turns in other runs' processes
    *("EnterPlanMode", "EnterWorktree"),  # these change `access` and `cwd`, even past a `/clear`
)
_TOOLS_THAT_NEED_NO_SHELL = ("PowerShell", "REPL")
_PROTOCOL = (
    "--print",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    "--permission-prompt-tool=stdio",
    f"--disallowedTools={','.join(_TOOLS_THAT_OUTLAST_A_TURN)}",
)

_NO_PROFILE = "--noprofile --norc"
# A profile would bring back the secrets that it exports. Claude's snapshot of one is refused at
# once, as it would have to be written among those that the user's own sessions run unconfined.
_SHELL = """#!/bin/sh
case $2$3 in
"
"*claude-code-snapshot-started*) exit 1 ;;
esac
unset CLAUDE_CODE_SHELL CLAUDE_CODE_TMPDIR
SHELL={bash} exec {confined} {options} "$@"
"""
# Claude starts the user's hooks and MCP servers in its configuration root, which is our stand-in.
# It puts this before those and before the agent's commands, which need only be passed on.
_PREFIX = """#!/bin/sh
unset CLAUDE_CODE_SHELL_PREFIX
[ "$CLAUDE_PROJECT_DIR" = {stand_in} ] || exec "$SHELL" {options} -c "$1"
cd {cwd} && CLAUDE_PROJECT_DIR={cwd} exec /bin/sh -c "$1"
"""


@attrs.frozen
class ClaudeLaunch:
    """How to start one process."""

    flags: list[str]
    env: dict[str, str | None]
    shell: str | None
    """The confined shell that it is to use, if any."""


def scratch_folder(confinement: Confinement) -> Path:
    """Claude's own temp folder, in which each command must note its last directory."""
    return confinement.folder / "claude"


def prepare(
    options: RunOptions, confinement: Confinement, bounds: Bounds, found: Configuration
) -> ClaudeLaunch:
    """Write the files that a process needs, into the confinement's folder. This blocks.

    Raises:
        UnsupportedFeature: For an unknown effort.
        FileSystemError: If a file cannot be written.
    """
    flags = [*_PROTOCOL, *_flags_for_access(options, bounds), *_flags_for_session(options)]
    env: dict[str, str | None] = {**_ENVIRONMENT, **_room_for_tools(options)}
    # Hooks and MCP servers run commands, and nothing confines those.
    settings: dict[str, Any] = {"disableAllHooks": True} if bounds.read_only else {}
    if bounds.confined:
        settings |= _confining_settings(options, confinement, bounds, found)
        env |= settings["env"]
    if not options.trust_project:
        stand_in = confinement.folder / "project"
        # In a file of their own, since Claude drops a whole file over one bad entry.
        _write(stand_in / ".claude/settings.json", json.dumps({"permissions": found.restrictions}))
        flags.append(f"--project-config-root={stand_in}")
        if not bounds.read_only and not options.environ.get(_PREFIX_VARIABLE):
            env[_PREFIX_VARIABLE] = _write_prefix(stand_in, bounds)
    if settings:
        flags.append(
            f"--settings={_write(confinement.folder / 'flags.json', json.dumps(settings))}"
        )
    return ClaudeLaunch(flags, env, env.get(SHELL_VARIABLE))


def handshake(options: RunOptions, bounds: Bounds) -> dict[str, Any]:
    """The `initialize` request, which carries what is too long or too private for a flag."""
    # They are always there, so that each turn of a process can have its own handler and limits.
    gate = {"timeout": _HOOK_SECONDS, "onFailure": "block"}
    hooks = {
        event: [{"hookCallbackIds": [event], **gate}]
        for event in (BEFORE_A_TOOL, BEFORE_A_SKILLS_COMMAND)
    }
    for event in (BEFORE_A_SUBAGENT, AFTER_THE_TOOLS):
        hooks[event] = [{"hookCallbackIds": [event]}]
    if bounds.read_only:  # Claude makes no worktree for a subagent if a hook is there to do that
        hooks[INSTEAD_OF_A_WORKTREE] = [{"hookCallbackIds": [INSTEAD_OF_A_WORKTREE]}]
    request: dict[str, Any] = {"subtype": "initialize", "forwardSubagentText": True, "hooks": hooks}
    if added := [text for text in (options.system_prompt, bounds.instructions) if text is not None]:
        request["appendSystemPrompt"] = "\n\n".join(added)
    if options.schema is not None:
        request["jsonSchema"] = loosened(options.schema.json_schema)
    return request


def is_new_enough(version: str) -> bool:
    """Whether a Claude of this version keeps our guarantees. The oldest ones do not tell theirs."""
    numbers = version.partition("-")[0].split(".")
    return all(map(str.isdecimal, numbers)) and tuple(map(int, numbers)) >= OLDEST_VERSION


def with_claudes_own_sandbox(options: RunOptions, settings: object) -> RunOptions | None:
    """The options, tightened to stand in for Claude's own sandbox if a settings file turns that on.

    That one cannot start inside ours, so it is off. It lets only listed hosts be reached, and the
    nearest that ours comes to that is no network.

    Args:
        options: Those of a confined run.
        settings: Claude's response to `get_settings`.
    """
    sources = listed(dig(settings, "sources"))
    if not any(dig(source, "settings", "sandbox", "enabled") is True for source in sources):
        return None
    denied = map(string, listed(dig(settings, "effective", "sandbox", "filesystem", "denyRead")))
    hide = [os.path.normpath(path.removesuffix("/**")) for path in denied if path]
    ours = options.sandbox or Sandbox()
    tighter = attrs.evolve(ours, hide=(*ours.hide, *hide), network=bool(ours.network))
    return attrs.evolve(options, sandbox=tighter)


def _room_for_tools(options: RunOptions) -> dict[str, str]:
    """Claude cuts the description of an MCP tool, unless it is given a higher limit."""
    longest = max((len(tool.description.encode()) for tool in options.tools), default=0)
    return {_DESCRIPTION_VARIABLE: str(longest)} if longest > _UNCUT_DESCRIPTION else {}


def _flags_for_access(options: RunOptions, bounds: Bounds) -> list[str]:
    if options.access == "full":
        return ["--permission-mode=bypassPermissions"]
    flags = ["--permission-mode=acceptEdits", "--allowedTools=Bash,Read"]  # this overrides `plan`
    if bounds.read_only:
        tools = ["Read", *SEARCH_TOOLS, "Agent", QUESTION_TOOL, *["Bash"] * bounds.has_shell]
        flags += [f"--tools={','.join(tools)}", "--strict-mcp-config"]
    if bounds.confined:
        flags.append(f"--disallowedTools={','.join(_TOOLS_THAT_NEED_NO_SHELL)}")
    return flags


def _flags_for_session(options: RunOptions) -> list[str]:
    if options.effort not in (None, *_EFFORTS):
        raise UnsupportedFeature("effort", f"Claude's levels are {', '.join(_EFFORTS)}")
    values = {"--model": options.model, "--effort": options.effort, "--resume": options.resume}
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    if options.fork:
        flags.append("--fork-session")
    if options.resume is not None and options.system_prompt is not None:
        flags.append("--system-prompt-snapshot=off")  # else the session's first one would stand
    if options.tools:
        servers = {"mcpServers": {SERVER_NAME: {"type": "sdk", "name": SERVER_NAME}}}
        flags += [f"--mcp-config={json.dumps(servers)}", f"--allowedTools=mcp__{SERVER_NAME}"]
    return flags


def _confining_settings(
    options: RunOptions, confinement: Confinement, bounds: Bounds, found: Configuration
) -> Mapping[str, Any]:
    _write(scratch_folder(confinement) / ".keep", "")
    bash = shutil.which("bash", path=options.environ.get("PATH")) or shutil.which("bash")
    script = _SHELL.format(
        bash=shlex.quote(os.path.abspath(bash or "/bin/sh")),
        confined=shlex.quote(str(confinement.shell)),
        options=_NO_PROFILE if bash else "",
    )
    # A command could add an import of one of these to an instruction file.
    inside = (path for path in bounds.hidden if Path(path).is_relative_to(bounds.cwd))
    excluded = [as_pattern(path) + end for path in inside for end in ("", "/**")]
    return {
        "env": {
            SHELL_VARIABLE: _write(confinement.folder / "shell/bash", script),
            "CLAUDE_CODE_TMPDIR": str(scratch_folder(confinement)),
            # Claude would play simple commands such as `cat` itself, or start a shell beforehand.
            "CLAUDE_CODE_DISABLE_IN_PROCESS_SHELL_READS": "1",
            "CLAUDE_CODE_DISABLE_SHELL_HEAD_START": "1",
            # It would ask about each `sh -c` whose `rm` it cannot follow, which the sandbox can.
            "CLAUDE_CODE_DISABLE_INLINE_SHELL_RM_PROMPT": "1",
        },
        "sandbox": {"enabled": False},
        "crossSessionInbound": "refuse",  # a command could otherwise send it prompts
        "claudeMdExcludes": [*map(as_pattern, found.hidden_instructions), *excluded],
    }


def _write_prefix(stand_in: Path, bounds: Bounds) -> str:
    script = _PREFIX.format(
        stand_in=shlex.quote(str(stand_in)),
        cwd=shlex.quote(bounds.cwd),
        options=_NO_PROFILE if bounds.confined else "",
    )
    return _write(stand_in.with_name("prefix"), script)


def _write(file: Path, text: str) -> str:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(os.fsencode(text))
        file.chmod(0o700)
    except OSError as error:
        raise FileSystemError(str(file), error.strerror or str(error)) from error
    return str(file)
