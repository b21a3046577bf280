"""`show_progress`: the live view of stages, loops and agents."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import final

import trio

from .._conversation.records import current_reporter, observing
from .board import Board
from .screens import Painter

__all__ = ["show_progress"]


class _SharedPainter:
    """There is one stderr, so blocks that nest or overlap must not each draw on it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._painter: Painter | None = None
        self._users = 0

    def join(self, board: Board) -> Board:
        """The board on show, which is this one only if there was none."""
        with self._lock:
            if self._painter is None:
                self._painter = Painter(board)
            self._users += 1
            return self._painter.board

    def leave(self) -> Painter | None:
        """The painter, told to stop, if this was its last user."""
        with self._lock:
            self._users -= 1
            if self._users or self._painter is None:
                return None
            painter, self._painter = self._painter, None
        painter.stop()
        return painter


_shared = _SharedPainter()


@final
class ProgressBlock:
    """Shows progress for the length of a `with` or an `async with` block."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._watch: ExitStack | None = None

    @trio.lowlevel.enable_ki_protection
    def __enter__(self) -> None:
        if self._watch is not None:
            raise RuntimeError("a block of show_progress() can be entered only once")
        self._watch = ExitStack()
        board = _shared.join(self._board)
        if board not in current_reporter().observers:
            self._watch.enter_context(observing(board))

    @trio.lowlevel.enable_ki_protection
    def __exit__(self, *_: object) -> None:
        if (painter := self._leave()) is not None:
            painter.wait(for_reader=False)

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> None:
        await trio.lowlevel.checkpoint()
        self.__enter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        if (painter := self._leave()) is not None:
            # A limiter of its own, as the program's threads may have filled the default one.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(
                    lambda: painter.wait(for_reader=True), limiter=trio.CapacityLimiter(1)
                )

    def _leave(self) -> Painter | None:
        assert self._watch is not None
        self._watch.close()
        return _shared.leave()


def show_progress() -> ProgressBlock:
    """Show on stderr the stages, cycles and agents that start in a `with` or `async with` block.

    A terminal gets a live view, and anything else plain lines.
    """
    return ProgressBlock(Board())
