"""The code of docs/examples.md, with FakeBackend."""

import signal

import pytest
import trio

from orca_trio import BackendFailed, Err, Git, Ok, flow
from orca_trio.testing import Answer, FakeBackend, Shell, Stall, WriteFile
from tests.flows.killed import REQUEST, doomed_build
from tests.flows.support import FAILING_TEST, load_examples, run_git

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
    async with flow(job=REQUEST) as f:
        assert f.usage.total >= 3 * agent.usage.total


def fixer(*steps):
    def reply(call):
        return Answer({"findings": []}) if call.options.access == "read-only" else list(steps)

    return FakeBackend(reply)


@pytest.mark.parametrize("example", ["repair", "race"])
async def test_in_a_dirty_tree_and_on_the_next_day(project, example):
    (project / "private").write_text("my diary")
    run_git(project, "add", "private")
    for value in (42, 43):
        agent = fixer(WriteFile("answer.py", f"VALUE = {value}\n"))
        assert await getattr(examples, example)(agent) == Ok(run_git(project, "rev-parse", "HEAD"))
        assert run_git(project, "show", "--format=", "--name-only") == "answer.py"
        assert run_git(project, "status", "--short") == "A  private"
        prompts = "\n".join(call.prompt for call in agent.calls)
        assert "diary" not in prompts
        assert " a/test_answer" not in prompts  # a worktree's name can end in "a" too
        (project / "test_answer.py").write_text(FAILING_TEST.replace("42", str(value + 1)))
        run_git(project, "commit", "--message", "Raise the bar", "test_answer.py")


@pytest.mark.parametrize("example", ["repair", "race"])
async def test_changing_the_test_gets_nowhere_however_often_it_is_run(project, example):
    cheat = fixer(WriteFile("test_answer.py", FAILING_TEST.replace("42", "0")))
    for _ in range(2):
        assert isinstance(await getattr(examples, example)(cheat), Err)
    assert run_git(project, "rev-list", "--count", "HEAD") == "1"


async def test_a_refused_commit_costs_no_second_review(project):
    hook, agent = project / ".git/hooks/pre-commit", fixer(FIX)
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    assert isinstance(await examples.repair(agent), Err)
    hook.unlink()
    (project / "notes").write_text("mine")
    assert isinstance(await examples.repair(FakeBackend()), Ok)
    assert run_git(project, "show", "--format=", "--name-only") == "answer.py"


async def test_a_fix_in_an_ignored_file_wins_no_race(project):
    cheat = "echo v.py > .gitignore; echo VALUE=42 > v.py; echo 'from v import *' > answer.py"
    assert isinstance(await examples.race(fixer(Shell(cheat))), Err)
    assert run_git(project, "rev-list", "--count", "HEAD") == "1"
    assert isinstance(await examples.race(fixer(FIX)), Ok)


@pytest.mark.parametrize("example", ["repair", "build_feature"])
async def test_work_in_an_ignored_file_is_never_left_out_in_silence(project, example):
    def reply(call):
        if "Split" in call.prompt:
            return Answer(["answer"])
        steps = [WriteFile("v.py", "VALUE = 42"), WriteFile("answer.py", "from v import *")]
        return Answer({"findings": []}) if call.options.access == "read-only" else steps

    (project / ".gitignore").write_text("v.py")
    arguments = [agent := FakeBackend(reply), *(["Answer"] if example == "build_feature" else [])]
    assert "v.py" in str((await getattr(examples, example)(*arguments)).err_value)
    run_git(project, "add", "--force", "v.py")
    assert isinstance(await getattr(examples, example)(*arguments), Ok)
    assert run_git(project, "show", "--format=", "--name-only").split() == ["answer.py", "v.py"]
    assert sum(call.options.access != "read-only" for call in agent.calls) == 1


async def test_a_race_is_no_success_while_an_uncommitted_test_fails(project):
    (project / "test_more.py").write_text(FAILING_TEST.replace("42", "43"))
    assert "commit your tests" in (await examples.race(agent := fixer(FIX))).err_value
    assert (agent.calls, run_git(project, "rev-list", "--count", "HEAD")) == ([], "1")
    (project / "test_more.py").unlink()
    (project / "answer").mkdir()
    (project / "answer/__init__.py").write_text("VALUE = 43\n")
    assert "43 != 42" in str((await examples.race(agent)).err_value)


async def test_a_race_that_ends_just_after_its_merge_leaves_no_branch_for_good(project):
    class Interrupted(Git):
        async def fast_forward(self, ref):
            await super().fast_forward(ref)
            raise InterruptedError

    with pytest.raises(InterruptedError):
        async with flow(git=Interrupted()):
            await examples.race(fixer(FIX))
    assert await examples.race(FakeBackend()) == Ok(run_git(project, "rev-parse", "HEAD"))
    assert len(run_git(project, "branch").splitlines()) == 1


async def test_yesterdays_loser_starts_from_todays_head(project):
    await examples.race(fixer(WriteFile("answer.py", "VALUE = 41\n")))
    run_git(project, "commit", "--allow-empty", "--message", "Today")
    assert await examples.race(fixer(FIX)) == Ok(run_git(project, "rev-parse", "HEAD"))


async def test_a_second_request_is_built_and_the_first_is_not_built_again(project):
    for name in ("a", "b"):
        agent = FakeBackend(Answer([name]), WriteFile(name, name))
        built = await examples.build_feature(agent, f"Add {name}")
        assert run_git(project, "show", "--format=", "--name-only", built.ok_value) == name
    assert await examples.build_feature(FakeBackend(), "Add a") == built
