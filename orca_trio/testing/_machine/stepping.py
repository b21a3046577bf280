"""Lets synchronous Hypothesis rules step a Trio run, which is a guest on their own thread.

In guest mode Trio hands each round of its scheduler to the host as a callback. Here those wait in
a queue, and a *tick* calls one. So no task runs between ticks, and a rule may then call synchronous
Trio code. A helper task counts the rounds in which every other task is blocked, which is how
`settle` knows when to stop.
"""

from __future__ import annotations

import queue
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio
import trio.testing
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize

from ..._tasks import open_plain_nursery
from .._checks.watchdog import abandon_run

_MOST_TICKS = 20_000
_TICKS_WATCHED_CLOSELY = 200
_MOST_STOPS = 500
_POLL_SECONDS = 0.002


class TrioMachine(RuleBasedStateMachine):
    """A Hypothesis state machine with a Trio run inside, for stateful tests of Trio code.

    Rules are plain functions. They start tasks in `nursery` and call synchronous Trio code, and
    then let the tasks run with `settle`, `tick` or `advance`, which raise whatever crashes a task.
    The clock moves only when it is told to, so a failure replays and shrinks.

    Example:
        class SleeperMachine(TrioMachine):
            @rule()
            def sleep_and_wake(self) -> None:
                self.nursery.start_soon(trio.sleep, 60)
                self.advance(61)
                assert not self.nursery.child_tasks
    """

    nursery: trio.Nursery
    """Where rules start tasks. It is cancelled at the end of each example."""

    def __init__(self) -> None:
        super().__init__()
        self.clock = trio.testing.MockClock()
        """The run's clock."""
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._exits: list[Any] = []
        self._running = True
        self._idle_rounds = 0
        self._most_ticks = _MOST_TICKS
        self.seed_scheduler(0)
        trio.lowlevel.start_guest_run(
            self._main,
            run_sync_soon_threadsafe=self._work.put,
            done_callback=self._exits.append,
            host_uses_signal_set_wakeup_fd=True,
            clock=self.clock,
        )
        self.settle()

    @initialize(seed=st.integers(0, 2**16))
    def seed_scheduler(self, seed: int) -> None:
        """Makes the order in which Trio runs tasks, and `random`, a part of the example."""
        # `st.random_module` seeds both as well, but its step cannot be pasted into a test.
        trio._core._run._r.seed(seed)
        random.seed(seed)

    def tick(self) -> None:
        """Give each task that is ready one step. Races live between ticks."""
        if self._running:
            self._work.get()()
        if self._exits:
            self._running = False
            self._exits.pop().unwrap()

    def settle(self) -> None:
        """Run until every task is blocked.

        Raises:
            AssertionError: If a task spins and never blocks.
        """
        self._settle_until(lambda: False)

    def _settle_until(self, condition: Callable[[], object]) -> None:
        # The first round may have been decided before the caller's latest action.
        target = self._idle_rounds + 2
        next_look = 0
        for ticks in range(self._most_ticks):
            if self._idle_rounds >= target or not self._running:
                return
            if ticks >= next_look:
                if condition():
                    return
                # A condition may read all that has happened, which is too slow for every tick of
                # a long stream.
                next_look = ticks if ticks < _TICKS_WATCHED_CLOSELY else ticks + ticks // 4
            self.tick()
        raise AssertionError("a task spins and never blocks; does it swallow trio.Cancelled?")

    def advance(self, seconds: float) -> None:
        """Move the clock on, stopping to settle at each deadline on the way."""
        self.settle()
        end = self.clock.current_time() + seconds
        for _ in range(_MOST_STOPS):
            if not self._running:
                return
            gap = trio.lowlevel.current_statistics().seconds_to_next_deadline
            if self.clock.current_time() + gap >= end:
                break
            self.clock.jump(max(gap, 1e-9))
            self.settle()
        self.clock.jump(max(0, end - self.clock.current_time()))
        self.settle()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Keep settling in real time, for what processes and threads do.

        Args:
            condition: What to wait for. It is called whenever every task is blocked.
            seconds: How long to wait at most.

        Returns:
            False if the time ran out.
        """
        deadline = time.monotonic() + seconds
        self.settle()
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
            self.settle()
        return True

    def teardown(self) -> None:
        """Cancel every task. One that will not end is abandoned, and fails the test."""
        if not self._running:
            return
        try:
            self.nursery.cancel_scope.cancel()
            if not self._wind_down():
                names = sorted(task.name for task in self.nursery.child_tasks)
                raise AssertionError(f"these tasks did not end when cancelled: {names}")
        finally:
            if self._running:
                self._abandon()

    def _wind_down(self) -> bool:
        self.settle()
        if self.clock.rate:
            return self.wait_until(lambda: not self._running, 30)
        self.advance(3600)
        return self.wait_until(lambda: not self._running, 0.1)

    def _abandon(self) -> None:
        abandon_run()
        with suppress(trio.TrioInternalError):
            while self._running:
                self.tick()

    async def _main(self) -> None:
        async with open_plain_nursery() as outer:
            outer.start_soon(self._count_idle_rounds, counting := trio.CancelScope(shield=True))
            try:
                async with open_plain_nursery() as self.nursery:
                    await trio.sleep_forever()
            finally:
                counting.cancel()

    async def _count_idle_rounds(self, scope: trio.CancelScope) -> None:
        # While this waits, Trio never sleeps for I/O, and so a tick never blocks.
        with scope:
            while True:
                await trio.testing.wait_all_tasks_blocked()
                self._idle_rounds += 1
