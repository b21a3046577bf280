"""The stream of records: all that happens beneath a block, for whoever observes that block.

Runs, stages and loops each report to the observers that were in force when they began. A record
says when, inside which stages and cycles, in which run, and what happened. Budgets, the display and
recordings read this stream and nothing else.

Whatever is reported as started is reported as ended, however it ends. An observer is called at
once, in the task that reports, so it must be quick and must not raise.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs
import msgspec
import trio

from .._values.errors import AnyError
from .._values.events import Event
from .._values.outcomes import Cancelled, Usage
from .._values.requests import Denial
from .adapter import Adapter
from .conversation import Conversation
from .options import RunOptions
from .tracing import span_observer
from .turn import Turn

StageEnding: TypeAlias = Literal["done", "skipped", "failed"]
StopReason: TypeAlias = Literal[
    "converged", "unfixable", "stuck", "timeout", "ceiling", "budget_exhausted", "cancelled"
]
"""Why a loop stopped. Only `"converged"` means that it reached its goal."""


class Section(msgspec.Struct, frozen=True, eq=False):
    """One stage, or one cycle of a loop. Two that have the same name are still two sections."""

    name: str
    iteration: int | None = None
    """None for a stage. Cycles count from 1, and a resumed loop carries on from its saved count."""


class RunStarted(msgspec.Struct, frozen=True):
    """Nothing has been spawned yet, and nothing will be if the run is cancelled or refused now."""

    conversation: Conversation[Any]
    prompt: str
    options: RunOptions
    backend: Adapter
    """What it runs on, with all its wrappers."""
    refuse: Callable[[AnyError], None]


class RunEvents(msgspec.Struct, frozen=True):
    """A batch of events. `Backend.run` reports them too, though it keeps none."""

    conversation: Conversation[Any]
    events: Sequence[Event]
    from_wrapper: bool
    """Whether a wrapper emitted them between its attempts, and not the agent."""


class RunMessages(msgspec.Struct, frozen=True):
    """The wire messages that a turn's translator was fed."""

    turn: Turn[Any]
    messages: Sequence[Any]


class RunEnded(msgspec.Struct, frozen=True):
    """The outcome is set, and nobody who waits for it has woken yet."""

    conversation: Conversation[Any]
    denials: Sequence[Denial] = ()
    """The calls that were refused, which the outcome lists only if the run succeeded."""


class SectionStarted(msgspec.Struct, frozen=True):
    """The last section of the record's path has begun. A stage may yet be skipped."""


class StageEnded(msgspec.Struct, frozen=True):
    """`skipped` means that its result was saved earlier, and `failed` includes cancellation."""

    ending: StageEnding
    error: object = None
    """Why it failed: the error, the `Cancelled`, the outcome of a loop or the exception."""


@attrs.frozen
class DoneAgain:
    """A stage or a loop runs again, because the result that it saved earlier cannot be used."""

    name: str
    """The name of the stage or the loop."""
    reason: str
    """Why, for people to read."""


@attrs.frozen
class FilesChanged:
    """The files that the record's run, or else its innermost stage or cycle, has changed.

    Only a flow with a job or a store looks for them. Those of a run may come after its end.
    """

    root: Path
    """The root of the working tree."""
    paths: Sequence[str]
    """Each starts at `root`."""


class FlowStarted(msgspec.Struct, frozen=True):
    """A flow's block has begun. The flow's own observers get this first, and `FlowEnded` last."""

    flow_id: str
    job: str | None
    """The name that it was given as `job=`."""
    directory: Path


class FlowEnded(msgspec.Struct, frozen=True):
    """`error` is the exception that is leaving the block, if any."""

    flow_id: str
    usage: Usage
    error: BaseException | None = None


class CycleEnded(msgspec.Struct, frozen=True):
    """`remaining` is the loop's measure, or None if the cycle did not finish."""

    remaining: float | None
    was_cancelled: bool = False


class LoopStopped(msgspec.Struct, frozen=True):
    """`reason` is None after an error. A loop may stop without having begun a cycle."""

    name: str
    reason: StopReason | None
    iterations: int
    error: object = None
    """Unless it converged: the error, the exception or the `LoopOutcome`."""


class CallEnded(msgspec.Struct, frozen=True):
    """A call of the workspace has given its result. Its start is not reported."""

    name: str
    """Such as `git merge topic`. It is the same for two tries at one thing."""
    directory: Path
    error: object
    may_be_a_question: bool = False
    """Whether its `Err` can be a mere answer, as that of a command which runs the tests."""


def status_after(error: object) -> Literal["failed", "cancelled"]:
    """What to call work that did not succeed, given the error that its record carries."""
    match error:
        case BaseExceptionGroup():
            stopped = all(status_after(each) == "cancelled" for each in error.exceptions)
        case SystemExit():
            stopped = not error.code
        case Cancelled() | trio.Cancelled() | KeyboardInterrupt() | GeneratorExit():
            stopped = True
        case _:  # it may be a `LoopOutcome`, which is of a layer above
            stopped = getattr(error, "stop_reason", None) == "cancelled"
    return "cancelled" if stopped else "failed"


Happening: TypeAlias = (
    RunStarted
    | RunEvents
    | RunMessages
    | RunEnded
    | SectionStarted
    | StageEnded
    | CycleEnded
    | LoopStopped
    | CallEnded
    | DoneAgain
    | FilesChanged
    | FlowStarted
    | FlowEnded
)


class Record(msgspec.Struct, frozen=True):
    """One thing that happened."""

    time: float
    """Seconds since the epoch."""
    path: tuple[Section, ...]
    """The stages and cycles around it, outermost first."""
    run_id: str | None
    what: Happening
    job: str | None = None
    """The name of the innermost job around it."""


Observer: TypeAlias = Callable[[Record], object]


class Reporter(msgspec.Struct, frozen=True):
    """A position among the stages and cycles, and those who observe it, outermost first."""

    observers: tuple[Observer, ...] = ()
    path: tuple[Section, ...] = ()
    job: str | None = None

    def report(self, what: Happening, run_id: str | None = None) -> None:
        """Give every observer a record."""
        record = Record(time.time(), self.path, run_id, what, self.job)
        for observer in self.observers:
            observer(record)


_reporter = ContextVar("orca_trio.reporter", default=Reporter())  # noqa: B039  # it is immutable


def current_reporter() -> Reporter:
    """The reporter for the current task. It reports to OpenTelemetry too, once that is set up."""
    reporter = _reporter.get()
    if (tracing := span_observer()) is None or tracing in reporter.observers:
        return reporter
    return msgspec.structs.replace(reporter, observers=(tracing, *reporter.observers))


def observing(observer: Observer) -> AbstractContextManager[Reporter]:
    """Give `observer` the records of all that starts in this block, or in tasks started from it."""
    outer = current_reporter()
    return _reporting_to(Reporter((*outer.observers, observer), outer.path, outer.job))


def in_job(name: str) -> AbstractContextManager[Reporter]:
    """Mark the records of all that starts in this block as belonging to a job."""
    return _reporting_to(msgspec.structs.replace(current_reporter(), job=name))


@contextmanager
def in_section(section: Section) -> Iterator[Reporter]:
    """Report that a section has started, and add it to the path. The caller reports its end."""
    outer = current_reporter()
    with _reporting_to(Reporter(outer.observers, (*outer.path, section), outer.job)) as reporter:
        reporter.report(SectionStarted())
        yield reporter


@contextmanager
def _reporting_to(reporter: Reporter) -> Iterator[Reporter]:
    token = _reporter.set(reporter)
    try:
        yield reporter
    finally:
        _reporter.reset(token)
