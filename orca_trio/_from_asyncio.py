"""`run_from_asyncio`: Trio code as a guest of an asyncio loop.

Trio's guest mode runs Trio's tasks in callbacks of another loop, on that loop's thread. So the two
sides can share queues and other plain objects with no locks, which a Trio in a thread of its own
would not allow. A thread can have only one Trio run, so the calls on a loop share one, each as a
task with its own cancel scope and its caller's context variables.

The first call starts the run. When the last one ends, the run is *closing*: it takes no more calls,
and a new one waits to start the next run. That last call returns only once the run has *ended*,
since its caller may close the loop at once, and a run that is left behind would keep the thread
from ever having another.

asyncio is imported only inside functions, so that a Trio program never loads it.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, TypeVarTuple

import trio

from ._values.arguments import require_function

if TYPE_CHECKING:
    import asyncio

    import outcome

__all__ = ["run_from_asyncio"]

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Jupyter's handler for an interrupt queues the cell's cancellation without waking the loop. During
# a silent command, the stop button would do nothing unless something else woke it.
_WAKE_SECONDS = 0.25
_LEFT_OPEN = (
    "a function for run_from_asyncio must leave each block that it enters; to hold one open, "
    "have the function wait inside it, in a task of its own"
)

_guests: dict[asyncio.AbstractEventLoop, _GuestRun] = {}


async def run_from_asyncio(async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Run a Trio function from asyncio, and give its result or raise its exception.

    The function runs on the loop's own thread, with a copy of the caller's context variables. It
    may call asyncio's plain methods, such as `Queue.put_nowait`, but can await only Trio's. Calls
    that overlap on one loop share one Trio run, so one may use a session, a warm backend or a
    `Conversation` that another holds open.

    Cancelling the task cancels the function. However often that is done, `CancelledError` is raised
    only once the function has cleaned up, so no process is left. If the cleanup raises, that
    exception is raised instead.

    Args:
        async_fn: An async function that is written for Trio. Bind keywords with `partial`.
        *args: Its arguments.

    Raises:
        TypeError: If `async_fn` is no function.
        RuntimeError: If the caller is not an asyncio task, or if its thread has another Trio run,
            as it has after a loop was closed with one of these calls unfinished.

    Example:
        async def main() -> None:
            print(await run_from_asyncio(claude().run, "Fix the failing test."))

        asyncio.run(main())
    """
    import asyncio

    require_function("async_fn", async_fn)
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("this is Trio code already, so await the function itself")
    loop = asyncio.get_running_loop()
    while (guest := _guests.get(loop)) is not None and guest.closing:
        await guest.ended.wait()
    call = _GuestCall(partial(async_fn, *args), asyncio.Event())
    (guest or _GuestRun(loop, asyncio.Event())).start(call)
    return await call.wait()


class _GuestCall(Generic[T]):
    """One call: `run` is its Trio half, and `wait` its asyncio half."""

    _value: T

    def __init__(self, function: Callable[[], Awaitable[T]], finished: asyncio.Event) -> None:
        self._function = function
        self.scope = trio.CancelScope()
        self.finished = finished
        self.error: BaseException | None = None

    @trio.lowlevel.enable_ki_protection  # so that Ctrl-C goes to the main task
    async def run(self) -> None:
        try:
            with self.scope:
                self._value = await self._function()
        except BaseException as error:  # noqa: ASYNC103  # `wait` raises it
            self.error = error

    async def wait(self) -> T:
        import asyncio

        cancellation = None
        try:
            await self.finished.wait()
        except asyncio.CancelledError as error:  # noqa: ASYNC103  # it is raised below
            cancellation = error
        if cancellation is not None:
            self.scope.cancel()
            cancellation = await self._wait_for_cleanup() or cancellation
        if self.error is not None:
            raise self.error
        if cancellation is not None or self.scope.cancelled_caught:
            raise cancellation or asyncio.CancelledError
        return self._value

    async def _wait_for_cleanup(self) -> asyncio.CancelledError | None:
        """Wait through any further cancellations, and give the last of them."""
        import asyncio

        # AnyIO, and so Starlette, would cancel the task anew on every pass of the loop. That takes
        # a whole core, and hides a cancellation of asyncio's own, which comes only once.
        anyio = sys.modules.get("anyio")
        cancellation = None
        with nullcontext() if anyio is None else anyio.CancelScope(shield=True):
            while not self.finished.is_set():
                try:
                    await self.finished.wait()
                except asyncio.CancelledError as error:  # noqa: ASYNC103
                    cancellation = error
        return cancellation


class _GuestRun:
    """The Trio run of one asyncio loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ended: asyncio.Event) -> None:
        if trio.lowlevel.in_trio_run():
            raise RuntimeError(
                "this thread has another Trio run; if it is an earlier loop's, that loop must "
                "cancel and await its run_from_asyncio calls before it stops, as asyncio.run does"
            )
        self._loop = loop
        self._calls: set[_GuestCall[Any]] = set()
        self._all_done = trio.Event()
        self.ended = ended
        context = Context()  # the run may outlive its first caller, and must not keep its variables
        context.copy().run(
            trio.lowlevel.start_guest_run,
            self._stay_open,
            run_sync_soon_threadsafe=partial(loop.call_soon_threadsafe, context=context),
            run_sync_soon_not_threadsafe=partial(loop.call_soon, context=context),
            done_callback=self._end,
            # A process has one such descriptor, and `loop.add_signal_handler` depends on it.
            host_uses_signal_set_wakeup_fd=True,
        )
        _guests[loop] = self

    @property
    def closing(self) -> bool:
        return self._all_done.is_set()

    def start(self, call: _GuestCall[Any]) -> None:
        self._calls.add(call)
        trio.lowlevel.spawn_system_task(
            self._serve, call, name="orca_trio.run_from_asyncio", context=copy_context()
        )

    async def _serve(self, call: _GuestCall[Any]) -> None:
        try:
            # Trio fails a task that ends inside a block. In this task, that would end the run.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call.run)
        except* RuntimeError:
            call.error = RuntimeError(_LEFT_OPEN)
        if len(self._calls) == 1:
            self._all_done.set()
        else:
            self._calls.remove(call)
            call.finished.set()

    async def _stay_open(self) -> None:
        """Trio's main task. Ctrl-C comes here only if the program has no handler for it."""
        interrupt = None
        while not self.closing:
            try:
                with trio.move_on_after(_WAKE_SECONDS):
                    await self._all_done.wait()
            except KeyboardInterrupt as error:
                interrupt = error
                for call in self._calls:
                    call.scope.cancel()
        if interrupt is not None:
            raise interrupt

    def _end(self, result: outcome.Outcome[None]) -> None:
        del _guests[self._loop]
        try:
            result.unwrap()
        except KeyboardInterrupt as interrupt:
            self._loop.call_soon(_raise, interrupt)  # it stops the loop, as it would have at once
        except BaseException as crash:  # noqa: ASYNC103  # each caller raises it
            for call in self._calls:
                call.error = crash
        for call in self._calls:
            call.finished.set()
        self.ended.set()


def _raise(error: BaseException) -> NoReturn:
    raise error
