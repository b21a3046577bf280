"""`Conversation.send`, and reading events from a later start."""

import pytest
import trio
import trio.testing

from orca_trio import (
    Allow,
    BackendFailed,
    Cancelled,
    Err,
    Limits,
    Ok,
    Started,
    TextDelta,
    Timeouts,
    ToolResult,
    UnsupportedFeature,
    Usage,
    UsageUpdate,
    UserMessage,
    fallback,
    flow,
    retry,
)
from orca_trio.adapter import Reply, Wrapper
from orca_trio.testing import (
    Answer,
    CallTool,
    Delay,
    Delegate,
    FakeBackend,
    FakeClaude,
    Say,
    Stall,
    WriteFile,
)
from tests.conversation.adapters import Driven, Echo
from tests.support import failure_of, first, result_of

CRASH = BackendFailed("fake", "gone", "crashed")
LIMITED = BackendFailed("fake", "wait", "rate_limited", retry_after=100)


async def steer(agent, sends, **options):
    """Send each text at its second. Gives the outcome, and the texts of the `UserMessage`s."""
    began = trio.current_time()
    async with agent.autonomous("task", **options) as convo:
        for second, text in sends:
            await trio.sleep_until(began + second)
            assert await convo.send(text) == Ok(None)
        outcome = await convo.await_result()
    return outcome, [e.text async for e in convo.events() if isinstance(e, UserMessage)]


def echo(call):
    return "+".join(call.messages)


async def test_messages_are_taken_in_order_before_the_next_response(autojump_clock):
    agent = FakeBackend([Delay(10), echo])
    outcome, taken = await steer(agent, [(1, "b"), (1, "/a"), (2, "b")])
    assert (result_of(outcome).output, taken) == ("b+/a+b", ["b", "/a", "b"])
    assert [call.prompt for call in agent.calls] == ["task"]


async def test_a_message_to_a_queued_run_goes_with_its_prompt(autojump_clock):
    inner = FakeBackend([Delay(10)], echo)
    async with inner.warm(limit=1) as agent, trio.open_nursery() as nursery:
        agent.start_soon(nursery, "ahead")
        await trio.sleep(1)
        queued = agent.start_soon(nursery, "task")
        assert await queued.send("early") == Ok(None)
    assert [call.messages for call in inner.calls] == [[], ["early"]]
    assert inner.calls[1].prompt == "task\n\nThe user has since added:\n\nearly"
    events = [event async for event in queued.events()]
    assert events[:3] == [Started(queued.session_id), UserMessage("early"), TextDelta("early")]


async def test_a_message_after_the_last_response_brings_a_follow_up(autojump_clock):
    replies = [Answer([1]), Delay(10)], ["prose", Delay(10)], "more prose", Answer([3])
    agent = FakeBackend(*replies, usage=Usage(input=1))
    outcome, taken = await steer(agent, [(5, "a"), (15, "b")], schema=list[int])
    result = result_of(outcome)
    assert (result.structured, result.usage, taken) == ([3], Usage(input=4), ["a", "b"])
    assert [call.messages for call in agent.calls] == [[], ["a"], ["b"], []]
    assert {call.session_id for call in agent.calls} == {result.session_id}


async def test_a_message_during_a_repair_is_answered_too(autojump_clock):
    agent = FakeBackend("prose", [Answer([1]), Delay(10)], Answer([2]))
    outcome, taken = await steer(agent, [(5, "a")], schema=list[int])
    assert (result_of(outcome).structured, taken) == ([2], ["a"])


async def test_at_every_tick_a_message_is_seen_in_its_run_or_never():
    inner, accepted = FakeBackend(lambda _: [Delegate("x"), "done", Delay(0), Delay(0)]), []
    async with inner.session() as session:
        for ticks in range(30):
            earlier = len(inner.calls)
            async with session.autonomous("task") as convo:
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                sent = await convo.send(text := f"at {ticks}")
                result_of(await convo.await_result())
            seen = [message for call in inner.calls[earlier:] for message in call.messages]
            assert seen == [text] * sent.is_ok()
            assert sent.is_ok() or sent.err_value.kind == "too_late"
            accepted.append(sent.is_ok())
    assert (accepted[0], accepted[-1]) == (True, False)
    assert len(inner.calls) > len(accepted)  # so some of them needed a follow-up


