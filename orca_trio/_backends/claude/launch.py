"""What a Claude process is started with: its flags, its settings and its handshake.

Claude itself is not confined. It is given a shell that is, in a way that no settings file but an
administrator's can override, and it calls us before every tool (see `requests`).
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from ..._values.sandbox import Sandbox
from ...adapter import (
    Bounds,
    Confinement,
    RunOptions,
    UnsupportedFeature,
    dig,
    listed,
    string,
    write_private,
)
from . import messages
from .project import Configuration, as_pattern
from .schema import loosened
from .servers import environment_for_servers, flags_for_servers
from .shells import write_prefix, write_shell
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
_RULE_ON_A_PATH = re.compile(r"(Read|Edit)\((.+)\)")
_HOOK_SECONDS = 2_000_000  # a person may take days, and JavaScript's timers hold little more

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_TOOLS_THAT_OUTLAST_A_TURN = (
    *("Monitor", "ScheduleWakeup", "Workflow"),  # these start turns later
    *("ListAgents", "SendMessage"),  # these start turns in other runs' processes
    # These change `access` and `cwd`, even past a `/clear`.
    *("EnterPlanMode", "EnterWorktree", "ExitWorktree"),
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
    env |= environment_for_servers(options)
    # Hooks and MCP servers run commands, and nothing confines those.
    settings: dict[str, Any] = {"disableAllHooks": True} if bounds.read_only else {}
    if bounds.confined:
        settings |= _confining_settings(options, confinement, bounds, found)
        env |= settings["env"]
    if not options.trust_project:
        stand_in = confinement.folder / "project"
        # In a file of their own, since Claude drops a whole file over one bad entry.
        write_private(
            stand_in / ".claude/settings.json", json.dumps({"permissions": found.restrictions})
        )
        flags.append(f"--project-config-root={stand_in}")
        if not bounds.read_only and not options.environ.get(_PREFIX_VARIABLE):
            env[_PREFIX_VARIABLE] = write_prefix(confinement, stand_in, bounds)
    if settings:
        flags.append(
            f"--settings={write_private(confinement.folder / 'flags.json', json.dumps(settings))}"
        )
    return ClaudeLaunch(flags, env, env.get(SHELL_VARIABLE))


def handshake(options: RunOptions, bounds: Bounds) -> dict[str, Any]:
    """The `initialize` request, which carries what is too long or too private for a flag."""
    # They are always there, so that each turn of a process can have its own handler and limits.
    gate = {"timeout": _HOOK_SECONDS, "onFailure": "block"}
    hooks = {
        event: [{"hookCallbackIds": [event], **gate}]
        for event in (messages.BEFORE_A_TOOL, messages.BEFORE_A_SKILLS_COMMAND)
    }
    # Claude makes no worktree for a subagent if a hook is there to do that, and ours refuses.
    others = (messages.BEFORE_A_SUBAGENT, messages.AFTER_THE_TOOLS, messages.INSTEAD_OF_A_WORKTREE)
    hooks |= {event: [{"hookCallbackIds": [event]}] for event in others}
    request: dict[str, Any] = {"subtype": "initialize", "forwardSubagentText": True, "hooks": hooks}
    if added := [text for text in (options.system_prompt, bounds.instructions) if text is not None]:
        request["appendSystemPrompt"] = "\n\n".join(added)
    if options.schema is not None:
        # Given prose, Claude asks again by itself, which `Limits.requests` may not allow.
        hooks[messages.AFTER_THE_ANSWER] = [{"hookCallbackIds": [messages.AFTER_THE_ANSWER]}]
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
    hide = paths_denied_by(settings, "Read")
    ours = options.sandbox or Sandbox()
    tighter = attrs.evolve(ours, hide=(*ours.hide, *hide), network=bool(ours.network))
    return attrs.evolve(options, sandbox=tighter)


def paths_denied_by(settings: object, tool: Literal["Read", "Edit"]) -> list[str]:
    """What Claude's own sandbox would keep commands from reading, or from changing.

    It adds the deny rules of that tool to its own list. Ours takes no wildcards, so those are left
    to Claude's tools.
    """
    effective, key = dig(settings, "effective"), "denyRead" if tool == "Read" else "denyWrite"
    paths = [string(path) for path in listed(dig(effective, "sandbox", "filesystem", key))]
    rules = map(string, listed(dig(effective, "permissions", "deny")))
    for found in filter(None, map(_RULE_ON_A_PATH.fullmatch, rules)):
        if found[1] == tool:  # in a rule, only `//` starts at the root of the disk
            paths.append(found[2].removeprefix("/"))
    plain = (path.removesuffix("/**") for path in paths)
    return [os.path.normpath(path) for path in plain if path and "*" not in path]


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
    return flags + flags_for_servers(options)


def _confining_settings(
    options: RunOptions, confinement: Confinement, bounds: Bounds, found: Configuration
) -> Mapping[str, Any]:
    write_private(scratch_folder(confinement) / ".keep", "")
    # A command could add an import of one of these to an instruction file.
    inside = (path for path in bounds.hidden if Path(path).is_relative_to(bounds.cwd))
    excluded = [as_pattern(path) + end for path in inside for end in ("", "/**")]
    return {
        "env": {
            SHELL_VARIABLE: write_shell(options, confinement),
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
