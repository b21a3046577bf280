"""Tells which runs may have given their whole answer, so that a budget does not throw it away.

No backend says that a usage report is its last. But a response that called a tool is followed by
another, so only a report that comes after no tool call can be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from .._conversation.conversation import Conversation
from .._values.events import Event, Notice, ToolCall, ToolResult, UsageUpdate

_Phase = Literal["working", "using tools", "reported"]


class Endings:
    """Follows the events of each running conversation."""

    def __init__(self) -> None:
        self._phases: dict[Conversation[Any], _Phase] = {}

    def saw(self, conversation: Conversation[Any], events: Sequence[Event]) -> None:
        phase = self._phases.get(conversation, "working")
        for event in events:
            if isinstance(event, UsageUpdate):
                phase = "working" if phase == "using tools" else "reported"
            elif not isinstance(event, Notice):
                phase = "using tools" if isinstance(event, ToolCall | ToolResult) else "working"
        self._phases[conversation] = phase

    def forget(self, conversation: Conversation[Any]) -> None:
        self._phases.pop(conversation, None)

    def may_be_ending(self, conversation: Conversation[Any]) -> bool:
        """Whether its latest event is a report that can be its last."""
        return self._phases.get(conversation) == "reported"


def is_cleaning_up(conversation: Conversation[Any]) -> bool:
    """Then it spends no more, and a cancellation would only outrank its answer."""
    return conversation._state.stopping.aborted
