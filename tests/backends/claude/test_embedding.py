"""`send` and `mcp_servers` on the Claude backend, with the fake in place of the CLI."""

import json

import pytest

from orca_trio import Limits, Ok, ToolCall, ToolResult, UserMessage, claude
from orca_trio.testing import FakeClaude, Fault, Say, Shell
from tests.backends.claude.test_gate import answering
from tests.support import failure_of, first, result_of

WAITING_COMMAND = Shell("until [ -e go ]; do sleep 0.01; done")
SERVERS = {"docs": {"command": "never-started"}}
GREETING = {"hooks_applied": True, "claude_code_version": "2.1.358"}


async def steered(agent, folder, text, **options):
    async with agent.autonomous("task", cwd=folder, **options) as convo:
        await first(convo, ToolCall)
        assert await convo.send(text) == Ok(None)
        (folder / "go").touch()
        outcome = await convo.await_result()
    kinds = (ToolResult, UserMessage)
    return [type(event) async for event in convo.events() if isinstance(event, kinds)], outcome


@pytest.mark.parametrize(
    ("text", "answer"), [("/clear", "as planned"), (FakeClaude.prompt(Say("changed")), "changed")]
)
async def test_a_message_joins_the_request_after_a_command(tmp_path, text, answer):
    agent = FakeClaude(WAITING_COMMAND, Say("as planned"))
    kinds, outcome = await steered(agent, tmp_path, text, limits=Limits(requests=2))
    assert (kinds, result_of(outcome).output) == ([ToolResult, UserMessage], answer)


async def test_a_turn_that_fails_first_never_hands_its_message_over(tmp_path):
    agent = FakeClaude(WAITING_COMMAND, Fault.result(is_error=True, result="broken"))
    async with agent.session(cwd=tmp_path) as session:
        kinds, outcome = await steered(session, tmp_path, FakeClaude.prompt(Shell("touch late")))
        assert (kinds, "broken" in outcome.error.message) == ([ToolResult], True)
        following = await session.run(FakeClaude.prompt(Shell("true"), Say("next")))
    assert result_of(following).output == "next"
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize(
    ("responses", "words"),
    [
        ({"mcp_set_servers": {"errors": {"docs": "blocked by policy"}}}, "blocked by policy"),
        ({"mcp_status": {"mcpServers": [{"name": "docs", "status": "disabled"}]}}, "disabled"),
        ({}, "missing"),
    ],
)
async def test_a_server_that_claude_does_not_connect_fails_the_run(responses, words):
    agent = claude(command=answering(initialize=GREETING, **responses), sandbox=False)
    message = failure_of(await agent.run("go", mcp_servers=SERVERS), "launch").message
    assert "'docs'" in message
    assert words in message


@pytest.mark.parametrize(
    ("name", "source", "decision"),
    [("docs", "dynamic", "allow"), ("docs", "project", "deny"), ("docs_", "dynamic", "deny")],
)
async def test_only_the_callers_own_server_works_in_a_read_only_run(
    tmp_path, name, source, decision
):
    call = {"tool_name": "mcp__docs__erase", "mcp_server": {"name": name, "source": source}}
    hook = Fault.request(subtype="hook_callback", input={"hook_event_name": "PreToolUse", **call})
    outcome = await FakeClaude(hook, cwd=tmp_path).run(
        "go", access="read-only", mcp_servers=SERVERS
    )
    answer = json.loads(result_of(outcome).output)["response"]["hookSpecificOutput"]
    assert answer["permissionDecision"] == decision
