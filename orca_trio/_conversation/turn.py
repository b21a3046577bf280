"""An adapter's view of the run that it drives, and what becomes of the events it emits."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, final, overload

import attrs
import trio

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
)
from .._values.outcomes import Usage
from .._values.requests import Allow, ApprovalRequest, Deny, Question
from .._values.tools import ToolOutput
from .callbacks import Callbacks
from .deadlines import Deadlines
from .log import EventLog
from .options import RunOptions
from .signal import AbortSignal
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


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    TransportT = TypeVar("TransportT", covariant=True, default=Any)
else:
    from typing import TypeVar

    TransportT = TypeVar("TransportT", covariant=True)

Cleanup: TypeAlias = Callable[[], Awaitable[object]]


@final
@attrs.frozen(eq=False, repr=False)
class Turn(Generic[TransportT]):
    """One prompt to answer, and the means to report on it. The runtime makes these."""

    prompt: str
    options: RunOptions
    transport: TransportT
    """What `connect` gave, or None for an adapter without one."""
    nursery: trio.Nursery
    """For tasks that must outlive a cancelled `drive`. It is cancelled when cleanup ends."""
    signal: AbortSignal
    _recorder: Recorder
    _deadlines: Deadlines
    _callbacks: Callbacks
    _cleanups: list[Cleanup]
    _wire_taps: Sequence[Callable[[Turn[Any], Sequence[Any]], None]]

    def emit(self, event: Event) -> None:
        """Add an event to the log. Never blocks."""
        self._recorder.record((event,))

    def emit_all(self, events: Iterable[Event]) -> None:
        """Add several, for little more than the cost of one."""
        self._recorder.record(events)

    def note_progress(self) -> None:
        """Restart the idle timeout, for real work that has no event. Not for heartbeats."""
        self._deadlines.note_progress(None)

    def on_cleanup(self, cleanup: Cleanup) -> None:
        """Await `cleanup()` when the run ends, however it ends: shielded, and last in first out."""
        if not callable(cleanup):
            raise TypeError(f"on_cleanup takes an async function, not {type(cleanup).__name__}")
        self._cleanups.append(cleanup)

    @overload
    async def ask(self, request: ApprovalRequest) -> Allow | Deny: ...
    @overload
    async def ask(self, request: Question) -> str | None: ...
    async def ask(self, request: ApprovalRequest | Question) -> Allow | Deny | str | None:
        """Put a request to the caller's handler. With nobody to ask, gives `Deny` or None."""
        if isinstance(request, ApprovalRequest):
            return await self._callbacks.approve(request)
        if isinstance(request, Question):
            return await self._callbacks.answer(request)
        raise TypeError(f"ask takes an ApprovalRequest or a Question, not {type(request).__name__}")

    async def call_tool(self, name: str, arguments: object) -> ToolOutput:
        """Run one of `options.tools` with the agent's JSON arguments."""
        return await self._callbacks.call_tool(name, arguments)

    def _trace(self, messages: Sequence[Any]) -> None:
        for tap in self._wire_taps:
            tap(self, messages)
