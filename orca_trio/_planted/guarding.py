"""The block around a confined turn or command."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path

import trio

from .._files import file_error
from .._process.descriptors import using_reserve
from .._tasks import in_thread
from .._values.errors import UnsupportedFeature
from . import watches
from .verdicts import judge

_is_scratch = ContextVar("orca_trio.scratch", default=False)


@contextmanager
def unwatched() -> Iterator[None]:
    """Keep no watch in a block that runs only our own commands, in a folder that it throws away.

    Such a block then leaves nothing in the user's state folder.
    """
    token = _is_scratch.set(True)
    try:
        yield
    finally:
        _is_scratch.reset(token)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def guarding(
    cwd: Path, write: Sequence[str] | None, *, runs_git: bool = False
) -> AsyncIterator[None]:
    """Keep a watch while something confined works.

    Args:
        cwd: Where it works.
        write: What else it may change, as in a `Sandbox`. None if it can change nothing at all.
        runs_git: Whether a program that is not confined, such as a CLI, may run git for it.

    Raises:
        UnsupportedFeature: If such a git would run a planted command.
        FileSystemError: If the repositories cannot be read.
    """
    held: list[watches.Reach] = []

    def begin() -> None:
        if runs_git and (objections := judge(cwd).against_reading()):
            raise UnsupportedFeature("sandbox", objections[0].reason)
        if write is not None and not _is_scratch.get():
            held.append(watches.hold(cwd, write))

    try:
        try:
            await in_thread(using_reserve, begin)
        except OSError as error:
            raise file_error(error.filename or cwd, error) from error
        yield
    finally:
        with trio.CancelScope(shield=True):
            for reach in held:
                await in_thread(watches.release, reach)
