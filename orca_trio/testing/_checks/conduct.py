"""Judges what a backend did in one run. `check_backend` and the state machine both use this."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..._values.errors import BackendFailed, Err, Ok
from ..._values.events import Event, Notice, Retrying, TextDelta, ToolCall, ToolResult, UsageUpdate
from ..._values.outcomes import Failed, Outcome, Reply
from .scenario import Scenario, Violation, require
from .spy import RunTrace


def judge(trace: RunTrace, scenario: Scenario, outcome: Outcome[Any] | None) -> None:
    """Raise a `Violation` for the first thing that is wrong so far, however the run was stopped."""
    _nothing_comes_late(trace)
    for _, emissions in itertools.groupby(trace.emissions, lambda e: trace.steered and e.attempt):
        _results_follow_calls([event for emission in emissions for event in emission.events])
    # A scenario does not say what a resumed or a steered agent does.
    if not (trace.timed_out_attempts or trace.steered):
        _text_is_the_agents(text_in(trace.events), scenario)
        _cancellation_propagates(trace, scenario)
        _ending_fits(trace, scenario)
    if isinstance(outcome, Failed) and isinstance(error := outcome.error, BackendFailed):
        require(error.kind != "cleanup", f"its {error.message}")


def text_in(events: Sequence[Event]) -> str:
    """The main agent's text, less what retries have made void."""
    deltas: list[TextDelta] = []
    for event in events:
        if isinstance(event, TextDelta) and event.parent_id is None:
            deltas.append(event)
        elif isinstance(event, Retrying):
            deltas = [delta for delta in deltas if delta.message_id != event.message_id]
    return "".join(delta.text for delta in deltas)


def _nothing_comes_late(trace: RunTrace) -> None:
    # A stopped agent may have last words, and the bill may come after the answer.
    answered = isinstance(trace.ending, Ok)
    for emission in trace.emissions:
        for event in emission.events:
            trailing = emission.after_drive and not isinstance(event, Notice | UsageUpdate)
            if (trailing and answered) or (
                emission.after_outcome and not isinstance(event, Notice)
            ):
                raise Violation(f"it emitted {event!r:.200} after drive had returned")


def _results_follow_calls(events: Sequence[Event]) -> None:
    seen: set[str] = set()
    pending: set[str] = set()
    for event in events:
        if isinstance(event, ToolCall):
            require(event.id not in seen, f"it gave two ToolCalls with the id {event.id!r}")
            seen.add(event.id)
            pending.add(event.id)
        elif isinstance(event, ToolResult):
            require(event.id in pending, f"it gave a ToolResult with no ToolCall: {event!r:.200}")
            pending.remove(event.id)


def _text_is_the_agents(text: str, scenario: Scenario) -> None:
    if scenario.kind != "fail" and not scenario.text.startswith(text):
        how = "repeats" if _is_repetition(text, scenario.text) else "garbles"
        how = "loses" if _is_part_of(text, scenario.text) else how
        raise Violation(
            f"it {how} text: the agent said {scenario.text!r}, the deltas {text!r:.300}"
        )


def _is_part_of(text: str, said: str) -> bool:
    """Whether leaving some characters out of what the agent said would give it."""
    rest = iter(said)
    return all(each in rest for each in text)


def _is_repetition(text: str, said: str) -> bool:
    """Whether it has only the agent's characters, and some of them too often."""
    return set(text) <= set(said) and any(text.count(each) > said.count(each) for each in set(text))


def _cancellation_propagates(trace: RunTrace, scenario: Scenario) -> None:
    # In any other scenario, the cancellation may just have crossed with the agent's own ending.
    if scenario.kind == "stall" and trace.returned_though_cancelled:
        raise Violation("drive swallowed trio.Cancelled, and returned")


def _ending_fits(trace: RunTrace, scenario: Scenario) -> None:
    match trace.ending:
        case Ok(Reply() as reply):
            require(scenario.kind != "fail", f"it reports a failure as success: {reply!r:.300}")
            require(scenario.kind != "stall", f"it succeeds before the agent does: {reply!r:.300}")
            _answer_is_whole(reply, trace.events, scenario)
        case Err(error):
            require(scenario.kind == "fail", f"it failed, though the agent did not: {error}")
        case Exception() as error:  # the runtime's own complaints come this way too
            how = f"connect or drive raised {error!r}; an expected failure is an Err"
            raise Violation(how) from error


def _answer_is_whole(reply: Reply, events: Sequence[Event], scenario: Scenario) -> None:
    said = f"the agent said {scenario.text!r}"
    require(reply.output == scenario.text, f"{said}, but the output is {reply.output!r:.300}")
    text = text_in(events)
    require(text == scenario.text, f"it loses text: {said}, the deltas {text!r}")
    calls = {event.id for event in events if isinstance(event, ToolCall)}
    require(calls or scenario.kind != "tool", "the agent called a tool, but there is no ToolCall")
    unanswered = calls - {event.id for event in events if isinstance(event, ToolResult)}
    require(not unanswered, f"it gave a ToolCall with no ToolResult: {sorted(unanswered)}")
