"""Turns the records of one start of a job into entries. It runs in the writer's thread.

An agent's text is gathered until its next tool call, and redacted whole, so a secret is found
however the deltas divide it. Meanwhile drafts of it are written, less the unfinished last word.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import attrs

from ..._conversation.records import (
    CallEnded,
    DoneAgain,
    FilesChanged,
    LoopStopped,
    Record,
    RunEnded,
    RunEvents,
    Section,
)
from ..._values.events import (
    Event,
    Notice,
    Retrying,
    TextDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
    UserMessage,
)
from ..._values.outcomes import Outcome, Success, Usage
from ..._values.redaction import end_of
from ..watching import WorkEnded, WorkStarted, news_of
from .entries import (
    Deed,
    DeedKind,
    HistoryEntry,
    JobSummary,
    PieceBegan,
    PieceChanged,
    PieceEnded,
    PieceKind,
    PieceUsed,
)
from .excerpts import MARGIN, MOST_CHARACTERS, Excerpts, explain, trace_of
from .verdict import JobVerdict

_SHORT = 500
_MOST_PATHS = 200
_MOST_DELTAS = 4096  # then they are joined and cut, so that a long message takes little memory
_UNFINISHED_WORD = re.compile(r"(?<!\S)\S*\Z")


@attrs.define(eq=False)
class _OpenPiece:
    """A piece of work that has not ended."""

    id: int
    parent: int
    began: int
    """By the verdict's clock."""
    work: Hashable
    usage: Usage | None = None
    calls: int = 0
    open_calls: dict[str, tuple[int, bool]] = attrs.Factory(dict)
    """The number of each tool call, and whether it is a command."""
    saying: dict[str | None, list[str]] = attrs.Factory(dict)
    """The deltas of the agent, and of each subagent."""


