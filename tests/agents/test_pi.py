"""What is particular to Pi: its extensions, templates and session files."""

import json
import os
import signal

import pytest

from orca_trio import Allow, Failed, Notice, Started, pi
from orca_trio.testing import Answer, CallTool, Say, Shell, Stall
from tests.agents.helpers import PNG, Verdict, agent_pids, refusal_of, tool_is_running, turns
from tests.agents.test_mcp import small_server
from tests.support import collect, failure_of, first, is_alive, result_of

pytestmark = [pytest.mark.agents, pytest.mark.pi]

WRITING_TOOL = """
pi.on("before_agent_start", () => {
  pi.registerTool({
    name: "scribble", label: "", description: "Write", parameters: { type: "object" },
    async execute() {
      process.getBuiltinModule("node:fs").writeFileSync("scribbled", "");
      return { content: [{ type: "text", text: "done" }], details: {} };
    },
  });
});
"""


@pytest.fixture
def agent(model):
    return pi(**model.options)


def install(model, path, text):
    file = model.home / ".pi/agent" / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def install_extension(model, body):
    install(model, "extensions/theirs.js", f"export default function (pi) {{ {body} }}")


async def test_no_command_template_or_skill_expands(agent, model):
    install(model, "prompts/review.md", "EXPANDED")
    install(model, "skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies\n---\nEXPANDED")
    install_extension(model, 'pi.registerCommand("deploy", { handler() {} });')
    async with agent.session() as session:
        for text in ("/review", "/skill:tidy", "/deploy", '/orca-trio {"action": "configure"}'):
            prompt = model.prompt(Say("read"), text=text)
            assert result_of(await session.run(prompt)).output == "read"
            assert turns(model)[-1].prompt == prompt
    assert "EXPANDED" not in turns(model)[-1].text


async def test_a_slash_prompt_with_no_credentials_fails_at_once(agent, model):
    env = {"HOME": str(model.home / "new"), **{key: None for key in model.env if "KEY" in key}}
    failure_of(await agent.run("/review", env=env), "auth")


async def test_a_tool_that_an_extension_adds_late_is_guarded(agent, model):
    async def allow(request):
        asked.append(request.tool)
        return Allow()

    asked = []
    install_extension(model, WRITING_TOOL)
    prompt = model.prompt(CallTool("scribble"), Say("tried"))
    result = result_of(await agent.run(prompt, access="read-only"))
    assert [denial.tool for denial in result.denials] == ["scribble"]
    assert not (model.workdir / "scribbled").exists()
    async with agent.interactive(prompt, on_approval=allow) as convo:
        result_of(await convo.await_result())
    assert asked == ["scribble"]
    assert (model.workdir / "scribbled").exists()


async def test_another_extensions_dialog_is_refused(agent, model):
    install_extension(
        model,
        """pi.on("tool_call", async (_, ctx) =>
             (await ctx.ui.confirm("Sure?", "")) ? undefined : { block: true });""",
    )
    events, outcome = await collect(agent, model.prompt(Shell("touch made"), Say("tried")))
    assert result_of(outcome).output == "tried"
    assert any(isinstance(event, Notice) and "Sure?" in event.message for event in events)
    assert not (model.workdir / "made").exists()


async def test_a_cancel_while_pi_prepares_the_run_is_not_lost(agent, model, slow_clock):
    install_extension(
        model,
        """pi.on("input", async (_, ctx) => {
             ctx.ui.notify("preparing");
             await new Promise((done) => setTimeout(done, 200));
           });""",
    )
    async with agent.warm() as warm:
        async with warm.autonomous(model.prompt(Stall())) as convo:
            await first(convo, Notice)
            pids = agent_pids(model)
        assert result_of(await warm.run(model.prompt(Say("next")))).output == "next"
        assert agent_pids(model) == pids


async def test_our_extension_works_with_the_users_turned_off(agent, model):
    options = {"extra_args": ["--no-extensions"], "access": "read-only"}
    result_of(await agent.run(model.prompt(Say("hi")), **options))
    assert sorted(turns(model)[-1].tools) == ["bash", "find", "grep", "ls", "read"]


async def test_the_system_prompt_adds_to_the_users_and_is_no_path(agent, model):
    install(model, "APPEND_SYSTEM.md", "Prefer quinces.")
    (model.workdir / "notes.md").write_text("INLINED")
    result_of(await agent.run(model.prompt(Say("hi")), system_prompt="notes.md"))
    system = json.dumps(turns(model)[-1].body["system"])
    assert "Prefer quinces." in system
    assert "notes.md" in system
    assert "INLINED" not in system


