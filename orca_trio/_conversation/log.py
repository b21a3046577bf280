"""The append-only log of a run's events, and the cursors that read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import trio
from trio.lowlevel import Abort, checkpoint, current_task, reschedule, wait_task_rescheduled

from .._tasks import require_trio
from .._values.events import Event


class EventLog:
    """Writers never wait, and readers never affect them or each other."""

    def __init__(self, *, keep: bool) -> None:
        self.events: list[Event] = []
        self.closed = False
        self._keep = keep
        # A ParkingLot would do, at several times the cost of a wake-up, and each token is one.
        self._readers: dict[trio.lowlevel.Task, None] = {}

    def extend(self, events: Sequence[Event]) -> None:
        """Append, and wake the readers."""
        if self._keep and events:
            self.events += events
            self._wake_readers()

    def close(self) -> None:
        """End every reader, once it has read what is there."""
        self.closed = True
        self._wake_readers()

    @trio.lowlevel.enable_ki_protection
    async def wait_for_more(self, position: int) -> None:
        """A checkpoint that returns when the log changes, or ends an iteration at `position`."""
        if self.closed:
            await checkpoint()
        else:
            task = current_task()
            self._readers[task] = None
            await wait_task_rescheduled(lambda _: self._readers.pop(task) or Abort.SUCCEEDED)
        if self.closed and position >= len(self.events):
            raise StopAsyncIteration

    @trio.lowlevel.enable_ki_protection
    def _wake_readers(self) -> None:
        for task in self._readers:
            reschedule(task)
        self._readers.clear()


class _Cursor:
    """A position in the log. It moves only after the checkpoint, so cancellation loses nothing."""

    __slots__ = ("_events", "_log", "_position")

    def __init__(self, log: EventLog, start: int) -> None:
        if not isinstance(start, int) or isinstance(start, bool):
            raise TypeError(f"start must be int, not {type(start).__name__}")
        if start < 0:
            raise ValueError(f"start cannot be negative: {start}")
        self._log = log
        self._events = log.events
        self._position = start

    def __aiter__(self) -> Self:
        require_trio()
        return self

    async def aclose(self) -> None:
        """There is nothing to release; this lets `contextlib.aclosing` wrap a cursor."""
        await checkpoint()


class EventCursor(_Cursor):
    """Yields one event at a time."""

    __slots__ = ()

    async def __anext__(self) -> Event:
        events = self._events
        if self._position < len(events):
            await checkpoint()
        while (position := self._position) >= len(events):  # a loop, as tasks may share a cursor
            await self._log.wait_for_more(position)
        self._position = position + 1
        return events[position]


class BatchCursor(_Cursor):
    """Yields every event that is ready."""

    __slots__ = ()

    async def __anext__(self) -> Sequence[Event]:
        if self._position < len(self._events):
            await checkpoint()
        while self._position >= len(self._events):
            await self._log.wait_for_more(self._position)
        batch = self._events[self._position :]
        self._position += len(batch)
        return batch
