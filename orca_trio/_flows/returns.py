"""What a stage's return type says about how to save its result, and how to give it back."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from .._conversation.backend import Backend
from .._values.errors import AnyError
from .._values.outcomes import BackendResult, Cancelled, Failed, Success
from .._values.results import Err, Ok
from .._values.shapes import shape_of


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
