"""The steps of each change to a repository. Each holds the write lock from first to last.

`git add` tries every pathspec on every file. So a long list is matched here, against one listing
of the changes, and git is handed the files by name. What matches nothing still goes to `git add`,
which knows what to say of a path that is missing or ignored.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence

from .._tasks import in_thread
from .._values.ambient import resolve_directory
from .._values.errors import BranchAlreadyExists, CommandFailed, NothingToCommit, PushRejected
from .changes import StatusEntry, read_status
from .checkout import Checkout, as_name, writing_to

_SWITCH_GRACE = 30.0  # a working tree stopped between two commits looks like the user's own edits

_MOST_PATHSPECS = 100


async def commit(here: Checkout, message: str) -> str:
    async with writing_to(here):
        if not await has_staged_changes(here) and not await here.find_commit("MERGE_HEAD"):
            raise NothingToCommit
        await commit_index(here, message)
        return await here.commit_of("HEAD")


async def commit_index(here: Checkout, message: str) -> None:
    """Run `git commit`, for a caller that holds the write lock."""
    # The cleanup mode is named because others drop lines that start with "#".
    options = ("--quiet", "--cleanup=whitespace", "--file=-")
    await here.write("commit", *options, stdin=message.encode(errors="replace"))


async def has_staged_changes(here: Checkout) -> bool:
    plain = ("--no-ext-diff", "--no-textconv", "--no-relative", "--ignore-submodules=none")
    return await here.ask("diff", "--cached", "--quiet", *plain) is None


async def branch(here: Checkout, name: str) -> None:
    async with writing_to(here):
        if await here.has_branch(name):
            raise BranchAlreadyExists(name)
        await here.write("branch", "--no-track", as_name(name))


async def checkout(here: Checkout, ref: str) -> None:
    # Without the "--", a ref that names a file would throw away that file's edits.
    await _switch(here, "checkout", "--quiet", "--no-overwrite-ignore", as_name(ref), "--")


async def fast_forward(here: Checkout, ref: str) -> None:
    plain = ("--no-squash", "--no-autostash", "--no-overwrite-ignore")
    await _switch(here, "merge", "--quiet", "--ff-only", *plain, as_name(ref))


async def _switch(here: Checkout, *arguments: str) -> None:
    async with writing_to(here):
        await here.write(*arguments, grace=_SWITCH_GRACE)


async def push(here: Checkout, remote: str, name: str | None) -> None:
    async with writing_to(here):
        ref = f"refs/heads/{name or await here.current_branch()}"
        await here.read("show-ref", "--verify", ref)  # a refspec would take "*" for every branch
        options = ("--porcelain", "--set-upstream", "--no-follow-tags")
        try:
            await here.write("push", *options, as_name(remote), f"{ref}:{ref}")
        except CommandFailed as error:
            if refusals := [line for line in error.stdout.splitlines() if line.startswith("!\t")]:
                reasons = [refusal.rpartition("\t")[2] for refusal in refusals]
                raise PushRejected(remote, "\n".join([*reasons, error.stderr])) from error
            raise


async def add(here: Checkout, paths: Sequence[str]) -> None:
    paths = await in_thread(lambda: [_pathspec(path) for path in paths])
    async with writing_to(here):
        await (_add if len(paths) <= _MOST_PATHSPECS else _add_many)(here, paths)


def _pathspec(path: str) -> str:
    if not path:
        raise ValueError('a path must not be empty; "." is the whole folder')
    if "\0" in path:  # it would pass as two paths
        raise ValueError(f"a path cannot hold a null character: {path!r}")
    if not os.path.isabs(path):
        return path
    # In a worktree, a path into the original means the same place in the copy.
    whole = not os.path.islink(path)  # a link is staged itself, so it must not be followed
    folder, name = (path, "") if whole else os.path.split(path)
    return str(resolve_directory(folder) / name)


async def _add(here: Checkout, paths: Sequence[str]) -> None:
    from_stdin = ("--pathspec-from-file=-", "--pathspec-file-nul")
    await here.write("--literal-pathspecs", "add", *from_stdin, stdin=_listing(paths))


async def _add_many(here: Checkout, paths: Sequence[str]) -> None:
    top = await here.top()
    start = os.path.join(top.directory, await here.line("rev-parse", "--show-prefix"))
    changes, tracked = await read_status(top), await top.read("ls-files", "-z")

    def match() -> tuple[list[str], list[str], list[str]]:
        named = {os.path.relpath(os.path.join(start, path), top.directory): path for path in paths}
        known = [*os.fsdecode(bytes(tracked)).split("\0"), *(entry.path for entry in changes)]
        places = {place for path in known for place in with_folders(path)}
        unknown = [path for place, path in named.items() if place not in places]
        return unknown, *_split(changes, set(named))

    unknown, deleted, written = await in_thread(match)
    for first in range(0, len(unknown), _MOST_PATHSPECS):
        await _add(here, unknown[first : first + _MOST_PATHSPECS])
    await stage_files(top, deleted, written)


async def stage_files(top: Checkout, deleted: Sequence[str], written: Sequence[str]) -> None:
    """Stage files by their paths from the root, at a cost that is linear in their number."""
    # Deletions come first, as a file may have taken the place of a folder, or the reverse.
    for paths, options in (deleted, ["--force-remove"]), (written, ["--add", "--remove"]):
        if paths:
            listing = await in_thread(_listing, paths)
            await top.write("update-index", *options, "-z", "--stdin", stdin=listing)


def _split(changes: Sequence[StatusEntry], named: set[str]) -> tuple[list[str], list[str]]:
    """The deleted files at or under the named places, and the other changed ones."""
    chosen = [e for e in changes if e.unstaged and not named.isdisjoint(with_folders(e.path))]
    return (
        [entry.path for entry in chosen if entry.unstaged == "deleted"],
        [entry.path for entry in chosen if entry.unstaged != "deleted"],
    )


def with_folders(path: str) -> Iterator[str]:
    """A relative path, and each folder above it up to `.`."""
    while path:
        yield path
        path = posixpath.dirname(path)
    yield "."


def _listing(paths: Iterable[str]) -> bytes:
    return b"\0".join(map(os.fsencode, paths))
