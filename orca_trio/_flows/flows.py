"""`flow`: the directory, sandbox, workspace, store and budget of everything beneath one block."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from pathlib import Path
from typing import Any, final

import msgspec
import trio

from .._conversation.backend import fronted_by
from .._conversation.options import Options, parse_options
from .._conversation.records import FlowEnded, FlowStarted, current_reporter
from .._conversation.sharing import sharing
from .._stores.store import StateStore, check_store
from .._tasks import Block
from .._values.ambient import StrPath, resolve_directory, with_options, working_in
from .._values.arguments import require_text
from .._values.errors import or_throw
from .._values.outcomes import Usage
from .._values.sandbox import Sandbox
from .._workspace import Command, FileSystem, Git, GitHub, overriding
from .._workspace.origin import beginning
from .._workspace.ownership import WorktreeNoteFile, owning_worktrees
from .._workspace.survey import root_around
from .jobs import open_job
from .meter import Budget, Meter, open_meter
from .positions import Position
from .results import as_result
from .scopes import Scope, current_scope, identify_worktree, inside
from .watching import FlowRecord, observing_events
from .work import tracking_with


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
    job: str | None = None,
    on_event: Callable[[FlowRecord], object] | None = None,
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
    """Set the job, directory, sandbox, budget and workspace for a block and its tasks.

    Flows nest. An inner one inherits what it does not set, and its runs count against every flow
    around it. Once a budget is reached, running agents are cancelled, and later runs are
    `Cancelled` without starting. The block itself goes on. Usage is reported after it is spent, so
    each running agent can overshoot a little.

    Codex and OpenCode runs and sessions beneath a flow share their servers, up to 16 on each, with
    no limit on how many run. An idle server ends after two minutes, or with the flow.

    Args:
        job: Makes the flow durable, under this name in the repository of `cwd`. Its stages, loops,
            reviews, worktrees and budgets carry on where an earlier run of the job stopped, and
            `orca-trio jobs` shows its history. All that is kept in the user's state folder.
        on_event: A plain function, which is called with a `FlowRecord` of each thing that happens
            beneath the flow. It should be quick.
        cwd: The directory for backends and the workspace. A relative path starts at the outer
            flow's, or else the process's. The process's own directory does not change.
        env: Variables for agents, gates and the workspace, beneath any `env` of their own.
        sandbox: For the agents, gates and `command()` calls that set none of their own. `git()`
            and `gh()` are never confined.
        store: In place of `job`, a store of your own to keep the same in, with no history. Its
            state may have any type, and you close it.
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
        ValueError: If a budget is not above zero, or both `job` and `store` are given.
        FileSystemError: From the block, if the job is running already, or if the store cannot load
            or save what the flow itself keeps there.
        RuntimeError: From the block, if this flow is running already with the same store.

    Example:
        async with flow(job="fix-api", cwd="services/api", token_budget=2_000_000) as f:
            await stage("fix", agent.run, "Fix the failing test.")
        print(f.usage.total, f.exhausted)
    """
    check_store(store)
    if job is not None:
        require_text("job", job)
        if store is not None:
            raise ValueError("a job has a store of its own; give job= or store=, and not both")
    settings = _FlowSettings(
        job,
        store,
        None if cwd is None else Path(cwd),
        parse_options({"env": env, "sandbox": sandbox}, Options),
        {"git": git, "fs": fs, "command": command, "gh": gh},
        Budget(token_budget, cost_budget),
        None if on_event is None else observing_events(on_event),
    )
    return Block(_open(settings))


class _FlowSettings(msgspec.Struct, frozen=True):
    job: str | None
    store: StateStore[Any] | None
    cwd: Path | None
    options: dict[str, Any]
    workspace: dict[str, Any]
    budget: Budget
    observing: AbstractContextManager[object] | None


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def _open(settings: _FlowSettings) -> AsyncIterator[Flow]:
    async with AsyncExitStack() as stack:
        if settings.cwd is not None:
            stack.enter_context(working_in(resolve_directory(settings.cwd)))
        stack.enter_context(with_options(settings.options))
        stack.enter_context(overriding(**settings.workspace))
        stack.enter_context(settings.observing or nullcontext())
        outer = current_scope()
        scope = await _enter_scope(stack, outer, settings)
        meter = or_throw(await as_result(_open_meter(outer, scope, settings.budget)))
        with inside(scope), _reporting_flow(settings.job, meter):
            async with meter.in_force(), sharing():
                yield Flow(meter)
            or_throw(await as_result(meter.save()))


async def _enter_scope(stack: AsyncExitStack, outer: Scope, settings: _FlowSettings) -> Scope:
    """A new scope if the flow brings a store, and otherwise `outer`."""
    store, is_job = settings.store, settings.job is not None
    folder = None
    if settings.job is not None:
        store, folder = await stack.enter_async_context(open_job(settings.job, place_of_job()))
    if store is None or store is outer.store:
        await stack.enter_async_context(beginning(None))
        return outer
    origin = await stack.enter_async_context(beginning(store, folder.path if folder else None))
    notes = store if folder is None else WorktreeNoteFile(folder.worktrees)
    await stack.enter_async_context(owning_worktrees(notes, identify_worktree))
    # A job is the same job wherever it is started from. A store is part of the work around it.
    around = Scope() if is_job else outer
    tracking = await stack.enter_async_context(tracking_with(store, around.tracking))
    if is_job:
        stack.enter_context(fronted_by(None))
    return Scope(store, around.path, tracking, around.work, origin.round, is_job, Position())


def place_of_job() -> Path:
    """The repository to which a job that starts here belongs."""
    directory = resolve_directory()
    return root_around(directory) or Path(os.path.realpath(directory))


async def _open_meter(outer: Scope, scope: Scope, budget: Budget) -> Meter:
    if scope is not outer:
        key = scope.key("flow-usage")
    elif budget != Budget():
        # A nested flow has no name, so a rerun knows it by its stage and its order within that.
        key = scope.key("nested-flow-usage", str(scope.count("budget")))
    else:
        return await open_meter("the flow", budget)
    epoch = f"{scope.round if scope.is_job else 0} {scope.work.token if scope.work else ''}"
    return await open_meter("the flow", budget, scope.store, key, epoch)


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
