"""Reads a job's history back, as one tree that spans all its starts. Everything here blocks.

The tree is that of the latest start, to which earlier work is added wherever it still counts. A
stage that was skipped has all that it did when it ran. Work that carries on from a failure or a
kill has what came before it, and a loop has the cycles that it did not repeat. What was done again
from its beginning shows only the new work.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TypeAlias

import attrs
import msgspec

from ..._values.outcomes import Usage
from .entries import (
    UNWRITTEN,
    Deed,
    DeedKind,
    HistoryEntry,
    HistoryGap,
    JobSummary,
    PieceBegan,
    PieceChanged,
    PieceEnded,
    PieceKind,
    PieceUsed,
    read_entries,
    read_summary,
)
from .folders import JobFolder

_Address: TypeAlias = tuple[tuple[str, str, int | None], ...]
_NO_USAGE = Usage()


class Piece(msgspec.Struct, eq=False, gc=False):
    """A start of the job, a stage, a cycle, the end of a loop, or a run."""

    began: PieceBegan
    start: int
    """Which start of the job it belongs to."""
    ended: PieceEnded | None = None
    status: str = "running"
    seconds: float = 0.0
    usage: Usage = _NO_USAGE
    """With that of all beneath it."""
    children: list[Piece] = []
    deeds: list[Deed] = []
    files: list[str] = []
    more_files: int = 0
    original: Piece | None = None
    """For a stage that was skipped: the stage when it ran."""

    @property
    def kind(self) -> PieceKind:
        return self.began.kind

    @property
    def name(self) -> str:
        """That of a run is the backend which had it last."""
        return (self.ended and self.ended.backend) or self.began.name

    @property
    def error(self) -> str | None:
        return self.ended.error if self.ended else None


@attrs.frozen
class JobHistory:
    """All that a job remembers."""

    starts: list[Piece]
    """Oldest first."""
    gaps: list[str]
    """Why something is missing, if anything is."""

    @property
    def work(self) -> list[Piece]:
        """The top of the job's tree."""
        return self.starts[-1].children if self.starts else []

    @property
    def stages(self) -> list[Piece]:
        """The last try at each outermost stage that the latest start reached."""
        latest = (piece for piece in self.work if piece.start == self.starts[-1].start)
        return list({piece.name: piece for piece in latest if piece.kind == "stage"}.values())

    @property
    def notes(self) -> list[str]:
        """Why the loops at the top of the tree ran again."""
        return [deed.text for start in self.starts[-1:] for deed in start.deeds]


class RunStep(msgspec.Struct, omit_defaults=True, gc=False):
    """A deed, and with a tool call its output."""

    kind: DeedKind
    time: float
    text: str
    output: str | None = None
    failed: bool = False


def steps_of(piece: Piece) -> list[RunStep]:
    """What a piece did, in order."""
    steps, calls = [], {}
    for deed in piece.deeds:
        if deed.kind != "output":
            steps.append(RunStep(deed.kind, deed.time, deed.text))
            calls[deed.call] = steps[-1]
        elif deed.call and deed.call in calls:
            calls[deed.call].output, calls[deed.call].failed = deed.text, deed.failed
        elif deed.failed:
            steps.append(RunStep("tool", deed.time, "a tool call", deed.text, failed=True))
    return steps


def summary_of(folder: JobFolder) -> JobSummary:
    """The job's summary, with the status that its lock gives it."""
    # Looking both before and after keeps a job that is just starting or ending from seeming killed.
    was_running = folder.is_running()
    summary = read_summary(folder.summary)
    if was_running or (summary.status == "running" and folder.is_running()):
        return msgspec.structs.replace(summary, status="running", ended=None, error=None)
    if summary.status == "running":
        summary.status = "killed"
        with contextlib.suppress(OSError):
            summary.began = summary.began or folder.path.stat().st_mtime
            summary.ended = summary.began
            summary.ended = max(summary.began, folder.history.stat().st_mtime)
    return summary


def read_history(folder: JobFolder, summary: JobSummary) -> JobHistory:
    """The job's history, given what `summary_of` has just said."""
    reader = _HistoryReader()
    for entry, _ in read_entries(folder.history):
        reader.take(entry)
    latest: dict[_Address, Piece] = {}
    for start in reader.starts:
        if start.ended or start is not reader.starts[-1] or summary.status == "killed":
            _settle(start, "unfinished" if start.ended else "killed", reader.last_seen[start])
        elif summary.status == "running":
            _settle(start, "running", time.time())
        else:  # the disk had room for the summary alone
            _settle(start, "unknown", reader.last_seen[start])
            reader.gaps[UNWRITTEN] = None
        if len(reader.starts) > 1:
            _inherit(start, (), latest)
    for start in reader.starts[-1:]:
        for child in start.children:
            _sum_usage(child)
    return JobHistory(reader.starts, list(reader.gaps))


