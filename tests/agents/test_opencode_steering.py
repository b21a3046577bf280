"""Messages to OpenCode, which stores each in its session. A test puts many probes to a server."""

import psutil
import pytest

from orca_trio import Allow, Limits, Ok, TextDelta, UserMessage, opencode
from orca_trio.testing import Answer, Delegate, Say, Shell
from tests.agents.helpers import (
    Verdict,
    agent_pids,
    alt_model,
    tokens,
    tokens_of,
    turns,
)
from tests.agents.test_opencode import GO_ON, compact_after_every_response
from tests.agents.test_steering import WAITING_COMMAND, messages_in, send_during_the_command
from tests.support import failure_of, first, result_of

pytestmark = [pytest.mark.agents, pytest.mark.opencode]


async def steer_a_command(agent, model, prompt, text, **options):
    async with agent.autonomous(prompt, **options) as convo:
        await send_during_the_command(convo, model, text)
        (model.workdir / "go").touch()
        outcome = await convo.await_result()
    return messages_in([event async for event in convo.events()]), outcome


async def the_turns_settings_hold_after_a_streamed_answer(agent, model):
    text = model.prompt(Answer({"approved": True, "reasons": ["fresh"]}))
    options = {"system_prompt": "Rhyme.", "model": alt_model("opencode"), "access": "read-only"}
    prompt = model.prompt(Say("so", repeat=20, gap=0.03))
    async with agent.autonomous(prompt, schema=Verdict, **options) as convo:
        await first(convo, TextDelta)
        assert await convo.send(text) == Ok(None)
        result = result_of(await convo.await_result())
    before, after = turns(model, prompt)
    assert (result.structured.reasons, tokens(result.usage)) == (["fresh"], tokens_of(2))
    assert (after.model, after.tools) == (before.model, before.tools)
    assert after.body["system"] == before.body["system"]
    assert after.text.count(text) == 1


async def a_subagent_does_not_see_it(agent, model):
    task = model.prompt(WAITING_COMMAND, Say("inner"))
    prompt = model.prompt(Delegate(task), Say("outer"))
    taken, outcome = await steer_a_command(agent, model, prompt, "medlar")
    [request] = turns(model, "medlar")
    assert (taken, result_of(outcome).output, prompt in request.text) == (["medlar"], "outer", True)


async def a_cancel_leaves_nothing_to_resume(agent, model):
    async with agent.autonomous(model.prompt(WAITING_COMMAND)) as convo:
        await send_during_the_command(convo, model, "sloe")
    result_of(await agent.run("Go on.", resume=convo.outcome.session_id))
    assert turns(model, "sloe") == []


@pytest.mark.parametrize("pure", [False, True], ids=["with the plugin", "pure"])
async def test_a_message_reaches_its_own_agent_once_or_not_at_all(model, pure):
    without = {"extra_args": ["--pure"], "sandbox": False} if pure else {}
    async with opencode(**model.options, **without).warm() as warm:
        await the_turns_settings_hold_after_a_streamed_answer(warm, model)
        await a_subagent_does_not_see_it(warm, model)
        await a_cancel_leaves_nothing_to_resume(warm, model)
        assert len(agent_pids(model)) == 1


async def test_a_message_meets_an_approval_a_neighbour_a_cap_and_a_compaction(model):
    async def on_approval(request):
        assert await convo.send("damson") == Ok(None)
        result_of(await warm.run(model.prompt(Shell("true"), Say("neighbour"))))
        return Allow()

    async with opencode(**model.options, trust_project=True).warm() as warm:
        prompt = model.prompt(Shell("true"), Say("approved"))
        async with warm.autonomous(prompt, on_approval=on_approval) as convo:
            assert result_of(await convo.await_result()).output == "approved"
        assert [prompt in request.text for request in turns(model, "damson")] == [True]

        compact_after_every_response(model)
        model.when(GO_ON, Say("compacted"))
        taken, outcome = await steer_a_command(warm, model, model.prompt(WAITING_COMMAND), "quince")
        assert (taken, result_of(outcome).output) == (["quince"], "compacted")
        assert any("quince" in request.text for request in model.requests)

    prompt = model.prompt(Say("so", repeat=20, gap=0.03))
    async with opencode(**model.options).session(limits=Limits(requests=1)) as session:
        async with session.autonomous(prompt) as convo:
            await first(convo, TextDelta)
            assert await convo.send("rowan") == Ok(None)
            failure_of(await convo.await_result(), "limit")
        assert not any([isinstance(event, UserMessage) async for event in convo.events()])
        result_of(await session.run("Go on."))
    assert turns(model, "rowan") == []


async def test_a_message_that_a_dead_server_left_is_deleted_by_the_next(model):
    agent = opencode(**model.options)
    async with agent.autonomous(model.prompt(WAITING_COMMAND)) as convo:
        await send_during_the_command(convo, model, "sloe", "rowan")
        psutil.Process(*agent_pids(model)).kill()
        failure_of(outcome := await convo.await_result(), "crashed")
    async with agent.warm() as warm:
        for fork in (True, False):
            result_of(await warm.run("Go on.", resume=outcome.session_id, fork=fork))
    assert len(turns(model, "Go on.")) == 2
    assert turns(model, "sloe") + turns(model, "rowan") == []
