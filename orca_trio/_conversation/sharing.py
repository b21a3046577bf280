"""The transports that a flow or a loop shares among runs that did not ask for a warm backend.

Each such block has a *commons*: a pool with no limit, which owns no run. A run that would have been
cold draws on the commons around it. That must show in nothing but speed, so:

- Only a transport that serves several conversations is shared, and only among runs that would have
  started it alike. One that serves a single conversation keeps traces of the one before. A loop
  promises to keep its own backends warm, and so it pools their transports of any kind.
- The end of the block closes the idle transports and no others. A run or a session that outlives
  the block keeps its transport and closes it afterwards, and whatever comes later is cold.
- The block holds no nursery and no cancel scope, since its links have tasks of their own.
- The outermost open block is the one that is used, so that loops side by side share too.
"""

from __future__ import annotations

import math
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar

import trio

from .._process.descriptors import when_short
from .._tasks import clock_jumps
from .._values.errors import BackendFailed
from .adapter import Adapter
from .link import Link
from .options import Limits, RunOptions
from .pool import Pool, log_failures
from .sources import BlockSource, Source

_IDLE_SECONDS = 120.0
_MOST_IDLE = 3
_MOST_IDLE_FOR_EACH_KEPT = 8  # as many as a review asks at once
_MOST_HOLDERS = 16  # so many runs fail if one server crashes


class Commons:
    """The pool of one block."""

    def __init__(self, kept: Sequence[Adapter]) -> None:
        self.pool = Pool(
            None,
            math.inf if clock_jumps() else _IDLE_SECONDS,  # a test's clock would jump to the timer
            most_idle=_MOST_IDLE_FOR_EACH_KEPT * len(kept) or _MOST_IDLE,
            most_holders=_MOST_HOLDERS,
        )
        self.failure: BackendFailed | None = None
        """After the block: why a transport could not be closed. That has been logged too."""
        self._kept = kept
        self._token = trio.lowlevel.current_trio_token()

    @property
    def is_open(self) -> bool:
        """False in another thread's Trio run too, which can inherit the context."""
        return not self.pool.closed and self._token is trio.lowlevel.current_trio_token()

    def keeps(self, backend: Adapter) -> bool:
        """Whether the block has promised to keep this very backend warm."""
        return any(backend is each for each in self._kept)

    async def close(self) -> None:
        """Close what is idle, each within its `Timeouts.cleanup`, even if cancelled."""
        with trio.CancelScope(shield=True):
            failures = await self.pool.close_the_idle()
        log_failures(failures)
        for link, cause in failures[:1]:
            message = f"closing the warm backend failed: {cause!r}"
            self.failure = BackendFailed(link.adapter.tag, message, "cleanup")
            self.failure.__cause__ = cause


_around = ContextVar[tuple[Commons, ...]]("orca_trio.commons", default=())


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def sharing(kept: Sequence[Adapter] = ()) -> AsyncIterator[Commons]:
    """Share transports in the block and its tasks. Those of the `kept` backends are all pooled."""
    commons = Commons(kept)
    still_open = [outer for outer in _around.get() if outer.is_open]
    token = _around.set((*still_open, commons))
    try:
        with when_short(commons.pool.close_idle_links), ExitStack() as stack:
            for outer in still_open:  # it may hold the transports that this block is to keep
                stack.enter_context(outer.pool.keeping_more(_MOST_IDLE_FOR_EACH_KEPT * len(kept)))
            yield commons
    finally:
        try:
            await commons.close()  # noqa: ASYNC102  # it shields itself
        finally:
            _around.reset(token)


def source_for(backend: Adapter, own: Source) -> Source:
    """The source for a run or a session that starts here, on a backend whose own is `own`."""
    blocks = _around.get()
    return own if isinstance(own, BlockSource) or not blocks else _SharedSource(backend, blocks)


class _SharedSource(Source):
    """The cold source, except where a commons can stand in for it."""

    def __init__(self, backend: Adapter, blocks: tuple[Commons, ...]) -> None:
        self._backend = backend
        self._blocks = blocks

    async def lease(
        self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery, *, alone: bool = False
    ) -> Link:
        setting = None if alone else await _setting_to_share(adapter, options)
        for commons in () if alone else self._blocks:
            if commons.is_open and (setting is not None or commons.keeps(self._backend)):
                return await commons.pool.lease(adapter, options, setting)
        return await super().lease(adapter, options, nursery)

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        for commons in self._blocks:
            if link in commons.pool:
                return await commons.pool.release(link, session_id, healthy=healthy)
        return await super().release(link, session_id, healthy=healthy)


async def _setting_to_share(adapter: Adapter, options: RunOptions) -> object:
    """What runs must have in common, beside their options. None if this one must not share."""
    has_own_servers = options.mcp_servers and "mcp_servers" in adapter.fixed_at_launch
    # With `keep_daemons`, only the end of the process would end all of a cancelled run's commands.
    if not adapter.shares_transport or has_own_servers or options.keep_daemons:
        return None
    # One line that is too long ends the whole server, which a lowered limit makes likely.
    if options.limits.line_bytes < Limits().line_bytes:
        return None
    if (found := await adapter._read_at_launch(options)) is None:
        return None
    return found, options.cwd if _may_depend_on_cwd(options) else None


def _may_depend_on_cwd(options: RunOptions) -> bool:
    """Whether the same command line could start something else in another directory."""
    search_path = os.get_exec_path(options.environ)
    return bool(options.command or options.extra_args) or not all(map(os.path.isabs, search_path))
