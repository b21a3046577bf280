"""`cron`, on a mock clock and a wall clock that a test can step."""

import time
from datetime import datetime

import pytest
import trio

from orca_trio.serving import Trigger, _cron, cron
from tests.serving.support import Handler, given, serving, statuses

HOUR = 3600


class Wall:
    """It follows Trio's clock, but for the steps that a test adds to `start`."""

    def __init__(self, start="2027-01-04T00:30:00+00:00"):
        self.start = datetime.fromisoformat(start).timestamp()

    def __call__(self):
        return self.start + trio.current_time()


def hours(handler):
    return [key[8:13] for key in handler.keys]


@pytest.fixture
def long_sleeps(monkeypatch):
    monkeypatch.setattr(_cron, "_LONGEST_SLEEP", HOUR)


@pytest.mark.parametrize(
    ("expression", "zone"),
    [
        *((bad, "UTC") for bad in ("", "* * *", "61 * * * *", "0 0 31 2 *", "0 0 */20 * MON#5")),
        *(("0 3 * * *", bad) for bad in ("Mars/Olympus", "", "Europe", "../x", "a\0")),
    ],
)
def test_a_bad_expression_or_zone_raises_at_the_call(expression, zone):
    with pytest.raises(ValueError, match=r"cron expression|time zone"):
        cron(expression, tz=zone)


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "03-27T12:00+01:00", ["03-28T03:00:00+02:00", "03-29T02:30:00+02:00"]),
        ("30 2 * * *", "10-30T12:00+02:00", ["10-31T02:30:00+02:00", "11-01T02:30:00+01:00"]),
        ("30 2 * * *", "10-31T02:10+01:00", ["11-01T02:30:00+01:00"]),
        ("30 * * * *", "03-28T01:00+01:00", ["03-28T01:30:00+01:00", "03-28T03:30:00+02:00"]),
        ("30 * * * *", "10-31T02:00+02:00", ["10-31T02:30:00+02:00", "10-31T02:30:00+01:00"]),
    ],
)
@pytest.mark.usefixtures("long_sleeps")
async def test_daylight_saving(expression, start, expected, autojump_clock):
    wall = Wall(f"2027-{start}")
    ticks = aiter(cron(expression, tz="Europe/Berlin", now=wall))
    for key in (f"2027-{each}" for each in expected):
        assert await anext(ticks) == Trigger(key, expression, event="cron")
        assert wall() == pytest.approx(datetime.fromisoformat(key).timestamp(), abs=0.01)


async def test_a_mock_clock_drives_it_with_no_setup(autojump_clock):
    began = time.time()
    async with serving(handler := Handler(), cron("*/5 * * * *")):
        await handler.called(3)
    first, second, third = (datetime.fromisoformat(key).timestamp() for key in handler.keys)
    assert (began < first < began + 310, second - first, third - second) == (True, 300, 300)


async def test_a_suspended_machine_gives_one_run_soon_after_it_wakes(autojump_clock):
    wall = Wall()
    async with serving(handler := Handler(), cron("0 * * * *", now=wall)):
        await trio.sleep(1)
        assert handler.keys == []
        wall.start += 50 * HOUR
        await trio.sleep(31)
        assert hours(handler) == ["06T02"]
        await trio.sleep(HOUR)
    assert hours(handler) == ["06T02", "06T03"]


async def test_years_of_missed_minutes_cost_no_time(autojump_clock):
    wall = Wall()
    ticks = aiter(cron("* * * * *", now=wall))
    wall.start += 3650 * 24 * HOUR + 10
    assert (await anext(ticks)).key == "2037-01-01T00:30:00+00:00"


@pytest.mark.usefixtures("long_sleeps")
async def test_a_clock_that_is_set_back_repeats_nothing_and_does_not_silence_it(autojump_clock):
    wall = Wall()
    async with serving(handler := Handler(), cron("0 * * * *", now=wall)):
        await trio.sleep(HOUR)
        wall.start -= HOUR
        await trio.sleep(2 * HOUR)
        assert hours(handler) == ["04T01", "04T02"]
        wall.start -= 3 * 24 * HOUR
        await trio.sleep(2 * HOUR)
    assert hours(handler) == ["04T01", "04T02", "01T04"]


async def test_downtime_gives_one_run_and_the_first_start_none(autojump_clock):
    wall, handler = Wall(), Handler()
    for expected in ([], ["04T05"], ["04T05", "04T10"]):
        for _ in range(2):
            async with serving(handler, cron("0 * * * *", now=wall)):
                await trio.sleep(1)
        assert hours(handler) == expected
        wall.start += 5 * HOUR


@pytest.mark.parametrize(("backlog", "expected"), [(1, "04T05"), (100, "04T01")])
@pytest.mark.usefixtures("long_sleeps")
async def test_a_backed_up_queue_gives_one_run(backlog, expected, autojump_clock):
    handler = Handler("slow")
    sources = given("slow", "next"), cron("0 * * * *", now=Wall())
    async with serving(handler, *sources, backlog=backlog):
        await trio.sleep(5 * HOUR)
        handler.held["slow"].set()
        await trio.sleep(HOUR)
    assert hours(handler)[2:] == [expected, "04T06"]


async def test_two_schedules_that_meet_both_run_and_a_generator_may_wrap_one(autojump_clock):
    wall, handler = Wall("2027-01-04T00:59:50+00:00"), Handler()

    async def renamed():
        async for trigger in cron("0 1 * * *", now=wall):
            yield Trigger(trigger.key, "daily")

    async with serving(handler, cron("0 * * * *", now=wall), renamed()):
        await trio.sleep(20)
    assert sorted(trigger.payload for trigger in handler.triggers) == ["0 * * * *", "daily"]
    assert "svc/2027-01-04T01:00:00+00:00 (0 * * * *)" in statuses()
    wall.start += 48 * HOUR
    async with serving(handler, renamed()):
        await trio.sleep(1)
    assert hours(handler)[2:] == ["06T01"]
