"""What has changed in a working tree, as git lists it. Nothing here writes or takes a lock."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeAlias

import msgspec
import trio

from .._tasks import in_thread, open_plain_nursery, require_trio
from .._values.errors import or_throw
from .checkout import Checkout
from .commands import attempt

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
"""Git's name for no files at all. As a base, it serves in a SHA-256 repository too."""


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


async def resolve_base(top: Checkout, base: str | None) -> str:
    """The hash of `base`, by default HEAD. Before the first commit, that is the empty tree."""
    if base is not None and base != EMPTY_TREE:
        return await top.commit_of(base)
    head = None if base else await top.find_commit("HEAD")
    return head or await top.line("hash-object", "-t", "tree", "--stdin")


async def list_untracked(checkout: Checkout) -> list[bytes]:
    """Their paths from the root. That of an inner repository ends in a slash."""
    options = ("--others", "--exclude-standard", "--full-name", "-z")
    return bytes(await checkout.read("ls-files", *options, "--", ":/")).split(b"\0")[:-1]


async def side_by_side(*reads: Callable[[], Awaitable[Any]]) -> list[Any]:
    """What each read gives. If several fail, the error is that of the first in the list."""

    async def take(number: int) -> None:
        results[number] = await attempt(reads[number]())

    require_trio()
    results: list[Any] = [None] * len(reads)
    async with open_plain_nursery() as nursery:
        for number in range(len(reads)):
            nursery.start_soon(take, number, name="orca_trio git")
    return [or_throw(result) for result in results]
