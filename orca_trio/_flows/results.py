"""What a piece of work returns: whether that is a success, and which part of its type is one.

There is one rule: `Err`, `Failed` and `Cancelled` are failures, and any other value is not.
`or_halt` applies it to a value that the work goes on with. `succeeded` applies it to finished work,
where an `Ok` is only as good as what it holds, and a loop is good only if it converged.

Inside flows and loops a failure is raised, so that a sequence of steps reads straight down, and
`as_result` turns it back into a value at each public call. It travels in a `Halt` and not as the
error itself, because an `OrcaError` that the user's own code raises must stay an exception.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, overload

import msgspec

from .._conversation.backend import Backend
from .._values.errors import AnyError, Err, Ok, Result
from .._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success
from .._values.shapes import shape_of
from .._workspace.commands import attempt
from .inputs import is_plain_function

T = TypeVar("T")

_FAILURES = (Err, Failed, Cancelled)


class MayFallShort(ABC):
    """A value that arrives as `Ok` whether or not the work reached its goal."""

    __slots__ = ()

    @property
    @abstractmethod
    def converged(self) -> bool:
        """Whether it did."""


class Halt(Exception):
    """Carries a failure out of the steps that would have followed it. Users never see one."""

    def __init__(self, failure: Err[Any] | Failed | Cancelled) -> None:
        super().__init__(failure)
        self.failure = failure

    @property
    def error(self) -> Any:
        """What the `Err` at the edge is to hold."""
        if isinstance(self.failure, Err):
            return self.failure.err_value
        return self.failure.error if isinstance(self.failure, Failed) else self.failure


def succeeded(value: object) -> bool:
    """Whether finished work that gave `value` is worth saving, or counting as a success."""
    if isinstance(value, Ok):
        return succeeded(value.ok_value)
    if isinstance(value, MayFallShort):
        return value.converged
    return not isinstance(value, _FAILURES)


def cause_of_failure(value: object) -> object:
    """What to report of a value that is no success: its error, or else how it stopped."""
    if isinstance(value, Ok | Err):
        return cause_of_failure(value.ok_value if isinstance(value, Ok) else value.err_value)
    return value.error if isinstance(value, Failed) else value


def was_cut_short(value: object) -> bool:
    """Whether work that gave this failure was stopped from outside, and could have gone on."""
    return isinstance(cause_of_failure(value), Cancelled)


@overload
def or_halt(value: Result[T, Any]) -> T: ...
@overload
def or_halt(value: Outcome[T]) -> Success[T]: ...
@overload
def or_halt(value: object) -> Any: ...
def or_halt(value: object) -> Any:
    """`value`, or what it holds if it is an `Ok`. Raises `Halt` if it is a failure."""
    if isinstance(value, _FAILURES):
        raise Halt(value)
    return value.ok_value if isinstance(value, Ok) else value


async def call_or_halt(fn: Callable[..., object], *args: object) -> Any:
    """Call a function of the user's, plain or async, and apply `or_halt` to what it gives."""
    value = fn(*args)
    return or_halt(await value if inspect.isawaitable(value) else value)


async def as_result(steps: Awaitable[T]) -> Result[T, AnyError]:
    """What `steps` gives as an `Ok`, or the failure that halted it as an `Err`."""
    return (await attempt(steps, Halt)).map_err(lambda halt: halt.error)


class ReturnType(msgspec.Struct, frozen=True):
    """A return type without its failures: a payload, perhaps inside `Ok` or `Success`."""

    payload: Any
    wrapper: type[Ok[Any] | Success[Any]] | None = None

    @classmethod
    def of(cls, annotation: Any) -> ReturnType:
        """Read a return annotation. Raises `TypeError` if JSON cannot hold the payload."""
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


def return_annotation(fn: Callable[..., object]) -> Any:
    """The type that `fn` says it returns. Raises `TypeError` if that is absent or unresolvable."""
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        keywords = fn.keywords | keywords
        fn = fn.func
    if getattr(fn, "__func__", None) is Backend.run:  # generic in its schema
        schema = keywords.get("schema")
        return Success[Any if schema is None or isinstance(schema, Mapping) else schema]  # type: ignore[misc]
    if is_plain_function(fn):
        annotation = fn.__annotations__.get("return", inspect.Signature.empty)
    else:
        annotation = inspect.signature(fn).return_annotation
    if type(annotation) is type and annotation is not inspect.Signature.empty:
        return annotation
    advice = "pass the type as returns="
    if annotation is inspect.Signature.empty:
        raise TypeError(f"a saved stage needs a type: annotate what {fn!r} returns, or {advice}")
    # Only this annotation is resolved: the parameters' may name what only a type checker imports.
    annotation = _reference(annotation) if isinstance(annotation, str) else annotation
    holder = types.SimpleNamespace(__annotations__={"return": annotation})
    try:
        namespace = getattr(inspect.unwrap(fn), "__globals__", {})
        # With locals of its own, a reference is looked up afresh, whoever has used it before.
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["return"]
    except NameError as error:
        raise TypeError(f"cannot resolve what {fn!r} returns ({error}); {advice}") from None


@functools.lru_cache(maxsize=256)
def _reference(text: str) -> typing.ForwardRef:
    """Compiling an annotation costs more than evaluating it."""
    return typing.ForwardRef(text)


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
