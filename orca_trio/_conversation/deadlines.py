"""The startup, idle and total timeouts of one run.

Progress only notes the time. The one sleeping task works out on waking whether a deadline has
really passed, so a busy stream never touches Trio's deadline heap.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

import trio

from .options import Timeouts


class Deadlines:
    """Inactive until `start`, and again after `stop`."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._began: float | None = None
        self._progressed: float | None = None
        self._latest = "none"
        self._pauses: set[Hashable] = set()
        self._alarm = trio.CancelScope()

    @property
    def past_startup(self) -> bool:
        """Whether there has been an event that is no `Notice`."""
        return self._progressed is not None

    def start(self) -> None:
        """Start the clock."""
        self._began = trio.current_time()
        self._rearm()

    def stop(self) -> None:
        """Stop it for good: only `cleanup` bounds what follows."""
        self._began = None

    def note_progress(self, latest: str | None) -> None:
        """Restart `idle`. Only an event, named by `latest`, can end `startup`."""
        first = self._progressed is None
        if first and latest is None:
            return
        self._progressed = trio.current_time()
        self._latest = latest or self._latest
        if first:
            self._rearm()

    def pause_idle(self, key: Hashable) -> None:
        """Hold `idle` until `resume_idle` is called with the same key."""
        self._pauses.add(key)

    def resume_idle(self, key: Hashable) -> None:
        """Undo `pause_idle`."""
        self._pauses.discard(key)
        self.note_progress(None)
        self._rearm()

    async def expired(self) -> str:
        """Sleep until a deadline passes, and say which."""
        while True:
            with trio.CancelScope(deadline=self._next()[0]) as self._alarm:
                await trio.sleep_forever()
            deadline, name = self._next()
            if deadline <= trio.current_time():
                return self._describe(name)

    def _rearm(self) -> None:
        self._alarm.deadline = self._next()[0]

    def _next(self) -> tuple[float, str]:
        if self._began is None:
            return math.inf, "none"
        total = self._began + self._timeouts.total, "total"
        if self._pauses:
            return total
        if self._progressed is None:
            return min((self._began + self._timeouts.startup, "startup"), total)
        return min((self._progressed + self._timeouts.idle, "idle"), total)

    def _describe(self, name: str) -> str:
        seconds = getattr(self._timeouts, name)
        what = {
            "startup": f"the agent did not start within {seconds:g} s",
            "idle": f"the agent made no progress for {seconds:g} s",
            "total": f"the run did not finish within {seconds:g} s",
        }[name]
        return (
            f"{name} timeout: {what} (last event: {self._latest}); "
            f"raise Timeouts.{name} if that is too short"
        )
