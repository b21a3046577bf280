"""Runs code that may never return, and gives up on it.

Trio cannot abandon a task, by design. So the code gets a Trio run of its own on a daemon thread,
and the caller watches it on the wall clock. If it is overdue it is cancelled, and if even that does
not end it, the thread is parked for good.
"""

from __future__ import annotations

import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from .verdicts import Fault

_SLOW_STEP_SECONDS = 0.2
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
        self._abandoned = False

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
                await trio.to_thread.run_sync(thread.join, _POLL_SECONDS)
                self._look_at(thread)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._stop, thread)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if self._abandoned:
            threading.Event().wait()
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
            trio.run(cancellable, instruments=[self])
        except BaseException as error:
            self.fail(error)

    def _look_at(self, thread: threading.Thread) -> None:
        deadline, otherwise = self._limit
        began, now = self._step_began, time.monotonic()
        frame = sys._current_frames().get(thread.ident or 0)
        if frame is None or now < deadline:
            return
        if began is not None and now - began > _SLOW_STEP_SECONDS:
            place = "".join(traceback.format_stack(frame, limit=3))
            self.fail(Fault(f"it blocks the event loop, at\n{place}"))
        else:
            self.fail(Fault(otherwise()))

    def _stop(self, thread: threading.Thread) -> None:
        deadline = time.monotonic() + self.grace
        while thread.is_alive() and time.monotonic() < deadline:
            if self._token is not None:
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(self._scope.cancel)
            thread.join(_POLL_SECONDS)
        self._abandoned = True
