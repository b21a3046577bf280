"""Where a run gets its transport: a new one each time, or the one that its session keeps.

Sources form a chain. A session takes its transport from the source of the backend that opened it,
which is warm, shared or cold. A run enrols with the whole chain, so that the end of any block
in it cancels the run.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import attrs
import trio

from .._logs import log_error
from .._process.descriptors import keep_rank
from .._tasks import open_plain_nursery
from .._values.errors import UnsupportedFeature
from .._values.outcomes import Success
from .adapter import Adapter, unsupported
from .link import Link
from .options import Options, RunOptions
from .places import Claim
from .state import RunState

_BlockSourceT = TypeVar("_BlockSourceT", bound="BlockSource")

# Some CLIs could change these between turns, but then a session would differ by backend.
_FIXED_BY_A_SESSION = frozenset(Options.__annotations__) - {
    *("timeouts", "limits", "model", "effort", "on_approval")
}


class Source:
    """The cold source: gives each run a transport of its own, and closes it afterwards."""

    def check_open(self) -> None:
        """Raise if the block that it belongs to has ended."""

    def check_available(self) -> None:
        """Raise if starting a run now would be misuse."""
        self.check_open()

    def memory(self) -> dict[object, Any]:
        """What a run's turns get as `Turn.memory`."""
        return {}

    def draws_on(self, other: Source) -> bool:
        """Whether that source is in this one's chain."""
        return other is self

    def enrol(self, run: RunState) -> None:
        """A run has been started."""

    def withdraw(self, run: RunState) -> None:
        """A run has ended."""

    def adapt(self, options: RunOptions) -> RunOptions:
        """The options that the adapter should see. Raises `UnsupportedFeature`."""
        return options

    def start_over(self) -> bool:
        """The context to resume does not exist. Forget it, if no finished turn is lost by that."""
        return False

    def claim(self) -> Claim | None:
        """Join the queue for a place, if there is a limit."""
        return None

    async def lease(
        self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery, *, alone: bool = False
    ) -> Link:
        """A link, perhaps still connecting. One that only this caller uses lives in `nursery`.

        With `alone`, it is none that is shared without the caller's having asked for that.
        """
        return Link(adapter, options, nursery)

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        """Undo `lease`. A link that is not healthy is closed, unless others still hold it."""
        await link.close()


class BlockSource(Source):
    """A source that lives as long as an `async with` block, and ends its runs with it."""

    name: str

    def __init__(self, parent: Source, nursery: trio.Nursery) -> None:
        self._parent = parent
        self._nursery = nursery
        self._runs: dict[RunState, None] = {}
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError(f"this {self.name}'s block has ended")
        self._parent.check_open()

    def draws_on(self, other: Source) -> bool:
        return other is self or self._parent.draws_on(other)

    def enrol(self, run: RunState) -> None:
        self._runs[run] = None
        self._parent.enrol(run)

    def withdraw(self, run: RunState) -> None:
        self._runs.pop(run, None)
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
        runs = list(self._runs)
        for run in runs:
            run.request_cancel(f"the {self.name}'s block ended")
        interrupt = None
        for run in runs:
            while run.outcome is None:
                try:
                    await run.wait_until_settled()
                except KeyboardInterrupt as error:
                    # No shield stops a Ctrl-C. It is held back, as the runs still need their links.
                    interrupt = error
        if interrupt is not None:
            raise interrupt

    async def _close_links(self) -> None:
        raise NotImplementedError


class SessionSource(BlockSource):
    """Resumes each turn from the one before, and reconnects if the transport has gone."""

    name = "session"

    def __init__(
        self, parent: Source, adapter: Adapter, options: RunOptions, nursery: trio.Nursery
    ) -> None:
        super().__init__(parent, nursery)
        self._adapter = adapter
        self._options = options
        self._id = None if options.fork else options.resume
        self._has_history = self._id is not None
        self._link: Link | None = None
        self._id_on_link: str | None = None  # a wrapper may have taken it to another context
        self._outside_the_block = keep_rank()
        self._memory: dict[object, Any] = {}
        fixed = _FIXED_BY_A_SESSION | ({"model", "effort"} & adapter.fixed_at_launch)
        self._fixed = fixed if adapter._connects else frozenset()

    @property
    def id(self) -> str | None:
        """The context's id, as soon as it is known."""
        return next((run.session_id for run in self._runs if run.session_id), self._id)

    def check_available(self) -> None:
        super().check_available()
        if self._runs:
            raise trio.BusyResourceError("another turn is running on this session")

    def memory(self) -> dict[object, Any]:
        return self._memory

    def take_up(self, session_id: str | None) -> None:
        """Go on from turns that an earlier run of the program took, unless there are newer ones."""
        if self._id is None and not self._runs and "resume" in self._adapter.supports:
            self._id = session_id

    def withdraw(self, run: RunState) -> None:
        self._id = self.id
        self._has_history |= isinstance(run.outcome, Success)
        super().withdraw(run)

    def adapt(self, options: RunOptions) -> RunOptions:
        for name in ("resume", "fork"):
            if getattr(self._options, name) and name not in self._adapter.supports:
                raise unsupported(self._adapter, name)
        changed = options.differences(self._options, self._fixed)
        if options.resume not in (None, self._id):
            changed.append("resume")
        if options.fork:
            changed.append("fork")
        if changed:
            raise _fixed_by_the_session(changed[0])
        if self._id is None:
            return attrs.evolve(options, resume=self._options.resume, fork=self._options.fork)
        return attrs.evolve(options, resume=self._id)

    def start_over(self) -> bool:
        # An agent may announce its session before it has saved it, and die in between.
        if self._id is None or self._has_history:
            return False
        self._id = None
        return True

    def claim(self) -> Claim | None:
        return self._parent.claim()

    async def lease(
        self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery, *, alone: bool = False
    ) -> Link:
        if self._link is not None and not self._can_keep(self._link, adapter, options):
            await self._close_links()
        if self._link is None:
            with self._outside_the_block():
                self._link = await self._parent.lease(adapter, options, self._nursery, alone=alone)
        return self._link

    async def release(self, link: Link, session_id: str | None, *, healthy: bool) -> None:
        self._id_on_link = session_id or self.id
        # With no id there is no context to keep, and no telling what the transport holds.
        unnamed = self._id_on_link is None and "resume" in self._adapter.supports
        if unnamed or not (healthy and link.working):
            self._link = None
            await self._parent.release(link, self._id_on_link, healthy=healthy)

    def _can_keep(self, link: Link, adapter: Adapter, options: RunOptions) -> bool:
        if not link.usable or not link.adapter._connects_like(adapter):
            return False
        if "resume" in adapter.supports:
            same_context = options.resume == self._id_on_link and not options.fork
            return same_context and link.fits(adapter, options)
        # The context lives in this transport alone, so a new one would lose it.
        if changed := link.differences(options):
            raise _fixed_by_the_session(changed[0])
        return True

    async def _close_links(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await self._parent.release(link, self._id_on_link, healthy=True)


def _fixed_by_the_session(option: str) -> UnsupportedFeature:
    reason = "a turn cannot change what its session fixed; open another session"
    return UnsupportedFeature(option, reason)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_source(
    make: Callable[[trio.Nursery], _BlockSourceT], options: RunOptions
) -> AsyncIterator[_BlockSourceT]:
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
                log_error(f"closing the {source.name} failed", error, options.secrets)
            raise
        await source.close(cleanup)
