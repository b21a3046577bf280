"""`cron`: a source that follows the wall clock.

A schedule has a bookmark, the time up to which it has been dealt with. Whenever it finds scheduled
times between the bookmark and now, it gives the latest and moves the bookmark there. That one rule
covers a suspended machine, a clock that was set forward and a service that was down. Trio's clock
sees none of those, so no sleep is long.
"""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

import attrs
import trio
from cronsim import CronSim, CronSimError

from .._values.arguments import require_function, require_string
from ._intake import Intake
from ._triggers import Trigger

_LONGEST_SLEEP = 30
_CORRECTION_SECONDS = 3 * 3600  # a clock that goes back by more than this was simply wrong

_mock_epoch = trio.lowlevel.RunVar[float]("orca_trio.mock_epoch")


def cron(
    expression: str, *, tz: str | tzinfo = UTC, now: Callable[[], float] | None = None
) -> AsyncIterable[Trigger]:
    """A source for `serve` that gives a trigger at each scheduled time.

    Times that were missed give one trigger, for the latest of them: whether the machine slept, the
    service was down or the queue was full. There is none while the schedule's last job has yet to
    start, and none for the times before the service first had this schedule.

    A fixed time of day comes once on the day that the clocks go back, and just after the gap if
    they skip it. An expression whose minute or hour starts with `*` follows real time.

    Args:
        expression: Five fields, as in a crontab: minute, hour, day, month and day of the week.
        tz: The zone that they are read in, such as `"Europe/Berlin"`.
        now: Gives the seconds since the epoch, for a test. By default it is the wall clock, which
            under Trio's `MockClock` goes forward with that.

    Returns:
        A source. Each key is the scheduled time, as in `2027-01-04T03:00:00+01:00`. The payload is
        `expression`, and the event is `"cron"`.

    Raises:
        ValueError: If the expression is wrong or never matches, or the zone is unknown.

    Example:
        await serve(handle, cron("0 3 * * MON-FRI", tz="Europe/Berlin"), name="nightly")
    """
    require_string("expression", expression)
    if now is not None:
        require_function("now", now)
    schedule = _Schedule(expression, _zone(tz), now or _wall_clock)
    try:
        if schedule.first_after(time.time()) == math.inf:
            raise CronSimError("It never matches")
    except CronSimError as error:
        raise ValueError(f"bad cron expression {expression!r}: {str(error).lower()}") from None
    return schedule


def _zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    require_string("tz", tz)
    try:
        return ZoneInfo(tz)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone {tz!r}; give a name like 'Europe/Berlin'") from None


def _wall_clock() -> float:
    if not hasattr(trio.lowlevel.current_clock(), "autojump_threshold"):
        return time.time()
    _mock_epoch.set(epoch := _mock_epoch.get(time.time() - trio.current_time()))
    return max(time.time(), epoch + trio.current_time())


@attrs.frozen
class _Schedule:
    expression: str
    zone: tzinfo
    now: Callable[[], float] = attrs.field(repr=False)

    def __aiter__(self) -> AsyncIterator[Trigger]:
        return _Ticks(self, Intake.current())

    def first_after(self, moment: float) -> float:
        return next(self._times_after(moment), math.inf)

    def latest(self, after: float, until: float) -> float:
        """The last scheduled time in that span, without going through a long one from its start."""
        span, found = 60.0, after
        while found == after and span < 8 * max(until - after, 60):
            for moment in self._times_after(max(after, until - span)):
                if moment > until:
                    break
                found = moment
            span *= 8
        return found

    def _times_after(self, moment: float) -> Iterator[float]:
        # In an hour that comes twice, a fixed time of day is given as it came first.
        times = CronSim(self.expression, datetime.fromtimestamp(moment, self.zone))
        return (each for each in map(datetime.timestamp, times) if each > moment)


class _Ticks:
    """One reading of a schedule. Outside `serve`, its bookmark is only in memory."""

    def __init__(self, schedule: _Schedule, intake: Intake | None) -> None:
        self._schedule = schedule
        self._backlog = None if intake is None else intake.backlog
        self._name = " ".join(schedule.expression.split())
        if schedule.zone is not UTC:
            self._name += f" {schedule.zone}"
        if intake is not None:
            intake.schedule = self._name
        self._bookmark = schedule.now()
        self._has_begun = False

    def __aiter__(self) -> _Ticks:
        return self

    async def __anext__(self) -> Trigger:
        while True:
            await self._keep_bookmark()
            if await self._advance():
                key = datetime.fromtimestamp(self._bookmark, self._schedule.zone).isoformat()
                return Trigger(key, self._schedule.expression, event="cron")

    async def _keep_bookmark(self) -> None:
        """Load it at first, and save it from then on, when its trigger is safe in the queue."""
        if (backlog := self._backlog) is None:
            return
        with trio.CancelScope(shield=True):
            if self._has_begun:
                await backlog.call(backlog.queue.move_bookmark, self._name, self._bookmark)
            else:
                saved = await backlog.call(backlog.queue.bookmark, self._name, self._bookmark)
                self._bookmark, self._has_begun = saved, True

    async def _advance(self) -> bool:
        """Wait for the bookmark to move, and tell whether its new time needs a job."""
        schedule, backlog = self._schedule, self._backlog
        upcoming = schedule.first_after(self._bookmark)
        await trio.lowlevel.checkpoint()
        while (now := schedule.now()) < upcoming:
            if now < self._bookmark - _CORRECTION_SECONDS:
                self._bookmark = now
                return False
            # The least wait keeps rounding from leaving a mock clock just short of the time.
            await trio.sleep(min(max(upcoming - now, 0.001), _LONGEST_SLEEP))
        # A job that has yet to start will run after this time, and so stands for it too.
        is_covered = False
        if backlog is not None:
            is_covered = await backlog.call(backlog.queue.has_unstarted, self._name)
            await backlog.until(lambda: is_covered or not backlog.is_full)
        self._bookmark = schedule.latest(upcoming, schedule.now())
        return not is_covered
