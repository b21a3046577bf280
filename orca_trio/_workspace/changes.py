"""What has changed in a working tree: as typed entries, as a patch and as a fingerprint.

Diffs and fingerprints come from here, so they write nothing to the repository and take no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import attrs
import msgspec
import trio

from .._files import file_error
from .._planted.verdicts import names_commands
from .._tasks import in_thread
from .checkout import Checkout, git_environment

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
"""Git's name for no files at all. As a base, it serves in a SHA-256 repository too."""

_SCRATCH_SETTINGS = (
    "core.abbrev=12",
    "core.bigFileThreshold=512m",
    "core.hooksPath=/dev/null",
    "core.ignoreStat=false",
    "core.looseCompression=0",
    "core.safecrlf=false",
    "core.splitIndex=false",
    "diff.indentHeuristic=true",
)


Change: TypeAlias = Literal["added", "modified", "deleted", "untracked", "conflicted"]

_CHANGES: dict[str, Change | None] = {
    ".": None,
    "A": "added",
    "D": "deleted",
    "M": "modified",
    "T": "modified",
}
_OVERLOOKED = re.compile(rb"(?:^|\0)[a-zS] ([^\0]+)")
_BYTES_PER_STEP = 16384  # parsed between two checkpoints


# Tens of thousands of ordinary objects would set off a full collection, which stalls the loop.
class StatusEntry(msgspec.Struct, frozen=True, gc=False):
    """One changed path, from `Git.status`. A rename is a deletion and an addition."""

    path: str
    """Relative to the directory of the `Git`, as `add` and `fs()` take it."""
    staged: Change | None
    """How the index differs from HEAD: `"added"`, `"modified"`, `"deleted"` or None."""
    unstaged: Change | None
    """How the file differs from the index: one of those, `"untracked"` or `"conflicted"`."""
    is_repository: bool = False
    """Whether it is a submodule, or another repository inside this one."""


class TreeStatus(msgspec.Struct):
    """All that one `git status` tells."""

    head: str | None = None
    """None before the first commit."""
    entries: list[StatusEntry] = []
    ignored: list[str] = []
    """Ignored files, and folders that are ignored as a whole. It is empty unless asked for."""


async def read_status(checkout: Checkout) -> tuple[StatusEntry, ...]:
    """Every changed path of the whole working tree."""
    prefix = await checkout.line("rev-parse", "--show-prefix")
    return tuple((await read_tree_status(checkout, prefix=prefix)).entries)


async def read_tree_status(
    checkout: Checkout, *, prefix: str = "", with_ignored: bool = False
) -> TreeStatus:
    """Ask one git process. The paths of entries start at `prefix`, which by default is the root."""
    output = await checkout.read(
        *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
        *("--untracked-files=all", "--ignore-submodules=none"),
        "--ignored=matching" if with_ignored else "--ignored=no",
    )
    status = TreeStatus()
    for records in _batches(output):
        for record in records:
            if record[0] == "!":
                status.ignored.append(record[2:].removesuffix("/"))
            elif record[0] != "#":
                status.entries.append(_parse(record, prefix))
            elif record.startswith("# branch.oid ") and not record.endswith("(initial)"):
                status.head = record.rpartition(" ")[2]
        await trio.lowlevel.checkpoint()
    return status


async def read_overlooked(top: Checkout) -> list[str]:
    """The tracked files that are marked `--assume-unchanged` or `--skip-worktree`."""
    listing = await top.read("ls-files", "-v", "-z")
    return await in_thread(lambda: [os.fsdecode(path) for path in _OVERLOOKED.findall(listing)])


def _batches(output: bytearray) -> Iterator[list[str]]:
    start = 0
    while start < len(output):
        end = output.index(0, min(start + _BYTES_PER_STEP, len(output) - 1))
        yield os.fsdecode(bytes(output[start:end])).split("\0")
        start = end + 1


def _parse(record: str, prefix: str) -> StatusEntry:
    if record.startswith("?"):
        path = _relative(record[2:].removesuffix("/"), prefix)
        return StatusEntry(path, None, "untracked", record.endswith("/"))
    conflicted = record.startswith("u")
    _, states, kind, *_, path = record.split(" ", 10 if conflicted else 8)
    path, is_repository = _relative(path, prefix), kind.startswith("S")
    if conflicted:
        return StatusEntry(path, None, "conflicted", is_repository)
    return StatusEntry(path, _CHANGES[states[0]], _CHANGES[states[1]], is_repository)


def _relative(path: str, prefix: str) -> str:
    return posixpath.relpath(f"/{path}", f"/{prefix}") if prefix else path


async def read_diff(here: Checkout, base: str | None) -> str:
    """The patch behind `Git.diff`."""
    top = attrs.evolve(await here.top(), env=git_environment(*_SCRATCH_SETTINGS))
    start = await resolve_base(top, base)
    untracked = await top.read("ls-files", "--others", "--exclude-standard", "-z")
    if not untracked:
        return await _read_patch(top, start)
    async with _with_copy_of_index(top) as scratch:
        entries = await in_thread(_placeholders, untracked, start)
        await _update_index(scratch, entries, "--index-info")
        return await _read_patch(scratch, start)


def _placeholders(untracked: bytearray, any_hash: str) -> list[bytes]:
    """Entries that no file matches, so that git reads the files themselves and stores nothing."""
    start = f"100644 {any_hash} 0\t".encode()
    # A name that ends in a slash is an inner repository.
    return [start + path for path in untracked.split(b"\0")[:-1] if not path.endswith(b"/")]


