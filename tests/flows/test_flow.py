from functools import partial

import pytest
import trio

from orca_trio import (
    BackendFailed,
    Cancelled,
    Failed,
    FileSystemError,
    Git,
    Success,
    UnsupportedFeature,
    Usage,
    UsageUpdate,
    fan_out,
    flow,
    git,
    stage,
)
from orca_trio.testing import Delay, Delegate, FakeBackend, Stall, WriteFile
from tests.flows.support import Memory
from tests.support import first

TEN = Usage(input=10, cost_usd=1.0)
UNPRICED = UsageUpdate(Usage(input=10))


def agent(*replies, usage=TEN):
    return FakeBackend(*replies, lambda call: "done", usage=usage)


def refused(outcome):
    return isinstance(outcome, Failed) and isinstance(outcome.error, UnsupportedFeature)


async def test_usage_counts_successful_failed_running_and_cancelled_runs():
    backend = agent("fine", BackendFailed("fake", "broke"), Stall())
    async with flow() as f:
        await backend.run("succeed")
        await backend.run("fail")
        async with backend.autonomous("hang") as convo:
            await first(convo, UsageUpdate)
            assert f.usage == Usage(input=30, cost_usd=3.0)
    await backend.run("outside")
    assert f.usage == Usage(input=30, cost_usd=3.0)


async def test_running_totals_are_not_added_up():
    async with flow(token_budget=25) as f:
        outcome = await agent([UsageUpdate(Usage(input=n)) for n in (10, 15, 20)]).run("go")
    assert isinstance(outcome, Success)
    assert (f.usage.total, f.exhausted) == (20, False)


async def test_nested_flows_inherit_and_count_against_each_other(tmp_path):
    (tmp_path / "inner").mkdir()
    backend, fake = agent(), Git()
    async with flow(cwd=tmp_path, git=fake, token_budget=25) as outer:
        await backend.run("one")
        async with flow(cwd="inner", token_budget=1000) as inner:
            assert git() is fake
            assert isinstance(await backend.run("two"), Success)
            assert isinstance(await backend.run("three"), Success)
            assert isinstance(await backend.run("four"), Cancelled)
    assert git() is not fake
    assert [call.options.cwd for call in backend.calls[:2]] == [tmp_path, tmp_path / "inner"]
    assert (outer.usage.total, inner.usage.total) == (30, 20)
    assert (outer.exhausted, inner.exhausted) == (True, False)


@pytest.mark.parametrize(
    ("budget", "told"), [({"token_budget": 30}, "30 tokens"), ({"cost_budget": 3}, "$3")]
)
async def test_a_spent_budget_cancels_running_agents_and_starts_no_more(
    budget, told, autojump_clock
):
    backend = FakeBackend(lambda call: Stall(), usage=TEN)
    async with flow(**budget):
        outcomes = await fan_out([partial(backend.run, "hang")] * 5, limit=3)
    assert outcomes == [Cancelled(f"the flow has spent its budget of {told}")] * 5
    assert len(backend.calls) == 3


async def test_a_cost_budget_refuses_a_backend_that_reports_no_cost():
    backend = agent(usage=Usage(input=10))
    async with flow(cost_budget=5):
        assert refused(await backend.run("go"))
        assert isinstance(await agent().run("go"), Success)
    assert backend.calls == []


async def test_a_price_that_comes_at_the_end_of_the_turn_is_in_time():
    async with flow(cost_budget=5) as f:
        assert isinstance(await agent([UNPRICED, UsageUpdate(TEN)]).run("go"), Success)
    assert (f.usage, f.exhausted) == (TEN, False)


async def test_a_run_cut_short_without_a_price_counts_at_the_average():
    backend = agent("priced", [UNPRICED, BackendFailed("fake", "crashed")])
    async with flow(cost_budget=3) as f:
        outcomes = [type(await backend.run("go")) for _ in range(4)]
    assert outcomes == [Success, Failed, Success, Cancelled]
    assert f.usage == Usage(input=30, cost_usd=None)


@pytest.mark.parametrize("ending", ["a success", BackendFailed("fake", "crashed")])
async def test_a_cost_budget_that_cannot_be_enforced_stops_everything(ending, autojump_clock):
    async with flow(cost_budget=100), agent(Delay(30)).autonomous("bystander") as bystander:
        await agent([UNPRICED, ending]).run("go")
        assert "no price" in (await bystander.await_result()).reason
        assert refused(await agent().run("later"))


