"""Transports that are used again, and the source that gives them to a warm backend.

The pool knows each of its links, and how many conversations or sessions hold it. A lease takes the
most recently used link that fits and has room, or else opens a new one. When the last holder leaves
a link, the link is tidied and then waits for the next, until its idle time is up. Nobody is given a
link while it is being tidied, because the tidying would kill the newcomer's commands.

A link that has caused trouble, or has served many turns, is retired: it gets no new holder, and
closes when its last one leaves. A link that has died closes at once, and so do the idle ones when
the host is short of descriptors.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import attrs
import trio

from .._tasks import open_plain_nursery
from .adapter import Adapter, StaleTransport
from .link import Link
from .options import RunOptions
from .places import Claim, Places
from .sources import BlockSource, Source

# The CLIs keep a little of every conversation, so a process is not used for ever.
_TURNS_PER_TRANSPORT = 250

_Failure: TypeAlias = tuple[Link, Exception]


@attrs.define
class _Tenancy:
    setting: object = None
    """What else its holders must have in common."""
    holders: int = 0
    tidied: trio.Event | None = None
    """There while the link is being tidied, and set when that ends."""


class Pool:
    """A transport serves one conversation at a time, or several if its adapter says so.

    Args:
        nursery: Where its links live. Without one, they can outlive the pool's block.
        idle_seconds: How long a link waits for its next holder.
        most_links: Idle links are closed to keep a new one from making more than this many.
        most_idle: How many may be idle.
        most_holders: How many conversations one link takes at once.
    """

    def __init__(
        self,
        nursery: trio.Nursery | None,
        idle_seconds: float,
        *,
        most_links: float = math.inf,
        most_idle: float = math.inf,
        most_holders: float = math.inf,
    ) -> None:
        self.closed = False
        """Whether every link is now closed as soon as nobody holds it."""
        self._nursery = nursery
        self._idle_seconds = idle_seconds
        self._most_links = most_links
        self._most_idle = most_idle
        self._most_holders = most_holders
        self._links: dict[Link, _Tenancy] = {}  # least recently leased first

    def __contains__(self, link: Link) -> bool:
        return link in self._links

    @contextmanager
    def keeping_more(self, count: int) -> Iterator[None]:
        """Let so many more links be idle during the block."""
        self._most_idle += count
        try:
            yield
        finally:
            self._most_idle -= count
            self._close_surplus_idle_links()

    async def lease(self, adapter: Adapter, options: RunOptions, setting: object = None) -> Link:
        """A link that fits, and that was first leased with an equal `setting`."""
        for each in self._links:
            each.raise_interrupt()
        self._links = {link: held for link, held in self._links.items() if not link.closed.is_set()}
        while link := self._find(adapter, options, setting):
            if (tidied := self._links[link].tidied) is None:
                break
            await tidied.wait()
        if link is None:
            self._close_idle_links_beyond(self._most_links - 1)
            link = Link(adapter, options, self._nursery)
        self._links[link] = tenancy = self._links.pop(link, None) or _Tenancy(setting)
        tenancy.holders += 1
        link.close_after(math.inf)
        return link

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        """Undo `lease`."""
        tenancy = self._links.get(link) or _Tenancy(holders=1)
        link.retired |= not healthy
        try:
            await self._leave(link, tenancy, session_id)
            if not tenancy.holders and link.working and not link.retired:
                await self._tidy(link, tenancy)
        except StaleTransport:
            link.retired = True
        except BaseException:
            link.retired = True
            raise
        finally:
            if not link.usable or not (
                tenancy.holders or (link.working and self._takes_more(link))
            ):
                await link.close()  # noqa: ASYNC102  # cancellation only hurries it
            elif not tenancy.holders:
                link.close_after(self._idle_seconds)
                self._close_surplus_idle_links()

    async def _leave(self, link: Link, tenancy: _Tenancy, session_id: str | None) -> None:
        about_to_close = link.retired and tenancy.holders == 1
        try:
            if session_id is not None and link.working and not about_to_close:
                await link.release(session_id)
        finally:
            tenancy.holders -= 1

    async def _tidy(self, link: Link, tenancy: _Tenancy) -> None:
        tenancy.tidied = tidied = trio.Event()
        try:
            await link.hooks.tidy()
        finally:
            tenancy.tidied = None
            tidied.set()

    def _find(self, adapter: Adapter, options: RunOptions, setting: object) -> Link | None:
        if options.resume is not None and "resume" in adapter.fixed_at_launch:
            return None
        # Servers that are fixed at launch are the whole transport's, and no other may see them.
        has_own_servers = options.mcp_servers and "mcp_servers" in adapter.fixed_at_launch
        room = self._most_holders if adapter.shares_transport and not has_own_servers else 1
        for link, tenancy in reversed(self._links.items()):
            is_free = tenancy.holders < room and self._takes_more(link) and link.usable
            if is_free and tenancy.setting == setting and link.fits(adapter, options):
                return link
        return None

    def _takes_more(self, link: Link) -> bool:
        return not (self.closed or link.retired) and link.turns < _TURNS_PER_TRANSPORT

    def _idle_links(self) -> list[Link]:
        links = self._links.items()
        return [link for link, held in links if not held.holders and held.tidied is None]

    def close_idle_links(self) -> None:
        """Give their descriptors to runs that are waiting for some."""
        self._close_idle_links_beyond(0)

    def _close_surplus_idle_links(self) -> None:
        idle = [link for link in self._idle_links() if link.usable]
        while len(idle) > self._most_idle:
            idle.pop(0).close_after(0)

    def _close_idle_links_beyond(self, most: float) -> None:
        """Close idle links, oldest first, until no more than `most` links are alive."""
        live = sum(link.usable for link in self._links)
        for link in self._idle_links():
            if not link.usable:
                link.close_after(0)
            elif live > most:
                link.close_after(0)
                live -= 1

    async def close_the_idle(self) -> list[_Failure]:
        """Close each idle link within its time, and leave the others to their last holders."""
        self.closed = True
        return await _close_each(self._idle_links(), Link.close_in_time)

    async def close_all(self) -> list[_Failure]:
        """Close every link, held or not."""
        self.closed = True
        return await _close_each(list(self._links), Link.close)


async def _close_each(
    links: list[Link], close: Callable[[Link], Awaitable[None]]
) -> list[_Failure]:
    """Close them all at once, and give the failures. If this raises, they are logged instead."""
    failures: list[_Failure] = []

    @trio.lowlevel.enable_ki_protection
    async def close_one(link: Link) -> None:
        try:
            await close(link)
        except Exception as error:  # one failure must not hurry the others
            failures.append((link, error))

    if not links:
        return failures
    try:
        async with open_plain_nursery() as nursery:
            for link in links:
                nursery.start_soon(close_one, link)
    except BaseException:
        log_failures(failures)
        raise
    return failures


def log_failures(failures: Iterable[_Failure]) -> None:
    """Log those failures to close that are raised to nobody."""
    for link, error in failures:
        link.log("closing a transport failed", error)


class WarmSource(BlockSource):
    """A pool, and a limit on how many runs use it at once."""

    name = "warm backend"

    def __init__(self, parent: Source, limit: int, idle: float, nursery: trio.Nursery) -> None:
        super().__init__(parent, nursery)
        self.pool = Pool(nursery, idle, most_links=limit)
        self._places = Places(limit)

    def claim(self) -> Claim:
        return self._places.claim()

    async def lease(
        self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery, *, alone: bool = False
    ) -> Link:
        return await self.pool.lease(adapter, options)

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        await self.pool.release(link, session_id, healthy=healthy)

    async def _close_links(self) -> None:
        if failures := await self.pool.close_all():
            log_failures(failures[1:])
            raise failures[0][1]
