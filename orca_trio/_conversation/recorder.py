"""Takes an adapter's events: logs them, and keeps the totals and clocks that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import attrs

from .._logs import logger
from .._values.errors import BackendFailed
from .._values.events import (
    Event,
    Notice,
    Retrying,
    Started,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
)
from .._values.secrets import redact
from .._values.usage import Usage
from .deadlines import Deadlines
from .log import EventLog
from .options import RunOptions
from .state import RunState

_bytes_held = str.__sizeof__  # unlike encoding the text, this costs nothing
_SMALL_EVENT_BYTES = 64


class Recorder:
    """The write side of one run's log."""

    def __init__(
        self, state: RunState, log: EventLog, deadlines: Deadlines, options: RunOptions
    ) -> None:
        self.listeners: list[Callable[[Sequence[Event]], None]] = []
        self._state = state
        self._log = log
        self._deadlines = deadlines
        self._options = options
        self._bytes_left = options.limits.event_bytes
        self._earlier_turns: Usage | None = None

    def begin_next_turn(self) -> None:
        """Count what follows on top of what the run has used so far."""
        self._earlier_turns = self._state.usage or Usage()

    def set_usage(self, of_this_turn: Usage) -> Usage:
        """Update the run's total, and return it."""
        earlier = self._earlier_turns
        self._state.usage = of_this_turn if earlier is None else earlier + of_this_turn
        return self._state.usage

    def record(self, events: Iterable[Event]) -> None:
        """Take a batch. This is on the path of every token, so deltas get the short way."""
        if self._log.closed:
            logger.warning("%s emitted events after its outcome; they are lost", self._state.tag)
            return
        batch: list[Event] = []
        size = 0
        latest: Event | None = None
        for event in events:
            if type(event) is TextDelta or type(event) is ThinkingDelta:
                size += _bytes_held(event.text)
                batch.append(event)
                latest = event
            elif (kept := self._account_for(event)) is not None:
                size += _size(kept)
                batch.append(kept)
                latest = latest if isinstance(kept, Notice) else kept
        if latest is not None:
            self._deadlines.note_progress(type(latest).__name__)
        self._bytes_left -= size
        if self._bytes_left < 0:
            self._overflow()
        elif batch:
            self._log.extend(batch)
            for listener in self.listeners:
                listener(batch)

    def _overflow(self) -> None:
        limit = self._options.limits.event_bytes
        message = f"the run's events passed Limits.event_bytes ({limit} bytes)"
        self._state.fail(BackendFailed(self._state.tag, message, "limit"))

    def _account_for(self, event: Event) -> Event | None:
        match event:
            case Started(session_id, parent_id=None):
                self._state.session_id = session_id
                return event if self._earlier_turns is None else None  # a run starts once
            case ToolCall():
                self._deadlines.pause_idle(event.id)
            case ToolResult():
                self._deadlines.resume_idle(event.id)
            case UsageUpdate(usage):
                return attrs.evolve(event, usage=self.set_usage(usage))
            case Notice() | Retrying():
                return attrs.evolve(event, message=redact(event.message, self._options.environ))
            case _ if not isinstance(event, Event):
                raise TypeError(f"emit() takes an event, not {type(event).__name__}")
        return event


def _size(event: Event) -> int:
    match event:
        case ToolResult(output=text) | Notice(message=text) | Retrying(message=text):
            return _bytes_held(text)
        case ToolCall():
            return sum(_bytes_held(str(value)) for value in (event.name, *event.input.values()))
    return _SMALL_EVENT_BYTES
