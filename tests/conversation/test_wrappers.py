"""A backend that stands in front of another is that backend in every other respect."""

import dataclasses
import pickle
from contextlib import asynccontextmanager

import pytest
import trio

from orca_trio import (
    Allow,
    BackendFailed,
    Cancelled,
    Denial,
    Err,
    Failed,
    Notice,
    Ok,
    Started,
    TextDelta,
    Timeouts,
    ToolCall,
    UnsupportedFeature,
    Usage,
    claude,
    flow,
    loop,
    times,
)
from orca_trio.adapter import Backend, Reply, Wrapper
from orca_trio.testing import Answer, FakeBackend, FakeClaude, Say, Shell, Stall
from tests.conversation.adapters import Connected, Driven, Echo
from tests.support import collect, failure_of, first, result_of

TEN = Usage(input=10)


class Polite(Wrapper):
    def __init__(self, inner, **options):
        super().__init__(inner, **options)
        self.turns = 0

    async def drive(self, turn):
        self.turns += 1
        return await super().drive(turn.replace(f"Please: {turn.prompt}"))


class Twice(Wrapper):
    """Tries again after any failure."""

    async def drive(self, turn):
        reply = await super().drive(turn)
        return reply if isinstance(reply, Ok) else await super().drive(turn)


class Counting(FakeBackend):
    opened = closed = 0

    @asynccontextmanager
    async def connect(self, options):
        self.opened += 1
        yield
        self.closed += 1


def fake(*replies, **options):
    return Counting(*replies, lambda call: "ok", usage=TEN, **options)


async def cold(agent):
    for _ in range(2):
        result_of(await agent.run("go"))


async def warm(agent):
    async with agent.warm() as warmed:
        await cold(warmed)


async def in_a_session(agent):
    async with agent.session() as session:
        await cold(session)


async def in_a_loop(agent):
    assert (await loop("twice").reason(agent, "go").until(times(2)).run()).unwrap().converged


async def in_a_warm_session(agent):
    async with agent.warm() as warmed:
        await in_a_session(warmed)


@pytest.mark.parametrize("use", [cold, warm, in_a_session, in_a_loop, in_a_warm_session])
async def test_it_sees_every_turn_keeps_the_options_and_is_counted_once(use):
    inner = fake(access="read-only")
    agent = Polite(inner)
    async with flow() as spent:
        await use(agent)
    assert [(call.prompt, call.options.access) for call in inner.calls] == [
        ("Please: go", "read-only")
    ] * 2
    assert (agent.turns, spent.usage) == (2, TEN + TEN)
    assert inner.opened == inner.closed == (2 if use is cold else 1)
    assert bool(inner.calls[1].history) == (use in (in_a_session, in_a_warm_session))


async def test_it_wraps_a_warm_backend_a_session_and_another_wrapper():
    inner = fake()
    async with inner.warm() as warmed:
        await warm(Polite(Polite(warmed)))
        async with warmed.session() as session, Polite(session).session() as joined:
            await cold(joined)
            assert joined.id == session.id == inner.calls[-1].session_id
    assert [call.prompt for call in inner.calls] == ["Please: Please: go"] * 2 + ["Please: go"] * 2
    assert inner.opened == 1
    with pytest.raises(trio.ClosedResourceError):
        await Polite(warmed).run("go")


async def test_a_read_only_process_stays_so_behind_a_wrapper(tmp_path):
    agent = Polite(FakeClaude(Shell("touch made"), Say("ok"), cwd=tmp_path, access="read-only"))
    await warm(agent)
    assert not (tmp_path / "made").exists()
    result_of(await agent.run("go", access="write"))
    assert (tmp_path / "made").exists()


async def test_the_nearest_option_wins():
    class Chooses(Wrapper):
        async def drive(self, turn):
            return await super().drive(turn.replace(effort="turn", env={"C": "turn"}))

    inner = fake(model="inner", effort="inner", system_prompt="inner", env={"A": "inner"})
    agent = Chooses(inner, model="wrapper", system_prompt="wrapper", env={"B": "wrapper"})
    await agent.run("go", system_prompt="run", effort="run")
    options = inner.calls[0].options
    assert (options.model, options.system_prompt, options.effort) == ("wrapper", "run", "turn")
    assert options.env == {"A": "inner", "B": "wrapper", "C": "turn"}


