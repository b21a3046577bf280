"""Just enough HTTP/1.1, on loopback alone: a client, and a server of JSON and event streams.

h11 keeps the state of each connection; this module moves its bytes. An `Exchange` is the client's
side of one request, and a `Client` is the server's side of one connection. Whatever goes wrong with
the other side is a `ConnectionLost`. A shortage of descriptors is the host's own trouble, and is
never reported as that: a request waits for its socket, and the server waits to accept.
"""

from __future__ import annotations

import errno
import json
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress

import attrs
import h11
import msgspec
import trio

from .._conversation.options import Limits
from .._process.descriptors import Allowance, Rank, is_shortage, running_short, using_reserve
from .._process.descriptors import OutOfDescriptors as OutOfDescriptors

LOOPBACK = "127.0.0.1"
_READ_BYTES = 1 << 18
_LARGEST_BODY = Limits().line_bytes
_BACKLOG = 0xFFFF  # the system lowers this to the most that it allows
_ACCEPT_RETRY_SECONDS = 0.05
_JSON = {"content-type": "application/json"}


class ConnectionLost(Exception):
    """The other side cannot be reached, hung up early, or does not speak HTTP."""


class BodyTooLong(Exception):
    """A body passed the limit that its reader set."""


class _Connection:
    """What both sides share: reading a body, and sending and receiving h11's events."""

    _stream: trio.SocketStream

    def __init__(self, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self._http = h11.Connection(role)

    async def read_some(self) -> bytes:
        """All of the body that has arrived, which is empty only at its end.

        Raises:
            ConnectionLost: The body was cut short, or is malformed.
        """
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
        """The rest of the body.

        Raises:
            BodyTooLong: It has more than `limit` bytes.
            ConnectionLost: It was cut short, or is malformed.
        """
        body = bytearray()
        while piece := await self.read_some():
            body += piece
            if len(body) > limit:
                raise BodyTooLong(f"a message is longer than Limits.line_bytes ({limit} bytes)")
        return bytes(body)

    def _hang_up(self) -> None:
        # A fork of the host may hold a copy of the socket, and then closing ours tells nobody.
        with self._stream.socket, suppress(OSError):
            self._stream.socket.shutdown(socket.SHUT_RDWR)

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

    Args:
        turn_queue: For a request that stays open for a whole turn. It gives way to the short
            requests that running turns need, and waits for its socket inside this scope.
            Cancelling the scope withdraws the request only if it is still waiting.

    Example:
        with Exchange() as exchange:
            status = await exchange.request(port, "GET", "/", {})
            body = await exchange.read_all()
    """

    def __init__(self, turn_queue: trio.CancelScope | None = None) -> None:
        super().__init__(h11.CLIENT)
        self._rank = Rank.REQUEST if turn_queue is None else Rank.TURN
        self._queue = turn_queue or trio.CancelScope()
        self._cleanups = ExitStack()

    def __enter__(self) -> Exchange:
        return self

    @trio.lowlevel.enable_ki_protection
    def __exit__(self, *_: object) -> None:
        self._cleanups.close()

    async def request(
        self, port: int, method: str, target: str, headers: Mapping[str, str], body: object = None
    ) -> int:
        """Send a request to a loopback port, with `body` as JSON unless it is None.

        Returns:
            The response's status. Its body is left to be read.

        Raises:
            ConnectionLost: The server could not be reached, or did not answer in HTTP.
            OutOfDescriptors: The host has no socket for it. The server is not at fault.
        """
        data = b"" if body is None else msgspec.json.encode(body)
        fields = {"host": f"{LOOPBACK}:{port}", "content-length": str(len(data)), **headers}
        fields |= _JSON if data else {}
        await self._open_socket()
        try:
            await self._stream.socket.connect((LOOPBACK, port))
        except OSError as error:
            raise ConnectionLost(str(error)) from error
        head = h11.Request(method=method, target=target, headers=[*fields.items()])
        await self._send(head, h11.Data(data), h11.EndOfMessage())
        while isinstance(response := await self._next_event(), h11.InformationalResponse):
            pass
        if not isinstance(response, h11.Response):
            raise ConnectionLost("the connection closed before the response")
        return response.status_code

    @trio.lowlevel.enable_ki_protection
    async def _open_socket(self) -> None:
        # A response that has begun may be a stream with no end, so nobody should wait for it.
        allowance = Allowance(1, self._rank, lambda: self._http.their_state is h11.SEND_BODY)
        self._cleanups.callback(allowance.release)
        with self._queue:
            await allowance.acquire()
        if self._queue.cancelled_caught:
            raise OutOfDescriptors
        self._stream = trio.SocketStream(using_reserve(trio.socket.socket))
        self._cleanups.callback(self._hang_up)
        allowance.opened()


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

    def __init__(self, stream: trio.SocketStream) -> None:
        super().__init__(h11.SERVER)
        self._stream = stream

    async def send_json(
        self, status: int, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole response, with `body` as JSON."""
        data = json.dumps(body).encode()  # unlike msgspec, it can send half a surrogate pair
        fields = {**_JSON, "content-length": str(len(data)), **(headers or {})}
        head = _response(status, fields)
        await self._send(head, h11.Data(data), h11.EndOfMessage())

    async def send_nothing(self, status: int) -> None:
        """Send a response with no body."""
        head = _response(status, {"content-length": "0"})
        await self._send(head, h11.EndOfMessage())

    async def start_events(self, data: bytes) -> None:
        """Begin an event stream with `data`, which is already in the stream's format."""
        head = _response(200, {"content-type": "text/event-stream"})
        await self._send(head, h11.Data(data))

    async def send_events(self, data: bytes) -> None:
        """Send more of the event stream."""
        await self._send(h11.Data(data))

    async def end_events(self, data: bytes = b"") -> None:
        """End the event stream, after any last `data`."""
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
    """Serve on a free loopback port until cancelled.

    Args:
        handler: Called for each request, with the connection to answer it on.
        task_status: For `nursery.start`, which returns the server's base URL.
    """
    with trio.socket.socket() as listening:
        await listening.bind((LOOPBACK, 0))
        listening.listen(_BACKLOG)
        task_status.started(f"http://{LOOPBACK}:{listening.getsockname()[1]}")
        listener = trio.SocketListener(listening)  # its streams set TCP_NODELAY
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(_serve_client, Client(await _accept(listener)), handler)


async def _accept(listener: trio.SocketListener) -> trio.SocketStream:
    # At the limit, `trio.serve_listeners` logs ten tracebacks a second, even if nobody is calling.
    while True:
        try:
            return await listener.accept()
        except OSError as error:
            if not is_shortage(error) and error.errno not in (errno.ENOMEM, errno.ENOBUFS):
                raise
        await trio.sleep(_ACCEPT_RETRY_SECONDS)  # the caller waits in the listener's backlog


async def _serve_client(client: Client, handler: Handler) -> None:
    try:
        # Clients are agents, which may be killed in the middle of a request.
        with suppress(ConnectionLost, BodyTooLong):
            await client._serve(handler)
    finally:
        client._hang_up()


def _response(status: int, headers: Mapping[str, str]) -> h11.Response:
    # A client keeps an idle connection open for as long as it likes, unless it is told not to.
    closing = {"connection": "close"} if running_short() else {}
    return h11.Response(status_code=status, headers=[*{**headers, **closing}.items()])
