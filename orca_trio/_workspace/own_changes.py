"""A job's own changes: all that differs from HEAD, less what was the user's at its origin.

They are staged in a copy of the index that starts from HEAD, and are diffed or committed from
there. So what the user has staged takes no part, and a commit that a hook refuses leaves no trace.
"""

from __future__ import annotations

import os
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import trio
from msgspec.structs import replace

from .._tasks import in_thread
from .._values.errors import CommandFailed, NothingToCommit
from .blobs import FILES_AT_ONCE, HeadFile, files_in_head, write_blobs
from .changes import (
    EMPTY_TREE,
    StatusEntry,
    read_status,
    read_tree_status,
    resolve_base,
)
from .checkout import Checkout, writing_to
from .diffs import read_staged_diff
from .lines import is_overwritten, without_users_lines
from .marks import facts_of, is_executable, mark_files, text_of
from .origin import Origin, Start, origin_of
from .scratch import scratch_index
from .survey import ABSENT, version_of
from .writes import commit_index, has_staged_changes, stage_files, with_folders

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_MOST_NAMED = 20
_TIDYING_SECONDS = 30


@attrs.define
class OwnChanges:
    """Changed paths, from the root."""

    deleted: list[str] = attrs.field(factory=list)
    written: list[str] = attrs.field(factory=list)
    shared: dict[str, tuple[str, bytes]] = attrs.field(factory=dict)
    """For a file that keeps edits of the user's, its mode and its content without them."""
    tangled: list[str] = attrs.field(factory=list)
    """Those of `written` that hold work of the user's which cannot be taken out."""
    entries: list[StatusEntry] = attrs.field(factory=list)
    """The status of all these."""
    users: set[str] = attrs.field(factory=set)
    """The files whose uncommitted changes are to stay out of the commit, wholly or in part."""
    ignored: list[str] = attrs.field(factory=list)
    """Files that an agent wrote, and that a commit would leave out because git ignores them."""


async def read_own_diff(here: Checkout, base: str) -> str:
    """The patch from `base` to what `commit_own_changes` would commit, tangled files included."""
    top, origin = await _locate(here)
    async with _staged(top, await _sort_out(top, origin), keep_objects=False) as scratch:
        return await read_staged_diff(scratch, base)


async def commit_own_changes(here: Checkout, message: str) -> str:
    """The steps behind `Git.commit_changes`."""
    top, origin = await _locate(here)
    async with writing_to(top):
        changes = await _sort_out(top, origin)
        await _refuse_unless_sound(top, changes)
        before = await resolve_base(top, None)
        try:
            if changes.entries:
                async with _staged(top, changes, keep_objects=True) as scratch:
                    if await has_staged_changes(scratch):
                        await _commit(scratch, changes.users, message)
        except trio.Cancelled:
            with trio.move_on_after(_TIDYING_SECONDS, shield=True):
                if await resolve_base(top, None) != before:
                    await _catch_up(top, origin, changes, before)
            raise
        with trio.move_on_after(_TIDYING_SECONDS, shield=True):
            await _catch_up(top, origin, changes, before)
        if head := await top.find_commit("HEAD"):
            return head
        raise NothingToCommit


async def _commit(scratch: Checkout, users: set[str], message: str) -> None:
    """Commit the scratch index, and take that back if a hook has added the user's changes."""
    parent = await scratch.find_commit("HEAD") if users else None
    await commit_index(scratch, message)
    if not users:
        return
    with trio.move_on_after(_TIDYING_SECONDS, shield=True):
        before = parent or await resolve_base(scratch, EMPTY_TREE)
        if taken := users & await _paths_between(scratch, before, "HEAD"):
            taken -= {entry.path for entry in await read_status(scratch) if entry.unstaged}
        if taken:
            back = ("HEAD", parent) if parent else ("-d", "HEAD")
            await scratch.write("update-ref", "-m", "orca_trio: take back a commit", *back)
            problem = "a hook added uncommitted changes of yours, so the commit was taken back"
            raise _refusal(scratch, f"{problem}; commit or stash your changes to these", taken)


