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
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from ..._wire.mcp import SERVER_NAME
from ...adapter import (
    BackendFailed,
    Bounds,
    OrcaError,
    RunOptions,
    ToolOutput,
    ToolServer,
    Turn,
    dig,
    mapping,
    tools_of_kind,
)
from .calls import TOOL_KINDS
from .instances import Instance
from .launch import TAG

# These neither run a command nor edit a file.
_HARMLESS_TOOLS = frozenset(tools_of_kind(TOOL_KINDS, "read", "web", "agent", "other"))
_BITS = 11  # with the longest name that a tool may have, this makes the 64 that model APIs allow
_OUR_SERVER = re.compile(f"{SERVER_NAME}[01]{{{_BITS}}}")
_NO_TIMEOUT_MS = 2**31 - 1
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
        denied += [*writing, *await _all_but_harmless_and_shell(instance)]
        denied += ["task"] if _may_have_writing_subagents(earlier_rules, writing) else []
    return {**dict.fromkeys(denied, False), **visibility(tool_server)}


async def _all_but_harmless_and_shell(instance: Instance) -> list[str]:
    tools = await instance.setting("/experimental/tool/ids")
    servers = await instance.setting("/mcp")
    if not isinstance(tools, list) or not isinstance(servers, dict):
        raise BackendFailed(TAG, "opencode did not list the tools to turn off", "protocol")
    theirs = (name for name in servers if not _OUR_SERVER.fullmatch(name))
    return [
        *(name for name in map(str, tools) if name not in {*_HARMLESS_TOOLS, "bash"}),
        *(re.sub(r"[^A-Za-z0-9_-]", "?", name) + "_*" for name in theirs),
    ]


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
        config = {
            "type": "remote",
            "url": await turn.nursery.start(server.run),
            "headers": server.headers,
            "oauth": False,
            "timeout": _NO_TIMEOUT_MS,
        }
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
