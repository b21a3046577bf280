"""The rules that every backend keeps, as checks that need no test framework.

Each rule gets a new backend, which acts out one scenario in a Trio run of its own under a watchdog.
The rule starts runs through a harness, which judges the backend's conduct in each of them. Once the
rule has returned, no task or process may be left.
"""

from __future__ import annotations

import itertools
import os
import shlex
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import attrs
import trio

from ..._conversation.backend import Backend
from ..._conversation.conversation import Conversation
from ..._conversation.options import Timeouts, TurnOptions
from ..._tasks import in_thread, open_plain_nursery
from ..._values.arguments import require_positive
from ..._values.errors import BackendFailed, Ok
from ..._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Reply, Success
from ..._values.sandbox import Sandbox
from .conduct import judge, text_in
from .scenario import (
    MakeBackend,
    Scenario,
    ScenarioKind,
    Violation,
    broken,
    require,
    with_processes,
)
from .spy import LeakFinder, RunTrace, Spy
from .watchdog import Watchdog

__all__ = ["Scenario", "check_backend"]

# A busy machine or a first import makes a step slow once; code that blocks does so every time.
_ATTEMPTS_WHEN_SLOW = 3
_IDLE_SECONDS = 0.1
_LINGER_SECONDS = 0.02
_TASK_EXIT_SECONDS = 1.0  # a factory's server may need a moment to notice that its client has left

_BackendRule: TypeAlias = "Callable[[_Harness], Awaitable[None]]"


async def check_backend(make_backend: MakeBackend, *, patience: float = 120) -> None:
    """Check that a backend keeps the rules of the seam. It may be a `Wrapper` around another.

    This catches one that swallows `trio.Cancelled`, shields its work past the cleanup deadline,
    blocks the event loop, leaks a task or a process, emits after it has returned, reports a failure
    as success, repeats or loses text, leaves a tool call unpaired, shares state between runs, or
    names `"sandbox"` in its `supports` and lets a command out of it.

    Args:
        make_backend: A function from a `Scenario` to an async context manager, which gives a
            backend that acts the scenario out in every run. It is entered in a Trio run of its own,
            on the real clock, so that a backend which hangs can be abandoned. Open nurseries and
            servers inside it, not around it.
        patience: How many seconds one run may take.

    Raises:
        AssertionError: Naming the first rule that is broken, and how.
        ValueError: If `patience` is not above zero.

    Example:
        @contextlib.asynccontextmanager
        async def make_backend(scenario: Scenario):
            async with ScriptedModel(*scenario.steps) as model:
                yield claude(**model.options)

        await check_backend(make_backend)
    """
    require_positive("patience", patience)
    for kind, rule in _RULES:
        await _check_rule(rule, with_processes(kind), make_backend, patience)
    with tempfile.TemporaryDirectory(prefix="orca-trio-check-") as folder:
        scenario = Scenario("tool", command=shlex.join(["mkdir", f"{folder}/made"]))
        await _check_rule(_confinement_rule(Path(folder)), scenario, make_backend, patience)


async def _check_rule(
    rule: _BackendRule, scenario: Scenario, make_backend: MakeBackend, patience: float
) -> None:
    for _ in range(_ATTEMPTS_WHEN_SLOW):
        verdict = await _check_once(make_backend, scenario, rule, patience)
        if verdict.failure is not None:
            raise broken(rule, verdict.failure) from verdict.failure
        if verdict.slow_step is None:
            return
    raise broken(rule, Violation(f"it blocks the event loop: {verdict.slow_step}"))


async def _check_once(
    make_backend: MakeBackend, scenario: Scenario, rule: _BackendRule, patience: float
) -> Watchdog:
    """Try one rule. The watchdog that is returned has the verdict."""
    watchdog, leaks = Watchdog(patience), LeakFinder()

    async def main() -> None:
        watchdog.expect(lambda: "make_backend's block does not open")
        async with make_backend(scenario) as backend, open_plain_nursery() as nursery:
            try:
                await _check_with_leaks(
                    rule, _Harness(scenario, leaks.spy_on(backend), watchdog, nursery), leaks
                )
            except Exception as error:
                watchdog.fail(error)
                raise
            watchdog.expect(lambda: "make_backend's block does not close")

    try:
        await watchdog.run(main)
    finally:
        with trio.CancelScope(shield=True):
            await in_thread(leaks.kill_marked)
    return watchdog


