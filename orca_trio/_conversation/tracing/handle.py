"""One span, behind calls that cannot fail the work which it describes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace

from ..._logs import log_error
from ..._values.shapes import encodable
from .content import Quoter, content_is_wanted
from .conventions import SpanAttributes, SpanEnding, SpanHeading

_QUOTER = context.create_key("orca_trio.quoter")


class SpanMaker:
    """Starts spans with the application's provider, and contains what its processors raise."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("orca_trio")
        self._has_complained = False

    @contextmanager
    def contained(self) -> Iterator[None]:
        """Swallow an exception. Only the first is logged, since a broken exporter always fails."""
        try:
            yield
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                log_error("tracing failed, so spans may be missing", error, os.environ)

    def start(
        self,
        heading: SpanHeading,
        parent: context.Context,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> OpenSpan:
        """If a span cannot be started, one that records nothing takes its place."""
        span: trace.Span = trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())
        with self.contained():
            name, attributes = encodable(heading.name), _exportable(heading.attributes)
            span = self._tracer.start_span(name, parent, kind, attributes)
        return OpenSpan(self, span, parent)


class OpenSpan:
    """A span that has begun."""

    def __init__(self, maker: SpanMaker, span: trace.Span, parent: context.Context) -> None:
        self._maker = maker
        self._span = span
        self.quoter: Quoter | None = None
        """None unless content is to be recorded."""
        if content_is_wanted() and span.is_recording():
            shared = context.get_value(_QUOTER, parent)
            self.quoter = shared if isinstance(shared, Quoter) else Quoter()
            parent = context.set_value(_QUOTER, self.quoter, parent)
        self.inside = trace.set_span_in_context(span, parent)
        """The context in which it is the current span."""

    def rename(self, heading: SpanHeading) -> None:
        """Replace the name and the attributes that it began with."""
        self._span.update_name(encodable(heading.name))
        self.add(heading.attributes)

    def add(self, attributes: SpanAttributes) -> None:
        """Set more attributes."""
        self._span.set_attributes(_exportable(attributes))

    def note(self, event: str, attributes: SpanAttributes, message: str | None = None) -> None:
        """Add an event. Its message counts as content."""
        quoted = self.quoter.text(message) if self.quoter and message else None
        if self._span.is_recording():  # a task may outlive the flow that it was started in
            self._span.add_event(event, _exportable({**attributes, "orca_trio.message": quoted}))

    def end(self, ending: SpanEnding, at: int | None = None) -> None:
        """End it, at present or `at` so many nanoseconds since the epoch."""
        with self._maker.contained():
            self.add({"orca_trio.outcome": ending.outcome, "error.type": ending.error_type})
            if ending.error_type is not None:
                self._span.set_status(trace.StatusCode.ERROR)
                if self.quoter and ending.error is not None:
                    message = self.quoter.text(str(ending.error))
                    self._span.set_status(trace.StatusCode.ERROR, message)
        with self._maker.contained():
            self._span.end(at)


def _exportable(attributes: Mapping[str, Any]) -> SpanAttributes:
    return {
        name: encodable(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }
