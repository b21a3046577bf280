"""What a scripted agent can do. Each step is one response, except thinking and `Delay`."""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import attrs
import trio
from attrs.validators import ge, in_, instance_of, le, lt, optional

__all__ = [
    "Answer",
    "Ask",
    "CallTool",
    "Cut",
    "Delay",
    "Delegate",
    "HttpError",
    "ProviderError",
    "Say",
    "Shell",
    "Stall",
    "Step",
    "Think",
    "ThinkSilently",
    "UsageLimit",
    "WriteFile",
]

ProviderReason: TypeAlias = Literal[
    "no_credit", "overflow", "unknown_model", "refusal", "overloaded", "missing_tool_call"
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
class ThinkSilently:
    """A step: the model reasons without showing it, at the start of the next step's response.

    Its stream stays open and carries only the API's pings, so unlike `Stall` this is healthy work.
    With neither argument, it lasts until the agent is stopped.

    Args:
        seconds: How long it lasts at most, on Trio's clock.
        until: An event that ends it when it is set.

    Example:
        enough = trio.Event()
        steps = [ThinkSilently(until=enough), Say("42")]
    """

    seconds: float = attrs.field(default=math.inf, validator=ge(0))
    until: trio.Event | None = attrs.field(
        default=None, kw_only=True, validator=optional(instance_of(trio.Event))
    )


async def think_silently(
    step: ThinkSilently, ping: Callable[[], Awaitable[None]], gap: float
) -> None:
    """Wait for as long as the step lasts, and call `ping` every `gap` seconds meanwhile."""
    enough = trio.Event() if step.until is None else step.until
    end = trio.current_time() + step.seconds
    while not enough.is_set() and trio.current_time() < end:
        await ping()
        with trio.move_on_at(min(end, trio.current_time() + gap)):
            await enough.wait()


@attrs.frozen
class Shell:
    """A step: the agent runs `command` with its shell tool.

    The command really runs, in the run's `cwd`, as far as the sandbox and `on_approval` allow.
    """

    command: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class WriteFile:
    """A step: the agent writes a file with its edit tool.

    The file is really written, unless the sandbox or `on_approval` refuses it.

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
    Where that tool takes the answer as `{"value": ...}`, a `ScriptedModel` wraps it so.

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
class UsageLimit:
    """A step: the account has reached its usage limit, and the API says when that ends.

    Codex gets a plan's limit, and so does Claude under `ScriptedModel(subscription=True)`. Any
    other client gets a 429 that asks for a long wait.

    Args:
        resets_in: The seconds until the limit ends. They are announced, and not enforced.
        times: How many requests of each conversation meet the limit before the script goes on.
            None means all of them.

    Example:
        steps = [Shell("make"), UsageLimit(resets_in=7200, times=1), Say("built")]
    """

    resets_in: float = attrs.field(default=3600.0, validator=[ge(0.0), lt(math.inf)])
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))


@attrs.frozen
class ProviderError:
    """A step: the model's provider fails, with the status and the words that its API really uses.

    Args:
        reason: `"no_credit"`: the account's money is spent. `"overflow"`: the conversation does
            not fit in the context window. `"unknown_model"`: there is no such model. `"refusal"`:
            a safety filter blocks the response. `"overloaded"`: the provider has no capacity.
            `"missing_tool_call"`: the response announces a tool call and holds none.
        times: How many requests of each conversation fail before the script goes on. None means
            all of them, and for an overflow that includes the agent's attempts to compact.

    Example:
        outcome = await FakeBackend(ProviderError("no_credit")).run("Fix the parser.")
        assert not outcome.error.retryable
    """

    reason: ProviderReason = attrs.field(validator=in_(get_args(ProviderReason)))
    times: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))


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


Thought: TypeAlias = Think | ThinkSilently
ToolStep: TypeAlias = Shell | WriteFile | CallTool | Answer | Delegate | Ask
FailingStep: TypeAlias = HttpError | UsageLimit | ProviderError | Cut

Step: TypeAlias = Say | Thought | ToolStep | FailingStep | Stall
"""Any step that `ScriptedModel` can act out, which is every one but `Delay`."""
