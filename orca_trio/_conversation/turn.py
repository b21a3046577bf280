"""An adapter's view of the run that it drives, and what becomes of the events that it emits."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Unpack, final, overload

import attrs
import trio

from .._logs import logger, redact
from .._values.ambient import merge_options
from .._values.errors import AnyError, BackendFailed, Result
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
from .._values.outcomes import Reply
from .._values.requests import Allow, ApprovalRequest, Deny, Question
from .._values.tools import MAX_OUTPUT_BYTES, ToolOutput, within_limit
from .callbacks import Callbacks
from .cleanups import Cleanup
from .deadlines import Deadlines
from .log import EventLog
from .options import (
    RunOptions,
    SessionOptions,
    check_fork,
    parse_options,
    parse_text,
)
from .request import resolve_options
from .signal import AbortSignal
from .state import RunState

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    TransportT = TypeVar("TransportT", covariant=True, default=Any)
else:
    from typing import TypeVar

    TransportT = TypeVar("TransportT", covariant=True)

_CallT = TypeVar("_CallT", ToolCall, ApprovalRequest)

_bytes_held = str.__sizeof__  # unlike encoding the text, this costs nothing
_SMALL_EVENT_BYTES = 64


@final
@attrs.frozen(eq=False, repr=False, kw_only=True)
class Turn(Generic[TransportT]):
    """One prompt to answer, and the means to report on it. The runtime makes these for `drive`.

    A run has one turn, and a second if its answer has to be repaired to fit a schema.
    """

    prompt: str
    """The text for the agent."""
    options: RunOptions
    """The run's options, merged and checked."""
    run_id: str
    """The `run_id` of its `Conversation`. A repair has the same as the turn before it."""
    is_repair: bool = False
    """Whether it asks again for an answer that did not fit `options.schema`."""
    backend: str
    """The `tag` to name in errors."""
    transport: TransportT = None  # type: ignore[assignment]  # it is None without `connect`
    """What `connect` gave. It is None for an adapter without one, and in a `Wrapper`."""
    transport_is_new: bool = False
    """Whether the transport was opened for this very turn, and so holds nothing from earlier."""
    nursery: trio.Nursery
    """For tasks that must outlive a cancelled `drive`. It is cancelled when cleanup ends."""
    signal: AbortSignal
    """The signal of its `Conversation`, which aborts on a request to cancel."""
    _given: Mapping[str, Any]
    _sink: EventSink
    _callbacks: Callbacks
    _add_cleanup: Callable[[Cleanup], None]
    _pass_to: Callable[[Any, Turn[Any]], Awaitable[Result[Reply, AnyError]]]
    _report_messages: Callable[[Turn[Any], Sequence[Any]], None] | None
    """None if nobody observes the run, so that its wire messages need not be collected."""

    def emit(self, event: Event) -> None:
        """Add an event to the log. Never blocks.

        The first event that is no `Notice` ends `Timeouts.startup`, and each restarts
        `Timeouts.idle`. A `UsageUpdate` gives the total of this turn so far.

        Raises:
            TypeError: If this is no event.
        """
        self._sink.take((event,))

    def emit_all(self, events: Iterable[Event]) -> None:
        """Add several events, for little more than the cost of one."""
        self._sink.take(events)

    def note_progress(self) -> None:
        """Restart `Timeouts.idle`, for real work that has no event. Not for heartbeats."""
        self._sink.note_progress()

    def on_cleanup(self, cleanup: Cleanup) -> None:
        """Have `cleanup()` awaited when the run ends, however it ends.

        Cleanups run last in first out, shielded from cancellation, and together within
        `Timeouts.cleanup`. One that raises or overruns fails the run with `kind="cleanup"`.

        Raises:
            TypeError: If `cleanup` cannot be called.
        """
        if not callable(cleanup):
            raise TypeError(f"on_cleanup takes an async function, not {type(cleanup).__name__}")
        self._add_cleanup(cleanup)

    @overload
    async def ask(self, request: ApprovalRequest) -> Allow | Deny: ...
    @overload
    async def ask(self, request: Question) -> str | None: ...
    async def ask(self, request: ApprovalRequest | Question) -> Allow | Deny | str | None:
        """Put a request to the caller's handler. `Timeouts.idle` is paused meanwhile.

        A run can have handlers only if the adapter's `supports` names them.

        Returns:
            `Allow` or `Deny` for an `ApprovalRequest`, and text for a `Question`. With nobody to
            ask, or once the run is stopping, `Deny` or None. A `Deny` is added to the result's
            `denials`.
        """
        if isinstance(request, ApprovalRequest):
            return await self._callbacks.approve(_with_absolute_paths(request, self.options.cwd))
        if isinstance(request, Question):
            return await self._callbacks.answer(request)
        raise TypeError(f"ask takes an ApprovalRequest or a Question, not {type(request).__name__}")

    def refuse(self, request: ApprovalRequest, reason: str) -> Deny:
        """Refuse a request without asking anybody, and add it to the result's `denials`.

        Returns:
            What to tell the agent.
        """
        return self._callbacks.refuse(request, reason)

    async def call_tool(self, name: str, arguments: object) -> ToolOutput:
        """Run one of `options.tools`, in a task of this run, whichever task asks.

        Args:
            name: The tool's name.
            arguments: The agent's arguments, as JSON data.

        Returns:
            What to tell the agent. An unknown name, wrong arguments and an exception in the tool
            each give an output with `is_error`, and the run goes on. A text of over 400,000 bytes
            loses its middle, with a `Notice`.
        """
        whole = await self._callbacks.call_tool(self.options.tools, name, arguments)
        if (output := within_limit(whole)) is not whole:
            self.emit(Notice(f"the result of {name} was cut to {MAX_OUTPUT_BYTES:,} bytes"))
        return output

    def replace(self, prompt: str | None = None, **options: Unpack[SessionOptions]) -> Turn[Any]:
        """A copy with another prompt or other options, for a `Wrapper` to pass on.

        Args:
            prompt: The new prompt. None keeps the present one.
            **options: Laid over the turn's own, as a run's are over its backend's. One that the
                wrapped backend cannot honour gives `UnsupportedFeature` when the turn is passed on.

        Raises:
            TypeError: For an unknown option, or for `timeouts`, `limits` or `on_approval`, which
                are the run's.
            ValueError: For a value that a run would refuse too.
        """
        changes = parse_options(options, SessionOptions)
        if changes.keys() & {"timeouts", "limits", "on_approval"}:
            raise TypeError(
                "timeouts, limits and on_approval belong to the whole run; give them to the wrapper"
            )
        given = merge_options(self._given, changes)
        resolved = resolve_options(given)
        changed = {name: getattr(resolved, name) for name in changes if hasattr(resolved, name)}
        new_options = attrs.evolve(self.options, **changed)
        check_fork(new_options.fork, new_options.resume)
        new_prompt = self.prompt if prompt is None else parse_text("prompt", prompt)
        return attrs.evolve(self, prompt=new_prompt, options=new_options, given=given)


