"""The one table of how the agents that we know differ, by the name that each gives itself."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from .dialects import CopilotDialect, Dialect, GeminiDialect, QwenDialect


@attrs.frozen
class Quirks:
    """The defaults are for an agent that keeps to the protocol."""

    dialect: type[Dialect] = Dialect
    """Reads what it says beside the protocol."""
    tools_need_trust: bool = False
    """Whether it ignores every MCP server, in silence, in a folder that it does not trust."""
    drops_stdio_servers: bool = False
    """Whether it ignores, in silence, every MCP server that has no URL."""
    expands_variables: bool = False
    """Whether it replaces `$NAME` in the environment and the headers of an MCP server."""
    parses_tool_results: bool = False
    """Whether it rejects a tool's text that happens to be JSON, unless that is an object."""
    asks_to_wake: str | None = None
    """The request that it sends before it begins a turn of its own, as a background job ends."""
    stops_subagent: str | None = None
    """The request that stops a subagent which it has left in the background."""


_QUIRKS: Mapping[str, Quirks] = {
    "gemini-cli": Quirks(
        GeminiDialect, tools_need_trust=True, expands_variables=True, parses_tool_results=True
    ),
    "Copilot": Quirks(CopilotDialect, drops_stdio_servers=True, expands_variables=True),
    "qwen-code": Quirks(
        QwenDialect,
        asks_to_wake="_qwencode/start_turn",
        stops_subagent="qwen/control/session/task/cancel",
    ),
}


def quirks_of(agent_name: str) -> Quirks:
    """By the name in the agent's answer to `initialize`."""
    return _QUIRKS.get(agent_name, Quirks())
