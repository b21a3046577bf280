"""Trio plumbing that every layer shares: nurseries, blocks, threads, mock clocks and queues."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, TypeVarTuple, cast

import trio

T_co = TypeVar("T_co", covariant=True)
Args = TypeVarTuple("Args")

ErrandKind: TypeAlias = Literal["thread", "program", "shell", "file", "store", "save"]


def require_trio() -> None:
    """Raise unless this is a Trio task. Trio's own errors would not tell an asyncio user why."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "orca_trio runs on Trio, and this is not a Trio task; from asyncio, put the call in an "
            "async function and use `await orca_trio.run_from_asyncio(function, *args)`"
        )


def open_plain_nursery() -> AbstractAsyncContextManager[trio.Nursery]:
    """Like `trio.open_nursery`, but a lone exception comes out as itself, not in a group."""
    return _PlainNursery()


class _PlainNursery:
    """A run keeps five of these open, and a generator would take several times the memory."""

    __slots__ = ("_manager",)

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> trio.Nursery:
        self._manager = trio.open_nursery(strict_exception_groups=True)
        return await self._manager.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return await self._manager.__aexit__(kind, error, traceback)  # noqa: ASYNC102
        except BaseExceptionGroup as group:
            lone = _lone(group.exceptions)
            if lone is None:
                raise
        context = lone.__context__
        try:
            raise lone
        finally:
            lone.__context__ = context  # raising it again would give it another context
            del lone, context, error, traceback  # no reference cycle through this frame


def _lone(exceptions: Sequence[BaseException]) -> BaseException | None:
    # Dropping a Cancelled is safe beside a real exception: it recurs at the next checkpoint.
    real = [error for error in exceptions if not _is_cancellation(error)]
    if real:
        pressed_again = all(isinstance(error, KeyboardInterrupt) for error in real)
        return real[0] if len(real) == 1 or pressed_again else None
    first = exceptions[0]
    return _lone(first.exceptions) if isinstance(first, BaseExceptionGroup) else first


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


class Block(Generic[T_co]):
    """An `async with` block that can be entered once."""

    def __init__(self, manager: AbstractAsyncContextManager[T_co]) -> None:
        self._manager = manager
        self._entered = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T_co:
        require_trio()
        if self._entered:
            raise RuntimeError("this block has already been entered; make a new one")
        self._entered = True
        return await self._manager.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._manager.__aexit__(kind, error, traceback)  # noqa: ASYNC102  # it only delegates


async def in_thread(
    function: Callable[[*Args], T_co],
    *args: *Args,
    abandon_on_cancel: bool = False,
    at_once: bool = False,
) -> T_co:
    """Call a blocking function in a worker thread, without waiting for a place among Trio's 40.

    The application may have filled those places with threads that are waiting for a run. Calls pass
    a `_Turnstile` instead, unless they are to start `at_once`, as the application's own code is.
    """
    require_trio()
    if abandon_on_cancel:  # it may block for ever, so nothing else is made to wait for it
        return await trio.to_thread.run_sync(
            function, *args, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
        )
    limiter = trio.CapacityLimiter(1) if at_once else limiter_for_brief_calls()
    with without_clock_jumps():
        async with errand("thread"):
            return await trio.to_thread.run_sync(function, *args, limiter=limiter)


def limiter_for_brief_calls() -> trio.CapacityLimiter:
    """What to give `trio.to_thread`, which needs only the two methods of a `_Turnstile`."""
    if _clock_is_mock():  # it stands still for a thread, so no call would ever lose its place
        return trio.CapacityLimiter(1)
    return cast("trio.CapacityLimiter", _Turnstile.current())


class _Turnstile:
    """A limiter for `trio.to_thread`, with which a crowd of brief calls shares a few threads.

    More threads would be no faster, and each costs memory. A call that turns out not to be brief
    loses its place and runs on, so one that is stuck, as on a dead drive, blocks no other.
    """

    PLACES = 4
    BRIEF_SECONDS = 0.1
    _of_this_loop: trio.lowlevel.RunVar[_Turnstile] = trio.lowlevel.RunVar("orca_trio.turnstile")

    def __init__(self) -> None:
        self._expiries: dict[object, float] = {}
        self._head_of_queue = trio.StrictFIFOLock()
        self._vacancy = trio.lowlevel.ParkingLot()

    @classmethod
    def current(cls) -> _Turnstile:
        try:
            return cls._of_this_loop.get()
        except LookupError:
            cls._of_this_loop.set(turnstile := cls())
            return turnstile

    @trio.lowlevel.enable_ki_protection
    async def acquire_on_behalf_of(self, call: object) -> None:
        async with self._head_of_queue:
            if len(self._expiries) == self.PLACES:
                oldest = next(iter(self._expiries))
                with trio.move_on_at(self._expiries[oldest]):
                    await self._vacancy.park()
                if len(self._expiries) == self.PLACES:
                    del self._expiries[oldest]
            self._expiries[call] = trio.current_time() + self.BRIEF_SECONDS

    def release_on_behalf_of(self, call: object) -> None:
        if self._expiries.pop(call, None) is not None:
            self._vacancy.unpark()


