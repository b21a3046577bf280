"""Calls users' functions, which may be plain or async, and may answer with a failure."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from .._values.errors import AnyError
from .._values.outcomes import Cancelled, Failed
from .._values.results import Err, Ok, Result

T = TypeVar("T")

Halt: TypeAlias = Err[AnyError] | Cancelled
"""What ends a loop in the middle of a cycle."""

Fallible: TypeAlias = T | Result[T, AnyError] | Failed | Cancelled
Eventually: TypeAlias = Awaitable[T] | T


async def call(fn: Callable[..., object], *args: object) -> Ok[Any] | Halt:
    """What `fn` gives, in one form."""
    value = fn(*args)
    if inspect.isawaitable(value):
        value = await value
    if isinstance(value, Failed):
        return Err(value.error)
    return value if isinstance(value, Ok | Err | Cancelled) else Ok(value)