class EventSink:
    """Takes a run's events: logs them, and tells the state and the timeouts what follows."""

    def __init__(
        self,
        state: RunState,
        log: EventLog,
        deadlines: Deadlines,
        options: RunOptions,
        report: Callable[[Sequence[Event]], None] | None,
    ) -> None:
        self.agent_has_spoken = False
        """Whether there has been an event that is no `Notice` since `begin_turn`."""
        self._state = state
        self._log = log
        self._deadlines = deadlines
        self._options = options
        self._cwd = options.cwd
        self._report = report
        self._bytes_left = options.limits.event_bytes
        self._started = False
        self._started_in_an_earlier_turn = False

    def begin_turn(self, cwd: Path) -> None:
        """What follows comes from another turn, or another attempt at one, in this directory."""
        self._cwd = cwd
        self.agent_has_spoken = False
        self._started_in_an_earlier_turn = self._started
        self._state.begin_next_turn()
        self._deadlines.forget_tool_calls()

    def take(self, events: Iterable[Event]) -> None:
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
            self.agent_has_spoken = True
            self._deadlines.note_progress(type(latest).__name__)
        self._bytes_left -= size
        if self._bytes_left < 0:
            self._overflow()
        elif batch:
            self._log.extend(batch)
            if self._report is not None:
                self._report(batch)

    def note_progress(self) -> None:
        """Take a sign of work that has no event."""
        self._deadlines.note_progress(None)

    def _overflow(self) -> None:
        limit = self._options.limits.event_bytes
        message = f"the run's events passed Limits.event_bytes ({limit} bytes)"
        self._state.fail(BackendFailed(self._state.tag, message, "limit"))

    def _account_for(self, event: Event) -> Event | None:
        """The event as it is to be logged, or None if it is to be left out."""
        match event:
            case Started(session_id, parent_id=None):
                self._state.note_session(session_id)
                self._started = self.agent_has_spoken = True
                return None if self._started_in_an_earlier_turn else event  # a run starts once
            case ToolCall():
                self._deadlines.pause_idle(event.id)
                return _with_absolute_paths(event, self._cwd)
            case ToolResult():
                self._deadlines.resume_idle(event.id)
            case UsageUpdate(usage):
                return attrs.evolve(event, usage=self._state.note_usage(usage))
            case Notice() | Retrying():
                return attrs.evolve(event, message=redact(event.message, self._state.secrets))
            case _ if not isinstance(event, Event):
                raise TypeError(f"emit() takes an event, not {type(event).__name__}")
        return event


def _with_absolute_paths(call: _CallT, cwd: Path) -> _CallT:
    if not call.paths:
        return call
    return attrs.evolve(call, paths=[os.path.normpath(cwd / path) for path in call.paths])


def _size(event: Event) -> int:
    match event:
        case ToolResult(output=text) | Notice(message=text) | Retrying(message=text):
            return _bytes_held(text)
        case ToolCall():
            return sum(_bytes_held(str(value)) for value in (event.name, *event.input.values()))
    return _SMALL_EVENT_BYTES
