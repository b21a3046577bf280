"""The startup, idle and total timeouts of one run.

Progress only notes the time. The one sleeping task works out on waking whether a deadline has
really passed, so a busy stream never touches Trio's deadline heap.

A timeout blames the agent, so time that is the host's doing is left out: a wait for descriptors,
and a pause of the whole host, during which the agent's answer may have arrived unread.
"""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import trio

from .._tasks import QueueTime
from .options import Timeouts

# Enough passes of the event loop for bytes in a pipe or a socket to become an event or an answer.
_PASSES_TO_READ = 8
# Waking this late means that the host was paused, as by Ctrl-Z, a debugger or a blocking call.
_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_CATCH_UP_SECONDS = 5.0


class Deadlines:
    """Inactive until `start`, and again after `stop`."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._began: float | None = None
        self._progressed: float | None = None
        self._latest = "none"
        self._pauses: set[Hashable] = set()
        self._alarm = trio.CancelScope()
        self._excused: dict[QueueTime, float] = {}  # how much of each is left out already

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

    def forget_tool_calls(self) -> None:
        """A new attempt begins, so calls that an earlier one left open will never end."""
        for call_id in [key for key in self._pauses if isinstance(key, str)]:
            self.resume_idle(call_id)

    @contextmanager
    def excusing(self, queue: QueueTime) -> Iterator[None]:
        """Leave out whatever time `queue` gains during this block."""
        self._excused[queue] = queue.seconds
        try:
            yield
        finally:
            self._excuse_queue_time()
            del self._excused[queue]

    async def expired(self) -> str:
        """Sleep until a deadline passes, and say which."""
        while True:
            nap = _Nap()
            with trio.CancelScope(deadline=self._next()[0]) as self._alarm:
                await trio.sleep_forever()
            if self._overdue() is None:
                continue
            await nap.catch_up(self._next()[0])
            if (name := self._overdue()) is not None:
                return self._describe(name)

    def _overdue(self) -> str | None:
        self._excuse_queue_time()
        deadline, name = self._next()
        return name if deadline <= trio.current_time() else None

    def _excuse_queue_time(self) -> None:
        if self._began is None:
            return
        totals = {queue: queue.seconds for queue in self._excused}
        gained = sum(totals.values()) - sum(self._excused.values())
        self._excused = totals
        self._began += gained
        if self._progressed is not None:
            self._progressed += gained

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


async def outlast(seconds: float) -> None:
    """Sleep for this long, and then for as long as it takes to make up for a pause of the host."""
    nap, deadline = _Nap(), trio.current_time() + seconds
    await trio.sleep_until(deadline)
    await nap.catch_up(deadline)


class _Nap:
    """Make one just before sleeping until a deadline."""

    def __init__(self) -> None:
        self._began, self._began_really = trio.current_time(), time.monotonic()

    async def catch_up(self, deadline: float) -> None:
        """Let what arrived while the host was not looking be read."""
        # A mock clock that has jumped is late too, but no real time has passed on it.
        slept = min(trio.current_time() - self._began, time.monotonic() - self._began_really)
        if (late_by := self._began + slept - deadline) >= _SHORTEST_PAUSE_SECONDS:
            await trio.sleep(min(late_by, _LONGEST_CATCH_UP_SECONDS))
        for _ in range(_PASSES_TO_READ):
            await trio.lowlevel.checkpoint()
