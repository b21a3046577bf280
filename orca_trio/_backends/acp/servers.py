"""The caller's MCP servers: which of them an agent can have, and their form in the protocol."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...adapter import HttpMcpServer, McpServer, RunOptions, UnsupportedFeature, dig
from .quirks import Quirks


def refuse_unfit_servers(options: RunOptions, capabilities: object, quirks: Quirks) -> None:
    """Raise `UnsupportedFeature` for a server that this agent would drop, or would alter."""
    for name, server in options.mcp_servers.items():
        is_http = isinstance(server, HttpMcpServer)
        values = server.headers if isinstance(server, HttpMcpServer) else server.env
        if is_http and not dig(capabilities, "mcpCapabilities", "http"):
            problem = "it cannot reach an MCP server over HTTP"
        elif not is_http and quirks.drops_stdio_servers:
            problem = "it takes only servers that have a url"
        elif quirks.expands_variables and any("$" in value for value in values.values()):
            problem = "it would take a `$` in its env or headers for a variable"
        else:
            continue
        raise UnsupportedFeature("mcp_servers", f"this agent cannot have {name!r}: {problem}")


def entries_for(servers: Mapping[str, McpServer]) -> list[dict[str, Any]]:
    """The `mcpServers` that a session is opened with."""
    return [{"name": name, **_entry(server)} for name, server in servers.items()]


def _entry(server: McpServer) -> dict[str, Any]:
    if isinstance(server, HttpMcpServer):
        return {"type": "http", "url": server.url, "headers": _pairs(server.headers)}
    return {"command": server.command, "args": list(server.args), "env": _pairs(server.env)}


def _pairs(values: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in values.items()]
