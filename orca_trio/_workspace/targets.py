"""Where a `Git` or a `GitHub` acts, and how one call points a flow's override somewhere else.

Beneath `flow(git=fake)`, `git(other)` must run the methods of that very `fake`, since its owner
reads what they record, and yet act on `other`. A copy would record in the wrong place, and a change
to `fake` would be seen by other tasks. So `git(other)` is a stand-in that passes everything on to
`fake`, and holds `other` in a context variable while a method runs. The real methods look there.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import attrs
import trio

from .._values.ambient import StrPath, resolve_directory, working_in
from .._values.arguments import require_positive

T = TypeVar("T")

_redirection: ContextVar[Target | None] = ContextVar("orca_trio.redirection", default=None)
"""The arguments of the stand-in through which a method is running."""


@attrs.frozen
class Target:
    """The arguments of `git()` or `gh()`. None means that one was not given."""

    cwd: StrPath | None = None
    repo: str | None = None
    timeout: float | None = None
    given_during_redirection: bool = attrs.field(
        init=False, eq=False, repr=False, factory=lambda: _redirection.get() is not None
    )

    def __attrs_post_init__(self) -> None:
        if self.timeout is not None:
            require_positive("timeout", self.timeout)

    def over(self, other: Target) -> Target:
        """These arguments, with those of `other` in place of the ones that were not given."""
        cwd = other.cwd if self.cwd is None else self.cwd
        return Target(cwd, self.repo or other.repo, self.timeout or other.timeout)


def target_of(own: Target) -> Target:
    """Where a `Git` or `GitHub` that was made with the arguments `own` is to act in this call."""
    if (given := _redirection.get()) is None:
        return own
    # One that existed before is the override, or does its work. One that a fake's method makes for
    # itself has been told where to act on purpose.
    return own.over(given) if own.given_during_redirection else given.over(own)


def redirect(override: T, target: Target) -> T:
    """`override` itself if no argument was given, and otherwise a stand-in for it."""
    if target == Target():
        return override
    if isinstance(override, _StandIn):
        return cast(T, _StandIn(override._override, target.over(override._given)))
    return cast(T, _StandIn(override, target))


class _StandIn:
    """Has the class and the attributes of an override, and redirects the calls of its methods."""

    _override: object
    _given: Target

    def __init__(self, override: object, given: Target) -> None:
        vars(self).update(_override=override, _given=given)

    def __repr__(self) -> str:
        return f"<{self._override!r} with {self._given!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (self._override, self._given)

    @property  # type: ignore[misc]  # `isinstance` consults it
    def __class__(self) -> type:
        return self._override.__class__

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._override, name, value)

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self._override, name)
        if not callable(attribute):
            return attribute

        def redirected(*args: object, **kwargs: object) -> object:
            return self._call(attribute, args, kwargs)

        # `stage` finds the return annotation through `__wrapped__`. A mock has no name to copy.
        return functools.update_wrapper(redirected, attribute, assigned=(), updated=())

    def _call(self, method: Callable[..., object], args: Any, kwargs: Any) -> object:
        target = self._given
        if target.cwd is not None:
            target = attrs.evolve(target, cwd=resolve_directory(target.cwd))
        with _redirecting(target), _working_at(target):
            result = method(*args, **kwargs)
        if inspect.isawaitable(result):
            return self._await(result, target)
        if isinstance(result, AbstractAsyncContextManager):
            return _RedirectedBlock(result, target)
        return result

    async def _await(self, result: Awaitable[T], target: Target) -> T:
        with _redirecting(target), _working_at(target):
            return await result


@attrs.frozen
class _RedirectedBlock:
    """Redirects the entry and the exit of a block, such as a worktree's, but not its body."""

    _block: AbstractAsyncContextManager[object]
    _target: Target

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> object:
        # The ambient directory is left alone here, because the block sets it for its body.
        with _redirecting(self._target):
            return await self._block.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *error: Any) -> bool | None:
        with _redirecting(self._target):
            return await self._block.__aexit__(*error)  # noqa: ASYNC102  # it only delegates


@contextmanager
def _redirecting(target: Target) -> Iterator[None]:
    token = _redirection.set(target.over(_redirection.get() or Target()))
    try:
        yield
    finally:
        _redirection.reset(token)


@contextmanager
def _working_at(target: Target) -> Iterator[None]:
    # A fake's own method may do its work through `command()` or `fs()`.
    with nullcontext() if target.cwd is None else working_in(resolve_directory(target.cwd)):
        yield
