"""`retry` and `fallback`."""

import pickle

import attrs
import pytest
import trio

from orca_trio import (
    BackendFailed,
    Cancelled,
    Deny,
    Limits,
    Retrying,
    Started,
    TextDelta,
    Timeouts,
    ToolCall,
    ToolResult,
    UnsupportedFeature,
    claude,
    codex,
    fallback,
    flow,
    loop,
    or_throw,
    retry,
    times,
)
from orca_trio.testing import Answer, Delay, Stall, WriteFile
from tests.conversation.adapters import Driven, Echo
from tests.conversation.test_wrappers import TEN, Counting
from tests.support import collect, failure_of, first, result_of

HOUR = 3600
WORK = [ToolCall("1", "shell", {}), ToolResult("1", "")]


def failing(kind, **fields):
    return BackendFailed("fake", f"it is {kind}", kind, **fields)


LIMITED = failing("rate_limited", retry_after=6 * HOUR)


def fake(tag, *replies, **options):
    backend = Counting(*replies, lambda call: f"from {tag}", usage=TEN, **options)
    backend.tag = tag
    return backend


def retries_in(events):
    return [event for event in events if isinstance(event, Retrying)]


async def test_a_usage_limit_is_waited_out_and_the_session_carries_on(autojump_clock):
    inner = fake("a", [*WORK, LIMITED], [*WORK, "finished"])
    tight = Timeouts(startup=1, idle=1, total=2)
    async with flow() as spent:
        events, outcome = await collect(retry(inner), "the task", timeouts=tight)
    before, after = inner.calls
    assert (result_of(outcome).output, trio.current_time()) == ("finished", 6 * HOUR)
    assert (after.options.resume, after.history) == (before.session_id, ("the task",))
    assert "Carry on" in after.prompt
    assert "the task" not in after.prompt
    assert outcome.usage == spent.usage == TEN + TEN
    [waiting] = retries_in(events)
    assert (waiting.attempt, "in 6.0 h" in waiting.message) == (1, True)
    assert sum(isinstance(event, Started) for event in events) == 1
    calls = [event.id for event in events if isinstance(event, ToolCall)]
    assert len(set(calls)) == 2
    assert [event.id for event in events if isinstance(event, ToolResult)] == calls


async def test_a_prompt_that_led_to_no_work_is_sent_again_and_its_text_is_void(autojump_clock):
    inner = fake("a", [TextDelta("half", message_id="m"), failing("crashed")])
    events, outcome = await collect(retry(inner), "the task")
    result_of(outcome)
    assert [call.prompt for call in inner.calls] == ["the task"] * 2
    assert retries_in(events)[0].message_id == "m"


async def test_a_session_that_was_never_saved_starts_again_with_a_warning(autojump_clock):
    inner = fake("a", [*WORK, failing("crashed")], failing("session_not_found"))
    result_of(await retry(inner).run("the task"))
    assert inner.calls[-1].options.resume is None
    assert inner.calls[-1].prompt.startswith("the task\n\nAn earlier attempt")


async def test_it_backs_off_with_jitter_and_stops_after_its_attempts(autojump_clock):
    times_called = []

    async def fail(turn):
        times_called.append(trio.current_time())
        raise failing("model", status=503)

    failure_of(await retry(Driven(fail), attempts=5, max_wait=10).run("go"), "model")
    waits = [b - a for a, b in zip(times_called, times_called[1:], strict=False)]  # noqa: RUF007
    assert all(most / 2 <= w < most for w, most in zip(waits, [2, 4, 8, 10], strict=True))


@pytest.mark.parametrize(
    "error",
    [
        *map(failing, ["auth", "launch", "limit", "protocol"]),
        failing("model", permanent=True),
        failing("rate_limited", retry_after=6 * HOUR + 1),
    ],
)
async def test_it_gives_up_at_once_on_what_waiting_would_not_mend(error, autojump_clock):
    events, outcome = await collect(retry(fake("a", error)), "go")
    assert (outcome.error, retries_in(events), trio.current_time()) == (error, [], 0)


