"""The rules on whether a run is true to its own agent, and to no other run's.

A scenario says what the agent does in a fresh conversation where it is refused nothing. In a later
turn, or after a `Deny`, it may give any answer, so there the run is held to its own words. No
scenario says what a run costs or how its tool fares, so for that it is compared with its *peers*:
the other runs of the same backend.
"""

from __future__ import annotations

from typing import Any

import attrs

from ..._values.errors import Err, Ok, UnsupportedFeature, failed_as
from ..._values.events import ToolCall, ToolResult, UserMessage
from ..._values.outcomes import BackendResult, Failed, Reply, Success
from .._checks.conduct import judge, text_in
from .._checks.scenario import Scenario, Violation, require
from .draws import SIGN_OF_A_COMMAND
from .requests import HeldRequest
from .tracked_run import TrackedRun

# A prompt's number or a random id may cost a few tokens, and a carried-over response costs a third.
_USAGE_RATIO = 1.25
_USAGE_SLACK = 2


def the_adapter_acts_out_its_scenario(run: TrackedRun, at_rest: bool) -> None:
    if (scenario := run.basic_scenario) is None:
        return
    # A bug in a transport's reader ends its process, and is raised only as the transport closes.
    outcome, ending = run.conversation.outcome, run.trace.ending
    if isinstance(ending, Err) and failed_as(ending, "crashed"):
        if outcome is None:
            return
        if isinstance(outcome, Failed) and failed_as(Err(outcome.error), "cleanup"):
            raise Violation(f"its transport broke: {outcome.error}")
    try:
        if _may_say_anything(run):
            _require_no_earlier_text(text_in(run.trace.events), scenario.text, run)
            scenario = _by_its_own_account(run, scenario)
        judge(run.trace, scenario, outcome)
    except Violation as fault:
        if run.follows is None:
            raise
        hint = f"something may be left over from {run.follows.name}"
        raise Violation(f"{fault}; {hint}") from fault.__cause__


def _may_say_anything(run: TrackedRun) -> bool:
    # Some agents ask their model to go on with an answer that was cut off.
    is_cut_off = run.scenario is not None and run.scenario.kind == "cut_off"
    return run.continues or run.requests.any_denied or is_cut_off or _is_rightly_refused(run)


def _is_rightly_refused(run: TrackedRun) -> bool:
    """An adapter may find only at launch that its agent cannot take a handler or a tool."""
    ending = run.trace.ending
    error = ending.err_value if isinstance(ending, Err) else ending
    return isinstance(error, UnsupportedFeature) and bool(run.options)


def _require_no_earlier_text(text: str, said: str, run: TrackedRun) -> None:
    before = text.removesuffix(said)
    if run.continues and not run.trace.steered and text != before != "" and said.startswith(before):
        raise Violation(f"it gives an earlier turn's text too: {before!r} comes before {said!r}")


def _by_its_own_account(run: TrackedRun, scenario: Scenario) -> Scenario:
    """The scenario that fits the run's ending, if the agent was free to end in that way."""
    ending, may_fail = run.trace.ending, scenario.kind == "fail" or run.requests.any_denied
    if isinstance(ending, Ok) and isinstance(ending.ok_value, Reply):
        text, output = text_in(run.trace.events), ending.ok_value.output
        if text != output and not (run.trace.steered or run.trace.timed_out_attempts):
            raise Violation(f"its deltas add up to {text!r}, but the output is {output!r}")
        return Scenario("answer", output)
    # An agent need not have saved a session in which no turn has succeeded.
    is_unsaved = isinstance(ending, Err) and failed_as(ending, "session_not_found")
    has_history = any(isinstance(each.conversation.outcome, Success) for each in run.earlier_turns)
    if may_fail or (is_unsaved and not has_history) or _is_rightly_refused(run):
        return Scenario("fail")
    return Scenario("answer", text_in(run.trace.events))


def an_answer_goes_to_its_own_request(run: TrackedRun, at_rest: bool) -> None:
    for request in run.requests.all:
        result = _result_that_overtook(request, run)
        require(
            result is None,
            f"a call ended as {result!r:.200} before the caller had answered the request for it: "
            "the adapter did not wait, or the agent got the answer to another request",
        )
    others = [each.label for peer in run.peers if peer is not run for each in peer.requests.all]
    if not (others or run.requests.any_denied):
        return
    outputs = "\n".join(each.output for each in _results_in(run))
    for label in others:
        require(label not in outputs, f"its agent got {label}, which was meant for that run")
    if run.requests.all and all(request.allowed is False for request in run.requests.all):
        require(SIGN_OF_A_COMMAND not in outputs.split(), "a command ran that was denied")