async def read_staged_diff(top: Checkout, base: str | None) -> str:
    """The patch from a commit to the index."""
    return await _read_patch(top, await resolve_base(top, base), "--cached")


async def _read_patch(top: Checkout, start: str, *options: str) -> str:
    # Unlike `git diff`, this reads none of the settings for prefixes, context or drivers.
    patch = await top.read(
        "diff-index", *options, "--patch", "-M", "--ignore-submodules=dirty", start, "--"
    )
    return patch.decode(errors="replace")


async def read_fingerprint(here: Checkout) -> str:
    """The string behind `Git.fingerprint`."""
    top = attrs.evolve(await here.top(), env=git_environment(*_SCRATCH_SETTINGS))
    status = await read_tree_status(top)
    parts = [status.head or "", await _list_differences(top, status)]
    repositories = [entry for entry in status.entries if entry.is_repository]
    for entry in sorted(repositories, key=lambda entry: entry.path):
        # That list has only the commit of an inner repository, not the edits on top of it.
        inner = top.directory / entry.path
        if entry.unstaged == "untracked" and await in_thread(names_commands, inner):
            continue  # an agent may have made it
        if await in_thread((inner / ".git").exists) and await top.at(inner).top() != top:
            parts += [entry.path, await read_fingerprint(top.at(inner))]
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()


async def _list_differences(top: Checkout, status: TreeStatus) -> str:
    """The path, mode and hash of each file that differs from HEAD, whether staged or not."""
    if not status.entries:
        return ""
    deleted, written = await in_thread(_unstaged_paths, status.entries)
    async with _with_copy_of_index(top) as scratch:
        # Deletions come first, as a file may have taken the place of a folder, or the reverse.
        await _update_index(scratch, deleted, "--force-remove", "--stdin")
        options = ("--add", "--remove", "--replace", "--info-only", "--stdin")
        await _update_index(scratch, written, *options)
        return await scratch.line(
            *("diff-index", "--cached", "--raw", "-z", "--no-renames", "--no-abbrev"),
            *("--ignore-submodules=none", status.head or await resolve_base(top, EMPTY_TREE), "--"),
        )


def _unstaged_paths(entries: Sequence[StatusEntry]) -> tuple[list[bytes], list[bytes]]:
    """Those of deleted files, and those of the others."""
    deleted: list[bytes] = []
    written: list[bytes] = []
    for entry in entries:
        # Git refuses to stage an inner repository that has no commit.
        if entry.unstaged and not (entry.is_repository and entry.unstaged == "untracked"):
            (deleted if entry.unstaged == "deleted" else written).append(os.fsencode(entry.path))
    return deleted, written


async def _update_index(scratch: Checkout, records: list[bytes], *options: str) -> None:
    if records:
        listing = b"\0".join([*records, b""])
        await scratch.invocation("update-index", "-z", *options, stdin=listing).read()


async def resolve_base(top: Checkout, base: str | None) -> str:
    """The hash of `base`, by default HEAD. Before the first commit, that is the empty tree."""
    if base is not None and base != EMPTY_TREE:
        return await top.commit_of(base)
    head = None if base else await top.find_commit("HEAD")
    return head or await top.line("hash-object", "-t", "tree", "--stdin")


@contextlib.asynccontextmanager
async def scratch_index(top: Checkout, *, keep_objects: bool = False) -> AsyncIterator[Checkout]:
    """The same working tree with a copy of its index. New objects go with the copy, unless kept."""
    settings = ("core.splitIndex=false",) if keep_objects else _SCRATCH_SETTINGS
    async with _with_copy_of_index(attrs.evolve(top, env=git_environment(*settings))) as scratch:
        if not keep_objects:
            own = Path(scratch.env["GIT_INDEX_FILE"]).with_name("objects")
            await in_thread(_make_object_folder, own, await top.locate("--git-path", "objects"))
            scratch = attrs.evolve(scratch, env={**scratch.env, "GIT_OBJECT_DIRECTORY": str(own)})
        yield scratch


@contextlib.asynccontextmanager
async def _with_copy_of_index(top: Checkout) -> AsyncIterator[Checkout]:
    index = await top.locate("--git-path", "index")
    async with _scratch_folder() as folder:
        await in_thread(_copy_index, index, folder / "index")
        yield attrs.evolve(top, env={**top.env, "GIT_INDEX_FILE": f"{folder}/index"})


@contextlib.asynccontextmanager
async def _scratch_folder() -> AsyncIterator[Path]:
    try:
        folder = await in_thread(lambda: tempfile.mkdtemp(prefix="orca-git-"))
        try:
            yield Path(folder)
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(shutil.rmtree, folder, True)
    except OSError as error:
        raise file_error(error.filename or "the temporary folder", error) from error


def _make_object_folder(folder: Path, fallback: Path) -> None:
    (folder / "info").mkdir(parents=True)
    (folder / "info/alternates").write_bytes(os.fsencode(fallback) + b"\n")


def _copy_index(index: Path, copy: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # nothing was ever staged
        # Git rereads files that are as new as the index, so the copy must not look newer.
        written = index.stat()
        shutil.copyfile(index, copy)
        os.utime(copy, ns=(written.st_atime_ns, written.st_mtime_ns))
