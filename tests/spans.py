"""The spans that an application which has set up OpenTelemetry receives."""

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Spans(SpanProcessor):
    """Making one sets the process's provider."""

    def __init__(self, **options):
        self._started = 0
        self._exporter = InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False, **options)
        provider.add_span_processor(self)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        trace.set_tracer_provider(provider)
        self.own = provider.get_tracer("application").start_as_current_span

    def on_start(self, span, parent_context=None):
        self._started += 1

    @property
    def ended(self):
        """All of them. None may be left open."""
        spans = self._exporter.get_finished_spans()
        assert len(spans) == self._started
        return spans

    def __getitem__(self, name):
        [span] = (span for span in self.ended if span.name == name)
        return span

    def lineages(self):
        """For each span that has no children, the names from the root down to it."""
        by_id = {span.context.span_id: span for span in self.ended}
        parents = {span.parent.span_id for span in self.ended if span.parent}

        def lineage(span):
            above = f"{lineage(by_id[span.parent.span_id])} > " if span.parent else ""
            return above + span.name

        return sorted(lineage(span) for id, span in by_id.items() if id not in parents)

    def text(self):
        """All that an exporter would send."""
        return "".join(span.to_json() for span in self.ended)