def _result_that_overtook(request: HeldRequest, run: TrackedRun) -> ToolResult | None:
    # A request may come before its `ToolCall`, so only the run's end shows that none followed it.
    if request.is_for_approval and request.results_before and _plain_result(run) is not None:
        results = _results_in(run)
        if len(results) == request.results_before:
            return results[-1]
    return request.overtaken_by


def accepted_messages_are_taken_once_and_in_order(run: TrackedRun, at_rest: bool) -> None:
    if run.scenario is None:  # a puppet emits whatever it is told to
        return
    # A send that has yet to return may have been accepted already.
    accepted = [text for text, by in run.sent.items() if isinstance(by.value, Ok) or not by.done]
    taken = [event.text for event in run.transcript.seen if isinstance(event, UserMessage)]
    for text in taken:
        is_anothers = any(text in peer.sent for peer in run.peers if peer is not run)
        require(not is_anothers, f"the agent took {text!r}, which was not withdrawn from that run")
        require(taken.count(text) == 1, f"the agent took {text!r} twice, but the run accepted one")
    succeeded = at_rest and isinstance(run.conversation.outcome, Success)
    due = accepted if succeeded else accepted[: len(taken)]
    require(taken == due, f"the agent took {taken}, but the run accepted {accepted}")


def a_run_is_in_its_own_session(run: TrackedRun, at_rest: bool) -> None:
    result, trace = _plain_result(run), run.trace
    if result is None or trace.adapter is None or "resume" not in trace.adapter.supports:
        return
    assert trace.adapter_options is not None
    id, resumed = result.session_id, trace.adapter_options.resume
    if resumed is not None:
        require(id == resumed, f"it was to go on in the session {resumed!r}, but is in {id!r}")
    else:
        require(id is not None, "it has no session id, so the reply may be an earlier run's")
        for peer in run.peers[: run.peers.index(run)]:
            is_shared = peer.conversation.session_id == id and peer not in run.earlier_turns
            require(not is_shared, f"it should start afresh, but is in the session of {peer.name}")


def runs_that_do_the_same_fare_alike(run: TrackedRun, at_rest: bool) -> None:
    if (ours := _plain_result(run)) is None:
        return
    for peer in run.peers:
        theirs = _plain_result(peer)
        if peer is run or theirs is None or _deeds(peer, theirs) != _deeds(run, ours):
            continue
        although = f"{peer.name}, whose agent did the same,"
        asked, they_asked = len(run.requests.all), len(peer.requests.all)
        require(
            asked >= they_asked,
            f"the caller was asked {asked} times, but by {although} {they_asked}: "
            "an earlier answer was used again, or a request went elsewhere",
        )
        failed, they_failed = ([r for r in _results_in(e) if r.is_error] for e in (run, peer))
        require(they_failed or not failed, f"it has {failed!r:.200}, but {although} has no error")
        # The input of a later turn grows with the history, so only its output can be compared.
        counts = ["output"] if run.continues or peer.continues else ["output", "total"]
        for name in counts:
            most = getattr(theirs.usage, name) * _USAGE_RATIO + _USAGE_SLACK
            require(
                getattr(ours.usage, name) <= most,
                f"usage has passed from one run to another: it has {_tokens(ours)}, "
                f"but {although} has {_tokens(theirs)}",
            )


def _plain_result(run: TrackedRun) -> BackendResult[Any] | None:
    """Its result, if it succeeded at the first attempt, with no message and no refusal."""
    outcome = run.conversation.outcome
    if run.scenario is None or run.trace.steered or run.requests.any_denied:
        return None
    return outcome.result if isinstance(outcome, Success) and run.trace.attempts == 1 else None


def _deeds(run: TrackedRun, result: BackendResult[Any]) -> object:
    calls = [event.name for event in run.trace.events if isinstance(event, ToolCall)]
    return run.trace.adapter, calls, result.output


def _results_in(run: TrackedRun) -> list[ToolResult]:
    return [event for event in run.trace.events if isinstance(event, ToolResult)]


def _tokens(result: BackendResult[Any]) -> str:
    counts = attrs.asdict(result.usage, filter=lambda field, n: bool(n) and type(n) is int)
    return " and ".join(f"{count} {name}" for name, count in counts.items()) or "no tokens"
