"""Which tools a turn is offered: OpenCode's own, and the caller's Python tools.

A prompt's `tools` replace its session's permission rules, which outrank all configuration.
Restrictions are written as denials alone, because subagents inherit nothing else, and because
an allowance would override the user's own denials.

OpenCode offers an MCP server's tools to every session in its directory, under the server's name.
Each name here is a row of bits, so that one denial per bit hides every server but a session's
own, including those that are added later. Being denials, they hold for subagents too.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import attrs
import trio

from ..._wire.mcp import SERVER_NAME
from ...adapter import (
    BackendFailed,
    Bounds,
    HttpMcpServer,
    OrcaError,
    RunOptions,
    ToolOutput,
    ToolServer,
    Turn,
    UnsupportedFeature,
    dig,
    mapping,
    tools_of_kind,
)
from .calls import RESOURCE_TOOLS, TOOL_KINDS
from .instances import Instance
from .launch import TAG
from .servers import config_for

# These neither run a command nor edit a file.
_HARMLESS_TOOLS = frozenset(tools_of_kind(TOOL_KINDS, "read", "web", "agent", "other"))
_BITS = 11  # with the longest name that a tool may have, this makes the 64 that model APIs allow
_OUR_SERVER = re.compile(f"{SERVER_NAME}[01]{{{_BITS}}}")
_DISCONNECT_SECONDS = 1.0


async def tool_switches(
    instance: Instance,
    earlier_rules: list[Any] | None,
    options: RunOptions,
    bounds: Bounds,
    tool_server: str | None,
) -> dict[str, bool]:
    """The `tools` of a prompt. They are never empty, which would leave the old rules standing."""
    denied = [] if options.questions else ["question"]
    if bounds.network is False or bounds.read_only:
        denied += tools_of_kind(TOOL_KINDS, "web")
    if bounds.read_only:
        # These name permissions, and `edit` covers every tool that edits.
        writing = ["edit"] if bounds.has_shell else ["bash", "edit"]
        denied += [*writing, *await _all_but_harmless_and_shell(instance, options)]
        denied += ["task"] if _may_have_writing_subagents(earlier_rules, writing) else []
    return {**dict.fromkeys(denied, False), **visibility(tool_server)}


async def _all_but_harmless_and_shell(instance: Instance, options: RunOptions) -> list[str]:
    others = await _other_tools(instance, options)
    for name in options.mcp_servers:
        if hiding := next((each for each in others if fnmatchcase(f"{name}_", each)), None):
            reason = f"a read-only run hides the tools {hiding}, and so those of {name}; rename it"
            raise UnsupportedFeature("mcp_servers", reason)
    return [name for name in others if name not in {*_HARMLESS_TOOLS, "bash"}]


async def _other_tools(instance: Instance, options: RunOptions) -> list[str]:
    """Patterns for all the tools that the caller did not give."""
    tools = await instance.setting("/experimental/tool/ids")
    servers = await instance.setting("/mcp")
    if not isinstance(tools, list) or not isinstance(servers, dict):
        raise BackendFailed(TAG, "opencode did not list its tools", "protocol")
    theirs = (n for n in servers if not (_OUR_SERVER.fullmatch(n) or n in options.mcp_servers))
    return [*map(str, tools), *(re.sub(r"[^A-Za-z0-9_-]", "?", name) + "_*" for name in theirs)]


@attrs.frozen
class CallersTools:
    """Tells the tools of the caller's MCP servers from others.

    A tool is named `server_tool`, and either half may have underscores. So a name that could also
    be another's is not taken for the caller's.
    """

    _servers: tuple[str, ...]
    _others: list[str]

    @classmethod
    async def find(cls, instance: Instance, options: RunOptions) -> CallersTools:
        """Those of a turn."""
        others = await _other_tools(instance, options) if options.mcp_servers else []
        return cls(tuple(options.mcp_servers), others)

    def server_of(self, tool: str, input: Mapping[str, Any]) -> str | None:
        """The caller's server that a call surely goes to, if there is one."""
        if any(fnmatchcase(tool, pattern) for pattern in self._others):
            return None
        if tool in RESOURCE_TOOLS:
            return next((name for name in self._servers if name == input.get("server")), None)
        return next((name for name in self._servers if tool.startswith(f"{name}_")), None)


async def failed_mcp_servers(instance: Instance) -> dict[str, str]:
    """The configured MCP servers that did not start, each with the reason."""
    if not (names := instance.reported("mcpServers")):
        return {}
    states = mapping(await instance.setting("/mcp"))
    return {
        name: str(dig(states, name, "error") or status)
        for name in names
        if (status := dig(states, name, "status")) not in ("connected", "disabled", None)
    }


def _may_have_writing_subagents(rules: list[Any] | None, writing: list[str]) -> bool:
    # The agent can wake an earlier subagent, and that one keeps the rules that it began with.
    if rules is None:
        return False
    denied = [dig(rule, "permission") for rule in rules if dig(rule, "action") == "deny"]
    return "task" in denied or not all(name in denied for name in writing)


def visibility(own: str | None) -> dict[str, bool]:
    """The switches that show a session the tools of its own server, and of no other."""
    if own is None:
        return {f"{SERVER_NAME}{'?' * _BITS}_*": False}
    others = (
        f"{SERVER_NAME}{'?' * place}{1 - int(bit)}{'?' * (_BITS - place - 1)}_*"
        for place, bit in enumerate(own[-_BITS:])
    )
    return {**dict.fromkeys(others, False), f"{own}_*": True}


class ToolServers:
    """The MCP servers that one OpenCode server is connected to."""

    def __init__(self) -> None:
        self._in_use: list[tuple[str, str]] = []  # twice over during a schema repair

    async def offer(
        self,
        turn: Turn[Any],
        instance: Instance,
        session_id: str,
        call: Callable[[str, object], Awaitable[ToolOutput]],
    ) -> str | None:
        """Serve the turn's tools, if it has any, until its cleanup. Gives the server's name."""
        if not turn.options.tools:
            return None
        name = self._free_name(session_id)
        self._in_use.append((name, session_id))
        turn.on_cleanup(lambda: self._withdraw(instance, name, session_id))
        server = ToolServer(turn.options.tools, call)
        config = config_for(HttpMcpServer(await turn.nursery.start(server.run), server.headers))
        state = dig(await instance.call("POST", "/mcp", {"name": name, "config": config}), name)
        if dig(state, "status") != "connected":
            message = f"opencode could not connect to the Python tools: {dig(state, 'error')}"
            raise BackendFailed(TAG, message, "launch")
        return name

    def _free_name(self, session_id: str) -> str:
        # The same name on every turn keeps the model's prompt cache, and its history, valid.
        first = zlib.crc32(session_id.encode())
        taken = {name for name, owner in self._in_use if owner != session_id}
        for number in range(first, first + 2**_BITS):
            if (name := f"{SERVER_NAME}{number % 2**_BITS:0{_BITS}b}") not in taken:
                return name
        raise BackendFailed(TAG, "too many conversations have tools at once", "limit")

    async def _withdraw(self, instance: Instance, name: str, session_id: str) -> None:
        try:
            # If this fails, the tools stay hidden from all others, and lead to a closed port.
            with trio.move_on_after(_DISCONNECT_SECONDS), suppress(OrcaError):
                await instance.send("POST", f"/mcp/{name}/disconnect")
        finally:
            self._in_use.remove((name, session_id))
