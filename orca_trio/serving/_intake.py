"""The way from a source into the queue, and the count that pushes back on sources."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

import trio

from .._tasks import in_thread
from ._queue import JobQueue
from ._triggers import Trigger, job_name

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Backlog:
    """The queue as the tasks of one `serve` share it."""

    def __init__(self, service: str, queue: JobQueue, capacity: int) -> None:
        self.service, self.queue, self._capacity = service, queue, capacity
        self.waiting = 0
        """How many saved jobs have not been started."""
        self._turn = trio.StrictFIFOLock()
        self._changed = trio.Event()

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._capacity

    async def call(self, method: Callable[[*Args], T], *args: *Args) -> T:
        """Call a method of the queue as one transaction. Once that has begun, it returns."""

        def transact() -> T:
            with self.queue.transaction():
                return method(*args)

        async with self._turn:
            return await in_thread(transact)

    def announce(self) -> None:
        """Have all who wait in `until` look again."""
        self._changed.set()
        self._changed = trio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()


class Intake:
    """One source's way in. `cron` and `webhook` find it even from inside a user's generator."""

    def __init__(self, backlog: Backlog) -> None:
        self.backlog = backlog
        self.schedule: str | None = None
        """The cron expression that the triggers come from, if they do."""
        self.cleanups = AsyncExitStack()
        """It is closed when the source is no longer read."""
        self._task = trio.lowlevel.current_task()

    @staticmethod
    def current() -> Intake | None:
        """None in any other task than the one that saves, since that could be reading ahead."""
        intake = _intake.get()
        return intake if intake and intake._task is trio.lowlevel.current_task() else None

    async def must_wait(self, trigger: Trigger) -> bool:
        """Whether the trigger needs a place, and there is none."""
        backlog = self.backlog
        return backlog.is_full and not await backlog.call(backlog.queue.knows, self._name(trigger))

    async def read(self, source: AsyncIterable[Trigger], begun: Callable[[], object]) -> None:
        """Save each trigger, and only then ask for the next. It takes a task of its own."""
        _intake.set(self)
        async with self.cleanups:
            triggers = aiter(source)
            if inspect.isasyncgen(triggers):
                self.cleanups.push_async_callback(triggers.aclose)
            begun()
            while (trigger := await anext(triggers, _ENDED)) is not _ENDED:
                if not isinstance(trigger, Trigger):
                    raise TypeError(f"a source must give Trigger, not {type(trigger).__name__}")
                await self._save(trigger)

    async def _save(self, trigger: Trigger) -> None:
        backlog = self.backlog
        if await self.must_wait(trigger):
            await backlog.until(lambda: not backlog.is_full)
        # A source that cannot give a trigger twice, such as a channel, has parted with this one.
        with trio.CancelScope(shield=True):
            if await backlog.call(backlog.queue.add, self._name(trigger), trigger, self.schedule):
                backlog.waiting += 1
                backlog.announce()
        await trio.lowlevel.checkpoint_if_cancelled()

    def _name(self, trigger: Trigger) -> str:
        return job_name(self.backlog.service, trigger.key, self.schedule)


_ENDED = object()
_intake: ContextVar[Intake | None] = ContextVar("orca_trio.intake", default=None)
