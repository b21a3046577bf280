"""`stage`: work that is done once, however often its program is run."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any, Never, TypeVar, TypeVarTuple, overload

import msgspec
import trio

from .._conversation.records import DoneAgain, Section, StageEnded, current_reporter, in_section
from .._tasks import require_trio
from .._values.ambient import resolve_directory
from .._values.arguments import require_function, require_text
from .._values.errors import AnyError, Result
from .inputs import Inputs
from .meter import save_meters
from .results import (
    ReturnType,
    as_result,
    cause_of_failure,
    or_halt,
    return_annotation,
    succeeded,
    was_cut_short,
)
from .runs import keeping_turns, saved_or_halt
from .scopes import Scope, current_scope, inside
from .work import Basis, Work

T = TypeVar("T")
E = TypeVar("E")
Args = TypeVarTuple("Args")

_ABSENT = object()


# No call matches the first. mypy gives its result to any `partial(stage, ...)`, whatever `fn` is.
@overload
async def stage(name: str, fn: Never) -> Any: ...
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

    In a flow with a job or a store, a success is saved, and a rerun gets it without calling `fn`.
    `Err`, `Failed`, `Cancelled`, an exception and a loop that did not converge are not saved. With
    no store, the work is always done.

    A saved result is used only for the same work, and while its effects are there. So the stage
    runs again if its arguments, its prompts or the immutable values that `fn` holds have changed,
    if files or commits that it made are gone, or if something before it ran again for such a
    reason.

    If a kill cuts the stage short, its agents carry on in their sessions on the rerun. Your own
    code in `fn` runs again from the top, so it should bear repeating.

    Args:
        name: It is local to the stage or the cycle around it.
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
        async with flow(job="add-parser"):
            plan = await stage("plan", agent.run, "Plan the parser.")
    """
    require_trio()
    require_text("name", name)
    require_function("fn", fn)
    outer = current_scope()
    if name in outer.stages:
        raise ValueError(
            f"the stage name {'/'.join((*outer.path, name))!r} is used twice in one flow"
        )
    outer.stages.add(name)
    ended = StageEnded("failed")
    with in_section(Section(name)) as reporter:
        try:
            if outer.store is None:
                value, skipped = await _call(outer.beneath(name), fn, args), False
            else:
                declared = ReturnType.of(return_annotation(fn) if returns is _ABSENT else returns)
                done = await as_result(_SavedStage(outer, name, declared, fn, args).once())
                value, skipped = done.unwrap_or_else(lambda error: (declared.failure(error), False))
        except BaseException as error:
            ended = StageEnded("failed", error)
            raise
        else:
            if succeeded(value):
                ended = StageEnded("skipped" if skipped else "done")
            else:
                ended = StageEnded("failed", cause_of_failure(value))
            return value
        finally:
            if ended.ending == "failed":
                outer.stages.remove(name)  # it may be tried again
            reporter.report(ended)


async def _call(scope: Scope, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
    await trio.lowlevel.checkpoint()
    with inside(scope):
        return await fn(*args)


class _StageNote(msgspec.Struct, frozen=True):
    basis: Basis
    value: msgspec.Raw = msgspec.Raw(b"null")
    done: bool = True
    """False once the stage starts to run again, so that no kill can bring the old value back."""


class _SavedStage:
    """One call of `stage` in a flow that has a store. It halts if the store fails."""

    def __init__(
        self,
        outer: Scope,
        name: str,
        returns: ReturnType,
        fn: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
    ) -> None:
        assert outer.store is not None
        assert outer.tracking is not None
        self._outer, self._name, self._returns = outer, name, returns
        self._fn, self._args = fn, args
        self._store, self._key = outer.store, outer.key("stage-result", name)
        inputs = Inputs.of([functools.partial(fn, *args)], [])
        self._work = Work(outer.store, outer.tracking, outer.work, inputs, resolve_directory())

    async def once(self) -> tuple[Any, bool]:
        """The stage's value, and whether the work was skipped."""
        if (text := await self._saved_value()) is None:
            return await self._run(), False
        payload = or_halt(self._store._from_json(self._key, text, self._returns.payload))
        return self._returns.wrap(payload), True

    async def _saved_value(self) -> msgspec.Raw | None:
        types = {self._key: _StageNote, self._outer.key("stage", self._name): msgspec.Raw}
        note: _StageNote | None
        note, of_format_1 = or_halt(await self._store._load_notes(types))
        if note is None and of_format_1 is not None:
            # It is taken by name this once, and known by the present inputs from then on.
            inputs = self._work.bare_basis() if self._work.trusts_names else Basis("", "")
            await self._save(note := _StageNote(inputs, of_format_1))
        if note is None:
            return None
        if not note.done:
            self._work.go_on_repeating(note.basis)
        elif (reason := await self._work.objection(note.basis)) is None:
            self._work.reuse(note.basis)
            return note.value
        else:
            current_reporter().report(DoneAgain(self._name, reason))
            self._work.repeat(note.basis)
        await self._save(_StageNote(self._work.bare_basis(), done=False))
        return None

    async def _run(self) -> Any:
        work = self._work
        async with work, keeping_turns(work, self._outer.key("run", self._name)) as turns:
            value = await _call(self._outer.beneath(self._name, work=work), self._fn, self._args)
            # The work is done and paid for; a cancellation that arrives now must not lose it.
            with trio.CancelScope(shield=True):
                if succeeded(value):
                    await self._save_value(value)
                else:
                    await work.look()
            turns.is_cut_short = not succeeded(value) and (
                turns.is_cut_short or was_cut_short(value)
            )
        return value

    async def _save_value(self, value: object) -> None:
        payload = self._returns.unwrap(value)
        text = or_halt(self._store._to_json(self._key, payload, self._returns.payload))
        await save_meters()
        await self._save(_StageNote(await self._work.basis(), text))

    async def _save(self, note: _StageNote) -> None:
        saved_or_halt(await self._store._save_notes({self._key: note}))
