"""`flow`: the directory, sandbox, workspace, store and budget of everything beneath one block."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, final
from urllib.parse import quote

import msgspec

from .._conversation.options import Options, parse_options
from .._conversation.records import FlowEnded, FlowStarted, current_reporter
from .._stores.store import StateStore, check_store
from .._tasks import Block
from .._values.ambient import StrPath, resolve_directory, with_options, working_in
from .._values.errors import or_throw
from .._values.outcomes import Usage
from .._values.sandbox import Sandbox
from .._workspace import Command, FileSystem, Git, GitHub, overriding
from .meter import Budget, Meter, open_meter
from .results import as_result


@final
class Flow:
    """What the agents beneath a `flow` block have used. It stays readable after the block."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __repr__(self) -> str:
        return f"<Flow {self.usage.total} tokens>"

    @property
    def usage(self) -> Usage:
        """The sum over every run beneath the flow: running, failed, cancelled or successful.

        With a store, it includes what the flow used in earlier runs of the program.
        """
        return self._meter.spent.usage

    @property
    def exhausted(self) -> bool:
        """Whether the flow's own budget is spent, so that no agent can run beneath it.

        Check this and not the last outcome: a run that ends as it passes the budget succeeds.
        """
        return self._meter.exhausted is not None


def flow(
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str | None] | None = None,
    sandbox: Sandbox | bool | None = None,
    store: StateStore[Any] | None = None,
    token_budget: int | None = None,
    cost_budget: float | None = None,
    git: Git | None = None,
    fs: FileSystem | None = None,
    command: Command | None = None,
    gh: GitHub | None = None,
) -> AbstractAsyncContextManager[Flow, None]:
    """Set the directory, sandbox, store, budget and workspace for a block and its tasks.

    Flows nest. An inner one inherits what it does not set, and its runs count against every flow
    around it. Once a budget is reached, running agents are cancelled, and later runs are
    `Cancelled` without starting. The block itself goes on. Usage is reported after it is spent, so
    each running agent can overshoot a little.

    Args:
        cwd: The directory for backends and the workspace. A relative path starts at the outer
            flow's, or else the process's. The process's own directory does not change.
        env: Variables for agents, gates and the workspace, beneath any `env` of their own.
        sandbox: For the agents, gates and `command()` calls that set none of their own. `git()`
            and `gh()` are never confined.
        store: Where stages and usage are saved, so that a rerun skips finished stages and starts
            from the saved total. Its state may have any type, and you close it.
        token_budget: A bound on `usage.total`, cached tokens included.
        cost_budget: A bound in dollars. A run whose cost cannot be known fails as
            `UnsupportedFeature`.
        git: What `git()` gives in the block, such as `git(timeout=30)` or a fake.
        fs: The same for `fs()`.
        command: The same for `command()`.
        gh: The same for `gh()`.

    Returns:
        A block that gives a `Flow`. Exceptions leave it as they are, and not in a group.

    Raises:
        ValueError: If a budget is not above zero.
        FileSystemError: From the block, if the store cannot load or save the flow's usage.
        RuntimeError: From the block, if this flow is running already with the same store.

    Example:
        async with flow(cwd="services/api", token_budget=2_000_000) as f:
            await agent.run("Fix the failing test.")
        print(f.usage.total, f.exhausted)
    """
    check_store(store)
    place = None if cwd is None else Path(cwd)
    workspace = {"git": git, "fs": fs, "command": command, "gh": gh}
    options = parse_options({"env": env, "sandbox": sandbox}, Options)
    return Block(_open(place, options, store, Budget(token_budget, cost_budget), workspace))


class Scope(msgspec.Struct, frozen=True):
    """Where a task is among flows, stages and cycles, which decides where its work is saved."""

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
        """The scope of a part of this one, such as a cycle. Stage names in it are its own."""
        return Scope(self.store, (*self.path, *names), self.stages, self.budgets)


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


@asynccontextmanager
async def _open(
    cwd: Path | None,
    options: dict[str, Any],
    store: StateStore[Any] | None,
    budget: Budget,
    workspace: dict[str, Any],
) -> AsyncIterator[Flow]:
    scope, key = _place_in_store(current_scope(), store, budget)
    usage_store = scope.store if key else None
    meter = or_throw(await as_result(open_meter("the flow", budget, usage_store, key)))
    directory = nullcontext() if cwd is None else working_in(resolve_directory(cwd))
    with directory, with_options(options), overriding(**workspace), inside(scope):
        with _reporting_flow(None, meter):
            async with meter.in_force():
                yield Flow(meter)
    or_throw(await as_result(meter.save()))


@contextmanager
def _reporting_flow(job: str | None, meter: Meter) -> Iterator[None]:
    reporter, flow_id, error = current_reporter(), os.urandom(8).hex(), None
    reporter.report(FlowStarted(flow_id, job, resolve_directory()))
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        reporter.report(FlowEnded(flow_id, meter.spent.usage, error))


def _place_in_store(
    outer: Scope, store: StateStore[Any] | None, budget: Budget
) -> tuple[Scope, str]:
    """The flow's scope, and the key for its usage, which is empty if that need not be saved."""
    if store is not None and store is not outer.store:
        return Scope(store, outer.path), outer.key("flow-usage")
    if budget == Budget():
        return outer, ""
    # A nested flow has no name, so a rerun knows it by its stage and its order within that.
    outer.budgets[outer.path] += 1
    return outer, outer.key("nested-flow-usage", str(outer.budgets[outer.path]))
