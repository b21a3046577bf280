"""What a standard stream is, and writing to it from a thread that may have to be abandoned."""

from __future__ import annotations

import os
import select
import sys
from typing import TextIO


def descriptor(stream: TextIO | None) -> int | None:
    """None if the stream is missing, closed or in memory."""
    try:
        return None if stream is None else stream.fileno()
    except (AttributeError, OSError, ValueError):
        return None


def is_terminal(stream: TextIO | None) -> bool:
    """Whether the stream is an open terminal."""
    fd = descriptor(stream)
    return fd is not None and os.isatty(fd)


def shows_styles(stream: TextIO | None) -> bool:
    """Whether the stream is a terminal on which colour is possible and wanted."""
    return obeys_escapes(stream) and not os.environ.get("NO_COLOR")


def obeys_escapes(stream: TextIO | None) -> bool:
    """Whether the stream is a terminal whose cursor can be moved."""
    return is_terminal(stream) and os.environ.get("TERM") != "dumb"


def in_background(terminal: TextIO) -> bool:
    """Whether the terminal belongs to the shell or to another job at present."""
    try:
        return sys.platform != "win32" and os.tcgetpgrp(terminal.fileno()) != os.getpgrp()
    except OSError:  # it is not the terminal that controls this process
        return False


def write_bytes(fd: int, data: bytes) -> None:
    """Write everything. Python's own streams hold a lock while stuck, which aborts the exit."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # whoever shares the descriptor may have made it non-blocking
            select.select([], [fd], [])


def write_text(stream: TextIO | None, text: str) -> None:
    """Write for a person, in the stream's encoding. Raises OSError or ValueError."""
    if (fd := descriptor(stream)) is not None:
        write_bytes(fd, text.encode(getattr(stream, "encoding", None) or "utf-8", "replace"))
    elif stream is not None and text:
        stream.write(text)


def is_stuck(stream: TextIO | None) -> bool:
    """Whether a write would have to wait for the reader."""
    fd = descriptor(stream)
    return fd is not None and not select.select([], [fd], [], 0)[1]
