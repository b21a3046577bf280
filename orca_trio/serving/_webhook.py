"""`webhook`: an ASGI application for GitHub's deliveries, which is also a source.

A request's task reads and checks its body, and offers the trigger to the task of `serve` that reads
this source. That task asks for the next trigger only once it has saved the last, so that is the
moment at which the request is answered 202. If it stops first or takes too long, the answer is 503.
"""

from __future__ import annotations

import hmac
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, TypeAlias, final
from urllib.parse import parse_qs

import attrs
import trio

from .._logs import logger
from .._tasks import in_thread
from .._values.arguments import require_count
from ._intake import Intake
from ._triggers import Trigger

_AsgiReceive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
_AsgiSend: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_BODY_SECONDS = 10  # GitHub gives up after that
_SAVE_SECONDS = 8
_STARTUP_SECONDS = 2
_DISCARD_SECONDS = 2
_MOST_DISCARDED_BYTES = 128 * 1024 * 1024
_BODIES_IN_MEMORY = 4  # at the greatest size; anybody can send one, as it is checked only once read
_NOT_TRIO = "this webhook needs a Trio server, such as hypercorn.trio.serve, in the run of serve()"


def webhook(*, secret: str | bytes, max_bytes: int = 25 * 1024 * 1024) -> Webhook:
    """An ASGI application that takes GitHub's deliveries, and a source that gives them to `serve`.

    Serve it with `hypercorn.trio.serve`, alone or mounted in an application of yours, in the same
    Trio run as `serve`. It takes a POST at any path, as JSON or as a form. A trigger's key is the
    delivery id, its payload is the body, and its event is GitHub's name, such as `"issues"`.

    It answers 202 once the trigger is saved, and to a duplicate. A `ping` gets 200 and runs
    nothing. It refuses with 400 for a bad body or no id, 401 for a bad `X-Hub-Signature-256`, 405,
    408 after ten seconds, 413, and 503 if the queue is full or `serve` is not reading it.

    GitHub signs only the body. Whoever has seen a delivery can send it again under a new id, so
    use HTTPS, and take what matters from the payload.

    Args:
        secret: The one that GitHub was given.
        max_bytes: The size of the largest body. GitHub sends none above the default.

    Returns:
        The application, which one `serve` at a time may read, directly or through a generator.

    Raises:
        ValueError: If `secret` is empty.

    Example:
        hook = webhook(secret=os.environ["HOOK_SECRET"])
        async with trio.open_nursery() as nursery:
            await nursery.start(partial(serve, handle, hook, name="triage"))
            await hypercorn.trio.serve(hook, hypercorn.Config())
    """
    if not isinstance(secret, str | bytes):
        raise TypeError(f"secret must be a string, not {type(secret).__name__}")
    if not secret.strip():
        raise ValueError("secret must not be empty")
    require_count("max_bytes", max_bytes)
    key = secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
    return Webhook(hmac.new(key, digestmod="sha256"), max_bytes)


class _BadDelivery(Exception):
    """Its arguments are the status and the text of the answer."""


