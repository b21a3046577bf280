"""A run's cleanups: last in first out, shielded, and together within `Timeouts.cleanup`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from .._process.descriptors import stopping
from .deadlines import outlast
from .signal import AbortSignal
from .state import RunState

Cleanup: TypeAlias = Callable[[], Awaitable[object]]


class Cleanups:
    """One that raises or overruns is reported to the state, and the rest are still called."""

    def __init__(
        self, state: RunState, seconds: float, on_interrupt: Callable[[BaseException], None]
    ) -> None:
        self._state = state
        self.seconds = seconds
        self._on_interrupt = on_interrupt
        self._waiting: list[tuple[Cleanup, bool]] = []

    def add(self, cleanup: Cleanup, *, of_attempt: bool) -> None:
        """`of_attempt` tells an adapter's cleanup from a wrapper's, which lasts the whole run."""
        self._waiting.append((cleanup, of_attempt))

    async def call(
        self, nursery: trio.Nursery, last: Cleanup | None, *, of_attempt_only: bool
    ) -> None:
        """Call them, and then `last`. The task that keeps the time runs in `nursery`."""
        if not self._waiting and last is None:
            return
        time_is_up, timer = AbortSignal(), trio.CancelScope(shield=True)
        nursery.start_soon(self._keep_time, timer, time_is_up, name="orca_trio cleanup timer")
        # Each is called even when time is up, and gets as far as its first checkpoint.
        with stopping():
            while (cleanup := self._take_next(of_attempt_only)) is not None:
                await self._call_one(cleanup, time_is_up)
            if last is not None:
                await self._call_one(last, time_is_up)
        timer.cancel()

    def _take_next(self, of_attempt_only: bool) -> Cleanup | None:
        for index in reversed(range(len(self._waiting))):
            if self._waiting[index][1] or not of_attempt_only:
                return self._waiting.pop(index)[0]
        return None

    @trio.lowlevel.enable_ki_protection
    async def _keep_time(self, timer: trio.CancelScope, time_is_up: AbortSignal) -> None:
        with timer:
            await outlast(self.seconds)
            time_is_up._abort(None)

    async def _call_one(self, cleanup: Cleanup, time_is_up: AbortSignal) -> None:
        try:
            with trio.CancelScope(shield=True), time_is_up.scope():
                await cleanup()
        except Exception as error:
            self._state.fail_cleanup(error)
        except BaseException as error:  # noqa: ASYNC103  # it is raised again after cleanup
            self._on_interrupt(error)
        if time_is_up.aborted and not self._state.cleanup_failed:
            message = f"cleanup took longer than Timeouts.cleanup ({self.seconds:g} s)"
            self._state.fail_cleanup(trio.TooSlowError(message))
