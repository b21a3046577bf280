"""Marks of uncommitted files, by which to tell later whether, and where, they have changed.

Every flow marks the dirty files as it begins, so reading is rationed: tracked files come first,
then small ones. A file that gets no share is known by its size and its time.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec

from .changes import StatusEntry
from .lines import sum_lines
from .survey import ABSENT, version_of

_MOST_FILES_READ = 500
_MOST_BYTES_READ = 1024 * 1024
_MOST_BYTES_OF_A_FILE = 512 * 1024


class Mark(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One dirty file, as it was at some moment."""

    version: str | None
    """As `version_of` gives it, or None if the file was not read."""
    stamp: str
    """Its size and its time."""
    executable: bool
    staged: bool
    unstaged: bool
    lines: str | None = None
    """The checksums of its lines, if it was read and is text."""

    def fits(self, file: str | Path) -> bool:
        """Whether the file is still like this. It blocks."""
        facts = facts_of(file)
        if is_executable(facts) != self.executable:
            return False
        if self.version is None:
            return _stamp(facts) == self.stamp
        return version_of(file) == self.version


def facts_of(file: str | Path) -> os.stat_result | None:
    """What `lstat` says, or None if the file is not there."""
    try:
        return os.lstat(file)
    except OSError:
        return None


def is_executable(facts: os.stat_result | None) -> bool:
    """Whether git would give a file the executable bit."""
    return facts is not None and stat.S_ISREG(facts.st_mode) and bool(facts.st_mode & stat.S_IXUSR)


def _stamp(facts: os.stat_result | None) -> str:
    return ABSENT if facts is None else f"{facts.st_size} bytes at {facts.st_mtime_ns}"


def mark_files(root: Path, entries: Iterable[StatusEntry]) -> dict[str, Mark]:
    """A mark for each path of a status. It blocks."""
    found = [(entry, facts_of(f"{root}/{entry.path}")) for entry in entries]
    found.sort(key=lambda each: (each[0].unstaged == "untracked", _size(each[1])))
    marks: dict[str, Mark] = {}
    bytes_left = _MOST_BYTES_READ
    for entry, facts in found:
        version = lines = None
        if facts is None or not stat.S_ISREG(facts.st_mode):
            version = ABSENT if facts is None else version_of(root / entry.path)
        elif len(marks) < _MOST_FILES_READ and _size(facts) <= min(
            bytes_left, _MOST_BYTES_OF_A_FILE
        ):
            bytes_left -= facts.st_size
            version, lines = version_of(root / entry.path), _lines_of(root / entry.path)
        # A file that was removed from the index is listed once more, as untracked.
        staged = entry.staged is not None or entry.path in marks
        marks[entry.path] = Mark(
            version, _stamp(facts), is_executable(facts), staged, entry.unstaged is not None, lines
        )
    return marks


def _size(facts: os.stat_result | None) -> int:
    return 0 if facts is None else facts.st_size


def _lines_of(file: Path) -> str | None:
    content = text_of(file)
    return None if content is None else sum_lines(content)


def text_of(file: Path) -> bytes | None:
    """The content of a file, unless it is unreadable, binary or too long to compare by lines."""
    try:
        with file.open("rb") as stream:
            content = stream.read(2 * _MOST_BYTES_OF_A_FILE + 1)
    except OSError:
        return None
    return None if b"\0" in content or len(content) > 2 * _MOST_BYTES_OF_A_FILE else content