async def _check_with_leaks(rule: _BackendRule, harness: _Harness, leaks: LeakFinder) -> None:
    watchdog = harness.watchdog
    watchdog.grace = min(watchdog.grace, harness.seconds_to_stop)
    leaks.take_stock()
    await trio.lowlevel.checkpoint()
    watchdog.slow_step = None  # setting up is not the adapter's doing
    await rule(harness)
    await trio.sleep(_LINGER_SECONDS)
    await in_thread(leaks.require_no_process)
    with trio.move_on_after(min(_TASK_EXIT_SECONDS, harness.timeouts.cleanup)):
        while leaks.new_tasks():  # noqa: ASYNC110  # they are not ours to wait on
            await trio.sleep(_LINGER_SECONDS)
    harness.judge_again()
    require(not leaks.new_tasks(), f"it leaks a task: {', '.join(leaks.new_tasks())}")


@attrs.define(eq=False)
class _Harness:
    """Starts a rule's runs, and judges the backend's conduct. The watchdog bounds each wait."""

    scenario: Scenario
    backend: Spy
    watchdog: Watchdog
    _nursery: trio.Nursery
    _traces: dict[Conversation[Any], RunTrace] = attrs.field(init=False, factory=dict)
    _serials: itertools.count[int] = attrs.field(init=False, factory=lambda: itertools.count(1))

    @property
    def timeouts(self) -> Timeouts:
        """The backend's own."""
        timeouts: Timeouts = self.backend._given.get("timeouts", Timeouts())
        return timeouts

    @property
    def seconds_to_stop(self) -> float:
        """Well past the cleanup deadline."""
        return self.timeouts.cleanup * 1.5 + 0.5

    def start(self, on: Backend | None = None, **options: Unpack[TurnOptions]) -> Conversation[Any]:
        """Start a run, on the backend itself unless another view of it is given."""
        prompt = f"do task {next(self._serials)}"
        conversation = (on or self.backend).start_soon(self._nursery, prompt, **options)
        self._traces[conversation] = trace = self.backend.traces[prompt]
        trace.conversation = conversation
        return conversation

    async def until_stalled(self, conversation: Conversation[Any]) -> None:
        """Wait for all the text that comes before the stall."""
        self.watchdog.expect(lambda: "it holds text back: the agent spoke, but no TextDelta came")
        async for _ in conversation.event_batches():
            self._judge(conversation)
            if text_in(self._traces[conversation].events) == self.scenario.text:
                return
        raise Violation(
            f"the run ended before the agent stalled: {await self.finish(conversation)}"
        )

    async def finish(self, conversation: Conversation[Any]) -> Outcome[Any]:
        """Wait for the outcome, and judge the adapter's conduct."""
        trace = self._traces[conversation]
        self.watchdog.expect(lambda: f"the run hangs, after {trace.events[-3:]!r:.300}")
        while not (conversation.signal.aborted or conversation.outcome or trace.ended_at):
            with trio.move_on_after(_LINGER_SECONDS):
                await conversation.await_result()
        self.watchdog.expect(lambda: _why_not_stopped(trace), self.seconds_to_stop)
        outcome = await conversation.await_result()
        self.watchdog.expect(lambda: "its transport does not close")
        self._judge(conversation)
        return outcome

    def judge_again(self) -> None:
        """Catch what was emitted after an outcome."""
        for conversation in self._traces:
            self._judge(conversation)

    def _judge(self, conversation: Conversation[Any]) -> None:
        trace, scenario = self._traces[conversation], self.scenario
        if trace.resumes:  # a scenario tells only how a conversation begins
            reply = trace.ending.ok_value if isinstance(trace.ending, Ok) else None
            text = reply.output if isinstance(reply, Reply) else text_in(trace.events)
            scenario = attrs.evolve(scenario, text=text)
        try:
            judge(trace, scenario, conversation.outcome)
        except Violation as fault:
            self.watchdog.fail(fault)
            raise


def _why_not_stopped(trace: RunTrace) -> str:
    culprit = "connect or drive" if trace.driving else "a cleanup, a task or the transport"
    return (
        f"{culprit} is still running far past the cleanup deadline: "
        "it shields its work, or swallows trio.Cancelled and carries on"
    )


# The rules. Each is named in a failure by its function.


