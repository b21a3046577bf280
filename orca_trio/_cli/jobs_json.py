"""A job for programs: one line of JSON, in the form that docs/history.md gives."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from .._display.text import harmless
from .._flows.history.entries import JobSummary
from .._flows.history.folders import JobFolder
from .._flows.history.tree import JobHistory, Piece, steps_of
from .._values.shapes import encodable

_OF_AN_END = ("traceback", "remaining", "stop_reason", "session_id", "answer")


def summary_line(folder: JobFolder, summary: JobSummary) -> bytes:
    """What `jobs --json` gives for a job."""
    return _line(_summary(folder, summary))


def history_line(
    folder: JobFolder, summary: JobSummary, history: JobHistory, checkouts: Iterable[Path] = ()
) -> bytes:
    """What `jobs show --json` gives."""
    starts = [_outline(start) for start in history.starts]
    work = [_piece(piece) for piece in history.work]
    whole = {"starts": starts, "gaps": history.gaps, "notes": history.notes, "children": work}
    paths = [encodable(str(path)) for path in checkouts]
    return _line(_summary(folder, summary) | whole | {"checkouts": paths})


def _line(job: dict[str, Any]) -> bytes:
    text = msgspec.json.encode(job)
    # JSON has escaped the controls in ASCII, all but this one.
    is_harmless = text.isascii() and b"\x7f" not in text
    return (text if is_harmless else harmless(text.decode()).encode()) + b"\n"


def _summary(folder: JobFolder, summary: JobSummary) -> dict[str, Any]:
    return {
        "name": encodable(folder.name),
        "repository": encodable(str(folder.repository)),
        "status": summary.status,
        "began": summary.began,
        "ended": summary.ended,
        "usage": summary.usage,
        "error": summary.error,
    }


def _outline(piece: Piece) -> dict[str, Any]:
    found = {
        "start": piece.start,
        "status": piece.status,
        "began": piece.began.time,
        "seconds": round(piece.seconds, 3),
        "error": piece.error,
    }
    for name in _OF_AN_END if piece.ended else ():
        if (value := getattr(piece.ended, name)) is not None:
            found[name] = value
    return found


def _piece(piece: Piece) -> dict[str, Any]:
    began, done = piece.began, piece.original or piece
    found = {"kind": piece.kind, "name": piece.name, **_outline(piece), "usage": piece.usage}
    if piece.kind == "run":
        found |= {"run_id": began.run_id, "prompt": began.prompt, "directory": began.directory}
    elif began.number is not None:
        found["number"] = began.number
    if piece.original:
        found["original"] = _outline(piece.original)
    if done.more_files:
        found["more_files"] = done.more_files
    found["files"], found["steps"] = done.files, steps_of(done)
    found["children"] = [_piece(child) for child in done.children]
    return found
