"""Trio plumbing that the library's blocks share."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import Generic, TypeVar

import trio

T_co = TypeVar("T_co", covariant=True)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """Like `trio.open_nursery`, but a lone exception comes out as itself, not in a group."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        lone = _lone(group.exceptions)
        if lone is None:
            raise
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context  # raising it again would make the group its context
        del lone, context  # no reference cycle through this frame


def _lone(exceptions: Sequence[BaseException]) -> BaseException | None:
    # Dropping a Cancelled is safe beside a real exception: it recurs at the next checkpoint.
    real = [error for error in exceptions if not _is_cancellation(error)]
    if real:
        pressed_again = all(isinstance(error, KeyboardInterrupt) for error in real)
        return real[0] if len(real) == 1 or pressed_again else None
    first = exceptions[0]
    return _lone(first.exceptions) if isinstance(first, BaseExceptionGroup) else first


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


class Block(Generic[T_co]):
    """An `async with` block that can be entered once."""

    def __init__(self, manager: AbstractAsyncContextManager[T_co]) -> None:
        self._manager = manager
        self._entered = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T_co:
        if self._entered:
            raise RuntimeError("this block has already been entered; make a new one")
        self._entered = True
        return await self._manager.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._manager.__aexit__(kind, error, traceback)  # noqa: ASYNC102  # it only delegates
