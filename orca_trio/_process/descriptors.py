"""Shares out the host's file descriptors, so that a low `ulimit -n` means waiting and not failure.

Whatever needs descriptors, a child or a socket, first takes an `Allowance`. An allowance is granted
when enough are free to leave some headroom as well; until then it waits, first come first served.
The free descriptors are counted each time, because the application opens its own.

One queue would deadlock, since what is running often needs something new before it can finish: an
agent's tool runs git, say. So each allowance has a rank, each rank has a queue, and a higher rank
needs less headroom. `Rank` gives the order, and `nested` and `stopping` raise the rank of all that
a task asks for.

An allowance waits for as long as others of its rank or above are busy, since those will end without
it. When none is, it may use the headroom. If that is not enough either, it is refused: after half a
minute, or at once if the library holds nothing that could be given back.

While any allowance is held, so is a reserve of spare descriptors. Closing one makes room for a
sweep or an abort request even when the application has taken everything else.

All of this is shared by the host's threads, as the limit is. A forked host starts afresh.
"""

from __future__ import annotations

import errno
import functools
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import TypeVar

import trio

from .._tasks import queueing
from .pipes import Descriptor, fork_guard

T = TypeVar("T")

_RESERVE = 6
_RESERVED_FOR_SWEEPS = 2
_LEAST_HEADROOM = 16
_HEADROOM_PER_ALLOWANCE = 3  # the files and sockets that a running agent may come to need
_MOST_HEADROOM = 128
_NESTED_RANKS = 2  # a tool's agent must outrank the turn that is waiting for the tool
_STOPPING_RANKS = 200
_PATIENCE_SECONDS = 30.0
_RECOUNT_SECONDS = 0.05  # nothing tells us when the application closes a descriptor

_added_rank = ContextVar("orca_trio.added_rank", default=0)


class Rank(IntEnum):
    """What an allowance is for. What has a lower rank may need a higher one in order to finish."""

    AGENT = 0
    TURN = 1
    """A request that stays open for as long as an agent works on a prompt."""
    COMMAND = 2
    REQUEST = 3


class OutOfDescriptors(OSError):
    """The host has too few descriptors, and waiting would not help."""

    def __init__(self) -> None:
        super().__init__(
            f"too many open files for `ulimit -n` ({os.sysconf('SC_OPEN_MAX')}); raise that "
            "limit, or keep fewer files, sessions and warm processes open"
        )


def nested() -> AbstractContextManager[None]:
    """Mark code that a running agent may be waiting for, such as a tool: it goes first."""
    return _with_added_rank(_added_rank.get() + _NESTED_RANKS)


def stopping() -> AbstractContextManager[None]:
    """Mark code that stops a run: it goes before everything else, and needs no headroom."""
    return _with_added_rank(_added_rank.get() + _STOPPING_RANKS)


def keep_rank() -> Callable[[], AbstractContextManager[None]]:
    """Note the current task's rank. The function that is returned goes back to it for a block."""
    return functools.partial(_with_added_rank, _added_rank.get())


@contextmanager
def when_short(give_back: Callable[[], None]) -> Iterator[None]:
    """During the block, call `give_back` in this Trio run whenever somebody has to wait."""
    holder = (trio.lowlevel.current_trio_token(), give_back)
    with fork_guard.lock:
        _host.idle_holders.append(holder)
    try:
        yield
    finally:
        with fork_guard.lock, suppress(ValueError):  # a forked host has a list of its own
            _host.idle_holders.remove(holder)


