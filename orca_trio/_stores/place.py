"""A file store's place on disk: locked for one writer, and kept out of git."""

from __future__ import annotations

import fcntl
import io
import os
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._files import SCRATCH_PATTERN, root_around, write_atomically
from .._logs import logger
from .._values.errors import FileSystemError

REMOVED = "the store was removed or replaced while open (by `git clean -x`?); open it again"
_SIGNATURE = b"# Written by orca_trio, to keep its stores out of git."


_editing = threading.Lock()  # two stores may be opening in one folder
_held: set[io.FileIO] = set()
_no_fork = threading.RLock()  # a fork must not fall between opening a file and listing it above


def _drop_locks_in_fork() -> None:
    # exec closes the descriptors, but a bare fork would keep the locks after their owner's death.
    while _held:
        _held.pop().close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_drop_locks_in_fork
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
            self._identity = os.fstat(self._file.fileno())
            self._acquire()
        except BaseException:
            self._close()
            raise

    def confirm(self) -> None:
        """Raise unless the lock still keeps others out."""
        if not self.is_in_place():
            raise self._error(REMOVED)

    def is_in_place(self) -> bool:
        """Whether its file is still at its path. In a fork, this raises `FileSystemError`."""
        if self.is_lost_to_a_fork:
            raise self._error("the store belongs to the process that opened it, not to its forks")
        return is_at(self._path, self._identity)

    @property
    def is_lost_to_a_fork(self) -> bool:
        """Until `release`, only a fork closes the file."""
        return self._file.closed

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


def is_at(path: Path, file: os.stat_result) -> bool:
    """Whether `path` still names the file that it once did."""
    try:
        return os.path.samestat(os.stat(path), file)
    except FileNotFoundError:
        return False


def ignore_folder(folder: Path) -> None:
    """Ignore all of a folder that belongs to one store."""
    if not (folder / ".gitignore").exists():
        _write_rules(folder, [_SIGNATURE, b"*"])


def ignore_files(folder: Path, names: Iterable[str]) -> None:
    """Ignore just these files, unless the folder is the user's, whose rules are theirs to write."""
    with _editing:
        rules = _our_rules(folder)
        if rules is None and _holds_only_stores(folder):
            rules = [_SIGNATURE, b"/.gitignore", f"/{SCRATCH_PATTERN}".encode()]
        if rules and (new := [rule for rule in map(_rule_for, names) if rule not in rules]):
            _write_rules(folder, rules + new)


def exclude_files(folder: Path, names: Sequence[str]) -> None:
    """In a folder that is the user's, list these files in the repository's `info/exclude`."""
    try:
        if _our_rules(folder) is None and (root := root_around(folder)):
            rules = [_rule_for(str(folder.relative_to(root) / name)) for name in names]
            with _editing:
                _append_rules(_common_folder(root / ".git") / "info/exclude", rules)
    except OSError as error:  # a sandbox may well keep .git read-only, and the store still works
        files = ", ".join(names)
        logger.warning("could not keep %s out of git: %s", files, error)


def _common_folder(dot_git: Path) -> Path:
    # A submodule or a linked worktree has a file that points to its folder.
    own = _pointed_at(dot_git) if dot_git.is_file() else dot_git
    return _pointed_at(own / "commondir") if (own / "commondir").is_file() else own


def _pointed_at(file: Path) -> Path:
    return file.parent / os.fsdecode(file.read_bytes().removeprefix(b"gitdir: ").rstrip(b"\r\n"))


def _append_rules(file: Path, rules: list[bytes]) -> None:
    present = file.read_bytes().splitlines() if file.exists() else []
    if new := [rule for rule in rules if rule not in present]:
        file.parent.mkdir(exist_ok=True)
        # Appended, so that nothing which the user or another process wrote can be lost.
        with file.open("ab") as stream:
            stream.write(b"\n".join([b"", _SIGNATURE, *new, b""]))


def _our_rules(folder: Path) -> list[bytes] | None:
    file = folder / ".gitignore"
    rules = file.read_bytes().splitlines() if file.is_file() else []
    return rules if rules[:1] == [_SIGNATURE] else None


def _holds_only_stores(folder: Path) -> bool:
    try:
        return all(map(_is_stores_folder, folder.iterdir()))
    except PermissionError:  # then it is somebody else's
        return False


def _is_stores_folder(entry: Path) -> bool:
    if entry.is_symlink() or not entry.is_dir():
        return False
    return _our_rules(entry) is not None or _holds_only_stores(entry)


def _rule_for(name: str) -> bytes:
    literal = re.sub(r"[\\*?\[ ]", r"\\\g<0>", name)
    # A rule cannot spell a line break, and one left in would start a rule of its own.
    return b"/" + re.sub(r"[\r\n]", "?", literal).encode(errors="surrogateescape")


def _write_rules(folder: Path, rules: list[bytes]) -> None:
    write_atomically(folder / ".gitignore", b"\n".join([*rules, b""]))
