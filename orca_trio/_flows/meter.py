"""Budgets: a meter sums what the runs beneath it use, and stops them once too much is spent.

Each flow and each loop has a meter, which reads the stream of records. It keeps the latest usage of
each running agent, and one sum for those that have ended. It starts out within its budget, and
becomes exhausted, for good, when the total reaches that. It then cancels the runs that are going
on, and each later one as it starts. With a store, it starts from the total of earlier runs of the
program and saves each change, so that a crash renews no budget.

One kind of run is spared: one that may just have finished its answer, which is paid for already. It
gets a moment of grace to end, and is cancelled at its first sign of more work. No backend says that
a usage report is its last. But a response that called a tool is always followed by another, so a
run may have finished only if its latest event is a report that followed no tool call.

Tokens are always known, but a price may come late (at the end of a turn) or never (a run that was
cut short, a model with no price list). So a cost budget counts the known cost, plus the unpriced
tokens of ended runs at the average known price. Where that average would be a blind guess, the
meter stops every run rather than let them go on unmetered.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, TypeAlias

import attrs
import trio

from .._conversation.conversation import Conversation
from .._conversation.records import (
    Record,
    RunEnded,
    RunEvents,
    RunStarted,
    current_reporter,
    observing,
)
from .._logs import logger
from .._stores.store import StateStore
from .._tasks import open_plain_nursery
from .._values.arguments import require_positive
from .._values.errors import UnsupportedFeature
from .._values.events import Event, Notice, ToolCall, ToolResult, UsageUpdate
from .._values.outcomes import Success, Usage
from .results import Halt, or_halt

_GRACE_SECONDS = 2

_RunPhase: TypeAlias = Literal["working", "using tools", "maybe finished"]

_notes_in_use: set[tuple[StateStore[Any], str]] = set()


def optional_bound(_: object, field: attrs.Attribute[Any], value: object) -> None:
    """An attrs validator for a number above zero, or None."""
    if value is not None:
        require_positive(field.name, value)


@attrs.frozen
class Budget:
    """The most that may be spent. None is no bound."""

    token_budget: int | None = attrs.field(default=None, validator=optional_bound)
    cost_budget: float | None = attrs.field(default=None, validator=optional_bound)


@attrs.frozen
class Spent:
    """A `Usage`, and the part of its cost that is known even when the whole is not."""

    usage: Usage = attrs.Factory(Usage)
    known_cost: float = 0.0
    priced_tokens: int = 0
    epoch: str | None = attrs.field(default=None, eq=False)
    """In a note: which work it was spent on. Format 1 does not say."""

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


_NOTHING = Spent()


class Meter:
    """An observer of records. Each takes it constant time, however many runs there are."""

    def __init__(self, owner: str, budget: Budget, earlier: Spent | None = None) -> None:
        self.on_cancel: Callable[[], object] = lambda: None
        """Called each time that the meter cancels a run."""
        self._owner = owner
        self._budget = budget
        self._is_bounded = budget != Budget()
        self._grants_grace = True
        self._ran_out = trio.Event()
        self._ended = earlier or Spent()
        self._epoch = self._ended.epoch
        # Only those that have used something, so that a long queue does not slow `spent` down.
        self._running: dict[Conversation[Any], Spent] = {}
        self._phases: dict[Conversation[Any], _RunPhase] = {}
        self._running_tokens = 0
        self._running_cost = 0.0
        self._unpriced: UnsupportedFeature | None = None
        self.exhausted = self._why_exhausted()
        """The reason why no run may go on, or None while the budget lasts."""

    @property
    def spent(self) -> Spent:
        """The total of all runs so far, whether running, failed, cancelled or successful."""
        return sum(self._running.values(), self._ended)

    @asynccontextmanager
    async def in_force(self) -> AsyncIterator[None]:
        """Meter the runs that start in the block. Call `save` after it."""
        with observing(self):
            if not self._is_bounded:
                yield
                return
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._end_grace, name="orca_trio budget")
                yield
                nursery.cancel_scope.cancel()

    async def save(self) -> None:
        """Bring the store up to date, if there is one. Raises `Halt` if that fails."""

    def move_to(self, epoch: str) -> None:
        """Save what it has counted, from now on, as spent on other work."""
        self._epoch = epoch

    def __call__(self, record: Record) -> None:
        match record.what:
            case RunEvents(conversation, events):
                self._on_events(conversation, events)
            case RunStarted() as started:
                self._on_start(started)
            case RunEnded(conversation):
                self._on_end(conversation)

    async def _end_grace(self) -> None:
        """Cancel the runs that were spared, a moment after the budget has run out."""
        try:
            await self._ran_out.wait()
            await trio.sleep(_GRACE_SECONDS)
        finally:
            # A run can outlive the block. With no task left to time its grace, it gets none.
            self._grants_grace = False
            self._stop_all()

    def _on_start(self, started: RunStarted) -> None:
        conversation = started.conversation
        self._phases[conversation] = "working"
        if self._budget.cost_budget is not None and not started.backend.reports_cost:
            started.refuse(_unenforceable(f"the {conversation.backend} backend reports no cost"))
        if self._unpriced is not None:  # refused and not cancelled, so that the caller learns why
            started.refuse(self._unpriced)
        else:
            self._stop(conversation)

    def _on_events(self, conversation: Conversation[Any], events: Sequence[Event]) -> None:
        if self._is_bounded:
            self._phases[conversation] = _phase_after(events, self._phases[conversation])
        if self._count(conversation):
            self._enforce()
        if self.exhausted is not None:
            self._stop_unless_ending(conversation)

    def _on_end(self, conversation: Conversation[Any]) -> None:
        self._count(conversation)
        del self._phases[conversation]
        last = self._running.pop(conversation, _NOTHING)
        self._running_tokens -= last.usage.total
        self._running_cost -= last.known_cost
        self._ended += last
        if self.exhausted is None and self._is_unpriceable(conversation, last):
            self._unpriced = _unenforceable(f"a {conversation.backend} run ended with no price")
        self._enforce()

    def _count(self, conversation: Conversation[Any]) -> bool:
        """Bring the totals up to date with this run's usage, and tell whether it had changed."""
        before, usage = self._running.get(conversation, _NOTHING), conversation.usage
        if usage is None or usage is before.usage:
            return False
        self._running[conversation] = after = before.updated(usage)
        self._running_tokens += usage.total - before.usage.total
        self._running_cost += after.known_cost - before.known_cost
        self._on_change()
        return True

    def _is_unpriceable(self, conversation: Conversation[Any], last: Spent) -> bool:
        if self._budget.cost_budget is None or last.priced_tokens >= last.usage.total:
            return False
        # A run that succeeded would have named a price if its model had one. A run that was cut
        # short is counted at the average price, for which some price must be known.
        return isinstance(conversation.outcome, Success) or not self._ended.priced_tokens

    def _on_change(self) -> None:
        """Called whenever the total has changed."""

    def _enforce(self) -> None:
        if self.exhausted is None:
            self.exhausted = self._why_exhausted()
            if self.exhausted is not None:
                self._ran_out.set()
                self._stop_all()

    def _stop_all(self) -> None:
        for conversation in list(self._phases):
            self._stop_unless_ending(conversation)

    def _stop_unless_ending(self, conversation: Conversation[Any]) -> None:
        spared = self._grants_grace and self._phases.get(conversation) == "maybe finished"
        if not (spared or _is_cleaning_up(conversation)):
            self._stop(conversation)

    def _stop(self, conversation: Conversation[Any]) -> None:
        if self.exhausted is not None:
            state = conversation._state
            state.spent_budget = state.spent_budget or self.exhausted
            conversation.cancel_nowait(self.exhausted)
            self.on_cancel()

    def _why_exhausted(self) -> str | None:
        tokens, cost = self._budget.token_budget, self._budget.cost_budget
        if tokens is not None and self._ended.usage.total + self._running_tokens >= tokens:
            return f"{self._owner} has spent its budget of {tokens} tokens"
        if cost is not None and self._ended.estimated_cost + self._running_cost >= cost:
            return f"{self._owner} has spent its budget of ${cost:g}"
        return None if self._unpriced is None else str(self._unpriced)