async def test_a_backend_that_has_not_said_it_steers_refuses():
    for agent in (Echo(), retry(Echo()), fallback(FakeBackend("ok"), Echo())):
        async with agent.autonomous("task") as convo:
            assert isinstance((await convo.send("a")).err_value, UnsupportedFeature)
            result_of(await convo.await_result())


async def test_misuse_raises_and_a_cancelled_send_sends_nothing(autojump_clock):
    async with FakeBackend([Delay(1), echo]).autonomous("task") as convo:
        with pytest.raises(ValueError, match="empty"):
            await convo.send(" ")
        with pytest.raises(TypeError, match="must be str"):
            await convo.send(b"a")
        with trio.CancelScope() as scope:
            scope.cancel()
            await convo.send("cancelled")
        assert scope.cancelled_caught
        with trio.testing.assert_checkpoints():
            await convo.send("kept")
        assert result_of(await convo.await_result()).output == "kept"


async def test_a_tool_a_handler_and_the_task_that_it_waits_for_may_send(tmp_path, autojump_clock):
    asked, decided = trio.Event(), trio.Event()

    async def tool() -> None:
        """Send a message."""
        await convo.send("tool")

    async def approve(_):
        await convo.send("handler")
        asked.set()
        await decided.wait()
        return Allow()

    agent = FakeBackend([CallTool("tool"), WriteFile("a", ""), echo], cwd=tmp_path, sandbox=False)
    async with agent.autonomous("task", tools=[tool], on_approval=approve) as convo:
        await asked.wait()
        await convo.send("reviewer")
        decided.set()
        assert result_of(await convo.await_result()).output == "tool+handler+reviewer"


async def test_what_a_cancelled_run_had_not_taken_reaches_no_later_turn(autojump_clock):
    inner = FakeBackend(Stall("so far"), echo)
    async with inner.session() as session:
        async with session.autonomous("task") as convo:
            await first(convo, TextDelta)
            assert await convo.send("dropped") == Ok(None)
            convo.cancel_nowait()
            assert (await convo.send("late")).err_value.kind == "too_late"
        await session.run("next")
    assert (inner.calls[1].prompt, inner.calls[1].messages) == ("next", [])


@pytest.mark.parametrize(
    ("wrap", "told"),
    [(retry, ["unsure", "waiting"]), (lambda a: fallback(a, a), ["saved", "unsure", "waiting"])],
)
async def test_the_next_attempt_is_told_what_its_context_may_lack(wrap, told, autojump_clock):
    script = [Delay(10), Delegate("x"), Delay(10), "half", Delay(10), LIMITED]
    inner = FakeBackend(script, echo)
    outcome, taken = await steer(wrap(inner), [(5, "saved"), (15, "unsure"), (25, "waiting")])
    assert (result_of(outcome).output, taken) == ("+".join(told), ["saved", "unsure", "waiting"])


async def test_a_message_during_a_retrys_wait_goes_with_the_next_attempt(autojump_clock):
    outcome, taken = await steer(retry(FakeBackend(LIMITED, echo)), [(50, "a")])
    assert (result_of(outcome).output, taken) == ("a", ["a"])


async def test_a_session_that_falls_back_later_remembers_the_message(autojump_clock):
    spare = FakeBackend("ok")
    async with fallback(FakeBackend([Delay(10), "one"], CRASH), spare).session() as session:
        await steer(session, [(5, "quince")])
        result_of(await session.run("next"))
    assert "<user>\nquince\n</user>" in spare.calls[0].prompt


