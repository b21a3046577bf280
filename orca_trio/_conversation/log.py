"""The append-only log of a run's events, and the cursors that read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import trio

from .._values.events import Event


class EventLog:
    """Writers never wait, and readers never affect them or each other."""

    def __init__(self, *, keep: bool) -> None:
        self.events: list[Event] = []
        self.closed = False
        self._keep = keep
        self._readers = trio.lowlevel.ParkingLot()

    def extend(self, events: Sequence[Event]) -> None:
        """Append, and wake the readers."""
        if self._keep:
            self.events += events
            if self._readers:
                self._readers.unpark_all()

    def close(self) -> None:
        """End every reader, once it has read what is there."""
        self.closed = True
        self._readers.unpark_all()

    async def wait_for_change(self) -> None:
        """Return when there are more events, or there will be no more."""
        await self._readers.park()


class _Cursor:
    """A position in the log. It moves only after the checkpoint, so cancellation loses nothing."""

    __slots__ = ("_events", "_log", "_position")

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._events = log.events
        self._position = 0

    def __aiter__(self) -> Self:
        return self

    async def aclose(self) -> None:
        """There is nothing to release; this lets `contextlib.aclosing` wrap a cursor."""
        await trio.lowlevel.checkpoint()

    async def _wait(self) -> None:
        if self._log.closed:
            await trio.lowlevel.checkpoint()
        while self._position >= len(self._events):
            if self._log.closed:
                raise StopAsyncIteration
            await self._log.wait_for_change()


class EventCursor(_Cursor):
    """Yields one event at a time."""

    __slots__ = ()

    async def __anext__(self) -> Event:
        if self._position < len(self._events):
            await trio.lowlevel.checkpoint()
        if self._position >= len(self._events):  # also when another task shares this cursor
            await self._wait()
        self._position += 1
        return self._events[self._position - 1]


class BatchCursor(_Cursor):
    """Yields every event that is ready."""

    __slots__ = ()

    async def __anext__(self) -> Sequence[Event]:
        if self._position < len(self._events):
            await trio.lowlevel.checkpoint()
        if self._position >= len(self._events):
            await self._wait()
        batch = self._events[self._position :]
        self._position += len(batch)
        return batch
