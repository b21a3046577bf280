"""Loops in a flow's store: which rerun carries on, and which is new work."""

import attrs
import pytest

from orca_trio import (
    AnyError,
    Cancelled,
    DoneAgain,
    LoopOutcome,
    Result,
    Success,
    fan_out,
    flow,
    loop,
    open_sqlite_store,
    or_throw,
    stage,
    times,
    until_gates_green,
)
from orca_trio.testing import FakeBackend, WriteFile
from tests.flows.support import Memory, run_git

GREEN = until_gates_green(["grep", "-q", "42", "answer.py"])


@attrs.frozen
class Tally:
    names: tuple[str, ...] = ()


async def in_job(work, *arguments, **options):
    async with flow(job="job", **options):
        return or_throw(await work(*arguments))


def polishing(agent):
    return loop("polish").reason(agent, lambda c: c.state, fold=lambda _, r: r.output)


def exclaiming():
    return FakeBackend(lambda call: call.prompt + "!")


def commit_something(project):
    run_git(project, "commit", "--quiet", "--all", "--allow-empty", "--message", "Somebody's")


@pytest.mark.parametrize(
    ("state_type", "initial", "step"),
    [
        (None, 0, lambda n: n + 1),
        (None, Tally(), lambda tally: Tally((*tally.names, "x"))),
        (None, None, lambda text: f"{text}!"),
        (list[Tally], [], lambda tallies: [*tallies, Tally()]),
    ],
)
async def test_raising_a_guard_carries_on_with_a_state_of_any_type(
    project, state_type, initial, step
):
    agent = exclaiming()
    counting = loop("count", state_type).reason(agent, "go").step("add", step).until(times(3))
    assert (await in_job(counting.guard(max_iterations=2).run, initial)).stop_reason == "ceiling"
    assert (await in_job(counting.run, initial)).state == step(step(step(initial)))
    assert len(agent.calls) == 3


async def test_a_state_that_cannot_be_saved_does_not_stop_the_loop(project, caplog):
    counting = loop("odd").step("add", lambda things: [*things, object()]).until(times(2))
    for _ in range(2):
        assert len((await in_job(counting.run, [])).state) == 2
    assert "the state of the loop 'odd' cannot be saved" in caplog.text


async def test_a_loop_adds_no_checkpoint_to_the_flows_store():
    async with await Memory().open() as store, flow(store=store):
        await loop("count").step("add", lambda n: n + 1).until(times(2)).run(0)
        assert or_throw(await store.history()) == []


@pytest.mark.parametrize("given", [False, True])
async def test_each_input_has_a_place_of_its_own(project, given):
    async def polish_all(*drafts):
        async with or_throw(await open_sqlite_store("../db", str)) as store, flow(store=store):
            polish = polishing(agent).until(times(2))
            jobs = [lambda d=d: polish.run(d, store=store if given else None) for d in drafts]
            return [result.ok_value.state for result in await fan_out(jobs)]

    agent = exclaiming()
    assert await polish_all("intro", "outro") == ["intro!!", "outro!!"]
    assert await polish_all("outro", "new", "intro") == ["outro!!", "new!!", "intro!!"]
    assert len(agent.calls) == 6


async def test_the_same_loop_twice_in_a_flow_is_done_twice_and_then_never(project):
    async def twice():
        await polishing(agent).until(times(1)).run("a")
        return await polishing(agent).until(times(1)).run("a")

    agent = exclaiming()
    await in_job(twice)
    await in_job(twice)
    assert len(agent.calls) == 2


async def test_another_prompt_is_other_work_and_so_is_what_follows(project):
    async def work(prompt):
        outcome = await loop("x").reason(agent, prompt).until(times(1)).run()
        await stage("after", agent.run, "after")
        return outcome

    agent = exclaiming()
    for prompt in ("one", "one", "two", "two", "one"):
        await in_job(work, prompt)
    assert [call.prompt for call in agent.calls] == ["one", "after", "two", "after", "after"]


