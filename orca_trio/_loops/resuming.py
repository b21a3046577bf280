"""One run of a loop that has a store.

It first decides whether it carries on with what was saved, or starts afresh. It starts afresh if
there is an objection to the saved work, as there might be to a stage's; if it had converged, and
there is work to do again; or if a guard still stops it, and the repository has moved on since.

It then saves each finished cycle. A cycle that was cut short is finished before anything is
measured, from the reading that it began with, so that its agents are asked the same and can be
resumed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
import trio

from .._conversation.records import DoneAgain, StopReason, current_reporter
from .._conversation.signal import AbortSignal
from .._flows.inputs import Inputs
from .._flows.meter import open_meter
from .._flows.results import as_result, or_halt
from .._flows.runs import Journal, hold_up, keeping_turns
from .._flows.scopes import Scope
from .._flows.work import Tracking, Work, tracking_with
from .._stores.store import StateStore
from .._values.ambient import resolve_directory
from .._values.outcomes import Usage
from .bookmark import Bookmark, LoopProgress
from .engine import Engine, LoopOutcome
from .plan import Cycle, LoopPlan
from .rules import Measure, Rule, _Times
from .stuck import Standstill

_STOPPED_BY_A_GUARD = ("ceiling", "timeout", "budget_exhausted", "cancelled")


class SavedEngine(Engine):
    """Runs a plan once, from where an earlier run stopped."""

    _work: Work
    _bookmark: Bookmark

    def __init__(
        self,
        plan: LoopPlan,
        rule: Rule,
        signal: AbortSignal,
        on_cycle: Callable[[Cycle[Any]], object] | None,
        store: StateStore[Any],
        is_the_flows: bool,
    ) -> None:
        super().__init__(plan, rule, signal, on_cycle)
        self._store, self._is_the_flows = store, is_the_flows
        self._initial: Any = None
        self._converged_with: Usage | None = None
        """What it had used, while it is in doubt whether a loop that had converged still has."""
        self._cycle_turns: Journal | None = None

    async def _run(self, initial: Any) -> LoopOutcome[Any]:
        self._initial = initial
        async with tracking_with(self._store, self._scope.tracking) as tracking:
            await self._find_place(tracking)
            async with self._work:
                await self._carry_on_or_start()
                stopped = await self._cycles()
                # The tokens and the time are both saved whatever else has failed.
                saves = [
                    await as_result(self._meter.save()),
                    await as_result(self._save_ending(stopped.ok())),
                ]
        reason = or_halt(stopped)
        # Once it is rerun under the same guard, the work around it may as well start afresh.
        if reason in _STOPPED_BY_A_GUARD and self._cycle_turns is not None:
            hold_up()
        for saved in saves:
            or_halt(saved)
        return self._outcome(reason)

    async def _find_place(self, tracking: Tracking) -> None:
        plan, scope, directory = self._plan, self._scope, resolve_directory()
        inputs, types = Inputs.of(plan.inputs, [self._initial]), None
        if self._is_the_flows:
            # Only a store that is given says that a second run is meant to carry on with the first.
            if (run := scope.count((plan.name, inputs.exact, directory))) > 1:
                inputs.add(str(run))
            types = [plan.state_type, self._store._state_type, type(self._initial), Any]
        self._work = Work(self._store, tracking, scope.work, inputs, directory)
        self._bookmark = Bookmark(self._work, scope, types)
        await self._bookmark.find(plan.name)

    async def _carry_on_or_start(self) -> None:
        saved = self._bookmark.saved
        reason = await self._objection(saved)
        if reason is None:
            await self._load(saved or LoopProgress())
            is_a_new_round = saved is not None and saved.round != self._scope.round
            was_stopped = saved is not None and saved.stop_reason not in (None, "converged")
            if is_a_new_round and was_stopped and self._is_held_by_guard:
                reason = "a guard had stopped it, and the repository has moved on since"
        if reason is not None:
            await self._start_afresh(reason)
            await self._open_meter(afresh=True)

    async def _objection(self, saved: LoopProgress | None) -> str | None:
        if saved is None:
            return "its inputs have changed" if self._bookmark.follows_another else None
        if saved.basis is None:
            return None if self._work.trusts_names else "work before it was done again"
        if (reason := await self._work.objection(saved.basis)) is None:
            self._work.reuse(saved.basis)
        return reason

    async def _load(self, saved: LoopProgress) -> None:
        self._state = await self._bookmark.load_state(self._initial)
        self._iterations = saved.iterations
        self._origin -= saved.seconds
        if saved.stop_reason == "converged" and not self._may_have_a_higher_goal(saved):
            self._converged_with = saved.usage or Usage()
        await self._open_meter(afresh=self._converged_with is not None)

    def _may_have_a_higher_goal(self, saved: LoopProgress) -> bool:
        """Whether work that is left after it had converged would be more of the same work."""
        of_the_state = isinstance(self._rule, Measure) and self._state is not None
        return isinstance(self._rule, _Times) or (of_the_state and saved.round == self._scope.round)

    async def _open_meter(self, *, afresh: bool) -> None:
        key, epoch = self._scope.key("loop-usage", self._bookmark.name), self._work.token
        self._meter = await open_meter(
            self._owner, self._budget, self._store, key, epoch, afresh=afresh
        )

    async def _start_afresh(self, reason: str) -> None:
        current_reporter().report(DoneAgain(self._plan.name, reason))
        self._work.repeat(None)
        self._state, self._iterations, self._origin = self._initial, 0, trio.current_time()
        await self._bookmark.start_afresh()

    async def _measure_first(self) -> None:
        saved = self._bookmark.saved or LoopProgress()
        self._detector.standstill = saved.standstill or Standstill()
        has_begun = saved.iterations > 0 or saved.unfinished is not None or saved.seconds > 0
        await self._begin_rule(afresh=not has_begun or self._converged_with is not None)
        if saved.unfinished is not None and not self._is_held_by_guard:
            self._reading = saved.unfinished
            return
        await self._measure()
        if self._converged_with is not None and self._reading.remaining > 0:
            self._converged_with = None
            await self._start_afresh("it had converged, and there is work to do again")
            self._meter.move_to(self._work.token)
            if isinstance(self._rule, Measure):
                await self._measure()

    async def _take_steps(self, iteration: int) -> Any:
        # A count is as true in the middle of a cycle as before it, so it saves itself this write.
        if not isinstance(self._rule, _Times) or self._bookmark.saved is None:
            await self._bookmark.save(
                unfinished=None if isinstance(self._rule, _Times) else self._reading,
                stop_reason=None,
                standstill=self._detector.standstill,
            )
        async with keeping_turns(self._work, self._key_of_turns(str(iteration))) as turns:
            self._cycle_turns = turns
            state = await super()._take_steps(iteration)
            await self._bookmark.save_cycle(state, self._seconds, self._detector.standstill)
            turns.is_cut_short = False
        return state

    async def _measure(self) -> None:
        async with keeping_turns(
            self._work, self._key_of_turns(f"after {self._iterations}")
        ) as turns:
            await super()._measure()
            turns.is_cut_short = False

    async def _save_ending(self, reason: StopReason | None) -> None:
        changes: dict[str, object] = {"seconds": self._seconds, "stop_reason": reason}
        if self._converged_with is not None and reason != "converged":
            return  # its first measure never finished, so nothing new is known
        if reason == "converged":
            changes |= {"usage": self._usage, "unfinished": None}
        elif self._cycle_turns is not None and not self._cycle_turns.is_cut_short:
            changes["unfinished"] = None
        await self._bookmark.save(standstill=None, **changes)

    def _key_of_turns(self, part: str) -> str:
        return self._scope.key("run", self._bookmark.name, part)

    def _scope_of(self, *names: str) -> Scope:
        scope = self._scope.beneath(self._bookmark.name, *names, work=self._work)
        # A rule of ours keeps what it must remember beside the loop.
        return scope if names else msgspec.structs.replace(scope, store=self._store)

    @property
    def _is_held_by_guard(self) -> bool:
        is_spent = self._meter.exhausted is not None or self._seconds >= self._wall_clock
        return is_spent or self._is_at_ceiling

    @property
    def _usage(self) -> Usage:
        spent = self._meter.spent.usage
        return spent if self._converged_with is None else self._converged_with + spent
