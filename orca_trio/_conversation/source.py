"""Where a run gets its transport. `Source` is the cold way; sessions and pools refine it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .._logs import log_error
from .._values.nurseries import open_plain_nursery
from .adapter import Adapter
from .link import Link
from .options import RunOptions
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
