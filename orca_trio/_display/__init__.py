"""`show_progress`: the live view of stages, loops and agents."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import final

import trio

from .._conversation.records import current_reporter, observing
from .._tasks import in_thread, require_trio
from .board import Board
from .painter import Painter

__all__ = ["show_progress"]


def show_progress() -> ProgressBlock:
    """Show on stderr the stages, loop cycles and agents that start inside a block.

    A terminal gets a live view of at most 14 lines, with what has finished above it. Anything else
    gets a plain line for each start, tool call and end. Both name the job and the stage of each
    agent. `NO_COLOR` turns colour off.

    `print`, `logging` and `input` work as usual meanwhile, and stdout is not written to. A stderr
    that is closed or stuck holds up no run. Blocks that nest or overlap share one display.

    Returns:
        A context manager for `with` or `async with`, which can be entered once. `with` works
        around `trio.run` too.

    Example:
        async with flow(), show_progress():
            plan = await stage("plan", claude().run, "Plan the change.")
    """
    return ProgressBlock(Board())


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
        require_trio()
        await trio.lowlevel.checkpoint()
        self.__enter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        if (painter := self._leave()) is not None:
            with trio.CancelScope(shield=True):
                await in_thread(lambda: painter.wait(for_reader=True))

    def _leave(self) -> Painter | None:
        assert self._watch is not None
        self._watch.close()
        return _shared.leave()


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
