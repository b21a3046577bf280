"""The rules that every backend keeps, as checks that need no test framework."""

from __future__ import annotations

from typing import Any

import attrs

from ..._conversation.backend import Backend
from ..._values.arguments import require_positive
from ..._values.errors import BackendFailed
from ..._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success
from .scenario import Kind, MakeBackend, Scenario, Violation, broken, require, with_processes
from .trial import Rule, Trial, hold_trial

__all__ = ["Scenario", "check_backend"]

# A busy machine or a first import makes a step slow once; code that blocks does so every time.
_ATTEMPTS_WHEN_SLOW = 3
_IDLE_SECONDS = 0.1


async def check_backend(make_backend: MakeBackend, *, patience: float = 120) -> None:
    """Check an adapter. Raises `AssertionError` naming the first rule that it breaks, and how.

    `make_backend(scenario)` returns an async context manager, which gives a backend that acts the
    scenario out in every run. It is entered in a Trio run of its own, on the real clock, so that a
    backend which hangs can be abandoned. `patience` is how many seconds one run may take.
    """
    require_positive("patience", patience)
    for kind, rule in _RULES:
        if (failure := await _failure_of(rule, kind, make_backend, patience)) is not None:
            raise broken(rule, failure) from failure


async def _failure_of(
    rule: Rule, kind: Kind, make_backend: MakeBackend, patience: float
) -> BaseException | None:
    for _ in range(_ATTEMPTS_WHEN_SLOW):
        verdict = await hold_trial(make_backend, with_processes(kind), rule, patience)
        if verdict.failure is not None or verdict.slow_step is None:
            return verdict.failure
    return Violation(f"it blocks the event loop: {verdict.slow_step}")


def _result_of(outcome: Outcome[Any]) -> BackendResult[Any]:
    if not isinstance(outcome, Success):
        raise Violation(f"the agent answered, but the outcome is {outcome}")
    return outcome.result


async def an_answer_arrives_once_and_whole(trial: Trial) -> None:
    result = _result_of(await trial.finish(trial.start()))
    resumable = result.session_id is not None or "resume" not in trial.backend.supports
    require(resumable, "it supports resume, but gives no session id")


async def a_tool_call_is_paired_with_its_result(trial: Trial) -> None:
    _result_of(await trial.finish(trial.start()))


async def a_failure_is_a_failed_outcome(trial: Trial) -> None:
    outcome = await trial.finish(trial.start())
    require(isinstance(outcome, Failed), f"the agent failed, but the outcome is {outcome}")
    require(not _timed_out(outcome), f"it missed the agent's failure, and met {outcome}")


async def cancel_stops_the_agent(trial: Trial) -> None:
    await _stall_and_cancel(trial, trial.backend)


async def a_cancel_does_not_reach_the_next_run(trial: Trial) -> None:
    async with trial.backend.warm() as warm:
        await _stall_and_cancel(trial, warm)
        await _stall_and_cancel(trial, warm)


async def _stall_and_cancel(trial: Trial, on: Backend) -> None:
    conversation = trial.start(on)
    await trial.until_stalled(conversation)
    conversation.cancel_nowait("checking")
    outcome = await trial.finish(conversation)
    require(outcome == Cancelled("checking"), f"the outcome is {outcome}")


async def a_silent_agent_times_out(trial: Trial) -> None:
    timeouts = attrs.evolve(trial.timeouts, idle=_IDLE_SECONDS)
    outcome = await trial.finish(trial.start(timeouts=timeouts))
    require(_timed_out(outcome), f"the agent went silent, but the outcome is {outcome}")


async def runs_share_no_state(trial: Trial) -> None:
    # Warm, because a transport that is used again has the most to carry over.
    async with trial.backend.warm() as warm:
        first = _result_of(await trial.finish(trial.start(warm)))
        together = [trial.start(warm), trial.start(warm)]
        later = [_result_of(await trial.finish(conversation)) for conversation in together]
    for result in later:
        _require_its_own_usage(first, result)
    ids = [result.session_id for result in (first, *later)]
    distinct = len(set(ids)) == len(ids) or "resume" not in trial.backend.supports
    require(distinct, f"separate runs have one session id: {ids}")


async def a_session_goes_on(trial: Trial) -> None:
    async with trial.backend.session() as session:
        first = _result_of(await trial.finish(trial.start(session)))
        later = [_result_of(await trial.finish(trial.start(session)))]
    id, supports = first.session_id, trial.backend.supports
    if "resume" in supports:
        later.append(_result_of(await trial.finish(trial.start(resume=id))))
        ids = [result.session_id for result in later]
        require(ids == [id, id], f"it ignores resume: the session {id!r} went on as {ids}")
    if {"resume", "fork"} <= supports:
        later.append(_result_of(await trial.finish(trial.start(resume=id, fork=True))))
        require(later[-1].session_id != id, f"it ignores fork: the fork has the same id, {id!r}")
    for result in later:
        _require_its_own_usage(first, result)


def _require_its_own_usage(first: BackendResult[Any], later: BackendResult[Any]) -> None:
    fresh = later.usage.total < 2 * first.usage.total or not first.usage.total
    require(fresh, f"its usage adds up across runs: {first.usage}, then {later.usage}")


def _timed_out(outcome: Outcome[Any]) -> bool:
    error = outcome.error if isinstance(outcome, Failed) else None
    return isinstance(error, BackendFailed) and error.kind == "timeout"


_RULES: tuple[tuple[Kind, Rule], ...] = (
    ("answer", an_answer_arrives_once_and_whole),
    ("tool", a_tool_call_is_paired_with_its_result),
    ("fail", a_failure_is_a_failed_outcome),
    ("stall", cancel_stops_the_agent),
    ("stall", a_silent_agent_times_out),
    ("tool", runs_share_no_state),
    ("stall", a_cancel_does_not_reach_the_next_run),
    ("answer", a_session_goes_on),
)
