import contextlib

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import run_state_machine_as_test

from orca_trio import BackendFailed, Ok, Started, TextDelta, UserMessage, fallback, retry
from orca_trio.adapter import Backend, Reply
from orca_trio.testing import Delay, FakeBackend, Scenario, Shell, backend_machine
from orca_trio.testing._checks.conduct import text_in
from orca_trio.testing._checks.spy import RunTrace
from tests.kit import adapters


def fake(*before):
    return lambda scenario: contextlib.nullcontext(
        FakeBackend(lambda _: [*before, *scenario.steps])
    )


def run(machine, share=1, phases=(Phase.generate,)):
    chosen = settings(
        max_examples=int(settings().max_examples * share),
        stateful_step_count=12,
        phases=phases,
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(machine, settings=chosen)


@pytest.mark.parametrize("make_backend", [fake(Delay(50)), *(each.make for each in adapters.SOUND)])
def test_a_sound_backend_passes(make_backend):
    run(backend_machine(make_backend), share=0.5)


def limited_at_first(scenario):
    """Each run meets a usage limit that is longer than every timeout, and then the scenario."""
    limit = BackendFailed("fake", "limit", "rate_limited", retry_after=10_500)
    return FakeBackend(lambda call: scenario.steps if call.options.resume else [limit])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda scenario: retry(limited_at_first(scenario)),
        lambda scenario: fallback(
            limited_at_first(scenario), FakeBackend(lambda _: scenario.steps)
        ),
        lambda scenario: fallback(*[retry(limited_at_first(scenario), attempts=2)] * 2),
    ],
    ids=["retry", "fallback", "both"],
)
def test_retry_and_fallback_pass(wrap):
    run(backend_machine(lambda scenario: contextlib.nullcontext(wrap(scenario))), share=0.5)


@pytest.mark.parametrize("wrap", [lambda fake: fake, retry], ids=["alone", "retry"])
def test_the_further_scenarios_pass(wrap):
    def make_backend(scenario):
        return contextlib.nullcontext(wrap(FakeBackend(lambda _: scenario.steps)))

    run(backend_machine(make_backend, scenarios=Scenario.FURTHER), share=0.25)


def test_an_agent_may_go_on_after_a_cut_off():
    state = backend_machine(
        lambda scenario: contextlib.nullcontext(FakeBackend(f"{scenario.text}, and the rest"))
    )()
    state.begin(kind="cut_off")
    state.teardown()
    assert state.run.conversation.outcome.result.output == "a, and the rest"


@pytest.mark.parametrize("opted_in", [(), ("cut_off",)])
def test_a_factory_gets_only_the_kinds_that_it_knows(opted_in):
    given = []

    def make_backend(scenario):
        given.append(scenario)
        return fake()(scenario)

    run(backend_machine(make_backend, scenarios=opted_in), share=0.25)
    assert {each.kind for each in given} == {"answer", "tool", "fail", "stall", *opted_in}
    assert {each.command for each in given} == {None}
    assert all(each.text and each.text == each.text.strip() for each in given)


@pytest.mark.parametrize("wrong", [{"patience": 0}, {"scenarios": ["nap"]}])
def test_a_wrong_argument_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        backend_machine(fake(), **wrong)


@pytest.mark.parametrize("real_processes", [False, True])
@pytest.mark.parametrize(
    ("kind", "message"),
    [("answer", "missed the rest of the agent's turn"), ("stall", "holds text")],
)
def test_a_silent_run_is_given_up_after_the_patience(kind, message, real_processes):
    class NeverSpeaks(adapters.Sound):
        async def prepare(self, turn):
            await trio.sleep_forever()

    state = backend_machine(NeverSpeaks.make, real_processes=real_processes, patience=0.1)()
    state.begin(kind=kind)
    with pytest.raises(AssertionError, match=message):
        state.teardown()


def test_a_hang_before_the_first_event_is_not_hidden_by_the_startup_timeout():
    class NeverStarts(adapters.Sound):
        async def drive(self, turn):
            await trio.sleep_forever()

    state = backend_machine(NeverStarts.make)()
    state.begin(kind="answer")
    with pytest.raises(AssertionError, match="it hangs with no event"):
        state.teardown()


@pytest.mark.parametrize("real_processes", [False, True])
def test_an_adapter_may_serve_one_run_at_a_time(real_processes):
    lock = trio.Lock()

    class TakesTurns(adapters.Sound):
        async def drive(self, turn):
            async with lock:
                return await super().drive(turn)

    state = backend_machine(TakesTurns.make, real_processes=real_processes, patience=2)()
    state.begin(kind="stall", wait_for="all that comes")
    state.start(kind="answer")
    state.teardown()
    assert state.run.conversation.outcome.result.output == "a"


