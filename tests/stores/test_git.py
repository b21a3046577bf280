"""Stores stay out of real git, and the user's files stay in it."""

import os
import subprocess
from pathlib import Path

import pytest
import trio

from orca_trio import open_snapshot_store, open_sqlite_store

from .support import State, fill


def git(repo, *args):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *args], cwd=repo, env=env, text=True)


def untracked(repo):
    return set(git(repo, "ls-files", "-z", "--others", "--exclude-standard").split("\0")) - {""}


@pytest.fixture
def repo(tmp_path):
    git(tmp_path, "init", "--quiet", "--initial-branch=main")
    return tmp_path


@pytest.mark.parametrize("name", ["state.db", "*", "[m]ine.py", "a b ", "a\nmine.py", "é"])
async def test_a_store_hides_itself_and_nothing_added_later(name, open_store, repo):
    async with (await open_store(repo / "data" / name, State)).unwrap() as store:
        await store.checkpoint(State(1))
        (repo / "data/mine.py").touch()
        assert untracked(repo) == {"data/mine.py"}


async def test_stores_can_share_a_folder(repo):
    await fill(open_snapshot_store, repo / ".orca/snapshots", State(1))
    async with trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(fill, open_sqlite_store, repo / ".orca" / name, State(1))
    assert untracked(repo) == set()


@pytest.mark.parametrize("folder", [".", "src"])
@pytest.mark.parametrize("mine", ["main.py", ".gitignore", "head.json"])
async def test_the_users_folder_is_left_as_it_is(folder, mine, repo):
    (repo / folder).mkdir(exist_ok=True)
    (repo / folder / mine).write_text("# mine\n")
    before = untracked(repo)
    await fill(open_snapshot_store, repo / folder, State(1))
    assert untracked(repo) == before
    await fill(open_sqlite_store, repo / folder / "state.db", State(1))
    assert {name for name in untracked(repo) if "state.db" not in name} == before
    assert (repo / folder / mine).read_text() == "# mine\n"
    assert (repo / folder / ".gitignore").exists() == (mine == ".gitignore")


async def test_a_folder_that_only_has_our_name_is_not_taken_over(repo):
    (repo / "orca-store").mkdir()
    (repo / "orca-store/main.py").touch()
    assert "main.py" in str((await open_snapshot_store(repo, State)).unwrap_err())
    assert untracked(repo) == {"orca-store/main.py"}


@pytest.mark.parametrize("name", ["state.db", "[s]rc/a b.db"])
async def test_a_store_among_the_users_files_is_excluded_once(name, repo):
    (repo / "[s]rc/deeper").mkdir(parents=True)
    (repo / "[s]rc/deeper/state.db").touch()
    (repo / ".git/info/exclude").write_text("mine")
    (repo / "mine").touch()
    for _ in range(2):
        async with (await open_sqlite_store(repo / name, State)).unwrap() as store:
            await store.checkpoint(State(1))
            assert untracked(repo) == {"[s]rc/deeper/state.db"}
    assert (repo / ".git/info/exclude").read_text().count("-wal") == 1


async def test_a_store_in_a_linked_worktree_is_excluded(repo):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    git(repo, *identity, "commit", "--quiet", "--allow-empty", "--message=Start")
    git(repo, "worktree", "add", "--quiet", "linked")
    await fill(open_sqlite_store, repo / "linked/state.db", State(1))
    assert untracked(repo / "linked") == set()


async def test_a_file_that_is_no_store_is_not_excluded(repo):
    (repo / "app.db").write_text("mine")
    assert (await open_sqlite_store(repo / "app.db", State)).is_err()
    assert "app.db" in untracked(repo)


async def test_a_store_opens_though_it_cannot_be_excluded(repo, caplog):
    (repo / ".git/info/exclude").unlink()
    (repo / ".git/info/exclude").mkdir()
    await fill(open_sqlite_store, repo / "state.db", State(1))
    assert "state.db" in caplog.text


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch])
async def test_an_empty_placeholder_is_not_taken_for_a_repository(make, repo):
    (repo / "src").mkdir()
    (repo / "src/main.py").touch()
    make(repo / "src/.git")
    await fill(open_sqlite_store, repo / "src/state.db", State(1))
    assert untracked(repo) == {"src/main.py"}
    assert not (repo / "src/.git/info").exists()
