"""An open SQLite store outlives the removal of its files."""

import shutil
import stat
from pathlib import Path

import pytest

from orca_trio import Ok, flow, open_sqlite_store, or_throw, stage
from orca_trio._stores import sqlite
from orca_trio.testing import FakeBackend, Shell

from .support import State, complaint, fill, latest
from .test_git import repo, untracked  # noqa: F401  # `repo` is a fixture


@pytest.fixture
async def store(path):
    async with or_throw(await open_sqlite_store(path, State)) as store:
        or_throw(await store.checkpoint(State(1)))
        yield store


async def after_a_kill(path):
    """What another process would find, if this one died without closing the store."""
    copy = shutil.copytree(path.parent, path.parent.with_name("copy"))
    return await latest(open_sqlite_store, copy / path.name)


@pytest.mark.parametrize("pattern", ["store", "*-wal", "*-shm", "*-lock", "store*", "*"])
async def test_it_carries_on_whichever_files_are_removed(pattern, store, path):
    for count in (2, 3):
        for file in list(path.parent.glob(pattern)):
            file.unlink()
        assert await store.load() == Ok(State(count - 1))
        or_throw(await store.checkpoint(State(count)))
    assert len(or_throw(await store.history())) == 3
    assert "locked" in complaint(await open_sqlite_store(path, State))
    assert await after_a_kill(path) == Ok(State(3))
    await store.aclose()
    assert await latest(open_sqlite_store, path) == Ok(State(3))


async def test_closing_puts_it_back_as_private_as_it_was(path, caplog):
    await fill(open_sqlite_store, path, State(1))
    path.parent.chmod(0o700)
    path.chmod(0o600)
    async with or_throw(await open_sqlite_store(path, State)):
        shutil.rmtree(path.parent)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    assert await latest(open_sqlite_store, path) == Ok(State(1))
    assert ["put back" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("other_is_open", [False, True])
async def test_a_store_that_took_the_path_is_left_alone(other_is_open, store, path, caplog):
    shutil.rmtree(path.parent)
    async with or_throw(await open_sqlite_store(path, State)) as other:
        or_throw(await other.checkpoint(State(7)))
        if not other_is_open:
            await other.aclose()
        assert "removed" in complaint(await store.checkpoint(State(2)))
        assert "removed" in complaint(await store.load())
        await store.aclose()
        assert await after_a_kill(path) == Ok(State(7))
    assert "is lost" in caplog.text


async def test_a_writer_that_came_in_while_the_lock_was_gone_is_noticed(store, path):
    Path(f"{path}-lock").unlink()
    await fill(open_sqlite_store, path, State(7))
    assert "removed" in complaint(await store.checkpoint(State(2)))


@pytest.mark.parametrize("removals", [1, 9])
async def test_nothing_is_lost_if_the_copy_is_removed_too(removals, store, path, monkeypatch):
    write, left = sqlite.write_atomically, iter(range(removals))

    def write_and_remove(*arguments):
        write(*arguments)
        if next(left, None) is not None:
            shutil.rmtree(path.parent)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite, "write_atomically", write_and_remove)
        shutil.rmtree(path.parent)
        assert (await store.load()).is_ok() == (removals == 1)
    assert await store.load() == Ok(State(1))
    assert await after_a_kill(path) == Ok(State(1))


@pytest.mark.parametrize("name", [".orca/state.db", "a?b#c%20.db"])
async def test_git_clean_costs_neither_stages_nor_usage(name, repo):  # noqa: F811
    agent, totals = FakeBackend([Shell("git clean -fdx"), "ok"]), []
    for _ in range(2):
        store = or_throw(await open_sqlite_store(repo / name, State))
        async with store, flow(cwd=repo, store=store, sandbox=False) as job:
            await stage("work", agent.run, "go")
        totals.append(job.usage.total)
        assert untracked(repo) == set()
    assert len(agent.calls) == 1
    assert totals[0] == totals[1] > 0