class _SavedMeter(Meter):
    """A meter that starts from a note in a store, and writes back to it."""

    def __init__(
        self, owner: str, budget: Budget, earlier: Spent, store: StateStore[Any], key: str
    ) -> None:
        super().__init__(owner, budget, earlier)
        self._store = store
        self._key = key
        self._saved = earlier
        self._saving = trio.Lock()
        self._changed = trio.Event()

    @asynccontextmanager
    async def in_force(self) -> AsyncIterator[None]:
        async with super().in_force(), open_plain_nursery() as nursery:
            with self._sole_use_of_note():
                nursery.start_soon(self._keep_saving, name="orca_trio usage saver")
                try:
                    yield
                except BaseException:
                    # There is no deadline, as a write in a thread cannot be given up halfway.
                    with trio.CancelScope(shield=True):
                        await self._save_or_log()
                    raise
            nursery.cancel_scope.cancel()

    async def save(self) -> None:
        if not self._saving.locked() and self.spent == self._saved:
            return
        with trio.CancelScope(shield=True):
            async with self._saving:
                if (spent := self.spent) != self._saved:
                    note = attrs.evolve(spent, epoch=self._epoch)
                    or_halt(await self._store.save_note(self._key, note))
                    self._saved = spent

    def _on_change(self) -> None:
        self._changed.set()

    async def _keep_saving(self) -> None:
        """Save each change. Those that arrive during one write share the next."""
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await self._save_or_log()

    async def _save_or_log(self) -> None:
        """Save where no caller could be told of a failure. The next save tries again."""
        try:
            await self.save()
        except Halt as halt:
            logger.error("could not save the usage of %s: %s", self._owner, halt.error)

    @contextmanager
    def _sole_use_of_note(self) -> Iterator[None]:
        """Two meters on one note would overwrite each other's totals, so a second raises."""
        note = (self._store, self._key)
        if note in _notes_in_use:
            raise RuntimeError(f"{self._owner} is already running with this store")
        _notes_in_use.add(note)
        try:
            yield
        finally:
            _notes_in_use.remove(note)


