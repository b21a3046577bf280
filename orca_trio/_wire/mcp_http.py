"""Python tools as an MCP server on loopback, for agents that cannot reach them over stdio."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Sequence

import attrs
import msgspec
import trio

from .._tasks import open_plain_nursery
from .._values.tools import Tool, ToolOutput
from .decoding import MessageDecoder, dig
from .http import Client, HttpRequest, serve
from .mcp import answer_mcp

_KEEPALIVE_SECONDS = 60.0  # OpenCode's HTTP client gives up on five minutes of silence
_COMMENT = b":\n\n"
_DECODER = MessageDecoder()


@attrs.frozen
class ToolServer:
    """Serves only a client that sends its `headers`."""

    _tools: Sequence[Tool]
    _call: Callable[[str, object], Awaitable[ToolOutput]]
    _token: str = attrs.field(init=False, repr=False, factory=secrets.token_urlsafe)

    @property
    def headers(self) -> dict[str, str]:
        """What the agent must send with each request."""
        return {"authorization": f"Bearer {self._token}"}

    async def run(self, *, task_status: trio.TaskStatus[str]) -> None:
        """Serve until cancelled; the task starts with the URL."""
        await serve(self._handle, task_status=task_status)

    async def _handle(self, request: HttpRequest, client: Client) -> None:
        given = request.headers.get("authorization", "")
        if not secrets.compare_digest(given.encode(), self.headers["authorization"].encode()):
            await client.send_nothing(401)
        elif request.method != "POST":
            await client.send_nothing(405)
        elif dig(message := _DECODER.decode(request.body), "id") is None:
            await client.send_nothing(202)
        else:
            await self._respond(message, client)

    async def _respond(self, message: object, client: Client) -> None:
        await client.start_events(_COMMENT)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_keep_alive, client, done := trio.Event())
            answer = await answer_mcp(message, self._tools, self._call)
            done.set()
        await client.end_events(b"data: %b\n\n" % msgspec.json.encode(answer))


async def _keep_alive(client: Client, done: trio.Event) -> None:
    while True:
        with trio.move_on_after(_KEEPALIVE_SECONDS):
            return await done.wait()
        await client.send_events(_COMMENT)
