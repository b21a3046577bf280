"""Where a run gets its transport: a new one each time, or the one that its session keeps."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import attrs
import trio

from .._logs import log_error
from .._tasks import open_plain_nursery
from .._values.errors import UnsupportedFeature
from .adapter import Adapter, unsupported
from .link import Link
from .options import Options, RunOptions
from .state import RunState


class Source:
    """Gives each run a transport of its own, and closes it afterwards."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.connects = getattr(adapter.connect, "__func__", None) is not Adapter.connect

    def check_open(self) -> None:
        """Raise if the block that it belongs to has ended."""

    def check_available(self) -> None:
        """Raise if starting a run now would be misuse."""
        self.check_open()

    def enrol(self, run: RunState) -> None:
        """A run has been started."""

    def withdraw(self, run: RunState) -> None:
        """A run has ended."""

    def adapt(self, options: RunOptions) -> RunOptions:
        """The options that the adapter should see. Raises `UnsupportedFeature`."""
        return options

    async def admit(self) -> Callable[[], None] | None:
        """Wait for a place. If there was one to take, returns how to give it back."""
        return None

    async def lease(self, options: RunOptions, nursery: trio.Nursery) -> Link:
        """A link, perhaps still connecting. One that only this caller uses lives in `nursery`."""
        return Link(self.adapter, options, nursery)

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        """Undo `lease`. A link that is not healthy is closed before this returns."""
        await link.close()


class BlockSource(Source):
    """A source that lives as long as an `async with` block, and ends its runs with it."""

    name: str

    def __init__(self, parent: Source, nursery: trio.Nursery) -> None:
        super().__init__(parent.adapter)
        self._parent = parent
        self._nursery = nursery
        self._runs: set[RunState] = set()
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError(f"this {self.name}'s block has ended")
        self._parent.check_open()

    def enrol(self, run: RunState) -> None:
        self._runs.add(run)
        self._parent.enrol(run)

    def withdraw(self, run: RunState) -> None:
        self._runs.discard(run)
        self._parent.withdraw(run)

    async def close(self, seconds: float) -> None:
        """Cancel the runs, whoever owns them, and then close the transports."""
        self._closed = True
        with trio.CancelScope(shield=True):
            try:
                await self._end_runs()
            finally:
                with trio.move_on_after(seconds) as scope:
                    await self._close_links()  # noqa: ASYNC102  # shielded above
        if scope.cancelled_caught:
            raise trio.TooSlowError(f"closing the {self.name} took longer than {seconds:g} s")

    async def _end_runs(self) -> None:
        for run in list(self._runs):
            run.request_cancel(f"the {self.name}'s block ended")
        interrupt = None
        while self._runs:
            try:
                await next(iter(self._runs)).settled.wait()
            except KeyboardInterrupt as error:  # no shield stops it, and the runs need their links
                interrupt = error
        if interrupt is not None:
            raise interrupt

    async def _close_links(self) -> None:
        raise NotImplementedError


S = TypeVar("S", bound=BlockSource)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_source(make: Callable[[trio.Nursery], S], options: RunOptions) -> AsyncIterator[S]:
    """The block of a session or a warm backend."""
    await trio.lowlevel.checkpoint()
    async with open_plain_nursery() as nursery:
        source, cleanup = make(nursery), options.timeouts.cleanup
        try:
            yield source
        except BaseException:
            try:
                await source.close(cleanup)  # noqa: ASYNC102  # it shields itself
            except Exception as error:  # it must not replace the block's own exception
                log_error(f"closing the {source.name} failed", error, options.environ)
            raise
        await source.close(cleanup)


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
