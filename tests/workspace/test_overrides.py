"""What the arguments of `git()` and `gh()` mean beneath `flow(git=..., gh=...)`."""

import os
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import attrs
import pytest
import trio

from orca_trio import (
    CommandFailed,
    Git,
    GitHub,
    Ok,
    command,
    flow,
    gh,
    git,
    loop,
    or_throw,
    review_and_fix,
    stage,
)
from orca_trio.testing import Answer, FakeBackend, WriteFile
from tests.flows.support import Memory

from .repositories import error_of, sh, write_script


@pytest.fixture
def other(repo):
    """A second repository. Both have a staged change."""
    other = repo.with_name("other")
    sh("clone", str(repo), str(other))
    for each in (repo, other):
        (each / "new").write_text(each.name)
        sh("add", "new", cwd=each)
    return other


def subject(repository):
    return sh("log", "-1", "--format=%s", cwd=repository)


@attrs.define
class Counting(Git):
    """It has slots, calls no `__init__` of ours, and records by assignment."""

    commits: int = 0

    async def commit(self, message):
        self.commits += 1
        await trio.lowlevel.checkpoint()
        return await super().commit(message)


class Delegating:
    def __init__(self):
        self.real = Git()

    async def commit(self, message):
        return await self.real.commit(message)


class Shelling(Git):
    async def commit(self, message):
        return await command().run(["git", "commit", "-m", message])


OVERRIDES = {
    "plain": lambda: git(timeout=30),
    "with a directory": lambda: git(Path.cwd()),
    "subclass": Counting,
    "delegating": Delegating,
    "shelling out": Shelling,
}


@pytest.mark.parametrize("kind", OVERRIDES)
async def test_a_commit_goes_to_the_repository_that_the_call_names(kind, repo, other):
    override = OVERRIDES[kind]()
    async with flow(cwd=repo, git=override):
        or_throw(await git("../other").commit("There"))
        assert (subject(repo), subject(other)) == ("Start", "There")
        assert git() is override
        or_throw(await git().commit("Here"))
    assert (subject(repo), subject(other)) == ("Here", "There")


async def test_parallel_calls_record_on_the_users_own_fake(repo, other):
    fake = Counting()
    async with flow(git=fake):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(git(other).commit, "There")
            nursery.start_soon(git().commit, "Here")
        assert await git(other).head() == Ok(sh("rev-parse", "HEAD", cwd=other))
        assert isinstance(git(other), Counting)
        assert fake.commits == git(other).commits == 2
        git(other).commits = 0
    assert (subject(repo), subject(other), fake.commits) == ("Here", "There", 0)


async def test_an_override_made_from_an_override_keeps_both(repo, other):
    fake = Counting()
    async with flow(git=fake), flow(git=git(other, timeout=1e-9)):
        assert "timed out" in str(error_of(await git().head(), CommandFailed))
        or_throw(await git(timeout=30).commit("There"))
    assert (subject(repo), subject(other), fake.commits) == ("Start", "There", 1)


async def test_the_overrides_timeout_holds_unless_the_call_gives_one(other):
    async with flow(git=git(timeout=1e-9)):
        assert "timed out after 1e-09 s" in str(error_of(await git(other).head(), CommandFailed))
        or_throw(await git(timeout=600).head())
        with pytest.raises(ValueError, match="timeout"):
            git(timeout=0)


class Wrapping(Git):
    @asynccontextmanager
    async def worktree(self, branch=None, *, base="HEAD"):
        async with super().worktree(branch, base=base) as made:
            yield made


@pytest.mark.parametrize("kind", [Git, Wrapping])
async def test_a_worktree_is_of_the_named_repository_and_holds_for_its_block(kind, repo, other):
    async with flow(cwd=repo, git=kind()):
        async with git(other).worktree("side") as made:
            (or_throw(made).path / "file").write_text("text")
            or_throw(await git().add(["file"]))
            or_throw(await git().commit("On the side"))
        assert await git().head() == Ok(sh("rev-parse", "HEAD"))
    assert sh("log", "-1", "--format=%s", "side", cwd=other) == "On the side"
    assert sh("branch", "--list", "side") == ""


async def test_a_method_can_be_a_saved_stage(other):
    async with await Memory().open() as store, flow(store=store, git=Git()):
        assert await stage("head", git(other).head) == Ok(sh("rev-parse", "HEAD", cwd=other))


async def test_a_review_reads_the_fixers_repository(repo, other):
    agent = FakeBackend(Answer({"findings": []}), cwd=other)
    async with flow(cwd=repo, git=git(timeout=30)):
        assert or_throw(await review_and_fix(agent, concerns=["all"])).converged
    assert "+other" in agent.calls[0].prompt


@pytest.mark.parametrize("place", ["the agent's", "the flow's", "the override's"])
async def test_a_loop_that_changes_files_is_not_stuck(place, repo, other):
    own = {"cwd": other} if place == "the agent's" else {}
    name = str(repo / "work") if place == "the override's" else "work"
    agent = FakeBackend(*(WriteFile(name, str(n)) for n in range(4)), **own)
    working = loop("work").reason(agent, "go").until(lambda _: 1).guard(max_iterations=4)
    async with flow(cwd=repo if own else other, git=git(repo)):
        assert or_throw(await working.run()).stop_reason == "ceiling"


class Commenting(GitHub):
    def __init__(self):
        self.bodies = []

    async def comment(self, number, body):
        self.bodies.append(body)
        return await super().comment(number, body)


@pytest.mark.parametrize("kind", [GitHub, Commenting])
async def test_gh_takes_the_calls_directory_repository_and_timeout(kind, repo, other, monkeypatch):
    write_script(repo / "bin/gh", 'echo "$(pwd -P) $5"')
    monkeypatch.setenv("PATH", f"{repo / 'bin'}{os.pathsep}{os.environ['PATH']}")
    override = kind()
    async with flow(cwd=repo, gh=override):
        assert gh() is override
        assert await gh(other).comment(1, "a") == Ok(str(other))
        async with flow(gh=gh(repo="me/mine")):
            assert await gh(other).comment(1, "b") == Ok(f"{other} --repo=me/mine")
            assert await gh(repo="you/yours").comment(1, "c") == Ok(f"{repo} --repo=you/yours")
        assert "timed out" in str(error_of(await gh(timeout=1e-9).comment(1, "d"), CommandFailed))
    assert kind is GitHub or override.bodies == ["a", "b", "c", "d"]


async def test_a_spy_whose_delegate_has_a_directory_still_acts_where_it_is_told(repo, other):
    @attrs.frozen
    class Spy:
        inner: Git

        async def commit(self, message):
            return await self.inner.commit(message)

    before = subject(repo)
    async with flow(git=Spy(git(repo))):
        or_throw(await git(other).commit("to the other"))
    assert (subject(repo), subject(other)) == (before, "to the other")


async def test_a_mock_serves_as_an_override(repo):
    fake = mock.create_autospec(Git, instance=True)
    fake.fingerprint.return_value = Ok("the same")
    idle = loop("idle").step("nothing", lambda state: None).until(lambda state: 1)
    async with flow(cwd=repo, git=fake):
        assert or_throw(await idle.run()).stop_reason == "stuck"
