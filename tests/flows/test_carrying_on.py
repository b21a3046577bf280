"""A stage or a cycle that was cut short carries on inside its agents' runs."""

from functools import partial

import attrs
import pytest
import trio

from orca_trio import (
    AbortController,
    BackendFailed,
    Err,
    Notice,
    Ok,
    Outcome,
    Result,
    Success,
    TextDelta,
    fallback,
    fan_out,
    flow,
    loop,
    or_throw,
    stage,
    times,
    until_gates_green,
)
from orca_trio.testing import Answer, CallTool, Delay, FakeBackend, Stall, WriteFile
from tests.flows.support import Memory
from tests.support import first

LIMITED = BackendFailed("fake", "come back later", "rate_limited")


@attrs.define
class Job:
    """Runs a body on one store, and can stop it as a kill would: with nothing more saved."""

    memory: Memory = attrs.Factory(Memory)
    notices: list = attrs.Factory(list)

    async def run(self, body):
        def watch(record):
            if isinstance(record.what, Notice):
                self.notices.append(record.what.message)

        async with flow(store=await self.memory.open(), on_event=watch) as spent:
            before = spent.usage.total
            return await body(), spent.usage.total - before

    async def kill(self, body, *, once):
        """Cut it short once the store has been given all of these texts in one record."""
        saved, token, write = trio.Event(), trio.lowlevel.current_trio_token(), self.memory.write

        def watched_write(records):
            write(records)
            if any(all(text in each for text in once) for each in records.values()):
                token.run_sync_soon(saved.set)

        self.memory.write = watched_write
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.run, body)
            await saved.wait()
            after_the_kill = Memory(self.memory.records)
            nursery.cancel_scope.cancel()
        self.memory = after_the_kill


HALFWAY = [WriteFile("half", "x"), Stall()]
HALF_SAVED = ['"has_worked":true', '"half"']


async def test_the_session_is_resumed_and_told_to_carry_on(project):
    agent, job = FakeBackend(HALFWAY, "finished"), Job()
    await job.kill(lambda: stage("s", agent.run, "Do it."), once=HALF_SAVED)
    outcome, _ = await job.run(lambda: stage("s", agent.run, "Do it."))
    first, second = agent.calls
    assert (outcome.result.output, second.options.resume) == ("finished", first.session_id)
    assert "Carry on" in second.prompt
    assert "Do it." not in second.prompt


async def test_the_stage_answers_for_the_files_from_before_the_kill_too(project):
    agent, job = FakeBackend(HALFWAY, "finished", "again"), Job()
    await job.kill(lambda: stage("s", agent.run, "Do it."), once=HALF_SAVED)
    await job.run(lambda: stage("s", agent.run, "Do it."))
    (project / "half").unlink()
    outcome, _ = await job.run(lambda: stage("s", agent.run, "Do it."))
    assert (outcome.result.output, agent.calls[-1].options.resume) == ("again", None)


async def test_before_any_tool_call_the_prompt_is_given_again(project):
    agent, job = FakeBackend(Stall(), "finished"), Job()
    await job.kill(lambda: stage("s", agent.run, "Do it."), once=['"session_id":"fake'])
    await job.run(lambda: stage("s", agent.run, "Do it."))
    assert agent.calls[1].options.resume == agent.calls[0].session_id
    assert agent.calls[1].prompt.startswith("Do it.\n\nYou were interrupted")


class Forgetful(FakeBackend):
    supports = FakeBackend.supports - {"resume", "fork"}


@pytest.mark.parametrize("kind", [FakeBackend, Forgetful])
async def test_a_run_that_cannot_be_resumed_starts_again_with_a_notice(project, kind):
    before, after, job = kind(HALFWAY), kind("finished"), Job()
    await job.kill(lambda: stage("s", before.run, "Do it."), once=HALF_SAVED)
    outcome, _ = await job.run(lambda: stage("s", after.run, "Do it."))
    assert (outcome.result.output, after.calls[0].options.resume) == ("finished", None)
    assert after.calls[0].prompt.startswith("Do it.\n\nAn earlier attempt")
    assert "cannot be resumed" in job.notices[-1]


@pytest.mark.parametrize("change", ["prompt", "files"])
async def test_a_session_is_not_resumed_for_other_work_or_without_its_files(project, change):
    agent, job = FakeBackend(HALFWAY, "finished"), Job()
    await job.kill(lambda: stage("s", agent.run, "Do it."), once=HALF_SAVED)
    prompt = "Do that." if change == "prompt" else "Do it."
    if change == "files":
        (project / "half").unlink()
    await job.run(lambda: stage("s", agent.run, prompt))
    assert (agent.calls[1].prompt, agent.calls[1].options.resume) == (prompt, None)


def two_runs(agent):
    async def both() -> Result[list[str], object]:
        plan = await agent.run("Plan.", schema=list[str])
        if not isinstance(done := await agent.run(f"Do {plan.result.structured}."), Success):
            return Err(done)
        return Ok(plan.result.structured) if done.result.output != "bad" else Err("bad")

    return lambda: stage("s", both)


