"""Matches responses to the requests that wait for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import attrs
import trio

from .._values.errors import AnyError


@attrs.define
class _Waiter:
    on_response: Callable[[Any], object] | None
    done: trio.Event = attrs.Factory(trio.Event)
    responses: list[Any] = attrs.Factory(list)


class PendingRequests:
    """No request outlives its transport: `fail` ends those that wait, and any that come later."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._waiters: dict[str, _Waiter] = {}
        self._error: AnyError | None = None

    async def ask(
        self, send: Callable[[str], object], on_response: Callable[[Any], object] | None = None
    ) -> Any:
        """Call `send` with a new id, and wait for the response.

        `on_response` sees it before any later message is read, even if the waiter has given up.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._error is not None:
            raise self._error
        id = f"orca-{next(self._ids)}"
        self._waiters[id] = waiter = _Waiter(on_response)
        send(id)
        await waiter.done.wait()
        if not waiter.responses:
            assert self._error is not None
            raise self._error
        return waiter.responses[0]

    def resolve(self, id: object, response: Any) -> None:
        """Deliver a response. One that nobody asked for is ignored."""
        if isinstance(id, str) and (waiter := self._waiters.pop(id, None)):
            waiter.responses.append(response)
            waiter.done.set()
            if waiter.on_response is not None:
                waiter.on_response(response)

    def fail(self, error: AnyError) -> None:
        """Make every request raise `error`."""
        self._error = error
        while self._waiters:
            self._waiters.popitem()[1].done.set()
