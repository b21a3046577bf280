"""One `connect()` block, held open by a task of its own so that it can outlive a turn.

A link is connecting, then open, then closed, and never goes back. It closes when it is told to,
when it has been idle for too long, or when the block fails. A failure of the block goes to whoever
is waiting on the link at that moment, and is logged if there is nobody.

An open link can also lose our trust, in two steps. A *retired* link is given to no further
conversation, but those who hold it carry on, so one run's trouble harms no other. An *abandoned*
link has stopped answering: it closes as soon as no turn is running on it.

A link that has no nursery runs in Trio's system tasks, so that it can outlive the block in which it
was opened. Those must not raise, so an interrupt that lands there is kept for the link's next user.
"""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import trio

from .._logs import log_error
from .._tasks import QueueTime
from .._values.errors import BackendFailed
from .adapter import Adapter, Transport
from .options import RunOptions, all_but
from .signal import AbortSignal

_NO_HOOKS = Transport()
_PER_CONVERSATION = frozenset({"resume", "fork"})
_RELEASE_GRACE_SECONDS = 5.0


class Link:
    """Its task is shielded, so whoever opens a link must close it."""

    def __init__(self, adapter: Adapter, options: RunOptions, nursery: trio.Nursery | None) -> None:
        self.adapter = adapter
        self.transport: Any = None
        self.hooks = _NO_HOOKS
        self.turns = 0
        self.retired = False
        self.closed = trio.Event()
        self.queue_time = QueueTime()
        """How long connecting has waited for something that the host is short of."""
        self._options = options
        self._environ = options.environ
        self._directory = _identity(options.cwd)
        self._nursery = nursery
        self._connected = False
        self._abandoned = False
        self._runs = 0
        self._silent_seconds = 0.0
        self._ready = trio.Event()
        self._error: Exception | None = None
        self._error_receivers = 0  # those who will raise `_error`, so that it need not be logged
        self._interrupt: BaseException | None = None
        self._gone = AbortSignal()
        self._block_scope = trio.CancelScope(shield=True)
        self._open_scope = trio.CancelScope()
        self._start(self._hold, "transport")
        if nursery is None:
            self._start(self._end_with_trio, "transport's keeper")

    @property
    def usable(self) -> bool:
        """Whether a turn can run on it: it is alive, or still connecting."""
        return not (self._open_scope.cancel_called or self.closed.is_set()) and self.hooks.alive

    @property
    def working(self) -> bool:
        """Whether it is usable and has connected."""
        return self._connected and self.usable

    def differences(self, options: RunOptions) -> list[str]:
        """The options that it fixed at launch and `options` change, leaving `resume` aside."""
        return self._options.differences(options, self.adapter.fixed_at_launch - _PER_CONVERSATION)

    def fits(self, adapter: Adapter, options: RunOptions) -> bool:
        """Whether connecting afresh with `options` would give the same, leaving `resume` aside."""
        fixed = adapter.fixed_at_launch
        if not self.adapter._connects_like(adapter) or self.differences(options):
            return False
        # Equal options can mean something else by now: the host's environment may have changed,
        # and a path may lead to another directory, or to none.
        same_environ = "env" not in fixed or options.environ == self._environ
        return same_environ and ("cwd" not in fixed or _identity(options.cwd) == self._directory)

    def would_fail_alike(self, options: RunOptions) -> bool:
        """Whether it could not connect, for a reason that would hold for `options` too."""
        # A shared transport is launched with the options of the run that happened to be first.
        refused = not isinstance(self._error, BackendFailed) or self._error.kind == "launch"
        its_own_fault = refused and self._options.differences(options, all_but())
        return self._error is not None and not (self._connected or its_own_fault)

    def enter(self) -> None:
        """A run has begun to use it. A session holds a link between its runs too."""
        self._runs += 1

    def leave(self) -> None:
        """That run has cleaned up."""
        self._runs -= 1
        self._close_if_abandoned()

    def note_silence(self, seconds: float | None) -> float:
        """Add a wait that brought no sign of life, and give the total. None is such a sign."""
        self._silent_seconds = 0 if seconds is None else self._silent_seconds + seconds
        return self._silent_seconds

    async def wait_until_ready(self) -> None:
        """Raises what `connect` raised."""
        await self._ready.wait()
        self.raise_interrupt()
        if self._error is not None and not self._connected:
            raise self._error
        if self._open_scope.cancel_called or self.closed.is_set():
            raise BackendFailed(self.adapter.tag, "the transport closed before the turn", "crashed")

    @contextmanager
    @trio.lowlevel.enable_ki_protection
    def serving(self) -> Iterator[None]:
        """Around `drive`. If the transport goes meanwhile, the turn is cut short with the cause."""
        self._error_receivers += 1
        try:
            with self._gone.scope() as scope:
                yield
        finally:
            self._error_receivers -= 1
        if scope.cancelled_caught:
            self.raise_interrupt()
            message = "the transport closed during the turn"
            raise self._error or BackendFailed(self.adapter.tag, message, "crashed")

    async def release(self, session_id: str) -> None:
        """Have the transport let go of a conversation, and raise what that raised.

        The hook runs in a task of its own. A caller who runs out of time would otherwise leave a
        shared transport half way through, and could not tell a slow one from a frozen one.
        """
        errors: list[Exception] = []
        done, waiting = trio.Event(), True
        grace_ends = trio.current_time() + _RELEASE_GRACE_SECONDS
        hook_scope = trio.CancelScope(
            shield=True, deadline=grace_ends if self.retired else math.inf
        )

        @trio.lowlevel.enable_ki_protection
        async def call_hook() -> None:
            try:
                with hook_scope, self._gone.scope():
                    await self.hooks.release(session_id)
            except Exception as error:
                errors.append(error)
                if not waiting:
                    self.log("releasing a conversation failed", error)
            finally:
                self._abandoned |= hook_scope.cancelled_caught
                self._close_if_abandoned()
                done.set()

        self._start(call_hook, "release")
        try:
            await done.wait()
        finally:
            waiting, hook_scope.deadline = False, grace_ends
        self.raise_interrupt()
        if errors:
            raise errors[0]

    def close_after(self, seconds: float = 0) -> None:
        """Close in the background, unless this is called again in time."""
        self._open_scope.relative_deadline = seconds
        if not self._connected and seconds < math.inf:
            self._block_scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        """Leave the `connect` block, and raise what that raised. Cancellation cancels the block."""
        was_open = not self.closed.is_set()
        self.close_after(0)
        self._open_scope.cancel()
        self._error_receivers += 1
        try:
            await self.closed.wait()
        except BaseException:
            self._error_receivers -= 1  # this caller is leaving with an exception of its own
            self._block_scope.cancel()
            with trio.CancelScope(shield=True):
                await self.closed.wait()
            raise
        self._error_receivers -= 1
        self.raise_interrupt()
        if was_open and self._connected and self._error is not None:
            raise self._error

    async def close_in_time(self) -> None:
        """Like `close`, and raise `trio.TooSlowError` after `Timeouts.cleanup`."""
        seconds = self._options.timeouts.cleanup
        with trio.move_on_after(seconds):
            return await self.close()
        raise trio.TooSlowError(f"closing the transport took longer than {seconds:g} s")

    def raise_interrupt(self) -> None:
        """Raise, once, a `KeyboardInterrupt` or its like that no nursery was there to pass on."""
        interrupt, self._interrupt = self._interrupt, None
        if interrupt is not None:
            raise interrupt

    def log(self, what: str, error: Exception) -> None:
        """Log a failure of this transport that there is nobody to raise to."""
        log_error(f"{self.adapter.tag}: {what}", error, self._options.secrets)

    def _start(self, job: Callable[[], Awaitable[None]], role: str) -> None:
        name = f"orca_trio {role} ({self.adapter.tag})"
        if self._nursery is not None:
            self._nursery.start_soon(job, name=name)
        else:
            context = copy_context()
            trio.lowlevel.spawn_system_task(self._keep_interrupt, job, name=name, context=context)

    async def _keep_interrupt(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except trio.Cancelled:
            raise
        except BaseException as interrupt:  # noqa: ASYNC103  # `raise_interrupt` raises it
            self._interrupt = interrupt

    async def _end_with_trio(self) -> None:
        """Its block may never end, as in a generator that was dropped. Trio must be able to."""
        try:
            await self.closed.wait()
        finally:
            self.close_after(0)
            self._block_scope.relative_deadline = self._options.timeouts.cleanup

    def _close_if_abandoned(self) -> None:
        if self._abandoned and not self._runs:
            self._open_scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _hold(self) -> None:
        self.queue_time.adopt_task()
        try:
            with self._block_scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                async with self.adapter.connect(self._options) as transport:
                    self._offer(transport)
                    with self._open_scope:
                        await trio.sleep_forever()
        except Exception as error:
            self._error = error
            if self._connected and not self._error_receivers:
                self.log("an idle transport failed", error)
        finally:
            self._ready.set()
            self.closed.set()
            self._gone._abort(None)

    def _offer(self, transport: object) -> None:
        self.transport = transport
        self.hooks = transport if isinstance(transport, Transport) else _NO_HOOKS
        self._connected = True
        self._ready.set()


def _identity(directory: os.PathLike[str]) -> tuple[object, ...] | None:
    """What tells a directory from another that has taken its name. None if there is none."""
    try:
        status = os.stat(directory)
    except OSError:
        return None
    # A process that works in a directory keeps its number from being given to a new one.
    return status.st_dev, status.st_ino