async def test_a_loop_in_a_stage_carries_on_when_the_guard_it_is_handed_is_raised(project):
    async def polish(bound) -> Result[LoopOutcome[str], AnyError]:
        return await polishing(agent).until(times(3)).guard(max_iterations=bound).run("a")

    agent = exclaiming()
    assert (await in_job(stage, "polish", polish, 2)).stop_reason == "ceiling"
    assert (await in_job(stage, "polish", polish, 5)).state == "a!!!"
    assert len(agent.calls) == 3


@pytest.mark.parametrize("how", ["reverted", "broken", "broken and committed"])
async def test_the_next_day_starts_with_a_new_count_and_new_tokens(project, how):
    fixed = WriteFile("answer.py", "VALUE = 42\n")
    agent = FakeBackend("nothing", fixed, "nothing", fixed)
    fixing = loop("fix").reason(agent, "Fix.").until(GREEN)
    guarded = fixing.guard(max_iterations=2, token_budget=220)
    for _ in range(2):
        outcome = await in_job(guarded.run)
        assert (outcome.converged, outcome.iterations, outcome.usage.total) == (True, 2, 220)
    (project / "answer.py").write_text("VALUE = 0\n" if how == "reverted" else "VALUE = 1\n")
    if "committed" in how:
        commit_something(project)
    for _ in range(2):
        outcome = await in_job(guarded.run)
        assert (outcome.converged, outcome.iterations, outcome.usage.total) == (True, 2, 220)
    assert len(agent.calls) == 4


async def test_a_guard_holds_until_it_is_raised_or_the_repository_moves_on(project):
    agent = FakeBackend(lambda _: "nothing")
    fixing = loop("fix").reason(agent, "Fix.").until(GREEN)
    for _ in range(2):
        await in_job(fixing.guard(max_iterations=1).run)
    assert len(agent.calls) == 1
    commit_something(project)
    assert (await in_job(fixing.guard(max_iterations=2).run)).iterations == 2
    assert len(agent.calls) == 2
    commit_something(project)
    assert (await in_job(fixing.guard(max_iterations=2).run)).iterations == 2
    assert len(agent.calls) == 4


async def test_a_counted_loop_whose_files_are_gone_starts_again(project):
    agent = FakeBackend(lambda call: WriteFile(call.prompt, "x"))
    writing = loop("write").reason(agent, lambda cycle: f"f{cycle.iteration}").until(times(2))
    await in_job(writing.run)
    (project / "f1").unlink()
    await in_job(writing.run)
    assert [call.prompt for call in agent.calls] == ["f1", "f2", "f1", "f2"]


@pytest.mark.parametrize("is_job", [True, False])
async def test_only_a_jobs_budget_is_renewed_and_only_once_head_has_moved(project, is_job):
    async def spend():
        async with flow(token_budget=100, **place):
            return type(await exclaiming().run("go"))

    place = {"job": "job"} if is_job else {"store": await Memory().open()}
    assert [await spend(), await spend()] == [Success, Cancelled]
    commit_something(project)
    assert [await spend(), await spend()] == [Success if is_job else Cancelled, Cancelled]


async def test_a_loop_does_not_write_all_its_files_down_in_every_cycle(project):
    def add_files(cycle):
        for number in range(30):
            (project / f"{cycle}-{number}").write_text("x")
        return cycle + 1

    async def rerun():
        async with flow(store=await memory.open()):
            await loop("add").step("add", add_files).until(times(20)).run(0)

    memory, written = Memory(), []
    write = memory.write
    memory.write = lambda records: (write(records), written.extend(records.values()))
    await rerun()
    assert 1 <= sum('"0-7"' in text for text in written) <= 3
    (project / "0-7").unlink()
    await rerun()
    assert (project / "0-7").exists()


async def test_a_loop_is_not_done_again_because_its_namesake_has_saved_first():
    records = []
    async with await Memory().open() as store, flow(store=store, on_event=records.append):
        for task in ("one", "two"):
            or_throw(await loop("fix").reason(FakeBackend("done"), task).until(times(1)).run())
    assert not [record for record in records if isinstance(record.what, DoneAgain)]
