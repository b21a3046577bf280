"""`stage`: work that is done once, however often its program is run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple, overload

import trio

from .._stores.store import StateStore
from .._values.arguments import require_function, require_text
from .._values.errors import AnyError
from .._values.results import Err, Result
from .metering import save_meters
from .progress import StageEnding, flow_watchers
from .returns import Returns, return_annotation
from .scope import Scope, current_scope, inside
from .verdicts import succeeded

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
    """What `await fn(*args)` gives, or what it gave earlier if the flow's store has that.

    Only a success is saved, as the type `returns`, by default `fn`'s return annotation. If the
    store fails, a `Result` is an `Err` and an `Outcome` is `Failed`; otherwise the error is raised.
    """
    require_text("name", name)
    require_function("fn", fn)
    outer = current_scope()
    path = (*outer.path, name)

    async def work() -> Any:
        await trio.lowlevel.checkpoint()
        # A scope of its own, so that a retry of this stage may name its inner stages again.
        with inside(Scope(outer.store, path)):
            return await fn(*args)

    ending: StageEnding = "failed"
    _begin(outer, path)
    try:
        if outer.store is None:
            value, skipped = await work(), False
        else:
            declared = Returns.of(return_annotation(fn) if returns is _ABSENT else returns)
            value, skipped = await _once(outer.store, outer.key("stage", name), declared, work)
        if succeeded(value):
            ending = "skipped" if skipped else "done"
        return value
    finally:
        _end(outer, path, ending)


def _begin(outer: Scope, path: tuple[str, ...]) -> None:
    if path in outer.stages:
        raise ValueError(f"the stage name {'/'.join(path)!r} is used twice in one flow")
    outer.stages.add(path)
    for watcher in flow_watchers():
        watcher.stage_started("/".join(path))


def _end(outer: Scope, path: tuple[str, ...], ending: StageEnding) -> None:
    if ending == "failed":
        outer.stages.remove(path)  # it may be tried again
    for watcher in flow_watchers():
        watcher.stage_ended("/".join(path), ending)


async def _once(
    store: StateStore[Any], key: str, returns: Returns, work: Callable[[], Awaitable[Any]]
) -> tuple[Any, bool]:
    """The stage's value, and whether the work was skipped."""
    loaded = await store.load_note(key, returns.payload, default=_ABSENT)
    if isinstance(loaded, Err):
        return returns.failure(loaded.err_value), False
    if loaded.ok_value is not _ABSENT:
        return returns.wrap(loaded.ok_value), True
    value = await work()
    if succeeded(value):
        saved = await _save(store, key, returns.unwrap(value), returns.payload)
        if isinstance(saved, Err):
            return returns.failure(saved.err_value), False
    return value, False


async def _save(
    store: StateStore[Any], key: str, value: object, kind: Any
) -> Result[None, AnyError]:
    # The work is done and paid for; a cancellation that arrives now must not lose it.
    with trio.CancelScope(shield=True):
        saved = await save_meters()
        if not isinstance(saved, Err):
            saved = await store.save_note(key, value, kind)
    return saved
