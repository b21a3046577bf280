"""Text files. Nothing is translated, so what is read and written back stays as it was."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from .._files import file_error, make_folders, write_atomically
from .._tasks import errand, in_thread
from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_string
from .._values.errors import Err, FileSystemError, Ok, Result
from .commands import Unsupported, refuse_windows
from .reporting import reported

T = TypeVar("T")

_FileFailure: TypeAlias = FileSystemError | Unsupported


class FileSystem:
    """Text files. `fs()` gives one.

    A relative path starts at the directory of the enclosing flow or worktree, or else the
    process's. A failure is an `Err` of `FileSystemError`. Line ends are never translated, so text
    that is read and written back stays as it was.

    For a fake, subclass it and pass an instance as `flow(fs=...)`.
    """

    async def read_text(
        self, path: StrPath, *, encoding: str = "utf-8"
    ) -> Result[str, _FileFailure]:
        """Read a whole file.

        Args:
            path: A regular file.
            encoding: How to decode it. A byte order mark is kept, unless this is `"utf-8-sig"`.

        Returns:
            The text. Bytes that do not fit the encoding are an `Err` that gives their position.
        """
        return await _in_thread(path, lambda file: _read(file).decode(encoding))

    async def write_text(
        self, path: StrPath, text: str, *, encoding: str = "utf-8"
    ) -> Result[None, _FileFailure]:
        """Create or replace a file. Readers and crashes see all of the old text or all of the new.

        Args:
            path: The file. Missing folders are made, a symlink is followed, and a file that exists
                keeps its mode.
            text: Its new content.
            encoding: How to encode that.

        Returns:
            `Ok(None)` once the text has been synced to the disk.
        """
        require_string("text", text)
        async with errand("file", place=(place := resolve_directory(os.fspath(path)))):
            writing = _in_thread(path, lambda file: _write(file, text.encode(encoding)))
            return await reported("write_text", place, writing)

    async def exists(self, path: StrPath) -> Result[bool, _FileFailure]:
        """Tell whether there is a file or a folder at `path`. A symlink is followed.

        Returns:
            The answer, or an `Err` if there is no telling, as without permission to look.
        """
        return await _in_thread(path, _exists)


async def _in_thread(path: StrPath, work: Callable[[Path], T]) -> Result[T, _FileFailure]:
    file = resolve_directory(os.fspath(path))
    if (refused := await refuse_windows()) is not None:
        return refused
    try:
        return Ok(await in_thread(work, file))
    except OSError as error:
        return Err(file_error(file, error))
    except UnicodeError as error:
        return Err(FileSystemError(str(file), f"{error}; pass the right encoding="))


def _read(file: Path) -> bytes:
    # Opening a named pipe would wait for a writer, in a thread that cannot be cancelled.
    mode = file.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "Not a regular file")
    return file.read_bytes()


def _write(file: Path, data: bytes) -> None:
    make_folders(file.parent)
    write_atomically(file, data)


def _exists(file: Path) -> bool:
    try:
        file.stat()
    except (FileNotFoundError, NotADirectoryError):
        # A directory that is gone, or was never made, is given a path beneath the null device.
        # Nothing can be said of the files that are named from there.
        if file.is_relative_to(os.devnull):
            raise
        return False
    return True
