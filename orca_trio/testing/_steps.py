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
    """A step: the agent streams text. The last text of a turn is its answer.

    Args:
        text: The text of one delta.
        repeat: How many such deltas there are.
        gap: The seconds between them.
        truncated: Whether the response then hits the output limit.
    """

    text: str = attrs.field(validator=instance_of(str))
    repeat: int = attrs.field(default=1, kw_only=True, validator=ge(1))
    gap: float = attrs.field(default=0.0, kw_only=True, validator=ge(0.0))
    truncated: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Think:
    """A step: the agent streams `text` as reasoning, at the start of the next step's response."""

    text: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class Shell:
    """A step: the agent runs `command` with its shell tool.

    The command really runs, in the run's `cwd`, unless `access` or an approval refuses it.
    """

    command: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class WriteFile:
    """A step: the agent writes a file with its edit tool.

    The file is really written, unless `access` or an approval refuses it.

    Args:
        path: Absolute, or relative to the run's `cwd`.
        content: The whole text. Codex ends every file with a newline.
    """

    path: str = attrs.field(converter=_path_text)
    content: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class CallTool:
    """A step: the agent calls a tool, such as one of the run's `tools`.

    Args:
        name: The tool's plain name, whatever prefix or namespace the agent gave it.
        input: Its arguments, as JSON data.
    """

    name: str = attrs.field(validator=instance_of(str))
    input: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Answer:
    """A step: the agent gives a structured answer, for a run that has a `schema`.

    It uses the `StructuredOutput` tool if that is offered, and otherwise says the value as JSON.

    Args:
        value: JSON data. `FakeBackend` and `FakeClaude` take typed values too.
    """

    value: Any


@attrs.frozen
class Delegate:
    """A step: the agent hands `prompt` to a subagent.

    On `FakeBackend` this is a tool call that does nothing.
    """

    prompt: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class Ask:
    """A step: the agent puts a question to the user, which reaches the `on_question` handler.

    Args:
        question: Its text.
        options: The answers that the agent suggests.
    """

    question: str = attrs.field(validator=instance_of(str))
    options: tuple[str, ...] = attrs.field(default=(), converter=_labels)


@attrs.frozen
class HttpError:
    """A step: the model's API refuses the request.

    Args:
        status: The HTTP status, from 400 to 599.
        times: How often it is refused in each conversation before the script goes on. None
            means for ever.
        retry_after: The seconds that the API asks the agent to wait.
    """

    status: int = attrs.field(validator=[ge(400), le(599)])
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))
    retry_after: float | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Stall:
    """A step: the agent streams `text`, if any, and is then silent until it is stopped."""

    text: str = attrs.field(default="", validator=instance_of(str))


@attrs.frozen
class Cut:
    """A step: the model's stream breaks off.

    Args:
        text: What is streamed first.
        times: How often it breaks in each conversation before the script goes on. None means
            for ever.
        cleanly: Whether the HTTP body ends properly, so that only the API's last event is missing.
    """

    text: str = attrs.field(default="", validator=instance_of(str))
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))
    cleanly: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Delay:
    """A step: the agent is silent for `seconds`.

    `FakeBackend` waits on Trio's clock, and `FakeClaude` in real time. `ScriptedModel` lacks it.
    """

    seconds: float = attrs.field(validator=ge(0))


Step: TypeAlias = (
    Say | Think | Shell | WriteFile | CallTool | Answer | Delegate | Ask | HttpError | Stall | Cut
)
"""Any step that `ScriptedModel` can act out, which is every one but `Delay`."""
