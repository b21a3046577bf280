"""One write at a time to a repository, whichever worktree, task or process it comes from."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from .._files import file_error
from .._values.errors import FileSystemError
from .checkout import Checkout

_RETRY_SECONDS = 0.02

_queues: weakref.WeakValueDictionary[tuple[object, Path], trio.Lock] = weakref.WeakValueDictionary()


@asynccontextmanager
async def writing_to(checkout: Checkout) -> AsyncIterator[None]:
    """Tasks queue in order. Other processes are kept out by `flock`, which dies with its owner."""
    repository = await checkout.locate("--git-common-dir")
    async with _queues.setdefault((trio.lowlevel.current_trio_token(), repository), trio.Lock()):
        try:
            descriptor = os.open(repository, os.O_RDONLY)
        except OSError as error:
            raise file_error(repository, error) from error
        try:
            await _acquire(descriptor, repository, checkout.timeout)
            yield
        finally:
            os.close(descriptor)


async def _acquire(descriptor: int, repository: Path, timeout: float) -> None:
    with trio.move_on_after(timeout):
        while _is_held_elsewhere(descriptor):  # noqa: ASYNC110  # flock has no event to wait on
            await trio.sleep(_RETRY_SECONDS)
        return
    raise FileSystemError(str(repository), f"another process has been writing for {timeout:g} s")


def _is_held_elsewhere(descriptor: int) -> bool:
    import fcntl  # Windows has none, and must get as far as being told that it is unsupported

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # NFS cannot lock a folder. Git's own lock files still keep the repository whole there.
        return isinstance(error, BlockingIOError)
    return False
