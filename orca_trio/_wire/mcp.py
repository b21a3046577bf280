"""The Model Context Protocol: serving Python tools, and awaiting the caller's own servers."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._conversation.turn import Turn
from .._sandbox.host import PYTHON
from .._tasks import open_plain_nursery
from .._values.errors import BackendFailed
from .._values.images import Image
from .._values.mcp_servers import OWN_SERVER_NAME, StdioMcpServer
from .._values.tools import MAX_OUTPUT_BYTES, Tool, ToolOutput
from .decoding import MessageDecoder, dig, encode_message

if TYPE_CHECKING:
    from .http import Client, HttpRequest

SERVER_NAME = OWN_SERVER_NAME
# For a server that has only tools, these do not differ. Later ones have no handshake.
_PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_NO_TURN = ToolOutput("no conversation is running", is_error=True)
_CANCELLED = ToolOutput("the call was cancelled", is_error=True)
_KEEPALIVE_SECONDS = 60.0  # OpenCode's HTTP client gives up on five minutes of silence
_COMMENT = b":\n\n"
_DECODER = MessageDecoder()
_LONGEST_START_SECONDS = 24 * 3600.0  # JSON has no infinity
_SECONDS_TO_REPORT = 2.0
_LAUNCHER = """import os, signal, sys
{setup}
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit(sys.argv[1] + ": " + error.strerror)
"""


def server_command(server: StdioMcpServer, setup: str) -> list[str]:
    """A command line that runs `setup`, which is Python that may use `os`, and becomes the server.

    A shell would not do, since it drops the variables whose names it cannot spell.
    """
    return [PYTHON, "-IS", "-c", _LAUNCHER.format(setup=setup), server.command, *server.args]


def server_patience(turn: Turn[Any]) -> float:
    """How long to wait for `mcp_servers`, so that a mute one is named before the run times out."""
    left = min(max(0.0, turn._sink.seconds_left), _LONGEST_START_SECONDS)
    return left - min(_SECONDS_TO_REPORT, left / 4)


def server_failure(tag: str, name: str, reason: str | None) -> BackendFailed:
    """The failure for one of `mcp_servers` that did not start. With no reason, it was too slow."""
    reason = reason or "it gave no answer in time; raise Timeouts.startup if that is too short"
    return BackendFailed(tag, f"the MCP server {name!r} did not start: {reason}", "launch")


async def answer_mcp(
    request: object,
    tools: Sequence[Tool],
    call: Callable[[str, object], Awaitable[ToolOutput]],
) -> dict[str, Any]:
    """Answer one MCP message, for an agent that sends those over its own protocol.

    Args:
        request: The JSON-RPC message, decoded.
        tools: What to offer, which is `turn.options.tools`.
        call: What runs a tool, which is `turn.call_tool`.

    Returns:
        The JSON-RPC response. That to a notification has no id, and need not be sent.
    """
    if dig(request, "method") != "tools/call":
        return _response(request, tools, _NO_TURN)
    name, arguments = dig(request, "params", "name"), dig(request, "params", "arguments")
    return _response(request, tools, await call(str(name), arguments or {}))


def refuse_mcp(request: object, tools: Sequence[Tool]) -> dict[str, Any]:
    """Like `answer_mcp`, for when no turn is running: a call of a tool is told that it failed.

    The handshake and the list of tools are answered as usual, since agents ask as they start.
    """
    return _response(request, tools, _NO_TURN)


@attrs.frozen
class ToolServer:
    """Offers Python tools to an agent, as an MCP server over HTTP on loopback.

    It serves only a client that sends its `headers`, which hold a secret of its own. A call that
    the client cancels is cancelled here too.

    Args:
        tools: What to offer, which is `turn.options.tools`.
        call: What runs a tool, which is `turn.call_tool`.

    Example:
        server = ToolServer(turn.options.tools, turn.call_tool)
        url = await turn.nursery.start(server.run)
        self.send({"prompt": turn.prompt, "mcp": {"url": url, "headers": server.headers}})
    """

    _tools: Sequence[Tool]
    _call: Callable[[str, object], Awaitable[ToolOutput]]
    _token: str = attrs.field(init=False, repr=False, factory=secrets.token_urlsafe)
    _answering: dict[trio.CancelScope, object] = attrs.field(
        init=False, repr=False, eq=False, factory=dict
    )
    """The id of each request that has no answer yet."""
    contacted: trio.Event = attrs.field(init=False, repr=False, eq=False, factory=trio.Event)
    """Set once the agent has sent it a request."""

    @property
    def headers(self) -> dict[str, str]:
        """What the agent must send with each request."""
        return {"authorization": f"Bearer {self._token}"}

    @staticmethod
    def past_any_proxy(environ: Mapping[str, str]) -> dict[str, str]:
        """The variables that keep an agent from sending its calls, and the secret, to a proxy.

        Args:
            environ: The agent's environment, over which to lay them.
        """
        exempt = environ.get("no_proxy") or environ.get("NO_PROXY")
        proxies = map(environ.get, ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"))
        if exempt == "*" or not any(proxies):
            return {}
        from .http import LOOPBACK

        hosts = f"{exempt},{LOOPBACK}" if exempt else LOOPBACK
        return dict.fromkeys(("no_proxy", "NO_PROXY"), hosts)

    async def run(self, *, task_status: trio.TaskStatus[str]) -> None:
        """Serve on a free port until cancelled. `nursery.start(server.run)` returns the URL."""
        from .http import serve  # most programs never need h11, so they do not load it

        await serve(self._handle, task_status=task_status)

    async def _handle(self, request: HttpRequest, client: Client) -> None:
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), self.headers["authorization"].encode()):
            await client.send_nothing(401)
        elif request.method != "POST":
            await client.send_nothing(405)
        elif dig(message := _DECODER.decode(request.body), "id") is None:
            self._heed(message)
            await client.send_nothing(202)
        else:
            await self._respond(message, client)

    async def _respond(self, message: object, client: Client) -> None:
        self.contacted.set()
        await client.start_events(_COMMENT)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_keep_alive, client, done := trio.Event())
            answer = await self._answer_unless_cancelled(message)
            done.set()
        await client.end_events(b"data: %b\n\n" % encode_message(answer))

    async def _answer_unless_cancelled(self, request: object) -> dict[str, Any]:
        with trio.CancelScope() as scope:
            self._answering[scope] = dig(request, "id")
            try:
                return await answer_mcp(request, self._tools, self._call)
            finally:
                del self._answering[scope]
        # A client takes a stream that ends with no answer for a broken connection.
        return _response(request, self._tools, _CANCELLED)

    def _heed(self, notification: object) -> None:
        if dig(notification, "method") == "notifications/cancelled":
            id = dig(notification, "params", "requestId")
            # Two clients may number their requests alike, and then neither can be told apart.
            if len(scopes := [s for s, each in self._answering.items() if each == id]) == 1:
                scopes[0].cancel()


async def _keep_alive(client: Client, done: trio.Event) -> None:
    while True:
        with trio.move_on_after(_KEEPALIVE_SECONDS):
            return await done.wait()
        await client.send_events(_COMMENT)


def _response(request: object, tools: Sequence[Tool], output: ToolOutput) -> dict[str, Any]:
    response = {"jsonrpc": "2.0", "id": dig(request, "id")}
    match dig(request, "method"):
        case "initialize":
            return {**response, "result": _greeting(dig(request, "params", "protocolVersion"))}
        case "tools/list":
            return {**response, "result": {"tools": [_describe(tool) for tool in tools]}}
        case "tools/call":
            content = [{"type": "text", "text": output.text}, *image_blocks(output.images)]
            return {**response, "result": {"content": content, "isError": output.is_error}}
        case method if method == "ping" or response["id"] is None:
            return {**response, "result": {}}
    return {**response, "error": {"code": -32601, "message": "this server has only tools"}}


def image_blocks(images: Iterable[Image]) -> list[dict[str, str]]:
    """Images in MCP's form, which Pi and ACP have adopted too."""
    return [{"type": "image", "data": each.base64, "mimeType": each.media_type} for each in images]


def _greeting(version: object) -> dict[str, Any]:
    return {
        "protocolVersion": version if version in _PROTOCOL_VERSIONS else _PROTOCOL_VERSIONS[-1],
        "capabilities": {"tools": {}},
        "serverInfo": {"name": SERVER_NAME, "version": "1"},
    }


def _describe(tool: Tool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.input_schema,
        "_meta": {
            "anthropic/alwaysLoad": True,  # else Claude hides it behind a tool search
            "anthropic/maxResultSizeChars": MAX_OUTPUT_BYTES,  # else it shows 2 kB of a long result
        },
    }
