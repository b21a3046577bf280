"""A job: a flow that has a name, and so a store and a history of its own."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any

import trio

from .._conversation.records import in_job, observing
from .._files import as_file_errors
from .._stores import StateStore, open_sqlite_store
from .._tasks import in_thread, without_clock_jumps
from .._values.errors import UnsupportedFeature, or_throw
from .._workspace.ownership import WorktreeNoteFile, checkouts_of, disown_worktrees
from .history.folders import JobFolder

if TYPE_CHECKING:
    from .history.writer import HistoryWriter


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_job(name: str, place: Path) -> AsyncIterator[tuple[StateStore[Any], JobFolder]]:
    """Hold a job, give its store and folder, and add all that happens in the block to its history.

    Args:
        name: Any text.
        place: The real root of the working tree, or the directory if it is in none.

    Raises:
        FileSystemError: If the job is running already, or its folder or store cannot be opened.
    """
    if sys.platform == "win32":
        raise UnsupportedFeature("a job", "its lock needs Linux or macOS; use WSL")
    async with AsyncExitStack() as stack:
        with without_clock_jumps():
            folder = await in_thread(JobFolder.of, name, place)
            stack.callback((await in_thread(folder.claim)).release)
            store = or_throw(await open_sqlite_store(folder.store, NoneType))
            stack.push_async_callback(_close, store)
            writer = await in_thread(_start_writing, folder)
        error = None
        try:
            with in_job(name), observing(writer.observe):
                yield store, folder
        except BaseException as raised:
            error = raised
            raise
        finally:
            with without_clock_jumps(), trio.CancelScope(shield=True):
                await in_thread(writer.close, error)


async def forget_job(folder: JobFolder) -> tuple[list[Path], list[str]]:
    """Remove a job's store and history, and all that its worktrees have left which holds no work.

    The cost does not depend on how many other jobs a repository has.

    Returns:
        The checkouts that stay for their unsaved work, and the branches that stay.

    Raises:
        OrcaError: If the job is running, or git or the disk fails. The job is then still there.
    """
    note = WorktreeNoteFile(folder.worktrees)
    lock = await in_thread(folder.claim)
    try:
        checkouts = await in_thread(checkouts_of, note)
        branches = await disown_worktrees(note)
        await in_thread(folder.forget, lock)
    finally:
        lock.release()
    return await in_thread(lambda: [path for path in checkouts if path.exists()]), branches


def _start_writing(folder: JobFolder) -> HistoryWriter:
    from .history.writer import HistoryWriter  # a program with no job need not load it

    with as_file_errors(folder.path):
        folder.keep_private()
    return HistoryWriter(folder)


async def _close(store: StateStore[Any]) -> None:
    # A cancellation that is raised here would take the place of the block's own exception.
    with without_clock_jumps(), trio.CancelScope(shield=True):
        await store.aclose()
