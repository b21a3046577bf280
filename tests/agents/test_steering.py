"""`Conversation.send`. `ORCA_TRIO_SENDS=200` gives the race its full size."""

import os
import random

import pytest
import trio

from orca_trio import Cancelled, Ok, TextDelta, ToolResult, UserMessage
from orca_trio.testing import Answer, Say, Shell, record, replay
from tests.agents.helpers import AWAIT_GO, Verdict, kinds, tokens, tokens_of, tool_is_running, turns
from tests.support import first, result_of

pytestmark = pytest.mark.agents

STEERED = ("claude", "codex", "pi", "opencode")
SENDS = int(os.environ.get("ORCA_TRIO_SENDS", "12"))
WAITING_COMMAND = Shell(f"touch running; {AWAIT_GO}; rm go; echo finished-$((6 * 7))")


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in STEERED])
def name(request):
    return request.param


async def send_during_the_command(convo, model, *texts):
    await tool_is_running(model)
    for text in texts:
        assert await convo.send(text) == Ok(None)
    await trio.sleep(0.3)  # no event tells that a CLI has queued a message


def messages_in(events):
    return [event.text for event in events if isinstance(event, UserMessage)]


async def test_messages_sent_during_a_command_reach_the_next_request(agent, model, tmp_path):
    (model.workdir / "notes.txt").write_text("never-inlined")
    texts = ["/clear", "!touch ran", "read @notes.txt, then $1 é", "/clear"]
    prompt = model.prompt(WAITING_COMMAND, Say("steered"))
    async with record(tmp_path / "run.json"), agent.autonomous(prompt) as convo:
        await send_during_the_command(convo, model, *texts)
        (model.workdir / "go").touch()
        result = result_of(await convo.await_result())
    events = [event async for event in convo.events()]
    before, after = turns(model)
    assert [text for text in texts if text not in after.text or text in before.text] == []
    assert after.text.index(texts[1]) < after.text.index(texts[2])
    assert "never-inlined" not in after.text
    assert not (model.workdir / "ran").exists()
    [command] = [event for event in events if isinstance(event, ToolResult)]
    assert ("finished-42" in command.output, command.is_error) == (True, False)
    assert messages_in(events[events.index(command) :]) == texts
    assert (result.output, tokens(result.usage)) == ("steered", tokens_of(2))

    async with (await replay(tmp_path / "run.json", agent)).autonomous(prompt) as again:
        assert result_of(await again.await_result()).output == "steered"
    assert kinds([event async for event in again.events()]) == kinds(events)


async def test_a_cancelled_run_takes_its_message_with_it(agent, model, slow_clock):
    async with agent.session() as session:
        async with session.autonomous(model.prompt(WAITING_COMMAND)) as convo:
            await send_during_the_command(convo, model, "quince")
        assert isinstance(convo.outcome, Cancelled)
        assert messages_in([event async for event in convo.events()]) == []
        following = await session.run(model.prompt(Shell("true"), Say("next")))
        assert result_of(following).output == "next"
    assert turns(model, "quince") == []


async def test_the_answer_after_a_message_is_the_one_that_the_schema_gets(agent, model):
    stale, fresh = (Answer({"approved": True, "reasons": [word]}) for word in ("stale", "fresh"))
    async with agent.autonomous(model.prompt(Shell("true"), stale), schema=Verdict) as convo:
        await first(convo, ToolResult)
        assert await convo.send(model.prompt(fresh)) == Ok(None)
        assert result_of(await convo.await_result()).structured.reasons == ["fresh"]


@pytest.mark.timeout(120 + 2 * SENDS)
async def test_a_message_at_the_end_of_a_turn_is_seen_in_that_run_or_never(agent, model):
    chance, refused, tail = random.Random(14), [], 0.02
    async with agent.session() as session:
        for number in range(SENDS):
            text, earlier = f"<message {number}>", len(turns(model))
            async with session.autonomous(model.prompt(Say("so", repeat=3, gap=0.004))) as convo:
                await first(convo, TextDelta)
                await trio.sleep(chance.uniform(0.5, 1.5) * tail)
                sent = await convo.send(text)
                result = result_of(await convo.await_result())
            requests = turns(model)[earlier:]
            taken = messages_in([event async for event in convo.events()])
            assert (text in requests[-1].text, taken) == (sent.is_ok(), [text] * sent.is_ok())
            assert tokens(result.usage).total <= tokens_of(len(requests)).total
            if sent.is_err():
                assert sent.err_value.kind == "too_late"
                refused.append(text)
            tail *= 1.15 if sent.is_ok() else 0.8  # this keeps the sends near the turn's end
        result_of(await session.run(model.prompt(Shell("true"), Say("last"))))
    assert [text for text in refused if turns(model, text)] == []
    print(
        f"{SENDS - len(refused)} accepted, {len(refused)} refused,",
        f"{turns(model)[-1].text.count('Take what follows')} follow-up turns",
    )
    assert SENDS < 100 or 0 < len(refused) < SENDS
