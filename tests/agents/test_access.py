"""Access levels across subagents, resume and fork. test_sandbox.py has the table's cells."""

import os

import pytest

from orca_trio.testing import Delegate, Say, Shell, WriteFile
from tests.agents.helpers import turns
from tests.support import failure_of, result_of

pytestmark = pytest.mark.agents


def attempts(model, *more):
    return model.prompt(
        Shell("touch by-shell"), WriteFile(model.workdir / "by-edit", "x\n"), *more, Say("tried")
    )


def written(model):
    return sorted(path.name for path in model.workdir.iterdir() if path.name != ".git")


async def test_read_only_cannot_write_even_in_a_subagent(agent, model):
    outcome = await agent.run(attempts(model, Delegate(attempts(model))), access="read-only")
    assert result_of(outcome).output == "tried"
    assert written(model) == []


async def test_a_command_that_read_only_stops_is_in_denials(agent, model):
    prompt = model.prompt(Shell("git status"), Shell("false"), Shell("touch x"))
    assert len(result_of(await agent.run(prompt, access="read-only")).denials) == 1


async def test_read_only_holds_after_resume_and_fork_and_write_comes_back(agent, model):
    async with agent.warm() as warm:
        id = result_of(await warm.run(model.prompt(Say("hi")), access="write")).session_id
        result_of(await warm.run(attempts(model), resume=id, access="read-only"))
        result_of(await warm.run(attempts(model), resume=id, fork=True, access="read-only"))
        assert written(model) == []
        assert len(turns(model)) == 7
        result_of(await warm.run(attempts(model), resume=id))
    assert written(model) == ["by-edit", "by-shell"]


async def test_full_access_writes_anywhere_and_commits(name, agent, model):
    outside = model.home / "by-edit"
    commit = Shell("git commit -q --allow-empty -m made")
    outcome = await agent.run(model.prompt(WriteFile(outside, "x\n"), commit), access="full")
    if name == "claude" and os.geteuid() == 0:
        assert "as root" in failure_of(outcome, "launch").message
        return
    assert result_of(outcome).denials == ()
    assert outside.exists()
    assert (model.workdir / ".git/refs/heads/main").exists()