class Errand(NamedTuple):
    """Work that a task has done outside the event loop, and that may change what is on disk."""

    kind: ErrandKind
    """The last four are a fake agent's command, a write, the opening of a store, and a save."""
    details: Sequence[str]
    """A program's arguments, or the keys of the notes that are saved."""
    place: str | os.PathLike[str] | None
    """Its directory, file or store."""


errand_watcher = ContextVar[Callable[[Errand], AbstractAsyncContextManager[None]] | None](
    "orca_trio.errand_watcher", default=None
)
"""`check_flow` sets this, to learn where a kill could fall and when the disk is at rest."""


def errand(
    kind: ErrandKind,
    details: Sequence[str] = (),
    place: str | os.PathLike[str] | None = None,
) -> AbstractAsyncContextManager[None]:
    """A block around an `Errand`. It does nothing unless there is a watcher."""
    watcher = errand_watcher.get()
    return nullcontext() if watcher is None else watcher(Errand(kind, details, place))


# For each open `without_clock_jumps`, whether it ticks; and the rate and threshold from before.
_clock_holds: trio.lowlevel.RunVar[tuple[list[bool], float, float]] = trio.lowlevel.RunVar(
    "orca_trio.clock_holds"
)
_takes_no_time = ContextVar("orca_trio.takes_no_time", default=False)
_LONGEST_STANDSTILL_SECONDS = 60


@contextmanager
def without_clock_jumps(*, ticking: bool = False) -> Iterator[None]:
    """Keep a test's `MockClock` from jumping to a timeout while a thread or a process works.

    With `ticking`, it goes on in real time meanwhile, so that a program's timeout still comes.
    Without, it stands still, also for the programs that the block runs: our own bookkeeping must
    not show in a test's times. If that hangs for a minute, the clock jumps after all. Any other
    clock is left alone.
    """
    if not _clock_is_mock():
        yield
        return
    clock: Any = trio.lowlevel.current_clock()
    if not _clock_holds.get(([], 0, 0))[0]:
        _clock_holds.set(([], clock.rate, clock.autojump_threshold))
    holds, rate, threshold = _clock_holds.get()

    def adjust() -> None:
        clock.rate = 1 if any(holds) else rate
        least = math.inf if any(holds) else _LONGEST_STANDSTILL_SECONDS if holds else 0
        clock.autojump_threshold = max(threshold, least)

    ticking = ticking and not _takes_no_time.get()
    outer = _takes_no_time.set(not ticking)
    holds.append(ticking)
    adjust()
    try:
        yield
    finally:
        _takes_no_time.reset(outer)
        holds.remove(ticking)
        adjust()


def clock_jumps() -> bool:
    """Whether the clock is a test's `MockClock` that jumps to the next timeout by itself."""
    holds, _, threshold = _clock_holds.get(([], 0, 0))
    if not holds:
        threshold = getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf)
    return threshold < math.inf


def _clock_is_mock() -> bool:
    return hasattr(trio.lowlevel.current_clock(), "autojump_threshold")


class QueueTime:
    """How long a task has waited for its turn at something scarce. Timeouts leave that time out."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        """The total, a wait that is still going on included."""
        return self._earlier + (0 if self._since is None else trio.current_time() - self._since)

    def adopt_task(self) -> None:
        """Count the `queueing` blocks of the current task, and of the tasks that it starts."""
        _queue_time.set(self)


_queue_time: ContextVar[QueueTime | None] = ContextVar("orca_trio.queue_time", default=None)


@contextmanager
def queueing() -> Iterator[None]:
    """Mark a wait that is the host's doing and not the agent's, such as one for descriptors."""
    clock = _queue_time.get()
    if clock is None or clock._since is not None:
        yield
        return
    clock._since = trio.current_time()
    try:
        yield
    finally:
        clock._earlier, clock._since = clock.seconds, None
