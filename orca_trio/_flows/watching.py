"""The public form of the stream of records, which `flow(on_event=...)` is given."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from .._conversation.records import (
    CycleEnded,
    DoneAgain,
    FilesChanged,
    FlowEnded,
    FlowStarted,
    LoopStopped,
    Record,
    RunEnded,
    RunEvents,
    RunStarted,
    Section,
    SectionStarted,
    StageEnded,
    StopReason,
    observing,
    status_after,
)
from .._logs import log_error
from .._values.arguments import require_function
from .._values.events import Event
from .._values.outcomes import Cancelled, Failed, Outcome, Usage

_NOT_ASYNC = (
    "on_event must be a plain function, not an async one;"
    " to await something, pass the send_nowait of a memory channel"
)


@attrs.frozen
class WorkStarted:
    """A flow, a stage, a cycle of a loop or an agent's run has begun. A `WorkEnded` will follow."""

    kind: Literal["flow", "stage", "cycle", "run"]
    name: str
    """The name of the job (empty outside one), the stage, the loop or the backend."""
    prompt: str | None = attrs.field(default=None, kw_only=True)
    """What a run was asked."""
    directory: Path | None = attrs.field(default=None, kw_only=True)
    """Where a flow or a run works."""


@attrs.frozen
class WorkEnded:
    """What began with a `WorkStarted` is over. A loop has one too, after its last cycle."""

    kind: Literal["flow", "stage", "cycle", "loop", "run"]
    name: str
    """As in `WorkStarted`."""
    status: Literal["done", "skipped", "failed", "cancelled"]
    """`"skipped"` is a stage whose saved result was used. A loop is done only if it converged, and
    a flow whenever its block was left without an exception."""
    error: object = None
    """Why it failed or was cancelled, if that is known: an error value or another exception, a
    `Cancelled`, or the `LoopOutcome` of a loop that fell short."""
    usage: Usage | None = attrs.field(default=None, kw_only=True)
    """What a flow or a run used."""
    outcome: Outcome[Any] | None = attrs.field(default=None, kw_only=True)
    """How a run ended."""
    remaining: float | None = attrs.field(default=None, kw_only=True)
    """The loop's measure after a cycle."""
    stop_reason: StopReason | None = attrs.field(default=None, kw_only=True)
    """Why a loop stopped, unless an error stopped it."""


@attrs.frozen
class FlowRecord:
    """One thing that happened beneath a flow, as its `on_event` gets it. Nothing is redacted.

    Example:
        def watch(record: FlowRecord) -> None:
            match record.what:
                case ToolCall(kind="shell", command=line):
                    print(*record.path, "$", line)
                case WorkEnded("stage", name, "failed", error):
                    print(name, "failed:", error)
    """

    time: float
    """Seconds since the epoch."""
    job: str | None
    """The name of the innermost job around it."""
    path: tuple[str, ...]
    """The stages and cycles around it, outermost first, such as `("build", "repair #2")`. The start
    and the end of a stage or a cycle have it last in their path."""
    run_id: str | None
    """The `Conversation.run_id` of the run that it belongs to."""
    what: Event | WorkStarted | WorkEnded | DoneAgain | FilesChanged
    """What happened. An agent's events are those that `Conversation.events` gives."""


WorkNews: TypeAlias = WorkStarted | WorkEnded | DoneAgain | FilesChanged
"""All that can happen but an agent's events."""


def observing_events(fn: Callable[[FlowRecord], object]) -> AbstractContextManager[object]:
    """Give `fn` a `FlowRecord` for all that starts in the block. What it raises is logged."""
    require_function("on_event", fn)
    for each in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise TypeError(_NOT_ASYNC)
    logged: set[type] = set()

    def observe(record: Record) -> None:
        for each in _public_records(record):
            try:
                _call(fn, each)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # noqa: ASYNC103  # plain code is never cancelled
                if type(error) not in logged:  # it may raise again for every token
                    logged.add(type(error))
                    log_error("on_event raised, and the flow goes on", error, os.environ)

    return observing(observe)


def _call(fn: Callable[[FlowRecord], object], record: FlowRecord) -> None:
    if (answer := fn(record)) is not None and inspect.iscoroutine(answer):
        answer.close()
        raise TypeError(_NOT_ASYNC)


def _public_records(record: Record) -> list[FlowRecord]:
    happened: Sequence[Event | WorkNews]
    if isinstance(record.what, RunEvents):
        happened = record.what.events
    elif (news := news_of(record)) is not None:
        happened = [news]
    else:
        return []
    path = tuple(map(_label, record.path))
    return [FlowRecord(record.time, record.job, path, record.run_id, what) for what in happened]


def _label(section: Section) -> str:
    return section.name if section.iteration is None else f"{section.name} #{section.iteration}"


def news_of(record: Record) -> WorkNews | None:
    """The public form of a start, an end or a change. It is None for any other record."""
    match record.what:
        case SectionStarted():
            section = record.path[-1]
            return WorkStarted("stage" if section.iteration is None else "cycle", section.name)
        case RunStarted(conversation, prompt, options):
            return WorkStarted("run", conversation.backend, prompt=prompt, directory=options.cwd)
        case FlowStarted(directory=directory):
            return WorkStarted("flow", record.job or "", directory=directory)
        case DoneAgain() | FilesChanged():
            return record.what
    return _end_of(record)


def _end_of(record: Record) -> WorkEnded | None:
    match record.what:
        case StageEnded(ending, error):
            status = status_after(error) if ending == "failed" else ending
            return WorkEnded("stage", record.path[-1].name, status, error)
        case CycleEnded(None, stopped):
            return WorkEnded("cycle", record.path[-1].name, "cancelled" if stopped else "failed")
        case CycleEnded(remaining):
            return WorkEnded("cycle", record.path[-1].name, "done", remaining=remaining)
        case LoopStopped(name, reason, _, error):
            status = "done" if reason == "converged" else status_after(error)
            return WorkEnded("loop", name, status, error, stop_reason=reason)
        case RunEnded(conversation) if (outcome := conversation.outcome) is not None:
            error = outcome.error if isinstance(outcome, Failed) else None
            error = outcome if isinstance(outcome, Cancelled) else error
            status = "done" if error is None else status_after(error)
            name, usage = conversation.backend, outcome.usage
            return WorkEnded("run", name, status, error, usage=usage, outcome=outcome)
        case FlowEnded(_, usage, error):
            status = "done" if error is None else status_after(error)
            return WorkEnded("flow", record.job or "", status, error, usage=usage)
    return None
