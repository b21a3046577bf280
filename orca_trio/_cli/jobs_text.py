"""Jobs for a person: a table of them, and the tree of one. Every text is made harmless here.

On a terminal no line is wider than the screen: errors, paths and figures are wrapped, and the rest
is cut unless all was asked for. In a pipe, lines have any length.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._display.text import (
    BAD,
    GOOD,
    NEUTRAL,
    STAGE,
    WARNING,
    StyledPart,
    StyledText,
    harmless,
    joined,
    spending,
)
from .._flows.history.entries import JobSummary
from .._flows.history.folders import JobFolder
from .._flows.history.tree import JobHistory, Piece, RunStep, steps_of

_MARKS = {
    **dict.fromkeys(("done", "finished"), GOOD),
    **dict.fromkeys(("failed", "killed"), BAD),
    "skipped": NEUTRAL,
    "running": STAGE,
}
_LABELS = {
    "command": ("$ ", "none"),
    "tool": ("", "dim"),
    "text": ("said: ", "dim"),
    "draft": ("saying: ", "dim"),
    "message": ("told: ", "dim"),
    "denial": ("denied: ", "yellow"),
    "notice": ("notice: ", "yellow"),
    "retry": ("retried: ", "yellow"),
    "again": ("ran again: ", "yellow"),
}
_TALK = ("tool", "text", "draft")
_MOST_STEPS = 20
_MOST_DENIALS = 10
_MOST_FILES = 20
_MOST_STARTS = 5
_MOST_SETBACKS = 30
_MOST_REASON_LINES = 4
_MOST_OUTPUT_LINES = 6
_LONGEST_PIPED = 200
_LONGEST_NAME = 60
_NARROWEST = 20
_GUIDE = "│ "


def listed_name(name: str) -> str:
    """A job's name as the table gives it: on one short line, which `show` and `forget` accept."""
    if len(flat := _flat(name)) <= _LONGEST_NAME:
        return flat
    ending = f"...{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
    return flat[: _LONGEST_NAME - len(ending)] + ending


def table(jobs: Sequence[tuple[JobFolder, JobSummary]], width: int | None) -> list[StyledText]:
    """A row for each job, or a few lines for each where rows would not fit. Errors are beneath."""
    page = _Page(width)
    rows = [
        (
            listed_name(folder.name),
            each.status,
            _date(each.began),
            _spent(each),
            _place(folder.repository),
        )
        for folder, each in jobs
    ]
    heading = ("JOB", "STATUS", "STARTED", "SPENT", "REPOSITORY")
    sizes = [max(map(_cells, column)) for column in zip(heading, *rows, strict=True)]
    fits = width is None or sum(sizes) + 2 * len(sizes) <= width
    if fits:
        page.lines.append(["  ", (_padded(heading, sizes), "dim")])
    for row, (_, summary) in zip(rows, jobs, strict=True):
        if fits:
            page.lines.append([_mark(summary.status), " ", _padded(row, sizes)])
        else:
            page.heading(0, _mark(summary.status), row[0], row[4], "none")
            page.wrap(0, joined(row[1:4]), "dim", indent="  ")
        if summary.error:
            page.cut(0, summary.error, _mark(summary.status)[1], indent="  ")
    return page.lines


def report(
    folder: JobFolder,
    summary: JobSummary,
    history: JobHistory,
    width: int | None,
    checkouts: Sequence[Path] = (),
    *,
    whole: bool,
) -> list[StyledText]:
    """A job's starts, its tree, and last what a reader wants first: how it ended."""
    page = _Page(width, whole=whole)
    page.heading(0, _mark(summary.status), _flat(folder.name), _place(folder.repository), "none")
    starts = history.starts if whole else history.starts[-_MOST_STARTS:]
    for start in starts:
        figures = joined([_date(start.began.time), start.status, spending(start.seconds, None)])
        page.wrap(0, f"start {start.start}: {figures}", "dim", indent="  ")
        if start.error and start is not starts[-1]:
            page.cut(0, start.error.partition("\n")[0], "dim", indent="    ")
    for gap in history.gaps:
        page.wrap(0, gap, "dim", indent="  ")
    page.lines.append([])
    for note in history.notes:
        page.wrap(0, f"ran again: {note}", "yellow")
    for piece in history.work:
        _add_piece(page, piece, 0, starts[-1].start)
    for path in checkouts:
        page.wrap(0, f"checkout: {_place(path)}", "cyan")
    if history.work or checkouts:
        page.lines.append([])
    _add_setbacks(page, history, summary)
    page.heading(0, _mark(summary.status), summary.status, _spent(summary))
    ended = starts[-1].ended if starts and summary.status != "running" else None
    if ended and ended.traceback:
        page.wrap(0, ended.traceback, "dim", indent="  ")
    if summary.error:
        page.wrap(0, summary.error, _mark(summary.status)[1], indent="  ")
    return page.lines


