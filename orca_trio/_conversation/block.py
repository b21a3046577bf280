"""Context managers that say so when they are entered twice."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, TypeVar

import trio

T_co = TypeVar("T_co", covariant=True)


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
