"""One `connect()` block, held open by a task of its own so that it can outlive a turn."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import trio

from .._logs import log_error
from .._values.errors import BackendFailed
from .adapter import Adapter, Transport
from .options import RunOptions
from .signal import AbortSignal

_NO_HOOKS = Transport()
_PER_CONVERSATION = frozenset({"resume", "fork"})


class Link:
    """Its task is shielded, so whoever opens a link must close it."""

    def __init__(self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery) -> None:
        self.transport: Any = None
        self.hooks = _NO_HOOKS
        self.turns = 0
        self.closed = trio.Event()
        self._adapter = adapter
        self._options = options
        self._environ = options.environ
        self._connected = False
        self._ready = trio.Event()
        self._error: Exception | None = None
        self._gone = AbortSignal()
        self._witnesses = 0  # those who will raise `_error`, so that it need not be logged
        self._whole = trio.CancelScope(shield=True)
        self._open = trio.CancelScope()
        nursery.start_soon(self._hold, name=f"orca_trio transport ({adapter.tag})")

    @property
    def usable(self) -> bool:
        """Whether a turn may be given to it: it is alive, or still connecting."""
        return not (self._open.cancel_called or self.closed.is_set()) and self.hooks.alive

    @property
    def working(self) -> bool:
        """Whether it is usable and has connected."""
        return self._connected and self.usable

    def fits(self, options: RunOptions) -> bool:
        """Whether what it fixed at launch is what `options` ask for, leaving `resume` aside."""
        fixed = self._adapter.fixed_at_launch
        if "env" in fixed and options.environ != self._environ:  # the host's may have changed
            return False
        return not self._options.differences(options, fixed - _PER_CONVERSATION)

    async def wait_until_ready(self) -> None:
        """Raises what `connect` raised."""
        await self._ready.wait()
        if self._error is not None and not self._connected:
            raise self._error
        if self._open.cancel_called or self.closed.is_set():
            raise BackendFailed(
                self._adapter.tag, "the transport closed before the turn", "crashed"
            )

    @contextmanager
    @trio.lowlevel.enable_ki_protection
    def serving(self) -> Iterator[None]:
        """Around a turn. If the transport goes meanwhile, the turn is cut short with the cause."""
        self._witnesses += 1
        try:
            with self._gone.scope() as scope:
                yield
        finally:
            self._witnesses -= 1
        if scope.cancelled_caught:
            message = "the transport closed during the turn"
            raise self._error or BackendFailed(self._adapter.tag, message, "crashed")

    def close_after(self, seconds: float = 0) -> None:
        """Close in the background, unless this is called again in time."""
        self._open.relative_deadline = seconds
        if not self._connected and seconds < math.inf:
            self._whole.cancel()

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        """Leave the `connect` block, and raise what that raised. Cancellation cancels the block."""
        was_open = not self.closed.is_set()
        self.close_after(0)
        self._open.cancel()
        self._witnesses += 1
        try:
            await self.closed.wait()
        finally:
            self._whole.cancel()
            with trio.CancelScope(shield=True):
                await self.closed.wait()
            self._witnesses -= 1
        if was_open and self._connected and self._error is not None:
            raise self._error

    @trio.lowlevel.enable_ki_protection
    async def _hold(self) -> None:
        try:
            with self._whole:
                await trio.lowlevel.checkpoint_if_cancelled()
                async with self._adapter.connect(self._options) as transport:
                    self._offer(transport)
                    with self._open:
                        await trio.sleep_forever()
        except Exception as error:
            self._report(error)
        finally:
            self._ready.set()
            self.closed.set()
            self._gone._abort(None)

    def _offer(self, transport: object) -> None:
        self.transport = transport
        self.hooks = transport if isinstance(transport, Transport) else _NO_HOOKS
        self._connected = True
        self._ready.set()

    def _report(self, error: Exception) -> None:
        self._error = error
        if self._connected and not self._witnesses:
            log_error(f"{self._adapter.tag}: an idle transport failed", error, self._environ)
