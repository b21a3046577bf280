"""One run of a loop.

resume -> measure -> stop? -> steps -> save -> measure -> on_cycle -> stop? -> steps -> ...

Measuring first means that work already done starts no agent, on a first run or a rerun alike, and
that no feedback has to be saved. The signal, the wall clock and the token budget interrupt through
cancel scopes; the state moves on only when a cycle's steps have all finished.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import trio
from msgspec.structs import replace

from .._conversation.backend import Backend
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
from .._flows.meter import Budget, Meter, current_meters, optional_bound
from .._flows.metering import metering, open_meter, save_meter
from .._stores.store import StateStore
from .._values.arguments import require_count
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result
from .journal import Journal
from .rules import Reading, Rule, StuckDetector
from .steps import Cycle, Halt, LoopOutcome, Reason, Step, call

T = TypeVar("T")
E = TypeVar("E")


def _optional_count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None:
        require_count(field.name, value)


@attrs.frozen
class Plan:
    name: str
    steps: tuple[Step | Reason, ...] = ()
    rule: Rule | None = None
    max_iterations: int | None = attrs.field(default=None, validator=_optional_count)
    wall_clock: float | None = attrs.field(default=None, validator=optional_bound)
    token_budget: int | None = attrs.field(default=None, validator=optional_bound)


class Engine:
    """Make one for each run."""

    def __init__(
        self,
        plan: Plan,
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
        self._journal = Journal(store, self._scope.key("loop", plan.name))
        self._agents = [step for step in plan.steps if isinstance(step, Reason)]
        self._detector = StuckDetector(step.cwd for step in self._agents)
        self._state: Any = None
        self._iterations = 0
        self._reading = Reading(math.inf)
        self._origin = trio.current_time()
        """When the loop would have started, had its earlier runs led straight into this one."""

    async def run(self, initial: Any) -> Result[LoopOutcome[Any], AnyError]:
        """Run until something stops it."""
        reason = None
        try:
            result = await self._resume(initial)
            reason = result.ok_value.stop_reason if isinstance(result, Ok) else None
            return result
        finally:
            current_reporter().report(LoopStopped(self._plan.name, reason, self._iterations))

    async def _resume(self, initial: Any) -> Result[LoopOutcome[Any], AnyError]:
        name, budget = self._plan.name, Budget(self._plan.token_budget)
        key = self._scope.key("loop-usage", name)
        meter = await open_meter(f"the loop {name!r}", budget, self._store, key)
        if isinstance(meter, Err):
            return meter
        resumed = await self._journal.resume(initial)
        if isinstance(resumed, Err):
            return resumed
        self._state, progress = resumed.ok_value
        self._iterations = progress.iterations
        self._origin -= progress.seconds
        return await self._metered(meter.ok_value)

    async def _metered(self, meter: Meter) -> Result[LoopOutcome[Any], AnyError]:
        async with metering(meter):
            stopped = await with_warm(
                (step.backend for step in self._agents),
                lambda warm: self._guarded(meter, [_warmed(s, warm) for s in self._plan.steps]),
            )
        saves = (await save_meter(meter), await self._journal.record_time(self._seconds))
        if isinstance(stopped, Err):
            return stopped
        outcome = LoopOutcome(
            self._state,
            stopped.ok_value,
            self._iterations,
            meter.spent.usage,
            feedback=self._reading.feedback,
        )
        return next((saved for saved in saves if isinstance(saved, Err)), Ok(outcome))

    async def _guarded(
        self, meter: Meter, steps: Sequence[Step | Reason]
    ) -> Result[StopReason, AnyError]:
        wall_clock = self._plan.wall_clock or math.inf
        with self._signal.scope() as aborted, trio.CancelScope() as overspent:
            meter.on_cancel = overspent.cancel
            # The first measure has the whole allowance, so that a rerun can find its goal met.
            with trio.move_on_after(wall_clock) as clock:
                await trio.lowlevel.checkpoint_if_cancelled()
                if (halt := await self._measure()) is not None:
                    return _halted(halt)
                clock.deadline = self._origin + wall_clock
                return await self._repeat(meter, steps)
        if aborted.cancel_called:
            return Ok("cancelled")
        return Ok("budget_exhausted" if overspent.cancel_called else "timeout")

    async def _repeat(
        self, meter: Meter, steps: Sequence[Step | Reason]
    ) -> Result[StopReason, AnyError]:
        while (reason := await self._reason_to_stop(meter)) is None:
            await trio.lowlevel.checkpoint()
            if (halt := await self._reported_cycle(meter, steps)) is not None:
                return _halted(halt)
        return Ok(reason)

    async def _reason_to_stop(self, meter: Meter) -> StopReason | None:
        remaining = self._reading.remaining
        if remaining <= 0:
            return "converged"
        if remaining == math.inf:
            return "unfixable"
        if meter.exhausted is not None:
            return "budget_exhausted"
        if await self._detector.is_stuck(self._state, remaining):
            return "stuck"
        if self._iterations >= (self._plan.max_iterations or self._rule.ceiling):
            return "ceiling"
        return None

    async def _reported_cycle(self, meter: Meter, steps: Sequence[Step | Reason]) -> Halt | None:
        name, iteration, remaining = self._plan.name, self._iterations + 1, None
        with in_section(Section(name, iteration)) as reporter:
            try:
                with inside(self._scope.beneath(name, str(iteration))):
                    if (halt := await self._take(steps, meter, iteration)) is not None:
                        return halt
                if (halt := await self._measure()) is not None:
                    return halt
                remaining = self._reading.remaining
            finally:
                reporter.report(CycleEnded(remaining))
        if self._on_cycle is None:
            return None
        answer = await call(self._on_cycle, self._cycle(self._state, iteration, meter))
        return None if isinstance(answer, Ok) else answer

    async def _take(
        self, steps: Sequence[Step | Reason], meter: Meter, iteration: int
    ) -> Halt | None:
        state = self._state
        for step in steps:
            taken = await step.take(self._cycle(state, iteration, meter))
            if not isinstance(taken, Ok):
                return taken
            state = taken.ok_value
        if isinstance(saved := await self._journal.record_cycle(state, self._seconds), Err):
            return saved
        self._state, self._iterations = state, iteration
        return None

    async def _measure(self) -> Halt | None:
        reading = await self._rule.read(self._state, self._iterations)
        if not isinstance(reading, Ok):
            return reading
        self._reading = reading.ok_value
        return None

    def _cycle(self, state: Any, iteration: int, meter: Meter) -> Cycle[Any]:
        reading = self._reading
        return Cycle(state, iteration, reading.feedback, reading.remaining, meter.spent.usage)

    @property
    def _seconds(self) -> float:
        return trio.current_time() - self._origin


def _warmed(step: Step | Reason, warm: Callable[[Backend], Backend]) -> Step | Reason:
    return replace(step, backend=warm(step.backend)) if isinstance(step, Reason) else step


def _halted(halt: Halt) -> Result[StopReason, AnyError]:
    if isinstance(halt, Err):
        return halt
    overspent = any(meter.exhausted is not None for meter in current_meters())
    return Ok("budget_exhausted" if overspent else "cancelled")


async def with_warm(
    backends: Iterable[Backend],
    work: Callable[[Callable[[Backend], Backend]], Awaitable[Result[T, E]]],
) -> Result[T, E | AnyError]:
    """Call `work` with a function from each backend to its warm form."""
    # By identity: a user's backend may well be a dataclass, and so have no hash.
    cold = list({id(backend): backend for backend in backends}.values())
    warm: dict[int, Backend] = {}

    async def enter() -> Result[T, E | AnyError]:
        if not cold:
            return await work(lambda backend: warm[id(backend)])
        backend, result = cold.pop(), None
        try:
            async with backend.warm() as warm[id(backend)]:
                result = await enter()
        except Exception as error:
            if result is None:  # the work raised it, not the closing
                raise
            return Err(_cleanup_failure(backend, error))
        return result

    return await enter()


def _cleanup_failure(backend: Backend, cause: Exception) -> BackendFailed:
    error = BackendFailed(backend.tag, f"closing the warm backend failed: {cause!r}", "cleanup")
    error.__cause__ = cause
    return error
