"""The state machine: all that a program can do to a conversation, in any order.

The machine holds some runs, each on a backend that acts out one scenario. A rule does one thing to
the newest run: it cancels it, ends its owner, adds a waiter or a reader, sends a message, or moves
the clock. The tasks then run, either until all are blocked, which is called being *at rest*, or for
a set number of ticks, so that the next rule races with this one. After that, every run is checked
against `invariants`. Each example ends by cancelling all the owners, and looking for leaks.
"""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import ClassVar, get_args

import trio
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import initialize, rule

from ..._conversation.backend import Backend
from ..._conversation.options import Limits
from .._checks.conduct import text_in
from .._checks.scenario import KINDS, MakeBackend, Scenario, ScenarioKind, require, with_processes
from .._checks.spy import LeakFinder, Spy
from .._checks.watchdog import tasks_below
from . import strategies
from .invariants import check_invariants
from .stepping import TrioMachine
from .tracked_run import TIMEOUTS, Caller, OwnerEnd, Ownership, TrackedRun

__all__ = ["TrioMachine", "backend_machine", "strategies"]

EVENT_BYTES = 100_000
_PATIENCE_SECONDS = 60
_OUTSIDE_WAITS = frozenset({"wait_readable", "wait_writable", "wait_kevent", "to_thread_run_sync"})

_reasons = st.sampled_from([None, "first", "second"])
_kinds = st.sampled_from(("stall", *KINDS))  # a run that lasts has more to show
_ownerships = st.sampled_from(get_args(Ownership))
_special_cases = st.sampled_from([None] * 8 + ["signal already aborted", "event limit of one byte"])


def backend_machine(
    make_backend: MakeBackend, *, real_processes: bool = False
) -> type[TrioMachine]:
    """Make a Hypothesis stateful test of a backend, which may be a `Wrapper` around another.

    The machine starts runs, cancels them in every way, ends their owners, sends Ctrl-C to the
    driver, adds and removes waiters and readers, sends messages, and moves the clock past each
    timeout. After each step it checks the rules of a conversation, and the backend's conduct.

    It runs on the test's own thread, so use it in a synchronous test. Run `check_backend` first:
    only that survives an adapter which blocks the event loop for good.

    Args:
        make_backend: As for `check_backend`.
        real_processes: Set this for an adapter that uses processes, sockets or threads, which is
            refused otherwise. The machine then waits in real time, so a race may not replay.
            Without it, the machine decides every tick and second, so a failure shrinks.

    Returns:
        A class to give to `run_state_machine_as_test`, which raises `AssertionError` naming the
        first rule that is broken.

    Example:
        def test_my_backend() -> None:
            run_state_machine_as_test(backend_machine(make_backend))
    """
    namespace = {"make_backend": staticmethod(make_backend), "real_processes": real_processes}
    return type("BackendMachine", (ConversationMachine,), namespace)


