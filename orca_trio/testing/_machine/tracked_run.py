"""One conversation under test: the tasks that use it, and a record of what was done to it.

Nothing here reads the runtime's own state. What should have happened is worked out from the
machine's actions and the adapter's trace alone, so that the two can be compared.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import attrs
import trio
import trio.testing

from ..._conversation.backend import Backend
from ..._conversation.conversation import Conversation
from ..._conversation.options import Limits, Timeouts
from ..._conversation.signal import AbortController
from ..._values.events import Event, Notice, Started, ToolCall, ToolResult, UsageUpdate, UserMessage
from ..._values.outcomes import Outcome, Usage
from .._checks.scenario import Scenario, ScenarioKind
from .._checks.spy import Emission, RunTrace
from .requests import HeldRequests, current_requests

# Far apart and long, so that real seconds spent on real processes never decide anything.
TIMEOUTS = Timeouts(startup=1000, idle=3000, total=10_000, cleanup=100)
OWNERS_REASON = "<whatever the runtime says of its owner>"
_LONG_TEXT = 1000
_BASIC_KINDS: dict[str, ScenarioKind] = {
    "cut_off": "fail",
    "throttled": "fail",
    "late_fail": "fail",
    "python_tool": "tool",
    "question": "answer",
    "unknown_session": "answer",
}

Ownership: TypeAlias = Literal["block", "start_soon"]
OwnerEnd: TypeAlias = Literal["cancelled", "raises", "leaves"]


class OwnersError(Exception):
    """Raised in the block that owns a conversation."""


@attrs.define(eq=False)
class Caller:
    """A task that is making one public call, or reading events."""

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    done: bool = False
    returned: bool = False
    value: object = None
    error: Exception | None = None
    outcome_then: Outcome[Any] | None = None
    """The conversation's outcome at the moment the call ended."""
    seen: list[Event] = attrs.Factory(list)


