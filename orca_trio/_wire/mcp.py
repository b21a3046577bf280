"""Python tools as a Model Context Protocol server, whatever carries its messages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .._values.tools import Tool, ToolOutput
from .decoding import dig

SERVER_NAME = "orca"
_PROTOCOL_VERSION = "2025-06-18"


async def answer_mcp(
    request: object,
    tools: Sequence[Tool],
    call: Callable[[str, object], Awaitable[ToolOutput]],
) -> dict[str, Any]:
    """The JSON-RPC response to one message. For a notification, it has no id and means nothing."""
    response = {"jsonrpc": "2.0", "id": dig(request, "id")}
    match dig(request, "method"):
        case "initialize":
            return {**response, "result": _greeting(dig(request, "params", "protocolVersion"))}
        case "tools/list":
            return {**response, "result": {"tools": [_describe(tool) for tool in tools]}}
        case "tools/call":
            name, arguments = dig(request, "params", "name"), dig(request, "params", "arguments")
            output = await call(str(name), arguments or {})
            content = [{"type": "text", "text": output.text}]
            return {**response, "result": {"content": content, "isError": output.is_error}}
        case method if method == "ping" or response["id"] is None:
            return {**response, "result": {}}
    return {**response, "error": {"code": -32601, "message": "this server has only tools"}}


def _greeting(version: object) -> dict[str, Any]:
    return {
        "protocolVersion": version or _PROTOCOL_VERSION,
        "capabilities": {"tools": {}},
        "serverInfo": {"name": SERVER_NAME, "version": "1"},
    }


def _describe(tool: Tool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.input_schema,
        "_meta": {"anthropic/alwaysLoad": True},  # else Claude hides it behind a tool search
    }