async def _paths_between(top: Checkout, old: str, new: str) -> set[str]:
    listing = await top.read("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new)
    return set(os.fsdecode(bytes(listing)).split("\0")[:-1])


async def _locate(here: Checkout) -> tuple[Checkout, Origin]:
    top = await here.top()
    if (origin := origin_of(top.directory)) is None:
        cause = "no flow began in this repository, so its own changes are unknown; open one there"
        raise top.invocation("status").failure(cause)
    return top, origin


async def _sort_out(top: Checkout, origin: Origin) -> OwnChanges:
    start, status = origin.start, await read_tree_status(top, with_ignored=True)
    changes = await in_thread(_changed_since, top.directory, start, status.entries)
    changes.ignored = await origin.ignored_work(top, status.ignored)
    both = [path for path in changes.written if path in start.users]
    for first in range(0, len(both), FILES_AT_ONCE):
        in_head = await files_in_head(top, paths := both[first : first + FILES_AT_ONCE])
        for path in paths:
            await _untangle(top, start, path, in_head.get(path), changes)
    changes.users = {entry.path for entry in status.entries} - {*changes.deleted, *changes.written}
    return changes


def _changed_since(root: Path, start: Start, entries: list[StatusEntry]) -> OwnChanges:
    changes, ignored = OwnChanges(), set(start.ignored)
    # A file that was removed from the index is listed again if it is there and not ignored.
    for path, entry in {entry.path: entry for entry in entries}.items():
        if entry.unstaged == "conflicted" or not _is_users(root, start, ignored, entry):
            changes.entries.append(entry)
            gone = (entry.unstaged or entry.staged) == "deleted"
            (changes.deleted if gone else changes.written).append(path)
    changes.tangled = _moved_from_user(root, start, changes.written)
    return changes


def _is_users(root: Path, start: Start, ignored: set[str], entry: StatusEntry) -> bool:
    file = f"{root}/{entry.path}"
    if (mark := start.users.get(entry.path)) is not None:
        return entry.path not in start.overlaid and mark.fits(file)
    is_new = entry.unstaged == "untracked" or entry.staged == "added"
    if not is_new or ignored.isdisjoint(with_folders(entry.path)):
        return False
    facts = facts_of(file)
    return facts is not None and facts.st_ctime_ns < start.began_ns


def _moved_from_user(root: Path, start: Start, written: Iterable[str]) -> list[str]:
    """The files that are the user's under another name."""
    gone = {
        mark.version
        for path, mark in start.users.items()
        if mark.lines != "" and facts_of(root / path) is None
    } - {None, ABSENT}
    return [path for path in written if gone and version_of(root / path) in gone]


async def _untangle(
    top: Checkout, start: Start, path: str, old: HeadFile | None, changes: OwnChanges
) -> None:
    """Decide on a file of the user's that has changed: it is written, shared or tangled."""
    users, file = start.users[path], top.directory / path
    facts = await in_thread(facts_of, file)
    if users.version == ABSENT or facts is None or not stat.S_ISREG(facts.st_mode):
        return  # it has no lines of the user's
    present, own = await in_thread(text_of, file), None
    old_mode, committed = (old.mode, await old.content(top, present or b"")) if old else ("", b"")
    if present is not None and users.lines is not None:
        own = await in_thread(without_users_lines, committed, users.lines, present)
    present_mode = "100755" if is_executable(facts) else "100644"
    mode = old_mode if old_mode and is_executable(facts) == users.executable else present_mode
    if own is not None and (own, mode) == (present, present_mode):
        return  # the job has rewritten all that was the user's
    if _hides_earlier_work(start, path, committed):
        changes.tangled.append(path)
    elif await in_thread(users.fits, file):  # the user has replaced all that the job had left
        changes.written.remove(path)
    elif own is None or not old_mode or (users.staged and users.unstaged):
        # Part of a new file is of no use, and what is to stay staged would be a guess.
        changes.tangled.append(path)
    else:
        changes.written.remove(path)
        changes.shared[path] = mode, own


def _hides_earlier_work(start: Start, path: str, committed: bytes) -> bool:
    """Whether the user's version is built on changes that an earlier run of the job left."""
    if (left := start.overlaid.get(path)) is None:
        return False
    users = start.users[path].lines
    return left.lines is None or users is None or not is_overwritten(committed, left.lines, users)


async def _refuse_unless_sound(top: Checkout, changes: OwnChanges) -> None:
    git_folder = await top.locate("--git-dir")
    for name, operation in _UNFINISHED.items():
        if await in_thread((git_folder / name).exists):
            raise _refusal(top, f"a {operation} is in progress; finish it or abort it")
    if paths := [entry.path for entry in changes.entries if entry.unstaged == "conflicted"]:
        raise _refusal(top, "these files have conflicts; resolve them", paths)
    if changes.tangled:
        problem = (
            "the flow's changes to these files cannot be parted from uncommitted ones of yours"
        )
        raise _refusal(top, f"{problem}; commit the files yourself", changes.tangled)
    if changes.ignored:
        problem = "an agent wrote these files, which git ignores or is told to overlook"
        remedy = "have git track them, remove them, or commit the work yourself"
        raise _refusal(top, f"{problem}; {remedy}", changes.ignored)
    inner = [entry for entry in changes.entries if entry.is_repository]
    if paths := [entry.path for entry in inner if await _holds_unsaved_work(top, entry)]:
        raise _refusal(
            top, "a commit here cannot hold the files of these inner repositories", paths
        )


async def _holds_unsaved_work(top: Checkout, entry: StatusEntry) -> bool:
    inner = top.directory / entry.path
    if entry.unstaged == "untracked":
        return True
    return await in_thread((inner / ".git").exists) and bool(await read_status(top.at(inner)))


def _refusal(top: Checkout, cause: str, paths: Iterable[str] = ()) -> CommandFailed:
    lines = [cause, *sorted(paths)[:_MOST_NAMED]]
    return top.invocation("commit").failure("\n    ".join(lines))


@asynccontextmanager
async def _staged(
    top: Checkout, changes: OwnChanges, *, keep_objects: bool
) -> AsyncIterator[Checkout]:
    inner = {e.path for e in changes.entries if e.is_repository and e.unstaged == "untracked"}
    async with scratch_index(top, keep_objects=keep_objects) as scratch:
        await scratch.write("read-tree", "--reset", await resolve_base(top, None))
        await stage_files(scratch, changes.deleted, [p for p in changes.written if p not in inner])
        if changes.shared:
            await _stage_contents(scratch, changes.shared)
        yield scratch


async def _stage_contents(scratch: Checkout, files: dict[str, tuple[str, bytes]]) -> None:
    blobs = await write_blobs(scratch, {path: content for path, (_, content) in files.items()})
    records = "".join(f"{mode} {blobs[path]}\t{path}\0" for path, (mode, _) in files.items())
    await scratch.write("update-index", "-z", "--index-info", stdin=os.fsencode(records))


async def _catch_up(top: Checkout, origin: Origin, changes: OwnChanges, before: str) -> None:
    """Bring the real index, and the user's marks, in line with the commit.

    It is needed even if nothing was committed, as a kill may have come just after the last commit.
    """
    if not changes.entries:
        return
    users, head = origin.start.users, await resolve_base(top, None)
    # A hook may have added files, or changed them.
    paths = {*changes.deleted, *changes.written, *await _paths_between(top, before, head)}
    await _reset_index(top, head, paths | changes.shared.keys())
    await stage_files(top, [], [path for path in changes.shared if users[path].staged])
    if touched := paths & users.keys():
        remaining = [entry for entry in changes.entries if entry.path in changes.shared]
        for path, mark in (await in_thread(mark_files, top.directory, remaining)).items():
            users[path] = replace(mark, staged=users[path].staged, unstaged=users[path].unstaged)
        for path in touched - changes.shared.keys():
            del users[path]
        origin.start.overlaid = {p: m for p, m in origin.start.overlaid.items() if p not in touched}
        await origin.save()


async def _reset_index(top: Checkout, head: str, paths: set[str]) -> None:
    """As `git reset -- paths`, which would try every path on every file."""
    output = await top.read(
        "diff-index", "--cached", "-z", "--no-renames", "--no-abbrev", head, "--"
    )
    fields = bytes(output).split(b"\0")
    records = [
        b"%b %b\t%b\0" % (*line[1:].split(b" ")[0:3:2], path)
        for line, path in zip(fields[:-1:2], fields[1::2], strict=True)
        if os.fsdecode(path) in paths
    ]
    if records:
        # Removals, whose mode is 0, come first: a file may have taken the place of a folder.
        await top.write("update-index", "-z", "--index-info", stdin=b"".join(sorted(records)))
        await top.ask("update-index", "-q", "--refresh")