async def test_a_repair_that_falls_back_tells_of_a_message_once(autojump_clock):
    spare = FakeBackend(Answer([1]))
    agent = fallback(FakeBackend([Delay(10), "prose"], CRASH), spare)
    outcome, taken = await steer(agent, [(5, "quince")], schema=list[int])
    assert (result_of(outcome).structured, taken) == ([1], ["quince"])
    assert spare.calls[0].prompt.count("quince") == 1


@pytest.mark.parametrize(("wrap", "warned"), [(retry, True), (lambda a: fallback(a, a), False)])
async def test_a_context_that_may_hold_a_message_is_told_so(wrap, warned, autojump_clock):
    inner = FakeBackend([Delay(10), "half", LIMITED], echo)
    await steer(wrap(inner), [(5, "quince")])
    assert ("not being asked twice" in inner.calls[1].prompt) == warned


async def test_a_wrapper_that_answers_by_itself_cannot_swallow_a_message(autojump_clock):
    class Cached(Wrapper):
        async def drive(self, turn):
            await trio.sleep(10)
            return Ok(Reply("cached", "s1"))

    outcome, taken = await steer(Cached(FakeBackend()), [(5, "a")])
    assert (outcome.error.feature, taken) == ("send", [])


async def test_the_cap_on_requests_holds(autojump_clock):
    async def drive(turn):
        await trio.sleep(10)
        turn.note_request()
        await trio.sleep(10)
        return Ok(Reply("done", "s1"))

    agent = Driven(drive, limits=Limits(requests=1))
    agent.supports, agent.steers, agent.counts_requests = {"resume"}, True, True
    failure_of((await steer(agent, [(5, "a")]))[0], "limit")
    async with agent.autonomous("task") as convo:
        await trio.sleep(15)
        assert (await convo.send("a")).err_value.kind == "limit"
        result_of(await convo.await_result())


@pytest.mark.parametrize(
    ("reply", "timeouts"), [(Stall(), Timeouts(idle=25)), (["ok", Delay(8)], Timeouts(total=25))]
)
async def test_sending_extends_no_timeout(reply, timeouts, autojump_clock):
    agent = FakeBackend(lambda _: reply, timeouts=timeouts)
    outcome, _ = await steer(agent, [(second, "a") for second in (1, 9, 17, 24.5)])
    failure_of(outcome, "timeout")
    assert trio.current_time() == 25


async def test_a_follow_up_gets_no_grace_from_a_spent_budget(autojump_clock):
    agent = FakeBackend(["done", UsageUpdate(Usage(input=200)), Delay(1)], [Delegate("x")])
    async with flow(token_budget=100), agent.autonomous("task") as convo:
        await first(convo, UsageUpdate)
        await convo.send("more")
        assert isinstance(await convo.await_result(), Cancelled)
    assert not [event async for event in convo.events() if isinstance(event, ToolResult)]


async def test_fake_claude_acts_out_a_messages_script():
    async with FakeClaude(Say("one"), Delay(0.2)).autonomous("task") as convo:
        await first(convo, TextDelta)
        assert await convo.send(FakeClaude.prompt(Say("two"))) == Ok(None)
        assert await convo.send("and no script") == Ok(None)
        assert result_of(await convo.await_result()).output == "two"
    assert isinstance(await convo.send("late"), Err)


async def test_readers_may_start_anywhere(autojump_clock):
    async def read(start):
        singly[start] = [event async for event in convo.events(start=start)]
        batched[start] = [e async for batch in convo.event_batches(start=start) for e in batch]

    singly, batched = {}, {}
    async with trio.open_nursery() as nursery:
        convo = FakeBackend(Say("x", repeat=3, gap=1)).start_soon(nursery, "task")
        for start in range(8):
            nursery.start_soon(read, start)
        assert await anext(convo.event_batches(2)) == [TextDelta("x")]
    assert len(singly[0]) == 5
    assert singly == batched == {start: singly[0][start:] for start in range(8)}
    for reader in (convo.events, convo.event_batches):
        with pytest.raises(ValueError, match="negative"):
            reader(start=-1)
        with pytest.raises(TypeError, match="must be int"):
            reader(start="1")