async def test_a_run_that_had_finished_is_not_paid_for_again(project):
    agent, job = FakeBackend(Answer(["a"]), HALFWAY, "finished"), Job()
    await job.kill(two_runs(agent), once=HALF_SAVED)
    assert await job.run(two_runs(agent)) == (Ok(["a"]), 110)
    assert [call.options.resume is not None for call in agent.calls] == [False, False, True]


@pytest.mark.parametrize(
    ("replies", "sends", "answer"),
    [
        (["steered", LIMITED], 1, "steered"),
        (["steered", LIMITED, "steered again"], 2, "steered again"),
        ([[WriteFile("half", "x"), LIMITED], "carried on"], 1, "carried on"),
    ],
)
async def test_an_answer_from_before_a_message_is_never_used(
    project, replies, sends, answer, autojump_clock
):
    agent, job = FakeBackend(["stale", Delay(10)], *replies, "done"), Job()
    messages = ["Mind the alias."] * sends

    async def work() -> Result[str, object]:
        async with agent.autonomous("Plan.") as convo:
            if not agent.calls:
                await first(convo, TextDelta)
            if messages:
                assert await convo.send(messages.pop()) == Ok(None)
            if not isinstance(plan := await convo.await_result(), Success):
                return Err(plan)
        done = await agent.run("Do it.")
        return Ok(plan.result.output) if isinstance(done, Success) else Err(done)

    assert (await job.run(partial(stage, "s", work)))[0].is_err()
    assert (await job.run(partial(stage, "s", work)))[0] == Ok(answer)
    assert [call.prompt for call in agent.calls].count("Plan.") == 1


async def test_a_usage_limit_costs_no_finished_work_either(project):
    agent = FakeBackend(Answer(["a"]), [WriteFile("half", "x"), LIMITED], LIMITED, "finished")
    job = Job()
    results = [(await job.run(two_runs(agent)))[0].ok() for _ in range(3)]
    assert results == [None, None, ["a"]]
    assert {call.options.resume for call in agent.calls[2:]} == {agent.calls[1].session_id}


async def test_a_run_that_failed_before_it_did_anything_starts_as_at_first(project):
    agent, job = FakeBackend(Answer(["a"]), LIMITED, "finished"), Job()
    await job.run(two_runs(agent))
    await job.run(two_runs(agent))
    assert (agent.calls[2].prompt, agent.calls[2].options.resume) == ("Do ['a'].", None)


@pytest.mark.parametrize("ending", ["bad", [WriteFile("half", "x"), BackendFailed("fake", "no")]])
async def test_a_stage_that_failed_for_good_asks_afresh(project, ending):
    agent, job = FakeBackend(Answer(["a"]), ending, Answer(["b"]), "good"), Job()
    assert (await job.run(two_runs(agent)))[0].is_err()
    assert (await job.run(two_runs(agent)))[0] == Ok(["b"])
    assert {call.options.resume for call in agent.calls} == {None}


async def test_a_watched_turn_of_a_session_is_carried_on_too(project):
    async def talk() -> Outcome:
        async with agent.session() as session:
            await session.run("Look.")
            async with session.autonomous("Do it.") as convo:
                return await convo.await_result()

    agent, job = FakeBackend("seen", HALFWAY, "finished"), Job()
    await job.kill(lambda: stage("s", talk), once=HALF_SAVED)
    await job.run(lambda: stage("s", talk))
    assert (len(agent.calls), agent.calls[-1].history) == (3, ("Look.", "Do it."))


async def test_the_backend_that_was_fallen_back_on_is_resumed(project):
    first = FakeBackend(lambda _: LIMITED, tag="first")
    second, job = FakeBackend(HALFWAY, "finished", tag="second"), Job()
    await job.kill(lambda: stage("s", fallback(first, second).run, "Do it."), once=HALF_SAVED)
    outcome, _ = await job.run(lambda: stage("s", fallback(first, second).run, "Do it."))
    assert (outcome.result.backend, outcome.session_id) == ("second", second.calls[0].session_id)


async def test_the_runs_of_a_tool_are_never_answered_from_the_store(project):
    async def consult() -> str:
        """Ask for advice."""
        return (await adviser.run("What now?")).result.output

    adviser = FakeBackend("old advice", "new advice")
    agent = FakeBackend([CallTool("consult"), *HALFWAY], CallTool("consult"), tools=[consult])
    job = Job()
    await job.kill(lambda: stage("s", agent.run, "Do it."), once=HALF_SAVED)
    await job.run(lambda: stage("s", agent.run, "Do it."))
    assert len(adviser.calls) == 2


async def test_a_cycle_is_finished_before_its_half_done_work_is_measured(project):
    agent, job = FakeBackend(HALFWAY, WriteFile("rest", "x")), Job()
    fixing = loop("fix").reason(agent, "Do it.").until(until_gates_green(["cat", "half"]))
    await job.kill(fixing.run, once=HALF_SAVED)
    outcome = or_throw((await job.run(fixing.run))[0])
    assert (outcome.converged, outcome.iterations, (project / "rest").exists()) == (True, 1, True)
    assert agent.calls[1].options.resume == agent.calls[0].session_id


