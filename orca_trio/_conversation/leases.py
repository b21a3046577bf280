"""A run's hold on a place and a transport, and the replacing of a transport that proves stale.

A run starts out on the source of the backend that it was asked of. If it is then handed to another
backend that is warm, or a session, it borrows that one's source too, until it is handed on or ends.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from .._logs import logger
from .._values.errors import AnyError, BackendFailed, Result
from .._values.outcomes import Reply
from .adapter import Adapter, StaleTransport
from .deadlines import Deadlines
from .link import Link
from .options import RunOptions
from .places import Claim
from .sink import EventSink
from .sources import BlockSource, Source
from .state import RunState
from .turn import Turn

_MOST_NEW_TRANSPORTS = 3
# Runs that each need a server of their own would otherwise start them one after another.
_STALE_BEFORE_GOING_ALONE = 2


@attrs.define
class _Lease:
    """A run's hold on a link, and how its latest attempt there went."""

    link: Link
    patience: float
    """How long the agent has to show a first sign of life."""
    began: float = attrs.Factory(trio.current_time)
    silent_for: float | None = None
    """How long the attempt lasted, if it was cut short with no sign of life from the agent."""
    stale: bool = False
    timed_out: bool = False
    session_id: str | None = None
    """The context in which the agent answered, if it did."""

    def seems_frozen(self) -> bool:
        """Whether the transport has had its time to start on a prompt, and shown no sign of life.

        Callers with deadlines of their own may each give up sooner, so their waits are added up.
        """
        seconds = self.link.note_silence(self.silent_for)
        return (self.timed_out and self.silent_for is not None) or seconds >= self.patience


class Leases:
    """One run has at most one lease at a time."""

    def __init__(
        self, source: Source, state: RunState, deadlines: Deadlines, sink: EventSink
    ) -> None:
        self._own = self._source = source
        self._state = state
        self._deadlines = deadlines
        self._sink = sink
        self._lease: _Lease | None = None
        self._places: dict[Source, Claim] = {}

    @property
    def held(self) -> bool:
        """Whether there is a lease to release."""
        return self._lease is not None

    @property
    def claim(self) -> Claim | None:
        """The run's claim to a place at the present source, if that has a limit."""
        return self._places.get(self._source)

    def enrol(self) -> None:
        """Make the run known to the present source, and join its queue."""
        self._source.enrol(self._state)
        if (claim := self._source.claim()) is not None:
            self._places[self._source] = claim

    def leave_places(self) -> None:
        """The run has cleaned up."""
        while self._places:
            self._places.popitem()[1].leave()

    def withdraw(self) -> None:
        """The run has its outcome."""
        self.leave_places()
        self._give_back()
        self._own.withdraw(self._state)

    def adapt(self, options: RunOptions) -> RunOptions:
        """The options as a borrowed source, such as a session, wants them."""
        return options if self._source is self._own else self._source.adapt(options)

    async def move_to(self, source: Source) -> None:
        """Lease from another backend's source if it has one, and otherwise from the run's.

        Call it with no lease held.
        """
        if source is self._source:
            return
        self._give_back()
        if isinstance(source, BlockSource) and not self._own.draws_on(source):
            source.check_available()
            self._source = source
            self.enrol()
            if (claim := self.claim) is not None:
                claim.adopt_task()
                with self._deadlines.suspended():
                    await claim.wait(self._state.stopping)
                await trio.lowlevel.checkpoint_if_cancelled()

    def _give_back(self) -> None:
        if (borrowed := self._source) is not self._own:
            self._source = self._own
            if claim := self._places.pop(borrowed, None):
                claim.leave()
            borrowed.withdraw(self._state)

    def note_timeout(self) -> None:
        """A timeout is what ends the present attempt."""
        if self._lease is not None:
            self._lease.timed_out = True

    def note_answer(self) -> None:
        """The agent has answered, in the run's present context."""
        if self._lease is not None:
            self._lease.session_id = self._state.session_id

    def can_keep(self, adapter: Adapter, turn: Turn[Any]) -> bool:
        """Whether the turn is a repair or a follow-up that can stay on the same transport."""
        continues = turn.is_repair or turn.is_follow_up
        if (lease := self._lease) is None or not continues:
            return continues
        same_context = lease.session_id == turn.options.resume and not turn.options.fork
        return same_context and lease.link.usable and lease.link.fits(adapter, turn.options)

    async def drive(
        self,
        adapter: Adapter,
        turn: Turn[Any],
        nursery: trio.Nursery,
        drive: Callable[[Adapter, Turn[Any]], Awaitable[Result[Reply, AnyError]]],
        end_attempt: Callable[[], Awaitable[None]],
    ) -> Result[Reply, AnyError]:
        """Call `drive` on a sound transport, and `end_attempt` after each that was stale."""
        new_transports = were_stale = 0
        while True:
            lease, alone = None, were_stale >= _STALE_BEFORE_GOING_ALONE
            if adapter._connects:
                lease = await self._take(adapter, turn.options, nursery, alone=alone)
            is_new = lease is not None and lease.link.turns == 1
            new_transports += is_new
            try:
                if lease is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    return await drive(adapter, attrs.evolve(turn, backend=adapter.tag))
                return await self._drive_on(lease, turn, drive, is_new=is_new)
            except StaleTransport as stale:
                if lease is None or self._sink.agent_has_spoken:
                    misuse = "StaleTransport is valid only on a transport, and before any event"
                    raise RuntimeError(misuse) from stale
                lease.stale = True
                were_stale += 1
                if new_transports == _MOST_NEW_TRANSPORTS:
                    message = f"even a new transport is stale: {stale}"
                    raise BackendFailed(adapter.tag, message, "launch") from stale
                logger.debug("%s: replacing a transport: %s", adapter.tag, stale)
            await end_attempt()

    async def release(self) -> None:
        """Give the transport back to its source, and say whether it can be trusted."""
        lease, self._lease = self._lease, None
        assert lease is not None
        troubled = lease.seems_frozen() or lease.stale or self._state.cleanup_failed
        lease.link.leave()
        session_id = lease.session_id or self._state.session_id
        await self._source.release(lease.link, session_id, healthy=not troubled)

    async def _take(
        self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery, *, alone: bool
    ) -> _Lease:
        if self._lease is None:
            link = await self._source.lease(adapter, options, nursery, alone=alone)
            link.enter()
        else:
            link = self._lease.link
        link.turns += 1
        self._lease = _Lease(link, options.timeouts.startup)
        return self._lease

    async def _drive_on(
        self,
        lease: _Lease,
        turn: Turn[Any],
        drive: Callable[[Adapter, Turn[Any]], Awaitable[Result[Reply, AnyError]]],
        *,
        is_new: bool,
    ) -> Result[Reply, AnyError]:
        link = lease.link
        try:
            await self._wait_until_ready(link, turn.options, is_new=is_new)
            turn = attrs.evolve(
                turn, backend=link.adapter.tag, transport=link.transport, transport_is_new=is_new
            )
            with link.serving():
                await trio.lowlevel.checkpoint_if_cancelled()
                return await drive(link.adapter, turn)
        finally:
            cut_short = trio.current_effective_deadline() == -math.inf
            if cut_short and not self._sink.agent_has_spoken:
                lease.silent_for = trio.current_time() - lease.began

    async def _wait_until_ready(self, link: Link, options: RunOptions, *, is_new: bool) -> None:
        try:
            with self._deadlines.excusing(link.queue_time):
                await link.wait_until_ready()
        except Exception as error:
            if is_new or link.would_fail_alike(options):
                raise
            raise StaleTransport("it closed before the turn") from error
