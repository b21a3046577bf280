"""Where a task is among flows, stages and cycles, which decides where its work is saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

import msgspec

from .._stores.store import StateStore
from .._values.shapes import encodable
from .positions import Position
from .work import Tracking, Work


class Scope(msgspec.Struct, frozen=True):
    """One flow that has a store, one go at a stage, or one cycle."""

    store: StateStore[Any] | None = None
    path: tuple[str, ...] = ()
    """The names of the stages and cycles around it, outermost first."""
    tracking: Tracking | None = None
    """It has one if it, or a loop around it, has a store."""
    work: Work | None = None
    """The innermost saved stage or loop."""
    round: int = 0
    """How often the flow's repository has moved on between two runs of the flow."""
    is_job: bool = False
    entered: Position | None = None
    stages: set[str] = msgspec.field(default_factory=set)
    """The names of the stages that are running or done."""
    counts: Counter[object] = msgspec.field(default_factory=Counter)
    """How many it has had of each kind of thing that has no name of its own."""
    claims: dict[str, str] = msgspec.field(default_factory=dict)

    def key(self, kind: str, *names: str) -> str:
        """The key of a note. Quoting keeps a stage `a/b` apart from a stage `b` inside `a`."""
        parts = (quote(name, safe=" ", errors="surrogatepass") for name in (*self.path, *names))
        return f"{kind}:{'/'.join(parts)}"

    def beneath(self, *names: str, work: Work | None = None) -> Scope:
        """The scope of a part of this one. Stage names in it are its own."""
        tracking = self.tracking if work is None else work.tracking
        entered = None if self.store is None else Position()
        path = (*self.path, *names)
        return Scope(
            self.store, path, tracking, work or self.work, self.round, self.is_job, entered
        )

    def count(self, kind: object) -> int:
        """1 the first time that it is asked about this kind, then 2, and so on."""
        self.counts[kind] += 1
        return self.counts[kind]

    def claim(self, key: str, inputs: str) -> bool:
        """Reserve a note for work with these inputs, unless other work has it already."""
        return self.claims.setdefault(key, inputs) == inputs


_scope: ContextVar[Scope | None] = ContextVar("orca_trio.scope", default=None)


def current_scope() -> Scope:
    """The current task's scope. Outside any flow, a new one that saves and remembers nothing."""
    return _scope.get() or Scope()


@contextmanager
def inside(scope: Scope) -> Iterator[None]:
    """Put this task, and those started from it, in `scope`."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def identify_worktree(branch: str | None) -> str:
    """A key for the worktree block that is being entered, which is the same on every rerun."""
    scope = current_scope()
    if branch is not None:
        name = f"branch {encodable(branch)}"
    else:
        way = scope.entered.way_to_here() if scope.entered else ""
        name = f"{way} {scope.work.token if scope.work else ''}"
    return scope.key("worktree", name, str(scope.count(("worktree", name))))
