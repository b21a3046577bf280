"""One backend, acting out one scenario, under watch."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, Unpack

import attrs
import trio

from ..._conversation.backend import Backend
from ..._conversation.conversation import Conversation
from ..._conversation.options import Timeouts, TurnOptions
from ..._tasks import open_plain_nursery
from ..._values.errors import Ok
from ..._values.outcomes import Outcome, Reply
from .conduct import judge, text_in
from .scenario import MakeBackend, Scenario, Violation, require
from .spy import Journal, Leaks, Spy
from .watchdog import Watchdog

_LINGER_SECONDS = 0.02
_TASK_EXIT_SECONDS = 1.0  # a factory's server may need a moment to notice that its client has left


@attrs.define(eq=False)
class Trial:
    """What a rule works with. Each wait here is bounded by the watchdog."""

    scenario: Scenario
    backend: Spy
    watchdog: Watchdog
    _nursery: trio.Nursery
    _journals: dict[Conversation[Any], Journal] = attrs.field(init=False, factory=dict)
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
        self._journals[conversation] = journal = self.backend.journals[prompt]
        journal.conversation = conversation
        return conversation

    async def until_stalled(self, conversation: Conversation[Any]) -> None:
        """Wait for all the text that comes before the stall."""
        self.watchdog.expect(lambda: "it holds text back: the agent spoke, but no TextDelta came")
        async for _ in conversation.event_batches():
            self._judge(conversation)
            if text_in(self._journals[conversation].events) == self.scenario.text:
                return
        raise Violation(
            f"the run ended before the agent stalled: {await self.finish(conversation)}"
        )

    async def finish(self, conversation: Conversation[Any]) -> Outcome[Any]:
        """Wait for the outcome, and judge the adapter's conduct."""
        journal = self._journals[conversation]
        self.watchdog.expect(lambda: f"the run hangs, after {journal.events[-3:]!r:.300}")
        while not (conversation.signal.aborted or conversation.outcome or journal.ended_at):
            with trio.move_on_after(_LINGER_SECONDS):
                await conversation.await_result()
        self.watchdog.expect(lambda: _why_not_stopped(journal), self.seconds_to_stop)
        outcome = await conversation.await_result()
        self.watchdog.expect(lambda: "its transport does not close")
        self._judge(conversation)
        return outcome

    def judge_again(self) -> None:
        """Catch what was emitted after an outcome."""
        for conversation in self._journals:
            self._judge(conversation)

    def _judge(self, conversation: Conversation[Any]) -> None:
        journal, scenario = self._journals[conversation], self.scenario
        if journal.resumes:  # a scenario tells only how a conversation begins
            reply = journal.ending.ok_value if isinstance(journal.ending, Ok) else None
            text = reply.output if isinstance(reply, Reply) else text_in(journal.events)
            scenario = attrs.evolve(scenario, text=text)
        try:
            judge(journal, scenario, conversation.outcome)
        except Violation as fault:
            self.watchdog.fail(fault)
            raise


Rule: TypeAlias = Callable[[Trial], Awaitable[None]]


async def hold_trial(
    make_backend: MakeBackend, scenario: Scenario, rule: Rule, patience: float
) -> Watchdog:
    """Try one rule. The watchdog that is returned has the verdict."""
    watchdog, leaks = Watchdog(patience), Leaks()

    async def main() -> None:
        watchdog.expect(lambda: "make_backend's block does not open")
        async with make_backend(scenario) as backend, open_plain_nursery() as nursery:
            try:
                await _try(rule, Trial(scenario, leaks.spy_on(backend), watchdog, nursery), leaks)
            except Exception as error:
                watchdog.fail(error)
                raise
            watchdog.expect(lambda: "make_backend's block does not close")

    try:
        await watchdog.run(main)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(leaks.kill_marked)
    return watchdog


async def _try(rule: Rule, trial: Trial, leaks: Leaks) -> None:
    watchdog = trial.watchdog
    watchdog.grace = min(watchdog.grace, trial.seconds_to_stop)
    leaks.take_stock()
    await trio.lowlevel.checkpoint()
    watchdog.slow_step = None  # setting up is not the adapter's doing
    await rule(trial)
    await trio.sleep(_LINGER_SECONDS)
    await trio.to_thread.run_sync(leaks.require_no_process)
    with trio.move_on_after(min(_TASK_EXIT_SECONDS, trial.timeouts.cleanup)):
        while leaks.new_tasks():  # noqa: ASYNC110  # they are not ours to wait on
            await trio.sleep(_LINGER_SECONDS)
    trial.judge_again()
    require(not leaks.new_tasks(), f"it leaks a task: {', '.join(leaks.new_tasks())}")


def _why_not_stopped(journal: Journal) -> str:
    culprit = "drive" if journal.driving else "a cleanup, a task or the transport"
    return (
        f"{culprit} is still running far past the cleanup deadline: "
        "it shields its work, or swallows trio.Cancelled and carries on"
    )
