"""The thread that does all of the display's writing, so that a stuck stderr stops nothing else."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

from .board import Board
from .screens import LiveScreen, PlainScreen
from .streams import is_stuck, obeys_escapes

_FRAME_SECONDS = 0.1
_GLANCE_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 1.0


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