def _add_setbacks(page: _Page, history: JobHistory, summary: JobSummary) -> None:
    """List the stages that did not succeed, since a long tree has scrolled out of sight."""
    stages = history.stages
    setbacks = [each for each in stages if each.status not in ("done", "skipped", "running")]
    is_just_above = setbacks == history.work[-1:]
    if summary.status == "finished" or not setbacks or is_just_above:
        return
    page.wrap(0, f"Stages that did not succeed: {len(setbacks)} of {len(stages)}", "bold")
    shown = setbacks if page.whole else setbacks[:_MOST_SETBACKS]
    for stage in shown:
        page.heading(0, _mark(stage.status), _title(stage), stage.status)
        for reason in _reasons(stage):
            for line in [*filter(str.strip, reason.split("\n"))][:_MOST_REASON_LINES]:
                page.cut(0, line, _mark(stage.status)[1], indent="  ")
    if len(shown) < len(setbacks):
        page.wrap(0, f"… {len(setbacks) - len(shown)} more; --all shows them", "dim")
    page.lines.append([])


def _reasons(piece: Piece) -> list[str]:
    """Its error, and then that of the work which it ended on, if that is another."""
    beneath = _reasons(piece.children[-1]) if piece.children else []
    return [*dict.fromkeys([piece.error, *beneath[-1:]])] if piece.error else []


def _add_piece(page: _Page, piece: Piece, depth: int, start: int) -> None:
    """`start` is that of the piece above it, which need not be told again."""
    done = piece.original or piece
    page.heading(depth, _mark(piece.status), _title(piece), _figures(piece, start))
    if piece.began.prompt:
        page.cut(depth + 1, f"asked: {piece.began.prompt}", "dim")
    if piece.began.directory:
        page.wrap(depth + 1, f"in {_place(Path(piece.began.directory))}", "dim")
    if done.deeds:
        _add_steps(page, done, depth + 1)
    for child in done.children:
        _add_piece(page, child, depth + 1, done.start)
    if files := _files_of(done, page.whole):
        page.wrap(depth + 1, f"changed: {files}", "cyan")
    if piece.ended and piece.ended.answer:
        page.cut(depth + 1, f"answered: {piece.ended.answer}", "dim")
    if piece.error and not _is_told_beneath(piece, piece.error):
        page.wrap(depth + 1, piece.error, _mark(piece.status)[1])
    if page.whole and piece.ended and piece.ended.traceback:
        page.wrap(depth + 1, piece.ended.traceback, "dim")


def _title(piece: Piece) -> str:
    name = _flat(piece.name)
    return f"{name} #{piece.began.number}" if piece.kind == "cycle" else name


def _figures(piece: Piece, start: int) -> str:
    done, ended = piece.original or piece, piece.ended
    earlier = "" if done.start == start else f"in start {done.start}"
    if piece.kind == "loop":
        cycles = f"{piece.began.number} cycle{'' if piece.began.number == 1 else 's'}"
        reason = (ended and ended.stop_reason) or piece.status
        return joined([f"{reason} after {cycles}", earlier])
    if piece.status == "skipped":
        spent = spending(done.seconds, piece.usage) if piece.original else ""
        return joined([f"skipped, done {earlier or 'earlier'}", spent])
    status = "" if piece.status in ("done", "failed") else piece.status
    left = f"{ended.remaining:g} left" if ended and ended.remaining is not None else ""
    return joined([status, spending(piece.seconds, piece.usage), left, earlier])


def _add_steps(page: _Page, piece: Piece, depth: int) -> None:
    """A run that went well is told by its commands. Any other has all its last steps."""
    steps = steps_of(piece)
    if piece.ended and piece.ended.answer and steps and steps[-1].kind == "text":
        steps.pop()
    in_detail = page.whole or piece.status != "done"
    if not in_detail:
        steps = [step for step in steps if step.kind not in _TALK or step.failed]
    if not page.whole and len(steps) > _MOST_STEPS:
        denials = [step for step in steps[:-_MOST_STEPS] if step.kind == "denial"]
        shown = denials[-_MOST_DENIALS:] + steps[-_MOST_STEPS:]
        if len(shown) < len(steps):
            page.wrap(depth, f"… {len(steps) - len(shown)} earlier steps; --all shows them", "dim")
        steps = shown
    for step in steps:
        _add_step(page, step, depth, in_detail=in_detail)


def _add_step(page: _Page, step: RunStep, depth: int, *, in_detail: bool) -> None:
    label, style = _LABELS[step.kind]
    add = page.wrap if style == "yellow" else page.cut
    add(depth, f"{'✗ ' if step.failed else ''}{label}{step.text}", "red" if step.failed else style)
    if step.output and (page.whole or (in_detail and step.failed)):
        lines = step.output.strip("\n").split("\n")
        for line in lines if page.whole else lines[-_MOST_OUTPUT_LINES:]:
            page.wrap(depth, line, "dim", indent="    ")


def _files_of(piece: Piece, whole: bool) -> str:
    if not piece.files:
        return ""
    told = set(_files_beneath(piece))
    files = [file for file in piece.files if file not in told]
    shown = files if whole else files[:_MOST_FILES]
    more = len(files) - len(shown) + piece.more_files
    return ", ".join(map(_flat, shown)) + (f" and {more} more" if shown and more else "")


def _files_beneath(piece: Piece) -> Iterator[str]:
    for child in piece.children:
        done = child.original or child
        yield from done.files or _files_beneath(done)


def _is_told_beneath(piece: Piece, error: str) -> bool:
    return any(child.error == error or _is_told_beneath(child, error) for child in piece.children)


def _mark(status: str) -> StyledPart:
    return _MARKS.get(status, WARNING)


def _spent(summary: JobSummary) -> str:
    return spending(max(0, (summary.ended or time.time()) - summary.began), summary.usage)


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _place(path: Path) -> str:
    return _flat(os.fspath(path))


def _padded(cells: Sequence[str], sizes: Sequence[int]) -> str:
    padded = (cell + " " * (size - _cells(cell)) for cell, size in zip(cells, sizes, strict=True))
    return "  ".join(padded).rstrip()


def _flat(text: str) -> str:
    """The text on one line, so that it cannot pass for more of the tree."""
    return text if text.isprintable() else harmless(" ".join(text.split()))


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _fitting(text: str, room: int) -> int:
    """How many of the first characters fit in so many cells. It is never none."""
    size = min(len(text), room)
    while size > 1 and (excess := _cells(text[:size]) - room) > 0:
        size -= (excess + 1) // 2
    return max(size, 1)


def _wrapped(line: str, room: int) -> Iterator[str]:
    while (size := _fitting(line, room)) < len(line):
        # It breaks best between two figures, then between words, then within a path.
        places = ((line.rfind(gap, size // 2, size), gap) for gap in (" · ", " ", "/"))
        end = next((place + len(gap) for place, gap in places if place > 0), size)
        yield line[:end].removesuffix(" · ").rstrip()
        line = line[end:]
    yield line


class _Page:
    """Lines of text, each behind a guide for every level of its depth."""

    def __init__(self, width: int | None, *, whole: bool = False) -> None:
        self.lines: list[StyledText] = []
        self.whole = whole
        self._width = width and max(width, _NARROWEST)

    def heading(
        self, depth: int, mark: StyledPart, title: str, figures: str, style: str = "dim"
    ) -> None:
        """Both texts must be flat already. The figures go beneath if there is no room beside."""
        guides, room = self._margin(depth, "  ")
        if room is None or _cells(f"{title}  {figures}") <= room:
            self.lines.append([guides, mark, " ", (title, "bold"), (f"  {figures}", style)])
            return
        for place, line in enumerate(_wrapped(title, room)):
            self.lines.append([guides, " " if place else mark, " ", (line, "bold")])
        self.wrap(depth, figures, style, indent="  ")

    def cut(self, depth: int, text: str, style: str, *, indent: str = "") -> None:
        """One line of the text, unless all was asked for."""
        if self.whole:
            self.wrap(depth, text, style, indent=indent)
            return
        guides, room = self._margin(depth, indent)
        text = _flat(text)
        if room is None:
            text = text if len(text) <= _LONGEST_PIPED else f"{text[:_LONGEST_PIPED]}…"
        elif _fitting(text, room) < len(text):
            text = f"{text[: _fitting(text, room - 1)]}…"
        self.lines.append([guides, (indent + text, style)])

    def wrap(self, depth: int, text: str, style: str, *, indent: str = "") -> None:
        """All of the text. Its later lines are set in, so that none can pass for a heading."""
        guides, room = self._margin(depth, f"{indent}  ")
        lines = harmless(text).expandtabs(4).rstrip().split("\n")
        parts = lines if room is None else (each for line in lines for each in _wrapped(line, room))
        for place, part in enumerate(parts):
            self.lines.append([guides, (f"{indent}{'  ' if place else ''}{part}", style)])

    def _margin(self, depth: int, indent: str) -> tuple[StyledPart, int | None]:
        """The guides, and the room that they and the indent leave."""
        if self._width is None:
            return (_GUIDE * depth, "dim"), None
        guides = _GUIDE * min(depth, self._width // 6)
        return (guides, "dim"), self._width - len(guides) - len(indent)
