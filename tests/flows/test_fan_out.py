from functools import partial

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Cancelled, Err, LoopOutcome, Ok, Success, Usage, fan_out
from orca_trio.testing import Delay, FakeBackend, Stall


async def after(seconds, result):
    await trio.sleep(seconds)
    return result


@given(
    plans=st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=12),
    limit=st.integers(1, 5),
    data=st.data(),
)
def test_order_bound_and_cleanup_hold_for_any_jobs(plans, limit, data):
    first = data.draw(st.none() | st.integers(1, len(plans)))
    expected = [Ok(index) if good else Err(index) for index, (_, good) in enumerate(plans)]
    running, successes = set(), []

    async def job(index):
        running.add(index)
        assert len(running) <= limit
        assert first is None or len(successes) < first, "it started after the race was over"
        try:
            await trio.sleep(plans[index][0])
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            running.remove(index)
        successes.extend([index] if plans[index][1] else [])
        return expected[index]

    jobs = [partial(job, index) for index in range(len(plans))]
    clock = trio.testing.MockClock(autojump_threshold=0)
    results = trio.run(partial(fan_out, jobs, limit=limit, first=first), clock=clock)

    assert running == set()
    assert [r.ok_value for r in results if isinstance(r, Ok)] == sorted(successes[:first])
    if first is None or sum(good for _, good in plans) < first:
        assert results == expected
    else:
        assert len(successes) >= first
        assert all(
            r == e or isinstance(r, Cancelled) for r, e in zip(results, expected, strict=True)
        )


async def test_a_losing_agent_has_stopped_when_the_race_returns(autojump_clock):
    agents = [FakeBackend(Stall()), FakeBackend([Delay(5), "won"])]
    lost, won = await fan_out([partial(agent.run, "go") for agent in agents], first=1)
    assert (type(lost), type(won), trio.current_time()) == (Cancelled, Success, 5)


async def test_a_loop_that_stopped_short_does_not_win(autojump_clock):
    stuck = Ok(LoopOutcome(None, "stuck", 3, Usage()))
    jobs = [partial(after, 1, stuck), partial(after, 2, Ok(2))]
    assert await fan_out(jobs, first=1) == [stuck, Ok(2)]


async def test_an_exception_stops_the_others_and_is_not_wrapped():
    async def crash():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fan_out([trio.sleep_forever, crash])


async def test_an_outer_cancellation_propagates(autojump_clock):
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await fan_out([trio.sleep_forever] * 3, limit=2, first=1)


async def test_no_jobs_is_still_a_checkpoint():
    with trio.testing.assert_checkpoints():
        assert await fan_out([]) == []


@pytest.mark.parametrize(
    ("jobs", "options", "complaint"),
    [
        ([Ok(1)], {}, "must be a function"),
        ([partial(after, 0, 42)], {}, "Result or an Outcome"),
        ([], {"limit": 0}, "greater than zero"),
        ([trio.sleep_forever], {"first": True}, "must be int"),
        ([trio.sleep_forever], {"first": 2}, "never be met"),
    ],
)
async def test_misuse_raises(jobs, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        await fan_out(jobs, **options)