async def test_a_cancel_ends_a_wait_at_once(autojump_clock):
    async with retry(inner := fake("a", LIMITED)).autonomous("go") as convo:
        await first(convo, Retrying)
        assert inner.opened == inner.closed == 1
        await trio.sleep(HOUR)
        await convo.cancel("enough")
    assert (convo.outcome, trio.current_time()) == (Cancelled("enough"), HOUR)
    assert convo.outcome.session_id == inner.calls[0].session_id


async def test_idle_and_startup_end_an_attempt_and_total_ends_the_run(autojump_clock):
    silences = iter([100, 0])

    async def slow_to_start(turn):
        await trio.sleep(next(silences))

    timeouts = Timeouts(startup=5, idle=10, total=25)
    result_of(await retry(Driven(slow_to_start)).run("go", timeouts=timeouts))
    result_of(await retry(fake("a", Stall("so"), Stall("so"))).run("go", timeouts=timeouts))
    inner, spare = fake("a", *[Stall("so")] * 9), fake("b")
    outcome = await fallback(retry(inner, attempts=9), spare).run("go", timeouts=timeouts)
    assert failure_of(outcome, "timeout").message.startswith("total")
    assert (len(inner.calls), inner.closed, spare.calls) == (3, 3, [])


@pytest.mark.parametrize(
    "error", [*map(failing, ["launch", "auth", "crashed"]), LIMITED, failing("model", status=529)]
)
async def test_the_next_backend_takes_over_with_its_own_options(error, tmp_path, autojump_clock):
    a = fake("a", [*WORK, error], model="of-a", effort="of-a", env={"A": "a"})
    b = fake("b", WriteFile("made", ""), model="of-b", on_approval=lambda _: Deny("b's"))
    async with flow(cwd=tmp_path, env={"F": "flow"}) as spent:
        events, outcome = await collect(fallback(a, b), "the task", env={"R": "run"})
    [call], result = b.calls, result_of(outcome)
    assert (result.backend, result.session_id) == ("b", call.session_id)
    assert [denial.reason for denial in result.denials] == ["b's"]
    assert (call.options.model, call.options.effort, call.options.resume) == ("of-b", None, None)
    assert (call.options.cwd, call.options.env) == (tmp_path, {"F": "flow", "R": "run"})
    assert call.prompt.startswith("the task")
    assert "may be partly done" in call.prompt
    assert a.calls[0].prompt == "the task"
    assert (outcome.usage, trio.current_time()) == (spent.usage, 0)
    assert outcome.usage.input >= 2 * TEN.input
    assert [e.message.startswith("going on with b") for e in retries_in(events)] == [True]


@pytest.mark.parametrize("error", [failing("limit"), failing("model", permanent=True)])
async def test_a_cap_or_a_refusal_never_falls_back_and_the_last_error_stands(error, autojump_clock):
    spare = fake("c")
    outcome = await fallback(fake("a", LIMITED), fake("b", error), spare).run("go")
    assert (outcome.error, spare.calls) == (error, [])
    assert (
        await fallback(fake("a", failing("auth")), fake("b", LIMITED)).run("go")
    ).error == LIMITED


async def test_each_backend_has_its_own_timeouts(autojump_clock):
    a = fake("a", Stall("so"), timeouts=Timeouts(idle=5))
    b = fake("b", [Delay(500), "slow"], timeouts=Timeouts(startup=600, idle=600))
    assert result_of(await fallback(a, b).run("go")).output == "slow"
    assert trio.current_time() == 505


@pytest.mark.parametrize("warmed", [False, True])
async def test_a_session_that_has_fallen_back_stays_where_it_went(warmed, autojump_clock):
    a, b = fake("a", "first answer", LIMITED), fake("b")
    agent = fallback(a, b)
    async with agent.warm() as warm, (warm if warmed else agent).session() as session:
        results = [result_of(await session.run(prompt)) for prompt in ("one", "two", "three")]
        assert session.id == b.calls[0].session_id
    assert [result.backend for result in results] == ["a", "b", "b"]
    assert all(said in b.calls[0].prompt for said in ("one", "first answer", "two"))
    assert (b.calls[1].prompt, b.calls[1].history) == ("three", (b.calls[0].prompt,))
    assert (a.opened, a.closed, b.opened, b.closed) == (1, 1, 1, 1)
    assert result_of(await agent.run("another")).backend == "a"


