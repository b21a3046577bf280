import sys

import pytest
import trio

from orca_trio import (
    BranchAlreadyExists,
    CommandFailed,
    FileSystemError,
    Ok,
    command,
    fs,
    git,
    or_throw,
)
from orca_trio.testing import FakeBackend, Shell, WriteFile
from tests.support import until

from .repositories import branches, checkouts, commit_file, error_of, sh, write_script


async def test_the_block_works_in_the_copy_and_commits_stay_on_the_branch(repo):
    async with git("src").worktree("try/é") as made:
        worktree = or_throw(made)
        assert or_throw(await command().run(["pwd"])).stdout == f"{worktree.path}/src\n"
        tip = await commit_file(repo / "src/new")
        assert not (repo / "src/new").exists()
        assert sh("status", "--porcelain") == ""
    assert (worktree.kept, worktree.path.exists(), checkouts()) == (False, False, 1)
    or_throw(await git().fast_forward(worktree.branch))
    assert await git().head() == Ok(tip)
    assert (repo / "src/new").exists()


async def test_an_unused_worktree_leaves_nothing_and_lets_exceptions_through(repo):
    with pytest.raises(KeyError):  # noqa: PT012
        async with git().worktree():
            or_throw(await fs().write_text("ignored.log", ""))
            raise KeyError
    assert (checkouts(), branches()) == (1, ["main"])


async def test_ten_at_once(repo):
    tips = {}

    async def work(name):
        async with git().worktree(name) as made:
            or_throw(made)
            tips[name] = await commit_file(name)

    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(work, f"job{number}")
    assert sh("rev-parse", *tips).split() == list(tips.values())
    assert (len(tips), checkouts()) == (10, 1)


@pytest.mark.parametrize("edited", [None, "untracked", "src/app.py"])
async def test_cancellation_keeps_the_checkout_only_if_it_holds_work(repo, edited):
    sh("config", "status.showUntrackedFiles", "no")
    before = await git().fingerprint()
    with trio.CancelScope() as scope:
        async with git().worktree() as made:
            worktree = or_throw(made)
            if edited:
                or_throw(await fs().write_text(edited, "half done"))
            scope.cancel()
            await trio.sleep_forever()
    assert worktree.kept == worktree.path.exists() == bool(edited)
    assert not edited or (worktree.path / edited).read_text() == "half done"
    assert await git().fingerprint() == before


@pytest.mark.parametrize("return_to_branch", [False, True])
async def test_commits_on_a_detached_head_are_unsaved_work(repo, return_to_branch):
    async with git().worktree() as made:
        worktree = or_throw(made)
        or_throw(await git().checkout(worktree.base))
        await commit_file("detached")
        if return_to_branch:
            or_throw(await git().checkout(worktree.branch))
    assert worktree.kept
    assert worktree.path.exists()


async def test_an_amended_commit_is_not_unsaved_work(repo):
    async with git().worktree() as made:
        await commit_file("new")
        sh("commit", "--amend", "-m", "Better", cwd=or_throw(made).path)
    assert not or_throw(made).kept


async def test_an_inner_worktree_with_work_keeps_the_outer_one(repo):
    async with git().worktree() as outer, git().worktree() as inner:
        or_throw(await fs().write_text(repo / "draft", "precious"))
    assert or_throw(outer).kept
    assert (or_throw(inner).path / "draft").read_text() == "precious"


async def test_after_a_failure_the_block_cannot_touch_the_original(repo):
    async with git().worktree("main") as made:
        error_of(made, BranchAlreadyExists)
        error_of(await fs().write_text("stray", ""), FileSystemError)
        error_of(await fs().write_text(repo / "stray", ""), FileSystemError)
        error_of(await command().run(["touch", "stray"]), CommandFailed)
    assert await git().status() == Ok(())
    assert branches() == ["main"]


async def test_no_commits_is_an_error(empty_repo):
    async with git().worktree() as made:
        assert "no commits yet" in error_of(made, CommandFailed).stderr


async def test_a_failed_creation_is_undone(repo):
    write_script(".git/hooks/post-checkout", "touch litter; exit 1")
    async with git().worktree() as made:
        error_of(made, CommandFailed)
    assert (checkouts(), branches()) == (1, ["main"])


async def test_a_cancelled_creation_is_undone(repo, tmp_path):
    write_script(".git/hooks/post-checkout", f"touch {tmp_path}/started; sleep 1000")

    async def enter():
        async with git().worktree():
            raise AssertionError("the block must not run")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(enter)
        await until((tmp_path / "started").exists)
        nursery.cancel_scope.cancel()
    assert (checkouts(), branches()) == (1, ["main"])
    assert [path.name for path in (repo / ".orca-worktrees").iterdir()] == [".gitignore"]


