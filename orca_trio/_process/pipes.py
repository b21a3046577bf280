"""The host's ends of a child's pipes, and how they are kept from forks of the host.

Data goes straight from `os.read` to a callback. There is no channel and no cancel scope per read,
because this is the path that every token takes.

A pipe ends only when every copy of its writing end is closed, and a fork of the host that does not
exec, such as a `multiprocessing` worker, gets a copy of everything. So each of our descriptors is a
`Descriptor`, which a fork closes at once. `subprocess.Popen` has a pipe of its own that we cannot
reach, so a fork also waits for the moment that it takes to finish the spawns in progress.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import trio

_READ_BYTES = 65536
_LARGEST_PIPE_BYTES = 1024 * 1024
_FORK_PATIENCE_SECONDS = 5.0  # a spawn can be stuck for ever, as on a dead network drive

read_cutter = ContextVar[Callable[[bytes], list[bytes]] | None]("orca_trio.cutter", default=None)
"""For the testing kit: it cuts each read into pieces, for the children started in this context."""


class Descriptor:
    """An open descriptor that forks do not keep. Open and wrap it under `fork_guard.lock`."""

    def __init__(self, number: int) -> None:
        self.number = number
        """The descriptor itself, or -1 once it is closed."""
        fork_guard.descriptors.add(self)

    def close(self) -> None:
        """Close it, unless it is closed already."""
        with fork_guard.lock:
            if self.number >= 0:
                number, self.number = self.number, -1
                fork_guard.descriptors.discard(self)
                os.close(number)


class ForkGuard:
    """Keeps forks of the host apart from spawns, and closes our descriptors in each fork."""

    def __init__(self) -> None:
        self.descriptors: set[Descriptor] = set()
        self._reset()

    def popen(
        self,
        argv: Sequence[str],
        streams: Sequence[Descriptor],
        *,
        cwd: Path | str,
        env: Mapping[str, str],
        inherited: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        """Start a program on the three standard `streams`, while no fork can happen. It blocks.

        The program gets a session of its own, out of reach of Ctrl-C and of a kill that is aimed
        at the host's process group.
        """
        stdin, stdout, stderr = (stream.number for stream in streams)
        with self.lock:
            self.lock.wait_for(lambda: not self._forks)
            self._spawns += 1
        try:
            return subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=env,
                start_new_session=True,
                pass_fds=inherited,
            )
        finally:
            with self.lock:
                self._spawns -= 1
                self.lock.notify_all()

    def _reset(self) -> None:
        self.lock = threading.Condition()
        """No fork happens while this is held. It is reentrant, and only ever held briefly."""
        self._spawns = 0
        self._forks = 0

    def _before_fork(self) -> None:
        self.lock.acquire()
        self._forks += 1
        self.lock.wait_for(lambda: not self._spawns, _FORK_PATIENCE_SECONDS)

    def _after_fork_in_host(self) -> None:
        self._forks -= 1
        self.lock.notify_all()
        self.lock.release()

    def _after_fork_in_copy(self) -> None:
        self._reset()
        for descriptor in list(self.descriptors):
            descriptor.close()


fork_guard = ForkGuard()
if sys.platform != "win32":
    os.register_at_fork(
        before=fork_guard._before_fork,
        after_in_parent=fork_guard._after_fork_in_host,
        after_in_child=fork_guard._after_fork_in_copy,
    )


def write_to_pipe(descriptor: int, data: bytes | memoryview) -> int:
    """`os.write`, where a broken pipe is an error even in a host that SIGPIPE would kill."""
    if signal.getsignal(signal.SIGPIPE) is signal.SIG_IGN:  # Python's default
        return os.write(descriptor, data)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        return os.write(descriptor, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait({signal.SIGPIPE})
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Pipe:
    """Both ends of a pipe. Close `theirs` once the child has its own copy."""

    def __init__(self, *, we_read: bool) -> None:
        with fork_guard.lock:
            reading, writing = map(Descriptor, os.pipe())
        self._ours, self.theirs = (reading, writing) if we_read else (writing, reading)
        os.set_blocking(self._ours.number, False)
        self.on_close: Callable[[], object] | None = None

    def close(self) -> None:
        """Close both ends, and end the task that serves this pipe."""
        self.theirs.close()
        if self._ours.number >= 0:
            trio.lowlevel.notify_closing(self._ours.number)
            self._ours.close()
            if self.on_close is not None:
                self.on_close()


class Output(_Pipe):
    """A child's stdout or stderr."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        super().__init__(we_read=True)
        cut = read_cutter.get()
        self._on_data = on_data if cut is None else _in_pieces(on_data, cut)

    @trio.lowlevel.enable_ki_protection
    async def pump(self) -> None:
        """Deliver data until the pipe closes."""
        try:
            while self._ours.number >= 0:
                await trio.lowlevel.wait_readable(self._ours.number)
                self._read()
        except trio.ClosedResourceError:
            pass

    def drain(self) -> None:
        """Deliver what the child wrote before it exited, without waiting for an end of file.

        A grandchild may hold the pipe open, and may write to it for ever.
        """
        left = _LARGEST_PIPE_BYTES
        while left > 0 and (count := self._read()):
            left -= count

    def _read(self) -> int:
        if self._ours.number < 0:
            return 0
        try:
            data = os.read(self._ours.number, _READ_BYTES)
        except BlockingIOError:
            return 0
        if data:
            self._on_data(data)
        else:
            self.close()
        return len(data)


