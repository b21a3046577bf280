"""Just enough of an HTTP/1.1 server: whole requests in, JSON or event streams out."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs
import h11
import trio

from orca_trio.testing._model.reply import encode

_READ_BYTES = 1 << 18


@attrs.frozen
class HttpRequest:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Client:
    """One connection. A response that a handler leaves unfinished drops it."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)

    async def receive(self) -> HttpRequest | None:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            return None
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(part := await self._next_event(), h11.Data):
            body += part.data
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        path = head.target.decode().partition("?")[0]
        return HttpRequest(head.method.decode(), path, headers, bytes(body))

    async def send_json(
        self, status: int, body: Mapping[str, Any], headers: Mapping[str, str] | None = None
    ) -> None:
        data = encode(body)
        fields = {"content-type": "application/json", "content-length": str(len(data))}
        head = h11.Response(status_code=status, headers=[*{**fields, **(headers or {})}.items()])
        await self._send(head, h11.Data(data), h11.EndOfMessage())

    async def send_nothing(self, status: int) -> None:
        head = h11.Response(status_code=status, headers=[("content-length", "0")])
        await self._send(head, h11.EndOfMessage())

    async def start_events(self, data: bytes) -> None:
        head = h11.Response(status_code=200, headers=[("content-type", "text/event-stream")])
        await self._send(head, h11.Data(data))

    async def send_events(self, data: bytes) -> None:
        await self._send(h11.Data(data))

    async def end_events(self, data: bytes = b"") -> None:
        # An empty chunk would itself end the body.
        await self._send(*([h11.Data(data)] if data else []), h11.EndOfMessage())

    async def wait_until_gone(self) -> None:
        while await self._stream.receive_some():
            pass

    def start_next_request(self) -> bool:
        reusable = self._http.our_state is h11.DONE and self._http.their_state is h11.DONE
        if reusable:
            self._http.start_next_cycle()
        return reusable

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.receive_some(_READ_BYTES))
        return event

    async def _send(self, *events: h11.Event) -> None:
        await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))


Handler = Callable[[HttpRequest, Client], Awaitable[None]]


async def serve(handler: Handler, *, task_status: trio.TaskStatus[str]) -> None:
    """Serve on a free loopback port until cancelled; the task starts with the base URL."""

    async def serve_client(stream: trio.SocketStream) -> None:
        client = Client(stream)
        # Clients are killed mid-request all the time: that is what many tests are about.
        with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while (request := await client.receive()) is not None:
                await handler(request, client)
                if not client.start_next_request():
                    break

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    with listener.socket:
        task_status.started(f"http://127.0.0.1:{listener.socket.getsockname()[1]}")
        await trio.serve_listeners(serve_client, [listener])  # its streams set TCP_NODELAY
