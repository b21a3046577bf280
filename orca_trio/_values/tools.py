"""`tools=`: Python functions, described for an agent from their signatures."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from . import reading
from .errors import Err, Ok, Result
from .images import Image
from .shapes import Shape, encode_json

MAX_OUTPUT_BYTES = 400_000
"""The most text that one call gives a model. It is about half of a common context window."""

_NO_IMAGES = "The tool returned an image, but this model takes no images. The rest of its result:"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")  # what model APIs accept, less room for a CLI's prefix
_BINARY = (bytes, bytearray, memoryview)
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@attrs.frozen
class ToolOutput:
    """What goes back to the agent after it called a Python tool.

    An adapter sends `text`, and then each of `images`. If its agent or the model cannot take
    images, it sends `without_images()` in place of this.
    """

    text: str
    """The text. It has `[image 1]`, `[image 2]` and so on where the tool put its images."""
    is_error: bool = False
    """Whether the call failed. Then `text` says why."""
    images: tuple[Image, ...] = ()
    """The pictures that the tool returned, in order."""

    def without_images(self) -> ToolOutput:
        """The output for a model that takes no images: an error that says so, if it has any."""
        return ToolOutput(f"{_NO_IMAGES}\n{self.text}", is_error=True) if self.images else self


@attrs.frozen
class UncutOutput:
    """A `ToolOutput` before it is cut. Its text is in UTF-8, and only what is kept gets decoded."""

    data: bytes
    is_error: bool = False
    images: tuple[Image, ...] = ()

    @property
    def is_too_long(self) -> bool:
        """Whether the text is over `MAX_OUTPUT_BYTES`."""
        return len(self.data) > MAX_OUTPUT_BYTES

    def within_limit(self) -> ToolOutput:
        """The output, less the middle of a text that is too long."""
        data = self.data
        if not self.is_too_long:
            return ToolOutput(data.decode(errors="replace"), self.is_error, self.images)
        kept = MAX_OUTPUT_BYTES // 2 - 100  # which leaves room for the remark
        start, end = (part.decode(errors="ignore") for part in (data[:kept], data[-kept:]))
        remark = f"[{len(data) - 2 * kept:,} bytes were left out here; ask the tool for less]"
        return ToolOutput(f"{start}\n{remark}\n{end}", self.is_error, self.images)


def output_of(returned: object) -> UncutOutput:
    """What to tell the agent of a tool's return value. Raises TypeError if it has no JSON."""
    if isinstance(returned, Err):
        return UncutOutput(_as_data(str(returned.err_value)), is_error=True)
    value = returned.ok_value if isinstance(returned, Ok) else returned
    parts = value if isinstance(value, list | tuple) and _has_an_image(value) else [value]
    lines, images = list[bytes](), list[Image]()
    for part in parts:
        if (image := _as_image(part)) is not None:
            images.append(image)
            part = f"[image {len(images)}]"
        lines.append(_as_data(part))
    return UncutOutput(b"\n".join(lines), images=tuple(images))


def _as_data(part: object) -> bytes:
    return part.encode(errors="replace") if isinstance(part, str) else encode_json(part)


def _has_an_image(parts: Sequence[object]) -> bool:
    kinds = set(map(type, parts))  # which spares a long list a call for each of its members
    return any(issubclass(kind, (Image, *_BINARY)) for kind in kinds) and any(map(_as_image, parts))


def _as_image(value: object) -> Image | None:
    if isinstance(value, _BINARY):
        with contextlib.suppress(ValueError):
            return Image.of(bytes(value))
    return value if isinstance(value, Image) else None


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
        arguments: Shape[Any] = Shape(_parameters(name, function))
        description = inspect.getdoc(defined) or name
        return cls(name, description, arguments.json_schema, function, arguments)

    def bind(self, arguments: object) -> Result[Callable[[], Any], str]:
        """The call that the agent asked for, or what is wrong with its arguments."""
        decoded = self._arguments.decode(encode_json(arguments))
        if isinstance(decoded, Err):
            return Err(f"invalid arguments for {self.name}: {'; '.join(decoded.err_value)}")
        return Ok(functools.partial(self.function, **decoded.ok_value))

    @property
    def is_async(self) -> bool:
        """Whether it runs on the event loop rather than in a thread."""
        return inspect.iscoroutinefunction(self.function)


def _definition(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function


def _parameters(name: str, function: Callable[..., Any]) -> reading.Layout:
    hints = typing.get_type_hints(_definition(function), include_extras=True)
    # What the program bound with `partial` is not the agent's to change.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    fields = [
        _field(name, parameter, hints)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in bound
    ]
    return reading.Layout(fields, dict, closed=True)


def _field(tool: str, parameter: inspect.Parameter, hints: Mapping[str, Any]) -> reading.Field:
    if parameter.kind not in _BY_KEYWORD:
        raise TypeError(f"tool {tool}: `{parameter}` cannot be passed by name")
    if parameter.name not in hints:
        raise TypeError(f"tool {tool}: parameter `{parameter.name}` needs a type annotation")
    default = reading.REQUIRED if parameter.default is parameter.empty else parameter.default
    return reading.Field(parameter.name, hints[parameter.name], default)
