"""The rules on how a run or a command that goes wrong is reported."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import attrs

from ...._conversation.options import Limits
from ...._tasks import in_thread
from ...._values.errors import BackendFailed, Err, Ok
from ...._values.events import ToolResult
from ...._values.outcomes import Failed, Success
from ..bench import BackendTrial, Bench
from ..evidence import RunEvidence, leaves
from ..footprints import Mischief, kill_descendants
from ..harness import Harness
from ..scenario import Scenario, Violation, require, skip_unless, with_processes
from ..snooping import calls_which
from .options import NO_AGENT, new_word
from .permissions import RUNS_NO_COMMAND

_REFUSALS = ("model", "auth", "rate_limited", "limit")
_KIND_BY_STATUS = {401: "auth", 403: "auth", 429: "rate_limited"}
_STATUS_KEY = r"(?i)status(_?code)?$|^(http_?)?code$|^http$"
_STATUS_IN_TEXT = r"(?i)\b(?:http|status|error)\W{1,3}([45]\d\d)\b"
_OWN_CAUSE_KEYS = ("code", "kind", "category", "reason", "error_type")

# How the providers' APIs, and the agents that pass their words on, tell a whole answer from a part.
_CUT_OFF = [
    *((key, "end_turn", "max_tokens") for key in ("stop_reason", "stopReason", "stop", "reason")),
    *((key, "stop", "length") for key in ("finish_reason", "finishReason", "finish", "stopReason")),
    *((key, "stop", "length") for key in ("stop_reason", "reason")),
    *((key, False, True) for key in ("truncated", "cut_off")),
]
_FAILED_CALL = [
    *((key, False, True) for key in ("is_error", "isError", "error", "failed")),
    *((key, True, False) for key in ("ok", "success")),
    *((key, 0, 1) for key in ("exit_code", "exitCode", "exit")),
]


def require_kind(error: object, cause: str, *kinds: str) -> None:
    """Require a `BackendFailed` of one of these kinds. The first is the one to advise."""
    kind = error.kind if isinstance(error, BackendFailed) else type(error).__name__
    require(kind in kinds, f"{cause} is reported as {kind!r}, and should be {kinds[0]!r}: {error}")


def _error_of(evidence: RunEvidence, cause: str) -> object:
    if not isinstance(evidence.outcome, Failed):
        raise Violation(f"{cause}, but it reports success: {evidence.outcome!r:.300}")
    return evidence.outcome.error


async def first_failure(bench: Bench, scenario: Scenario, mischief: Mischief | None) -> RunEvidence:
    """A run that is stopped at the adapter's first failure, before a wrapper waits to try again."""

    async def run(harness: Harness) -> RunEvidence:
        limits = attrs.evolve(harness.backend._given.get("limits", Limits()), retries=0)
        probe = harness.probe(limits=limits)
        await probe.until(lambda: probe.trace.attempt_endings)
        await probe.until(lambda: probe.trace.ended_at, 0.1)
        if probe.trace.ended_at:
            return await probe.evidence()
        evidence = await probe.cancel()
        ending = probe.trace.attempt_endings[0]
        if isinstance(ending, Err):
            return attrs.evolve(evidence, outcome=Failed(ending.err_value, usage=evidence.usage))
        return evidence

    return await bench.watch(scenario, run, mischief)


async def an_exit_with_no_result_is_a_crash(bench: Bench) -> None:
    async def kill_the_agent(harness: Harness) -> None:
        probe, is_clean = harness.probe(), harness.footprints.mischief is not None
        await harness.until_stalled(probe.conversation)
        agents, trace = harness.footprints.running(), probe.trace
        await in_thread(lambda: kill_descendants(agents, and_themselves=not is_clean))
        cause = f"the agent exited with no result ({'code 0' if is_clean else 'it was killed'})"
        noticed = await probe.until(
            lambda: trace.attempt_endings or trace.ended_at, bench.seconds_to_notice
        )
        require(noticed, f"{cause}, and it did not notice the end of the output")
        outcome = (await (probe.evidence() if trace.ended_at else probe.cancel())).outcome
        for ending in (*trace.attempt_endings[:1], trace.ending):
            require(not isinstance(ending, Ok), f"{cause}, but it reports success: {ending}")
        ending = trace.attempt_endings[0] if trace.attempt_endings else None
        error = ending.err() if ending else getattr(outcome, "error", outcome)
        require_kind(error, f"{cause}, which", "crashed", "protocol")

    survey = await bench.survey()
    skip_unless(survey.has_agent, NO_AGENT)
    await bench.hold(BackendTrial(Scenario("stall"), kill_the_agent))
    # An agent that writes nothing after its text has only its exit code to tell that it is done.
    if survey.is_relayed and _lines_in(await bench.plain_answer()) > _lines_in(survey.stalled):
        await bench.hold(
            BackendTrial(Scenario("stall"), kill_the_agent, Mischief(exit_cleanly=True))
        )


def _lines_in(evidence: RunEvidence) -> int:
    return len(evidence.stdout.strip().splitlines())


async def a_missing_program_is_a_failure_to_launch(bench: Bench) -> None:
    skip_unless((survey := await bench.survey()).has_agent, NO_AGENT)
    if "command" in survey.backend.supports:
        program = await bench.new_folder() / new_word()
        evidence = await bench.run(Scenario("answer"), command=[str(program)])
    else:
        evidence = await bench.hold(
            BackendTrial(
                Scenario("answer"), lambda each: each.probe().evidence(), hidden=survey.programs
            )
        )
        # The program only seems to be missing at its launch, and is found by a look beforehand.
        skip_unless(not calls_which(evidence.trace.ending), "it looks for its program by itself")
    skip_unless(not evidence.succeeded, "a shell starts its program, or another backend stands in")
    require_kind(_error_of(evidence, "the program is missing"), "a missing program", "launch")