def _in_pieces(
    on_data: Callable[[bytes], None], cut: Callable[[bytes], list[bytes]]
) -> Callable[[bytes], None]:
    def deliver(data: bytes) -> None:
        for piece in cut(data):
            on_data(piece)

    return deliver


class Input(_Pipe):
    """A child's stdin. Sending never waits, so a cancellation cannot leave half a message."""

    def __init__(self) -> None:
        super().__init__(we_read=False)
        self._backlog: deque[memoryview] = deque()
        self._closing = False
        self._written = 0
        self._unread_at_close = 0
        self.sent = 0
        """How many bytes `send` has been given, whether or not they could be written."""

    def most_read(self) -> int:
        """How many bytes the child has read, at the most."""
        return self._written - (self._unread() if self._ours.number >= 0 else self._unread_at_close)

    def close(self) -> None:
        """Close the pipe, having noted how much of it will never be read."""
        # While there is a reader, what is in the pipe may be read after we have closed our end.
        if self._ours.number >= 0 and self._has_no_reader():
            self._unread_at_close = self._unread()
        super().close()

    def _has_no_reader(self) -> bool:
        poller = select.poll()
        poller.register(
            self._ours.number, 0
        )  # an error or a hang-up is reported without being asked for
        return bool(poller.poll(0))

    def _unread(self) -> int:
        # Only Linux is known to answer this for a pipe's writing end.
        if sys.platform == "linux":
            import fcntl
            import termios

            with suppress(OSError):
                count = fcntl.ioctl(self._ours.number, termios.FIONREAD, bytes(4))
                return int.from_bytes(count, sys.byteorder)
        return 0

    def send(self, data: bytes, nursery: trio.Nursery) -> None:
        """Write what fits now, and the rest from a task in `nursery`."""
        self.sent += len(data)
        if self._ours.number < 0 or self._closing:
            return
        self._backlog.append(memoryview(data))
        if len(self._backlog) == 1:
            self._write()
            if self._backlog:
                nursery.start_soon(self._flush)

    def send_eof(self) -> None:
        """Close once everything has been written."""
        self._closing = True
        if not self._backlog:
            self.close()

    @trio.lowlevel.enable_ki_protection
    async def _flush(self) -> None:
        try:
            while self._backlog and self._ours.number >= 0:
                await trio.lowlevel.wait_writable(self._ours.number)
                self._write()
        except trio.ClosedResourceError:
            return
        if self._closing:
            self.close()

    def _write(self) -> None:
        try:
            while self._backlog and self._ours.number >= 0:
                count = write_to_pipe(self._ours.number, self._backlog[0])
                self._written += count
                rest = self._backlog[0][count:]
                if rest.nbytes:
                    self._backlog[0] = rest
                    return
                self._backlog.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            # The child's exit code and stderr will say why, far better than this error could.
            self._backlog.clear()
            self.close()