@pytest.mark.parametrize("flags", ["-fdx", "-fdX"])
async def test_git_clean_leaves_a_kept_checkout_hidden(repo, flags):
    async with git().worktree() as made:
        or_throw(await fs().write_text("draft", "precious"))
    sh("clean", flags)
    assert await git().status() == Ok(())
    assert (or_throw(made).path / "draft").read_text() == "precious"


COMMIT = "touch new && git add new && git commit -qm new"


@pytest.mark.parametrize(
    "line",
    [
        f"git checkout -qb fix && {COMMIT}",
        f"git branch -m fix && {COMMIT}",
        f"git checkout -qb fix && {COMMIT} && git checkout -q -",
    ],
)
async def test_branch_follows_the_agents_commits(repo, line):
    async with git().worktree() as made:
        await FakeBackend(Shell(line)).run("Go")
        assert or_throw(made).branch == sh("branch", "--show-current", cwd=or_throw(made).path)
    assert (or_throw(made).branch, branches(), checkouts()) == ("fix", ["fix", "main"], 1)


async def test_branch_does_not_follow_a_look_at_another(repo):
    sh("branch", "other")
    async with git().worktree("mine") as made:
        await FakeBackend(Shell(f"{COMMIT} && git checkout -q other")).run("Go")
    assert or_throw(made).branch == "mine"


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([WriteFile("notes.log", "work")], True),
        ([Shell("echo output > build.log")], False),
        ([WriteFile("notes.log", "scratch"), Shell("rm notes.log")], False),
        ([WriteFile("notes.log", "work"), Shell("git add -f . && git commit -qm x")], False),
    ],
)
async def test_an_ignored_file_is_work_if_an_edit_tool_wrote_it(repo, steps, kept):
    async with git().worktree() as made:
        await FakeBackend(steps).run("Go")
    assert or_throw(made).kept == or_throw(made).path.exists() == kept


@pytest.mark.parametrize("line", ["git worktree lock .", "rm .git", "git checkout -q --orphan x"])
async def test_a_checkout_that_is_locked_or_broken_stays(repo, line):
    async with git().worktree() as made:
        or_throw(await command().run(["sh", "-c", line]))
    assert or_throw(made).kept
    assert (or_throw(made).path / "src/app.py").exists()


async def test_read_only_caches_go_with_the_checkout(repo):
    async with git().worktree():
        or_throw(await command().run(["sh", "-c", "mkdir go; touch go/a.log; chmod 555 go"]))
    assert [path.name for path in (repo / ".orca-worktrees").iterdir()] == [".gitignore"]


@pytest.mark.parametrize("name", ["HEAD", "a..b", "-x", "a b"])
async def test_a_name_that_no_branch_can_have(repo, name):
    async with git().worktree(name) as made:
        error_of(made, CommandFailed)
    assert (checkouts(), branches()) == (1, ["main"])


async def test_a_name_is_taken_while_it_is_in_use_and_once_it_has_commits(repo):
    async with git().worktree("task"):
        async with git().worktree("task") as second:
            error_of(second, BranchAlreadyExists)
        tip = await commit_file("new")
    async with git().worktree("task") as third:
        error_of(third, BranchAlreadyExists)
    assert (sh("rev-parse", "task"), checkouts()) == (tip, 1)


DIES_IN_A_WORKTREE = """
import os, trio
from orca_trio import git

async def main():
    async with git().worktree("task") as made:
        (made.ok_value.path / "draft").write_text("precious")
        print(made.ok_value.path, end="", flush=True)
        os.kill(os.getpid(), 9)

trio.run(main)
"""


async def test_a_dead_processs_worktree_is_entered_again_but_not_the_users_branch(repo):
    program = [sys.executable, "-c", DIES_IN_A_WORKTREE]
    await trio.run_process(program, check=False, capture_stdout=True)
    async with git().worktree("task") as made:
        assert or_throw(await fs().read_text("draft")) == "precious"
        (or_throw(made).path / "draft").unlink()
    assert (checkouts(), branches()) == (1, ["main"])

    host = await trio.run_process(program, check=False, capture_stdout=True)
    sh("worktree", "remove", "--force", host.stdout.decode())
    sh("branch", "-D", "task")
    sh("branch", "task")
    async with git().worktree("task") as made:
        error_of(made, BranchAlreadyExists)
    assert branches() == ["main", "task"]
