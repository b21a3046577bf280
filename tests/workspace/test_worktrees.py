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
from tests.support import until

from .repositories import commit_file, error_of, sh, write_script


def checkouts():
    return len(sh("worktree", "list").splitlines())


def branches():
    return sh("branch", "--format=%(refname:short)").split()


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
