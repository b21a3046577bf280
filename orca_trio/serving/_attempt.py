"""One try at a served job: its flow, its handler, and whether it failed."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

import trio

from .._conversation.records import CallEnded, Record, observing
from .._flows.flows import flow
from .._flows.history.entries import read_summary
from .._flows.history.excerpts import explain
from .._flows.history.folders import JobFolder
from .._flows.results import cause_of_failure, succeeded
from .._flows.watching import WorkEnded, news_of
from .._logs import redact
from .._tasks import in_thread
from ._intake import Backlog
from ._queue import QueuedJob
from ._triggers import Trigger

TriggerHandler: TypeAlias = Callable[[Trigger], Awaitable[object]]


class JobFailed(Exception):
    """Takes a failure that was not raised out through the job's flow, which records it."""


class JobAttempt:
    """Jobs open their flows side by side, which takes each its own time. To keep their order, a
    handler is called only once `turn` is set, which is the `has_begun` of the job before it.
    """

    def __init__(self, job: QueuedJob, backlog: Backlog, turn: trio.Event) -> None:
        self.job, self._backlog, self._turn = job, backlog, turn
        self.has_begun = trio.Event()
        self.cancel_scope = trio.CancelScope()
        """It is shielded once the handler has ended by itself, so that its end gets recorded."""
        self._traces = backlog.queue.traces
        self._has_setbacks = False
        self._is_handling = False

    async def run(self, handler: TriggerHandler, directory: Path, repository: Path) -> str | None:
        """Why the job failed, in the redacted words of its history, or None if it finished."""
        trigger = await self._backlog.call(self._backlog.queue.trigger_of, self.job)
        raised = None
        try:
            async with flow(job=self.job.name, cwd=directory):
                await self._take_turn()
                if not self.job.has_succeeded:
                    await self._call(handler, trigger)
        except Exception as error:
            await trio.lowlevel.checkpoint_if_cancelled()  # then it merely failed to stop neatly
            if not self.has_begun.is_set():
                await self._take_turn()
                return redact(f"it could not start: {explain(error)}", os.environ)
            raised = type(error).__name__
        summary = await in_thread(read_summary, JobFolder.of(self.job.name, repository).summary)
        if summary.status in ("failed", "cancelled"):
            return summary.error or summary.status
        return raised

    async def _take_turn(self) -> None:
        await self._turn.wait()
        self.has_begun.set()

    async def _call(self, handler: TriggerHandler, trigger: Trigger) -> None:
        if (reason := self.job.why_set_aside) is not None:
            raise JobFailed(reason)
        self._is_handling = True
        try:
            with self._traces.following(self.job.number), observing(self._observe):
                value = await handler(trigger)
            if not succeeded(value):
                raise JobFailed(explain(cause_of_failure(value)) or "it was cancelled")
            if not self._has_setbacks:  # otherwise it is for the history to judge
                self._traces.note(self.job.number, has_succeeded=True)
        except Exception:
            # A failure may be the way in which the handler has met the cancellation of `serve`.
            await trio.lowlevel.checkpoint_if_cancelled()
            self.cancel_scope.shield = True
            raise
        finally:
            self._is_handling = False
        if self._has_setbacks:
            await trio.lowlevel.checkpoint_if_cancelled()
        self.cancel_scope.shield = True

    def _observe(self, record: Record) -> None:
        # A task that the handler started in an outer nursery may report after `serve` has ended.
        if self._is_handling and isinstance(call := record.what, CallEnded):
            self._has_setbacks |= call.error is not None and not record.path
        elif self._is_handling and isinstance(news := news_of(record), WorkEnded):
            if news.status in ("failed", "cancelled"):
                self._has_setbacks = True
            elif news.status == "done" and news.kind in ("stage", "cycle"):
                self._traces.note_progress(self.job.number, record.path)
