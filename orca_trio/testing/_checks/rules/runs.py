"""The rules of any run, whatever the backend claims. They are tried with nothing in its way."""

from __future__ import annotations

from typing import Any

import attrs

from ...._conversation.backend import Backend
from ...._values.errors import BackendFailed
from ...._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success
from ..harness import Harness
from ..scenario import Violation, require

_IDLE_SECONDS = 0.1


def _result_of(outcome: Outcome[Any]) -> BackendResult[Any]:
    if not isinstance(outcome, Success):
        raise Violation(f"the agent answered, but the outcome is {outcome}")
    return outcome.result


async def an_answer_arrives_once_and_whole(harness: Harness) -> None:
    result = _result_of(await harness.finish(harness.start()))
    resumable = result.session_id is not None or "resume" not in harness.backend.supports
    require(resumable, "it supports resume, but gives no session id")


async def a_tool_call_is_paired_with_its_result(harness: Harness) -> None:
    _result_of(await harness.finish(harness.start()))


async def a_failure_is_a_failed_outcome(harness: Harness) -> None:
    outcome = await harness.finish(harness.start())
    require(isinstance(outcome, Failed), f"the agent failed, but the outcome is {outcome}")
    require(not _timed_out(outcome), f"it missed the agent's failure, and met {outcome}")


async def cancel_stops_the_agent(harness: Harness) -> None:
    await _stall_and_cancel(harness, harness.backend)


async def a_cancel_does_not_reach_the_next_run(harness: Harness) -> None:
    async with harness.backend.warm() as warm:
        await _stall_and_cancel(harness, warm)
        await _stall_and_cancel(harness, warm)


async def _stall_and_cancel(harness: Harness, on: Backend) -> None:
    conversation = harness.start(on)
    await harness.until_stalled(conversation)
    conversation.cancel_nowait("checking")
    outcome = await harness.finish(conversation)
    require(outcome == Cancelled("checking"), f"the outcome is {outcome}")


async def a_silent_agent_times_out(harness: Harness) -> None:
    timeouts = attrs.evolve(harness.timeouts, idle=_IDLE_SECONDS)
    outcome = await harness.finish(harness.start(timeouts=timeouts))
    require(_timed_out(outcome), f"the agent went silent, but the outcome is {outcome}")


async def runs_share_no_state(harness: Harness) -> None:
    # Warm, because a transport that is used again has the most to carry over.
    async with harness.backend.warm() as warm:
        first = _result_of(await harness.finish(harness.start(warm)))
        together = [harness.start(warm), harness.start(warm)]
        later = [_result_of(await harness.finish(conversation)) for conversation in together]
    for result in later:
        _require_its_own_usage(first, result)
    ids = [result.session_id for result in (first, *later)]
    distinct = len(set(ids)) == len(ids) or "resume" not in harness.backend.supports
    require(distinct, f"separate runs have one session id: {ids}")


async def a_session_goes_on(harness: Harness) -> None:
    async with harness.backend.session() as session:
        first = _result_of(await harness.finish(harness.start(session)))
        later = [_result_of(await harness.finish(harness.start(session)))]
    id, supports = first.session_id, harness.backend.supports
    if "resume" in supports:
        later.append(_result_of(await harness.finish(harness.start(resume=id))))
        ids = [result.session_id for result in later]
        require(ids == [id, id], f"it ignores resume, and starts afresh: {id!r} went on as {ids}")
    if {"resume", "fork"} <= supports:
        later.append(_result_of(await harness.finish(harness.start(resume=id, fork=True))))
        how = "it ignores fork, or starts afresh and only echoes the id that it is given"
        require(later[-1].session_id != id, f"{how}: the fork has the same id, {id!r}")
    for result in later:
        _require_its_own_usage(first, result)


def _require_its_own_usage(first: BackendResult[Any], later: BackendResult[Any]) -> None:
    fresh = later.usage.total < 2 * first.usage.total or not first.usage.total
    require(fresh, f"its usage adds up across runs: {first.usage}, then {later.usage}")


def _timed_out(outcome: Outcome[Any]) -> bool:
    error = outcome.error if isinstance(outcome, Failed) else None
    return isinstance(error, BackendFailed) and error.kind == "timeout"
