"""The `limit` of a warm backend: which runs may go on, and which must wait.

A pool has so many places. A run takes a free one, or else waits in the order of arrival.

A run's tools can start further runs and wait for them. If those only queued, a full pool would
deadlock, so a run lends its place, to one borrower at a time:

- to a run that it started on the same pool;
- while a run that it started is queueing at another pool, to any run that a tool has started here.
  That breaks the cycle in which each of two full pools waits for the other.

A place is thus a stack of runs, of which only the last can lend. It is free again when all of them
have left, in whatever order, so a borrower that outlives its lender keeps the place occupied.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar

import attrs
import trio


@attrs.define(eq=False)
class _Claim:
    """One run's wait for a place, and then its share in one."""

    places: Places
    ancestors: tuple[_Claim, ...]
    """The claims of the runs from which this one was started, on any pool."""
    place: _Place | None = None
    granted: trio.Event = attrs.Factory(trio.Event)
    waiting_here: OrderedDict[_Claim, None] = attrs.Factory(OrderedDict)
    """The runs started from this one that are queueing at the same pool."""
    waiting_elsewhere: int = 0


@attrs.define(eq=False)
class _Place:
    claims: list[_Claim] = attrs.Factory(list)


_held: ContextVar[tuple[_Claim, ...]] = ContextVar("orca_trio.places", default=())


class Places:
    """The places of one pool."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._occupied: dict[_Place, None] = {}
        self._queue: OrderedDict[_Claim, None] = OrderedDict()
        self._nested: OrderedDict[_Claim, None] = OrderedDict()  # those of `_queue` with ancestors

    async def take(self) -> Callable[[], None]:
        """Wait for a place for the current task's run, and return the function that leaves it."""
        claim = _Claim(self, tuple(held for held in _held.get() if held.place is not None))
        _held.set((*claim.ancestors, claim))
        self._enqueue(claim)
        self._admit()
        for ancestor in claim.ancestors:  # it may lend its place now that it waits
            ancestor.places._admit()
        try:
            if claim.place is None:
                await claim.granted.wait()
        except BaseException:
            self._leave(claim)
            raise
        return lambda: self._leave(claim)

    def _enqueue(self, claim: _Claim) -> None:
        self._queue[claim] = None
        for ancestor in claim.ancestors:
            self._nested[claim] = None
            if ancestor.places is self:
                ancestor.waiting_here[claim] = None
            else:
                ancestor.waiting_elsewhere += 1

    def _dequeue(self, claim: _Claim) -> None:
        del self._queue[claim]
        for ancestor in claim.ancestors:
            self._nested.pop(claim, None)
            if ancestor.places is self:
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

    def _grant(self, claim: _Claim, place: _Place) -> None:
        self._dequeue(claim)
        self._occupied[place] = None
        place.claims.append(claim)
        claim.place = place
        claim.granted.set()

    def _leave(self, claim: _Claim) -> None:
        place, claim.place = claim.place, None
        if place is None:
            self._dequeue(claim)
            return
        place.claims.remove(claim)
        if not place.claims:
            del self._occupied[place]
        self._admit()