class Allowance:
    """Leave to open `count` descriptors. `acquire` it, open them, say `opened`, and `release` it.

    `is_idle` tells whether the holder might keep its descriptors for ever, as an open session
    between turns might. It may be called from any thread.
    """

    def __init__(self, count: int, rank: Rank, is_idle: Callable[[], bool] | None = None) -> None:
        self._count = count
        self._rank = rank + _added_rank.get()
        self._is_idle = is_idle or (lambda: False)
        self._token = trio.lowlevel.current_trio_token()
        self._may_fit = trio.Event()
        self._asked_at = time.monotonic()

    @trio.lowlevel.enable_ki_protection
    async def acquire(self) -> None:
        """Wait for the descriptors. The wait does not count against a run's timeouts.

        Raises:
            OutOfDescriptors: There are too few, and nothing is going to free any.
        """
        with fork_guard.lock:
            queue = _host.queues[self._rank]
            if not queue and self._take():
                return
            queue.append(self)
        try:
            with queueing():
                await self._wait_in(queue)
        finally:
            with fork_guard.lock:
                queue.remove(self)
                _host.wake_queues()

    def opened(self) -> None:
        """Say that the descriptors are open, and so are among those that get counted."""
        with fork_guard.lock:
            _host.unopened.discard(self)
            _host.wake_queues()

    @trio.lowlevel.enable_ki_protection
    def release(self) -> None:
        """Say that the descriptors are closed. Harmless if the allowance was never granted."""
        with fork_guard.lock:
            _host.held.discard(self)
            _host.unopened.discard(self)
            _host.adjust_reserve()
            _host.wake_queues()

    async def _wait_in(self, queue: deque[Allowance]) -> None:
        while queue[0] is not self:
            await self._may_fit.wait()
        while True:
            with fork_guard.lock:
                self._may_fit = trio.Event()
                if self._take():
                    return
                self._give_up_if_stalled()
                for token, give_back in _host.idle_holders:
                    token.run_sync_soon(give_back, idempotent=True)
            with trio.move_on_after(_RECOUNT_SECONDS):
                await self._may_fit.wait()

    def _take(self) -> bool:
        surplus = _host.available() - self._count
        if surplus < _MOST_HEADROOM and surplus < self._headroom():
            return False
        _host.held.add(self)
        _host.unopened.add(self)
        _host.last_progress[self._rank] = time.monotonic()
        _host.adjust_reserve()
        return True

    def _headroom(self) -> int:
        whole = min(_MOST_HEADROOM, _LEAST_HEADROOM + _HEADROOM_PER_ALLOWANCE * len(_host.held))
        if self._can_wait_for_others():
            return whole // (1 + self._rank)
        # Idle sessions may wake up, and what they then ask for must still fit.
        return whole // 2 if _host.held and self._rank == Rank.AGENT else 0

    def _can_wait_for_others(self) -> bool:
        return any(other._rank >= self._rank and not other._is_idle() for other in _host.held)

    def _give_up_if_stalled(self) -> None:
        now = time.monotonic()
        if self._can_wait_for_others():
            _host.last_progress[self._rank] = now
        stalled_for = now - max(self._asked_at, _host.last_progress[self._rank])
        if not _host.held or stalled_for > _PATIENCE_SECONDS:
            raise OutOfDescriptors


def using_reserve(function: Callable[[], T]) -> T:
    """Call `function`, and again with one more spare closed each time that it has no descriptor.

    Raises:
        OutOfDescriptors: The whole reserve was not enough.
    """
    try:
        for _ in range(_RESERVE + 1):
            try:
                return function()
            except OSError as error:
                if not is_shortage(error):
                    raise
            _host.close_a_spare()
        raise OutOfDescriptors
    finally:
        _host.adjust_reserve()


def is_shortage(error: OSError) -> bool:
    """Whether the error says that the process, or the whole system, is out of descriptors."""
    return error.errno in (errno.EMFILE, errno.ENFILE)


def running_short() -> bool:
    """Whether so few descriptors are free that none should be kept open just in case."""
    return _count_free() < _MOST_HEADROOM


class _Host:
    """The allowances and the reserve of this process. `fork_guard.lock` protects them."""

    def __init__(self) -> None:
        self.held: set[Allowance] = set()
        self.unopened: set[Allowance] = set()
        self.queues: defaultdict[int, deque[Allowance]] = defaultdict(deque)
        self.last_progress: defaultdict[int, float] = defaultdict(float)
        """For each rank, when its queue last moved or had something to wait for."""
        self.idle_holders: list[tuple[trio.lowlevel.TrioToken, Callable[[], None]]] = []
        self._spares: list[Descriptor] = []

    def available(self) -> int:
        promised = sum(allowance._count for allowance in self.unopened)
        return _count_free() + len(self._spares) - _RESERVED_FOR_SWEEPS - promised

    def wake_queues(self) -> None:
        for queue in filter(None, self.queues.values()):
            queue[0]._token.run_sync_soon(queue[0]._may_fit.set, idempotent=True)

    def adjust_reserve(self) -> None:
        with fork_guard.lock, suppress(OSError):  # the next release tries again
            while self._spares and not self.held:
                self.close_a_spare()
            while len(self._spares) < _RESERVE and self.held:
                self._spares.append(Descriptor(os.open(os.devnull, os.O_RDONLY)))

    def close_a_spare(self) -> None:
        with fork_guard.lock:
            if self._spares:
                self._spares.pop().close()


def _count_free() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    try:
        # Since Linux 6.2 the folder's size is the count, which saves listing it.
        size = os.stat("/proc/self/fd").st_size if sys.platform == "linux" else 0
        in_use = size or len(os.listdir("/dev/fd")) - 1  # listing takes one
    except OSError as error:
        return 0 if is_shortage(error) else sys.maxsize
    return max(0, limit - in_use) if limit > 0 else sys.maxsize


@contextmanager
def _with_added_rank(ranks: int) -> Iterator[None]:
    before = _added_rank.get()
    _added_rank.set(ranks)
    try:
        yield
    finally:
        _added_rank.set(before)  # `reset` would raise if the block ended in another task


def _start_afresh() -> None:
    global _host
    _host = _Host()


_host = _Host()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)
