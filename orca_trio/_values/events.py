"""What a conversation reports while it runs. `parent_id` marks the events of a subagent."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import attrs
import msgspec

from .outcomes import Usage
from .requests import ToolKind, as_paths

_D = TypeVar("_D", bound="_Delta")


@attrs.frozen
class Started:
    """The agent has taken the prompt. From here on `session_id` can be resumed."""

    session_id: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)


# A long run logs hundreds of thousands of deltas. As plain attrs classes, making them and having
# the garbage collector walk them is half the cost of a stream, and stalls the event loop. So their
# storage is msgspec's, which the collector skips; to users they are attrs classes like the rest.
class _Delta(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    parent_id: str | None = None
    message_id: str | None = None


def _as_attrs_class(cls: type[_D]) -> type[_D]:
    optional = {name: attrs.field(default=None, kw_only=True) for name in _Delta.__struct_fields__}
    fields = {"text": attrs.field(), **optional}
    return attrs.frozen(cls, these=fields, slots=False, init=False, eq=False, match_args=False)


@_as_attrs_class
class TextDelta(_Delta, frozen=True):
    """The next piece of the agent's text. Pieces of one message have the same `message_id`."""

    text: str


@_as_attrs_class
class ThinkingDelta(_Delta, frozen=True):
    """The next piece of the agent's reasoning."""

    text: str


@attrs.frozen
class ToolCall:
    """The agent calls a tool. `kind`, `command` and `paths` mean the same on every backend."""

    id: str
    name: str
    """The tool's name, as the CLI has it."""
    input: Mapping[str, Any]
    """Its arguments, as the CLI has them."""
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    # These only restate `name` and `input`, so two calls compare equal without them.
    kind: ToolKind = attrs.field(default="other", kw_only=True, eq=False)
    """What the tool does."""
    command: str | None = attrs.field(default=None, kw_only=True, eq=False)
    """The shell line as the model wrote it, or None for any other kind."""
    paths: tuple[Path, ...] = attrs.field(default=(), kw_only=True, eq=False, converter=as_paths)
    """The files or folders that it names to read or change, made absolute. A shell has none."""


@attrs.frozen
class ToolResult:
    """The end of the `ToolCall` with the same `id`."""

    id: str
    output: str
    is_error: bool = False
    parent_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class UserMessage:
    """The agent has taken a message from `Conversation.send`. Its next model request holds it."""

    text: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class UsageUpdate:
    """The run's total so far, subagents included."""

    usage: Usage
    parent_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Retrying:
    """A model request is being repeated. Deltas with the same `message_id` are void."""

    attempt: int
    message: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    message_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Notice:
    """A warning, or output that is not protocol. It does not count as progress."""

    message: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)


Event: TypeAlias = (
    Started
    | TextDelta
    | ThinkingDelta
    | ToolCall
    | ToolResult
    | UserMessage
    | UsageUpdate
    | Retrying
    | Notice
)
"""What `Conversation.events` gives. On each, `parent_id` is None unless it comes from a subagent;
then it is the `id` of the `ToolCall` that started the subagent."""