class _HistoryReader:
    """Makes a tree for each start."""

    def __init__(self) -> None:
        self.starts: list[Piece] = []
        self.last_seen: dict[Piece, float] = {}
        self.gaps: dict[str, None] = {}
        self._pieces: dict[int, Piece] = {}

    def take(self, entry: HistoryEntry) -> None:
        if type(entry) is HistoryGap:
            self.gaps[entry.reason] = None
            return
        if type(entry) is PieceBegan:
            self._begin(entry)
        elif (piece := self._pieces.get(entry.id)) is None:
            return
        elif type(entry) is Deed:
            piece.deeds.append(entry)
        elif type(entry) is PieceEnded:
            piece.ended, piece.usage = entry, entry.usage or _NO_USAGE
        elif type(entry) is PieceUsed:
            piece.usage = entry.usage
        elif type(entry) is PieceChanged:
            piece.files, piece.more_files = [*dict.fromkeys(piece.files + entry.paths)], entry.more
        self.last_seen[self.starts[-1]] = entry.time

    def _begin(self, entry: PieceBegan) -> None:
        if entry.kind == "start":
            piece = Piece(entry, entry.number or 1)
            self.starts.append(piece)
        else:
            if not self.starts:  # its own line could not be written
                self._begin(PieceBegan(entry.parent, entry.time, 0, "start", ""))
            parent = self._pieces.get(entry.parent) or self.starts[-1]
            parent.children.append(piece := Piece(entry, parent.start))
        self._pieces[entry.id] = piece


def _settle(piece: Piece, if_open: str, last_seen: float) -> None:
    """Give a piece and those beneath it their status and their time."""
    piece.status = piece.ended.status if piece.ended else if_open
    piece.seconds = max(0.0, (piece.ended.time if piece.ended else last_seen) - piece.began.time)
    if piece.deeds:
        piece.deeds = [*_without_old_drafts(piece.deeds)][::-1]
    for child in piece.children:
        _settle(child, if_open, last_seen)


def _without_old_drafts(deeds: list[Deed]) -> Iterator[Deed]:
    """The newest first."""
    has_newer_text = False
    for deed in reversed(deeds):
        if deed.kind != "draft" or not has_newer_text:
            yield deed
        has_newer_text = has_newer_text or deed.kind in ("draft", "text")


def _name_of(piece: Piece) -> tuple[str, str, int | None]:
    return piece.kind, piece.began.name, piece.began.number if piece.kind == "cycle" else None


def _inherit(piece: Piece, address: _Address, latest: dict[_Address, Piece]) -> None:
    """Add earlier work to a piece and those beneath it. `latest` has the last try at each."""
    earlier = latest.get(address)
    if piece.status == "skipped":
        piece.original = earlier
        return
    for child in piece.children:
        if child.kind in ("stage", "cycle"):
            _inherit(child, (*address, _name_of(child)), latest)
    if earlier is not None and earlier.start != piece.start:
        piece.children = _with_earlier_work(piece, earlier)
    latest[address] = piece


def _with_earlier_work(piece: Piece, earlier: Piece) -> list[Piece]:
    """A piece's children, and in their old places those of an earlier try that it builds on."""
    own = {_name_of(child) for child in piece.children if child.kind != "run"}
    begins_afresh = any(deed.kind == "again" for deed in piece.deeds)
    carries_on = earlier.status not in ("done", "finished") and not begins_afresh
    reached: dict[str, int] = {}
    for child in piece.children:
        if child.kind in ("cycle", "loop"):
            reached.setdefault(child.name, child.began.number or 0)
    following: dict[object, list[Piece]] = {None: []}
    kept = following[None]
    for child in earlier.children:
        number = child.began.number or 0
        if _name_of(child) in own:
            kept = following.setdefault(_name_of(child), [])
        elif carries_on or (child.kind == "cycle" and number <= reached.get(child.name, 0)):
            kept.append(child)
    children = following[None]
    for child in piece.children:
        children += [child, *following.pop(_name_of(child), ())]
    return children


def _sum_usage(piece: Piece) -> Usage:
    if piece.kind != "run":
        beneath = [piece.original] if piece.original else piece.children
        parts = [usage for usage in map(_sum_usage, beneath) if usage is not _NO_USAGE]
        piece.usage = sum(parts[1:], parts[0]) if parts else _NO_USAGE
    return piece.usage