@pytest.mark.parametrize("how", [failing("auth"), LIMITED])
async def test_a_session_does_not_go_to_a_backend_that_cannot_serve_either(how, autojump_clock):
    a, b = fake("a", "first answer", LIMITED), fake("b", how)
    async with fallback(a, b).session() as session:
        own_id = result_of(await session.run("one")).session_id
        failed = await session.run("two")
        assert (failed.error, failed.session_id, session.id) == (how, own_id, own_id)
        assert result_of(await session.run("three")).backend == "a"
    assert a.calls[-1].history == ("one", "two")


async def test_a_failure_names_the_session_that_did_the_work(autojump_clock):
    a, b = fake("a", LIMITED), fake("b", [*WORK, LIMITED])
    outcome = await fallback(a, b, fake("c", failing("launch"))).run("go")
    assert (outcome.error.kind, outcome.session_id) == ("launch", b.calls[0].session_id)

    a, b = fake("a", [*WORK, LIMITED]), fake("b", LIMITED)
    async with b.session() as of_b:
        assert result_of(await retry(fallback(a, of_b)).run("go")).backend == "a"
        assert of_b.id == b.calls[0].session_id
    assert a.calls[1].history == ("go",)


async def test_a_fork_that_none_could_start_leaves_the_original_alone(autojump_clock):
    resumed = []

    class Missing(Echo):
        supports = frozenset({"resume", "fork"})

        async def drive(self, turn):
            resumed.append((turn.options.resume, turn.options.fork))
            raise failing("launch")

    async with fallback(Missing(), Missing()).session(resume="original", fork=True) as session:
        for prompt in ("one", "two"):
            failure_of(await session.run(prompt), "launch")
    assert set(resumed) == {("original", True), (None, False)}


async def test_a_cancelled_turn_keeps_its_context_and_its_prompt(autojump_clock):
    a, b = fake("a", LIMITED), fake("b", Stall("so"), LIMITED)
    async with fallback(a, b, c := fake("c")).session() as session:
        with trio.move_on_after(5):
            await session.run("the task")
        result_of(await session.run("go on"))
    assert (b.calls[1].prompt, b.calls[1].options.resume) == ("go on", b.calls[0].session_id)
    assert "the task" in c.calls[0].prompt


async def test_a_repair_goes_to_the_backend_that_answered(autojump_clock):
    a, b = fake("a", LIMITED), fake("b", Answer({"value": "one"}), Answer({"value": 1}))
    assert result_of(await fallback(a, b).run("go", schema=int)).structured == 1
    assert (len(a.calls), b.opened, b.calls[1].options.resume) == (1, 1, b.calls[0].session_id)


async def test_resume_finds_the_backend_that_has_the_session(autojump_clock):
    a, b = fake("a", LIMITED), fake("b")
    agent = fallback(a, b)
    earlier = result_of(await agent.run("one"))
    assert result_of(await agent.run("two", resume=earlier.session_id)).backend == "b"
    assert (b.calls[1].prompt, len(b.calls[1].history)) == ("two", 1)
    failure_of(await agent.run("three", resume="nobodys"), "session_not_found")

    class Missing(Echo):
        supports = frozenset({"resume"})

        async def drive(self, turn):
            raise failing("launch")

    assert (
        result_of(await fallback(Missing(), b).run("four", resume="of-the-missing")).backend == "b"
    )
    assert b.calls[-1].options.resume is None


async def test_retry_around_fallback_gives_a_later_backend_the_task(autojump_clock):
    a, b, c = fake("a", LIMITED), fake("b", [*WORK, LIMITED]), fake("c")
    result_of(await retry(fallback(a, b)).run("the task"))
    assert (len(a.calls), b.calls[1].options.resume) == (1, b.calls[0].session_id)
    d = fake("d", [*WORK, failing("crashed")], failing("auth"))
    result_of(await fallback(retry(d), c).run("the task"))
    assert c.calls[0].prompt.startswith("the task")