async def open_meter(
    owner: str,
    budget: Budget,
    store: StateStore[Any] | None = None,
    key: str = "",
    epoch: str = "",
    *,
    afresh: bool = False,
) -> Meter:
    """A meter that carries on from what `store` holds under `key`. Halts if that cannot be read.

    It starts from nothing if it is told to, or if that was spent in another `epoch`.
    """
    if store is None:
        await trio.lowlevel.checkpoint()
        return Meter(owner, budget)
    earlier = or_halt(await store.load_note(key, Spent, default=Spent()))
    if afresh or earlier.epoch not in (None, epoch):
        earlier = Spent()
    return _SavedMeter(owner, budget, attrs.evolve(earlier, epoch=epoch), store, key)


def current_meters() -> list[Meter]:
    """The meters in force, outermost first."""
    return [each for each in current_reporter().observers if isinstance(each, Meter)]


async def save_meters() -> None:
    """Call this before saving finished work, so that a rerun never skips it as if it were free."""
    for meter in current_meters():
        await meter.save()


def _phase_after(events: Sequence[Event], phase: _RunPhase) -> _RunPhase:
    for event in events:
        if isinstance(event, UsageUpdate):
            phase = "working" if phase == "using tools" else "maybe finished"
        elif not isinstance(event, Notice):
            phase = "using tools" if isinstance(event, ToolCall | ToolResult) else "working"
    return phase


def _is_cleaning_up(conversation: Conversation[Any]) -> bool:
    """Such a run spends no more, and cancelling it would only throw its answer away."""
    return conversation._state.stopping.aborted


def _unenforceable(cause: str) -> UnsupportedFeature:
    return UnsupportedFeature("cost_budget", f"{cause}; use token_budget instead")
