import pytest
import trio

from orca_trio import FileSystemError, LoopOutcome, Ok, Usage, flow, loop, or_throw, stage, times
from orca_trio.testing import FakeBackend
from tests.flows.support import Memory

COUNTING = loop("count", int).step("add", lambda n: n + 1)


def agent():
    return FakeBackend(lambda call: "done", usage=Usage(input=10))


async def test_a_rerun_carries_on_with_state_count_and_tokens():
    def crash_once(n):
        if n == 103 and len(backend.calls) == 3:
            raise KeyError

    store, backend = await Memory().open(), agent()
    counting = COUNTING.reason(backend, "go").step("crash", crash_once).until(times(4))
    with pytest.raises(KeyError):
        await counting.run(100, store=store)
    finished = Ok(LoopOutcome(104, "converged", 4, Usage(input=50)))
    assert await counting.run(100, store=store) == finished
    assert await counting.run(100, store=store) == finished
    states = [or_throw(await store.load(hash)) for hash in or_throw(await store.history())]
    assert states == [101, 102, 103, 104]


async def test_a_spent_token_budget_stays_spent_until_it_is_raised():
    store, backend = await Memory().open(), agent()
    counting = COUNTING.reason(backend, "go").until(times(3))
    for _ in range(2):
        outcome = or_throw(await counting.guard(token_budget=15).run(0, store=store))
        assert (outcome.stop_reason, len(backend.calls)) == ("budget_exhausted", 2)
    assert or_throw(await counting.guard(token_budget=99).run(0, store=store)).converged


async def test_only_running_time_counts_against_the_wall_clock(mock_clock):
    store, goal = await Memory().open(), [9]
    slow = COUNTING.step("wait", lambda n: mock_clock.jump(10)).until(lambda n: goal[0] - n)

    async def rerun(**guards):
        mock_clock.jump(1000)
        outcome = or_throw(await slow.guard(wall_clock=35, **guards).run(0, store=store))
        return outcome.stop_reason, outcome.iterations

    assert await rerun(max_iterations=2) == ("ceiling", 2)
    assert await rerun() == ("timeout", 4)
    assert await rerun() == ("timeout", 4)
    goal[0] = 4
    assert await rerun() == ("converged", 4)


async def test_a_finished_cycle_is_saved_despite_a_cancellation():
    store = await Memory().open()
    with trio.CancelScope() as scope:
        await COUNTING.step("cancel", lambda n: scope.cancel()).until(times(5)).run(0, store=store)
    assert scope.cancelled_caught
    assert await store.load() == Ok(1)
    assert or_throw(await COUNTING.until(times(1)).run(0, store=store)).state == 1
    assert len(or_throw(await store.history())) == 1


async def test_loops_and_other_code_can_share_a_store():
    store = await Memory().open()
    await COUNTING.until(times(1)).run(0, store=store)
    await loop("other").step("add", lambda n: n + 1).until(times(3)).run(50, store=store)
    await loop("stateless").step("nothing", lambda _: None).until(times(2)).run(store=store)
    await store.checkpoint(999)
    assert or_throw(await COUNTING.until(times(2)).run(0, store=store)).state == 2


async def test_one_loop_cannot_run_twice_at_once_on_a_store():
    store = await Memory().open()
    started = trio.Event()

    async def hold(n):
        started.set()
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: COUNTING.step("hold", hold).until(times(1)).run(0, store=store))
        await started.wait()
        with pytest.raises(RuntimeError, match="already running"):
            await COUNTING.until(times(1)).run(0, store=store)
        nursery.cancel_scope.cancel()


async def test_a_cycle_that_is_half_saved_is_an_err_and_is_repeated():
    memory = Memory()
    store, memory.refusing = await memory.open(), '"iterations":2'
    result = await COUNTING.until(times(3)).run(0, store=store)
    assert isinstance(result.err_value, FileSystemError)
    memory.refusing = None
    assert or_throw(await COUNTING.until(times(3)).run(0, store=store)).state == 3


async def test_a_state_that_no_longer_fits_is_an_err():
    memory = Memory()
    await COUNTING.until(times(1)).run(0, store=await memory.open())
    result = await COUNTING.until(times(2)).run(0, store=await memory.open(list[str]))
    assert "does not fit" in str(result.err_value)


async def test_each_cycle_has_stage_names_of_its_own():
    async def add(n: int) -> int:
        return n + 1

    staged = loop("x").step("add", lambda n: stage("add", add, n)).until(times(3))
    async with flow(store=await Memory().open()):
        assert or_throw(await staged.run(0)).state == 3


async def test_no_kill_leaves_a_cycle_checkpointed_but_not_counted():
    memory, moments = Memory(), []
    store, write = await memory.open(), memory.write
    memory.write = lambda records: (write(records), moments.append(Memory(memory.records)))
    await COUNTING.until(times(3)).run(0, store=store)
    assert len(moments) >= 3
    for after_a_kill in moments:
        store = await after_a_kill.open()
        assert or_throw(await COUNTING.until(times(3)).run(0, store=store)).state == 3
        assert len(or_throw(await store.history())) == 3
