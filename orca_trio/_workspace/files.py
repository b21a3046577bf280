"""Text files. Nothing is translated, so what is read and written back stays as it was."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from .._files import file_error, make_folders, write_atomically
from .._tasks import in_thread
from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_string
from .._values.errors import Err, FileSystemError, Ok, Result
from .commands import Unsupported, refusal

T = TypeVar("T")

_Error: TypeAlias = FileSystemError | Unsupported


class FileSystem:
    """What `fs()` gives. Subclass it for a fake."""

    async def read_text(self, path: StrPath, *, encoding: str = "utf-8") -> Result[str, _Error]:
        """The file's text, with its line ends and any byte order mark."""
        return await _in_thread(path, lambda file: _read(file).decode(encoding))

    async def write_text(
        self, path: StrPath, text: str, *, encoding: str = "utf-8"
    ) -> Result[None, _Error]:
        """Replace or create a file, atomically and durably. Missing folders are made."""
        require_string("text", text)
        return await _in_thread(path, lambda file: _write(file, text.encode(encoding)))

    async def exists(self, path: StrPath) -> Result[bool, _Error]:
        """Whether a file or folder is there. Not being allowed to look is an `Err`."""
        return await _in_thread(path, _exists)


async def _in_thread(path: StrPath, work: Callable[[Path], T]) -> Result[T, _Error]:
    file = resolve_directory(os.fspath(path))
    if (refused := await refusal()) is not None:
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
        return False
    return True
