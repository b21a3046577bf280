"""One run of a loop.

The engine first loads the state and the counts that an earlier run saved, if there is a store, and
measures how much work is left. Then it repeats: it looks for a reason to stop, takes the steps in
order, saves the state that they end with, measures again, and calls `on_cycle`. Measuring first
means that work already done starts no agent, on a first run or a rerun alike, and that no feedback
has to be saved.

A run ends in one of three ways. Between cycles, the measure, the budget, a lack of progress or the
ceiling gives a reason to stop. At any moment, the signal, the wall clock or the token budget
interrupts through a cancel scope. Or something raises `Halt`: for a `Cancelled` the loop stops in
an orderly way, and for any other failure its result is an `Err`. The state moves on only when all
the steps of a cycle have finished, so an interrupted cycle leaves only its usage behind.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import attrs
import msgspec
import trio

from .._conversation.records import (
    CycleEnded,
    LoopStopped,
    Section,
    StopReason,
    current_reporter,
    in_section,
)
from .._conversation.signal import AbortSignal
from .._flows.flows import current_scope, inside
from .._flows.meter import Budget, Meter, current_meters, open_meter, save_meters
from .._flows.results import Halt, MayFallShort, as_result, call_or_halt, or_halt
from .._stores.store import StateStore
from .._values.ambient import StrPath, resolve_directory
from .._values.errors import AnyError, Ok, Result
from .._values.outcomes import Cancelled, Usage
from .._values.shapes import encode_json
from .._workspace import Git, git
from .plan import Cycle, LoopPlan, WarmForm, with_warm
from .rules import Reading, Rule

S_co = TypeVar("S_co", covariant=True)

_IDLE_CYCLES_WHEN_STUCK = 3


@attrs.frozen
class LoopOutcome(MayFallShort, Generic[S_co]):
    """How a loop stopped. `Loop.run` and `review_and_fix` give it inside an `Ok`.

    That means only that the loop stopped in an orderly way. `converged` says whether it got there.
    """

    state: S_co
    """The state after the last finished cycle, or the initial one if there was none."""
    stop_reason: StopReason
    """Why it stopped."""
    iterations: int
    """How many cycles have finished, those of earlier runs with its store included."""
    usage: Usage
    """What its agents used, in interrupted cycles and earlier runs with its store too."""
    feedback: str = attrs.field(default="", kw_only=True, eq=False)
    """What the latest measure had to say."""

    @property
    def converged(self) -> bool:
        """Whether it reached its goal. If not, `stage` and `fan_out` do not count it a success."""
        return self.stop_reason == "converged"


class Engine:
    """Runs a plan once."""

    _meter: Meter

    def __init__(
        self,
        plan: LoopPlan,
        rule: Rule,
        store: StateStore[Any] | None,
        signal: AbortSignal,
        on_cycle: Callable[[Cycle[Any]], object] | None,
    ) -> None:
        self._plan = plan
        self._rule = rule
        self._store = store
        self._signal = signal
        self._on_cycle = on_cycle
        self._scope = current_scope()
        self._bookmark = _Bookmark(store, self._scope.key("loop", plan.name))
        self._detector = _StuckDetector(step.cwd for step in plan.agent_steps)
        self._state: Any = None
        self._iterations = 0
        self._reading = Reading(math.inf)
        self._origin = trio.current_time()
        """When the loop would have started, had its earlier runs led straight into this one."""

    async def run(self, initial: Any) -> Result[LoopOutcome[Any], AnyError]:
        """Run until something stops it."""
        reason = None
        try:
            result = await as_result(self._run(initial))
            reason = result.map(lambda outcome: outcome.stop_reason).ok()
            return result
        finally:
            current_reporter().report(LoopStopped(self._plan.name, reason, self._iterations))

    async def _run(self, initial: Any) -> LoopOutcome[Any]:
        await self._resume(initial)
        async with self._meter.in_force():
            backends = (step.backend for step in self._plan.agent_steps)
            stopped = await with_warm(backends, self._until_stopped)
        # The tokens and the time are both saved whatever else has failed. The first error is given.
        saves = [
            await as_result(self._meter.save()),
            await as_result(self._bookmark.save_time(self._seconds)),
        ]
        reason = or_halt(stopped)
        for saved in saves:
            or_halt(saved)
        usage, feedback = self._meter.spent.usage, self._reading.feedback
        return LoopOutcome(self._state, reason, self._iterations, usage, feedback=feedback)

    async def _resume(self, initial: Any) -> None:
        name, budget = self._plan.name, Budget(self._plan.token_budget)
        key = self._scope.key("loop-usage", name)
        self._meter = await open_meter(f"the loop {name!r}", budget, self._store, key)
        self._state, progress = await self._bookmark.load(initial)
        self._iterations = progress.iterations
        self._origin -= progress.seconds

    async def _until_stopped(self, warm: WarmForm) -> StopReason:
        self._plan = self._plan.warmed(warm)
        try:
            return await self._within_guards()
        except Halt as halt:
            if not isinstance(halt.failure, Cancelled):
                raise
        overspent = any(meter.exhausted is not None for meter in current_meters())
        return "budget_exhausted" if overspent else "cancelled"

    async def _within_guards(self) -> StopReason:
        wall_clock = self._plan.wall_clock or math.inf
        with self._signal.scope() as aborted, trio.CancelScope() as overspent:
            self._meter.on_cancel = overspent.cancel
            # The first measure has the whole allowance, so that a rerun can find its goal met.
            with trio.move_on_after(wall_clock) as clock:
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._measure()
                clock.deadline = self._origin + wall_clock
                while (reason := await self._reason_to_stop()) is None:
                    await trio.lowlevel.checkpoint()
                    await self._run_cycle()
                return reason
        if aborted.cancel_called:
            return "cancelled"
        return "budget_exhausted" if overspent.cancel_called else "timeout"

    async def _reason_to_stop(self) -> StopReason | None:
        remaining = self._reading.remaining
        if remaining <= 0:
            return "converged"
        if remaining == math.inf:
            return "unfixable"
        if self._meter.exhausted is not None:
            return "budget_exhausted"
        if await self._detector.is_stuck(self._state, remaining):
            return "stuck"
        if self._iterations >= (self._plan.max_iterations or self._rule._ceiling):
            return "ceiling"
        return None

    async def _run_cycle(self) -> None:
        name, iteration, remaining = self._plan.name, self._iterations + 1, None
        with in_section(Section(name, iteration)) as reporter:
            try:
                with inside(self._scope.beneath(name, str(iteration))):
                    await self._take_steps(iteration)
                await self._measure()
                remaining = self._reading.remaining
            finally:
                reporter.report(CycleEnded(remaining))
        if self._on_cycle is not None:
            await call_or_halt(self._on_cycle, self._cycle(self._state, iteration))

    async def _take_steps(self, iteration: int) -> None:
        state = self._state
        for step in self._plan.steps:
            state = await step.take(self._cycle(state, iteration))
        await self._bookmark.save_cycle(state, self._seconds)
        self._state, self._iterations = state, iteration

    async def _measure(self) -> None:
        self._reading = await self._rule._read(self._state, self._iterations)

    def _cycle(self, state: Any, iteration: int) -> Cycle[Any]:
        reading, usage = self._reading, self._meter.spent.usage
        return Cycle(state, iteration, reading.feedback, reading.remaining, usage)

    @property
    def _seconds(self) -> float:
        return trio.current_time() - self._origin


class LoopProgress(msgspec.Struct, frozen=True):
    """The note that says how far a loop has come."""

    iterations: int = 0
    seconds: float = 0.0
    state_hash: str | None = None
    """None before the first cycle, and while the state is None, which needs no checkpoint."""


class _Bookmark:
    """A loop's place in its store. With no store it saves nothing, and if the store fails it halts.

    A cycle is saved in one write: the state as a checkpoint, with a note that names that
    checkpoint. A rerun goes by the note, so other loops and code can checkpoint to the same store
    without their states being taken for this loop's.
    """

    def __init__(self, store: StateStore[Any] | None, key: str) -> None:
        self._store = store
        self._key = key
        self._saved = LoopProgress()

    async def load(self, initial: Any) -> tuple[Any, LoopProgress]:
        """The state to go on from, and how far the loop had come."""
        if self._store is not None:
            loaded = await self._store.load_note(self._key, LoopProgress, default=self._saved)
            self._saved = or_halt(loaded)
            if self._saved.state_hash is not None:
                return or_halt(await self._store.load(self._saved.state_hash)), self._saved
        return None if self._saved.iterations else initial, self._saved

    async def save_cycle(self, state: Any, seconds: float) -> None:
        """Save a finished cycle, even if cancellation has just arrived."""
        if self._store is None:
            return
        progress = functools.partial(LoopProgress, self._saved.iterations + 1, seconds)
        with trio.CancelScope(shield=True):
            await save_meters()
            if state is None:
                await self._save_note(progress())
                return
            saved = await self._store._checkpoint(state, lambda hash: {self._key: progress(hash)})
        self._saved = progress(or_halt(saved))

    async def save_time(self, seconds: float) -> None:
        """Save the running time, which has grown since the last cycle was saved."""
        await self._save_note(msgspec.structs.replace(self._saved, seconds=seconds))

    async def _save_note(self, progress: LoopProgress) -> None:
        if self._store is not None:
            with trio.CancelScope(shield=True):
                or_halt(await self._store.save_note(self._key, progress))
            self._saved = progress


class _StuckDetector:
    """Notices cycles in a row that change neither the state, nor the measure, nor any file."""

    def __init__(self, directories: Iterable[StrPath | None]) -> None:
        self._directories = {None, *directories}
        self._measure_and_state: object = None
        self._files: list[str] | None = None
        self._idle_cycles = 0

    async def is_stuck(self, state: object, remaining: float) -> bool:
        """Take note of where the loop stands. Call it once before each cycle."""
        current = (remaining, _snapshot(state))
        moved, self._measure_and_state = current != self._measure_and_state, current
        # Git is asked only when all else stands still, so a loop that moves pays nothing for it.
        files = None if moved else await self._fingerprints()
        if files is None:
            self._idle_cycles = 0
        else:
            self._idle_cycles = self._idle_cycles + 1 if files == self._files else 1
        self._files = files
        return self._idle_cycles >= _IDLE_CYCLES_WHEN_STUCK

    async def _fingerprints(self) -> list[str] | None:
        """One for each directory that the loop works in, or None if git cannot tell."""
        if not isinstance(git(), Git):  # a fake that has only the methods that its owner calls
            return None
        fingerprints = []
        places = set(map(resolve_directory, self._directories))
        if issubclass(type(git()), Git):  # not a mock; it may have a directory of its own
            places.add(git()._here().directory)
        for directory in sorted(places, key=str):
            fingerprint = await git(directory).fingerprint()
            if not isinstance(fingerprint, Ok):
                return None
            fingerprints.append(fingerprint.ok_value)
        return fingerprints


def _snapshot(state: object) -> object:
    # The state itself will not do, as it would equal itself after a step changed it in place.
    try:
        return encode_json(state)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return object()
