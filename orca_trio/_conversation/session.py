"""The source behind a session: one context, one turn at a time, one transport while it lasts."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import trio

from .._values.errors import UnsupportedFeature
from .adapter import unsupported
from .link import Link
from .options import Options, RunOptions
from .source import BlockSource, Source
from .state import RunState

# Some CLIs could change these between turns, but then a session would differ by backend.
_IDENTITY = frozenset(Options.__annotations__) - {"timeouts", "limits", "model", "effort"}


class SessionSource(BlockSource):
    """Resumes each turn from the one before, and reconnects if the transport has gone."""

    name = "session"

    def __init__(self, parent: Source, options: RunOptions, nursery: trio.Nursery) -> None:
        super().__init__(parent, nursery)
        self._options = options
        self._id = None if options.fork else options.resume
        self._link: Link | None = None
        fixed = _IDENTITY | ({"model", "effort"} & self.adapter.fixed_at_launch)
        self._fixed = fixed if self.connects else frozenset()

    @property
    def id(self) -> str | None:
        """The context's id, as soon as it is known."""
        return next((run.session_id for run in self._runs if run.session_id), self._id)

    def check_available(self) -> None:
        super().check_available()
        if self._runs:
            raise trio.BusyResourceError("another turn is running on this session")

    def withdraw(self, run: RunState) -> None:
        self._id = self.id
        super().withdraw(run)

    def adapt(self, options: RunOptions) -> RunOptions:
        for name in ("resume", "fork"):
            if getattr(self._options, name) and name not in self.adapter.supports:
                raise unsupported(self.adapter, name)
        changed = options.differences(self._options, self._fixed)
        if options.resume not in (None, self._id):
            changed.append("resume")
        if options.fork:
            changed.append("fork")
        if changed:
            reason = "a turn cannot change what its session fixed; open another session"
            raise UnsupportedFeature(changed[0], reason)
        if self._id is None:
            return attrs.evolve(options, resume=self._options.resume, fork=self._options.fork)
        return attrs.evolve(options, resume=self._id)

    async def admit(self) -> Callable[[], None] | None:
        return await self._parent.admit()

    async def lease(self, options: RunOptions, nursery: trio.Nursery) -> Link:
        if self._link is not None and not (self._link.usable and self._link.fits(options)):
            await self._close_links()
        if self._link is None:
            self._link = await self._parent.lease(options, self._nursery)
        return self._link

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        # With no id there is no context to keep, and no telling what the transport holds.
        unnamed = self.id is None and "resume" in self.adapter.supports
        if unnamed or not (healthy and link.working):
            self._link = None
            await self._parent.release(link, self.id, healthy=healthy)

    async def _close_links(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await self._parent.release(link, self.id, healthy=True)
