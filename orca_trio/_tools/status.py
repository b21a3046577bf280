"""What has changed in a working tree, as typed entries."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from typing import Literal, TypeAlias

import msgspec
import trio

from .checkout import Checkout

Change: TypeAlias = Literal["added", "modified", "deleted", "untracked", "conflicted"]

_CHANGES: dict[str, Change | None] = {
    ".": None,
    "A": "added",
    "D": "deleted",
    "M": "modified",
    "T": "modified",
}
_BYTES_PER_STEP = 16384  # parsed between two checkpoints


# Tens of thousands of ordinary objects would set off a full collection, which stalls the loop.
class StatusEntry(msgspec.Struct, frozen=True, gc=False):
    """One changed path. A rename is a deletion and an addition."""

    path: str
    """Relative to the tool's directory, as `add` and `fs()` take it."""
    staged: Change | None
    unstaged: Change | None
    is_repository: bool = False
    """Whether it is a submodule, or another repository inside this one."""


async def read_status(checkout: Checkout) -> tuple[StatusEntry, ...]:
    """Every changed path of the whole working tree."""
    prefix = await checkout.line("rev-parse", "--show-prefix")
    output = await checkout.read(
        "status",
        "--porcelain=v2",
        "-z",
        "--no-renames",
        "--untracked-files=all",
        "--ignore-submodules=none",
    )
    entries: list[StatusEntry] = []
    for records in _batches(output):
        entries += (_parse(record, prefix) for record in records if not record.startswith("#"))
        await trio.lowlevel.checkpoint()
    return tuple(entries)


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
