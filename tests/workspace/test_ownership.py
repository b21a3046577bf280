"""The worktrees of a stored flow, from one run to the next."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from types import NoneType

import pytest

from orca_trio import (
    BranchAlreadyExists,
    Ok,
    command,
    fs,
    git,
    open_sqlite_store,
    or_throw,
)
from orca_trio._workspace.ownership import owning_worktrees
from orca_trio.testing import FakeBackend, Shell, WriteFile

from .repositories import branches, checkouts, commit_file, error_of, sh

either_kind = pytest.mark.parametrize("name", [None, "task"])


@contextlib.asynccontextmanager
async def job(name="job", *, finishes=True):
    """One run of a job, whose blocks are known by their order."""
    serials = itertools.count()
    async with or_throw(await open_sqlite_store(f"../{name}.db", NoneType)) as store:
        with contextlib.suppress(InterruptedError):
            async with owning_worktrees(store, lambda _: str(next(serials))):
                yield store
                if not finishes:
                    raise InterruptedError


@either_kind
async def test_a_rerun_gets_the_same_checkout_with_all_its_work(repo, name):
    async with job(), git().worktree(name) as first:
        tip = await commit_file("saved")
    assert not or_throw(first).kept
    await commit_file("moved-on")
    async with job(finishes=False), git().worktree(name) as second:
        assert await git().head() == Ok(tip)
        await FakeBackend(WriteFile("notes.log", "ignored work")).run("Go")
    async with job(), git().worktree(name) as third:
        assert await fs().read_text("notes.log") == Ok("ignored work")
    trees = [or_throw(made) for made in (first, second, third)]
    assert len({(tree.path, tree.branch, tree.base) for tree in trees}) == 1
    assert (trees[2].kept, checkouts()) == (True, 2)


@either_kind
async def test_once_merged_it_starts_from_the_present_base_and_its_name_still_works(repo, name):
    async with job(), git().worktree(name) as first:
        await commit_file("saved")
    or_throw(await git().fast_forward(or_throw(first).branch))
    for file in ("later", "later still"):
        head = await commit_file(file)
        async with job():
            async with git().worktree(name) as again:
                assert (await git().head(), or_throw(again).base) == (Ok(head), head)
            or_throw(await git().fast_forward(or_throw(again).branch))
        assert or_throw(again).path == or_throw(first).path
        assert await git().head(or_throw(again).branch) == Ok(head)
        assert (checkouts(), branches()) == (1, ["main", name] if name else ["main"])


async def test_a_kept_checkout_starts_anew_only_once_it_holds_no_work(repo):
    async with job(), git().worktree() as first:
        or_throw(await fs().write_text("draft", ""))
    head = await commit_file("later")
    async with job(), git().worktree():
        assert await git().head() == Ok(or_throw(first).base)
    (or_throw(first).path / "draft").unlink()
    async with job(), git().worktree():
        assert await git().head() == Ok(head)
    assert (checkouts(), branches()) == (1, ["main"])


async def test_a_rerun_returns_to_the_branch_that_the_agent_chose(repo):
    async with job(), git().worktree():
        await FakeBackend(Shell("git checkout -qb fix; git commit --allow-empty -m x")).run("Go")
    async with job(), git().worktree() as made:
        assert await git().head() == Ok(sh("rev-parse", "fix"))
    assert (or_throw(made).branch, branches()) == ("fix", ["fix", "main"])


def delete_both(tree):
    sh("worktree", "remove", "--force", str(tree.path))
    sh("branch", "-D", tree.branch)


def check_out_in_the_original(tree):
    sh("worktree", "remove", "--force", str(tree.path))
    sh("checkout", tree.branch)


MEDDLING = {
    "deletes the folder": lambda tree: shutil.rmtree(tree.path),
    "deletes both": delete_both,
    "deletes the ref": lambda tree: sh("update-ref", "-d", f"refs/heads/{tree.branch}"),
    "renames the branch": lambda tree: sh("branch", "-m", tree.branch, "renamed"),
    "moves the checkout": lambda tree: sh("worktree", "move", str(tree.path), "../moved"),
    "unlinks the checkout": lambda tree: shutil.rmtree(".git/worktrees"),
    "loses the record": lambda tree: shutil.rmtree(".git/orca-worktrees"),
    "takes the branch": check_out_in_the_original,
}


@pytest.mark.parametrize("deed", MEDDLING)
async def test_a_rerun_has_the_commits_and_loses_no_file_whatever_the_user_did(repo, deed):
    async with job(), git().worktree() as first:
        tip = await commit_file("saved")
        or_throw(await fs().write_text("draft", ""))
    MEDDLING[deed](or_throw(first))
    drafts = len(list(repo.parent.rglob("draft")))
    async with job(), git().worktree() as second:
        assert or_throw(second).path == or_throw(first).path
        assert await git().head() == await git().head(or_throw(second).branch) == Ok(tip)
    assert len(list(repo.parent.rglob("draft"))) == drafts


async def test_a_copy_of_the_repository_leaves_the_originals_checkouts_alone(repo, monkeypatch):
    async with job(), git().worktree() as first:
        or_throw(await fs().write_text("draft", ""))
    monkeypatch.chdir(shutil.copytree(repo, repo.with_name("copy")))
    async with job(), git().worktree() as second:
        await commit_file("new")
    assert or_throw(second).path.is_relative_to(Path.cwd())
    assert sh("status", "--porcelain", cwd=or_throw(first).path) == "?? draft"


async def test_two_jobs_share_nothing(repo):
    async with job("one"), git().worktree() as one, git(repo).worktree("task"):
        await commit_file("saved")
    async with job("two"), git().worktree() as two, git(repo).worktree("task") as named:
        error_of(named, BranchAlreadyExists)
    assert or_throw(one).path != or_throw(two).path
    async with job("one"), git().worktree(), git(repo).worktree("task"):
        assert await fs().exists("saved") == Ok(True)


async def test_blocks_that_take_turns_with_one_name_can_be_rerun(repo):
    for _ in range(2):
        async with job():
            async with git().worktree("task") as gives_up:
                or_throw(gives_up)
            async with git().worktree("task"):
                or_throw(await command().run(["git", "commit", "--allow-empty", "-m", "x"]))
            async with git().worktree("task") as too_late:
                error_of(too_late, BranchAlreadyExists)
    assert sh("rev-list", "--count", "main..task") == "2"


@pytest.mark.parametrize("spelt", [str, lambda name: sh("rev-parse", name)], ids=["name", "hash"])
async def test_another_base_is_another_worktree_unless_it_has_only_moved_on(repo, spelt):
    sh("branch", "release")
    await commit_file("newer")
    async with job(), git().worktree(base=spelt("main")):
        await commit_file("for-main")
    await commit_file("newest")
    for base, same in [("release", False), ("main", True)]:
        async with job(), git().worktree(base=spelt(base)):
            assert await fs().exists("for-main") == Ok(same)


async def test_a_finished_job_keeps_only_what_is_unmerged_or_unsaved(repo):
    async def work(file, name=None, base="HEAD"):
        async with git().worktree(name, base=base) as made:
            await commit_file(file)
        return or_throw(made).branch

    async with job(finishes=False):
        or_throw(await git().fast_forward(await work("merged")))
        or_throw(await git().fast_forward(await work("named", "named")))
        lower = await work("lower")
        upper = await work("upper", base=lower)
        async with git().worktree() as gathering:
            or_throw(await git().fast_forward(await work("part")))
        async with git().worktree() as unsaved:
            or_throw(await fs().write_text("draft", ""))
        async with git().worktree(), git().worktree() as tidied:
            or_throw(await fs().write_text("draft", ""))
    (or_throw(tidied).path / "draft").unlink()
    assert (checkouts(), len(branches())) == (4, 10)
    async with job():
        pass
    left = {"main", "named", lower, upper, or_throw(gathering).branch, or_throw(unsaved).branch}
    assert (checkouts(), set(branches())) == (2, left)


async def test_what_is_left_of_a_merged_branch_goes_after_a_month(repo):
    async with job():
        async with git().worktree() as merged:
            await commit_file("merged")
        or_throw(await git().fast_forward(or_throw(merged).branch))
        async with git().worktree() as unmerged:
            await commit_file("unmerged")
    assert sh("for-each-ref", "refs/orca")
    for record in repo.glob(".git/orca-worktrees/*.json"):
        os.utime(record, (0, 0))
    async with job():
        pass
    assert (sh("for-each-ref", "refs/orca"), branches()) == (
        "",
        ["main", or_throw(unmerged).branch],
    )
    assert len(list(repo.glob(".git/orca-worktrees/*.json"))) == 1


async def test_an_inner_flow_does_not_finish_the_job(repo):
    async with job() as store:
        async with owning_worktrees(store, str):
            async with git().worktree() as made:
                await commit_file("saved")
            or_throw(await git().fast_forward(or_throw(made).branch))
        assert len(branches()) == 2
    assert branches() == ["main"]


async def test_the_store_is_written_once_however_many_worktrees_there_are(repo):
    class Notes(list):
        async def load_note(self, key, note_type):
            return Ok(None)

        async def save_note(self, key, value):
            return Ok(self.append(value))

    serials = itertools.count()
    async with owning_worktrees(notes := Notes(), lambda _: str(next(serials))):
        for _ in range(3):
            async with git().worktree() as made:
                or_throw(made)
    assert len(notes) == 1
