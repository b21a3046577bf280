"""`stage`: work that is done once, however often its program is run."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, TypeVarTuple, overload

import msgspec
import trio

from .._conversation.backend import Backend
from .._conversation.records import Section, StageEnded, StageEnding, in_section
from .._stores.store import StateStore
from .._values.arguments import require_function, require_text
from .._values.errors import AnyError, Err, Ok, Result
from .._values.outcomes import BackendResult, Cancelled, Failed, Success
from .._values.shapes import shape_of
from .flows import Scope, current_scope, inside
from .metering import save_meters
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

    if path in outer.stages:
        raise ValueError(f"the stage name {'/'.join(path)!r} is used twice in one flow")
    outer.stages.add(path)
    ending: StageEnding = "failed"
    with in_section(Section(name)) as reporter:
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
            if ending == "failed":
                outer.stages.remove(path)  # it may be tried again
            reporter.report(StageEnded(ending))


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


class Returns(msgspec.Struct, frozen=True):
    """A return type without its failures: a payload, perhaps inside `Ok` or `Success`."""

    payload: Any
    wrapper: type[Ok[Any] | Success[Any]] | None = None

    @classmethod
    def of(cls, annotation: Any) -> Returns:
        """Raises TypeError if JSON cannot hold the payload."""
        good = [part for part in _members(annotation) if _class(part) not in _FAILURES]
        if len(good) == 1 and _class(good[0]) is Ok:
            returns = cls(_argument(good[0]), Ok)
        elif len(good) == 1 and _class(good[0]) is Success:
            returns = cls(BackendResult[_argument(good[0])], Success)  # type: ignore[misc]
        else:
            returns = cls(functools.reduce(operator.or_, good) if good else None)
        shape_of(returns.payload)
        return returns

    def unwrap(self, value: object) -> object:
        """The part of a successful result to save."""
        if self.wrapper is None:
            return value
        if not isinstance(value, self.wrapper):
            raise TypeError(f"the stage should return {self.wrapper.__name__}, not {value!r:.200}")
        return value.ok_value if isinstance(value, Ok) else value.result

    def wrap(self, payload: Any) -> Any:
        """Undo `unwrap`."""
        return payload if self.wrapper is None else self.wrapper(payload)

    def failure(self, error: AnyError) -> Err[AnyError] | Failed:
        """The store's error as a value of this type. A plain type has no room, so it is raised."""
        if self.wrapper is None:
            raise error
        return Err(error) if self.wrapper is Ok else Failed(error)


_FAILURES = (Err, Failed, Cancelled)


def return_annotation(fn: Callable[..., object]) -> Any:
    """Raises TypeError if there is none, or it names something that cannot be found."""
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        keywords = fn.keywords | keywords
        fn = fn.func
    if getattr(fn, "__func__", None) is Backend.run:  # generic in its schema
        schema = keywords.get("schema")
        return Success[Any if schema is None or isinstance(schema, Mapping) else schema]  # type: ignore[misc]
    annotation = inspect.signature(fn).return_annotation
    advice = "pass the type as returns="
    if annotation is inspect.Signature.empty:
        raise TypeError(f"a saved stage needs a type: annotate what {fn!r} returns, or {advice}")
    # Only this annotation is resolved: the parameters' may name what only a type checker imports.
    holder = types.SimpleNamespace(__annotations__={"return": annotation})
    try:
        namespace = getattr(inspect.unwrap(fn), "__globals__", {})
        return typing.get_type_hints(holder, namespace, include_extras=True)["return"]
    except NameError as error:
        raise TypeError(f"cannot resolve what {fn!r} returns ({error}); {advice}") from None


def _members(annotation: Any) -> list[Any]:
    if type(annotation).__name__ == "TypeAliasType":  # made by a `type` statement
        return _members(annotation.__value__)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(annotation) for member in _members(part)]
    return [annotation]


def _class(annotation: Any) -> Any:
    return typing.get_origin(annotation) or annotation


def _argument(annotation: Any) -> Any:
    argument = next(iter(typing.get_args(annotation)), Any)
    return Any if isinstance(argument, typing.TypeVar) else argument
