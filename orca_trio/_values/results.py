"""`Result` and its helpers. The only module that imports the `result` package."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, overload

from result import Err, Ok, Result

__all__ = ["Err", "Ok", "Result", "err", "match_result", "ok", "or_throw"]

T = TypeVar("T")
E = TypeVar("E")
A = TypeVar("A")


@overload
def ok() -> Ok[None]: ...
@overload
def ok(value: T) -> Ok[T]: ...
def ok(value: object = None) -> Ok[object]:
    """Wrap a value as a success."""
    return Ok(value)


def err(error: E) -> Err[E]:
    """Wrap an error as a failure."""
    return Err(error)


def or_throw(result: Result[T, object]) -> T:
    """Return the value, or raise the error itself."""
    if isinstance(result, Ok):
        return result.ok_value
    if isinstance(result.err_value, BaseException):
        raise result.err_value
    return result.unwrap()  # not raisable as it is: UnwrapError carries it


def match_result(result: Result[T, E], on_ok: Callable[[T], A], on_err: Callable[[E], A]) -> A:
    """Call one function or the other, and return what it returns."""
    return on_ok(result.ok_value) if isinstance(result, Ok) else on_err(result.err_value)
