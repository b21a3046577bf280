"""Where the machine's runs take place: on a backend itself, or in a warm block or a session on it.

Rules are not async, so each `async with` block is held open by a task of its own. A venue is open
until it is told to end, or the one around it is, and it is never opened again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeAlias

import attrs
import trio

from ..._conversation.backend import Backend
from ..._tasks import open_plain_nursery
from .tracked_run import OWNERS_REASON, TIMEOUTS, TrackedRun

VenueKind: TypeAlias = Literal["cold", "warm", "session", "warm session"]

_WARM_LIMIT = 1000  # so high that no run has to queue, which would stop its timeouts


@attrs.define(eq=False)
class Venue:
    """One block, and the runs that were started in it."""

    where: VenueKind
    nursery: trio.Nursery
    session_options: dict[str, Any]
    """What a session must be given, since its turns cannot change it."""
    backend: Backend | None = None
    """None until the block has been entered."""
    runs: list[TrackedRun] = attrs.Factory(list)
    inner: list[Venue] = attrs.Factory(list)
    ending: trio.Event = attrs.Factory(trio.Event)
    has_ended: bool = False
    error: Exception | None = None
    """What entering or leaving the block raised."""

    @property
    def is_session(self) -> bool:
        """Whether its runs are turns of one conversation."""
        return self.where.endswith("session")

    def and_those_inside(self) -> Iterator[Venue]:
        """This venue, and all that were ever opened in it."""
        yield self
        for venue in self.inner:
            yield from venue.and_those_inside()

    def inside(self, where: VenueKind) -> Venue:
        """The warm block or the session that is open in this one, or else a new one."""
        if not (found := [v for v in self.inner if v.where == where and not v.ending.is_set()]):
            found.append(venue := Venue(where, self.nursery, self.session_options))
            self.inner.append(venue)
            self.nursery.start_soon(venue._hold, lambda: self._block_for(venue))
        return found[0]

    def end(self) -> None:
        """Leave the block, after those inside it. That cancels its runs."""
        for venue in self.and_those_inside():
            venue.ending.set()

    def _block_for(self, venue: Venue) -> AbstractAsyncContextManager[Backend]:
        assert self.backend is not None
        if venue.is_session:
            return self.backend.session(timeouts=TIMEOUTS, **self.session_options)
        return self.backend.warm(limit=_WARM_LIMIT)

    async def _hold(self, block: Callable[[], AbstractAsyncContextManager[Backend]]) -> None:
        try:
            async with block() as backend:
                async with open_plain_nursery() as self.nursery:
                    self.backend = backend
                    await self.ending.wait()
                for run in self.runs:
                    run.note_request(OWNERS_REASON, arrives_at_once=False)
        except Exception as error:
            self.error = error
        self.has_ended = True
