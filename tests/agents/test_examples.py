"""The code of docs/examples.md, with the real CLIs."""

import shlex
import signal

import pytest
import trio

import orca_trio
from orca_trio import Cancelled, Ok, flow
from orca_trio.testing import Answer, Say, ScriptedModel, Shell, Stall, WriteFile
from tests.agents.conftest import BACKENDS
from tests.flows.killed import REQUEST, doomed_build
from tests.flows.support import load_examples, make_project, run_git
from tests.support import processes_with, until

pytestmark = pytest.mark.agents

examples = load_examples()
FIX = WriteFile("answer.py", "VALUE = 42\n")


@pytest.fixture
def project(model, monkeypatch):
    make_project(model.workdir)
    # Some CLIs refuse to overwrite a file that they have not read, so each fix is a new file.
    run_git(model.workdir, "rm", "--quiet", "answer.py")
    run_git(model.workdir, "commit", "--quiet", "--message", "Remove the answer")
    monkeypatch.chdir(model.workdir)
    return model.workdir


async def test_repair_review_commit(agent, model, project):
    finding = {"path": "answer.py", "line": 1, "problem": "nothing explains it", "suggestion": ""}
    model.when("Make the tests pass", FIX, Say("fixed"))
    model.when("Review the patch", Answer({"findings": [finding]}))
    model.when("nothing explains it", WriteFile("README", "Deep Thought\n"), Say("explained"))
    model.when("+Deep Thought", Answer({"findings": []}))

    assert await examples.repair(agent) == Ok(run_git(project, "rev-parse", "HEAD"))
    assert run_git(project, "show", "--format=", "--name-only").split() == ["README", "answer.py"]


async def test_race_in_worktrees(name, agent, model, project, tmp_path):
    async def start_the_winner_once_the_rival_is_busy():
        await stalling.wait_for_request()
        go.touch()

    go = tmp_path / "go"
    wait = Shell(f"until [ -e {shlex.quote(str(go))} ]; do sleep 0.1; done")
    model.when("Make the tests pass", wait, FIX, Say("fixed"))
    async with ScriptedModel(Stall("thinking")) as stalling, trio.open_nursery() as nursery:
        nursery.start_soon(start_the_winner_once_the_rival_is_busy)
        make_rival = getattr(orca_trio, BACKENDS[BACKENDS.index(name) - 1])
        with trio.fail_after(120):
            result = await examples.race(make_rival(**{**stalling.options, "cwd": project}), agent)
        assert processes_with("HOME", str(stalling.home)) == []
        nursery.cancel_scope.cancel()

    assert result == Ok(run_git(project, "rev-parse", "HEAD"))
    assert run_git(project, "log", "-1", "--format=%s") == f"Make the tests pass ({name})"
    assert (project / "answer.py").read_text() == "VALUE = 42\n"
    assert len(run_git(project, "worktree", "list").splitlines()) == 1


async def test_a_killed_flow_resumes(name, agent, model, project):
    model.when("Split this request", Answer({"value": ["write one", "write two"]}))
    model.when("task: write one", WriteFile("one.txt", "1\n"), Say("wrote one"))
    model.when("task: write two", Stall("writing"))
    async with doomed_build(project, name, **model.options) as process:
        with trio.fail_after(120):
            await model.wait_for_request(lambda request: asks(request, "task: write two"))
    assert process.returncode == -signal.SIGKILL
    await until(lambda: not processes_with("HOME", str(model.home)))

    before = len(model.requests)
    model.when("task: write two", WriteFile("two.txt", "2\n"), Say("wrote two"))
    assert isinstance(await examples.build_feature(agent, REQUEST), Ok)
    assert all(asks(r, "task: write two") for r in model.requests[before:] if not r.side)
    assert run_git(project, "show", "--format=", "--name-only").split() == ["one.txt", "two.txt"]


def asks(request, text):
    return not request.side and text in str(request.body)


async def test_a_budget_keeps_an_answer_that_is_paid_for(agent, model):
    model.when("Name a colour", Say("red"))
    model.when("Name some colours", Answer({"value": ["red"]}))
    async with flow(token_budget=1) as spent:
        assert (await agent.run("Name a colour")).result.output == "red"
    assert spent.exhausted
    async with flow() as unbounded:
        await agent.run("Name some colours", schema=list[str])
    async with flow(token_budget=unbounded.usage.total) as spent:
        assert (await agent.run("Name some colours", schema=list[str])).result.structured == ["red"]
    assert spent.exhausted


async def test_a_budget_stops_an_agent_with_more_to_do(agent, model):
    model.when("Keep going", Shell("true"), Stall("thinking"))
    with trio.fail_after(120):
        async with flow(token_budget=1):
            assert isinstance(await agent.run("Keep going"), Cancelled)
