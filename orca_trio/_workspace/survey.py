"""What a working tree holds at one moment, and how two such moments differ.

A file's *version* is a short text that stands for its content. It is git's own name for that
content, so that a file which is committed between two surveys has not changed.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._files import root_around as root_around
from .._tasks import in_thread
from .checkout import Checkout

ABSENT = ""
"""The version of a file that is not there."""

_MOST_HASHED_BYTES = 16 * 1024 * 1024  # a larger file is known by its size and its time
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}


class DirtyFile(NamedTuple):
    """A path that git lists as changed or untracked."""

    version: str
    committed: str
    """Its version in HEAD."""
    stamp: tuple[int, ...]
    """As long as this stays the same, the file need not be read again."""


class TreeState(msgspec.Struct, frozen=True):
    """A commit, and the files that differ from it, by their paths from the root."""

    head: str | None
    """None before the first commit."""
    dirty: Mapping[str, DirtyFile]


class FileChange(NamedTuple):
    """The versions of one path."""

    before: str
    after: str
    committed: str
    """What HEAD had before the change, and so what `git checkout .` would bring back."""


async def take_survey(top: Checkout, earlier: TreeState | None = None) -> TreeState:
    """Look at the tree, with one git process. Files that `earlier` has read are not read again."""
    output = await top.read(
        *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
        *("--untracked-files=all", "--ignore-submodules=none"),
    )
    known = {} if earlier is None else earlier.dirty
    return await in_thread(_survey_of, top.directory, bytes(output), known)


def _survey_of(root: Path, status: bytes, known: Mapping[str, DirtyFile]) -> TreeState:
    head, dirty = None, {}
    for record in filter(None, os.fsdecode(status).split("\0")):
        if record.startswith("# branch.oid ") and not record.endswith(")"):
            head = record.rpartition(" ")[2]
        elif record[0] in _FIELDS_BEFORE_PATH:
            *fields, path = record.split(" ", _FIELDS_BEFORE_PATH[record[0]])
            path = path.removesuffix("/")
            if path in dirty:  # removed from the index, and listed again as untracked
                continue
            committed = {"1": fields[6:7], "u": fields[8:9]}.get(record[0], [ABSENT])[0]
            file = os.path.join(root, path)
            dirty[path] = _examine(file, _unless_null(committed), known.get(path), head)
    return TreeState(head, dirty)


def _examine(file: str, committed: str, known: DirtyFile | None, head: str | None) -> DirtyFile:
    try:
        facts = os.lstat(file)
    except OSError:
        return DirtyFile(ABSENT, committed, ())
    stamp = (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino)
    same = known is not None and known.stamp == stamp
    return DirtyFile(known.version if known and same else version_of(file, head), committed, stamp)


def version_of(file: str | Path, like: str | None = None) -> str:
    """The version of a file as it is on disk. `like` is any hash from its repository. It blocks."""
    try:
        facts = os.lstat(file)
        if stat.S_ISLNK(facts.st_mode):
            content = os.fsencode(os.readlink(file))
        elif not stat.S_ISREG(facts.st_mode):
            return "no file"
        elif facts.st_size > _MOST_HASHED_BYTES:
            return f"{facts.st_size} bytes at {facts.st_mtime_ns}"
        else:
            content = Path(file).read_bytes()
    except OSError as error:
        return "unreadable" if isinstance(error, PermissionError) else ABSENT
    algorithm = "sha256" if len(like or "") == 64 else "sha1"
    blob = b"blob %d\0%b" % (len(content), content)
    return hashlib.new(algorithm, blob, usedforsecurity=False).hexdigest()


async def changes_between(top: Checkout, old: TreeState, new: TreeState) -> dict[str, FileChange]:
    """The files whose content differs, committed or not. `new` must be of the present moment."""
    commits = dict(await _committed_between(top, old.head, new.head))

    def compare() -> Iterator[tuple[str, FileChange]]:
        for path in {*old.dirty, *new.dirty, *commits}:
            was, now = old.dirty.get(path), new.dirty.get(path)
            if was is not None:
                after = now.version if now else version_of(top.directory / path, new.head)
                change = FileChange(was.version, after, was.committed)
            else:
                before = commits[path][0] if path in commits else new.dirty[path].committed
                change = FileChange(before, now.version if now else commits[path][1], before)
            if change.before != change.after:
                yield path, change

    return {} if old == new else await in_thread(lambda: dict(compare()))


async def _committed_between(
    top: Checkout, old: str | None, new: str | None
) -> list[tuple[str, tuple[str, str]]]:
    if old == new:
        return []
    trees = [each or await top.line("hash-object", "-t", "tree", "--stdin") for each in (old, new)]
    output = await top.read("diff-tree", "-r", "-z", "--no-renames", "--no-abbrev", *trees)
    fields = os.fsdecode(bytes(output)).split("\0")
    versions = (line.split(" ")[2:4] for line in fields[:-1:2])
    return [
        (path, (_unless_null(before), _unless_null(after)))
        for path, (before, after) in zip(fields[1::2], versions, strict=True)
    ]


def _unless_null(name: str) -> str:
    return name if name.strip("0") else ABSENT
