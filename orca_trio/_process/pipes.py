"""The host's ends of a child's pipes.

Data goes straight from `os.read` to a callback. There is no channel and no cancel scope per read,
because this is the path that every token takes.
"""

from __future__ import annotations

import os
import select
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio

_READ_BYTES = 65536
_LARGEST_PIPE_BYTES = 1024 * 1024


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
    def __init__(self, ours: int, theirs: int) -> None:
        os.set_blocking(ours, False)
        self._ours = ours
        self.theirs = theirs
        self.closed = trio.Event()

    def close_theirs(self) -> None:
        """Call once the child has its own copy."""
        if self.theirs >= 0:
            os.close(self.theirs)
            self.theirs = -1

    def close(self) -> None:
        """Close both ends, and end the task that serves this pipe."""
        self.close_theirs()
        if self._ours >= 0:
            trio.lowlevel.notify_closing(self._ours)
            os.close(self._ours)
            self._ours = -1
            self.closed.set()


class Output(_Pipe):
    """A child's stdout or stderr."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        super().__init__(*os.pipe())
        self._on_data = on_data

    @trio.lowlevel.enable_ki_protection
    async def pump(self) -> None:
        """Deliver data until the pipe closes."""
        try:
            while self._ours >= 0:
                await trio.lowlevel.wait_readable(self._ours)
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
        if self._ours < 0:
            return 0
        try:
            data = os.read(self._ours, _READ_BYTES)
        except BlockingIOError:
            return 0
        if data:
            self._on_data(data)
        else:
            self.close()
        return len(data)


class Input(_Pipe):
    """A child's stdin. Sending never waits, so a cancellation cannot leave half a message."""

    def __init__(self) -> None:
        theirs, ours = os.pipe()
        super().__init__(ours, theirs)
        self._backlog: deque[memoryview] = deque()
        self._closing = False
        self._written = 0
        self._unread_at_close = 0
        self.sent = 0
        """How many bytes `send` has been given, whether or not they could be written."""

    def most_read(self) -> int:
        """How many bytes the child has read, at the most."""
        return self._written - (self._unread() if self._ours >= 0 else self._unread_at_close)

    def close(self) -> None:
        """Close the pipe, having noted how much of it will never be read."""
        # While there is a reader, what is in the pipe may be read after we have closed our end.
        if self._ours >= 0 and self._has_no_reader():
            self._unread_at_close = self._unread()
        super().close()

    def _has_no_reader(self) -> bool:
        poller = select.poll()
        poller.register(self._ours, 0)  # an error or a hang-up is reported without being asked for
        return bool(poller.poll(0))

    def _unread(self) -> int:
        # Only Linux is known to answer this for a pipe's writing end.
        if sys.platform == "linux":
            import fcntl
            import termios

            with suppress(OSError):
                count = fcntl.ioctl(self._ours, termios.FIONREAD, bytes(4))
                return int.from_bytes(count, sys.byteorder)
        return 0

    def send(self, data: bytes, nursery: trio.Nursery) -> None:
        """Write what fits now, and the rest from a task in `nursery`."""
        self.sent += len(data)
        if self._ours < 0 or self._closing:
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
            while self._backlog and self._ours >= 0:
                await trio.lowlevel.wait_writable(self._ours)
                self._write()
        except trio.ClosedResourceError:
            return
        if self._closing:
            self.close()

    def _write(self) -> None:
        try:
            while self._backlog and self._ours >= 0:
                count = write_to_pipe(self._ours, self._backlog[0])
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