def test_real_processes_work_when_asked_for():
    run(backend_machine(fake(Shell("true")), real_processes=True), share=0.08)


def test_real_processes_are_refused_otherwise():
    with pytest.raises(InvalidArgument, match="real_processes=True"):
        run(backend_machine(fake(Shell("sleep 600"))))


def test_a_failure_shrinks_to_a_few_steps():
    with pytest.raises(AssertionError, match="ToolResult with no ToolCall") as caught:
        run(backend_machine(adapters.ResultWithoutCall.make), phases=[Phase.generate, Phase.shrink])
    steps = [note for note in caught.value.__notes__ if note.startswith("state.")]
    assert len(steps) <= 4
    assert any("kind='tool'" in step for step in steps)


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (adapters.SwallowsCancelled, "swallowed trio.Cancelled"),
        (adapters.SwallowsCancelledForEver, "a task spins"),
        (adapters.Shields, "does it shield its work"),
        (adapters.LeaksATask, "leaks a task.*heartbeat"),
        (adapters.CallsFailureSuccess, "reports a failure as success"),
        (adapters.SharesItsBuffer, "but the output is"),
        (adapters.CannotConnect, "no such program"),
        (adapters.HasABugInConnect, "connect or drive raised KeyError"),
        (adapters.ForgetsToReturn, "drive must return Ok.* not None"),
        (adapters.wrapped(adapters.Brief, adapters.SwallowsCancelled), "swallowed trio.Cancelled"),
        (adapters.FailsToCleanUp, "cleanup took longer"),
    ],
)
def test_a_broken_adapter_is_caught_and_leaves_trio_usable(adapter, message):
    with pytest.raises(AssertionError, match=message):
        run(backend_machine(adapter.make))
    assert not trio.lowlevel.in_trio_run()


class Steered(adapters.Sound):
    steers = True

    async def stall(self, turn):
        while True:
            turn.emit_all(map(UserMessage, self.taken(await turn.receive_messages())))

    def taken(self, texts):
        return texts


class TakesTwice(Steered):
    def taken(self, texts):
        return texts * 2


class TakesTheNewestOnly(Steered):
    def taken(self, texts):
        return texts[-1:]


def test_a_steered_adapter_passes():
    run(backend_machine(Steered.make), share=0.5)


@pytest.mark.parametrize("adapter", [TakesTwice, TakesTheNewestOnly])
def test_a_repeated_or_skipped_message_is_caught(adapter):
    with pytest.raises(AssertionError, match=r"the agent took .* but the run accepted"):
        run(backend_machine(adapter.make), share=3)


class SpeaksInLetters(Backend):
    """Each character is a delta, and a later turn has words of its own."""

    tag = "letters"
    supports = frozenset({"resume"})

    def __init__(self, scenario, later="Still thinking"):
        super().__init__()
        self.scenario, self.later = scenario, later

    async def drive(self, turn):
        turn.emit(Started(turn.options.resume or turn.run_id))
        text = self.later if turn.options.resume else self.scenario.text
        for letter in text:
            turn.emit(TextDelta(letter))
            await trio.lowlevel.checkpoint()
        if self.scenario.kind == "stall":
            await trio.sleep_forever()
        return Ok(Reply(text))


def speaking_in_letters(**options):
    return backend_machine(lambda each: contextlib.nullcontext(SpeaksInLetters(each, **options)))()


def test_a_later_turn_may_stall_after_words_of_its_own():
    state = speaking_in_letters()
    state.begin(kind="stall", text="hello", where="session", wait_for="text")
    state.teardown()
    assert text_in(state.run.trace.events) == "Still thinking"


def test_a_later_turn_may_not_hold_the_scenarios_text_back():
    state = speaking_in_letters(later="hell")
    state.begin(kind="stall", text="hello", where="session", wait_for="text")
    with pytest.raises(AssertionError, match=r"in run 2 .* holds text back"):
        state.teardown()


@pytest.mark.parametrize("kind", ["answer", "stall"])
def test_a_run_with_many_deltas_is_not_read_again_at_each_tick(kind, monkeypatch):
    readings, events = [], RunTrace.events.fget

    def counted(trace):
        readings.append(len(trace.emissions))
        return events(trace)

    monkeypatch.setattr(RunTrace, "events", property(counted))
    state = speaking_in_letters()
    state.begin(kind=kind, padding=2000, wait_for="all that comes")
    state.teardown()
    assert text_in(state.run.trace.events) == state.run.scenario.text
    assert sum(readings) < 200 * len(state.run.scenario.text)
