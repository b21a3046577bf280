"""The startup, idle and total timeouts of one run.

Progress only notes the time. The one sleeping task works out on waking whether a deadline has
really passed, so a busy stream never touches Trio's deadline heap.

A timeout blames the agent, so time that is the host's doing is left out: a wait for descriptors,
and a pause of the whole host, during which the agent's answer may have arrived unread.

Beneath a wrapper that handles timeouts, `startup` and `idle` belong to an attempt: they rest once
it has failed, and start afresh with the next.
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
        self._attempt_began = 0.0
        self._progressed: float | None = None
        self._resting = False
        self._suspended = False
        self._latest = "none"
        self._pauses: set[Hashable] = set()
        self._alarm = trio.CancelScope()
        self._excused: dict[QueueTime, float] = {}  # how much of each is left out already

    def start(self) -> None:
        """Start the clock."""
        self._began = self._attempt_began = trio.current_time()
        self._rearm()

    def use(self, timeouts: Timeouts) -> None:
        """Go by those of another backend."""
        self._timeouts = timeouts
        self._rearm()

    def rest(self) -> None:
        """Leave only `total` in force, until `begin_attempt`."""
        self._resting = True
        self._rearm()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the time that this block takes out of every timeout."""
        since, self._suspended = trio.current_time(), True
        self._rearm()
        try:
            yield
        finally:
            self._suspended = False
            self._postpone(trio.current_time() - since)
            self._rearm()

    def stop(self) -> None:
        """Stop it for good: only `cleanup` bounds what follows."""
        self._began = None

    @property
    def seconds_left(self) -> float:
        """Until the next timeout, if nothing happens meanwhile."""
        return self._next()[0] - trio.current_time()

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

    def begin_attempt(self) -> None:
        """Calls that an earlier attempt left open will never end, and a rest is over."""
        for call_id in [key for key in self._pauses if isinstance(key, str)]:
            self.resume_idle(call_id)
        if self._resting:
            self._excuse_queue_time()
            self._resting, self._progressed, self._latest = False, None, "none"
            self._attempt_began = trio.current_time()
            self._rearm()

    @contextmanager
    def excusing(self, queue: QueueTime) -> Iterator[None]:
        """Leave out whatever time `queue` gains during this block."""
        self._excused[queue] = queue.seconds
        try:
            yield
        finally:
            self._excuse_queue_time()
            del self._excused[queue]

    async def expired(self) -> tuple[str, str]:
        """Sleep until a deadline passes, and give its name and a message."""
        while True:
            nap = _Nap()
            with trio.CancelScope(deadline=self._next()[0]) as self._alarm:
                await trio.sleep_forever()
            if self._overdue() is None:
                continue
            await nap.catch_up(self._next()[0])
            if (name := self._overdue()) is not None:
                return name, self._describe(name)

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
        self._postpone(gained)

    def _postpone(self, seconds: float) -> None:
        if self._began is not None:
            self._began += seconds
        self._attempt_began += seconds
        if self._progressed is not None:
            self._progressed += seconds

    def _rearm(self) -> None:
        self._alarm.deadline = self._next()[0]

    def _next(self) -> tuple[float, str]:
        if self._began is None or self._suspended:
            return math.inf, "none"
        total = self._began + self._timeouts.total, "total"
        if self._pauses or self._resting:
            return total
        if self._progressed is None:
            return min((self._attempt_began + self._timeouts.startup, "startup"), total)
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
