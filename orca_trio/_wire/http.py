"""Just enough HTTP/1.1, on loopback alone: a client, and a server of JSON and event streams."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import attrs
import h11
import msgspec
import trio

from .._conversation.options import Limits

LOOPBACK = "127.0.0.1"
_READ_BYTES = 1 << 18
_LARGEST_BODY = Limits().line_bytes
_JSON = {"content-type": "application/json"}


class ConnectionLost(Exception):
    """The other side cannot be reached, hung up early, or does not speak HTTP."""


class BodyTooLong(Exception):
    """A body passed the limit that its reader set."""


class _Connection:
    def __init__(self, stream: trio.abc.Stream, http: h11.Connection) -> None:
        self._stream = stream
        self._http = http

    async def read_some(self) -> bytes:
        """All of the body that has arrived, which is empty only at its end."""
        pieces: list[bytes] = []
        while self._http.their_state is h11.SEND_BODY:
            event = self._parse(has_unread=bool(pieces))
            if isinstance(event, h11.Data):
                pieces.append(event.data)
            elif event is h11.NEED_DATA and not pieces:
                await self._receive()
            else:
                break
        if not pieces and self._http.their_state is h11.ERROR:
            raise ConnectionLost("the body is malformed")
        return b"".join(pieces)

    async def read_all(self, limit: int = _LARGEST_BODY) -> bytes:
        """The rest of the body."""
        body = bytearray()
        while piece := await self.read_some():
            body += piece
            if len(body) > limit:
                raise BodyTooLong(f"a message is longer than Limits.line_bytes ({limit} bytes)")
        return bytes(body)

    def _parse(self, *, has_unread: bool = False) -> object:
        try:
            return self._http.next_event()
        except h11.RemoteProtocolError as error:
            if has_unread:  # what came before the damage is still good
                return None
            raise ConnectionLost(str(error)) from error

    async def _next_event(self) -> object:
        while (event := self._parse()) is h11.NEED_DATA:
            await self._receive()
        return event

    async def _receive(self) -> None:
        try:
            self._http.receive_data(bytes(await self._stream.receive_some(_READ_BYTES)))
        except trio.BrokenResourceError as error:
            raise ConnectionLost(str(error)) from error

    async def _send(self, *events: h11.Event) -> None:
        try:
            await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))
        except trio.BrokenResourceError as error:
            raise ConnectionLost(str(error)) from error


class Exchange(_Connection):
    """One request, on a connection of its own: a pooled one could close just as it is reused.

    with Exchange() as exchange:
        status = await exchange.request(port, "GET", "/", {})
        body = await exchange.read_all()
    """

    def __init__(self) -> None:
        self._socket = trio.socket.socket()
        super().__init__(trio.SocketStream(self._socket), h11.Connection(h11.CLIENT))

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    async def request(
        self, port: int, method: str, target: str, headers: Mapping[str, str], body: object = None
    ) -> int:
        """Send `body`, unless it is None, as JSON, and wait for the response's status."""
        data = b"" if body is None else msgspec.json.encode(body)
        fields = {"host": f"{LOOPBACK}:{port}", "content-length": str(len(data)), **headers}
        fields |= _JSON if data else {}
        try:
            await self._socket.connect((LOOPBACK, port))
        except OSError as error:
            raise ConnectionLost(str(error)) from error
        head = h11.Request(method=method, target=target, headers=[*fields.items()])
        await self._send(head, h11.Data(data), h11.EndOfMessage())
        while isinstance(response := await self._next_event(), h11.InformationalResponse):
            pass
        if not isinstance(response, h11.Response):
            raise ConnectionLost("the connection closed before the response")
        return response.status_code


@attrs.frozen
class HttpRequest:
    """What a client sent. `path` has no query string, and header names are in lower case."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    query: str = ""


class Client(_Connection):
    """One connection to our server. A response that a handler leaves unfinished drops it."""

    async def send_json(
        self, status: int, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole response."""
        data = json.dumps(body).encode()  # unlike msgspec, it can send half a surrogate pair
        fields = {**_JSON, "content-length": str(len(data)), **(headers or {})}
        head = h11.Response(status_code=status, headers=[*fields.items()])
        await self._send(head, h11.Data(data), h11.EndOfMessage())

    async def send_nothing(self, status: int) -> None:
        """Send a response with no body."""
        head = h11.Response(status_code=status, headers=[("content-length", "0")])
        await self._send(head, h11.EndOfMessage())

    async def start_events(self, data: bytes) -> None:
        """Begin an event stream."""
        head = h11.Response(status_code=200, headers=[("content-type", "text/event-stream")])
        await self._send(head, h11.Data(data))

    async def send_events(self, data: bytes) -> None:
        """Continue it."""
        await self._send(h11.Data(data))

    async def end_events(self, data: bytes = b"") -> None:
        """End it."""
        # An empty chunk would itself end the body.
        await self._send(*([h11.Data(data)] if data else []), h11.EndOfMessage())

    async def wait_until_gone(self) -> None:
        """Wait for the client to hang up."""
        with suppress(trio.BrokenResourceError):
            while await self._stream.receive_some():
                pass

    async def _serve(self, handler: Handler) -> None:
        while isinstance(head := await self._next_event(), h11.Request):
            await handler(await self._read_request(head), self)
            if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
                break
            self._http.start_next_cycle()

    async def _read_request(self, head: h11.Request) -> HttpRequest:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        path, _, query = head.target.decode().partition("?")
        return HttpRequest(head.method.decode(), path, headers, await self.read_all(), query)


Handler = Callable[[HttpRequest, Client], Awaitable[None]]


async def serve(handler: Handler, *, task_status: trio.TaskStatus[str]) -> None:
    """Serve on a free loopback port until cancelled; the task starts with the base URL."""

    async def serve_client(stream: trio.SocketStream) -> None:
        # Clients are agents, which may be killed in the middle of a request.
        with suppress(ConnectionLost, BodyTooLong):
            await Client(stream, h11.Connection(h11.SERVER))._serve(handler)

    [listener] = await trio.open_tcp_listeners(0, host=LOOPBACK)
    with listener.socket:
        task_status.started(f"http://{LOOPBACK}:{listener.socket.getsockname()[1]}")
        await trio.serve_listeners(serve_client, [listener])  # its streams set TCP_NODELAY