@final
class Webhook:
    """What `webhook` gives."""

    def __init__(self, signer: hmac.HMAC, max_bytes: int) -> None:
        self._signer, self._max_bytes = signer, max_bytes
        self._bytes_in_memory = 0
        self._deliveries: _Deliveries | None = None

    def __aiter__(self) -> AsyncIterator[Trigger]:
        if (intake := Intake.current()) is None:
            raise RuntimeError(
                "only serve() may read a webhook, directly or through a generator in the same task;"
                " otherwise a delivery would be acknowledged before it is saved"
            )
        if self._deliveries is not None and self._deliveries.is_open:
            raise RuntimeError("this webhook is being read already")
        self._deliveries = _Deliveries(intake)
        return self._deliveries

    async def __call__(
        self, scope: Mapping[str, Any], receive: _AsgiReceive, send: _AsgiSend
    ) -> None:
        if scope["type"] == "lifespan":
            await _follow_lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            try:
                status, text = await self._answer(scope, receive)
            except _BadDelivery as refusal:
                status, text = refusal.args
            await _respond(send, status, text)

    async def _answer(self, scope: Mapping[str, Any], receive: _AsgiReceive) -> tuple[int, str]:
        if scope["method"] != "POST":
            raise _BadDelivery(405, "only POST is allowed")
        if not trio.lowlevel.in_trio_task():
            logger.error(_NOT_TRIO)
            raise _BadDelivery(503, _NOT_TRIO)
        headers = {name.lower(): value for name, value in scope["headers"]}
        body = bytearray()
        try:
            await self._read(receive, headers.get(b"content-length", b""), body)
            trigger = await in_thread(self._trigger_from, headers, body)
        finally:
            self._bytes_in_memory -= len(body)
        if trigger.event == "ping":
            return 200, "pong"
        await (await self._reader()).offer(trigger)
        return 202, "accepted"

    async def _read(self, receive: _AsgiReceive, length: bytes, body: bytearray) -> None:
        too_large = _BadDelivery(413, f"the body is over {self._max_bytes} bytes")
        if length.isdigit() and float(length) > self._max_bytes:
            await _discard_body(receive, float(length))
            raise too_large
        with trio.move_on_after(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                chunk = message.get("body", b"")
                if len(body) + len(chunk) > self._max_bytes:
                    raise too_large
                if self._bytes_in_memory + len(chunk) > _BODIES_IN_MEMORY * self._max_bytes:
                    raise _BadDelivery(503, "too many bodies are being read")
                body += chunk
                self._bytes_in_memory += len(chunk)
                if not message.get("more_body"):
                    return
            raise _BadDelivery(400, "the body was cut short")
        raise _BadDelivery(408, "the body took too long")

    def _trigger_from(self, headers: Mapping[bytes, bytes], body: bytearray) -> Trigger:
        signer = self._signer.copy()
        signer.update(body)
        expected = f"sha256={signer.hexdigest()}".encode()
        if not hmac.compare_digest(headers.get(b"x-hub-signature-256", b""), expected):
            raise _BadDelivery(401, "X-Hub-Signature-256 is missing or wrong")
        if not (key := headers.get(b"x-github-delivery", b"").decode("latin-1")):
            raise _BadDelivery(400, "X-GitHub-Delivery is missing")
        event = headers.get(b"x-github-event", b"").decode("latin-1")
        try:
            return Trigger(key, _payload_of(body.decode()), event=event or None)
        except (KeyError, RecursionError, TypeError, ValueError):
            raise _BadDelivery(400, "the body is not a JSON object") from None

    async def _reader(self) -> _Deliveries:
        # The server and `serve` may be starting side by side. This polls because an event would
        # not be safe if the server turned out to be in another thread.
        deadline = trio.current_time() + _STARTUP_SECONDS
        while self._deliveries is None:
            if trio.current_time() >= deadline:
                raise _BadDelivery(503, "the service has not started")
            await trio.sleep(0.01)
        return self._deliveries


async def _discard_body(receive: _AsgiReceive, length: float) -> None:
    """Most clients read no answer until they have sent it all, and would see only a reset."""
    with trio.move_on_after(_DISCARD_SECONDS):
        while 0 < length <= _MOST_DISCARDED_BYTES:
            message = await receive()
            length = length - len(message.get("body", b"")) if message.get("more_body") else 0


def _payload_of(body: str) -> dict[str, Any]:
    # The body is signed and its content type is not, so the body says whether it is a form.
    if body.startswith("payload="):
        [body] = parse_qs(body, errors="strict")["payload"]
    if not isinstance(payload := json.loads(body), dict):
        raise TypeError(type(payload))
    return payload


@attrs.define
class _Offer:
    trigger: Trigger
    is_saved: bool = False
    settled: trio.Event = attrs.Factory(trio.Event)


class _Deliveries:
    """One reading of a webhook by `serve`."""

    def __init__(self, intake: Intake) -> None:
        self.is_open = True
        self._intake = intake
        self._run = trio.lowlevel.current_trio_token()
        self._offering, self._offers = trio.open_memory_channel[_Offer](0)
        self._in_hand: _Offer | None = None
        intake.cleanups.callback(self._close)

    def __aiter__(self) -> _Deliveries:
        return self

    async def __anext__(self) -> Trigger:
        self._settle(is_saved=True)
        while True:
            self._in_hand = await self._offers.receive()
            if not await self._intake.must_wait(self._in_hand.trigger):
                return self._in_hand.trigger
            self._settle(is_saved=False)

    async def offer(self, trigger: Trigger) -> None:
        """Return once the trigger is saved, or raise the refusal."""
        if self.is_open and self._run is not trio.lowlevel.current_trio_token():
            logger.error(_NOT_TRIO)
            raise _BadDelivery(503, _NOT_TRIO)
        offer = _Offer(trigger)
        with trio.move_on_after(_SAVE_SECONDS), suppress(trio.BrokenResourceError):
            await self._offering.send(offer)
            await offer.settled.wait()
        if not offer.is_saved:
            raise _BadDelivery(503, "the queue is full" if self.is_open else "the service stopped")

    def _settle(self, *, is_saved: bool) -> None:
        if (offer := self._in_hand) is not None:
            offer.is_saved, self._in_hand = is_saved, None
            offer.settled.set()

    def _close(self) -> None:
        self.is_open = False
        self._offers.close()
        self._settle(is_saved=False)


async def _follow_lifespan(receive: _AsgiReceive, send: _AsgiSend) -> None:
    while (await receive())["type"] == "lifespan.startup":
        if not trio.lowlevel.in_trio_task():
            await send({"type": "lifespan.startup.failed", "message": _NOT_TRIO})
            return
        await send({"type": "lifespan.startup.complete"})
    await send({"type": "lifespan.shutdown.complete"})


async def _respond(send: _AsgiSend, status: int, text: str) -> None:
    body = f"{text}\n".encode()
    headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body))]
    if status == 405:
        headers.append((b"allow", b"POST"))
    with suppress(OSError):  # that is how a server says that the client has gone
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
