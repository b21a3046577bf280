"""The span of one run, and those of its tool calls.

A call's span lasts from its `ToolCall` to its `ToolResult`. A Python tool must run inside that
span, but several CLIs ask for the tool over one connection and announce the call over another, so
either may come first. Whichever does starts the span, and the other finds it by the tool's name,
preferring a call with the same arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import attrs
from opentelemetry import context, trace

from ..._values.events import Event, Retrying, TextDelta, ToolCall, ToolResult
from ..._values.outcomes import Success
from ..options import RunOptions
from ..records import RunStarted
from .conventions import (
    DONE,
    TOOL_FAILED,
    UNFINISHED,
    SpanAttributes,
    call_heading,
    model_attributes,
    run_ending,
    run_heading,
    usage_attributes,
)
from .handle import OpenSpan, SpanMaker


@attrs.define(eq=False)
class TracedCall:
    """A tool call whose span is open."""

    call: ToolCall
    span: OpenSpan
    has_run: bool = False
    """Whether a Python tool has been started for it."""
    returned_at: int | None = None
    """When that tool returned, in nanoseconds since the epoch."""


class TracedRun:
    """Starts the run's span beneath the current one."""

    def __init__(self, maker: SpanMaker, started: RunStarted, shared: SpanAttributes) -> None:
        self._maker = maker
        self._conversation = started.conversation
        self._prompt = started.prompt
        self._options = started.options
        self._options_backend = started.conversation.backend
        self._open: dict[str, TracedCall] = {}
        self._unannounced: list[TracedCall] = []
        # A subagent in the background goes on after the call that started it has ended.
        self._parents: dict[str | None, trace.SpanContext] = {}
        heading = run_heading(started.conversation, started.options)
        heading.attributes.update(shared)
        self.span = maker.start(heading, context.get_current(), trace.SpanKind.CLIENT)

    def note_options(self, options: RunOptions) -> None:
        """Take the options of the turn that is under way, which a wrapper may have changed."""
        self._options, self._options_backend = options, self._conversation.backend

    def take(self, events: Sequence[Event], *, from_wrapper: bool) -> None:
        """Start and end the spans of calls."""
        for event in events:
            if type(event) is TextDelta:
                continue
            if isinstance(event, ToolCall):
                self._begin_call(event)
            elif isinstance(event, ToolResult):
                self._end_call(event)
            elif isinstance(event, Retrying):
                self._learn_secrets()
                attempt = {"orca_trio.retry.attempt": event.attempt}
                self.span.note("orca_trio.retry", attempt, event.message)
                if from_wrapper:  # the attempt is over, and what it left open gets no result
                    self._abandon_calls()

    def call_for_tool(self, name: str, arguments: object) -> TracedCall:
        """The call that a Python tool is about to run for."""
        call = ToolCall(
            "", name, arguments if isinstance(arguments, Mapping) else {}, kind="python"
        )
        waiting = (each for each in self._open.values() if not each.has_run)
        if (traced := _best_match(call, waiting)) is None:
            self._unannounced.append(traced := self._start(call))
        traced.has_run = True
        return traced

    def end(self) -> None:
        """End the run's span, after those of any calls that are still open."""
        self._abandon_calls()
        with self._maker.contained():
            self._describe_result()
        self.span.end(run_ending(self._conversation))

    def _describe_result(self) -> None:
        conversation, options, span = self._conversation, self._options, self.span
        span.rename(run_heading(conversation, options))
        model = options.model if conversation.backend == self._options_backend else None
        span.add(model_attributes(conversation.backend, model))
        span.add(usage_attributes(conversation.usage))
        result = conversation.outcome.result if isinstance(conversation.outcome, Success) else None
        if result is not None:
            span.add({"orca_trio.run.denials": len(result.denials) or None})
        if (quoter := span.quoter) is None:
            return
        self._learn_secrets()
        span.add({"gen_ai.input.messages": quoter.messages("user", self._prompt)})
        if options.system_prompt:
            span.add({"gen_ai.system_instructions": quoter.parts(options.system_prompt)})
        if result is not None:
            answer = quoter.messages("assistant", result.output, finish_reason="stop")
            span.add({"gen_ai.output.messages": answer})

    def _begin_call(self, call: ToolCall) -> None:
        if (replaced := self._open.pop(call.id, None)) is not None:
            replaced.span.end(UNFINISHED)
        if (traced := _best_match(call, self._unannounced)) is None:
            traced = self._start(call)
        else:
            self._unannounced.remove(traced)
            traced.span.add({"gen_ai.tool.call.id": call.id})
        self._open[call.id] = traced
        self._parents[call.id] = trace.get_current_span(traced.span.inside).get_span_context()

    def _start(self, call: ToolCall) -> TracedCall:
        parent = self.span.inside
        if (caller := self._parents.get(call.parent_id)) is not None:
            parent = trace.set_span_in_context(trace.NonRecordingSpan(caller), parent)
        span = self._maker.start(call_heading(call), parent)
        if span.quoter is not None:
            self._learn_secrets()
            span.add({"gen_ai.tool.call.arguments": span.quoter.arguments(call.input)})
        return TracedCall(call, span)

    def _end_call(self, result: ToolResult) -> None:
        if (traced := self._open.pop(result.id, None)) is None:
            return
        if result.is_error:
            traced.span.end(TOOL_FAILED._replace(error=result.output))
            return
        if (quoter := traced.span.quoter) is not None:
            traced.span.add({"gen_ai.tool.call.result": quoter.text(result.output)})
        traced.span.end(DONE)

    def _abandon_calls(self) -> None:
        for traced in reversed([*self._open.values(), *self._unannounced]):
            traced.span.end(UNFINISHED, at=traced.returned_at)
        self._open.clear()
        self._unannounced.clear()

    def _learn_secrets(self) -> None:
        # They are asked for each time, since a wrapper may give each attempt other variables.
        if self.span.quoter is not None:
            self.span.quoter.learn(self._conversation._state.secrets)


def _best_match(call: ToolCall, candidates: Iterable[TracedCall]) -> TracedCall | None:
    alike = [each for each in candidates if _same_python_tool(each.call, call)]
    return min(alike, key=lambda each: each.call.input != call.input, default=None)


def _same_python_tool(one: ToolCall, other: ToolCall) -> bool:
    # An adapter need not say what kind a call is.
    return one.name == other.name and {one.kind, other.kind} <= {"python", "other"}
