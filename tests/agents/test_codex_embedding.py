"""What is particular to Codex in steering, and in the caller's MCP servers."""

import pytest
import trio

from orca_trio import Allow, Limits, Ok, Retrying, TextDelta, ToolCall, UserMessage, codex
from orca_trio.testing import Delegate, Say, Shell, Stall
from tests.agents.helpers import agent_pids, put, tokens, tokens_of, tool_is_running, turns
from tests.agents.test_mcp import call, small_server, words
from tests.agents.test_steering import WAITING_COMMAND, send_during_the_command
from tests.support import failure_of, first, is_alive, result_of

pytestmark = [pytest.mark.agents, pytest.mark.codex]


@pytest.fixture
async def warm(model):
    async with codex(**model.options).warm() as warm:
        yield warm


async def test_a_message_cuts_a_response_off_and_no_neighbour_sees_it(warm, model):
    skill = "---\nname: deploy\ndescription: Deploys.\n---\nnever-inlined"
    put(model.home / ".agents/skills/deploy/SKILL.md", skill)
    other, text = model.prompt(WAITING_COMMAND), f"$deploy quince {model.prompt(Say('whole'))}"
    async with warm.autonomous(other) as neighbour:
        await tool_is_running(model)
        async with warm.autonomous(model.prompt(Stall("half"))) as convo:
            half = await first(convo, TextDelta)
            assert await convo.send(text) == Ok(None)
            result = result_of(await convo.await_result())
        assert len(agent_pids(model)) == 1
        (model.workdir / "go").touch()
        result_of(await neighbour.await_result())
    assert (result.output, tokens(result.usage)) == ("whole", tokens_of(1))
    assert (await first(convo, Retrying)).message_id == half.message_id
    assert await first(convo, UserMessage) == UserMessage(text)
    [steered] = turns(model, "quince")
    assert (other in steered.text, "never-inlined" in steered.text) == (False, False)

    async with warm.autonomous(model.prompt(Stall("half")), limits=Limits(requests=1)) as convo:
        await first(convo, TextDelta)
        await convo.send("medlar")
        failure_of(await convo.await_result(), "limit")
    assert turns(model, "medlar") == []


async def test_a_message_waits_for_an_approval_and_for_a_subagent(warm, model):
    asked, decided = trio.Event(), trio.Event()

    async def on_approval(request):
        asked.set()
        await decided.wait()
        return Allow()

    task = model.prompt(WAITING_COMMAND, Say("helped"))
    prompt = model.prompt(Shell("touch approved"), Delegate(task), Say("all done"))
    async with warm.autonomous(prompt, on_approval=on_approval) as convo:
        await asked.wait()
        assert await convo.send("quince") == Ok(None)
        await trio.sleep(0.3)  # no event tells that Codex has queued it
        decided.set()
        await send_during_the_command(convo, model, "medlar")
        (model.workdir / "go").touch()
        assert result_of(await convo.await_result()).output == "all done"
    assert (model.workdir / "approved").exists()
    assert "quince" in turns(model, prompt)[1].text
    assert all(prompt in request.text for request in turns(model, "medlar"))
    assert all(word in turns(model)[-1].text for word in ("medlar", "helped"))


async def test_servers_reach_subagents_and_outlast_a_cancelled_turn(warm, model, tmp_path):
    docs, asked = small_server(tmp_path / "docs.log"), []

    async def on_approval(request):
        asked.append(request.kind)
        return Allow()

    options = {"mcp_servers": {"my-docs": docs.entry}, "access": "read-only"}
    async with warm.session(**options, on_approval=on_approval) as session:
        async with session.autonomous(model.prompt(Shell("sleep 600"))) as convo:
            await first(convo, ToolCall)
        assert list(map(is_alive, docs.pids)) == [True]
        steps = [call("codex", "my_docs", "quince")]
        steps += [Delegate(model.prompt(call("codex", "my_docs", "sloe")))]
        assert list(result_of(await session.run(model.prompt(*steps))).denials) == []
    assert (words(docs), asked.count("mcp")) == (["quince", "sloe"], 2)
    assert list(map(is_alive, docs.pids)) == [False, False]
