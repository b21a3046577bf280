"""Sums what the runs beneath it use, and stops them once a budget is spent.

Tokens are always known, but a price may come late (at the end of a turn) or never (a run that was
cut short, a model with no price list). So a cost budget counts the known cost, plus the unpriced
tokens of ended runs at the average known price. Where that average would be a blind guess, the
meter stops every run rather than let them go on unmetered.

A run that may just have finished its answer is paid for already. It gets a moment to end, and is
stopped at the first sign of more work.

No backend says that a usage report is its last. But a response that called a tool is followed by
another, so only a report that comes after no tool call can be.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
import trio

from .._conversation.conversation import Conversation
from .._conversation.records import Record, RunEnded, RunEvents, RunStarted, current_reporter
from .._values.arguments import require_positive
from .._values.errors import UnsupportedFeature
from .._values.events import Event, Notice, ToolCall, ToolResult, UsageUpdate
from .._values.outcomes import Success, Usage

_SECONDS_TO_END = 2


def optional_bound(_: object, field: attrs.Attribute[Any], value: object) -> None:
    """An attrs validator for a number above zero, or None."""
    if value is not None:
        require_positive(field.name, value)


@attrs.frozen
class Budget:
    """None is no bound."""

    token_budget: int | None = attrs.field(default=None, validator=optional_bound)
    cost_budget: float | None = attrs.field(default=None, validator=optional_bound)


@attrs.frozen
class Spent:
    """A `Usage`, and the part of its cost that is known even when the whole is not."""

    usage: Usage = attrs.Factory(Usage)
    known_cost: float = 0.0
    priced_tokens: int = 0

    def __add__(self, other: Spent) -> Spent:
        return Spent(
            self.usage + other.usage,
            self.known_cost + other.known_cost,
            self.priced_tokens + other.priced_tokens,
        )

    def updated(self, usage: Usage) -> Spent:
        """One run's spending, given its new total. A price once known is not forgotten."""
        if usage.cost_usd is None:
            return attrs.evolve(self, usage=usage)
        return Spent(usage, usage.cost_usd, usage.total)

    @property
    def estimated_cost(self) -> float:
        """The cost if every token had the average known price."""
        if not self.priced_tokens:
            return self.known_cost
        return self.known_cost * (self.usage.total / self.priced_tokens)


class Meter:
    """Takes constant time for each event, however many runs there are."""

    def __init__(self, owner: str, budget: Budget, earlier: Spent | None = None) -> None:
        self.on_change: Callable[[], object] = _nothing
        self.on_cancel: Callable[[], object] = _nothing
        self._owner = owner
        self._budget = budget
        self.is_bounded = budget != Budget()
        self._endings = Endings()
        self._patient = True
        self._overdrawn = trio.Event()
        self._ended = earlier or Spent()
        self._running: dict[Conversation[Any], Spent] = {}
        self._running_tokens = 0
        self._running_cost = 0.0
        self._unpriced: UnsupportedFeature | None = None
        self.exhausted = self._overdraft()
        """Why no run may go on, once that is so."""

    @property
    def spent(self) -> Spent:
        """By all runs so far, whether running, failed, cancelled or successful."""
        return sum(self._running.values(), self._ended)

    async def stop_stragglers(self) -> None:
        """Time the runs that were left to end. Once this is over, no run is left so."""
        try:
            await self._overdrawn.wait()
            await trio.sleep(_SECONDS_TO_END)
        finally:
            self._patient = False
            self._stop_all()

    def __call__(self, record: Record) -> None:
        match record.what:
            case RunEvents(conversation, events):
                self._on_events(conversation, events)
            case RunStarted() as started:
                self._on_start(started)
            case RunEnded(conversation):
                self._on_end(conversation)

    def _on_start(self, started: RunStarted) -> None:
        conversation = started.conversation
        self._running[conversation] = Spent()
        if self._budget.cost_budget is not None and not started.reports_cost:
            started.refuse(_unenforceable(f"the {conversation.backend} backend reports no cost"))
        if self._unpriced is not None:  # refused and not cancelled, so that the caller learns why
            started.refuse(self._unpriced)
        else:
            self._stop(conversation)

    def _on_events(self, conversation: Conversation[Any], events: Sequence[Event]) -> None:
        if self.is_bounded:
            self._endings.saw(conversation, events)
        if self._count(conversation):
            self._enforce()
        if self.exhausted is not None:
            self._stop_unless_ending(conversation)

    def _on_end(self, conversation: Conversation[Any]) -> None:
        self._count(conversation)
        self._endings.forget(conversation)
        last = self._running.pop(conversation)
        self._running_tokens -= last.usage.total
        self._running_cost -= last.known_cost
        self._ended += last
        if self.exhausted is None and self._is_unpriceable(conversation, last):
            self._unpriced = _unenforceable(f"a {conversation.backend} run ended with no price")
        self._enforce()

    def _count(self, conversation: Conversation[Any]) -> bool:
        before, usage = self._running[conversation], conversation.usage
        if usage is None or usage is before.usage:
            return False
        self._running[conversation] = after = before.updated(usage)
        self._running_tokens += usage.total - before.usage.total
        self._running_cost += after.known_cost - before.known_cost
        self.on_change()
        return True

    def _is_unpriceable(self, conversation: Conversation[Any], last: Spent) -> bool:
        if self._budget.cost_budget is None or last.priced_tokens >= last.usage.total:
            return False
        # A success had its chance to name a price, so its model has none.
        return isinstance(conversation.outcome, Success) or not self._ended.priced_tokens

    def _enforce(self) -> None:
        if self.exhausted is None:
            self.exhausted = self._overdraft()
            if self.exhausted is not None:
                self._overdrawn.set()
                self._stop_all()

    def _stop_all(self) -> None:
        for conversation in list(self._running):
            self._stop_unless_ending(conversation)

    def _stop_unless_ending(self, conversation: Conversation[Any]) -> None:
        spared = self._patient and self._endings.may_be_ending(conversation)
        if not (spared or is_cleaning_up(conversation)):
            self._stop(conversation)

    def _stop(self, conversation: Conversation[Any]) -> None:
        if self.exhausted is not None:
            conversation.cancel_nowait(self.exhausted)
            self.on_cancel()

    def _overdraft(self) -> str | None:
        tokens, cost = self._budget.token_budget, self._budget.cost_budget
        if tokens is not None and self._ended.usage.total + self._running_tokens >= tokens:
            return f"{self._owner} has spent its budget of {tokens} tokens"
        if cost is not None and self._ended.estimated_cost + self._running_cost >= cost:
            return f"{self._owner} has spent its budget of ${cost:g}"
        return None if self._unpriced is None else str(self._unpriced)


def current_meters() -> list[Meter]:
    """Those in force, outermost first."""
    return [each for each in current_reporter().observers if isinstance(each, Meter)]


def _unenforceable(cause: str) -> UnsupportedFeature:
    return UnsupportedFeature("cost_budget", f"{cause}; use token_budget instead")


def _nothing() -> None:
    pass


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
