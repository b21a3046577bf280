"""Starts the runs of one backend for a rule, and judges the backend's conduct in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Unpack

import attrs
import trio

from ..._conversation.backend import Backend
from ..._conversation.conversation import Conversation
from ..._conversation.options import Timeouts, TurnOptions
from ..._tasks import in_thread
from ..._values.errors import Ok
from ..._values.outcomes import Cancelled, Outcome, Reply
from .conduct import judge, text_in
from .evidence import PROMPT, RunEvidence
from .footprints import Footprints
from .scenario import Scenario, Violation
from .spy import RunTrace, Spy
from .watchdog import Watchdog

LINGER_SECONDS = 0.02


@attrs.define(eq=False)
class Harness:
    """Starts a rule's runs, and judges the backend's conduct. The watchdog bounds each wait."""

    scenario: Scenario
    backend: Spy
    watchdog: Watchdog
    footprints: Footprints
    nursery: trio.Nursery
    _traces: dict[Conversation[Any], RunTrace] = attrs.field(init=False, factory=dict)
    _unjudged: dict[Conversation[Any], RunTrace] = attrs.field(init=False, factory=dict)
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
        prompt = f"{PROMPT} {next(self._serials)}"
        conversation = (on or self.backend).start_soon(self.nursery, prompt, **options)
        self._traces[conversation] = trace = self.backend.traces[prompt]
        trace.conversation = conversation
        return conversation

    def probe(self, on: Backend | None = None, /, *, adding: str = "", **options: Any) -> Probe:
        """Start a run that is given more than a scenario foresees, and so is not judged by it.

        Args:
            on: A view of the backend, such as a warm one.
            adding: Text for the end of the prompt.
            **options: The run's, and `on_question`.
        """
        backend, prompt = on or self.backend, f"{PROMPT} {next(self._serials)}{adding}"
        handlers = {"on_question": options.pop("on_question")} if "on_question" in options else {}
        request = backend._request(prompt, None, options, **handlers)
        conversation = backend._start(self.nursery, request)
        self._unjudged[conversation] = trace = self.backend.traces[prompt]
        trace.conversation, trace.options_read = conversation, set()
        return Probe(self, conversation, trace)

    def trace_of(self, conversation: Conversation[Any]) -> RunTrace:
        """What the adapter has done in that run."""
        return self._traces.get(conversation) or self._unjudged[conversation]

    def forget(self) -> None:
        """Let go of the runs so far, whose exceptions may keep the adapter's objects alive."""
        for kept in (self._traces, self._unjudged, self.backend.traces):
            kept.clear()
        self.footprints.forget()

    async def until_stalled(self, conversation: Conversation[Any]) -> None:
        """Wait for all the text that comes before the stall."""
        trace = self.trace_of(conversation)
        follows_a_cancel = any(isinstance(each.outcome, Cancelled) for each in self._traces)
        self.watchdog.expect(lambda: _why_no_text(follows_a_cancel=follows_a_cancel))
        async for _ in conversation.event_batches():
            self._judge(conversation)
            if text_in(trace.events) == self.scenario.text:
                return
        raise Violation(
            f"the run ended before the agent stalled: {await self.finish(conversation)}"
        )

    async def finish(
        self, conversation: Conversation[Any], hang: str = "the run hangs"
    ) -> Outcome[Any]:
        """Wait for the outcome, and judge the adapter's conduct."""
        trace = self.trace_of(conversation)
        self.watchdog.expect(lambda: f"{hang}, after {trace.events[-3:]!r:.300}")
        while not (conversation.signal.aborted or conversation.outcome or trace.ended_at):
            with trio.move_on_after(LINGER_SECONDS):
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
        if conversation in self._unjudged:
            return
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


@attrs.frozen
class Probe:
    """A run from `Harness.probe`."""

    _harness: Harness
    conversation: Conversation[Any]
    trace: RunTrace

    async def evidence(self, hang: str = "the run hangs") -> RunEvidence:
        """Wait for the outcome. If none comes, the rule is broken with that message."""
        outcome = await self._harness.finish(self.conversation, hang)
        return await in_thread(RunEvidence.gather, outcome, self.trace, self._harness.footprints)

    async def cancel(self) -> RunEvidence:
        """Stop the run if it is still going, and wait for its outcome."""
        self.conversation.cancel_nowait("checking")
        return await self.evidence()

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait until the condition holds or the run is over. False if the time ran out first."""
        self._harness.watchdog.expect(
            lambda: "the run hangs", seconds + 60 if seconds < math.inf else None
        )
        with trio.move_on_after(seconds) as scope:
            while not (condition() or self.conversation.outcome):  # noqa: ASYNC110  # it is polled
                await trio.sleep(LINGER_SECONDS / 4)
        return not scope.cancelled_caught


def _why_no_text(*, follows_a_cancel: bool) -> str:
    if follows_a_cancel:
        return (
            "a run on a transport that was used before gets no text from the agent: most likely "
            "the cancel of the run before it did not interrupt the agent, which is still at work"
        )
    return "it holds text back: the agent spoke, but no TextDelta came"


def _why_not_stopped(trace: RunTrace) -> str:
    culprit = "connect or drive" if trace.driving else "a cleanup, a task or the transport"
    return (
        f"{culprit} is still running far past the cleanup deadline: "
        "it shields its work, or swallows trio.Cancelled and carries on"
    )
