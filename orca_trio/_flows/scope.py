"""Where in a flow a task is: which store its stages use, and what they are named after."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

import msgspec

from .._stores.store import StateStore


class Scope(msgspec.Struct, frozen=True):
    """A flow, a stage or a cycle, as seen from inside."""

    store: StateStore[Any] | None = None
    path: tuple[str, ...] = ()
    """The names of the stages and cycles around it, outermost first."""
    stages: set[tuple[str, ...]] = msgspec.field(default_factory=set)
    """The paths of the stages that are running or done."""
    budgets: Counter[tuple[str, ...]] = msgspec.field(default_factory=Counter)
    """How many nested flows with a budget each path has had."""

    def key(self, kind: str, *names: str) -> str:
        """The key of a note. Quoting keeps a stage `a/b` apart from a stage `b` inside `a`."""
        return f"{kind}:{'/'.join(quote(name, safe=' ') for name in (*self.path, *names))}"

    def beneath(self, *names: str) -> Scope:
        """A part of this scope."""
        return Scope(self.store, (*self.path, *names), self.stages, self.budgets)


_scope: ContextVar[Scope | None] = ContextVar("orca_trio.scope", default=None)


def current_scope() -> Scope:
    """Outside any flow, a new one that saves and remembers nothing."""
    return _scope.get() or Scope()


@contextmanager
def inside(scope: Scope) -> Iterator[None]:
    """Put this task, and those started from it, in `scope`."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
