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

from .._files import as_file_errors
from .._tasks import errand
from .._values.errors import AnyError, Err, FileSystemError, Result, UnsupportedFeature
from .storage import StateStorage
from .store import StateStore

__all__ = ["StateStorage", "StateStore", "open_snapshot_store", "open_sqlite_store"]

S = TypeVar("S")


async def open_sqlite_store(
    path: str | os.PathLike[str], state_type: type[S]
) -> Result[StateStore[S], AnyError]:
    """Open a store that is one SQLite file. It keeps itself out of git.

    Args:
        path: The file, which is created with its folders if need be. A relative path starts at the
            process's directory, and not at a flow's.
        state_type: The type of the state: an attrs class, a dataclass, a `TypedDict`, a pydantic
            model, or any other that msgspec knows, such as `list[str]`.

    Returns:
        The store, which you close. It is an `Err` of `FileSystemError` if the store is open
        already, in any process, or is damaged, or of a newer format.

    Raises:
        TypeError: If `state_type` is not a type.

    Example:
        async with or_throw(await open_sqlite_store(".orca/state.db", list[str])) as store:
            done = or_throw(await store.load()) or []
            or_throw(await store.checkpoint([*done, "parser"]))
    """

    def connect(place: Path) -> StateStorage:
        from .sqlite import SqliteStorage

        return SqliteStorage(place)

    return await _open(connect, Path(path), state_type)


async def open_snapshot_store(
    folder: str | os.PathLike[str], state_type: type[S]
) -> Result[StateStore[S], AnyError]:
    """Open a store of JSON files that you can read and edit. It keeps itself out of git.

    Args:
        folder: The files go in its subfolder `orca-store`, which is created if need be. A relative
            path starts at the process's directory, and not at a flow's.
        state_type: The type of the state, as for `open_sqlite_store`.

    Returns:
        The store, which you close. The two kinds behave alike, and fail to open in the same ways.

    Raises:
        TypeError: If `state_type` is not a type.

    Example:
        async with or_throw(await open_snapshot_store(".orca", int)) as store, flow(store=store):
            plan = await stage("plan", agent.run, "Plan the parser.")
    """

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
        with as_file_errors(path):
            return connect(_real_path(path))

    async with errand("store", place=path):
        return await StateStore.open(connect_to_real_path, state_type)


def _real_path(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path))
    except FileNotFoundError:  # the path itself need not exist, but a relative one needs a start
        problem = "the current directory has been deleted; give an absolute path"
        raise FileSystemError(str(path), problem) from None
