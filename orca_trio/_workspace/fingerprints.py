"""A working tree as one hash: of HEAD, and of each file that differs from it.

Git lists the tracked changes, and meanwhile searches for new files. It then hashes those that are
not staged, as it would for a commit, in an index that has only them. No object is stored.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence

from .._planted.verdicts import names_commands
from .._tasks import in_thread
from .changes import list_untracked, resolve_base, side_by_side
from .checkout import Checkout
from .scratch import for_reading, update_index, with_empty_index

_NO_FILE, _REPOSITORY = b"000000", b"160000"
_EMPTY_BLOBS = {
    hashlib.new(algorithm, b"blob 0\0", usedforsecurity=False).hexdigest().encode()
    for algorithm in ("sha1", "sha256")
}


async def read_fingerprint(here: Checkout) -> str:
    """The string behind `Git.fingerprint`."""
    here = for_reading(here)
    top, status, untracked = await side_by_side(
        here.top, functools.partial(_read_tracked, here), functools.partial(list_untracked, here)
    )
    changes = await in_thread(_Changes, status, untracked)
    if changes.has_lost_an_empty_file:
        changes.leave_out_of_head(await _added_to_index(top))
    digest = hashlib.sha256(await in_thread(changes.summary, await _hash_unstaged(top, changes)))
    for path, is_tracked in sorted(changes.repositories.items()):
        # The summary has only the commit of an inner repository, not the edits on top of it.
        inner = top.directory / os.fsdecode(path)
        if not is_tracked and await in_thread(names_commands, inner):
            continue  # an agent may have made it
        if await in_thread((inner / ".git").exists) and await top.at(inner).top() != top:
            digest.update(b"\0%b\0%b" % (path, (await read_fingerprint(top.at(inner))).encode()))
    return digest.hexdigest()


async def _read_tracked(here: Checkout) -> bytearray:
    return await here.read(
        *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
        *("--untracked-files=no", "--ignore-submodules=none"),
    )


async def _added_to_index(top: Checkout) -> list[bytes]:
    options = ("--cached", "--name-only", "--diff-filter=A", "-z")
    listing = await top.read("diff-index", *options, await resolve_base(top, None), "--")
    return bytes(listing).split(b"\0")[:-1]


async def _hash_unstaged(top: Checkout, changes: _Changes) -> bytes:
    if not changes.unstaged:
        return b""
    async with with_empty_index(top) as scratch:
        # How git treats a file's mode and line ends depends on the entry that it replaces.
        await update_index(scratch, changes.replaced, "--index-info")
        options = ("--add", "--remove", "--replace", "--info-only", "--stdin")
        await update_index(scratch, changes.unstaged, *options)
        return bytes(await scratch.read("ls-files", "--stage", "-z"))


class _Changes:
    """What git has listed. An *entry* is `mode hash`, and is empty where there is no file."""

    def __init__(self, status: bytearray, untracked: Sequence[bytes]) -> None:
        self.unstaged: list[bytes] = []
        """The paths whose content is yet to be hashed."""
        self.replaced: list[bytes] = []
        """What the real index has for those."""
        self.repositories: dict[bytes, bool] = {}
        """The inner ones, and whether each is tracked."""
        self.has_lost_an_empty_file = False
        """Git says the same of one that only `add --intent-to-add` has told it of."""
        self._head = b""
        self._committed: dict[bytes, bytes] = {}
        self._staged: dict[bytes, bytes] = {}
        for record in bytes(status).split(b"\0"):
            if record.startswith(b"# branch.oid "):
                self._head = record
            elif record.startswith((b"1 ", b"u ")):
                self._take(record)
        for path in untracked:
            if path.endswith(b"/"):  # git refuses to stage one that has no commit
                self.repositories[path[:-1]] = False
            else:
                self.unstaged.append(path)

    def leave_out_of_head(self, paths: Sequence[bytes]) -> None:
        """Take it that HEAD has none of these."""
        self._committed.update(dict.fromkeys(paths, b""))

    def summary(self, hashed: bytes) -> bytes:
        """HEAD and the entries that differ from it, given the listing of the unstaged files."""
        entries = dict.fromkeys(self._committed, b"") | self._staged
        for record in hashed.split(b"\0")[:-1]:
            entry, _, path = record.partition(b" 0\t")
            entries[path] = entry
        differing = (path for path in entries if entries[path] != self._committed.get(path))
        return b"\0".join([self._head, *(b"%b\0%b" % (p, entries[p]) for p in sorted(differing))])

    def _take(self, record: bytes) -> None:
        if record.startswith(b"u"):  # in a conflict, our side stands for both HEAD and the index
            _, _, kind, _, mode, _, on_disk, _, name, _, path = record.split(b" ", 10)
            committed = staged = _entry(mode, name)
            is_staged = False
        else:
            _, states, kind, old_mode, mode, on_disk, old_name, name, path = record.split(b" ", 8)
            committed, staged = _entry(old_mode, old_name), _entry(mode, name)
            is_staged = states.endswith(b".")
        self._committed[path] = committed
        if kind.startswith(b"S"):
            self.repositories[path] = True
        if is_staged:
            self._staged[path] = staged
        elif on_disk == _NO_FILE:
            self.has_lost_an_empty_file |= name in _EMPTY_BLOBS
        else:
            self.unstaged.append(path)
            # Given a file's entry, git would not look at a repository that has taken its place.
            if staged and (on_disk != _REPOSITORY or mode == _REPOSITORY):
                self.replaced.append(b"%b 0\t%b" % (staged, path))


def _entry(mode: bytes, name: bytes) -> bytes:
    return b"" if mode == _NO_FILE else b"%b %b" % (mode, name)
