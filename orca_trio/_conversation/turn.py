"""An adapter's view of the run that it drives."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Unpack, final, overload

import attrs
import trio

from .._values.ambient import merge_options
from .._values.errors import AnyError, Result
from .._values.events import Event, Notice
from .._values.outcomes import Reply
from .._values.requests import Allow, ApprovalRequest, Deny, Question
from .._values.tools import MAX_OUTPUT_BYTES, ToolOutput
from .callbacks import Callbacks
from .cleanups import Cleanup
from .inbox import Inbox
from .options import (
    RunOptions,
    SessionOptions,
    check_fork,
    parse_options,
    parse_text,
)
from .request import resolve_options
from .signal import AbortSignal
from .sink import EventSink, RunSoFar, with_absolute_paths

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    TransportT = TypeVar("TransportT", covariant=True, default=Any)
else:
    from typing import TypeVar

    TransportT = TypeVar("TransportT", covariant=True)


@final
@attrs.frozen(eq=False, repr=False, kw_only=True)
class Turn(Generic[TransportT]):
    """One prompt to answer, and the means to report on it. The runtime makes these for `drive`.

    A run has one turn, and more if its answer has to be repaired to fit a schema, or a message
    from `Conversation.send` came too late for the turn before.
    """

    prompt: str
    """The text for the agent. An adapter's ends with any sent messages that its context lacks."""
    options: RunOptions
    """The run's options, merged and checked."""
    run_id: str
    """The `run_id` of its `Conversation`. A repair has the same as the turn before it."""
    is_repair: bool = False
    """Whether it asks again for an answer that did not fit `options.schema`."""
    is_follow_up: bool = False
    """Whether it resumes the turn before it, to deliver messages which that one did not take."""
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
    so_far: RunSoFar
    """What the run has done, for a `Wrapper` that carries on after a failure."""
    memory: dict[object, Any]
    """For a `Wrapper` to keep things in, under a key such as itself. It lasts as long as the
    session, or without one, the run."""
    _given: Mapping[str, Any]
    _number: int = 1
    """Which of its run's turns it is."""
    _bare_prompt: str | None = None
    """The prompt without `_messages_in_prompt`, if there are any."""
    _messages_in_prompt: tuple[str, ...] = ()
    _borrowed: Any = None
    """The source of the innermost warm backend or session that a `fallback` has handed it to."""
    _inbox: Inbox
    _sink: EventSink
    _callbacks: Callbacks
    _add_cleanup: Callable[[Cleanup], None]
    _pass_to: Callable[[Any, Turn[Any]], Awaitable[Result[Reply, AnyError]]]
    _as_turn_of: Callable[[Any, Any, Turn[Any]], Awaitable[Turn[Any]]]
    _take_back: Callable[[str, str | None], Awaitable[None]]
    _wait: Callable[[float], Awaitable[None]]
    _id_of: Callable[[str], str]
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

    @property
    def requests_left(self) -> int | None:
        """How many more model requests `Limits.requests` allows, or None if it is not set."""
        most = self.options.limits.requests
        return None if most is None else max(0, most - self.so_far.requests)

    def note_request(self) -> None:
        """Count a model request against `Limits.requests`. Not the repeat of one that failed."""
        self.so_far.requests += 1

    async def receive_messages(self) -> list[str]:
        """Wait for messages from `Conversation.send`, and give all that are new, oldest first.

        Pass each to the agent, and emit `UserMessage(text)` when the agent takes it. One for which
        you emit none comes again in the next prompt, so the agent must not keep it past this turn.
        `AgentProcess.steer` does this for a CLI. A cancelled call loses no message.
        """
        return await self._inbox.receive()

    def receive_messages_nowait(self) -> list[str]:
        """Like `receive_messages`, but give an empty list rather than wait."""
        return self._inbox.receive_nowait()

    async def wait(self, seconds: float) -> None:
        """Sleep, for a time that counts against no timeout. This is for a `Wrapper`."""
        await self._wait(seconds)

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
            call_id = request.call_id and self._id_of(request.call_id)
            request = attrs.evolve(with_absolute_paths(request, self.options.cwd), call_id=call_id)
            return await self._callbacks.approve(request, self._given.get("on_approval"))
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
        if whole.is_too_long:
            self.emit(Notice(f"the result of {name} was cut to {MAX_OUTPUT_BYTES:,} bytes"))
        return whole.within_limit()

    def replace(self, prompt: str | None = None, **options: Unpack[SessionOptions]) -> Turn[Any]:
        """A copy with another prompt or other options, for a `Wrapper` to pass on.

        Args:
            prompt: The new prompt. None keeps the present one.
            **options: Laid over the turn's own, as a run's are over its backend's. One that the
                wrapped backend cannot honour gives `UnsupportedFeature` when the turn is passed on.

        Raises:
            TypeError: For an unknown option, or for `timeouts` or `limits`, which are the run's.
            ValueError: For a value that a run would refuse too.
        """
        changes = parse_options(options, SessionOptions)
        if changes.keys() & {"timeouts", "limits"}:
            raise TypeError("timeouts and limits belong to the whole run; give them to the wrapper")
        given = merge_options(self._given, changes)
        resolved = resolve_options(given)
        changed = {name: getattr(resolved, name) for name in changes if hasattr(resolved, name)}
        new_options = attrs.evolve(self.options, approvals=resolved.approvals, **changed)
        check_fork(new_options.fork, new_options.resume)
        new_prompt = self.prompt if prompt is None else parse_text("prompt", prompt)
        return attrs.evolve(self, prompt=new_prompt, options=new_options, given=given)

    def _next(self, prompt: str, session_id: str, *, is_repair: bool) -> Turn[Any]:
        """The repair or the follow-up that comes after this turn, in the same context."""
        return attrs.evolve(
            self,
            prompt=prompt,
            options=attrs.evolve(self.options, resume=session_id, fork=False, images=()),
            is_repair=is_repair,
            is_follow_up=not is_repair,
            number=self._number + 1,
        )

    def _with_messages(self) -> Turn[Any]:
        """The turn as its adapter gets it. Call this just before `drive`."""
        if not (messages := self._inbox.begin_attempt(self.options.resume)):
            return self
        prompt = self._inbox.added_to(self.prompt, self.options.resume)
        return attrs.evolve(
            self, prompt=prompt, bare_prompt=self.prompt, messages_in_prompt=messages
        )
