"""`stage`: work that is done once, however often its program is run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, overload

import trio

from .._conversation.records import Section, StageEnded, StageEnding, in_section
from .._stores.store import StateStore
from .._tasks import require_trio
from .._values.arguments import require_function, require_text
from .._values.errors import AnyError, Result
from .flows import Scope, current_scope, inside
from .meter import save_meters
from .results import ReturnType, as_result, or_halt, return_annotation, succeeded

T = TypeVar("T")
E = TypeVar("E")
Args = TypeVarTuple("Args")

_ABSENT = object()


@overload
async def stage(
    name: str, fn: Callable[[*Args], Awaitable[Result[T, E]]], *args: *Args, returns: Any = ...
) -> Result[T, E | AnyError]: ...
@overload
async def stage(
    name: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, returns: Any = ...
) -> T: ...
async def stage(
    name: str, fn: Callable[[*Args], Awaitable[Any]], *args: *Args, returns: Any = _ABSENT
) -> Any:
    """Do a named piece of work once, however often the program is run.

    In a flow with a store, a success is saved, and a rerun gets it without calling `fn`. `Err`,
    `Failed`, `Cancelled`, an exception and a loop that did not converge are not saved. A kill can
    land between the work and its save, so the work should bear repeating. With no store, the work
    is always done.

    Args:
        name: What identifies the stage; its arguments do not. It is local to the stage or the
            cycle around it.
        fn: An async function.
        *args: Its arguments.
        returns: The type to save the value as: `T`, `Result[T, E]` or `Outcome[T]`. By default,
            the return annotation of `fn`, so a lambda needs it and `agent.run` does not.

    Returns:
        What `await fn(*args)` gives, or gave earlier. If the store fails, a stage whose type is a
        `Result` gives an `Err`, and one whose type is an `Outcome` gives `Failed`.

    Raises:
        ValueError: If `name` is used twice in one flow, unless its first use failed.
        TypeError: If there is a store, and the type is unknown or JSON cannot hold it.
        FileSystemError: If the store fails, and the stage's type is a plain `T`.

    Example:
        async with flow(store=store):
            plan = await stage("plan", agent.run, "Plan the parser.")
    """
    require_trio()
    require_text("name", name)
    require_function("fn", fn)
    outer = current_scope()
    path = (*outer.path, name)

    async def work() -> Any:
        await trio.lowlevel.checkpoint()
        # A scope of its own, so that a retry of this stage may name its inner stages again.
        with inside(Scope(outer.store, path)):
            return await fn(*args)

    if path in outer.stages:
        raise ValueError(f"the stage name {'/'.join(path)!r} is used twice in one flow")
    outer.stages.add(path)
    ending: StageEnding = "failed"
    with in_section(Section(name)) as reporter:
        try:
            if outer.store is None:
                value, skipped = await work(), False
            else:
                declared = ReturnType.of(return_annotation(fn) if returns is _ABSENT else returns)
                done = await as_result(_once(outer.store, outer.key("stage", name), declared, work))
                value, skipped = done.unwrap_or_else(lambda error: (declared.failure(error), False))
            if succeeded(value):
                ending = "skipped" if skipped else "done"
            return value
        finally:
            if ending == "failed":
                outer.stages.remove(path)  # it may be tried again
            reporter.report(StageEnded(ending))


async def _once(
    store: StateStore[Any], key: str, returns: ReturnType, work: Callable[[], Awaitable[Any]]
) -> tuple[Any, bool]:
    """The stage's value, and whether the work was skipped. Halts if the store fails."""
    saved = or_halt(await store.load_note(key, returns.payload, default=_ABSENT))
    if saved is not _ABSENT:
        return returns.wrap(saved), True
    value = await work()
    if succeeded(value):
        payload = returns.unwrap(value)
        # The work is done and paid for; a cancellation that arrives now must not lose it.
        with trio.CancelScope(shield=True):
            await save_meters()
            or_halt(await store.save_note(key, payload, returns.payload))
    return value, False