async def test_it_cannot_get_an_option_past_an_inner_backend_that_would_drop_it():
    class Claims(Wrapper):
        supports = frozenset({"model", "on_approval"})

    class Adds(Wrapper):
        async def drive(self, turn):
            return await super().drive(turn.replace(model="large"))

    async def allow(request):
        return Allow()

    for outcome in (await Claims(Echo()).run("go", model="large"), await Adds(Echo()).run("go")):
        assert outcome == Failed(UnsupportedFeature("model", "the echo backend cannot honour it"))
    async with Claims(Echo()).interactive("go", on_approval=allow) as convo:
        assert (await convo.await_result()).error.feature == "on_approval"


async def test_several_attempts_are_one_run_with_their_usage_summed():
    inner = fake([ToolCall("1", "shell", {}), BackendFailed("fake", "it died", "crashed")])
    events, outcome = await collect(Twice(inner), "go")
    assert (result_of(outcome).output, outcome.usage) == ("ok", TEN + TEN)
    assert outcome.session_id == inner.calls[1].session_id
    assert sum(isinstance(event, Started) for event in events) == 1
    assert inner.opened == inner.closed == 2


async def test_a_call_that_a_failed_attempt_left_open_does_not_hold_off_idle(autojump_clock):
    inner = fake([ToolCall("1", "shell", {}), BackendFailed("fake", "died", "crashed")], Stall())
    error = failure_of(await Twice(inner).run("go"), "timeout")
    assert error.message.startswith("idle")


async def test_an_attempt_is_cleaned_up_before_the_next_and_the_wrapper_last():
    order = []

    def noting(word):
        async def note():
            order.append(word)

        return note

    async def fail(turn):
        order.append("drive")
        turn.on_cleanup(noting("adapter"))
        return Err(BackendFailed("driven", "no", "model"))

    class Outer(Wrapper):
        async def drive(self, turn):
            turn.on_cleanup(noting("wrapper"))
            return await super().drive(turn)

    failure_of(await Outer(Twice(Driven(fail))).run("go"), "model")
    assert order == ["drive", "adapter", "drive", "adapter", "wrapper"]


async def test_a_repair_comes_through_it_on_the_same_transport():
    seen = []

    class Watches(Wrapper):
        async def drive(self, turn):
            seen.append((turn.run_id, turn.is_repair))
            return await super().drive(turn)

    inner = fake(Answer({"value": "one"}), Answer({"value": 1}))
    async with Watches(inner).autonomous("go", schema=int) as convo:
        assert result_of(await convo.await_result()).structured == 1
    assert seen == [(convo.run_id, False), (convo.run_id, True)]
    assert (convo.usage, inner.opened) == (TEN + TEN, 1)


async def test_it_may_answer_by_itself_or_change_the_answer():
    class Shouts(Wrapper):
        async def drive(self, turn):
            if turn.prompt == "cached":
                return Ok(Reply("known", usage=Usage(output=1)))
            return (await super().drive(turn)).map(lambda reply: Reply(reply.output.upper()))

    inner = fake()
    known = result_of(await Shouts(inner).run("cached"))
    assert (known.output, known.usage, inner.opened) == ("known", Usage(output=1), 0)
    changed = result_of(await Shouts(inner).run("go"))
    assert (changed.output, changed.usage) == ("OK", TEN)
    assert changed.session_id == inner.calls[0].session_id


async def test_a_cancel_and_a_timeout_reach_through_it(autojump_clock):
    agent = Twice(inner := fake(Stall("so"), Stall("so")))
    async with agent.autonomous("go") as convo:
        await first(convo, TextDelta)
        await convo.cancel("enough")
    assert convo.outcome == Cancelled("enough")
    failure_of(await agent.run("go", timeouts=Timeouts(idle=1)), "timeout")
    assert inner.opened == inner.closed == len(inner.calls) == 2


