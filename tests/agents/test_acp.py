"""The ACP backend, against the real `opencode acp`."""

from contextlib import asynccontextmanager

import psutil
import pytest

from orca_trio import Allow, Cancelled, Deny, ToolCall, ToolResult, acp
from orca_trio._wire.http import Exchange
from orca_trio.testing import (
    CallTool,
    Delegate,
    Say,
    ScriptedModel,
    Shell,
    WriteFile,
    check_backend,
)
from tests.agents.helpers import LONG_COMMAND, agent_pids, sleepers, tool_is_running, turns
from tests.agents.test_kit import rules_for
from tests.agents.test_mcp import small_server
from tests.mcp_servers import TOKEN, http_server
from tests.support import collect, failure_of, first, is_alive, result_of

pytestmark = [pytest.mark.agents, pytest.mark.opencode]

COMMAND = ["opencode", "acp"]
PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d4944415478da6364f8cf500f00038601805a347d6b0000000049454e44ae426082"
)


@pytest.fixture
def agent(model):
    return acp(command=COMMAND, **model.options)


async def test_it_keeps_the_contract():
    @asynccontextmanager
    async def make_backend(scenario):
        async with ScriptedModel(*scenario.steps) as model:
            yield acp(command=COMMAND, **model.options)

    await check_backend(make_backend, only=rules_for("acp"))


async def test_mcp_servers_are_called_and_end_with_the_run(agent, model, tmp_path):
    docs = small_server(tmp_path / "docs.log")
    prompt = model.prompt(*(CallTool(f"{n}_lookup", {"word": n}) for n in ("docs", "wiki")))
    async with http_server(tmp_path / "wiki.log") as wiki, agent.warm() as warm:
        servers = {"docs": docs.entry, "wiki": wiki.entry}
        events, outcome = await collect(warm, prompt, mcp_servers=servers)
        assert list(map(is_alive, docs.pids)) == [False]
    assert result_of(outcome).denials == ()
    assert (docs.calls, wiki.calls) == ([("docs", TOKEN)], [("wiki", TOKEN)])
    assert [event.kind for event in events if isinstance(event, ToolCall)] == ["mcp", "mcp"]


async def test_warm_runs_are_fresh_and_can_be_resumed_and_forked(agent, model):
    async with agent.warm() as warm:
        one = result_of(await warm.run(model.prompt(Say("one"), text="remember the pod")))
        pids = agent_pids(model)
        result_of(await warm.run(model.prompt(Say("two")), images=[PIXEL]))
        assert "remember the pod" not in turns(model)[-1].text
        assert "image/png" in str(turns(model)[-1].body)
        for fork in (True, False):
            again = await warm.run(model.prompt(Say("three")), resume=one.session_id, fork=fork)
            assert result_of(again).output == "three"
            assert (again.session_id != one.session_id) == fork
            assert "remember the pod" in turns(model)[-1].text
        assert agent_pids(model) == pids
        failure_of(await warm.run("hello", resume="ses_unknown"), "session_not_found")


async def test_model_and_effort(agent, model):
    result_of(await agent.run("hello", model="scripted/scripted-alt", effort="low"))
    assert turns(model)[-1].body["model"] == "scripted-alt"
    assert "'effort': 'low'" in str(turns(model)[-1].body)
    error = failure_of(await agent.run("hello", model="scripted/nope"), "model")
    assert "scripted/scripted-alt" in error.message


async def test_its_port_needs_a_password_and_a_slash_prompt_reaches_the_model(agent, model):
    async with agent.session() as session:
        outcome = await session.run(model.prompt(Say("seen"), text="/docs/x is broken"))
        assert result_of(outcome).output == "seen"
        [pid] = agent_pids(model)
        sockets = psutil.Process(pid).net_connections()
        [port] = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
        with Exchange() as exchange:
            assert await exchange.request(port, "GET", "/session", {}) == 401


async def test_permissions_and_a_subagent_that_would_hang(agent, model):
    async def decide(request):
        return Allow() if request.input["command"] == "touch allowed" else Deny("no")

    async with agent.session(env={"OPENCODE_PERMISSION": '{"bash": "ask"}'}) as session:
        prompt = model.prompt(Shell("touch allowed"), Shell("touch refused"), Say("unreached"))
        async with session.interactive(prompt, on_approval=decide) as convo:
            assert "refused" in failure_of(await convo.await_result(), "model").message
        task = Delegate(model.prompt(Shell("touch by-subagent")))
        events, outcome = await collect(session, model.prompt(task, Say("alone")))
    assert result_of(outcome).output == "alone"
    assert sum(isinstance(event, ToolResult) for event in events) == 1
    assert {path.name for path in model.workdir.iterdir()} == {".git", "allowed"}


async def test_a_policy_learns_what_each_call_does(agent, model):
    def policy(request):
        asked.append((request.call_id, request.kind, request.command, request.paths))
        return Allow()

    asked, notes = [], model.workdir / "notes"
    prompt = model.prompt(Shell("echo 'a b'"), WriteFile(notes, "x\n"), Say("done"))
    rules = {"OPENCODE_PERMISSION": '{"bash": "ask", "edit": "ask"}'}
    events, outcome = await collect(agent, prompt, on_approval=policy, env=rules)
    result_of(outcome)
    calls = [(e.id, e.kind, e.command, e.paths) for e in events if isinstance(e, ToolCall)]
    assert [call[1:] for call in calls] == [("shell", "echo 'a b'", ()), ("edit", None, (notes,))]
    assert asked == calls


async def test_cancel_stops_a_command_and_the_session_goes_on(agent, model):
    async with agent.session() as session:
        async with session.autonomous(model.prompt(LONG_COMMAND)) as convo:
            assert (await first(convo, ToolCall)).input["command"] == LONG_COMMAND.command
            await tool_is_running(model)
            await convo.cancel("enough")
        assert convo.outcome == Cancelled("enough")
        assert "sleep 600" not in sleepers(model)
        assert result_of(await session.run(model.prompt(Say("next")))).output == "next"
    assert sleepers(model) == []
