"""What the command prints, written so that a slow reader never stops the event loop."""

from __future__ import annotations

import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import trio

from .._display.streams import descriptor, is_terminal, shows_styles, write_bytes, write_text
from .._display.text import StyledPart, StyledText, harmless, plain
from .._tasks import in_thread

_STDERR_PATIENCE_SECONDS = 1.0
_READER_CHECK_SECONDS = 0.2


class OutputFailed(Exception):
    """Stdout did not take all that was meant for it."""


async def emit(data: bytes) -> None:
    """UTF-8 data for stdout: exactly as it is, but harmless on a terminal."""
    if is_terminal(sys.stdout):
        await _write_stdout(lambda: write_text(sys.stdout, harmless(data.decode())))
    else:
        await _write_stdout(lambda: write_bytes(sys.stdout.fileno(), data))


async def show(*line: str | StyledPart) -> None:
    """Write a line of our own to stdout. What it quotes must be harmless already."""
    await _write_stdout(lambda: _write_line(sys.stdout, line))


async def tell(text: str, *, mark: StyledPart | None = None) -> None:
    """Write a harmless line to stderr. It is dropped if stderr is broken or stuck."""
    line: StyledText = [harmless(text)] if mark is None else [mark, " ", harmless(text)]
    with trio.move_on_after(_STDERR_PATIENCE_SECONDS), suppress(OSError, ValueError):
        await in_thread(_write_line, sys.stderr, line, abandon_on_cancel=True)


async def wait_until_unread() -> None:
    """Return once stdout has no reader, which a write would reveal only at the next event."""
    fd = descriptor(sys.stdout)
    if fd is None or sys.platform == "win32":
        await trio.sleep_forever()
    poller = select.poll()
    poller.register(fd, 0)
    gone = select.POLLERR | select.POLLHUP
    while not any(flags & gone for _, flags in poller.poll(0)):  # noqa: ASYNC110  # no such event
        await trio.sleep(_READER_CHECK_SECONDS)


def _write_line(stream: TextIO | None, line: StyledText) -> None:
    if shows_styles(stream) and not all(isinstance(part, str) for part in line):
        from .._display.view import in_color

        write_text(stream, f"{in_color(line)}\n")
    else:
        write_text(stream, f"{plain(line)}\n")


async def _write_stdout(write: Callable[[], None]) -> None:
    if sys.stdout is None:
        raise OutputFailed("stdout is closed")
    try:
        await in_thread(write, abandon_on_cancel=True)
    except OSError as error:
        raise OutputFailed(f"cannot write to stdout: {error.strerror}") from error
