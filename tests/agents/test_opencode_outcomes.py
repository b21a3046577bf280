"""Where OpenCode's own ways would give a wrong outcome. A test puts many probes to a server."""

import json

import pytest

from orca_trio import Cancelled, Limits, Notice, Retrying, Timeouts, opencode
from orca_trio.testing import (
    Delegate,
    HttpError,
    ProviderError,
    Say,
    ScriptedModel,
    Shell,
    Stall,
    ThinkSilently,
)
from tests.agents.helpers import tokens, tokens_of, tool_is_running, turns
from tests.support import collect, failure_of, result_of

pytestmark = [pytest.mark.agents, pytest.mark.opencode]

WAITING = Shell("touch running; sleep 600")


async def hidden_reasoning_is_work_and_silence_is_not(agent, model):
    brief = Timeouts(idle=3)
    outcome = await agent.run(model.prompt(ThinkSilently(4.5), Say("42")), timeouts=brief)
    assert result_of(outcome).output == "42"
    failure_of(await agent.run(model.prompt(Stall("so")), timeouts=Timeouts(idle=1)), "timeout")
    return result_of(outcome).usage


async def usage_when_cancelled_in_a_tool(agent, model, step):
    async with agent.autonomous(model.prompt(step)) as convo:
        await tool_is_running(model)
    assert isinstance(convo.outcome, Cancelled)
    return convo.outcome.usage


@pytest.mark.parametrize("chat", [False, True])
async def test_what_opencodes_events_leave_out_of_a_reply_is_known(chat):
    async with ScriptedModel(chat_completions=chat) as model:
        async with opencode(**model.options).warm() as warm:
            result_of(await warm.run("Load the directory."))
            one = await hidden_reasoning_is_work_and_silence_is_not(warm, model)
            usage = await usage_when_cancelled_in_a_tool(warm, model, WAITING)
            assert (tokens(usage), usage.cost_usd) == (tokens(one), pytest.approx(one.cost_usd))
            delegation = Delegate(model.prompt(WAITING))
            usage = await usage_when_cancelled_in_a_tool(warm, model, delegation)
            assert tokens(usage) == tokens(one + one)

            prompt = model.prompt(ProviderError("missing_tool_call"))
            events, outcome = await collect(warm, prompt, limits=Limits(retries=2))
            assert "made none" in failure_of(outcome, "model").message
            assert sum(isinstance(event, Retrying) for event in events) == 2
            assert len(turns(model, prompt)) <= 4

            repeats = (
                HttpError(500, times=1, retry_after=0),
                ProviderError("missing_tool_call", times=1),
            )
            prompt = model.prompt(*repeats, Say("at last"))
            assert result_of(await warm.run(prompt, limits=Limits(requests=1))).output == "at last"


async def test_a_dead_mcp_server_is_named_once_and_a_model_gets_its_list_price(model):
    config = {
        "mcp": {"deadserver": {"type": "local", "command": ["/nonexistent"]}},
        "provider": {"scripted": {"models": {"claude-sonnet-4-5": {}, "homemade": {}}}},
    }
    agent = opencode(**model.options)
    async with agent.session(env={"OPENCODE_CONFIG_CONTENT": json.dumps(config)}) as session:
        events, listed = await collect(session, "hi", model="scripted/claude-sonnet-4-5")
        later, unknown = await collect(session, "hi", model="scripted/homemade")
    notices = [event.message for event in (*events, *later) if isinstance(event, Notice)]
    assert ["deadserver" in notice for notice in notices] == [True]
    assert result_of(listed).usage.cost_usd > 0
    assert result_of(unknown).usage == tokens_of(1)
