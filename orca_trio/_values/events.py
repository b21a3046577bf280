"""What a conversation reports while it runs. `parent_id` marks the events of a subagent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from .usage import Usage


@attrs.frozen
class Started:
    """The agent has taken the prompt. From here on `session_id` can be resumed."""

    session_id: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class TextDelta:
    """The next piece of the agent's text."""

    text: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    message_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class ThinkingDelta:
    """The next piece of the agent's reasoning."""

    text: str
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    message_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class ToolCall:
    """The agent calls a tool. A shell command is in `input["command"]` on every backend."""

    id: str
    name: str
    input: Mapping[str, Any]
    parent_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class ToolResult:
    """The end of the `ToolCall` with the same `id`."""

    id: str
    output: str
    is_error: bool = False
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
    Started | TextDelta | ThinkingDelta | ToolCall | ToolResult | UsageUpdate | Retrying | Notice
)
