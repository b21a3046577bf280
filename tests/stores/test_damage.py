"""Files that are foreign, cut short, removed, newer or saved again by an editor."""

import contextlib
import shutil
import sqlite3

import pytest

from orca_trio import Ok, open_snapshot_store, open_sqlite_store

from .support import State, complaint, contents, fill, latest

NEWER_HEAD = '{"format": "orca-trio-store", "version": 2, "recent": "laid out anew"}'


def execute(path, *statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(*statement).fetchall()


async def test_a_newer_format_is_refused_untouched(kind, open_store, path):
    await fill(open_store, path, State(1))
    if kind == "sqlite":
        execute(path, "UPDATE records SET json = ? WHERE key = 'head'", [NEWER_HEAD])
    else:
        (path / "orca-store/head.json").write_text(NEWER_HEAD)
    before = contents(path.parent)
    for _ in range(2):  # a refusal keeps no lock
        assert "upgrade orca_trio" in complaint(await open_store(path, State))
    assert contents(path.parent) == before


async def test_a_snapshot_store_removed_while_open_acknowledges_nothing(path):
    async with (await open_snapshot_store(path, State)).unwrap() as store:
        shutil.rmtree(path)
        assert "removed" in complaint(await store.checkpoint(State(1)))
        assert "removed" in complaint(await store.load())


async def test_a_path_of_the_wrong_kind_is_explained(tmp_path):
    (tmp_path / "file").touch()
    assert "not a file" in complaint(await open_sqlite_store(tmp_path, State))
    assert "Not a directory" in complaint(await open_sqlite_store(tmp_path / "file/db", State))
    assert "Not a directory" in complaint(await open_snapshot_store(tmp_path / "file", State))


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("my notes\n" * 100),
        lambda path: execute(path, "CREATE TABLE records (key, json)"),
    ],
)
async def test_a_foreign_file_is_refused_untouched(make, tmp_path):
    make(path := tmp_path / "mine")
    before = path.read_bytes()
    assert "not an orca_trio store" in complaint(await open_sqlite_store(path, State))
    assert path.read_bytes() == before


@pytest.mark.parametrize("length", [0, 1, 50, 4096, 5000, -4096, -1])
async def test_a_truncated_database_is_refused_untouched(length, path):
    await fill(open_sqlite_store, path, State(1), State(2, "x" * 20_000))
    path.write_bytes(cut := path.read_bytes()[:length])
    assert "start afresh" in complaint(await latest(open_sqlite_store, path))
    assert path.read_bytes() == cut


async def test_a_truncated_log_gives_the_last_whole_checkpoint(path, tmp_path):
    async with (await open_sqlite_store(path, State)).unwrap() as store:
        assert execute(path, "PRAGMA journal_mode") == [("wal",)]
        await store.checkpoint(State(1))
        await store.checkpoint(State(2))
        shutil.copy(path, tmp_path / "crashed")
        log = path.with_name("store-wal").read_bytes()
    (tmp_path / "crashed-wal").write_bytes(log[:-1])
    assert await latest(open_sqlite_store, tmp_path / "crashed") == Ok(State(1))
    (tmp_path / "removed-wal").write_bytes(log)
    assert await latest(open_sqlite_store, tmp_path / "removed") == Ok(None)


@pytest.mark.parametrize("content", [b"", b'{"count": 2', b"\xff\xfe{\0", b"[]"])
@pytest.mark.parametrize("name", ["head", "states/{}"])
async def test_a_damaged_snapshot_file_is_named_and_untouched(name, content, path):
    [digest] = await fill(open_snapshot_store, path, State(2))
    file = path / "orca-store" / f"{name.format(digest)}.json"
    file.write_bytes(content)
    before = contents(path)
    assert complaint(await latest(open_snapshot_store, path)).startswith(f"{file}: ")
    assert contents(path) == before


async def test_earlier_checkpoints_outlive_a_damaged_one(path):
    first, second = await fill(open_snapshot_store, path, State(1), State(2))
    (path / f"orca-store/states/{second}.json").write_text("{")
    async with (await open_snapshot_store(path, State)).unwrap() as store:
        assert "damaged" in complaint(await store.branch(second))
        assert await store.load(first) == Ok(State(1))


async def test_a_snapshot_without_its_head_is_not_taken_for_a_new_one(path):
    await fill(open_snapshot_store, path, State(1))
    (path / "orca-store/head.json").unlink()
    assert "head.json: missing" in complaint(await open_snapshot_store(path, State))


async def test_snapshot_files_are_readable_and_can_be_edited(path):
    [digest] = await fill(open_snapshot_store, path, State(1, "é"))
    state = path / f"orca-store/states/{digest}.json"
    assert state.read_text("utf-8") == '{\n  "count": 1,\n  "text": "é"\n}\n'
    for file in path.rglob("*.json"):
        edited = file.read_text("utf-8").replace('"count": 1', '"count": 7')
        file.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert await latest(open_snapshot_store, path) == Ok(State(7, "é"))
