"""What is particular to Claude Code."""

import datetime
import json
from typing import Annotated, Literal

import pydantic
import pytest

from orca_trio import Allow, Deny, Failed, ToolResult, UnsupportedFeature, claude
from orca_trio.testing import Answer, CallTool, Say, Shell
from tests.agents.helpers import agent_pids, converse, turns, writing_mcp_server
from tests.support import collect, result_of

pytestmark = [pytest.mark.agents, pytest.mark.claude]


@pytest.fixture
def agent(model):
    return claude(**model.options)


def configure_project(model, settings):
    (model.workdir / ".claude").mkdir()
    (model.workdir / ".claude/settings.json").write_text(json.dumps(settings))


async def test_read_only_reads_the_instructions_but_runs_no_project_hook(agent, model):
    hook = [{"hooks": [{"type": "command", "command": "touch hooked"}]}]
    configure_project(model, {"hooks": {"SessionStart": hook, "PreToolUse": hook}})
    (model.workdir / "CLAUDE.md").write_text("Prefer quinces.")
    (model.home / "notes.txt").write_text("a note from outside")
    read = CallTool("Read", {"file_path": str(model.home / "notes.txt")})
    assert result_of(await agent.run(model.prompt(read), access="read-only")).denials == ()
    assert "Prefer quinces." in turns(model)[-1].text
    assert "a note from outside" in turns(model)[-1].text
    assert not (model.workdir / "hooked").exists()
    result_of(await agent.run(model.prompt(read), access="read-only", trust_project=True))
    assert not (model.workdir / "hooked").exists()
    result_of(await agent.run(model.prompt(read), trust_project=True))
    assert (model.workdir / "hooked").exists()


async def test_no_setting_gets_round_on_approval(agent, model):
    async def deny(request):
        return Deny()

    configure_project(model, {"disableAllHooks": True, "permissions": {"allow": ["Bash"]}})
    prompt = model.prompt(Shell("touch ran"))
    async with agent.interactive(prompt, on_approval=deny, trust_project=True) as convo:
        assert len(result_of(await convo.await_result()).denials) == 1
    assert not (model.workdir / "ran").exists()


async def test_a_refusal_that_quotes_an_undecodable_file_name_is_delivered(agent, model):
    async def refuse(request):
        return Deny("leave caf\udce9.txt alone")

    outcome = await converse(agent, model.prompt(Shell("touch x"), Say("ok")), on_approval=refuse)
    assert [denial.reason for denial in result_of(outcome).denials] == ["leave caf?.txt alone"]
    assert "leave caf?.txt alone" in turns(model)[-1].text


async def test_a_denial_by_the_users_own_rules_is_listed(agent, model):
    configure_project(model, {"permissions": {"deny": ["Bash(touch *)"]}})
    [denial] = result_of(await agent.run(model.prompt(Shell("touch ran")))).denials
    assert denial.tool == "Bash"
    assert "denied" in denial.reason


async def test_an_answer_that_goes_on_after_the_token_limit_is_whole(agent, model):
    prompt = model.prompt(Say("one ", truncated=True), Say("two ", truncated=True), Say("three"))
    assert result_of(await agent.run(prompt)).output == "one two three"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[int, str]
    next_door: "Home | None" = None


async def test_schema_keywords_that_would_abort_its_start(agent, model):
    answer = {"pet": {"kind": "cat", "born": "2020-02-02"}, "place": [4, "a"]}
    outcome = await agent.run(model.prompt(Answer(answer)), schema=Home)
    assert result_of(outcome).structured == Home(**answer)
    assert len(turns(model)) == 1
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Cat.model_json_schema()}
    outcome = await agent.run(model.prompt(Answer(answer["pet"])), schema=schema)
    assert result_of(outcome).structured == answer["pet"]


async def test_an_unknown_effort_is_refused(agent):
    outcome = await agent.run("hello", effort="heroic")
    assert isinstance(outcome, Failed)
    assert isinstance(outcome.error, UnsupportedFeature)


@pytest.mark.parametrize(
    "call",
    [
        CallTool("EnterPlanMode", {}),
        CallTool("EnterWorktree", {"name": "aside"}),
        CallTool("Monitor", {"command": "echo hi", "description": "d", "timeout_ms": 5000}),
        CallTool("ScheduleWakeup", {"delaySeconds": 60, "reason": "r", "prompt": "again"}),
        CallTool("Workflow", {"script": "export const meta = {name: 'a', description: 'b'}"}),
        CallTool("ListAgents", {}),
        CallTool("SendMessage", {"to": "nobody", "message": "hi", "summary": "hi"}),
    ],
    ids=lambda call: call.name,
)
async def test_no_tool_reaches_past_its_turn(model, call):
    start = "git init -q && git commit -q --allow-empty -m start"
    load = CallTool("ToolSearch", {"query": f"select:{call.name}"})
    own_flag = ["--disallowedTools=WebSearch"]  # the user's list must add to ours
    async with claude(**model.options, extra_args=own_flag).warm() as warm:
        events, _ = await collect(warm, model.prompt(Shell(start), load, call, Say("ok")))
        result_of(await warm.run(model.prompt(Shell("touch here"))))
    assert (model.workdir / "here").exists()
    assert "No such tool" in [e.output for e in events if isinstance(e, ToolResult)][-1]


async def test_a_plan_approved_in_one_warm_conversation_does_not_free_the_next(model):
    async def allow(request):
        return Allow()

    plan = CallTool("ToolSearch", {"query": "select:ExitPlanMode"}), CallTool("ExitPlanMode", {})
    async with claude(**model.options, extra_args=["--permission-mode=plan"]).warm() as warm:
        result_of(await converse(warm, model.prompt(*plan, Say("ok")), on_approval=allow))
        result_of(await warm.run(model.prompt(Say("ok"))))
    assert "Plan mode is active" in turns(model)[0].text
    assert "Plan mode is active" in turns(model)[-1].text


async def test_a_warm_process_obeys_a_new_deny_rule(agent, model):
    async with agent.warm() as warm:
        result_of(await warm.run(model.prompt(Say("ok"))))
        configure_project(model, {"permissions": {"deny": ["Bash(touch *)"]}})
        assert len(result_of(await warm.run(model.prompt(Shell("touch ran")))).denials) == 1
    assert not (model.workdir / "ran").exists()


@pytest.mark.parametrize("change", ["subagent", "project's server", "user's server"])
async def test_a_warm_process_is_replaced_only_when_its_configuration_changes(model, change):
    command, *args = writing_mcp_server(model.workdir / "erased")
    servers = {"mcpServers": {"quince": {"command": command, "args": args}}}
    path, text = {
        "subagent": (".claude/agents/a.md", "---\nname: a\ndescription: quince\n---\nHelp."),
        "project's server": (".mcp.json", json.dumps(servers)),
        "user's server": (model.home / ".claude.json", json.dumps(servers)),
    }[change]
    async with claude(**model.options, trust_project=change != "user's server").warm() as warm:
        result_of(await warm.run(model.prompt(Say("ok"))))
        pids = agent_pids(model)
        result_of(await warm.run(model.prompt(Say("ok"))))
        assert agent_pids(model) == pids
        (model.workdir / path).parent.mkdir(parents=True, exist_ok=True)
        (model.workdir / path).write_text(text)
        result_of(await warm.run(model.prompt(Say("ok"))))
    assert "quince" in turns(model)[-1].text
