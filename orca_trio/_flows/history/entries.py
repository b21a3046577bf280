"""What a job's history holds: one JSON entry on each line, and a summary in a file of its own.

A *piece* of work is one start of the job, a stage, a cycle, the end of a loop, or a run. It has an
entry for its beginning and one for its end, and any number for the things that it did.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from ..._values.outcomes import Usage

PieceKind: TypeAlias = Literal["start", "stage", "cycle", "loop", "run"]
DeedKind: TypeAlias = Literal[
    "command", "tool", "output", "text", "draft", "denial", "notice", "retry", "again", "message"
]
"""A draft is the text that an agent is still writing, a message is one that it was sent, and
`again` tells why work was repeated."""
JobStatus: TypeAlias = Literal["running", "finished", "failed", "cancelled", "killed"]

TRIMMED = "older details were dropped, to keep the history small"
UNWRITTEN = "a part of the history could not be written"


class _AnyEntry(msgspec.Struct, omit_defaults=True, gc=False):
    id: int
    """That of the piece."""
    time: float


class PieceBegan(_AnyEntry, tag="began"):
    parent: int
    kind: PieceKind
    name: str
    number: int | None = None
    """Which start of the job or which cycle this is, or how many cycles a loop has finished."""
    prompt: str | None = None
    directory: str | None = None
    """Where a run works, if that is not the job's repository."""
    run_id: str | None = None


class PieceEnded(_AnyEntry, tag="ended"):
    status: str
    error: str | None = None
    traceback: str | None = None
    usage: Usage | None = None
    remaining: float | None = None
    stop_reason: str | None = None
    backend: str | None = None
    session_id: str | None = None
    answer: str | None = None


class Deed(_AnyEntry, tag="did"):
    kind: DeedKind
    text: str
    call: int = 0
    """It pairs an output with its command or tool."""
    failed: bool = False


class PieceChanged(_AnyEntry, tag="changed"):
    paths: list[str]
    more: int = 0
    """How many other files there were."""


class PieceUsed(_AnyEntry, tag="used"):
    """A run's usage so far, in case it never ends."""

    usage: Usage


class HistoryGap(_AnyEntry, tag="gap"):
    """Entries are missing. It belongs to no piece."""

    reason: str


HistoryEntry: TypeAlias = PieceBegan | PieceEnded | Deed | PieceChanged | PieceUsed | HistoryGap


class JobSummary(msgspec.Struct):
    """How the latest start went, so that listing jobs need not read their histories."""

    status: JobStatus = "running"
    """A job that is killed leaves `running` here."""
    starts: int = 0
    began: float = 0.0
    ended: float | None = None
    usage: Usage = msgspec.field(default_factory=Usage)
    """Of all starts together."""
    error: str | None = None


_decode = msgspec.json.Decoder(HistoryEntry).decode


def read_entries(history: Path) -> Iterator[tuple[HistoryEntry, bytes]]:
    """Each entry with its line. What a kill has torn, or is still being written, is passed over."""
    with contextlib.suppress(FileNotFoundError), history.open("rb", buffering=1 << 20) as lines:
        for line in lines:
            try:
                yield _decode(line), line
            except (msgspec.DecodeError, UnicodeError):
                continue


def read_summary(file: Path) -> JobSummary:
    """The summary, or that of a job which has not started if there is none to read."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=JobSummary)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return JobSummary()
