"""The thread that writes the display, so that a stuck stderr stops nothing else.

Ten times a second it writes the board's new lines, and on a terminal a new frame below them. When
the program writes to the same terminal, the frame is erased and the lines that are due go first.
Nothing more is drawn until the program has finished its line.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TextIO

from .board import Board
from .streams import in_background, is_stuck, is_terminal, obeys_escapes, shows_styles, write_text
from .text import plain

if TYPE_CHECKING:
    from rich.text import Text

    from .view import LiveView

_FRAME_SECONDS = 0.1
_POLL_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 1.0


class Painter:
    """Shows a board on stderr, from now until `stop`."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self._stream = sys.stderr
        self._view: LiveView | None = None
        self._lock = threading.RLock()
        self._mid_line = False
        self._interceptions = ExitStack()
        board.live = board.live and obeys_escapes(self._stream)
        for shared in filter(is_terminal, {sys.stdout, self._stream} if board.live else ()):
            with suppress(AttributeError):  # somebody's own stream class may have slots
                self._intercept(shared)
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
        with self._interceptions:
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(_POLL_SECONDS)
                with suppress(OSError, ValueError):
                    if not for_reader and is_stuck(self._stream):
                        break

    def _paint(self) -> None:
        if self.board.live:
            from .view import LiveView

            self._view = LiveView(color=shows_styles(self._stream))
        with suppress(OSError, ValueError):  # with stderr gone there is nobody left to tell
            while not self._stopping.wait(_FRAME_SECONDS):
                self._write(self._frame())
            with self._lock:
                if self._mid_line and self.board.has_lines:
                    write_text(self._stream, "\n")
                self._mid_line = False
                self._write()

    def _frame(self) -> Sequence[Text]:
        if self._view is None or in_background(self._stream):
            return ()
        from .view import draw_frame

        columns, lines = os.get_terminal_size(self._stream.fileno())
        return draw_frame(self.board, columns or 80, lines or 24)

    def _write(self, frame: Sequence[Text] = ()) -> None:
        with self._lock:
            lines = [] if self._mid_line else self.board.take_lines()
            if self._view is None:  # there is no terminal, or rich is still loading
                write_text(self._stream, "".join(f"{plain(line)}\n" for line in lines))
            elif not self._mid_line and (lines or frame or self._view.is_drawn):
                write_text(self._stream, self._view.render(lines, frame))

    def _intercept(self, stream: TextIO) -> None:
        # rich's own redirection replaces `sys.stdout` and `sys.stderr`. That misses the logging
        # handlers that hold the stream itself, and it wraps long lines and splits unfinished ones.
        attributes = stream.__dict__
        write = stream.write

        def write_above_view(text: str) -> int:
            with self._lock:
                with suppress(OSError, ValueError):
                    self._write()
                written = write(text)
                stream.flush()
                self._mid_line = not text.endswith("\n") if text else self._mid_line
                return written

        if "write" in attributes:
            self._interceptions.callback(attributes.update, write=write)
        else:
            self._interceptions.callback(attributes.pop, "write", None)
        attributes["write"] = write_above_view
