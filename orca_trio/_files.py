"""Durable writes, the errors of files, and the root of a working tree.

What touches the disk blocks, so it needs a thread.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ._values.errors import FileSystemError

SCRATCH_PATTERN = ".orca-*.tmp"
"""What `write_atomically` leaves beside its target if the process is killed halfway."""

_REMEDIES = {
    errno.EACCES: "check the permissions of the file and its folders",
    errno.EDQUOT: "free some space and try again",
    errno.EFBIG: "raise the limit on file size and try again",
    errno.ENOSPC: "free some space and try again",
    errno.EROFS: "choose a place that can be written",
}


def file_error(path: str | os.PathLike[str], error: OSError) -> FileSystemError:
    """The error value for an `OSError`, with a remedy where the cause implies one."""
    cause = error.strerror or str(error) or type(error).__name__
    remedy = _REMEDIES.get(error.errno or 0)
    return FileSystemError(os.fspath(path), f"{cause}; {remedy}" if remedy else cause)


@contextlib.contextmanager
def as_file_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise an `OSError` from the block as a `FileSystemError` about `path`."""
    try:
        yield
    except OSError as error:
        raise file_error(path, error) from error


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Give a file new content, durably. Readers and crashes see all of the old or all of the new.

    A symlink is followed, and an existing file keeps its mode and, where allowed, its owner.
    The folder must exist. Raises `OSError`.
    """
    target = Path(os.path.realpath(path))
    previous = _replaceable(target)
    scratch = target.with_name(SCRATCH_PATTERN.replace("*", os.urandom(8).hex()))
    try:
        _write_new(scratch, data, like=previous)
        scratch.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            scratch.unlink()
        raise
    _sync_folder(target.parent)


def make_folders(folder: Path, mode: int = 0o777) -> None:
    """Create a folder with this mode, and its missing parents, durably. Raises `OSError`."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
    for created in missing:
        _sync_folder(created.parent)


def root_around(directory: Path) -> Path | None:
    """The real root of the working tree that holds `directory`, found without starting git."""
    real = Path(os.path.realpath(directory))
    # A sandbox may leave an empty `.git` as a placeholder, which is no repository.
    for each in (real, *real.parents):
        if os.path.isfile(each / ".git" / "HEAD") or _is_pointer(each / ".git"):
            return each
    return None


def _is_pointer(dot_git: Path) -> bool:
    return os.path.isfile(dot_git) and os.path.getsize(dot_git) > 0


def _replaceable(target: Path) -> os.stat_result | None:
    # A rename asks only the folder for permission, and would replace a device or a pipe too.
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    os.close(os.open(target, os.O_WRONLY))
    return status


def _write_new(path: Path, data: bytes, like: os.stat_result | None) -> None:
    # Until it has the old file's mode, the new one must not be open to more people.
    mode = 0o666 if like is None else 0o600
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
        file.flush()
        if like is not None:
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.fchown(file.fileno(), like.st_uid, like.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(like.st_mode))
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
