"""Flows with realistic mistakes fail `check_flow`, with the point and the cause."""

import os
import re
import time
import uuid
from pathlib import Path

import pytest
import trio

from orca_trio import GitHub, flow, gh, git, ok, or_throw, stage
from orca_trio.testing import FakeBackend, Shell, WriteFile, check_flow

MISTAKES = []


def mistake(*expected):
    def register(body):
        MISTAKES.append(pytest.param(body, expected, id=body.__name__))

    return register


@mistake("cut after an agent's answer", "pays again for the agent's run 'Plan.'", "outside any")
async def run_outside_a_stage(agent):
    await agent.run("Plan.")
    await stage("build", agent.run, "Build.")


@mistake("cut after an agent's Shell", "pays again", "put it in a `stage`")
async def long_run_outside_a_stage(agent):
    await FakeBackend(Shell("echo x >> notes"), sandbox=False).run("Take notes.")


@mistake("in the file 'CHANGES'", "+built", "must bear repeating")
async def append_outside_a_stage(agent):
    with open("CHANGES", "a") as changes:
        changes.write("built\n")
    await stage("build", agent.run, "Build.")


@mistake("cut just before the stage 'count' is saved", "the file 'counter'", "-1", "+2")
async def counter_in_a_stage(agent):
    async def count() -> None:
        Path("counter").write_text(str(int(Path("counter").read_text()) + 1))

    await stage("count", count)


@mistake("in the file 'CHANGES'")
async def append_of_a_time(agent):
    with open("CHANGES", "a") as changes:
        changes.write(f"{time.time()}\n")
    await stage("build", agent.run, "Build.")


@mistake("pays again", "Its name has changed from the stage 'build 1")
async def time_in_a_stages_name(agent):
    await stage(f"build {int(time.time())}", agent.run, "Build.")


@mistake("does the stage 'nap ", "Its name has changed")
async def random_name_of_a_stage_with_no_agent(agent):
    await stage(f"nap {uuid.uuid4()}", trio.sleep, 0, returns=None)


@mistake("pays again for the agent's run 'Build ticket", "This time its prompt is", "random values")
async def random_id_in_the_arguments(agent):
    await stage("build", agent.run, f"Build ticket {uuid.uuid4()}.")


@mistake("does the stage 'nap' again, since its inputs have changed")
async def time_in_the_arguments(agent):
    await stage("nap", trio.sleep, time.time() % 1 / 1000, returns=None)


@mistake("pays again", "This time its prompt is", "'new'", "what earlier work changes")
async def argument_that_the_stage_changes(agent):
    await stage("build", FakeBackend(WriteFile("new", "")).run, f"See {sorted(os.listdir())}.")


@mistake("pays again for the agent's run 'Plan", "This time its prompt is")
async def random_prompt_inside_a_stage(agent):
    async def both() -> None:
        await agent.run(f"Plan {time.time()}.")
        await agent.run("Build.")

    await stage("both", both)


@mistake("the stage 'plan' is saved", "the prompt in the stage 'build'", "+Build [].", "returns")
async def state_in_a_closures_list(agent):
    tasks = []

    async def plan() -> None:
        tasks.append("parser")

    async def build() -> None:
        await agent.run(f"Build {tasks}.")

    await stage("plan", plan)
    await stage("build", build)


@mistake("in the result", "-result[] = 'parser'", "+result = []", "is skipped runs none")
async def result_in_a_closures_list(agent):
    built = []

    async def build() -> None:
        built.append("parser")

    await stage("build", build)
    return built


@mistake("cut after `git branch`", "raises BranchAlreadyExists")
async def branch_created_twice(agent):
    or_throw(await git().branch("fix"))
    await stage("build", agent.run, "Build.")


@mistake("cut after `git commit`", "raises NothingToCommit")
async def commit_that_needs_something_staged(agent):
    await stage("build", FakeBackend(WriteFile("new", "")).run, "Build.")
    or_throw(await git().add(["."]))
    or_throw(await git().commit("Build"))


@mistake("cut after a comment on #7", "posts the comment 'Started.' on #7 again", "outside any")
async def comment_outside_a_stage(agent):
    await gh().comment(7, "Started.")
    await stage("build", agent.run, "Build.")


@mistake("posts the comment 'Started.'", "in the stage 'build': give it a stage of its own")
async def comment_before_a_run_with_a_fake_of_its_own(agent):
    class Quiet(GitHub):
        async def comment(self, number, body):
            return ok("url")

    async def build() -> None:
        await gh().comment(7, "Started.")
        await agent.run("Build.")

    async with flow(gh=Quiet()):
        await stage("build", build)


@mistake("raises FileExistsError")
async def cleanup_that_a_kill_skips(agent):
    Path("lock").touch(exist_ok=False)
    try:
        await stage("build", agent.run, "Build.")
    finally:
        with trio.CancelScope(shield=True):
            await trio.Path("lock").unlink()


@mistake("raises SystemExit: it is locked")
async def exit_on_a_stale_lock(agent):
    if Path("lock").exists():
        raise SystemExit("it is locked")
    Path("lock").touch()
    await stage("build", agent.run, "Build.")


@mistake("raises FileExistsError")
async def error_in_a_nursery(agent):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.Path("out").mkdir)
    await stage("build", agent.run, "Build.")


@mistake("in the result", "+result = None")
async def state_in_the_environment(agent):
    async def plan() -> None:
        os.environ["THE_PLAN"] = "a plan"

    await stage("plan", plan)
    return os.environ.get("THE_PLAN")


@mistake("pays again", "The job has another name this time")
async def random_name_of_a_job(agent):
    async with flow(job=f"nightly {uuid.uuid4()}"):
        await stage("build", agent.run, "Build.")


@mistake("the flow saves nothing")
async def job_with_no_stage(agent):
    pass


@pytest.mark.parametrize(("body", "expected"), MISTAKES)
async def test_a_mistake_is_named(body, expected):
    async def job():
        async with flow(job="work"):
            return await body(FakeBackend(lambda call: "done"))

    with pytest.raises(AssertionError) as caught:
        await check_flow(job, files={"counter": "0"})
    assert [part for part in expected if part not in str(caught.value)] == [], caught.value
    assert re.match(r"cut .* \(point \d+ of \d+\), the rerun |the flow saves", str(caught.value))


async def test_a_flow_with_no_job_is_told_that_it_saves_nothing():
    async def job():
        async with flow():
            await stage("build", FakeBackend("done").run, "Build.")

    with pytest.raises(AssertionError, match=r"saves nothing.*flow\(job=\.\.\.\)"):
        await check_flow(job)


async def test_memory_that_outlasts_the_job_is_named():
    calls = []

    async def job():
        calls.append(1)
        async with flow(job="work"):
            await stage("nap", trio.sleep, 0, returns=None)
        return len(calls)

    with pytest.raises(AssertionError, match="two unbroken runs give different results"):
        await check_flow(job)


async def test_a_rerun_that_hangs_is_named(autojump_clock):
    async def job():
        async def prepare() -> None:
            ready.set()

        ready = trio.Event()
        async with flow(job="work"):
            await stage("prepare", prepare)
            await ready.wait()

    with pytest.raises(AssertionError, match=r"'prepare' is saved.*has not ended after 2 s"):
        await check_flow(job, patience=2)