def _statuses_in(evidence: RunEvidence) -> Iterator[tuple[str, Any, int]]:
    """Each HTTP status that the agent told of, after the key and the value that hold it."""
    for path, value in leaves(evidence.messages):
        if type(value) is int and 400 <= value < 600 and re.search(_STATUS_KEY, path[-1]):
            yield path[-1], value, value
        elif isinstance(value, str) and (found := re.search(_STATUS_IN_TEXT, value)):
            yield path[-1], value, int(found[1])


def _require_status(evidence: RunEvidence, cause: str, status: int | None) -> None:
    error = _error_of(evidence, cause)
    kept = getattr(error, "status", None)
    require_kind(error, cause, *_REFUSALS)
    message = f"it loses the HTTP status: the agent told of {status}, and the error has {kept}"
    require(status in (None, kept), message)
    if kind := _KIND_BY_STATUS.get(status or 0):
        require_kind(error, cause, kind)


async def a_refusal_has_its_kind_and_status(bench: Bench) -> None:
    evidence = await first_failure(bench, Scenario("fail"), None)
    statuses = [status for _, _, status in _statuses_in(evidence)]
    if evidence.failure and (quoted := re.search(_STATUS_IN_TEXT, evidence.failure.message)):
        statuses.append(int(quoted[1]))
    kept = getattr(evidence.failure, "status", None)
    status = kept if kept in statuses or not statuses else statuses[-1]
    _require_status(evidence, "a refusal by the model", status)
    if status is None:
        bench.skip_unless_offered("throttled", "the kind is right, but the agent tells no status")


async def throttling_is_rate_limited(bench: Bench) -> None:
    if "throttled" in bench.scenarios:
        evidence = await first_failure(bench, Scenario("throttled"), None)
        return _require_status(evidence, "HTTP 429", 429)
    swaps: list[tuple[str, object, object]] = []
    if (await bench.survey()).speaks_json:
        refused = await first_failure(bench, Scenario("fail"), None)
        # An agent that names the cause as well would be made to contradict itself.
        last = leaves(refused.messages[-1:])
        if not any(path[-1] in _OWN_CAUSE_KEYS and isinstance(v, str) for path, v in last):
            swaps = [
                (key, value, 429 if value == status else value.replace(str(status), "429"))
                for key, value, status in _statuses_in(refused)
            ]
    if not swaps:
        bench.skip_unless_offered("throttled", "the agent tells no status that could be changed")
    evidence = await first_failure(bench, Scenario("fail"), Mischief(swaps=swaps))
    return _require_status(evidence, "a refusal whose status was changed to 429", 429)


def _swaps_for(
    messages: object, swaps: list[tuple[str, Any, Any]]
) -> list[tuple[str, object, object]]:
    """Those of the swaps that would change something in these messages."""
    found = {(path[-1], type(value), value) for path, value in leaves(messages)}
    return [(key, old, new) for key, old, new in swaps if (key, type(old), old) in found]


async def a_cut_off_answer_is_a_failure(bench: Bench) -> None:
    cause = "the answer was cut off at the limit on output"
    if "cut_off" in bench.scenarios:
        evidence = await first_failure(bench, scenario := Scenario("cut_off"), None)
        if isinstance(evidence.outcome, Success):
            is_continued = evidence.outcome.result.output != scenario.text
            skip_unless(not is_continued, "the agent has its model go on after the cut")
    else:
        swaps = _swaps_for((await bench.plain_answer()).messages, _CUT_OFF)
        if not (swaps and (await bench.survey()).speaks_json):
            bench.skip_unless_offered("cut_off", "the agent gives no known reason for its stop")
        evidence = await first_failure(bench, Scenario("answer"), Mischief(swaps=swaps))
        cause += f" (the agent's {swaps[0][0]!r} was changed to {swaps[0][2]!r})"
    require_kind(_error_of(evidence, cause), f"{cause}, which", "limit")


def _results_in(evidence: RunEvidence) -> list[ToolResult]:
    return [event for event in evidence.trace.events if isinstance(event, ToolResult)]


async def a_failed_command_is_an_error(bench: Bench) -> None:
    plain, speaks_json = await bench.plain_tool_run(), (await bench.survey()).speaks_json
    ids = [result.id for result in _results_in(plain.evidence)]
    of_the_call = [m for m in plain.evidence.messages if any(v in ids for _, v in leaves(m))]
    swaps = _swaps_for(of_the_call, _FAILED_CALL) if speaks_json else []
    if plain.ran:
        evidence, cause = (
            (await bench.run_command(then="exit 3")).evidence,
            "a command exited with 3",
        )
        evidence.skip_unless_it_succeeded()
        is_told = not speaks_json or _shape_of(evidence) != _shape_of(plain.evidence)
    else:
        skip_unless(swaps, RUNS_NO_COMMAND)
        evidence = await bench.run(with_processes("tool"), Mischief(swaps=swaps))
        cause, is_told = f"the agent's {swaps[0][0]!r} was changed to {swaps[0][2]!r}", True
    if not any(result.is_error for result in _results_in(evidence)):
        skip_unless(is_told, "the agent does not tell that a command failed")
        raise Violation(f"it loses is_error: {cause}, and it gave {_results_in(evidence)!r:.300}")


def _shape_of(evidence: RunEvidence) -> set[object]:
    """What in the agent's messages could tell that a command failed, apart from its output."""
    return {
        (path, value)
        for path, value in leaves(evidence.messages)
        if isinstance(value, bool) or value in (3, "error", "failed") or "err" in path[-1].lower()
    }
