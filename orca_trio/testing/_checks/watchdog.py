"""Runs code that may never return, and gives up on it.

Trio cannot abandon a task, by design. So the code gets a Trio run of its own on a daemon thread,
and the caller watches it on the wall clock. If it is overdue it is cancelled, and if even that does
not end it, the run is dropped. Only a thread that is blocked for good stays behind.
"""

from __future__ import annotations

import contextvars
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import NoReturn

import trio
import trio.testing

from ..._tasks import in_thread
from .scenario import Violation

_SLOW_STEP_SECONDS = 0.2
_STUCK_STEP_SECONDS = 1.0
_DROP_SECONDS = 2.0
_POLL_SECONDS = 0.02


class Watchdog(trio.abc.Instrument):
    """Watches one Trio run."""

    def __init__(self, patience: float) -> None:
        self.failure: BaseException | None = None
        self.slow_step: str | None = None
        """Set if a task kept the event loop to itself for long. A busy machine can do that too."""
        self.grace = patience
        """How long the run may take to unwind after a failure."""
        self._patience = patience
        self._limit: tuple[float, Callable[[], str]] = (float("inf"), str)
        self._step_began: float | None = None
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None

    def expect(self, otherwise: Callable[[], str], seconds: float | None = None) -> None:
        """Fail with that message unless this is called again, or the run ends, in time."""
        self._limit = (time.monotonic() + (seconds or self._patience), otherwise)

    def fail(self, error: BaseException) -> None:
        """Give the verdict now, since unwinding may hang. The first one stands."""
        self.failure = self.failure or error

    async def run(self, main: Callable[[], Awaitable[None]]) -> None:
        """Return when `main` has ended or been abandoned. Its exception is left in `failure`."""
        context = contextvars.copy_context()
        thread = threading.Thread(
            target=context.run, args=(self._host, main), name="orca_trio check", daemon=True
        )
        await trio.lowlevel.checkpoint()
        thread.start()
        try:
            while thread.is_alive() and self.failure is None:
                await in_thread(thread.join, _POLL_SECONDS)
                self._look_at(thread)
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(self._stop, thread)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._step_began = time.monotonic()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        began, self._step_began = self._step_began, None
        if began is not None and (seconds := time.monotonic() - began) > _SLOW_STEP_SECONDS:
            self.slow_step = f"the task {task.name!r} ran for {seconds:.1f} s with no checkpoint"

    def _host(self, main: Callable[[], Awaitable[None]]) -> None:
        async def cancellable() -> None:
            self._token = trio.lowlevel.current_trio_token()
            with self._scope:
                await main()

        try:
            # It keeps real time; unlike Trio's own clock, it is one that `abandon_run` can stop.
            trio.run(cancellable, clock=trio.testing.MockClock(rate=1), instruments=[self])
        except BaseException as error:  # noqa: ASYNC103  # it is reported on the caller's thread
            self.fail(error)

    def _look_at(self, thread: threading.Thread) -> None:
        deadline, otherwise = self._limit
        began, now = self._step_began, time.monotonic()
        frame = sys._current_frames().get(thread.ident or 0)
        if frame is None or now < deadline:
            return
        if began is None or (began > deadline and now - began < _SLOW_STEP_SECONDS):
            self.fail(Violation(otherwise()))
        elif now - began > _STUCK_STEP_SECONDS:  # until then, it may be only a busy machine
            place = "".join(traceback.format_stack(frame, limit=3))
            self.fail(Violation(f"it blocks the event loop, at\n{place}"))

    def _stop(self, thread: threading.Thread) -> None:
        deadline = time.monotonic() + self.grace
        while thread.is_alive() and time.monotonic() < deadline:
            self._send(self._scope.cancel)
            thread.join(_POLL_SECONDS)
        if thread.is_alive():
            self._send(abandon_run)
            thread.join(_DROP_SECONDS)

    def _send(self, function: Callable[[], object]) -> None:
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)


def tasks_below(task: trio.lowlevel.Task | None) -> Iterator[trio.lowlevel.Task]:
    """A task and its descendants."""
    if task is not None:
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from tasks_below(child)


def all_tasks() -> set[trio.lowlevel.Task]:
    """Those of the current run."""
    return set(tasks_below(trio.lowlevel.current_root_task()))


def abandon_run() -> None:
    """Make the current run, which must be on a `MockClock`, end with `TrioInternalError`."""

    def stop() -> NoReturn:
        raise SystemExit

    # Collecting a task that never ended would run its `finally` blocks outside Trio. A global
    # would only put that off until the interpreter exits, so this reference is never given back.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(all_tasks()))
    # Trio has no way to drop a run, but it ends one whose clock fails, and frees the thread.
    trio.lowlevel.current_clock().current_time = stop  # type: ignore[method-assign]
