"""The rule on output that is right, but awkward to read."""

from __future__ import annotations

from typing import NamedTuple

import attrs

from ...._values.outcomes import Success
from ..bench import BackendSurvey, Bench
from ..conduct import text_in
from ..evidence import RunEvidence
from ..footprints import Mischief
from ..harness import Harness
from ..scenario import Scenario, Violation, skip_unless

_PLAIN = Scenario("answer")
# Python's `splitlines` ends a line at each of these, and JSON does not.
_SEPARATORS = Scenario("answer", f"{_PLAIN.text} One\u2028two\u2029three\x85four.")
# Longer than a read of 64 KiB, and short enough to be one argument of a stand-in agent.
_LONG = Scenario("answer", f"{_PLAIN.text} {('x' * 990 + 'naïve 🐋 ') * 68}The end.")


class _Awkwardness(NamedTuple):
    what: str
    scenario: Scenario
    mischief: Mischief


def _each_awkwardness(bench: Bench, survey: BackendSurvey) -> list[_Awkwardness]:
    is_json = survey.speaks_json
    found = [
        _Awkwardness(
            "a line separator of Unicode's in the text", _SEPARATORS, Mischief(unescape=is_json)
        ),
        _Awkwardness("a long line", _PLAIN if is_json else _LONG, Mischief(pad=is_json)),
    ]
    if survey.is_relayed:
        split = Mischief(unescape=is_json, split=True)
        found[:0] = [
            _Awkwardness("a message that is split over two reads", _PLAIN, Mischief(cut=True)),
            _Awkwardness("a character that is split over two reads", _PLAIN, split),
        ]
    if is_json:
        found.append(_Awkwardness("an unknown message", _PLAIN, Mischief(unknown=True)))
    if survey.is_relayed and any(each.has_stderr_pipe for each in survey.stalled.launches):
        flood = Mischief(flood_seconds=bench.seconds_to_notice / 2)
        found.append(_Awkwardness("much output on stderr", _PLAIN, flood))
    return found


async def awkward_output_is_read(bench: Bench) -> None:
    survey = await bench.survey()
    each = _each_awkwardness(bench, survey)
    if survey.speaks_json:
        # An agent is slow to start, so they are tried one by one only to name the cause.
        flood_seconds = each[-1].mischief.flood_seconds
        all_of_it = Mischief(unescape=True, split=True, pad=True, unknown=True)
        all_of_it = attrs.evolve(all_of_it, flood_seconds=flood_seconds)
        if await _is_read(bench, _Awkwardness("awkward output", _SEPARATORS, all_of_it)):
            return
    for awkwardness in each:
        evidence = await _run(bench, awkwardness, None)
        if fault := _fault_in(evidence, awkwardness.scenario):
            could_not_start = evidence.failure and evidence.failure.kind == "launch"
            skip_unless(not could_not_start, f"{awkwardness.what} keeps the agent from starting")
            raise Violation(f"it cannot take {awkwardness.what}: {fault}")
    skip_unless(
        survey.is_relayed, "odd and long text arrive whole, but there is no pipe to disturb"
    )
    skip_unless(survey.speaks_json, "no unknown message was tried: stdout is not lines of JSON")


async def _is_read(bench: Bench, awkwardness: _Awkwardness) -> bool:
    evidence = await _run(bench, awkwardness, bench.seconds_to_notice * 2)
    return not _fault_in(evidence, awkwardness.scenario)


async def _run(bench: Bench, awkwardness: _Awkwardness, seconds: float | None) -> RunEvidence:
    """One run, which is cancelled after that many seconds, or else may take all our patience."""

    async def run(harness: Harness) -> RunEvidence:
        trace = (probe := harness.probe()).trace
        if awkwardness.scenario is _LONG:
            has_ended = await probe.until(lambda: False, bench.seconds_to_notice)
            is_slow = not has_ended and 0 < len(text_in(trace.events)) < len(_LONG.text)
            if is_slow:
                await probe.cancel()
            skip_unless(not is_slow, "the agent is too slow with a long text")

        def has_failed() -> bool:  # a wrapper that waits to try again only puts the verdict off
            return any(ending.is_err() for ending in trace.attempt_endings)

        if seconds is not None and (not await probe.until(has_failed, seconds) or has_failed()):
            return await probe.cancel()
        return await probe.evidence(f"it cannot take {awkwardness.what}: the run hangs")

    return await bench.watch(awkwardness.scenario, run, awkwardness.mischief)


def _fault_in(evidence: RunEvidence, scenario: Scenario) -> str | None:
    if evidence.was_stuck_on_stderr:
        return "it does not read stderr, so the agent blocks once that pipe is full"
    if not isinstance(evidence.outcome, Success):
        return f"the run ends as {evidence.outcome!r:.300}"
    for text in (text_in(evidence.trace.events), evidence.outcome.result.output):
        if text != scenario.text:
            return f"the text arrives as {text!r:.100}, and not as {scenario.text!r:.100}"
    return None
