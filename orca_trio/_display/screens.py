"""Where the display goes, and the thread that writes it, so that a stuck stderr stops nothing.

The live view is drawn below the cursor, which then goes back to where it was. No mode of the
terminal outlasts one write, so there is nothing to restore, even after SIGKILL, and a prompt or a
child's output lands where it would have landed anyway.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TextIO

from .board import Board
from .streams import is_stuck, is_terminal, obeys_escapes, shows_styles, write_text
from .text import unstyled

_ERASE_BELOW = "\x1b[J"
_DOWN_OR_SCROLL = "\x1bD"  # unlike a newline, it keeps the column
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_STOP_WRAPPING, _WRAP = "\x1b[?7l", "\x1b[?7h"

_FRAME_SECONDS = 0.1
_GLANCE_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 1.0


class PlainScreen:
    """Lines only."""

    def __init__(self, board: Board, stream: TextIO | None) -> None:
        self._board = board
        self._stream = stream

    def paint(self, *, last: bool) -> None:
        """Show what is new. This may block, and raises if the stream is broken."""
        if lines := self._board.take_lines():
            write_text(self._stream, unstyled(lines))

    def release(self) -> None:
        """Undo what was done to the program's streams."""


class LiveScreen(PlainScreen):
    """A live view, which makes way whenever the program prints."""

    def __init__(self, board: Board, stream: TextIO) -> None:
        super().__init__(board, stream)
        self._fd = stream.fileno()
        self._restyle: Callable[[str], str] = str if shows_styles(stream) else unstyled
        self._lock = threading.RLock()
        self._drawn = False
        self._mid_line = False
        self._patches = ExitStack()
        for shared in filter(is_terminal, {sys.stdout, stream}):
            with suppress(AttributeError):  # somebody's own stream class may have slots
                self._intercept(shared)

    def paint(self, *, last: bool) -> None:
        frame = [] if last or _in_background(self._fd) else self._frame()
        with self._lock:
            if self._mid_line and not last:  # the program's line must not be split
                return
            lines = self._board.take_lines()
            start = "\n" if self._mid_line and lines else _ERASE_BELOW if self._drawn else ""
            self._drawn = bool(frame)
            write_text(self._stream, self._restyle(start + lines + _below_cursor(frame)))

    def release(self) -> None:
        self._patches.close()

    def _frame(self) -> list[str]:
        from .frame import draw_frame  # here, so that rich is loaded off the event loop

        columns, lines = os.get_terminal_size(self._fd)
        return draw_frame(self._board, columns or 80, lines or 24)

    def _intercept(self, stream: TextIO) -> None:
        # The method is replaced, not `sys.stderr`: logging handlers hold on to the stream itself.
        attributes = stream.__dict__
        write = stream.write

        def write_above_view(text: str) -> int:
            with self._lock:
                self._make_way()
                written = write(text)
                stream.flush()
                self._mid_line = not text.endswith("\n") if text else self._mid_line
                return written

        if "write" in attributes:
            self._patches.callback(attributes.update, write=write)
        else:
            self._patches.callback(attributes.pop, "write", None)
        attributes["write"] = write_above_view

    def _make_way(self) -> None:
        # Lines that are due go first, so that they and the program's own stay in order.
        lines = "" if self._mid_line else self._board.take_lines()
        erase, self._drawn = _ERASE_BELOW if self._drawn else "", False
        with suppress(OSError, ValueError):
            write_text(self._stream, self._restyle(erase + lines))


def _in_background(fd: int) -> bool:
    """Whether the terminal now belongs to the shell, or to another job."""
    try:
        return sys.platform != "win32" and os.tcgetpgrp(fd) != os.getpgrp()
    except OSError:  # it is not the terminal that controls this process
        return False


def _below_cursor(frame: list[str]) -> str:
    if not frame:
        return ""
    make_room = f"{_DOWN_OR_SCROLL * len(frame)}\x1b[{len(frame)}A"
    picture = "".join(f"\r\n{line}" for line in frame)
    return f"{make_room}{_SAVE_CURSOR}{_STOP_WRAPPING}{picture}{_WRAP}{_RESTORE_CURSOR}"


class Painter:
    """Shows a board on stderr, from now until `stop`."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self._stream = sys.stderr
        board.live = board.live and obeys_escapes(self._stream)
        screen = LiveScreen if board.live else PlainScreen
        self._screen = screen(board, self._stream)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._paint, name="orca_trio display", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Ask for the last lines to be written, and the live view to be erased."""
        self.board.sum_up()
        self._stopping.set()

    def wait(self, *, for_reader: bool) -> None:
        """Wait for that, for a bounded time; without `for_reader`, not on a stream that is full."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        try:
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(_GLANCE_SECONDS)
                with suppress(OSError, ValueError):
                    if not for_reader and is_stuck(self._stream):
                        break
        finally:
            self._screen.release()

    def _paint(self) -> None:
        with suppress(OSError, ValueError):  # with stderr gone there is nobody left to tell
            while not self._stopping.wait(_FRAME_SECONDS):
                self._screen.paint(last=False)
            self._screen.paint(last=True)
