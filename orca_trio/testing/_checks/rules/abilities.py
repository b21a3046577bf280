"""The checks of what a backend does beyond answering: tools, questions, steering and sharing."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ...._conversation.options import Limits
from ...._values.events import Event, Notice, UserMessage
from ...._values.outcomes import Cancelled
from ...._values.requests import Question
from ..bench import BackendTrial, Bench
from ..conduct import text_in
from ..evidence import RunEvidence
from ..harness import Harness
from ..scenario import Scenario, require, skip_unless, with_processes
from .options import new_word, require_a_read

_SPREAD_SECONDS = 0.2  # for the cancel of one run to reach another, if it is going to


def _require_passed_back(evidence: RunEvidence, word: str, message: str) -> None:
    require(evidence.was_told(word) or not evidence.is_all_seen or evidence.has_listened, message)


async def check_tools(bench: Bench) -> None:
    pods, word = [], new_word()

    async def count_orcas(pod: str) -> str:
        """Count the orcas in a pod."""
        pods.append(pod)
        return word

    if "python_tool" not in bench.scenarios:
        evidence = await bench.run(Scenario("answer"), tools=[count_orcas])
        if evidence.launches:  # one in memory may well leave all to `turn.call_tool`
            require_a_read(evidence, "tools")
    bench.skip_unless_offered("python_tool", "the agent calls no Python tool")
    evidence = await bench.run(Scenario("python_tool"), tools=[count_orcas])
    if not pods:
        evidence.skip_unless_it_succeeded()
    require(pods == ["J"], f"it ignores `tools`: the agent made one call, and the tool got {pods}")
    _require_passed_back(evidence, word, "a Python tool's result never reached the agent")


async def check_on_question(bench: Bench) -> None:
    bench.skip_unless_offered("question", "the agent asks no question")
    questions, word = [], new_word()

    async def handler(question: Question) -> str:
        questions.append(question)
        return word

    evidence = await bench.run(Scenario("question"), on_question=handler)
    require(questions, "it ignores `on_question`: the agent asked, but the handler was not called")
    _require_passed_back(evidence, word, "the answer to a question never reached the agent")


async def check_steers(bench: Bench) -> None:
    async def send_at_the_first_event(harness: Harness) -> None:
        probe, word = harness.probe(), new_word()

        def send(events: Sequence[Event]) -> None:
            # In the adapter's own step, since a quick agent would be done before our next one.
            if not all(isinstance(event, Notice) for event in events):
                probe.trace.on_events = None
                probe.conversation._inbox.send(word)

        probe.trace.on_events = send
        evidence = await probe.evidence("the run hangs once a message is sent to it")
        require(evidence.succeeded, f"a run that was sent a message ends as {evidence.outcome}")
        taken = [each async for each in probe.conversation.events() if each == UserMessage(word)]
        require(len(taken) == 1, f"one message was sent, and it reports {len(taken)} as taken")
        _require_passed_back(
            evidence, word, "a message is reported as taken, but never reached the agent"
        )

    await bench.watch(with_processes("tool"), send_at_the_first_event)


async def check_counts_requests(bench: Bench) -> None:
    limits = (await bench.survey()).backend._given.get("limits", Limits())
    evidence = await bench.run(with_processes("tool"), limits=attrs.evolve(limits, requests=1))
    require(
        evidence.failure and evidence.failure.kind == "limit",
        "it ignores Limits.requests: a tool call and an answer take two requests, but a run that "
        f"may make one ends as {evidence.outcome!r:.300}",
    )


async def check_shares_transport(bench: Bench) -> None:
    async def cancel_one_of_two(harness: Harness) -> None:
        async with harness.backend.warm() as warm:
            first = harness.probe(warm)
            await harness.until_stalled(first.conversation)
            second = harness.probe(warm)
            stalls = await second.until(
                lambda: text_in(second.trace.events) == harness.scenario.text,
                bench.seconds_to_notice,
            )
            text = text_in(first.trace.events)
            await first.cancel()
            await second.until(lambda: False, _SPREAD_SECONDS)
            outcome = (await second.cancel()).outcome
        how = "shares_transport is set, but of two runs on one transport"
        require(text == harness.scenario.text, f"{how}, the first got the text {text!r}")
        skip_unless(stalls, "the agent does not act out two stalls at once")
        require(isinstance(outcome, Cancelled), f"{how}, a cancel of one ends the other: {outcome}")

    await bench.hold(BackendTrial(Scenario("stall"), cancel_one_of_two))
