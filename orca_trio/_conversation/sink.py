"""What becomes of the events that a run emits."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from .._logs import logger, redact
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
    UserMessage,
)
from .._values.requests import ApprovalRequest
from .deadlines import Deadlines
from .inbox import Inbox
from .log import EventLog
from .options import RunOptions
from .state import RunState

_CallT = TypeVar("_CallT", ToolCall, ApprovalRequest)

_bytes_held = str.__sizeof__  # unlike encoding the text, this costs nothing
_SMALL_EVENT_BYTES = 64


@attrs.define
class RunSoFar:
    """What a run has done over all its attempts. `Turn.so_far` gives it, for reading."""

    session_id: str | None = None
    """The context in which the agent has started, if it has."""
    requests: int = 0
    """How many model requests its adapters have told of."""
    tool_calls: int = 0
    open_message: str | None = None
    """The `message_id` of the deltas that came last, unless other work has followed them."""


class EventSink:
    """Takes a run's events: logs them, and tells the state and the timeouts what follows."""

    def __init__(
        self,
        state: RunState,
        log: EventLog,
        inbox: Inbox,
        deadlines: Deadlines,
        options: RunOptions,
        report: Callable[[Sequence[Event]], None] | None,
    ) -> None:
        self.agent_has_spoken = False
        """Whether there has been an event that is no `Notice` since `begin_turn`."""
        self.so_far = RunSoFar()
        self._state = state
        self._log = log
        self._inbox = inbox
        self._deadlines = deadlines
        self._options = options
        self._report = report
        self._bytes = 0
        self._call_ids: set[str] = set()
        self._open_calls: set[str] = set()
        self._renamed: dict[str, str] = {}
        self._started = False
        self._started_in_an_earlier_turn = False

    def begin_turn(self, options: RunOptions) -> None:
        """What follows comes from another turn, or another attempt at one, with these options."""
        self._options = options
        self.so_far.open_message = None
        self._open_calls.clear()
        self._renamed.clear()
        self.agent_has_spoken = False
        self._started_in_an_earlier_turn = self._started
        self._state.begin_next_turn()
        self._deadlines.begin_attempt()

    def take(self, events: Iterable[Event]) -> None:
        """Take a batch. This is on the path of every token, so deltas get the short way."""
        if self._log.closed:
            logger.warning("%s emitted events after its outcome; they are lost", self._state.tag)
            return
        events = self._inbox.with_those_in_prompt(events) if self._inbox.in_prompt else events
        batch: list[Event] = []
        size = 0
        latest: Event | None = None
        for event in map(self._with_unique_parent, events) if self._renamed else events:
            if type(event) is TextDelta or type(event) is ThinkingDelta:
                size += _bytes_held(event.text)
                batch.append(event)
                latest = event
            elif (kept := self._account_for(event)) is not None:
                size += _size(kept)
                batch.append(kept)
                latest = latest if isinstance(kept, Notice) else kept
        if latest is not None:
            self.agent_has_spoken = True
            self._deadlines.note_progress(type(latest).__name__)
            if type(latest) is not UsageUpdate:
                self.so_far.open_message = getattr(latest, "message_id", None)
        self._bytes += size
        if self._bytes > self._options.limits.event_bytes:
            self._overflow()
        elif batch:
            self._log.extend(batch)
            if self._report is not None:
                self._report(batch)

    @property
    def seconds_left(self) -> float:
        """Until the run times out, if the agent stays silent."""
        return self._deadlines.seconds_left

    def note_progress(self) -> None:
        """Take a sign of work that has no event."""
        self._deadlines.note_progress(None)

    def id_of(self, call_id: str) -> str:
        """What users know the adapter's latest call with this id as."""
        return self._renamed.get(call_id, call_id)

    def _with_unique_parent(self, event: Any) -> Any:
        parent_id = self._renamed.get(getattr(event, "parent_id", ""))
        return event if parent_id is None else attrs.evolve(event, parent_id=parent_id)

    def _account_for_call(self, call: ToolCall) -> ToolCall:
        """Some providers number calls afresh in each response, but ids are unique in a run."""
        self.so_far.tool_calls += 1
        # A call that is still open under this id could not be told from the new one by its result.
        if call.id in self._call_ids and call.id not in self._open_calls:
            self._renamed[call.id] = f"{call.id}#{self.so_far.tool_calls}"
        self._call_ids.add(call.id)
        self._open_calls.add(call.id)
        if call.id in self._renamed:
            call = attrs.evolve(call, id=self._renamed[call.id])
        self._deadlines.pause_idle(call.id)
        return with_absolute_paths(call, self._options.cwd)

    def _overflow(self) -> None:
        limit = self._options.limits.event_bytes
        message = f"the run's events passed Limits.event_bytes ({limit} bytes)"
        self._state.fail(BackendFailed(self._state.tag, message, "limit"))

    def _account_for(self, event: Event) -> Event | None:
        """The event as it is to be logged, or None if it is to be left out."""
        match event:
            case Started(session_id, parent_id=None):
                self._state.note_session(session_id)
                self.so_far.session_id = session_id
                self._started = self.agent_has_spoken = True
                return None if self._started_in_an_earlier_turn else event  # a run starts once
            case UserMessage():
                self._inbox.note(event)
            case ToolCall():
                self._inbox.note(event)
                return self._account_for_call(event)
            case ToolResult():
                self._open_calls.discard(event.id)
                self._deadlines.resume_idle(call_id := self.id_of(event.id))
                return event if call_id == event.id else attrs.evolve(event, id=call_id)
            case UsageUpdate(usage):
                return attrs.evolve(event, usage=self._state.note_usage(usage))
            case Notice() | Retrying():
                return attrs.evolve(event, message=redact(event.message, self._state.secrets))
            case _ if not isinstance(event, Event):
                raise TypeError(f"emit() takes an event, not {type(event).__name__}")
        return event


def with_absolute_paths(call: _CallT, cwd: Path) -> _CallT:
    """The call or request, with its paths as users get them."""
    if not call.paths:
        return call
    return attrs.evolve(call, paths=[os.path.normpath(cwd / path) for path in call.paths])


def _size(event: Event) -> int:
    match event:
        case ToolResult(output=text) | Notice(message=text) | Retrying(message=text):
            return _bytes_held(text)
        case UserMessage(text):
            return _bytes_held(text)
        case ToolCall():
            return sum(_bytes_held(str(value)) for value in (event.name, *event.input.values()))
    return _SMALL_EVENT_BYTES
