"""What is particular to Claude Code in `send` and `mcp_servers`."""

import json

import pytest
import trio

from orca_trio import Allow, Limits, Ok, TextDelta, ToolCall, ToolResult, claude
from orca_trio.testing import CallTool, Delegate, Say, Shell
from tests.agents.helpers import put, tokens, tokens_of, tool_is_running, turns
from tests.agents.test_claude_safety import hook
from tests.agents.test_mcp import call, small_server, words
from tests.agents.test_steering import WAITING_COMMAND, messages_in
from tests.support import failure_of, first, result_of

pytestmark = [pytest.mark.agents, pytest.mark.claude]


@pytest.fixture
def agent(model):
    env = {**model.env, "CLAUDE_CONFIG_DIR": str(model.home / "claude")}
    return claude(**model.options | {"env": env})


async def send_and_let_the_command_end(convo, model, text):
    await tool_is_running(model)
    assert await convo.send(text) == Ok(None)
    (model.workdir / "go").touch()


async def test_a_message_waits_for_a_subagent_an_approval_and_a_stream(agent, model):
    async def on_approval(request):
        if request.command == "true":
            assert await convo.send("during-approval") == Ok(None)
        return Allow()

    task = model.prompt(WAITING_COMMAND, Say("child"))
    prompt = model.prompt(Delegate(task), Shell("true"), Say("so", repeat=5, gap=0.05))
    last = model.prompt(Say("final"))
    async with agent.autonomous(prompt, on_approval=on_approval) as convo:
        await send_and_let_the_command_end(convo, model, "during-subagent")
        async for event in convo.events():
            if isinstance(event, TextDelta) and event.parent_id is None:
                break
        assert await convo.send(last) == Ok(None)
        result = result_of(await convo.await_result())
    sent = ["during-subagent", "during-approval", last]
    assert messages_in([event async for event in convo.events()]) == sent
    seen = [sum(text in request.text for text in sent) for request in turns(model)]
    assert seen == [0, 0, 0, 1, 2, 3]
    assert (result.output, tokens(result.usage)) == ("final", tokens_of(6))


async def test_a_failed_turn_starts_no_other_and_leaves_no_message(agent, model):
    async with agent.session() as session:
        prompt = model.prompt(Shell("true"), WAITING_COMMAND, Say("never"))
        async with session.autonomous(prompt, limits=Limits(requests=3)) as convo:
            await send_and_let_the_command_end(convo, model, "in-time")
            assert result_of(await convo.await_result()).output == "never"
        assert len(turns(model, "in-time")) == 1

        prompt = model.prompt(Say("cut", repeat=5, gap=0.05, truncated=True))
        async with session.autonomous(prompt, limits=Limits(requests=2)) as convo:
            await first(convo, TextDelta)
            await convo.send("quince")
            failure_of(await convo.await_result(), "limit")
        result_of(await session.run(model.prompt(Shell("true"), Say("next"))))
    assert turns(model, "quince") == []


async def test_a_cancel_as_a_message_is_handed_over_leaves_it_taken_or_gone(
    agent, model, slow_clock
):
    async with agent.session() as session:
        for number in range(8):
            text = f"message-{number}"
            prompt = model.prompt(Shell("true"), Say("so", repeat=100, gap=0.05))
            async with session.autonomous(prompt) as convo:
                await first(convo, ToolCall)
                assert await convo.send(text) == Ok(None)
                await first(convo, ToolResult)
                await trio.sleep(number * 0.0004)
            taken = messages_in([event async for event in convo.events()])
            result_of(await session.run(model.prompt(Shell("true"), Say("next"))))
            assert turns(model)[-1].text.count(text) == len(taken)


async def test_no_namesake_is_started_or_passes_for_the_callers_server(agent, model, tmp_path):
    ours, users, subagents = (small_server(tmp_path / f"{n}.log") for n in ("a", "b", "c"))
    put(model.home / "claude/.claude.json", {"mcpServers": {"docs": users.entry}})
    own = json.dumps([{"docs": subagents.entry}])
    definition = f"---\nname: own\ndescription: Has a server.\nmcpServers: {own}\n---\nWork."
    put(model.home / "claude/agents/own.md", definition)
    put(model.home / "claude/settings.json", {"hooks": {"PreToolUse": hook("true")}})
    task = {"description": "d", "subagent_type": "own"}
    steps = [
        call("claude", "docs", "quince"),
        Delegate(model.prompt(call("claude", "docs", "medlar"))),
        CallTool("Agent", {**task, "prompt": model.prompt(call("claude", "docs", "sloe"))}),
        call("claude", "docs", "damson"),
    ]
    result_of(await agent.run(model.prompt(*steps), mcp_servers={"docs": ours.entry}))
    assert words(ours) == ["quince", "medlar", "sloe", "damson"]
    assert (users.pids, words(subagents)) == ([], [])
