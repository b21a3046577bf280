"""Opens a backend for each scenario of an example, starts runs on them, and ends it all.

What a run leaves behind in a transport shows only in the next. So an example ends with two more
runs where the newest was, and a cold one to compare with. Then all the owners are cancelled, and
leaks are looked for.
"""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

import attrs
import trio

from ..._conversation.backend import Backend
from ..._conversation.options import Limits
from ..._process.pipes import read_cutter
from .._checks.scenario import MakeBackend, Scenario, require
from .._checks.spy import LeakFinder, Spy
from . import draws, requests
from .pacing import PacedMachine, deferring_failure
from .tracked_run import TIMEOUTS, Ownership, TrackedRun
from .venues import Venue, VenueKind

_MOST_REQUESTS_IN_A_RUN = 10
_TICKS_FOR_A_CHARACTER = 20


@attrs.frozen(eq=False)
class BackendUnderTest:
    """A backend that acts out one scenario, and what all its runs have in common."""

    scenario: Scenario
    spy: Spy
    options: dict[str, Any]
    cold: Venue
    runs: list[TrackedRun] = attrs.Factory(list)


class BackendsMachine(PacedMachine):
    """All that the rules stand on."""

    make_backend: ClassVar[MakeBackend]
    further: ClassVar[tuple[str, ...]] = ()
    """The further kinds of scenario that the factory acts out."""
    limits: ClassVar[Limits] = Limits(retries=0)

    def __init__(self) -> None:
        super().__init__()
        self._backends: dict[tuple[Scenario, bool], BackendUnderTest] = {}
        self._homes: dict[TrackedRun, tuple[BackendUnderTest, Venue]] = {}
        self._leaks = LeakFinder(processes=self.real_processes)
        self._leaks.take_stock()

    @property
    def run(self) -> TrackedRun:
        """The one that rules act on."""
        return self.runs[-1]

    def held_to(self, scenario: Scenario) -> Scenario | None:
        """What a run on that scenario's backend is judged by."""
        return scenario

    def open_backend(self, scenario: Scenario) -> AbstractAsyncContextManager[Backend]:
        """The block of the backend that acts the scenario out."""
        return type(self).make_backend(scenario)

    def teardown(self) -> None:
        try:
            self._end_the_example()
        finally:
            self._close()
        if (failure := self.deferred_failure) is not None:
            # Hypothesis tells faults apart by their place and context, so neither may vary.
            failure.__context__ = None
            raise failure.with_traceback(None) from failure.__cause__

    def _backend_for(self, scenario: Scenario, approvals: bool) -> BackendUnderTest:
        if (tested := self._backends.get((scenario, approvals))) is not None:
            return tested
        spies: list[Spy] = []

        async def hold() -> None:
            async with self.open_backend(scenario) as backend:
                spies.append(self._leaks.spy_on(backend))
                await trio.sleep_forever()

        self._most_ticks += _TICKS_FOR_A_CHARACTER * len(scenario.text)
        with self._reporting():
            self.settle()
            with self._leaks.excusing():
                self.nursery.start_soon(hold)
                self._refuse_the_outside_world()
                opened = self.wait_until(lambda: spies, self.patience * self.real_processes)
                require(opened, "make_backend's block does not open")
        options = _handlers_for(scenario, spies[0], approvals=approvals)
        fixed = {name: options[name] for name in options.keys() - {"on_question"}}
        self.venues.append(cold := Venue("cold", self.nursery, fixed, spies[0]))
        self._backends[scenario, approvals] = tested = BackendUnderTest(
            scenario, spies[0], options, cold
        )
        return tested

    def _venue_for(self, tested: BackendUnderTest, where: VenueKind) -> Venue:
        """An open one, which is free to take a run."""
        if where == "cold":
            return tested.cold
        around = self._venue_for(tested, "warm") if where == "warm session" else tested.cold
        venue = around.inside(where)
        self._go_on_until(lambda: venue.backend or venue.has_ended)
        if venue.is_session and venue.runs:
            self._stop(venue.runs[-1])
        self._check(at_rest=False)
        return venue

    def _start(
        self,
        tested: BackendUnderTest,
        where: VenueKind,
        by: Ownership,
        special_case: str | None = None,
    ) -> None:
        venue, spy = self._venue_for(tested, where), tested.spy
        name, limits = f"run {len(self.runs) + 1}", self.limits
        if special_case == "event limit of one byte" and not venue.is_session:
            limits = attrs.evolve(limits, event_bytes=1)
        run = TrackedRun(
            name, self.held_to(tested.scenario), spy.traces[name], self.nursery, limits
        )
        run.steers = spy.steers and "resume" in spy.supports
        run.options, run.peers, run.where = tested.options, tested.runs, where
        run.follows = venue.runs[-1] if venue.runs and where != "cold" else None
        run.earlier_turns = list(venue.runs) if venue.is_session else []
        if special_case == "signal already aborted":
            run.aborted_before_start = True
            run.note_request("early")
            run.controller.abort("early")
        self.nursery.start_soon(self._own, run, venue, by)
        with self._reporting():
            while run.trace.conversation is None:
                require(not run.owner.done, f"starting a run raised {run.owner_raised!r}")
                self.tick()
        for runs in (self.runs, venue.runs, tested.runs):
            runs.append(run)
        self._homes[run] = tested, venue
        run.keep_transcript()

    def _start_after_the_newest(self) -> None:
        tested, venue = self._homes[self.run]
        self._stop(self.run)
        self._start(tested, venue.where, "block")

    async def _own(self, run: TrackedRun, venue: Venue, by: Ownership) -> None:
        assert venue.backend is not None
        if self._cuts is not None:  # the run's transport inherits this task's context
            read_cutter.set(draws.cutter(self._cuts))
        await run.own(venue.backend, by)

    def _stop(self, run: TrackedRun) -> None:
        """Cancel it unless it is over, and go on at the first tick at which it is."""
        if run.conversation.outcome is None:
            run.cancel_nowait()
            if not self._go_on_until(lambda: run.conversation.outcome):
                with self._reporting():
                    raise AssertionError(f"{run.name} does not stop; does it shield its work?")

    # The end of an example

    @deferring_failure
    def _end_the_example(self) -> None:
        if not self._has_failed and self._running and self.runs:
            with self._reporting():
                self._look_for_leftovers()
                self._finish()

    def _look_for_leftovers(self) -> None:
        if self.run.scenario is None:
            return
        tested, venue = self._homes[self.run]
        if venue.where != "cold" and not venue.ending.is_set():
            self._start_after_the_newest()
            self._let_it_finish()
            self._start_after_the_newest()
        self._let_it_finish()
        if len(tested.runs) > 1 and tested.scenario.kind != "stall":
            self._start(tested, "cold", "block")
            self._let_it_finish()

    def _let_it_finish(self) -> None:
        for _ in range(_MOST_REQUESTS_IN_A_RUN):
            self._wait_for_the_agent(self.run, "all that comes")
            self._rest()
            if not self.run.requests.waiting:
                return
            self.run.requests.answer(allow=True)

    def _finish(self) -> None:
        """Cancel the owners, leave the blocks, and then make one late call of each kind."""
        self._rest()
        for run in self.runs:
            run.end_owner("cancelled")
        for venue in self.venues:
            for block in venue.inner:
                block.end()
        self._pass(0 if self.real_processes else 4 * TIMEOUTS.cleanup + 1)
        for run in self.runs:
            run.cancel("late")
            run.send()
            run.await_result()
            run.read_events(batches=False)
        self._rest()
        for run in self.runs:
            for listener in run.listeners:
                listener.scope.cancel()
        # A factory's server may need a moment to notice that its client has left.
        self.wait_until(lambda: not self._leaks.new_tasks(), self.real_processes * 2)
        require(not self._leaks.new_tasks(), f"it leaks a task: {self._leaks.new_tasks()}")
        if self.real_processes:
            self._leaks.require_no_process()

    def _close(self) -> None:
        try:
            super().teardown()
        except Exception:
            if not self._has_failed:  # otherwise it only follows from what is being reported
                raise
        finally:
            if self.clock.rate:
                self._leaks.kill_marked()


def _handlers_for(scenario: Scenario, backend: Backend, *, approvals: bool) -> dict[str, Any]:
    """The options through which the agent's requests reach the machine, as far as supported."""
    offers = {
        "on_approval": approvals and requests.on_approval,
        "on_question": scenario.kind == "question" and requests.on_question,
        "tools": scenario.kind == "python_tool" and [requests.count_orcas],
    }
    return {name: value for name, value in offers.items() if value and name in backend.supports}
