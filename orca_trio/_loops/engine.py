"""One run of a loop.

The engine measures how much work is left, and then repeats: it looks for a reason to stop, takes
the steps in order, measures again, and calls `on_cycle`. Measuring first means that work already
done starts no agent. `resuming` adds what a loop with a store does besides.

A run ends in one of three ways. Between cycles, the measure, the budget, a lack of progress or the
ceiling gives a reason to stop. At any moment, the signal, the wall clock or the token budget
interrupts through a cancel scope. Or something raises `Halt`: for a `Cancelled` the loop stops in
an orderly way, and for any other failure its result is an `Err`. The state moves on only when all
the steps of a cycle have finished, so an interrupted cycle leaves only its usage behind.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import attrs
import trio

from .._conversation.records import (
    CycleEnded,
    LoopStopped,
    Section,
    StopReason,
    current_reporter,
    in_section,
    status_after,
)
from .._conversation.signal import AbortSignal
from .._flows.inputs import HasInputs
from .._flows.meter import Budget, Meter, current_meters, open_meter
from .._flows.results import (
    Halt,
    MayFallShort,
    as_result,
    call_or_halt,
    cause_of_failure,
    or_halt,
    succeeded,
)
from .._flows.scopes import Scope, current_scope, inside
from .._values.errors import AnyError, Result
from .._values.outcomes import Cancelled, Usage
from .plan import Cycle, LoopPlan, with_warm
from .rules import Measure, Reading, Rule
from .stuck import StuckDetector

S_co = TypeVar("S_co", covariant=True)


@attrs.frozen
class LoopOutcome(MayFallShort, HasInputs, Generic[S_co]):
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

    def _as_input(self) -> object:
        # Its usage grows whenever a rerun measures with an agent, and that is no other outcome.
        return functools.partial(id, (self.state, self.stop_reason, self.iterations, self.feedback))


class Engine:
    """Runs a plan once, and saves nothing."""

    _meter: Meter

    def __init__(
        self,
        plan: LoopPlan,
        rule: Rule,
        signal: AbortSignal,
        on_cycle: Callable[[Cycle[Any]], object] | None,
    ) -> None:
        self._plan = plan
        self._rule = rule
        self._signal = signal
        self._on_cycle = on_cycle
        self._scope = current_scope()
        self._detector = StuckDetector(step.cwd for step in plan.agent_steps)
        self._state: Any = None
        self._iterations = 0
        self._reading = Reading(math.inf)
        self._origin = trio.current_time()
        """When the loop would have started, had its earlier runs led straight into this one."""

    async def run(self, initial: Any) -> Result[LoopOutcome[Any], AnyError]:
        """Run until something stops it."""
        reason: StopReason | None = None
        error: object = None
        try:
            result = await as_result(self._run(initial))
            reason = result.map(lambda outcome: outcome.stop_reason).ok()
            error = None if succeeded(result) else cause_of_failure(result)
            return result
        except BaseException as raised:
            error = raised
            raise
        finally:
            current_reporter().report(LoopStopped(self._plan.name, reason, self._iterations, error))

    async def _run(self, initial: Any) -> LoopOutcome[Any]:
        self._state = initial
        self._meter = await open_meter(self._owner, self._budget)
        return self._outcome(or_halt(await self._cycles()))

    async def _cycles(self) -> Result[StopReason, AnyError]:
        async with self._meter.in_force():
            backends = (step.backend for step in self._plan.agent_steps)
            return await with_warm(backends, self._until_stopped)

    def _outcome(self, reason: StopReason) -> LoopOutcome[Any]:
        feedback = self._reading.feedback
        return LoopOutcome(self._state, reason, self._iterations, self._usage, feedback=feedback)

    async def _until_stopped(self) -> StopReason:
        try:
            return await self._within_guards()
        except Halt as halt:
            if not isinstance(halt.failure, Cancelled):
                raise
        overspent = any(meter.exhausted is not None for meter in current_meters())
        return "budget_exhausted" if overspent else "cancelled"

    async def _within_guards(self) -> StopReason:
        with self._signal.scope() as aborted, trio.CancelScope() as overspent:
            self._meter.on_cancel = overspent.cancel
            # The first measure has the whole allowance, so that a rerun can find its goal met.
            with trio.move_on_after(self._wall_clock) as clock:
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._measure_first()
                clock.deadline = self._origin + self._wall_clock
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
        if await self._detector.is_stuck(self._state, remaining, self._iterations):
            return "stuck"
        return "ceiling" if self._is_at_ceiling else None

    async def _run_cycle(self) -> None:
        iteration = self._iterations + 1
        with in_section(Section(self._plan.name, iteration)) as reporter:
            try:
                self._state = await self._take_steps(iteration)
                self._iterations = iteration
                await self._measure()
            except BaseException as error:
                cause = error.error if isinstance(error, Halt) else error
                reporter.report(CycleEnded(None, status_after(cause) == "cancelled"))
                raise
            reporter.report(CycleEnded(self._reading.remaining))
        if self._on_cycle is not None:
            await call_or_halt(self._on_cycle, self._cycle(self._state, iteration))

    async def _take_steps(self, iteration: int) -> Any:
        state = self._state
        with inside(self._scope_of(str(iteration))):
            for step in self._plan.steps:
                state = await step.take(self._cycle(state, iteration))
        return state

    async def _measure_first(self) -> None:
        await self._begin_rule(afresh=True)
        await self._measure()

    async def _begin_rule(self, *, afresh: bool) -> None:
        with inside(self._scope_of_rule()):
            self._rule = await self._rule._begin(afresh)

    async def _measure(self) -> None:
        with inside(self._scope_of_rule()):
            self._reading = await self._rule._read(self._state, self._iterations)

    def _scope_of(self, *names: str) -> Scope:
        return self._scope.beneath(self._plan.name, *names)

    def _scope_of_rule(self) -> Scope:
        # The stages of a user's measure must not be taken for those of the measure before.
        is_users = isinstance(self._rule, Measure)
        return self._scope_of(f"after {self._iterations}") if is_users else self._scope_of()

    def _cycle(self, state: Any, iteration: int) -> Cycle[Any]:
        return Cycle(state, iteration, self._reading.feedback, self._reading.remaining, self._usage)

    @property
    def _owner(self) -> str:
        return f"the loop {self._plan.name!r}"

    @property
    def _budget(self) -> Budget:
        return Budget(self._plan.token_budget)

    @property
    def _wall_clock(self) -> float:
        return self._plan.wall_clock or math.inf

    @property
    def _is_at_ceiling(self) -> bool:
        return self._iterations >= (self._plan.max_iterations or self._rule._ceiling)

    @property
    def _usage(self) -> Usage:
        return self._meter.spent.usage

    @property
    def _seconds(self) -> float:
        return trio.current_time() - self._origin
