"""OpenTelemetry spans, for an application that has set up a tracer provider.

This module is all that other programs load, and it imports nothing of OpenTelemetry. An application
cannot set a provider without importing `opentelemetry.trace`, so we look for that module whenever a
flow, a section or a run begins. That is why the order of imports and set-up does not matter.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .spans import SpanObserver


def span_observer() -> SpanObserver | None:
    """The observer that turns records into spans, or None if nobody would receive them."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    try:
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return None
        from .spans import observer_for

        return observer_for(provider)
    except Exception:  # another thread is still importing it, or its provider cannot be loaded
        return None


def enter_run_span(run_id: str) -> None:
    """Make a run's span the current one for the rest of this task, which must be the run's own."""
    if (observer := span_observer()) is not None:
        observer.enter_run(run_id)


@contextmanager
def in_tool_span(run_id: str, name: str, arguments: object) -> Iterator[None]:
    """Make the span of a Python tool's call the current one, in the task that runs the tool."""
    if (observer := span_observer()) is None:
        yield
    else:
        with observer.running_tool(run_id, name, arguments):
            yield