class Chronicle:
    """Gives `emit` the entries, and keeps the job's summary."""

    def __init__(
        self,
        repository: Path,
        earlier: JobSummary,
        now: float,
        emit: Callable[[HistoryEntry], None],
    ) -> None:
        self.excerpts = Excerpts()
        self._undrafted: dict[_OpenPiece, str | None] = {}
        """The runs that have said more since their last draft, each with who spoke last."""
        self._repository, self._emit = repository, emit
        self._summary = JobSummary(starts=earlier.starts + 1, began=now)
        self._spent = earlier.usage
        self._verdict = JobVerdict()
        self._now = now
        self._sections: dict[Section, _OpenPiece] = {}
        self._runs: dict[str | None, _OpenPiece] = {}
        self._latest_cycles: dict[str, int] = {}  # a loop's start has no record of its own
        self._run_ids: dict[str | None, int] = {}
        # Ids must differ from those of earlier starts, which a random first one need not look up.
        self._own_id = self._last_id = int.from_bytes(os.urandom(5)) + 1
        emit(PieceBegan(self._own_id, now, 0, "start", "", self._summary.starts))

    def summary(self) -> JobSummary:
        """The summary as of now."""
        summary, running = self._summary, (run.usage for run in self._runs.values() if run.usage)
        usage = sum(running, self._spent)
        return JobSummary(
            summary.status, summary.starts, summary.began, summary.ended, usage, summary.error
        )

    def take(self, record: Record) -> None:
        """Add what a record tells."""
        self._now = round(record.time, 3)
        if isinstance(record.what, RunEvents):
            self._take_events(self._runs[record.run_id], record.what.events)
            return
        if isinstance(call := record.what, CallEnded) and self._around(record.path) == self._own_id:
            reason = None if call.error is None else self.excerpts.both_ends(explain(call.error))
            self._verdict.note_call(call, reason)
        match news_of(record):
            case WorkStarted(kind="flow") | WorkEnded(kind="flow"):
                pass
            case WorkStarted() as started:
                self._begin(record, started)
            case WorkEnded() as ended:
                self._end(record, ended)
            case DoneAgain(name, reason):
                self._again(record, name, reason)
            case FilesChanged(_, paths) if paths:
                kept = [self.excerpts.start(path, _SHORT) for path in paths[:_MOST_PATHS]]
                piece = self._run_ids.get(record.run_id) or self._around(record.path)
                self._emit(PieceChanged(piece, self._now, kept, len(paths) - len(kept)))

    def draft(self, now: float) -> None:
        """Add the end of what each agent is in the middle of saying."""
        for run, speaker in self._undrafted.items():
            text = self.excerpts.end("".join(run.saying.get(speaker, ())), _SHORT)
            if text := _UNFINISHED_WORD.sub("", text).strip():
                self._emit(Deed(run.id, round(now, 3), "draft", f"{text} …"))
        self._undrafted.clear()

    def finish(self, error: BaseException | None, now: float) -> None:
        """End this start. `error` is the exception that has left the job's block."""
        status, reason = self._verdict.after(error)
        entry = PieceEnded(self._own_id, now, status, reason)
        if reason is None and status != "finished":
            self._explain(entry, error)
        self._emit(entry)
        self._summary.status, self._summary.ended, self._summary.error = status, now, entry.error

    # Stages, cycles, loops and runs

    def _around(self, path: Sequence[Section]) -> int:
        """The id of the innermost of these that is open and in this job, or else of the start."""
        piece = next(filter(None, map(self._sections.get, reversed(path))), None)
        return self._own_id if piece is None else piece.id

    def _open(self, record: Record, kind: PieceKind, name: str) -> tuple[_OpenPiece, PieceBegan]:
        self._last_id += 1
        piece = _OpenPiece(self._last_id, self._around(record.path), self._verdict.now(), name)
        name = self.excerpts.start(name, _SHORT)
        return piece, PieceBegan(piece.id, self._now, piece.parent, kind, name)

    def _begin(self, record: Record, started: WorkStarted) -> None:
        assert started.kind != "flow"
        piece, entry = self._open(record, started.kind, started.name)
        if started.kind == "run":
            self._runs[record.run_id], self._run_ids[record.run_id] = piece, piece.id
            piece.work = hash((started.prompt, started.directory))
            entry.run_id, entry.prompt = record.run_id, self.excerpts.start(started.prompt or "")
            if started.directory != self._repository:
                entry.directory = self.excerpts.start(str(started.directory), _SHORT)
        else:
            self._sections[record.path[-1]], entry.number = piece, record.path[-1].iteration
        if started.kind == "cycle" and piece.parent == self._own_id:
            self._latest_cycles[started.name] = piece.began
        self._emit(entry)

    def _end(self, record: Record, ended: WorkEnded) -> None:
        if isinstance(record.what, LoopStopped):
            piece, began = self._open(record, "loop", ended.name)
            # Nothing tells two loops of one name apart, so neither is a new try of the other.
            piece.work, began.number = piece, record.what.iterations
            piece.began = self._latest_cycles.get(ended.name, piece.began)
            self._emit(began)
        elif ended.kind == "run":
            piece = self._runs.pop(record.run_id)
        else:
            piece = self._sections.pop(record.path[-1])
        entry = PieceEnded(piece.id, self._now, ended.status, stop_reason=ended.stop_reason)
        if ended.remaining is not None and math.isfinite(ended.remaining):
            entry.remaining = float(ended.remaining)
        if ended.error is not None:
            self._explain(entry, ended.error)
        if isinstance(record.what, RunEnded) and ended.outcome is not None:
            self._end_run(piece, record.what, ended.outcome, entry)
        self._emit(entry)
        if piece.parent == self._own_id and ended.kind != "cycle":
            self._verdict.note(piece.work, piece.began, ended, self._blame(ended, entry))

    def _end_run(
        self, run: _OpenPiece, ended: RunEnded, outcome: Outcome[object], entry: PieceEnded
    ) -> None:
        for speaker in list(run.saying):
            self._end_message(run, speaker)
        self._undrafted.pop(run, None)
        if (reason := ended.conversation._state.spent_budget) is not None:
            self._verdict.note_spent_budget(reason)
        for denial in outcome.result.denials if isinstance(outcome, Success) else ended.denials:
            self._did(run, "denial", f"{denial.tool}: {denial.reason}")
        self._spent += outcome.usage or Usage()
        entry.usage = outcome.usage
        entry.backend = self.excerpts.start(ended.conversation.backend, _SHORT)
        entry.session_id = outcome.session_id and self.excerpts.start(outcome.session_id, _SHORT)
        if isinstance(outcome, Success):
            entry.answer = self.excerpts.start(outcome.result.output)

    def _explain(self, entry: PieceEnded, error: object) -> None:
        entry.error = self.excerpts.both_ends(explain(error)) or None
        if entry.status == "failed" and (trace := trace_of(error)):
            entry.traceback = self.excerpts.end(trace, 2 * MOST_CHARACTERS)

    def _blame(self, ended: WorkEnded, entry: PieceEnded) -> str:
        """The reason to give for the whole job, if this ending turns out to decide it."""
        if ended.status in ("done", "skipped"):
            return ""
        reason = entry.error or ended.status
        name = self.excerpts.start(ended.name, _SHORT)
        return reason if reason.startswith(f"{name} (") else f"{ended.kind} {name}: {reason}"

    def _again(self, record: Record, name: str, reason: str) -> None:
        is_the_section = bool(record.path) and record.path[-1].name == name
        text = self.excerpts.start(reason if is_the_section else f"{name}: {reason}")
        self._emit(Deed(self._around(record.path), self._now, "again", text))

    # An agent's events

    def _take_events(self, run: _OpenPiece, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, TextDelta):
                deltas = run.saying.setdefault(event.parent_id, [])
                deltas.append(event.text)
                self._undrafted[run] = event.parent_id
                if len(deltas) > _MOST_DELTAS:
                    deltas[:] = [end_of("".join(deltas), MOST_CHARACTERS + MARGIN)]
            elif isinstance(event, ToolCall):
                self._call(run, event)
            elif isinstance(event, ToolResult):
                self._result(run, event)
            elif isinstance(event, UsageUpdate):
                run.usage = event.usage
                self._emit(PieceUsed(run.id, self._now, event.usage))
            else:
                self._take_remark(run, event)

    def _take_remark(self, run: _OpenPiece, event: Event) -> None:
        if isinstance(event, Notice):
            self._did(run, "notice", event.message)
        elif isinstance(event, Retrying):
            self._end_message(run, event.parent_id)
            self._did(run, "retry", event.message)
        elif isinstance(event, UserMessage):
            self._end_message(run, event.parent_id)
            self._did(run, "message", event.text)

    def _call(self, run: _OpenPiece, call: ToolCall) -> None:
        self._end_message(run, call.parent_id)
        run.calls += 1
        run.open_calls[call.id] = run.calls, call.command is not None
        if call.command is not None:
            self._did(run, "command", call.command, run.calls)
        else:
            subject = " ".join(map(str, call.paths)) or _as_json(call.input)
            self._did(run, "tool", f"{call.name} {subject}".strip(), run.calls, _SHORT)

    def _result(self, run: _OpenPiece, result: ToolResult) -> None:
        number, is_command = run.open_calls.pop(result.id, (0, False))
        # What other tools give is the content of files and pages, which explains little.
        if result.is_error or (is_command and result.output):
            text = self.excerpts.end(result.output, MOST_CHARACTERS if result.is_error else _SHORT)
            self._emit(Deed(run.id, self._now, "output", text, number, result.is_error))

    def _end_message(self, run: _OpenPiece, speaker: str | None) -> None:
        if text := "".join(run.saying.pop(speaker, ())).strip():
            self._emit(Deed(run.id, self._now, "text", self.excerpts.end(text)))

    def _did(
        self,
        run: _OpenPiece,
        kind: DeedKind,
        text: str,
        call: int = 0,
        limit: int = MOST_CHARACTERS,
    ) -> None:
        self._emit(Deed(run.id, self._now, kind, self.excerpts.start(text, limit), call))


def _as_json(arguments: object) -> str:
    return (
        json.dumps(arguments, ensure_ascii=False, default=str, skipkeys=True) if arguments else ""
    )
