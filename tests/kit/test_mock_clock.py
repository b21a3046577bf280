"""Under an autojump clock, real work meets no false timeout, and a real hang still ends."""

import time

import pytest
import trio

from orca_trio import (
    Ok,
    command,
    flow,
    fs,
    git,
    loop,
    open_snapshot_store,
    or_throw,
    review_and_fix,
    stage,
    until_gates_green,
)
from orca_trio.testing import Answer, CallTool, Delay, FakeBackend, WriteFile
from tests.flows.support import make_project
from tests.support import result_of

GATE = ["grep", "42", "answer.py"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))


async def test_gates_worktrees_stores_and_reviews_meet_no_false_timeout(autojump_clock):
    fixer = FakeBackend([Delay(200), WriteFile("answer.py", "VALUE = 42\n")])
    reviewer = FakeBackend(lambda call: Answer({"findings": []}))
    repair = loop("repair").reason(fixer, "Fix it.").until(until_gates_green(GATE))
    with trio.fail_after(300):
        async with or_throw(await open_snapshot_store(".orca", int)) as store, flow(store=store):
            async with git().worktree() as made:
                assert or_throw(await repair.guard(wall_clock=290).run()).converged
                or_throw(await fs().write_text("NOTES", "fixed"))
                assert or_throw(await review_and_fix(fixer, reviewer, gates=[GATE])).converged
                or_throw(await git().commit_changes("Fix it"))
            or_throw(await git().fast_forward(or_throw(made).branch))
        assert isinstance(await command().run(GATE), Ok)
    assert trio.current_time() >= 200
    assert (autojump_clock.rate, autojump_clock.autojump_threshold) == (0, 0)


async def test_a_command_that_hangs_is_ended_in_real_time(autojump_clock):
    began = time.monotonic()
    error = (await command().run(["sleep", "600"], timeout=0.1)).unwrap_err()
    assert "timed out after 0.1 s" in error.stderr
    with trio.move_on_after(0.1) as scope:
        await command().run(["sleep", "600"])
    assert scope.cancelled_caught
    assert time.monotonic() - began >= 0.2


async def test_a_jobs_own_bookkeeping_and_a_sync_tool_take_no_time(autojump_clock):
    def slow() -> str:
        time.sleep(0.02)
        return "ok"

    agent = FakeBackend([CallTool("slow"), WriteFile("a", ""), Delay(30)], tools=[slow])
    with trio.fail_after(31):
        async with flow(job="timed"):
            result_of(await stage("work", agent.run, "go"))
    assert trio.current_time() == 30
