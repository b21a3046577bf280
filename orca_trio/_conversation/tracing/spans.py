"""The observer that turns the stream of records into spans.

A flow, a stage and a cycle report their start and their end in the task that runs them. So the
observer makes each span the current one of that task, and OpenTelemetry's own context does all the
nesting: tasks inherit it, and the application's spans fall into place among ours. A run's span is
current only in the run's own tasks, because its caller may go on with other work.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Token

from opentelemetry import context, trace

from ..._values.ambient import ambient_options
from ..options import lay_over_host
from ..records import (
    CycleEnded,
    DoneAgain,
    FlowEnded,
    FlowStarted,
    LoopStopped,
    Record,
    RunEnded,
    RunEvents,
    RunMessages,
    RunStarted,
    SectionStarted,
    StageEnded,
)
from .conventions import (
    DONE,
    UNFINISHED,
    SpanAttributes,
    SpanEnding,
    SpanHeading,
    failure,
    flow_heading,
    section_heading,
)
from .handle import OpenSpan, SpanMaker
from .runs import TracedRun

_BLOCK = context.create_key("orca_trio.block")
_JOB = "orca_trio.job.name"


class SpanObserver:
    """Serves the whole process. It ignores the end of whatever began before it was there."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._maker = SpanMaker(provider)
        self._blocks: dict[object, tuple[OpenSpan, Token[context.Context]]] = {}
        """The flows that are open, by their ids, and the sections."""
        self._runs: dict[str | None, TracedRun] = {}

    def __call__(self, record: Record) -> None:
        with self._maker.contained():
            if record.run_id is None:
                self._on_block_record(record)
            else:
                self._on_run_record(record)

    def enter_run(self, run_id: str) -> None:
        """Make a run's span the current one, until this task ends."""
        if (run := self._runs.get(run_id)) is not None:
            context.attach(run.span.inside)

    @contextmanager
    def running_tool(self, run_id: str, name: str, arguments: object) -> Iterator[None]:
        """Make the span of a Python tool's call the current one."""
        traced = None
        with self._maker.contained():
            if (run := self._runs.get(run_id)) is not None:
                traced = run.call_for_tool(name, arguments)
        if traced is None:
            yield
            return
        token = context.attach(traced.span.inside)
        try:
            yield
        finally:
            traced.returned_at = time.time_ns()
            context.detach(token)

    def _on_run_record(self, record: Record) -> None:
        if isinstance(record.what, RunStarted):
            self._runs[record.run_id] = TracedRun(self._maker, record.what, {_JOB: record.job})
        elif (run := self._runs.get(record.run_id)) is not None:
            match record.what:
                case RunEvents(_, events, from_wrapper):
                    run.take(events, from_wrapper=from_wrapper)
                case RunMessages(turn):
                    run.note_options(turn.options)
                case RunEnded():
                    self._runs.pop(record.run_id).end()

    def _on_block_record(self, record: Record) -> None:
        match record.what:
            case FlowStarted(flow_id, job) as started:
                self._enter(flow_id, flow_heading(started), job or record.job)
            case FlowEnded(flow_id, _, error):
                self._leave(flow_id, DONE if error is None else failure(error))
            case SectionStarted():
                self._enter(record.path[-1], section_heading(record.path[-1]), record.job)
            case StageEnded(how, error):
                self._leave(record.path[-1], failure(error) if how == "failed" else SpanEnding(how))
            case CycleEnded(remaining):
                ending = UNFINISHED if remaining is None else DONE
                self._leave(record.path[-1], ending, {"orca_trio.cycle.remaining": remaining})
            case LoopStopped(name, reason, iterations):
                attributes = {
                    "orca_trio.loop.name": name,
                    "orca_trio.loop.stop_reason": reason or "failed",
                    "orca_trio.loop.cycles": iterations,
                }
                self._note("orca_trio.loop_stopped", attributes)
            case DoneAgain(name, reason):
                self._note("orca_trio.done_again", {"orca_trio.name": name}, reason)

    def _enter(self, key: object, heading: SpanHeading, job: str | None) -> None:
        heading.attributes[_JOB] = job
        span = self._maker.start(heading, context.get_current())
        self._blocks[key] = span, context.attach(context.set_value(_BLOCK, span, span.inside))
        if span.quoter is not None:
            span.quoter.learn(lay_over_host(ambient_options().get("env", {}), inherit=True))

    def _leave(self, key: object, ending: SpanEnding, more: SpanAttributes | None = None) -> None:
        if key in self._blocks:
            span, token = self._blocks.pop(key)
            context.detach(token)
            span.add(more or {})
            span.end(ending)

    def _note(self, event: str, attributes: SpanAttributes, message: str | None = None) -> None:
        """Add an event to the innermost flow or section, and never to the application's span."""
        span = context.get_value(_BLOCK)
        if isinstance(span, OpenSpan):
            span.note(event, attributes, message)


@functools.lru_cache(maxsize=1)
def observer_for(provider: trace.TracerProvider) -> SpanObserver:
    """The one observer for the application's provider."""
    return SpanObserver(provider)
