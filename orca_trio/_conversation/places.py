"""The `limit` of a warm backend: which runs may go on, and which must wait.

A pool has so many places. A run takes a free one, or else waits in the order of arrival.

A run's tools can start further runs and wait for them. If those only queued, a full pool would
deadlock, so a run lends its place, to one borrower at a time:

- to a run that it started on the same pool;
- while a run that it started is queueing at another pool, to any run that a tool has started here.
  That breaks the cycle in which each of two full pools waits for the other.

A place is thus a stack of runs, of which only the last can lend. It is free again when all of them
have left, in whatever order, so a borrower that outlives its lender keeps the place occupied.

Thousands of runs may wait, and Python's collector walks over all that each one holds, again and
again. So a wait uses no event and no cancel scope.
"""

from __future__ import annotations

from collections import OrderedDict
from contextvars import ContextVar

import attrs
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .signal import AbortSignal


@attrs.define(eq=False)
class Claim:
    """One run's wait for a place, and then its share in one. It must `leave`, once."""

    places: Places
    ancestors: tuple[Claim, ...]
    """The claims of the runs from which this one was started, on any pool."""
    place: _Place | None = None
    waiting_here: OrderedDict[Claim, None] | None = None
    """The runs started from this one that are queueing at the same pool."""
    waiting_elsewhere: int = 0
    _waiter: Task | None = None

    @trio.lowlevel.enable_ki_protection
    async def wait(self, stopping: AbortSignal) -> None:
        """Return once it has a place, or the run is stopping. If so already, do not yield."""
        if self.place is None and not stopping.aborted:
            self._waiter = current_task()
            stop_listening = stopping._listen(self.wake)
            try:
                await wait_task_rescheduled(self._give_up)
            finally:
                stop_listening()

    def adopt_task(self) -> None:
        """Be an ancestor of the runs that the current task starts, or its tasks do."""
        _held.set((*self.ancestors, self))

    def leave(self) -> None:
        """Give up the place, or the wait for one."""
        self.places._leave(self)

    def wake(self) -> None:
        """End `wait`."""
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            reschedule(waiter)

    def _give_up(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED


@attrs.define(eq=False)
class _Place:
    claims: list[Claim] = attrs.Factory(list)


_held: ContextVar[tuple[Claim, ...]] = ContextVar("orca_trio.places", default=())


class Places:
    """The places of one pool."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._occupied: dict[_Place, None] = {}
        self._queue: OrderedDict[Claim, None] = OrderedDict()
        self._nested: OrderedDict[Claim, None] = OrderedDict()  # those of `_queue` with ancestors

    def claim(self) -> Claim:
        """Join the queue, for a run that the current task starts."""
        claim = Claim(self, tuple(held for held in _held.get() if held.place is not None))
        self._enqueue(claim)
        self._admit()
        for ancestor in claim.ancestors:  # it may lend its place now that it waits
            ancestor.places._admit()
        return claim

    def _enqueue(self, claim: Claim) -> None:
        self._queue[claim] = None
        for ancestor in claim.ancestors:
            self._nested[claim] = None
            if ancestor.places is self:
                ancestor.waiting_here = ancestor.waiting_here or OrderedDict()
                ancestor.waiting_here[claim] = None
            else:
                ancestor.waiting_elsewhere += 1

    def _dequeue(self, claim: Claim) -> None:
        del self._queue[claim]
        for ancestor in claim.ancestors:
            self._nested.pop(claim, None)
            if ancestor.places is self:
                assert ancestor.waiting_here is not None
                del ancestor.waiting_here[claim]
            else:
                ancestor.waiting_elsewhere -= 1

    def _admit(self) -> None:
        while self._queue and len(self._occupied) < self._limit:
            self._grant(next(iter(self._queue)), _Place())
        for place in self._occupied if self._nested else ():
            lender = place.claims[-1]
            if borrowers := lender.waiting_here or (lender.waiting_elsewhere and self._nested):
                self._grant(next(iter(borrowers)), place)

    def _grant(self, claim: Claim, place: _Place) -> None:
        self._dequeue(claim)
        self._occupied[place] = None
        place.claims.append(claim)
        claim.place = place
        claim.wake()

    def _leave(self, claim: Claim) -> None:
        place, claim.place = claim.place, None
        if place is None:
            self._dequeue(claim)
            return
        place.claims.remove(claim)
        if not place.claims:
            del self._occupied[place]
        self._admit()
