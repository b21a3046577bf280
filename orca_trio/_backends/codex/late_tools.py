"""Serves over MCP the Python tools that a resumed thread did not begin with.

Dynamic tools need no server, but Codex takes them only when a thread starts.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import trio

from ..._values.errors import UnsupportedFeature
from ..._values.tools import Tool, ToolOutput
from ..._wire.decoding import dig, string
from ..._wire.http import LOOPBACK
from ..._wire.mcp import ToolServer
from . import items

_A_YEAR_IN_SECONDS = 365 * 24 * 3600  # the run's own timeouts bound a call


def missing_from(transcript_path: str, tools: Sequence[Tool]) -> list[Tool]:
    """The tools that the thread lacks, or knows with other arguments. This blocks."""
    recorded = items.recorded_tools(transcript_path)
    schemas = {string(dig(tool, "name")): dig(tool, "inputSchema") for tool in recorded}
    return [tool for tool in tools if schemas.get(tool.name) != tool.input_schema]


def refuse_if_proxied(environ: Mapping[str, str]) -> None:
    """Raise if Codex would send its calls, and their secret, to a proxy."""
    variables = {name.lower(): value for name, value in environ.items() if value}
    exempt = {host.strip() for host in variables.get("no_proxy", "").split(",")}
    if variables.keys() & {"http_proxy", "all_proxy"} and not exempt & {LOOPBACK, "*"}:
        reason = f"to add tools to a Codex session behind a proxy, put {LOOPBACK} in NO_PROXY"
        raise UnsupportedFeature("tools", reason)


async def serve_tools(
    tools: Sequence[Tool],
    call: Callable[[str, object], Awaitable[ToolOutput]],
    lifetime: trio.CancelScope,
    *,
    task_status: trio.TaskStatus[dict[str, Any]],
) -> None:
    """Serve until `lifetime` is cancelled. The task starts with Codex's settings for it."""
    server = ToolServer(tools, call)
    with lifetime:
        async with trio.open_nursery() as nursery:
            settings = {
                "url": await nursery.start(server.run),
                "http_headers": server.headers,
                "required": True,
                "default_tools_approval_mode": "approve",
                "tool_timeout_sec": _A_YEAR_IN_SECONDS,
            }
            task_status.started(settings)
