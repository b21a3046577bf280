"""The source behind a warm backend: a bound on runs, and transports that are used again."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar

import attrs
import trio

from .._tasks import open_plain_nursery
from .link import Link
from .options import RunOptions
from .sources import BlockSource, Source

# The CLIs keep a little of every conversation, so a process is not used for ever.
_TURNS_PER_TRANSPORT = 250

# A run that holds a place lends it to the runs that its tools start, one at a time. It is waiting
# for them anyway, and if they queued behind it instead, a full pool would deadlock.
_loan: ContextVar[trio.Semaphore | None] = ContextVar("orca_trio.loan", default=None)


@attrs.define
class _Slot:
    users: int = 0
    tidying: trio.Event | None = None  # set when the sweep that is under way ends


class Pool(BlockSource):
    """A transport serves one conversation at a time, or several if its adapter says so."""

    name = "warm backend"

    def __init__(self, parent: Source, limit: int, idle: float, nursery: trio.Nursery) -> None:
        super().__init__(parent, nursery)
        self._limit = limit
        self._idle_seconds = idle
        self._places = trio.Semaphore(limit)
        self._slots: dict[Link, _Slot] = {}  # least recently leased first

    async def admit(self) -> Callable[[], None]:
        places = self._places
        try:
            places.acquire_nowait()
        except trio.WouldBlock:
            places = _loan.get() or places
            await places.acquire()
        _loan.set(trio.Semaphore(1))
        return places.release

    async def lease(self, options: RunOptions, nursery: trio.Nursery) -> Link:
        self._slots = {link: slot for link, slot in self._slots.items() if not link.closed.is_set()}
        # A leftover sweep that is under way would kill the new conversation's tools.
        while (link := self._find(options)) and (tidied := self._slots[link].tidying) is not None:
            await tidied.wait()
        if link is None:
            self._make_room()
            link = Link(self.adapter, options, self._nursery)
        self._slots[link] = slot = self._slots.pop(link, None) or _Slot()
        slot.users += 1
        link.close_after(math.inf)
        return link

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        slot = self._slots.get(link) or _Slot(users=1)
        try:
            await self._leave(link, slot, session_id if healthy else None)
            if healthy and not slot.users and link.working:
                await self._tidy(link, slot)
        except BaseException:
            healthy = False
            raise
        finally:
            if not healthy or not (slot.users or self._worth_keeping(link)):
                await link.close()  # noqa: ASYNC102  # cancellation only hurries it
            elif not slot.users:
                link.close_after(self._idle_seconds)

    async def _leave(self, link: Link, slot: _Slot, session_id: str | None) -> None:
        try:
            if session_id is not None and link.working:
                await link.hooks.release(session_id)
        finally:
            slot.users -= 1

    async def _tidy(self, link: Link, slot: _Slot) -> None:
        slot.tidying = tidied = trio.Event()
        try:
            await link.hooks.tidy()
        finally:
            slot.tidying = None
            tidied.set()

    def _find(self, options: RunOptions) -> Link | None:
        if options.resume is not None and "resume" in self.adapter.fixed_at_launch:
            return None
        for link, slot in reversed(self._slots.items()):
            free = self.adapter.shares_transport or not slot.users
            if free and link.turns < _TURNS_PER_TRANSPORT and link.usable and link.fits(options):
                return link
        return None

    def _worth_keeping(self, link: Link) -> bool:
        return link.working and link.turns < _TURNS_PER_TRANSPORT

    def _make_room(self) -> None:
        live = sum(link.usable for link in self._slots)
        for link, slot in self._slots.items():
            if slot.users or slot.tidying is not None:
                continue
            if not link.usable:
                link.close_after(0)
            elif live >= self._limit:
                link.close_after(0)
                live -= 1

    async def _close_links(self) -> None:
        errors: list[Exception] = []

        @trio.lowlevel.enable_ki_protection
        async def close(link: Link) -> None:
            try:
                await link.close()
            except Exception as error:  # one failure must not hurry the others
                errors.append(error)

        async with open_plain_nursery() as nursery:
            for link in self._slots:
                nursery.start_soon(close, link)
        if errors:
            raise errors[0]