async def test_they_work_in_loops_and_on_warm_backends_and_sessions(autojump_clock):
    a, b = fake("a", LIMITED, LIMITED), fake("b")
    outcome = or_throw(await loop("x").reason(fallback(a, b), "go").until(times(3)).run())
    assert (outcome.converged, len(a.calls), len(b.calls), a.opened, b.opened) == (True, 3, 2, 1, 1)

    a, b = fake("a", *[LIMITED] * 4), fake("b", *[[Delay(10), "slow"]] * 2)
    async with b.warm(limit=1) as warm, trio.open_nursery() as nursery:
        began = trio.current_time()
        convos = [fallback(a, warm).start_soon(nursery, "go") for _ in range(2)]
    assert [result_of(convo.outcome).output for convo in convos] == ["slow"] * 2
    assert (trio.current_time() - began, b.opened) == (20, 1)

    async with a.session() as of_a, b.session() as of_b:
        for prompt in ("one", "two"):
            result_of(await fallback(of_a, of_b).run(prompt))
        assert (of_a.id, of_b.id) == (a.calls[-1].session_id, b.calls[-1].session_id)
    assert len(b.calls[-1].history) == 1


async def test_a_fallback_within_another_keeps_its_pool_and_its_session(autojump_clock):
    a, b, spare = fake("a"), fake("b"), fake("c")
    async with fallback(a, b).warm() as warm:
        for _ in range(2):
            result_of(await fallback(warm, spare).run("go"))
    assert a.opened == 1

    a = fake("a", "first answer", LIMITED)
    async with fallback(a, b).session() as session:
        results = [result_of(await fallback(session, spare).run(word)) for word in "123"]
        assert session.id == b.calls[0].session_id
    assert [result.backend for result in results] == ["a", "b", "b"]
    assert "first answer" in b.calls[0].prompt
    assert (a.calls[1].history, len(b.calls[1].history), a.opened, b.opened) == (("1",), 1, 1, 1)


async def test_an_option_that_one_of_them_lacks_is_refused_before_any_work(autojump_clock):
    a = fake("a")
    outcome = await fallback(a, Echo()).run("go", model="large")
    assert (type(outcome.error), a.calls) == (UnsupportedFeature, [])


class Counts(Driven):
    counts_requests = True


async def test_the_cap_on_requests_spans_attempts_and_needs_a_backend_that_counts(autojump_clock):
    left = []

    async def one_request(turn):
        left.append(turn.requests_left)
        turn.note_request()
        raise failing("crashed")

    agent = fallback(retry(Counts(one_request), attempts=9), Counts(one_request))
    error = failure_of(await agent.run("go", limits=Limits(requests=3)), "limit")
    assert (left, error.retryable, "Limits.requests (3)" in error.message) == (
        [3, 2, 1],
        False,
        True,
    )
    outcome = await Driven(one_request).run("go", limits=Limits(requests=3))
    assert (type(outcome.error), outcome.error.feature) == (UnsupportedFeature, "limits")


async def test_a_run_with_no_request_left_does_not_wait_to_fail(autojump_clock):
    async def one_request(turn):
        turn.note_request()
        raise LIMITED

    failure_of(await retry(Counts(one_request)).run("go", limits=Limits(requests=1)), "limit")
    assert trio.current_time() == 0


async def test_they_pickle(autojump_clock):
    agent = pickle.loads(pickle.dumps(fallback(retry(claude(model="x")), codex())))
    assert repr(agent) == "<fallback <retry <ClaudeBackend claude>>, <CodexBackend codex>>"
    copy = pickle.loads(pickle.dumps(retry(fallback(Echo(), Echo()))))
    assert result_of(await copy.run("go")).output == "go"
    error = failing("model", permanent=True)
    assert not pickle.loads(pickle.dumps(attrs.evolve(error))).retryable


async def test_misuse_raises(autojump_clock):
    for call in (lambda: retry(claude), lambda: fallback(Echo(), "codex")):
        with pytest.raises(TypeError, match="expected a backend"):
            call()
    for given in ({"attempts": 0}, {"max_wait": -1}):
        with pytest.raises(ValueError, match="greater than zero"):
            retry(Echo(), **given)
    with pytest.raises(ValueError, match="requests"):
        Limits(requests=0)
