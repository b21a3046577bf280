"""How the machine lets its runs go on, and checks them as they do.

After an action the tasks run until all are blocked, which is called being *at rest*, or else for a
set number of ticks, so that the next action races with this one. Waiting for an agent means moving
the clock if it is in memory, and real time if it is a process.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, cast

import trio
from hypothesis.errors import InvalidArgument

from ..._values.events import TextDelta, ToolCall
from .._checks.conduct import text_in
from .._checks.scenario import Violation, broken
from .._checks.watchdog import tasks_below
from .invariants import check_invariants
from .stepping import TrioMachine
from .story import story_of, without_padding
from .tracked_run import TIMEOUTS, TrackedRun
from .venues import Venue

_OUTSIDE_WAITS = frozenset({"wait_readable", "wait_writable", "wait_kevent", "to_thread_run_sync"})
_MOCK_PATIENCE_SECONDS = TIMEOUTS.startup * 0.9  # so that no timeout ends a hang, and hides it
_SHARE_BEFORE_MAKING_ROOM = 0.1
_SLOW_TEXT_SECONDS = 2

Cue: TypeAlias = Literal["all that comes", "an event", "a tool call", "text"]
"""What to wait for. The wait also ends once the agent has answered, failed, stalled or asked."""
_EVENTS_FOR: dict[Cue, type | tuple[()]] = {
    "all that comes": (),
    "an event": object,
    "a tool call": ToolCall,
    "text": TextDelta,
}

ActionT = TypeVar("ActionT", bound=Callable[..., None])


def deferring_failure(action: ActionT) -> ActionT:
    """With real processes, keep a rule's failure for teardown, and skip the steps in between.

    Which step meets a fault then depends on timing. If the example ended there, Hypothesis would
    complain that it is inconsistent, instead of reporting the fault.
    """

    @functools.wraps(action)
    def deferring(machine: PacedMachine, /, *arguments: Any, **keywords: Any) -> None:
        if machine.deferred_failure is None:
            try:
                action(machine, *arguments, **keywords)
            except AssertionError as failure:
                if not machine.real_processes:
                    raise
                machine.deferred_failure = failure

    return cast(ActionT, deferring)


class PacedMachine(TrioMachine):
    """The runs and venues of one example, with no rules yet."""

    real_processes: ClassVar[bool] = False
    patience: ClassVar[float] = 120

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[TrackedRun] = []
        self.venues: list[Venue] = []
        """A cold one for each backend. The others are inside these."""
        self.deferred_failure: AssertionError | None = None
        self._cuts: str | None = None
        self._ticks_per_step: int | None = None
        self._has_failed = False
        if self.real_processes:
            self.clock.rate = 1  # the graces given to a process must really pass

    def step(self) -> None:
        """Let an action take effect, and check the rules."""
        if self._ticks_per_step is None:
            self._rest()
            return
        for _ in range(self._ticks_per_step):
            self.tick()
        self._check(at_rest=False)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Give a failure its story, and keep teardown from adding another."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, AssertionError) and not self._has_failed:
                error.args = (without_padding(str(error)),)
                error.add_note(story_of(self.runs, self._cuts if self.real_processes else None))
            self._has_failed = True
            raise

    def _check(self, *, at_rest: bool) -> None:
        with self._reporting():
            for run in self.runs:
                check_invariants(run, at_rest=at_rest)
            for venue in self._all_venues():
                if venue.error is not None:
                    where = f" by a {venue.where} block"
                    raise broken("a block opens and closes", venue.error, where) from venue.error

    def _all_venues(self) -> Iterator[Venue]:
        return (each for venue in self.venues for each in venue.and_those_inside())

    # Waiting

    def _rest(self) -> None:
        with self._reporting():
            self._refuse_the_outside_world()
            if self.real_processes and not self.wait_until(self._none_is_stopping, self.patience):
                what = "a run that should stop, or a block that should close, is still going"
                raise AssertionError(f"{what}; does it shield its work?")
        self._check(at_rest=True)

    def _none_is_stopping(self) -> bool:
        for run in self.runs:
            run.note_rest()
        return all(
            run.conversation.outcome or not (run.stopping or run.overdue) for run in self.runs
        ) and all(venue.has_ended or not venue.ending.is_set() for venue in self._all_venues())

    def _refuse_the_outside_world(self) -> None:
        self.settle()
        tasks = () if self.real_processes else tasks_below(self.nursery.parent_task)
        if (task := next(filter(_waits_on_the_outside, tasks), None)) is not None:
            self.clock.rate = 1  # so that what it started can be stopped
            raise InvalidArgument(
                f"the task {task.name!r} waits for a process, a socket or a thread, which a mock "
                "clock would time out at once; use backend_machine(..., real_processes=True)"
            )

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
            with self._reporting():
                self.advance(min([end, *(each for each in deadlines if each > now)]) - now)
            self._check(at_rest=True)

    def _go_on_until(self, condition: Callable[[], object], share: float = 1) -> bool:
        """Stop as soon as the condition holds, with no rest, as a caller would.

        Returns False if it does not hold within that share of the patience.
        """
        with self._reporting():
            self._settle_until(condition)
            if self.real_processes:
                return bool(condition()) or self.wait_until(condition, self.patience * share)
        began, patience = self.clock.current_time(), _MOCK_PATIENCE_SECONDS * share
        while not condition():
            self._rest()
            waited = self.clock.current_time() - began
            if condition() or waited >= patience:
                break
            # The strides grow, so that a fast timer cannot make this slow.
            gap = trio.lowlevel.current_statistics().seconds_to_next_deadline
            stride = min(max(gap, waited / 4), patience - waited)
            self._advance_by_deadlines(max(stride, 1e-3))
        return bool(condition())

    def _wait_for_the_agent(self, run: TrackedRun, cue: Cue) -> None:
        emitted, began = len(run.trace.events), time.monotonic()

        def is_enough() -> bool:
            if any(isinstance(each, _EVENTS_FOR[cue]) for each in run.trace.events[emitted:]):
                return True
            # An agent that is a process may take minutes over a long text, and be right to.
            is_slow = self.real_processes and time.monotonic() > began + _SLOW_TEXT_SECONDS
            return _has_acted(run) or (is_slow and run.is_long and len(run.trace.events) > emitted)

        self._make_room_for(run, is_enough)
        for _ in range(2):  # if the first wait brings events, only the second can be silent
            count = len(run.trace.events)
            has_come = self._go_on_until(is_enough)
            self._check(at_rest=False)
            if has_come:
                return
            if len(run.trace.events) == count:
                with self._reporting():
                    raise broken("a run goes on", Violation(_why_silent(run)), run.place_in_report)

    def _make_room_for(self, run: TrackedRun, is_enough: Callable[[], bool]) -> None:
        """Cancel the other runs if this one is slow, as an adapter may serve only a few at once."""
        others = [each for each in self.runs if each is not run and not each.conversation.outcome]
        if others and not self._go_on_until(is_enough, _SHARE_BEFORE_MAKING_ROOM):
            for other in others:
                other.cancel_nowait()


def _has_acted(run: TrackedRun) -> bool:
    trace = run.trace
    if run.scenario is None or run.conversation.outcome is not None:
        return True
    if run.requests.waiting or run.waits_to_try_again or trace.timed_out_attempts:
        return True
    return run.scenario.kind == "stall" and not _has_more_to_say(run, run.scenario.text)


def _has_more_to_say(run: TrackedRun, said: str) -> bool:
    text = text_in(run.trace.events)
    # A later turn may have words of its own, and then nothing tells how many are to come.
    return said not in text and (said.startswith(text) or not run.continues)


def _why_silent(run: TrackedRun) -> str:
    assert run.scenario is not None
    text, last = text_in(run.trace.events), f"{run.trace.events[-3:]!r:.300}"
    if not run.trace.events:
        return "it hangs with no event: the agent never got the prompt, or is busy with another"
    if run.scenario.kind == "stall":
        return f"it holds text back: the agent said {run.scenario.text!r}, the deltas {text!r}"
    if run.requests.all and not text:
        return f"it hangs after the caller's answer, which may not have reached the agent: {last}"
    return f"it hangs, and has missed the rest of the agent's turn, after {last}"


def _waits_on_the_outside(task: trio.lowlevel.Task) -> bool:
    return any(frame.f_code.co_name in _OUTSIDE_WAITS for frame, _ in task.iter_await_frames())