async def test_a_cycle_keeps_the_steps_that_it_had_finished(project):
    agent, job = FakeBackend("1", "2", "3", HALFWAY, "4"), Job()
    asking = loop("ask", str).reason(agent, "Go.", fold=lambda text, result: text + result.output)
    twice = asking.reason(agent, "Go.", fold=lambda text, result: text + result.output)
    await job.kill(lambda: twice.until(times(2)).run(""), once=HALF_SAVED)
    assert or_throw((await job.run(lambda: twice.until(times(2)).run("")))[0]).state == "1234"


async def test_saving_takes_no_time_on_a_mock_clock(project, autojump_clock):
    agent = FakeBackend([WriteFile("half", "x"), "finished"])
    async with flow(job="job"):
        assert (await stage("s", agent.run, "Do it.")).result.output == "finished"
    assert trio.current_time() < 30


async def test_a_replayed_answer_is_the_same_input_to_the_next_stage(project):
    async def build(plan) -> Outcome:
        return await agent.run(f"Build {plan.result.output}.")

    async def whole() -> Outcome:
        await stage("build", build, await agent.run("Plan."))
        return await agent.run("Test.")

    agent, job = FakeBackend("a plan", "built", HALFWAY, "tested"), Job()
    await job.kill(lambda: stage("s", whole), once=HALF_SAVED)
    assert (await job.run(lambda: stage("s", whole)))[0].result.output == "tested"


async def test_the_runs_after_one_that_is_asked_anew_are_not_replayed(project):
    async def whole() -> Outcome:
        await agent.run((project / "request").read_text())
        review = await agent.run("Review it.")
        return await agent.run(f"Mend {review.result.output}.")

    agent, job = FakeBackend("a", "the parser", LIMITED, "b", "the lexer", lambda _: "ok"), Job()
    for request in ("Add a parser.", "Add a lexer."):
        (project / "request").write_text(request)
        await job.run(lambda: stage("s", whole))
    assert agent.calls[-1].prompt == "Mend the lexer."


@pytest.mark.parametrize("apart_by", ["tag", "env", "effort"])
async def test_parallel_runs_of_one_prompt_get_their_own_answers_back(project, apart_by):
    def reviewer(name):
        options = {"tag": name, "env": {"NAME": name}, "effort": name}
        return FakeBackend(name, **{apart_by: options[apart_by]})

    async def poll() -> Result[list[str], object]:
        asked = await fan_out([partial(each.run, "Review.") for each in reviewers], limit=1)
        answers = [outcome.result.output for outcome in asked]
        return Ok(answers) if isinstance(await judge.run("Judge."), Success) else Err(answers)

    reviewers, judge, job = [reviewer("low"), reviewer("high")], FakeBackend(LIMITED, "ok"), Job()
    assert (await job.run(lambda: stage("s", poll)))[0] == Err(["low", "high"])
    reviewers.reverse()
    assert await job.run(lambda: stage("s", poll)) == (Ok(["high", "low"]), 110)


@pytest.mark.parametrize("stopped_by", ["budget", "signal", "inner stage", "loop", "inner cycle"])
async def test_a_stop_that_will_pass_costs_no_answer_however_the_stage_reports_it(
    project, stopped_by
):
    async def whole() -> Result[None, str]:
        await planner.run("Plan.")
        return Ok(None) if await go_on(is_first=not attempts.pop(0)) else Err("it stopped")

    async def go_on(is_first):
        worker = FakeBackend(lambda _: LIMITED if is_first and "inner" in stopped_by else "done")
        if stopped_by == "budget":
            async with flow(token_budget=1 if is_first else 1000):
                await worker.run("Begin.")
                return isinstance(await worker.run("Work."), Success)
        if stopped_by == "signal":
            if is_first:
                (controller := AbortController()).abort()
                return isinstance(await worker.run("Work.", signal=controller.signal), Success)
            return True
        if stopped_by == "inner stage":
            return isinstance(await stage("work", worker.run, "Work."), Success)
        working = loop("work").reason(worker, "Work.").until(times(2))
        outcome = await working.guard(max_iterations=1 if is_first else 2).run()
        return outcome.is_ok() and outcome.ok_value.converged

    planner, job, attempts = FakeBackend(lambda _: "a plan"), Job(), [0, 1]
    results = [(await job.run(lambda: stage("s", whole)))[0] for _ in range(2)]
    assert (results, len(planner.calls)) == ([Err("it stopped"), Ok(None)], 1)


async def test_a_cycle_whose_stage_met_a_usage_limit_is_finished_before_it_is_measured(project):
    agent, job = FakeBackend([WriteFile("half", "x"), LIMITED], WriteFile("rest", "x")), Job()
    fixing = loop("fix").step("work", lambda _: stage("s", agent.run, "Do it."))
    run = fixing.until(until_gates_green(["cat", "half"])).run
    assert (await job.run(run))[0].is_err()
    assert or_throw((await job.run(run))[0]).converged
    assert (project / "rest").exists()
