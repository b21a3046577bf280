"""What a scripted agent can do. Each step is one response, except `Think` and `Delay`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs
from attrs.validators import ge, instance_of, le, optional

__all__ = [
    "Answer",
    "Ask",
    "CallTool",
    "Cut",
    "Delay",
    "Delegate",
    "HttpError",
    "Say",
    "Shell",
    "Stall",
    "Step",
    "Think",
    "WriteFile",
]


def _path_text(path: str | os.PathLike[str]) -> str:
    return os.fspath(path)


def _labels(options: Iterable[str]) -> tuple[str, ...]:
    if isinstance(options, str):
        raise TypeError("options must be a sequence of strings, not one string")
    return tuple(options)


@attrs.frozen
class Say:
    """Stream `text` as `repeat` deltas, `gap` seconds apart; `truncated` hits the token limit."""

    text: str = attrs.field(validator=instance_of(str))
    repeat: int = attrs.field(default=1, kw_only=True, validator=ge(1))
    gap: float = attrs.field(default=0.0, kw_only=True, validator=ge(0.0))
    truncated: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Think:
    """Open the next step's response with reasoning."""

    text: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class Shell:
    """Run a command with the agent's shell tool."""

    command: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class WriteFile:
    """Write a file with the agent's edit tool. Codex ends every file with a newline."""

    path: str = attrs.field(converter=_path_text)
    content: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class CallTool:
    """Call a tool by its plain name, whatever prefix or namespace the agent gave it."""

    name: str = attrs.field(validator=instance_of(str))
    input: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Answer:
    """Give a structured answer: by the `StructuredOutput` tool if offered, else as JSON text."""

    value: Any


@attrs.frozen
class Delegate:
    """Hand `prompt` to a subagent."""

    prompt: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class Ask:
    """Put a question to the user with the agent's own tool for that."""

    question: str = attrs.field(validator=instance_of(str))
    options: tuple[str, ...] = attrs.field(default=(), converter=_labels)


@attrs.frozen
class HttpError:
    """Refuse the request `times` times in each conversation, or for ever if that is None."""

    status: int = attrs.field(validator=[ge(400), le(599)])
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))
    retry_after: float | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Stall:
    """Stream `text`, if any, then hang until the client leaves."""

    text: str = attrs.field(default="", validator=instance_of(str))


@attrs.frozen
class Cut:
    """Stream `text`, if any, then drop the connection; `times` is as for `HttpError`.

    With `cleanly`, the HTTP body ends properly and only the API's final event is missing.
    """

    text: str = attrs.field(default="", validator=instance_of(str))
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))
    cleanly: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Delay:
    """Be silent for a while. `FakeBackend` and `FakeClaude` take it; `ScriptedModel` does not."""

    seconds: float = attrs.field(validator=ge(0))


Step: TypeAlias = (
    Say | Think | Shell | WriteFile | CallTool | Answer | Delegate | Ask | HttpError | Stall | Cut
)
