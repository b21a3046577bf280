"""`flow`: the directory, tools, store and budget of everything beneath one block."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, final
from urllib.parse import quote

import msgspec

from .._stores.store import StateStore, check_store
from .._tasks import Block
from .._values.ambient import StrPath, resolve_directory, working_in
from .._values.errors import or_throw
from .._values.outcomes import Usage
from .._workspace import Command, FileSystem, Git, GitHub, overriding
from .meter import Budget, Meter
from .metering import metering, open_meter, save_meter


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


@final
class Flow:
    """What a flow has used. It stays readable after the block."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __repr__(self) -> str:
        return f"<Flow {self.usage.total} tokens>"

    @property
    def usage(self) -> Usage:
        """The sum over every run beneath it, and over earlier runs of a flow with its store."""
        return self._meter.spent.usage

    @property
    def exhausted(self) -> bool:
        """Whether its budget is spent, so that no agent can run beneath it."""
        return self._meter.exhausted is not None


def flow(
    *,
    cwd: StrPath | None = None,
    store: StateStore[Any] | None = None,
    token_budget: int | None = None,
    cost_budget: float | None = None,
    git: Git | None = None,
    fs: FileSystem | None = None,
    command: Command | None = None,
    gh: GitHub | None = None,
) -> AbstractAsyncContextManager[Flow, None]:
    """Set these for the block and the tasks started from it. What is not given is inherited.

    A spent budget cancels the agents beneath it, and not the block. `cost_budget` is in dollars.
    Raises `FileSystemError` if the store cannot load or keep the flow's usage.
    """
    check_store(store)
    place = None if cwd is None else Path(cwd)
    tools = {"git": git, "fs": fs, "command": command, "gh": gh}
    return Block(_open(place, store, Budget(token_budget, cost_budget), tools))


@asynccontextmanager
async def _open(
    cwd: Path | None, store: StateStore[Any] | None, budget: Budget, tools: dict[str, Any]
) -> AsyncIterator[Flow]:
    scope, key = _place_in_store(current_scope(), store, budget)
    meter = or_throw(await open_meter("the flow", budget, scope.store if key else None, key))
    directory = nullcontext() if cwd is None else working_in(resolve_directory(cwd))
    with directory, overriding(**tools), inside(scope):
        async with metering(meter):
            yield Flow(meter)
    or_throw(await save_meter(meter))


def _place_in_store(
    outer: Scope, store: StateStore[Any] | None, budget: Budget
) -> tuple[Scope, str]:
    """The flow's scope, and the key for its usage, which is empty if that need not be saved."""
    if store is not None and store is not outer.store:
        return Scope(store, outer.path), outer.key("flow-usage")
    if budget == Budget():
        return outer, ""
    # It has no name, so a rerun knows it by its stage and by its turn there.
    outer.budgets[outer.path] += 1
    return outer, outer.key("nested-flow-usage", str(outer.budgets[outer.path]))
