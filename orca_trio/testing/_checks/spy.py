"""Watches a backend: all that crosses its seam, and the tasks and processes it leaves behind.

`Spy` is a wrapper around the backend under test, so its `drive` spans all that the backend does for
a turn: the backend's own wrappers, `connect`, and each attempt that reaches the adapter.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeAlias

import attrs
import psutil
import trio

from ..._conversation.backend import Backend, Wrapper
from ..._conversation.cleanups import Cleanup
from ..._conversation.conversation import Conversation
from ..._conversation.options import RunOptions
from ..._conversation.sources import BlockSource
from ..._conversation.turn import Turn
from ..._values.errors import AnyError, Result, failed_as
from ..._values.events import Event
from ..._values.outcomes import Reply
from .scenario import require
from .snooping import noting_reads
from .watchdog import all_tasks

_MARK = "ORCA_TRIO_CHECK"


Milestone: TypeAlias = Literal[
    "attempt began", "attempt failed", "wait began", "wait ended", "request began", "request ended"
]
"""What changes the timeouts, beside progress. Attempts count beneath `handles_timeouts` only."""


@attrs.frozen
class Emission:
    """One call of `emit` or `emit_all`; with no events, of `note_progress`, or a milestone."""

    time: float
    events: tuple[Event, ...]
    after_drive: bool
    after_outcome: bool
    attempt: int
    """How many times the turn had been passed to the adapter."""
    milestone: Milestone | None = None


@attrs.define(eq=False)
class CleanupRecord:
    """One function that was given to `on_cleanup`."""

    calls: int = 0
    ended_at: float | None = None
    error: BaseException | None = None


@attrs.define(eq=False)
class RunTrace:
    """What the adapter did in one run."""

    conversation: Conversation[Any] | None = None
    entered: bool = False
    attempts: int = 0
    handles_timeouts: bool = False
    """Whether the turn has gone through a wrapper that does."""
    timed_out_attempts: int = 0
    resumes: bool = False
    steered: bool = False
    """Whether a message was sent to it, after which a scenario does not say what the agent does."""
    ended_at: float | None = None
    ending: Result[Reply, AnyError] | BaseException | None = None
    """What `drive` returned, or what it or `connect` raised."""
    returned_though_cancelled: bool = False
    emissions: list[Emission] = attrs.Factory(list)
    cleanups: list[CleanupRecord] = attrs.Factory(list)
    cleanup_order: list[CleanupRecord] = attrs.Factory(list)
    ctrl_c: trio.CancelScope = attrs.Factory(trio.CancelScope)
    """Cancel this to have a KeyboardInterrupt raised in the driver's task."""
    adapter: Backend | None = None
    """The backend beneath all wrappers that the turn was last passed to."""
    adapter_options: RunOptions | None = None
    """What it was given, which wrappers may have changed."""
    attempt_endings: list[Result[Reply, AnyError]] = attrs.Factory(list)
    """What it returned each time, before any wrapper could try again."""
    options_read: set[str] | None = None
    """Make this a set to have it filled with the fields of the options that the backend reads."""
    on_events: Callable[[tuple[Event, ...]], object] | None = None
    """Called after each emit, before the adapter can go on."""

    @property
    def events(self) -> list[Event]:
        """All that it emitted."""
        return [event for emission in self.emissions for event in emission.events]

    @property
    def driving(self) -> bool:
        """Whether `drive` is running."""
        return self.entered and self.ended_at is None


class Spy(Wrapper):
    """The same backend, with a trace for each prompt."""

    _only_passes_on = True

    def __init__(self, inner: Backend, env: Mapping[str, str] | None = None) -> None:
        if not isinstance(inner, Backend) or isinstance(inner._source, BlockSource):
            raise TypeError(f"make_backend must give a backend, not warm or a session: {inner!r}")
        super().__init__(inner, env=env)
        self.traces: defaultdict[str, RunTrace] = defaultdict(RunTrace)
        self._first_prompts: dict[str, str] = {}

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        first_prompt = self._first_prompts.setdefault(turn.run_id, turn.prompt)
        trace = self.traces[first_prompt if turn.is_follow_up else turn.prompt]
        trace.entered, trace.ended_at, trace.ending = True, None, None
        trace.resumes = turn.options.resume is not None
        tap: Any = _Tap(turn, trace)
        try:
            with trace.ctrl_c:
                tapped = attrs.evolve(
                    turn, sink=tap, add_cleanup=tap.add_cleanup, pass_to=tap.pass_to, wait=tap.wait
                )
                trace.ending = reply = await super().drive(tapped)
                return reply
            raise KeyboardInterrupt
        except BaseException as error:
            trace.ending = error
            raise
        finally:
            trace.ended_at = trio.current_time()
            trace.ctrl_c = trio.CancelScope()