async def test_misuse_is_named():
    class AtOnce(Wrapper):
        async def drive(self, turn):
            turn.nursery.start_soon(super().drive, turn)
            return await super().drive(turn)

    class Hurries(Wrapper):
        async def drive(self, turn):
            return await super().drive(turn.replace(timeouts=Timeouts(total=1)))

    assert "one turn at a time" in failure_of(await AtOnce(fake()).run("go"), "internal").message
    assert "whole run" in failure_of(await Hurries(fake()).run("go"), "internal").message
    with pytest.raises(TypeError, match="expected a backend"):
        Polite(claude)
    with pytest.raises(TypeError, match="cannot have a connect"):
        type("Connects", (Wrapper,), {"connect": lambda self, options: None})


async def test_it_takes_the_inner_tag_unless_it_has_its_own_and_it_pickles():
    class Named(Wrapper):
        tag = "named"

    assert result_of(await Named(Echo()).run("go")).backend == "named"
    copy = pickle.loads(pickle.dumps(Polite(Echo())))
    result = result_of(await copy.run("go"))
    assert (result.backend, result.output) == ("echo", "Please: go")


async def test_one_that_only_sets_inner_is_no_less_the_inner_backend():
    @dataclasses.dataclass(frozen=True)
    class Bare(Wrapper):
        inner: Backend

    inner = fake(access="read-only")
    async with inner.session() as session:
        await cold(Bare(session))
    assert [(call.options.access, call.history) for call in inner.calls] == [
        ("read-only", ()),
        ("read-only", ("go",)),
    ]


@pytest.mark.parametrize("ending", ["given up", "failed", "failed in a nursery"])
async def test_an_agent_is_stopped_before_its_wrapper_waits(ending, autojump_clock):
    stopped_at = []

    async def note_stop():
        stopped_at.append(trio.current_time())

    async def fail():
        raise BackendFailed("driven", "no", "model")

    async def drive(turn):
        turn.on_cleanup(note_stop)
        await trio.sleep(2 if ending == "given up" else 1)
        async with trio.open_nursery() as nursery:
            await fail() if ending == "failed" else nursery.start_soon(fail)

    class BacksOff(Wrapper):
        async def drive(self, turn):
            with trio.move_on_after(1.5):
                assert (await super().drive(turn)).unwrap_err().kind == "model"
            await trio.sleep(30)
            return Ok(Reply("gave up"))

    result_of(await BacksOff(Connected(drive)).run("go"))
    assert stopped_at == [1.5 if ending == "given up" else 1]


async def test_the_run_carries_on_in_the_context_of_the_reply_that_it_returns():
    class AsksAside(Wrapper):
        async def drive(self, turn):
            main = (await super().drive(turn)).unwrap()
            await super().drive(turn.replace("aside", resume=main.session_id, fork=True))
            return Ok(Reply(main.output, main.session_id, denials=[Denial("x", "the wrapper's")]))

    inner = fake()
    async with AsksAside(inner).session() as session:
        results = [result_of(await session.run(prompt)) for prompt in ("one", "two")]
    assert [call.history for call in inner.calls] == [(), ("one",), ("one",), ("one", "two")]
    assert {result.session_id for result in results} == {inner.calls[0].session_id}
    assert results[0].denials == (Denial("x", "the wrapper's"),)
    assert inner.opened == 4  # it fixes `resume` at launch, so each context needs a transport


async def test_an_inner_wrapper_that_answers_by_itself_adds_to_the_usage():
    class Caches(Wrapper):
        async def drive(self, turn):
            known = Ok(Reply("known", usage=Usage(output=1)))
            return known if turn.prompt == "cached" else await super().drive(turn)

    class Both(Wrapper):
        async def drive(self, turn):
            await super().drive(turn)
            return await super().drive(turn.replace("cached"))

    assert (await Both(Caches(fake())).run("go")).usage == Usage(input=10, output=1)


async def test_every_key_that_it_tries_is_redacted():
    keys = ["first-key-0123456789", "second-key-0123456789"]

    async def leak(turn):
        turn.emit(Notice(turn.options.environ["API_KEY"]))
        return Err(BackendFailed("driven", f"neither {keys[0]} nor {turn.options.env}", "auth"))

    class Rotates(Wrapper):
        async def drive(self, turn):
            await super().drive(turn.replace(env={"API_KEY": keys[0]}))
            return await super().drive(turn.replace(env={"API_KEY": keys[1]}))

    events, outcome = await collect(Rotates(Driven(leak)), "go")
    assert "API_KEY" in failure_of(outcome, "auth").message
    assert "0123456789" not in f"{events} {outcome}"
