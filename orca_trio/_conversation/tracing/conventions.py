"""The names and attributes of spans, by OpenTelemetry's semantic conventions for GenAI.

Nothing here quotes what a person, an agent or a command wrote; that is the job of `content`.
Attributes that the conventions have no name for begin with `orca_trio.`.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple, TypeAlias

from ..._values.errors import BackendFailed
from ..._values.events import ToolCall
from ..._values.outcomes import Failed, Success, Usage
from ..conversation import Conversation
from ..options import RunOptions
from ..records import FlowStarted, Section, status_after

SpanAttributes: TypeAlias = dict[str, Any]
"""Those whose value is None are left out."""

_OPERATION = "gen_ai.operation.name"
_AGENT = "gen_ai.agent.name"
_PROVIDERS = {"claude": "anthropic", "codex": "openai", "gemini": "gcp.gemini"}
_PLAIN_NAME = re.compile(r"[\w-]{1,128}", re.ASCII)


class SpanHeading(NamedTuple):
    """The name of a span, and what is known of it when it begins."""

    name: str
    attributes: SpanAttributes


class SpanEnding(NamedTuple):
    """How the work of a span came out."""

    outcome: str
    error_type: str | None = None
    """One of a few words, if the span is to count as an error."""
    error: object = None
    """What says more, in words that may quote prompts, commands and their output."""


DONE = SpanEnding("done")
CANCELLED = SpanEnding("cancelled")
UNFINISHED = SpanEnding("unfinished")
TOOL_FAILED = SpanEnding("failed", "tool_error")


def flow_heading(flow: FlowStarted) -> SpanHeading:
    """Earlier conventions, which many viewers still follow, have their own key for the name."""
    attributes = {
        _OPERATION: "invoke_workflow",
        _AGENT: flow.job,
        "gen_ai.workflow.name": flow.job,
        "orca_trio.directory": str(flow.directory),
    }
    return SpanHeading(f"invoke_workflow {flow.job or ''}".rstrip(), attributes)


def section_heading(section: Section) -> SpanHeading:
    """A cycle's number stays out of the name, so that viewers can group a loop's cycles."""
    if section.iteration is None:
        return SpanHeading(f"stage {section.name}", {"orca_trio.stage.name": section.name})
    attributes = {"orca_trio.loop.name": section.name, "orca_trio.cycle.number": section.iteration}
    return SpanHeading(f"cycle {section.name}", attributes)


def run_heading(conversation: Conversation[Any], options: RunOptions) -> SpanHeading:
    """It names the backend that has the run at present, which a fallback changes."""
    attributes = {
        _OPERATION: "invoke_agent",
        _AGENT: conversation.backend,
        "gen_ai.conversation.id": conversation.session_id,
        "gen_ai.output.type": "text" if options.schema is None else "json",
        "orca_trio.run.id": conversation.run_id,
        "orca_trio.directory": str(options.cwd),
    }
    return SpanHeading(f"invoke_agent {conversation.backend}", attributes)


def model_attributes(backend: str, model: str | None) -> SpanAttributes:
    """The provider is the CLI's usual one, or else the first part of `provider/model`."""
    named = model.partition("/")[0] if model and "/" in model else None
    return {"gen_ai.request.model": model, "gen_ai.provider.name": _PROVIDERS.get(backend, named)}


def usage_attributes(usage: Usage | None) -> SpanAttributes:
    """The conventions count cached tokens as input too, and `Usage` does not."""
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input + usage.cache_read + usage.cache_write,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write or None,
        # This is the same count under its earlier name, which many viewers still price by.
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
        "orca_trio.usage.cost_usd": usage.cost_usd,
    }


def call_heading(call: ToolCall) -> SpanHeading:
    """A call that has no `id` yet is that of a Python tool which the agent has not announced."""
    name = _tool_name(call)
    attributes = {
        _OPERATION: "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call.id or None,
        "gen_ai.tool.type": "function" if call.kind == "python" else "extension",
        "orca_trio.tool.kind": call.kind,
    }
    return SpanHeading(f"execute_tool {name}", attributes)


def _tool_name(call: ToolCall) -> str:
    # Some ACP agents give only a title, which holds the command, the path or the query.
    is_subject = call.name == call.command or any(call.name == path.name for path in call.paths)
    return call.name if _PLAIN_NAME.fullmatch(call.name) and not is_subject else call.kind


def failure(cause: object) -> SpanEnding:
    """The ending of work that did not succeed. Being cancelled is no error."""
    if status_after(cause) == "cancelled":
        return CANCELLED
    match cause:
        case Failed(inner):
            return failure(inner)
        case BaseExceptionGroup():
            return next(each for each in map(failure, cause.exceptions) if each is not CANCELLED)
        case BackendFailed():
            return SpanEnding("failed", cause.kind, cause)
        case BaseException():
            return SpanEnding("failed", type(cause).__qualname__, cause)
    if isinstance(reason := getattr(cause, "stop_reason", None), str):  # the outcome of a loop
        return SpanEnding("failed", reason)
    return SpanEnding("failed", "_OTHER", cause)


def run_ending(conversation: Conversation[Any]) -> SpanEnding:
    """The ending of a run that has its outcome."""
    return DONE if isinstance(conversation.outcome, Success) else failure(conversation.outcome)
