"""What the store tests share."""

from collections.abc import Mapping
from pathlib import Path

import attrs

from orca_trio import Err, FileSystemError, open_snapshot_store, open_sqlite_store
from orca_trio._stores import StateStorage, StateStore

OPENERS = {"sqlite": open_sqlite_store, "snapshot": open_snapshot_store}


@attrs.frozen
class State:
    count: int
    text: str = ""


class MemoryStorage(StateStorage):
    def __init__(self, records: dict[str, str] | None = None) -> None:
        self.records = {} if records is None else records

    def read(self, key: str) -> str | None:
        return self.records.get(key)

    def write(self, records: Mapping[str, str]) -> None:
        self.records.update(records)


async def store_on(storage: StateStorage, state_type=State) -> StateStore:
    return (await StateStore.open(lambda: storage, state_type)).unwrap()


async def fill(open_store, path: Path, *states: State) -> list[str]:
    async with (await open_store(path, State)).unwrap() as store:
        return [(await store.checkpoint(state)).unwrap() for state in states]


async def latest(open_store, path: Path, state_type=State):
    """The first failure in opening and loading, or the latest state."""
    opened = await open_store(path, state_type)
    if isinstance(opened, Err):
        return opened
    async with opened.ok_value as store:
        return await store.load()


def complaint(result) -> str:
    error = result.unwrap_err()
    assert isinstance(error, FileSystemError)
    return str(error)


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
