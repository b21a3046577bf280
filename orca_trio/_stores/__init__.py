"""Typed state that survives a crash, and the two built-in stores.

`store` is the async face, `ledger` lays checkpoints, branches and notes out as records, and a
`StateStorage` (`snapshot`, `sqlite`, or a user's own) only keeps those records.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

from .._values.errors import AnyError, Err, Result, UnsupportedFeature
from .storage import StateStorage, blaming
from .store import StateStore

__all__ = ["StateStorage", "StateStore", "open_snapshot_store", "open_sqlite_store"]

S = TypeVar("S")


async def open_sqlite_store(
    path: str | os.PathLike[str], state_type: type[S]
) -> Result[StateStore[S], AnyError]:
    """Open the store in one SQLite file, creating it and its folders if need be."""

    def connect(place: Path) -> StateStorage:
        from .sqlite import SqliteStorage

        return SqliteStorage(place)

    return await _open(connect, Path(path), state_type)


async def open_snapshot_store(
    folder: str | os.PathLike[str], state_type: type[S]
) -> Result[StateStore[S], AnyError]:
    """Open the store kept as readable JSON files under a folder, creating it if need be."""

    def connect(place: Path) -> StateStorage:
        from .snapshot import SnapshotStorage

        return SnapshotStorage(place)

    return await _open(connect, Path(folder), state_type)


async def _open(
    connect: Callable[[Path], StateStorage], path: Path, state_type: type[S]
) -> Result[StateStore[S], AnyError]:
    if sys.platform == "win32":
        await trio.lowlevel.checkpoint()
        return Err(UnsupportedFeature("a file store", "its lock needs Linux or macOS; use WSL"))

    def connect_to_real_path() -> StateStorage:
        # Every name for a store must lead to the same lock, and a later chdir must not move it.
        with blaming(path):
            return connect(Path(os.path.realpath(path)))

    return await StateStore.open(connect_to_real_path, state_type)
