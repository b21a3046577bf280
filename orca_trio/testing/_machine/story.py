"""Tells what each run did, for the report of a failure. Hypothesis adds the steps to it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._values.events import Event, TextDelta, ToolCall, ToolResult, UserMessage
from ..._values.outcomes import Failed, Success
from .tracked_run import TrackedRun

_EVENTS_SHOWN = 8


def story_of(runs: Sequence[TrackedRun], cuts: str | None) -> str:
    """A few lines for each run, in the order in which they started."""
    lines = ["What happened:"]
    if cuts is not None:
        lines.append(f"  The output of processes was cut {cuts}.")
    for run in sorted(runs, key=lambda run: (len(run.name), run.name)):
        lines += _lines_about(run)
    return "\n".join(lines)


def without_padding(message: str) -> str:
    """The message, less the bulk of any long text that it quotes."""
    return re.sub(r"( \d{4}x{20,}é?)+", "<padding>", message)


def _lines_about(run: TrackedRun) -> list[str]:
    task = "" if run.scenario is None else f", to act out {run.scenario!r}"
    lines = [f"  {run.name} ({run.setting}){without_padding(task)}"]
    if events := run.trace.events:
        earlier = ["..."] if len(events) > _EVENTS_SHOWN else []
        lines.append(f"    emitted {', '.join([*earlier, *map(_brief, events[-_EVENTS_SHOWN:])])}")
    fates = {True: "was given", False: "was a Deny", None: "was never given"}
    lines += [f"    asked, and {each.label} {fates[each.allowed]}" for each in run.requests.all]
    lines += [f"    was sent {text!r}" for text in run.sent]
    return [*lines, f"    {_ending(run)}"]


def _brief(event: Event) -> str:
    match event:
        case TextDelta(text) | UserMessage(text) | ToolResult(output=text) | ToolCall(name=text):
            return f"{type(event).__name__}({text[:40]!r}{'...' * (len(text) > 40)})"
    return type(event).__name__


def _ending(run: TrackedRun) -> str:
    match run.conversation.outcome:
        case None:
            return "is being stopped" if run.conversation.signal.aborted else "is still going"
        case Success(result):
            return f"succeeded with {result.output!r:.60}"
        case Failed(error):
            return f"failed with {error!r:.200}"
    return "was cancelled"