@attrs.define(eq=False)
class TrackedRun:
    """A run, its callers and what is expected of it.

    Its methods are called from outside Trio's tasks, between ticks.
    """

    name: str
    scenario: Scenario | None
    """None for a puppet, which does whatever the rules say."""
    trace: RunTrace
    nursery: trio.Nursery
    limits: Limits
    began: float = attrs.Factory(trio.current_time)
    controller: AbortController = attrs.Factory(AbortController)
    conversation: Conversation[Any] = attrs.field(init=False)

    where: str = "cold"
    options: dict[str, Any] = attrs.Factory(dict)
    """Its handlers and tools."""
    peers: list[TrackedRun] = attrs.Factory(list)
    """All the runs of its backend, itself included, oldest first."""
    follows: TrackedRun | None = None
    """The run that was started before it in the same warm block or session."""
    earlier_turns: list[TrackedRun] = attrs.Factory(list)
    requests: HeldRequests = attrs.field(
        init=False,
        default=attrs.Factory(lambda run: HeldRequests(run.name, run.trace), takes_self=True),
    )
    transcript: Caller = attrs.Factory(Caller)
    """A reader that no rule disturbs."""

    steers: bool = False
    aborted_before_start: bool = False
    reasons: list[str | None] = attrs.Factory(list)
    """Those that may win. Once a request has surely arrived, no more are added."""
    surely_cancelled: bool = False
    surely_timed_out: bool = False
    stopping_since: float = math.inf
    side_errors: list[Exception] = attrs.Factory(list)
    """Raised by a puppet's tasks, outside `drive`."""
    misjudged_calls: list[str] = attrs.Factory(list)
    """What a puppet got away with, in calling its own conversation."""
    first_outcome: Outcome[Any] | None = None

    owner: Caller = attrs.Factory(Caller)
    owner_end: OwnerEnd | None = None
    owner_raised: BaseException | None = None
    waiters: list[Caller] = attrs.Factory(list)
    cancellers: list[Caller] = attrs.Factory(list)
    readers: list[Caller] = attrs.Factory(list)
    listeners: list[Caller] = attrs.Factory(list)
    senders: list[Caller] = attrs.Factory(list)
    sent: dict[str, Caller] = attrs.Factory(dict)
    """Each message with its sender, in the order in which `send` was called."""
    sent_late: set[str] = attrs.Factory(set)
    """Those that were sent when the run had its outcome, or had been cancelled."""
    not_checkpoints: list[str] = attrs.Factory(list)
    _owner_wakes: trio.Event = attrs.field(init=False, factory=trio.Event)
    _timeouts: _TimeoutModel = attrs.field(
        init=False, default=attrs.Factory(lambda run: _TimeoutModel(run.began), takes_self=True)
    )

    async def own(self, backend: Backend, ownership: Ownership) -> None:
        """The task that starts the conversation and owns it."""
        options: dict[str, Any] = {"timeouts": TIMEOUTS, "limits": self.limits}
        options |= {"signal": self.controller.signal, **self.options}
        is_interactive = "on_question" in options  # which only a block can be
        ownership = "block" if is_interactive else ownership
        current_requests.set(self.requests)
        try:
            with self.owner.scope:
                if ownership == "block":
                    open_run = backend.interactive if is_interactive else backend.autonomous
                    async with open_run(self.name, **options) as conversation:
                        await self._stay(conversation, leaving_cancels=True)
                else:
                    async with trio.open_nursery() as nursery:
                        conversation = backend.start_soon(nursery, self.name, **options)
                        await self._stay(conversation, leaving_cancels=False)
        except BaseException as error:  # noqa: ASYNC103
            if self.nursery.cancel_scope.cancel_called:
                raise
            self.owner_raised = error if ownership == "block" else _out_of_nursery(error)
        self.owner.done, self.owner.outcome_then = True, self.conversation.outcome

    def end_owner(self, how: OwnerEnd) -> None:
        """Have the owner end. One that is already on its way out can still be cancelled."""
        if self.owner.done:
            return
        self.owner_end = self.owner_end or how
        if how == "cancelled":
            self.note_request(OWNERS_REASON, arrives_at_once=False)
            self.owner.scope.cancel()
        elif self.owner_end == how:
            self._owner_wakes.set()

    def note_request(self, reason: str | None, *, arrives_at_once: bool = True) -> None:
        """Call just before anything that should cancel the run."""
        if self.trace.conversation is not None and self.conversation.outcome is not None:
            return
        if not (self.surely_cancelled or self.interrupted):
            self.reasons.append(reason)
        self.surely_cancelled |= arrives_at_once

    def note_rest(self) -> None:
        """Call when every task is blocked: whatever was on its way has arrived."""
        if self.conversation.outcome is None:
            self.surely_cancelled |= bool(self.reasons)
            now = trio.current_time()
            ending = {"total"} if self.trace.handles_timeouts else {"total", "startup", "idle"}
            self.surely_timed_out |= bool(self.overdue & ending)
            if self.stopping:
                self.stopping_since = min(self.stopping_since, now)

    def cancel(self, reason: str | None) -> None:
        """Start a task that calls `cancel`."""

        async def cancel(_: Caller) -> None:
            self.note_request(reason)
            await self._checkpointed("cancel()", self.conversation.cancel(reason))

        self._call(self.cancellers, cancel)

    def cancel_nowait(self) -> None:
        """Cancel it at once, with no reason."""
        self.note_request(None)
        self.conversation.cancel_nowait()

    def await_result(self) -> None:
        """Start a task that waits for the outcome."""
        wait = self.conversation.await_result
        self._call(self.waiters, lambda _: self._checkpointed("await_result()", wait()))

    def read_events(self, *, batches: bool) -> None:
        """Start a task that reads every event."""

        async def read(reader: Caller) -> None:
            cursor = self.conversation.event_batches() if batches else self.conversation.events()
            while (item := await self._checkpointed("a cursor", anext(cursor, None))) is not None:
                reader.seen += item if batches else [item]

        self._call(self.readers, read)

    def keep_transcript(self) -> None:
        """Start the task that fills `transcript`."""

        async def read() -> None:
            async for batch in self.conversation.event_batches():
                self.transcript.seen += batch

        self.nursery.start_soon(read)

    def send(self) -> None:
        """Start a task that sends a message which is like no other."""

        async def send(sender: Caller) -> object:
            self.sent[text := f"message {len(self.sent) + 1} of {self.name}"] = sender
            if self.conversation.outcome is not None or self.conversation.signal.aborted:
                self.sent_late.add(text)
            else:
                self.trace.steered |= self.steers
            return await self._checkpointed("send()", self.conversation.send(text))

        self._call(self.senders, send)

    def listen(self, *, in_scope: bool) -> None:
        """Start a task that waits for the signal."""

        async def listen(_: Caller) -> None:
            if in_scope:
                with self.conversation.signal.scope():
                    await trio.sleep_forever()
            else:
                await self._checkpointed("signal.wait()", self.conversation.signal.wait())

        self._call(self.listeners, listen)

    @property
    def basic_scenario(self) -> Scenario | None:
        """Its scenario, as the one of the four kinds that ends in the same way."""
        if self.scenario is None or self.scenario.kind not in _BASIC_KINDS:
            return self.scenario
        return attrs.evolve(self.scenario, kind=_BASIC_KINDS[self.scenario.kind])

    @property
    def is_long(self) -> bool:
        """Whether the agent has a long text to say."""
        return self.scenario is not None and len(self.scenario.text) > _LONG_TEXT

    @property
    def continues(self) -> bool:
        """Whether its agent may remember an earlier turn."""
        return any(turn.trace.entered for turn in self.earlier_turns)

    @property
    def setting(self) -> str:
        """Where it ran, and after what."""
        if (before := self.follows) is None:
            return self.where
        outcome = before.conversation.outcome
        state = "unfinished" if outcome is None else type(outcome).__name__
        return f"{self.where}, after {before.name}: {state}"

    @property
    def place_in_report(self) -> str:
        """What follows "the rule is broken"."""
        return f" in {self.name} ({self.setting})"

    @property
    def waits_to_try_again(self) -> bool:
        """Whether a wrapper is in `turn.wait`."""
        return not self.deadlines()

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C landed in the driver."""
        return isinstance(self.trace.ending, KeyboardInterrupt)

    @property
    def stopping(self) -> bool:
        """Whether anything has happened that should end the run."""
        failed = self.surely_timed_out or self.over_limit or bool(self.side_errors)
        return self.surely_cancelled or failed or self.trace.ended_at is not None

    @property
    def overdue(self) -> set[str]:
        """The timeouts that have expired, and have yet to stop `drive` or one of its attempts."""
        if self.trace.ended_at is not None:
            return set()
        return self._timeouts_so_far().due_by(trio.current_time())

    @property
    def over_limit(self) -> bool:
        """Whether its events have passed the limit. Tests stay well clear of the boundary."""
        return sum(map(_size, self._in_time())) > self.limits.event_bytes

    def logged_events(self) -> list[Event]:
        """What every reader should get, as far as `of_the_adapter` goes."""
        kept: list[Emission] = []
        size = 0
        for emission in self._in_time():
            if (size := size + _size(emission)) <= self.limits.event_bytes:
                kept.append(emission)
        return self.of_the_adapter(_as_one_run(_with_unique_ids(kept)))

    def of_the_adapter(self, events: Iterable[Event]) -> list[Event]:
        """Without the `UserMessage`s of a run that can be steered, as the runtime adds some."""
        return [event for event in events if not (self.steers and isinstance(event, UserMessage))]

    def deadlines(self) -> dict[str, float]:
        """When each timeout that applies now will expire."""
        return self._timeouts_so_far().deadlines

    def expired_timeouts(self) -> set[str]:
        """Those that ran out at some moment while `drive` could still be stopped."""
        model, ended_at = self._timeouts_so_far(), self.trace.ended_at
        return model.expired | model.due_by(trio.current_time() if ended_at is None else ended_at)

    def _call(self, group: list[Caller], function: Callable[[Caller], Awaitable[object]]) -> None:
        """Run `function` in a task of its own, and record how it ends."""

        async def record() -> None:
            with caller.scope:
                try:
                    caller.value = await function(caller)
                    caller.returned = True
                except Exception as error:
                    caller.error = error
            caller.done, caller.outcome_then = True, self.conversation.outcome

        group.append(caller := Caller())
        self.nursery.start_soon(record)

    async def _checkpointed(self, name: str, pending: Awaitable[Any]) -> Any:
        """Await a public call, and note if it was no checkpoint."""
        try:
            with trio.testing.assert_checkpoints():
                return await pending
        except AssertionError:
            self.not_checkpoints.append(name)
            raise

    def _timeouts_so_far(self) -> _TimeoutModel:
        self._timeouts.catch_up(self.trace.emissions)
        return self._timeouts

    def _in_time(self) -> Iterator[Emission]:
        return (emission for emission in self.trace.emissions if not emission.after_outcome)

    async def _stay(self, conversation: Conversation[Any], *, leaving_cancels: bool) -> None:
        self.conversation = self.trace.conversation = conversation
        await self._owner_wakes.wait()
        if self.owner_end == "raises" or leaving_cancels:
            self.note_request(OWNERS_REASON, arrives_at_once=leaving_cancels)
        if self.owner_end == "raises":
            raise OwnersError


class _TimeoutModel:
    """When each timeout is due, from what the backend has done."""

    def __init__(self, began: float) -> None:
        self._due = {"total": began + TIMEOUTS.total, "startup": began + TIMEOUTS.startup}
        self._open_calls: set[str] = set()
        self._open_requests = 0
        self._resting = False
        self._waiting_since: float | None = None
        self._emissions_taken = 0
        self.expired: set[str] = set()
        """The timeouts that had run out by the time of some emission."""

    @property
    def deadlines(self) -> dict[str, float]:
        if self._waiting_since is not None:
            return {}
        only_total = self._resting or self._open_calls or self._open_requests
        return {"total": self._due["total"]} if only_total else self._due

    def due_by(self, time: float) -> set[str]:
        return {name for name, deadline in self.deadlines.items() if deadline <= time}

    def catch_up(self, emissions: list[Emission]) -> None:
        """Take those that are new, since a run may have many thousands."""
        for emission in emissions[self._emissions_taken :]:
            if not emission.after_drive:
                self.expired |= self.due_by(emission.time)
                self._take(emission)
        self._emissions_taken = len(emissions)

    def _take(self, emission: Emission) -> None:
        now, total = emission.time, self._due["total"]
        real = [event for event in emission.events if not isinstance(event, Notice)]
        match emission.milestone:
            case "attempt failed":
                self._resting = True
            case "attempt began" if self._resting:
                self._resting, self._open_calls = False, set()
                self._due = {"total": total, "startup": now + TIMEOUTS.startup}
            case "wait began":
                self._waiting_since = now
            case "wait ended" if (since := self._waiting_since) is not None:
                self._waiting_since = None
                self._due = {name: due + now - since for name, due in self._due.items()}
            case "request began":
                self._open_requests += 1
            case "request ended":
                self._open_requests -= 1
                if "startup" not in self._due:
                    self._due = {"total": total, "idle": now + TIMEOUTS.idle}
            case None if real or (not emission.events and "startup" not in self._due):
                _track_calls(self._open_calls, real)
                self._due = {"total": total, "idle": now + TIMEOUTS.idle}


def _out_of_nursery(error: BaseException) -> BaseException:
    # The one group that the owner's own nursery adds is not the library's doing.
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        only: BaseException = error.exceptions[0]
        return only
    return error


def _with_unique_ids(emissions: list[Emission]) -> Iterator[Emission]:
    """A call that takes the id of a finished one, or of another attempt's, is given its number."""
    called: list[str] = []
    is_open: dict[tuple[int, str], bool] = {}
    names: dict[tuple[int, str], str] = {}
    for emission in emissions:
        events = []
        for event in emission.events:
            if isinstance(event, ToolCall | ToolResult):
                key = emission.attempt, event.id
                if isinstance(event, ToolCall):
                    if event.id in called and not is_open.get(key):
                        names[key] = f"{event.id}#{len(called) + 1}"
                    called.append(event.id)
                is_open[key] = isinstance(event, ToolCall)
                event = attrs.evolve(event, id=names.get(key, event.id))
            events.append(event)
        yield attrs.evolve(emission, events=tuple(events))


def _as_one_run(emissions: Iterable[Emission]) -> Iterator[Event]:
    """However many attempts a wrapper makes, the run starts once and its usage adds up."""
    started_in: int | None = None
    usage_of: dict[int, Usage] = {}
    for emission in emissions:
        for event in emission.events:
            if isinstance(event, UsageUpdate):
                usage_of[emission.attempt] = event.usage
                yield attrs.evolve(event, usage=functools.reduce(operator.add, usage_of.values()))
            elif not isinstance(event, Started) or event.parent_id is not None:
                yield event
            elif started_in in (None, emission.attempt):
                started_in = emission.attempt
                yield event


def _size(emission: Emission) -> int:
    return sum(64 + len(getattr(event, "text", "")) for event in emission.events)


def _track_calls(open_calls: set[str], events: list[Any]) -> None:
    for event in events:
        if isinstance(event, ToolCall):
            open_calls.add(event.id)
        elif isinstance(event, ToolResult):
            open_calls.discard(event.id)
