"""What the state machine's rules stand on: backends, runs, time, and a check after each step."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import ClassVar

import trio
from hypothesis.errors import InvalidArgument

from ..._conversation.backend import Backend
from ..._conversation.options import Limits
from .._checks.conduct import text_in
from .._checks.scenario import Kind, MakeBackend, Scenario, require, with_processes
from .._checks.spy import Leaks, Spy
from .._checks.watchdog import tasks_below
from .invariants import check_invariants
from .stepping import TrioMachine
from .subject import TIMEOUTS, Ownership, Subject

EVENT_BYTES = 100_000
_PATIENCE_SECONDS = 60
_OUTSIDE_WAITS = frozenset({"wait_readable", "wait_writable", "wait_kevent", "to_thread_run_sync"})


class Rig(TrioMachine):
    """Has no rules of its own."""

    make_backend: ClassVar[MakeBackend]
    real_processes: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[Subject] = []
        self._spies: dict[Kind, Spy] = {}
        self._leaks = Leaks(processes=self.real_processes)
        self._leaks.take_stock()
        self._ticks_per_step: int | None = None
        self._sound = True
        if self.real_processes:
            self.clock.rate = 1  # the graces given to a process must really pass

    @property
    def run(self) -> Subject:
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

    def scenario_for(self, kind: Kind) -> Scenario | None:
        """What a run of this kind is held to."""
        return with_processes(kind) if self.real_processes else Scenario(kind)

    def open_backend(self, kind: Kind) -> AbstractAsyncContextManager[Backend]:
        """The block of the backend that serves runs of this kind."""
        return type(self).make_backend(self.scenario_for(kind) or Scenario(kind))

    def teardown(self) -> None:
        try:
            if self._sound and self._running and self.runs:
                self._finish()
        except BaseException:
            self._sound = False
            raise
        finally:
            self._close()

    def wait_for_the_agent(self) -> None:
        """Let the newest run answer, fail or stall. In memory, only the clock can hold it up."""
        run = self.run
        if self.real_processes and not self.wait_until(lambda: _has_acted(run), _PATIENCE_SECONDS):
            self._sound = False
            raise AssertionError(f"{run.name} hangs, after {run.journal.events[-3:]!r:.300}")
        self._rest()

    def _start(self, kind: Kind, by: Ownership, twist: str | None) -> None:
        spy = self._spies.get(kind) or self._spy_for(kind)
        name = f"run {len(self.runs) + 1}"
        limits = Limits(event_bytes=1 if twist == "event limit of one byte" else EVENT_BYTES)
        run = Subject(name, self.scenario_for(kind), spy.journals[name], self.nursery, limits)
        if twist == "signal already aborted":
            run.aborted_before_start = True
            run.note_request("early")
            run.controller.abort("early")
        self.nursery.start_soon(run.own, spy, by)
        while run.journal.conversation is None:
            require(not run.owner.done, f"starting a run raised {run.owner_raised!r}")
            self.tick()
        self.runs.append(run)
        self.step()

    def _spy_for(self, kind: Kind) -> Spy:
        async def hold() -> None:
            async with self.open_backend(kind) as backend:
                self._spies[kind] = self._leaks.spy_on(backend)
                await trio.sleep_forever()

        self.settle()
        with self._leaks.excusing():
            self.nursery.start_soon(hold)
            self._sound = False
            self._refuse_the_outside_world()
            opened = self.wait_until(lambda: kind in self._spies, self._patience)
            require(opened, "make_backend's block does not open")
            self._sound = True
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
        self._sound = False
        self._refuse_the_outside_world()
        if self.real_processes and not self.wait_until(self._none_is_stopping, _PATIENCE_SECONDS):
            raise AssertionError("a run that should stop is still going; does it shield its work?")
        self._check(at_rest=True)

    def _none_is_stopping(self) -> bool:
        for run in self.runs:
            run.note_rest()
        return all(run.conversation.outcome or not run.stopping for run in self.runs)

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
        self._sound = False
        for run in self.runs:
            check_invariants(run, at_rest=at_rest)
        self._sound = True

    def _finish(self) -> None:
        """Every example ends with the owners cancelled, and then one late call of each kind."""
        self._rest()
        for run in self.runs:
            run.end_owner("cancelled")
        self._pass(0 if self.real_processes else 2 * TIMEOUTS.cleanup + 1)
        for run in self.runs:
            run.cancel("late")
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
            if self._sound:  # otherwise it only follows from the failure that is being reported
                raise
        finally:
            if self.clock.rate:
                self._leaks.kill_marked()


def _has_acted(run: Subject) -> bool:
    if run.scenario is not None and run.scenario.kind == "stall":
        ended = run.conversation.outcome is not None
        return ended or text_in(run.journal.events) == run.scenario.text
    return run.conversation.outcome is not None


def _waits_on_the_outside(task: trio.lowlevel.Task) -> bool:
    return any(frame.f_code.co_name in _OUTSIDE_WAITS for frame, _ in task.iter_await_frames())
