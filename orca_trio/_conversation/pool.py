"""The source behind a warm backend: transports that are used again.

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
from collections.abc import Callable

import attrs
import trio

from .._tasks import open_plain_nursery
from .adapter import Adapter, StaleTransport
from .link import Link
from .options import RunOptions
from .places import Places
from .sources import BlockSource, Source

# The CLIs keep a little of every conversation, so a process is not used for ever.
_TURNS_PER_TRANSPORT = 250


@attrs.define
class _Tenancy:
    holders: int = 0
    tidied: trio.Event | None = None
    """There while the link is being tidied, and set when that ends."""


class Pool(BlockSource):
    """A transport serves one conversation at a time, or several if its adapter says so."""

    name = "warm backend"

    def __init__(self, parent: Source, limit: int, idle: float, nursery: trio.Nursery) -> None:
        super().__init__(parent, nursery)
        self._limit = limit
        self._idle_seconds = idle
        self._places = Places(limit)
        self._links: dict[Link, _Tenancy] = {}  # least recently leased first

    async def admit(self) -> Callable[[], None]:
        return await self._places.take()

    async def lease(self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery) -> Link:
        self._links = {link: held for link, held in self._links.items() if not link.closed.is_set()}
        while link := self._find(adapter, options):
            if (tidied := self._links[link].tidied) is None:
                break
            await tidied.wait()
        if link is None:
            self._close_idle_links_beyond(self._limit - 1)
            link = Link(adapter, options, self._nursery)
        self._links[link] = tenancy = self._links.pop(link, None) or _Tenancy()
        tenancy.holders += 1
        link.close_after(math.inf)
        return link

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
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
            if not link.usable or not (tenancy.holders or (link.working and _takes_more(link))):
                await link.close()  # noqa: ASYNC102  # cancellation only hurries it
            elif not tenancy.holders:
                link.close_after(self._idle_seconds)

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

    def _find(self, adapter: Adapter, options: RunOptions) -> Link | None:
        if options.resume is not None and "resume" in adapter.fixed_at_launch:
            return None
        # Servers that are fixed at launch are the whole transport's, and no other may see them.
        has_own_servers = options.mcp_servers and "mcp_servers" in adapter.fixed_at_launch
        for link, tenancy in reversed(self._links.items()):
            has_room = (adapter.shares_transport and not has_own_servers) or not tenancy.holders
            if has_room and _takes_more(link) and link.usable and link.fits(adapter, options):
                return link
        return None

    def close_idle_links(self) -> None:
        """Give their descriptors to runs that are waiting for some."""
        self._close_idle_links_beyond(0)

    def _close_idle_links_beyond(self, most: int) -> None:
        """Close idle links, oldest first, until no more than `most` links are alive."""
        live = sum(link.usable for link in self._links)
        for link, tenancy in self._links.items():
            if tenancy.holders or tenancy.tidied is not None:
                continue
            if not link.usable:
                link.close_after(0)
            elif live > most:
                link.close_after(0)
                live -= 1

    async def _close_links(self) -> None:
        failures: list[tuple[Link, Exception]] = []

        @trio.lowlevel.enable_ki_protection
        async def close(link: Link) -> None:
            try:
                await link.close()
            except Exception as error:  # one failure must not hurry the others
                failures.append((link, error))

        to_raise = None
        try:
            async with open_plain_nursery() as nursery:
                for link in self._links:
                    nursery.start_soon(close, link)
            to_raise = failures.pop(0)[1] if failures else None
        finally:
            for link, error in failures:
                link.log("closing a transport failed", error)
        if to_raise is not None:
            raise to_raise


def _takes_more(link: Link) -> bool:
    return not link.retired and link.turns < _TURNS_PER_TRANSPORT
