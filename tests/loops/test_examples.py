"""The code of docs/examples.md, with FakeBackend."""

import signal

import trio

from orca_trio import BackendFailed, Err, Ok, flow, open_sqlite_store, or_throw
from orca_trio.testing import Answer, FakeBackend, Stall, WriteFile
from tests.flows.killed import REQUEST, doomed_build
from tests.flows.support import load_examples, run_git

examples = load_examples()
FIX = WriteFile("answer.py", "VALUE = 42\n")


async def test_repair_review_commit(project):
    def reply(call):
        if call.options.access == "read-only":
            untidy = [{"path": "answer.py", "problem": "a stray comment"}]
            return Answer({"findings": untidy if "# hack" in call.prompt else []})
        if "a stray comment" in call.prompt:
            return FIX
        assert "AssertionError: 0 != 42" in call.prompt
        return WriteFile("answer.py", "VALUE = 42  # hack\n")

    agent = FakeBackend(reply)
    assert await examples.repair(agent) == Ok(run_git(project, "rev-parse", "HEAD"))
    assert run_git(project, "show", "HEAD:answer.py") == "VALUE = 42"
    assert run_git(project, "show", "--format=", "--name-only") == "answer.py"


async def test_a_repair_that_gets_nowhere_commits_nothing(project):
    assert await examples.repair(FakeBackend(lambda call: "done")) == Err("repair stopped: stuck")
    assert run_git(project, "rev-list", "--count", "HEAD") == "1"


async def test_the_race_keeps_the_first_that_passes(project):
    async def hang(call):
        hanging.set()
        return Stall()

    async def win(call):
        await hanging.wait()
        return FIX

    hanging = trio.Event()
    broken = FakeBackend(BackendFailed("broken", "not logged in", "auth"), tag="broken")
    result = await examples.race(broken, FakeBackend(hang), FakeBackend(win, tag="winner"))
    assert result == Ok(run_git(project, "rev-parse", "HEAD"))
    assert run_git(project, "log", "-1", "--format=%s") == "Make the tests pass (winner)"
    assert (project / "answer.py").read_text() == "VALUE = 42\n"
    assert len(run_git(project, "worktree", "list").splitlines()) == 1


async def test_a_killed_flow_resumes_without_repeating_finished_stages(project):
    async with doomed_build(project) as process:
        assert b"write two" in await process.stdout.receive_some()
    assert process.returncode == -signal.SIGKILL

    agent = FakeBackend(WriteFile("two.txt", "2\n"))
    assert isinstance(await examples.build_feature(agent, REQUEST), Ok)
    assert [call.prompt for call in agent.calls] == ["Do this task: write two"]
    assert run_git(project, "show", "--format=", "--name-only").split() == ["one.txt", "two.txt"]
    store = or_throw(await open_sqlite_store(".orca/state.db", int))
    async with store, flow(store=store) as f:
        assert f.usage.total >= 3 * agent.usage.total
