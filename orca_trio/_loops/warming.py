"""Keeps backends warm for as long as a loop runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from .._conversation.backend import Backend
from .._values.errors import AnyError, BackendFailed
from .._values.results import Err, Result

T = TypeVar("T")
E = TypeVar("E")


async def with_warm(
    backends: Iterable[Backend],
    work: Callable[[Callable[[Backend], Backend]], Awaitable[Result[T, E]]],
) -> Result[T, E | AnyError]:
    """Call `work` with a function from each backend to its warm form."""
    # By identity: a user's backend may well be a dataclass, and so have no hash.
    cold = list({id(backend): backend for backend in backends}.values())
    warm: dict[int, Backend] = {}

    async def enter() -> Result[T, E | AnyError]:
        if not cold:
            return await work(lambda backend: warm[id(backend)])
        backend, result = cold.pop(), None
        try:
            async with backend.warm() as warm[id(backend)]:
                result = await enter()
        except Exception as error:
            if result is None:  # the work raised it, not the closing
                raise
            return Err(_cleanup_failure(backend, error))
        return result

    return await enter()


def _cleanup_failure(backend: Backend, cause: Exception) -> BackendFailed:
    error = BackendFailed(backend.tag, f"closing the warm backend failed: {cause!r}", "cleanup")
    error.__cause__ = cause
    return error