@pytest.mark.parametrize("stored", [False, True])
async def test_exceptions_leave_as_they_are(stored):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with flow(store=await Memory().open() if stored else None):
            raise error
    assert caught.value is error


async def test_a_rerun_goes_on_with_what_a_cancelled_flow_had_spent():
    store, backend = await Memory().open(), agent()
    with trio.CancelScope() as scope:
        async with flow(store=store, cost_budget=1.5):
            await backend.run("one")
            scope.cancel()
            await trio.sleep_forever()
    async with flow(store=store, cost_budget=1.5) as f:
        assert f.usage == TEN
        assert isinstance(await backend.run("two"), Success)
        assert isinstance(await backend.run("three"), Cancelled)
    async with flow(store=store, cost_budget=1.5) as f:
        assert f.exhausted


async def test_usage_is_saved_while_the_run_is_still_going():
    memory, written, token = Memory(), trio.Event(), trio.lowlevel.current_trio_token()
    store, write = await memory.open(), memory.write
    async with flow(store=store):
        memory.write = lambda records: (write(records), token.run_sync_soon(written.set))
        async with agent(Stall()).autonomous("hang"):
            await written.wait()
            after_a_kill = Memory(memory.records)
    async with flow(store=await after_a_kill.open()) as f:
        assert f.usage == TEN


async def test_a_nested_budget_is_not_renewed_either():
    async def spend() -> None:
        async with flow(token_budget=15):
            seen.append(type(await agent().run("go")))
        raise KeyError

    seen, store = [], await Memory().open()
    for _ in range(3):
        async with flow(store=store):
            with pytest.raises(KeyError):
                await stage("spend", spend)
    assert seen == [Success, Success, Cancelled]


async def test_usage_that_cannot_be_saved_is_raised_at_the_end():
    async def spend():
        async with flow(store=await memory.open()):
            memory.full = True
            await agent().run("go")

    memory = Memory()
    with pytest.raises(FileSystemError, match="No space"):
        await spend()


@pytest.mark.parametrize(
    "options",
    [{"token_budget": 0}, {"cost_budget": float("nan")}, {"cwd": 3}, {"store": "state.db"}],
)
def test_misuse_raises_at_the_call(options):
    with pytest.raises((TypeError, ValueError)):
        flow(**options)


async def test_entering_is_a_checkpoint_and_happens_once():
    block = flow()
    with trio.testing.assert_checkpoints():
        async with block:
            pass
    with pytest.raises(RuntimeError, match="already been entered"):
        async with block:
            pass


@pytest.mark.parametrize("budget", [{"token_budget": 5}, {"cost_budget": 0.5}])
async def test_an_answer_that_is_complete_when_it_spends_the_budget_is_kept(budget, tmp_path):
    backend = agent([WriteFile("file", "text"), "the answer"])
    async with flow(cwd=tmp_path, **budget) as f:
        assert (await backend.run("one")).result.output == "the answer"
        assert isinstance(await backend.run("two"), Cancelled)
    assert (f.exhausted, len(backend.calls)) == (True, 1)


async def test_a_complete_answer_is_kept_however_long_its_cleanup_takes(autojump_clock):
    class SlowToClose(FakeBackend):
        async def drive(self, turn):
            turn.on_cleanup(partial(trio.sleep, 9))
            return await super().drive(turn)

    async with flow(token_budget=5):
        assert isinstance(await SlowToClose("done").run("go"), Success)


@pytest.mark.parametrize(
    ("script", "seconds"),
    [
        ([Delegate("look around"), UsageUpdate(TEN), Stall()], 0),
        (["so far", UsageUpdate(TEN), Delay(1), Stall("and more")], 1),
        (["so far", UsageUpdate(TEN), Stall()], 2),
    ],
    ids=["it called a tool", "it goes on", "it hangs"],
)
async def test_a_run_that_is_not_ending_is_stopped(script, seconds, autojump_clock):
    async with flow(token_budget=5):
        assert isinstance(await agent(script).run("go"), Cancelled)
    assert trio.current_time() == seconds


@pytest.mark.parametrize("wait", [0, 2])
async def test_a_run_that_outlives_its_flow_is_still_stopped(wait, autojump_clock):
    async with trio.open_nursery() as nursery:
        async with flow(token_budget=5):
            convo = agent([Delay(wait), Stall()]).start_soon(nursery, "go")
            await trio.sleep(1)
        assert isinstance(await convo.await_result(), Cancelled)
