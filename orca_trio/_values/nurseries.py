"""A nursery for use behind a public `async with`, where users' `except` clauses must match."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio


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