class ConversationMachine(TrioMachine):
    """Rules act on the newest run; earlier ones go on, and all are checked after each step."""

    make_backend: ClassVar[MakeBackend]
    real_processes: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[TrackedRun] = []
        self._spies: dict[ScenarioKind, Spy] = {}
        self._leaks = LeakFinder(processes=self.real_processes)
        self._leaks.take_stock()
        self._ticks_per_step: int | None = None
        self._passing = True
        """False from the start of a check until it passes, so that teardown adds no error."""
        if self.real_processes:
            self.clock.rate = 1  # the graces given to a process must really pass

    # The rules

    @initialize(ticks_per_step=st.sampled_from([None, None, 0, 1, 2]), kind=_kinds, by=_ownerships)
    def begin(self, ticks_per_step: int | None, kind: ScenarioKind, by: Ownership) -> None:
        """With a number of ticks, each step comes before the last has had its full effect."""
        self._ticks_per_step = ticks_per_step
        self._start(kind, by, None)

    @rule(kind=_kinds, by=_ownerships, special_case=_special_cases)
    def start(self, kind: ScenarioKind, by: Ownership, special_case: str | None) -> None:
        self._start(kind, by, special_case)

    @rule()
    def turn_to_the_oldest_run(self) -> None:
        self.runs.append(self.runs.pop(0))

    @rule(reason=_reasons, how=st.sampled_from(["cancel", "cancel_nowait", "signal="]))
    def cancel(self, reason: str | None, how: str) -> None:
        run = self.run
        if how == "cancel":
            run.cancel(reason)
        else:
            run.note_request(reason)
            (run.controller.abort if how == "signal=" else run.conversation.cancel_nowait)(reason)
        self.step()

    @rule(how=st.sampled_from(get_args(OwnerEnd)))
    def end_owner(self, how: OwnerEnd) -> None:
        self.run.end_owner(how)
        self.step()

    @rule()
    def ctrl_c_in_the_driver(self) -> None:
        if self.run.trace.driving:
            self.run.trace.ctrl_c.cancel()
        self.step()

    @rule()
    def await_result(self) -> None:
        self.run.await_result()
        self.step()

    @rule(batches=st.booleans())
    def read_events(self, batches: bool) -> None:
        self.run.read_events(batches=batches)
        self.step()

    @rule(times=st.integers(1, 2))
    def send(self, times: int) -> None:
        for _ in range(times):
            self.run.send()
        self.step()

    @rule(how=st.sampled_from(["wait", "scope"]))
    def listen_to_the_signal(self, how: str) -> None:
        self.run.listen(in_scope=how == "scope")
        self.step()

    @rule(who=st.sampled_from(["waiters", "cancellers", "readers", "senders"]))
    def give_up(self, who: str) -> None:
        """Cancel one such task; if it has yet to start, it makes its call in a cancelled scope."""
        callers: list[Caller] = getattr(self.run, who)
        if callers:
            callers[-1].scope.cancel()
        self.step()

    @rule(seconds=st.sampled_from([1, 60, 600]))
    def let_time_pass(self, seconds: float) -> None:
        self._pass(seconds)

    @rule(timeout=st.sampled_from(["cleanup", "startup", "idle", "total"]))
    def jump_past(self, timeout: str) -> None:
        self._pass(getattr(TIMEOUTS, timeout) + 1)

    @rule()
    def let_the_agent_work(self) -> None:
        self.wait_for_the_agent()

    # What the rules stand on

    @property
    def run(self) -> TrackedRun:
        """The one that rules act on."""
        return self.runs[-1]

    def step(self) -> None:
        """Let an action take effect, and check the rules."""
        if self._ticks_per_step is None:
            self._rest()
            return
        for _ in range(self._ticks_per_step):
            self.tick()
        self._check(at_rest=False)

    def scenario_for(self, kind: ScenarioKind) -> Scenario | None:
        """What a run of this kind is held to."""
        return with_processes(kind) if self.real_processes else Scenario(kind)

    def open_backend(self, kind: ScenarioKind) -> AbstractAsyncContextManager[Backend]:
        """The block of the backend that serves runs of this kind."""
        return type(self).make_backend(self.scenario_for(kind) or Scenario(kind))

    def teardown(self) -> None:
        try:
            if self._passing and self._running and self.runs:
                self._finish()
        except BaseException:
            self._passing = False
            raise
        finally:
            self._close()

    def wait_for_the_agent(self) -> None:
        """Let the newest run answer, fail or stall. In memory, only the clock can hold it up."""
        run = self.run
        if self.real_processes and not self.wait_until(lambda: _has_acted(run), _PATIENCE_SECONDS):
            self._passing = False
            raise AssertionError(f"{run.name} hangs, after {run.trace.events[-3:]!r:.300}")
        self._rest()

    def _start(self, kind: ScenarioKind, by: Ownership, special_case: str | None) -> None:
        spy = self._spies.get(kind) or self._spy_for(kind)
        name = f"run {len(self.runs) + 1}"
        limits = Limits(event_bytes=1 if special_case == "event limit of one byte" else EVENT_BYTES)
        run = TrackedRun(name, self.scenario_for(kind), spy.traces[name], self.nursery, limits)
        run.steers = spy.steers and "resume" in spy.supports
        if special_case == "signal already aborted":
            run.aborted_before_start = True
            run.note_request("early")
            run.controller.abort("early")
        self.nursery.start_soon(run.own, spy, by)
        while run.trace.conversation is None:
            require(not run.owner.done, f"starting a run raised {run.owner_raised!r}")
            self.tick()
        self.runs.append(run)
        self.step()

    def _spy_for(self, kind: ScenarioKind) -> Spy:
        async def hold() -> None:
            async with self.open_backend(kind) as backend:
                self._spies[kind] = self._leaks.spy_on(backend)
                await trio.sleep_forever()

        self.settle()
        with self._leaks.excusing():
            self.nursery.start_soon(hold)
            self._passing = False
            self._refuse_the_outside_world()
            opened = self.wait_until(lambda: kind in self._spies, self._patience)
            require(opened, "make_backend's block does not open")
            self._passing = True
        return self._spies[kind]

    @property
    def _patience(self) -> float:
        return _PATIENCE_SECONDS if self.real_processes else 0

    def _pass(self, seconds: float) -> None:
        self._rest()
        if self.real_processes:
            # One jump: a process that is told to stop needs real time, not a racing clock.
            self.clock.jump(seconds)
        else:
            self._advance_by_deadlines(seconds)
        self._rest()

    def _advance_by_deadlines(self, seconds: float) -> None:
        # Resting at each of the model's deadlines tells it when a run should have begun to stop.
        end = self.clock.current_time() + seconds
        while (now := self.clock.current_time()) < end:
            deadlines = (each for run in self.runs for each in run.deadlines().values())
            self.advance(min([end, *(each for each in deadlines if each > now)]) - now)
            self._check(at_rest=True)

    def _rest(self) -> None:
        self._passing = False
        self._refuse_the_outside_world()
        if self.real_processes and not self.wait_until(self._none_is_stopping, _PATIENCE_SECONDS):
            raise AssertionError("a run that should stop is still going; does it shield its work?")
        self._check(at_rest=True)

    def _none_is_stopping(self) -> bool:
        for run in self.runs:
            run.note_rest()
        return all(
            run.conversation.outcome or not (run.stopping or run.overdue) for run in self.runs
        )

    def _refuse_the_outside_world(self) -> None:
        self.settle()
        tasks = () if self.real_processes else tasks_below(self.nursery.parent_task)
        if (task := next(filter(_waits_on_the_outside, tasks), None)) is not None:
            self.clock.rate = 1  # so that what it started can be stopped
            raise InvalidArgument(
                f"the task {task.name!r} waits for a process, a socket or a thread, which a mock "
                "clock would time out at once; use backend_machine(..., real_processes=True)"
            )

    def _check(self, *, at_rest: bool) -> None:
        self._passing = False
        for run in self.runs:
            check_invariants(run, at_rest=at_rest)
        self._passing = True

    def _finish(self) -> None:
        """Every example ends with the owners cancelled, and then one late call of each kind."""
        self._rest()
        for run in self.runs:
            run.end_owner("cancelled")
        self._pass(0 if self.real_processes else 2 * TIMEOUTS.cleanup + 1)
        for run in self.runs:
            run.cancel("late")
            run.send()
            run.await_result()
            run.read_events(batches=False)
        self._rest()
        for run in self.runs:
            for listener in run.listeners:
                listener.scope.cancel()
        self.wait_until(lambda: not self._leaks.new_tasks(), min(self._patience, 1))
        require(not self._leaks.new_tasks(), f"it leaks a task: {self._leaks.new_tasks()}")
        if self.real_processes:
            self._leaks.require_no_process()

    def _close(self) -> None:
        try:
            super().teardown()
        except Exception:
            if self._passing:  # otherwise it only follows from the failure that is being reported
                raise
        finally:
            if self.clock.rate:
                self._leaks.kill_marked()


def _has_acted(run: TrackedRun) -> bool:
    if run.scenario is not None and run.scenario.kind == "stall":
        ended = run.conversation.outcome is not None or run.trace.timed_out_attempts > 0
        if run.trace.steered:
            return ended or run.scenario.text in text_in(run.trace.events)
        return ended or text_in(run.trace.events) == run.scenario.text
    return run.conversation.outcome is not None


def _waits_on_the_outside(task: trio.lowlevel.Task) -> bool:
    return any(frame.f_code.co_name in _OUTSIDE_WAITS for frame, _ in task.iter_await_frames())