def _result_of(outcome: Outcome[Any]) -> BackendResult[Any]:
    if not isinstance(outcome, Success):
        raise Violation(f"the agent answered, but the outcome is {outcome}")
    return outcome.result


async def an_answer_arrives_once_and_whole(harness: _Harness) -> None:
    result = _result_of(await harness.finish(harness.start()))
    resumable = result.session_id is not None or "resume" not in harness.backend.supports
    require(resumable, "it supports resume, but gives no session id")


async def a_tool_call_is_paired_with_its_result(harness: _Harness) -> None:
    _result_of(await harness.finish(harness.start()))


async def a_failure_is_a_failed_outcome(harness: _Harness) -> None:
    outcome = await harness.finish(harness.start())
    require(isinstance(outcome, Failed), f"the agent failed, but the outcome is {outcome}")
    require(not _timed_out(outcome), f"it missed the agent's failure, and met {outcome}")


async def cancel_stops_the_agent(harness: _Harness) -> None:
    await _stall_and_cancel(harness, harness.backend)


async def a_cancel_does_not_reach_the_next_run(harness: _Harness) -> None:
    async with harness.backend.warm() as warm:
        await _stall_and_cancel(harness, warm)
        await _stall_and_cancel(harness, warm)


async def _stall_and_cancel(harness: _Harness, on: Backend) -> None:
    conversation = harness.start(on)
    await harness.until_stalled(conversation)
    conversation.cancel_nowait("checking")
    outcome = await harness.finish(conversation)
    require(outcome == Cancelled("checking"), f"the outcome is {outcome}")


async def a_silent_agent_times_out(harness: _Harness) -> None:
    timeouts = attrs.evolve(harness.timeouts, idle=_IDLE_SECONDS)
    outcome = await harness.finish(harness.start(timeouts=timeouts))
    require(_timed_out(outcome), f"the agent went silent, but the outcome is {outcome}")


async def runs_share_no_state(harness: _Harness) -> None:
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


async def a_session_goes_on(harness: _Harness) -> None:
    async with harness.backend.session() as session:
        first = _result_of(await harness.finish(harness.start(session)))
        later = [_result_of(await harness.finish(harness.start(session)))]
    id, supports = first.session_id, harness.backend.supports
    if "resume" in supports:
        later.append(_result_of(await harness.finish(harness.start(resume=id))))
        ids = [result.session_id for result in later]
        require(ids == [id, id], f"it ignores resume: the session {id!r} went on as {ids}")
    if {"resume", "fork"} <= supports:
        later.append(_result_of(await harness.finish(harness.start(resume=id, fork=True))))
        require(later[-1].session_id != id, f"it ignores fork: the fork has the same id, {id!r}")
    for result in later:
        _require_its_own_usage(first, result)


def _confinement_rule(forbidden: Path) -> _BackendRule:
    """The rule for a scenario whose command makes something in this empty folder."""

    async def a_command_stays_in_the_sandbox(harness: _Harness) -> None:
        if "sandbox" not in harness.backend.supports:
            return
        # The outcome is not judged, since it is right to refuse a sandbox that cannot be enforced.
        harness.watchdog.expect(lambda: "the run hangs")
        await harness.backend.run("do a task", sandbox=Sandbox(hide=[forbidden]))
        escaped = await in_thread(os.listdir, forbidden)
        require(not escaped, 'it supports "sandbox", but a command wrote to a hidden folder')

    return a_command_stays_in_the_sandbox


def _require_its_own_usage(first: BackendResult[Any], later: BackendResult[Any]) -> None:
    fresh = later.usage.total < 2 * first.usage.total or not first.usage.total
    require(fresh, f"its usage adds up across runs: {first.usage}, then {later.usage}")


def _timed_out(outcome: Outcome[Any]) -> bool:
    error = outcome.error if isinstance(outcome, Failed) else None
    return isinstance(error, BackendFailed) and error.kind == "timeout"


_RULES: tuple[tuple[ScenarioKind, _BackendRule], ...] = (
    ("answer", an_answer_arrives_once_and_whole),
    ("tool", a_tool_call_is_paired_with_its_result),
    ("fail", a_failure_is_a_failed_outcome),
    ("stall", cancel_stops_the_agent),
    ("stall", a_silent_agent_times_out),
    ("tool", runs_share_no_state),
    ("stall", a_cancel_does_not_reach_the_next_run),
    ("answer", a_session_goes_on),
)