@attrs.frozen
class _Tap:
    """Takes the place of a `Turn`'s event sink, and its ways to add a cleanup, pass on and wait."""

    _turn: Turn[Any]
    _trace: RunTrace
    _attempt: int | None = None
    """Set for the adapter's turn, whose cleanup may emit after the next attempt is counted."""

    async def pass_to(self, backend: Backend, turn: Turn[Any]) -> Result[Reply, AnyError]:
        trace = self._trace
        trace.handles_timeouts |= getattr(backend, "handles_timeouts", False)
        is_timed = trace.handles_timeouts and not backend._is_wrapper
        if not backend._is_wrapper:
            trace.attempts += 1
            trace.adapter, trace.adapter_options = backend, turn.options
            tap: Any = _Tap(self._turn, trace, trace.attempts)
            turn = attrs.evolve(turn, sink=tap)
        if trace.options_read is not None:
            turn = attrs.evolve(turn, options=noting_reads(turn.options, trace.options_read))
        if is_timed:
            self._note((), "attempt began")
        reply = await self._turn._pass_to(backend, turn)
        if not backend._is_wrapper:
            trace.attempt_endings.append(reply)
        # This is noted at each layer, since a wrapper's next checkpoint would hide it.
        # An attempt that may be repeated is cleaned up first, and a cancel can come meanwhile.
        may_repeat = trace.handles_timeouts and getattr(reply.err(), "retryable", False)
        trace.returned_though_cancelled |= trio.current_effective_deadline() < 0 and not may_repeat
        if is_timed and reply.is_err():
            trace.timed_out_attempts += failed_as(reply, "timeout")
            self._note((), "attempt failed")
        return reply

    async def wait(self, seconds: float) -> None:
        self._note((), "wait began")
        try:
            await self._turn.wait(seconds)
        finally:
            self._note((), "wait ended")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._turn._sink, name)

    def take(self, events: Iterable[Event]) -> None:
        if batch := tuple(events):
            self._note(batch)
            self._turn.emit_all(batch)
            if self._trace.on_events is not None:
                self._trace.on_events(batch)

    def note_progress(self) -> None:
        self._note(())
        self._turn.note_progress()

    def add_cleanup(self, cleanup: Cleanup) -> None:
        async def recorded() -> None:
            record.calls += 1
            self._trace.cleanup_order.append(record)
            try:
                await cleanup()
            except BaseException as error:
                record.error = error
                raise
            finally:
                record.ended_at = trio.current_time()

        self._trace.cleanups.append(record := CleanupRecord())
        self._turn.on_cleanup(recorded)

    def _note(self, events: tuple[Event, ...], milestone: Milestone | None = None) -> None:
        trace = self._trace
        settled = trace.conversation is not None and trace.conversation.outcome is not None
        attempt = self._attempt or trace.attempts
        emission = Emission(
            trio.current_time(), events, not trace.driving, settled, attempt, milestone
        )
        trace.emissions.append(emission)


class LeakFinder:
    """Marks the runs of backends through their `env`, so that their processes can be told apart."""

    def __init__(self, *, processes: bool = True) -> None:
        self._processes = processes
        self._mark = os.urandom(12).hex()
        self._all_marked = True
        self._tasks: set[trio.lowlevel.Task] = set()
        self._children: set[psutil.Process] = set()

    @property
    def assignment(self) -> str:
        """The mark as `NAME=value`, for a command to give to its own processes."""
        return f"{_MARK}={self._mark}"

    def spy_on(self, backend: Backend) -> Spy:
        """A spy on the backend, whose runs carry the mark if they can."""
        takes_env = "env" in getattr(backend, "supports", ())
        self._all_marked &= takes_env
        return Spy(backend, {_MARK: self._mark} if takes_env else None)

    def take_stock(self) -> None:
        """What is running now is not the doing of any run."""
        self._tasks, self._children = all_tasks(), self._all_children()

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Nor is what appears during this block."""
        tasks, children = all_tasks(), self._all_children()
        yield
        self._tasks |= all_tasks() - tasks
        self._children |= self._all_children() - children

    def new_tasks(self) -> list[str]:
        """The names of those that have appeared since `take_stock`."""
        return sorted(task.name for task in all_tasks() - self._tasks)

    def require_no_process(self, started: Iterable[psutil.Process] | None = None) -> None:
        """Raise a `Violation` if any is left.

        Without a mark, the suspects are those that the backend has `started`, or every new child
        of the host if that is not known.
        """
        suspects: Iterable[psutil.Process] = ()
        if not self._all_marked:
            suspects = self._all_children() - self._children if started is None else started
        left = _names_of({*self._marked(), *suspects})
        require(not left, f"it leaks a process: {left}")

    def marked_processes(self) -> str:
        """The names and ids of the living processes that carry the mark, or nothing."""
        return _names_of(self._marked())

    def kill_marked(self) -> None:
        """End what provably came from the backend. A mere suspect is never signalled."""
        for process in self._marked():
            with suppress(psutil.Error):
                process.kill()  # psutil refuses if the id has been given to another process

    def _all_children(self) -> set[psutil.Process]:
        return set(psutil.Process().children() if self._processes else ())

    def _marked(self) -> Iterator[psutil.Process]:
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get(_MARK) == self._mark:
                    yield process


def _names_of(processes: Iterable[psutil.Process]) -> str:
    return ", ".join(sorted(filter(None, map(_describe, processes))))


def _describe(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.name()} (pid {process.pid})"
    return None
