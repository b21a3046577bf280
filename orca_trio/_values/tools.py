"""`tools=`: Python functions, described for an agent from their signatures."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import msgspec

from .errors import Err, Ok, Result
from .shapes import Shape, encode_json

_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")  # what model APIs accept, less room for a CLI's prefix
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@attrs.frozen
class ToolOutput:
    """What goes back to the agent after it called a Python tool."""

    text: str
    is_error: bool = False


@attrs.frozen
class Tool:
    """A Python function that the agent may call, as an adapter finds it in `options.tools`.

    An adapter tells its agent the `name`, `description` and `input_schema`, and runs each call with
    `Turn.call_tool`. Two tools are equal if they look the same to the agent.
    """

    name: str
    description: str
    input_schema: Mapping[str, Any]
    function: Callable[..., Any] = attrs.field(eq=False, repr=False)
    _arguments: Shape[Any] = attrs.field(eq=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Tool:
        """Describe a function. Raises TypeError or ValueError if an agent could not call it."""
        defined = _definition(function)
        name = getattr(function, "__name__", None) or getattr(defined, "__name__", "")
        if not _NAME.fullmatch(name):
            raise ValueError(f"a tool's name must be 1 to 48 letters, digits, _ or -, not {name!r}")
        arguments: Shape[Any] = Shape(_arguments_type(name, function))
        schema = {key: part for key, part in arguments.json_schema.items() if key != "title"}
        return cls(name, inspect.getdoc(defined) or name, schema, function, arguments)

    def bind(self, arguments: object) -> Result[Callable[[], Any], str]:
        """The call that the agent asked for, or what is wrong with its arguments."""
        decoded = self._arguments.decode(encode_json(arguments))
        if isinstance(decoded, Err):
            return Err(f"invalid arguments for {self.name}: {'; '.join(decoded.err_value)}")
        fields = msgspec.structs.asdict(decoded.ok_value)
        given = {name: value for name, value in fields.items() if value is not msgspec.UNSET}
        return Ok(functools.partial(self.function, **given))

    @property
    def is_async(self) -> bool:
        """Whether it runs on the event loop rather than in a thread."""
        return inspect.iscoroutinefunction(self.function)


def _definition(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function


def _arguments_type(name: str, function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = typing.get_type_hints(_definition(function), include_extras=True)
    # What the program bound with `partial` is not the agent's to change.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    fields = [
        _field(name, parameter, hints)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in bound
    ]
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _field(tool: str, parameter: inspect.Parameter, hints: Mapping[str, Any]) -> Any:
    if parameter.kind not in _BY_KEYWORD:
        raise TypeError(f"tool {tool}: `{parameter}` cannot be passed by name")
    if parameter.name not in hints:
        raise TypeError(f"tool {tool}: parameter `{parameter.name}` needs a type annotation")
    if parameter.default is parameter.empty:
        return parameter.name, hints[parameter.name]
    return parameter.name, hints[parameter.name], msgspec.UNSET  # so the function's default applies