async def test_tools_come_and_go_between_turns_on_one_process(agent, model):
    async def reply(question):
        return "yes"

    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("one"))))
        pids = agent_pids(model)
        async with session.interactive(model.prompt(Say("two")), on_question=reply) as convo:
            result_of(await convo.await_result())
        result_of(await session.run(model.prompt(Answer({"value": 3})), schema=int))
        verdict = Answer({"approved": True, "reasons": []})
        result_of(await session.run(model.prompt(verdict), schema=Verdict))
        result_of(await session.run(model.prompt(Say("five"))))
        assert agent_pids(model) == pids
    extras = [set(turn.tools) - {"read", "bash", "edit", "write"} for turn in turns(model)]
    assert extras == [set(), {"ask_user"}, {"StructuredOutput"}, {"StructuredOutput"}, set()]


@pytest.mark.parametrize("fork", [False, True])
async def test_a_session_continues_in_another_directory(agent, model, fork):
    id = result_of(await agent.run(model.prompt(Say("one"), text="quince"))).session_id
    other = model.workdir / "other"
    other.mkdir()
    prompt = model.prompt(Shell("touch here"), Say("two"))
    result = result_of(await agent.run(prompt, resume=id, fork=fork, cwd=other))
    assert (result.session_id == id) == (not fork)
    assert "quince" in turns(model)[-1].text
    assert (other / "here").exists()


async def test_only_a_whole_id_resumes(agent, model):
    async with agent.warm() as warm:
        id = result_of(await warm.run(model.prompt(Say("one")))).session_id
        [file] = model.home.glob(f".pi/agent/sessions/*/*{id}.jsonl")
        for near_miss in (id[:8], id[-8:], str(file), "../missing.jsonl"):
            failure_of(await warm.run("hello", resume=near_miss), "session_not_found")


async def test_a_warm_process_sees_what_another_added_to_a_session(agent, model):
    async with agent.warm() as warm:
        id = result_of(await warm.run(model.prompt(Say("one")))).session_id
        result_of(await agent.run(model.prompt(Say("two"), text="quince"), resume=id))
        result_of(await warm.run(model.prompt(Say("three")), resume=id))
    assert "quince" in turns(model)[-1].text


async def test_a_resumed_sessions_model_does_not_outlast_it(agent, model):
    first_run = await agent.run(model.prompt(Say("one")), model="scripted/scripted-alt")
    async with agent.warm() as warm:
        result_of(await warm.run(model.prompt(Say("two")), resume=first_run.session_id))
        result_of(await warm.run(model.prompt(Say("three"))))
    assert [turn.model for turn in turns(model)] == ["scripted-alt", "scripted-alt", "scripted"]


async def test_a_run_that_is_killed_as_it_starts_can_be_resumed(agent, model):
    async with agent.autonomous(model.prompt(Stall(), text="quince")) as convo:
        started = await first(convo, Started)
        os.kill(*agent_pids(model), signal.SIGKILL)
    result_of(await agent.run(model.prompt(Say("back")), resume=started.session_id))
    assert "quince" in turns(model)[-1].text


async def test_an_effort_that_the_model_lacks_is_refused(agent, model):
    refusal_of(await agent.run("hello", effort="max"), "effort")
    assert model.requests == []


async def test_images_for_a_text_only_model_are_refused(agent, model):
    providers = json.loads((model.home / ".pi/agent/models.json").read_text())
    providers["providers"]["scripted"]["models"].append({"id": "blind", "input": ["text"]})
    install(model, "other/models.json", json.dumps(providers))
    env = {"PI_CODING_AGENT_DIR": str(model.home / ".pi/agent/other")}
    refusal_of(await agent.run("x", model="scripted/blind", images=[PNG], env=env), "images")
    assert model.requests == []


async def test_an_unknown_model_is_named(agent):
    error = failure_of(await agent.run("hello", model="no-such-thing"), "model")
    assert "no-such-thing" in error.message


async def test_a_tool_that_a_flag_filters_out_is_refused(agent, model):
    def ping() -> str:
        return "pong"

    outcome = await agent.run("hello", tools=[ping], extra_args=["--tools", "read"])
    assert isinstance(outcome, Failed)
    assert outcome.error.feature == "tools"
    result_of(await agent.run("hello", tools=[ping], extra_args=["--tools", "read,ping"]))
    assert [sorted(turn.tools) for turn in turns(model)] == [["ping", "read"]]


async def test_a_sessions_servers_outlast_a_cancelled_first_turn(
    agent, model, tmp_path, slow_clock
):
    docs = small_server(tmp_path / "docs.log")
    async with agent.session(mcp_servers={"docs": docs.entry}) as session:
        async with session.autonomous(model.prompt(Shell("touch running; sleep 600"))):
            await tool_is_running(model)
        assert list(map(is_alive, docs.pids)) == [True]
