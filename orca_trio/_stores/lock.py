"""One writer at a time, by a lock that the kernel frees when its owner dies."""

from __future__ import annotations

import fcntl
import io
import os
import threading
from pathlib import Path

from .._values.errors import FileSystemError

_held: set[io.FileIO] = set()
_no_fork = threading.RLock()  # a fork must not fall between opening a file and listing it above


def _disown_in_child() -> None:
    # exec closes the descriptors, but a bare fork would keep the locks after their owner's death.
    while _held:
        _held.pop().close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_disown_in_child
)


class WriterLock:
    """Holds `path` from construction until `release()`, or raises `FileSystemError` about `store`.

    It is `flock`, because a POSIX record lock would not keep out a second store in this process.
    The file stays afterwards: removing it would let two writers lock two files of one name.
    """

    def __init__(self, path: Path, store: Path) -> None:
        self._path, self._store = path, store
        with _no_fork:
            self._file = io.FileIO(path, "a")
            _held.add(self._file)
        try:
            self._acquire()
        except BaseException:
            self._close()
            raise

    def confirm(self) -> None:
        """Raise unless the lock still keeps others out."""
        if self._file.closed:
            raise self._error("the store belongs to the process that opened it, not to its forks")
        if not is_at(self._path, os.fstat(self._file.fileno())):
            raise self._error(REMOVED)

    def release(self) -> None:
        if not self._file.closed:
            # Closing is not enough while a child between fork and exec shares the descriptor.
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._close()

    def _acquire(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._error(
                "the store is locked by another writer, in this process or another;"
                " close that one first, or use another path"
            ) from None

    def _close(self) -> None:
        with _no_fork:
            _held.discard(self._file)
            self._file.close()

    def _error(self, message: str) -> FileSystemError:
        return FileSystemError(str(self._store), message)


REMOVED = "the store was removed or replaced while open (by `git clean -x`?); open it again"


def is_at(path: Path, file: os.stat_result) -> bool:
    """Whether `path` still names the file that it once did."""
    try:
        return os.path.samestat(path.stat(), file)
    except FileNotFoundError:
        return False
