"""What is particular to Codex, on the real CLI."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import trio

from orca_trio import (
    Allow,
    Sandbox,
    TextDelta,
    ToolCall,
    ToolResult,
    codex,
)
from orca_trio.testing import (
    Answer,
    CallTool,
    Cut,
    Delegate,
    Say,
    ScriptedModel,
    Shell,
    Stall,
    WriteFile,
)
from orca_trio.testing._model import tool_calls
from orca_trio.testing._model.reply import ModelCall
from tests.agents.helpers import (
    PNG,
    Verdict,
    agent_pids,
    refusal_of,
    sleepers,
    tokens_of,
    turns,
    writing_mcp_server,
)
from tests.support import collect, failure_of, first, result_of, until

pytestmark = [pytest.mark.agents, pytest.mark.codex]


@pytest.fixture
def agent(model):
    return codex(**model.options)


@pytest.fixture
async def own_model():
    """For tests that edit the user's configuration, which the shared fixture forbids."""
    async with ScriptedModel() as model:
        yield model


@pytest.fixture
def scripting_model(own_model, monkeypatch):
    """Like OpenAI's current models: `Shell` holds JavaScript, and subagents are the new kind."""
    path = own_model.home / ".codex/scripted-models.json"
    traits = {"tool_mode": "code_mode_only", "multi_agent_version": "v2"}
    models = [{**model, **traits} for model in json.loads(path.read_text())["models"]]
    path.write_text(json.dumps({"models": models}))
    monkeypatch.setattr(
        tool_calls, "_shell", lambda step, _: ModelCall("exec", step.command, None, "c_")
    )
    return own_model


def scripted(tool, arguments):
    return Shell(f"text(await tools.{tool}({json.dumps(arguments)}))")


def configure(model, top="", tables=""):
    path = model.home / ".codex/config.toml"
    path.write_text(f"{top}\n{path.read_text()}\n{tables}\n")


@pytest.mark.skipif(sys.platform != "linux", reason="it is skipped only on Linux")
async def test_npms_launcher_is_recognised_and_skipped(agent, model, tmp_path):
    (tmp_path / "node").symlink_to("/bin/false")
    path = f"{tmp_path}:{model.env['PATH']}"
    outcome = await agent.run(model.prompt(Shell("touch made")), env={**model.env, "PATH": path})
    result_of(outcome)
    assert (model.workdir / "made").exists()


async def allowing_all(backend, prompt, **options):
    asked = []

    async def allow(request):
        asked.append(request)
        return Allow()

    async with backend.interactive(prompt, on_approval=allow, **options) as convo:
        return result_of(await convo.await_result()), asked


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b + 40000


def negate(a: int) -> int:
    """Negate a number."""
    return -a


@pytest.mark.parametrize("resumed", [False, True])
async def test_an_approval_does_not_lift_the_sandbox(agent, model, resumed):
    outside = model.home / "outside"
    outside.mkdir()
    (model.workdir / "link").symlink_to(outside)
    escalated = {"cmd": f"touch {outside}/escalated", "sandbox_permissions": "require_escalated"}
    patch = f"*** Begin Patch\n*** Add File: {outside}/piped\n+x\n*** End Patch"
    prompt = model.prompt(
        Shell(f"touch inside {outside}/retried"),
        CallTool("exec_command", escalated),
        WriteFile(outside / "edited", "x\n"),
        WriteFile("link/linked", "x\n"),
        WriteFile(".git/hooks/pre-commit", "x\n"),
        Shell(f"apply_patch <<'EOF'\n{patch}\nEOF"),
    )
    resume = result_of(await agent.run(model.prompt(Say("hi")))).session_id if resumed else None
    result, asked = await allowing_all(agent, prompt, resume=resume)
    assert list(outside.iterdir()) == list((model.workdir / ".git/hooks").iterdir()) == []
    assert (model.workdir / "inside").exists()
    assert len(asked) == 1
    assert sorted(d.tool for d in result.denials) == ["apply_patch"] * 4 + ["exec_command"] * 2
    assert "allows no command outside the sandbox" in turns(model)[-1].text


async def test_a_rule_of_the_users_does_not_lift_read_only(agent, model):
    (model.home / ".codex/rules").mkdir()
    rule = 'prefix_rule(pattern=["touch"], decision="allow")\n'
    (model.home / ".codex/rules/default.rules").write_text(rule)
    result_of(await agent.run(model.prompt(Shell("touch made")), access="read-only"))
    assert not (model.workdir / "made").exists()


async def test_a_rule_of_the_users_spares_a_command_neither_the_handler_nor_the_sandbox(
    agent, model
):
    (model.home / ".codex/rules").mkdir()
    rule = 'prefix_rule(pattern=["touch"], decision="allow")\n'
    (model.home / ".codex/rules/default.rules").write_text(rule)
    prompt = model.prompt(Shell(f"touch inside {model.home}/outside"))
    _, asked = await allowing_all(agent, prompt)
    assert [request.command for request in asked] == [f"touch inside {model.home}/outside"]
    assert (model.workdir / "inside").exists()
    assert not (model.home / "outside").exists()
    result_of(await agent.run(prompt))
    assert not (model.home / "outside").exists()


@pytest.mark.parametrize("mode", ["auto", "approve"])
async def test_read_only_has_none_of_the_users_mcp_tools(own_model, mode):
    model, erased = own_model, own_model.workdir / "erased"
    command, *args = writing_mcp_server(erased)
    settings = f'command = "{command}"\nargs = {json.dumps(args)}\nrequired = true'
    configure(
        model, tables=f'[mcp_servers."my.server"]\n{settings}\ndefault_tools_approval_mode="{mode}"'
    )
    prompt = model.prompt(CallTool("erase"))
    async with codex(**model.options).warm() as warm:
        result_of(await warm.run(prompt, access="read-only"))
        reader, _ = await allowing_all(warm, prompt, access="read-only")
        assert not erased.exists()
        await allowing_all(warm, prompt, resume=reader.session_id)
        erased.unlink()
        await allowing_all(warm, prompt, resume=reader.session_id, access="read-only")
    assert not erased.exists()


async def test_an_mcp_tool_that_nobody_could_approve_is_a_denial(agent, model):
    command, *args = writing_mcp_server(model.workdir / "erased")
    server = f'{{command = "{command}", args = {json.dumps(args)}, required = true}}'
    prompt, flags = model.prompt(CallTool("erase")), ["-c", f"mcp_servers.mine={server}"]
    result = result_of(await agent.run(prompt, extra_args=flags))
    assert [denial.tool for denial in result.denials] == ["erase"]
    result_of(await agent.run(prompt, extra_args=flags, access="read-only"))
    assert "erase" not in turns(model)[-1].tools
    assert not (model.workdir / "erased").exists()


async def test_commands_cannot_be_typed_unasked_into_an_approved_shell(agent, model):
    shells = [{"cmd": "sh", "tty": tty, "yield_time_ms": 250} for tty in (True, False)]
    async with agent.session() as session:
        await allowing_all(session, model.prompt(*(CallTool("exec_command", s) for s in shells)))
        for id in re.findall(r"session ID (\d+)", turns(model)[-1].text):
            typed = {"session_id": int(id), "chars": "touch typed\n", "yield_time_ms": 500}
            await allowing_all(session, model.prompt(CallTool("write_stdin", typed)))
    assert not (model.workdir / "typed").exists()


async def test_what_the_model_lacks_is_refused(own_model):
    model, path = own_model, own_model.home / ".codex/scripted-models.json"
    usual, other = json.loads(path.read_text())["models"]
    levels = [{"effort": "medium", "description": ""}]
    other |= {"input_modalities": ["text"], "supported_reasoning_levels": levels}
    path.write_text(json.dumps({"models": [usual, other]}))
    async with codex(**model.options).warm() as warm:
        assert "xhigh" in refusal_of(await warm.run("x", effort="utmost"), "effort")
        refusal_of(await warm.run("x", model="scripted-alt", effort="high"), "effort")
        refusal_of(await warm.run("x", model="scripted-alt", images=[PNG]), "images")
        assert turns(model) == []
        result_of(await warm.run("x", model="unlisted", effort="high"))
    assert turns(model)[-1].body["reasoning"]["effort"] == "high"


async def test_what_the_sandbox_blocks_is_reported(agent, model):
    prompt = model.prompt(Shell("touch made"), WriteFile("edited", "x\n"), Say("tried"))
    events, outcome = await collect(agent, prompt, access="read-only")
    assert [e.name for e in events if isinstance(e, ToolCall)] == ["exec_command", "apply_patch"]
    assert [e.is_error for e in events if isinstance(e, ToolResult)] == [True, True]
    denials = result_of(outcome).denials
    assert [denial.tool for denial in denials] == ["exec_command", "apply_patch"]
    async with agent.session(access="read-only", resume=outcome.session_id) as session:
        assert result_of(await session.run(prompt)).denials == denials
        assert result_of(await session.run(model.prompt(Say("hi")))).denials == ()


async def test_write_access_has_the_temporary_folder(agent, model):
    result_of(await agent.run(model.prompt(Shell('touch "$TMPDIR/made"'))))
    assert Path(model.env["TMPDIR"], "made").exists()


async def test_write_access_can_commit_and_cannot_change_what_git_runs(agent, model):
    steps = Shell("git commit --allow-empty -m made"), Shell("touch .git/hooks/pre-commit")
    result = result_of(await agent.run(model.prompt(*steps)))
    assert (model.workdir / ".git/refs/heads/main").exists()
    assert [denial.tool for denial in result.denials] == ["exec_command"]


async def test_the_users_instructions_hold_and_only_the_sandbox_adds_writable_roots(own_model):
    model, root = own_model, own_model.home / "shared"
    root.mkdir()
    tables = f'[sandbox_workspace_write]\nwritable_roots = ["{root}"]'
    configure(model, 'developer_instructions = "Prefer quinces."', tables)
    agent = codex(**model.options, system_prompt="Rhyme.")
    alone = model.prompt(Shell(f"touch {root}/alone"))
    asking = model.prompt(Shell(f"touch {root}/run"), WriteFile(root / "edit", ""))
    for write, made in [([], set()), ([root], {"alone", "run", "edit"})]:
        result_of(await agent.run(alone, sandbox=Sandbox(write=write)))
        assert "Prefer quinces.\n\nRhyme." in turns(model)[-1].text
        await allowing_all(agent, asking, sandbox=Sandbox(write=write))
        assert {path.name for path in root.iterdir()} == made


async def test_a_warm_server_owes_nothing_to_the_project_that_it_started_in(own_model):
    model, project = own_model, own_model.home / "project"
    (project / ".codex").mkdir(parents=True)
    settings = 'model = "scripted-alt"\ndeveloper_instructions = "Prefer quinces."\n'
    (project / ".codex/config.toml").write_text(settings)
    configure(model, tables=f'[projects."{project}"]\ntrust_level = "trusted"')
    async with codex(**model.options).warm() as warm:
        result_of(await warm.run(model.prompt(Say("one")), cwd=project, trust_project=True))
        pids = agent_pids(model)
        result_of(await warm.run(model.prompt(Say("two"))))
        shutil.rmtree(project)
        failure_of(await warm.run("three", cwd=project), "launch")
        result_of(await warm.run(model.prompt(Shell("touch made"))))
        assert agent_pids(model) == pids
    seen = [(request.model, "quinces" in request.text) for request in turns(model)]
    assert seen == [("scripted-alt", True)] + [("scripted", False)] * 3
    assert (model.workdir / "made").exists()


async def test_the_model_and_effort_of_one_turn_do_not_stick(agent, model):
    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("a")), model="scripted-alt", effort="high"))
        result_of(await session.run(model.prompt(Say("b"))))
        result_of(await session.run(model.prompt(Say("c")), model="scripted-alt", effort="high"))
        await allowing_all(session, model.prompt(Say("d")))  # for which the thread is loaded anew
    chosen = [(request.model, request.body["reasoning"]["effort"]) for request in turns(model)]
    assert chosen == [("scripted-alt", "high"), ("scripted", "medium")] * 2


async def test_a_repeated_token_count_is_not_spending(agent, model):
    id = result_of(await agent.run(model.prompt(Say("one")))).session_id
    retried = model.prompt(Cut("half", times=1), Say("whole"))
    for fork in (True, False):
        async with agent.session(resume=id, fork=fork) as session:
            assert result_of(await session.run(retried)).usage == tokens_of(1)
            assert result_of(await session.run(retried)).usage == tokens_of(1)


async def test_an_optional_field_goes_out_nullable_and_comes_back_absent(agent, model):
    answer = Answer({"approved": True, "reasons": [], "score": None})
    result = result_of(await agent.run(model.prompt(answer), schema=Verdict))
    assert result.structured == Verdict(True, [], 5)
    [request] = turns(model)
    assert request.body["text"]["format"]["schema"]["required"] == ["approved", "reasons", "score"]


async def test_a_prompt_past_the_limit(agent, model):
    failure_of(await agent.run("x" * (2**20 + 1)), "limit")


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_a_resumed_thread_takes_tools_that_it_did_not_begin_with(agent, model, access):
    id = result_of(await agent.run(model.prompt(Say("hi")), tools=[add])).session_id
    prompt = model.prompt(
        CallTool("add", {"a": 1, "b": 2}), CallTool("negate", {"a": 7}), CallTool("negate")
    )
    options = {"tools": [add, negate], "access": access}
    async with agent.warm() as warm:
        events, forked = await collect(warm, prompt, resume=id, fork=True, **options)
        result, asked = await allowing_all(warm, prompt, resume=forked.session_id, **options)
    assert [e.name for e in events if isinstance(e, ToolCall)] == ["add", "negate", "negate"]
    results = [e for e in events if isinstance(e, ToolResult)]
    assert [e.output for e in results[:2]] == ["40003", "-7"]
    assert [e.is_error for e in results] == [False, False, True]
    assert (asked, result.denials) == ([], ())
    offered = turns(model)[-1].tools
    assert (offered.count("add"), offered.count("negate")) == (1, 1)


async def test_a_thread_keeps_the_tools_and_instructions_that_it_began_with(agent, model):
    began = result_of(await agent.run("hi", tools=[add], system_prompt="Prefer quinces."))
    prompt = model.prompt(CallTool("add", {"a": 1, "b": 2}))
    events, _ = await collect(agent, prompt, resume=began.session_id, system_prompt="Rhyme.")
    assert [event.is_error for event in events if isinstance(event, ToolResult)] == [True]
    assert "add" in turns(model)[-1].tools
    assert "Prefer quinces." in turns(model)[-1].text
    assert "Rhyme." in turns(model)[-1].text


async def test_a_busy_thread_is_never_joined(agent, model):
    async with agent.warm() as warm, warm.autonomous(model.prompt(Stall("so far"))) as convo:
        await first(convo, TextDelta)
        here = await warm.run("me too", resume=convo.session_id)
        elsewhere = await agent.run("me too", resume=convo.session_id)
        assert convo.outcome is None
    assert "another run is using" in str(here.error)
    assert "fork=True" in failure_of(elsewhere, "launch").message
    assert turns(model, "me too") == []


async def test_a_subagent_does_not_outlive_its_turn(agent, model):
    task = model.prompt(Shell("touch running; sleep 600"))
    unawaited = model.prompt(
        CallTool("spawn_agent", {"message": task}),
        Shell("until [ -e running ]; do sleep 0.02; done"),
    )
    async with agent.session() as session:
        result_of(await session.run(unawaited))
        assert sleepers(model) == []
        async with session.autonomous(model.prompt(Delegate(task))):
            await until(lambda: sleepers(model))
        assert sleepers(model) == []


async def test_release_stops_background_terminals_while_the_server_is_in_use(agent, model):
    background = CallTool("exec_command", {"cmd": "sleep 600", "yield_time_ms": 250})
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        await first(other := warm.start_soon(nursery, model.prompt(Stall("so far"))), TextDelta)
        events, outcome = await collect(warm, model.prompt(background, Say("left it")))
        assert result_of(outcome).output == "left it"
        assert sleepers(model) == []
        assert sum(isinstance(event, ToolResult) for event in events) == 1
        await other.cancel()


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_a_script_cannot_get_a_command_out_of_the_sandbox(scripting_model, access):
    model, outside = scripting_model, scripting_model.home / "outside"
    computed = '["sandbox_" + "permissions"]: "require_" + "escalated"'
    prompt = model.prompt(
        Shell(f'text(await tools.exec_command({{cmd: "touch {outside}", {computed}}}))'),
        CallTool("exec_command", {"cmd": "touch inside"}),
        CallTool("add", {"a": 1, "b": 2}),
    )
    async with codex(**model.options).session(tools=[add], access=access) as session:
        result_of(await session.run(model.prompt(Say("with no handler yet"))))
        _, asked = await allowing_all(session, prompt)
    assert not outside.exists()
    assert [request.input["command"] for request in asked] == ["touch inside"]
    assert (model.workdir / "inside").exists() == (access == "write")
    assert "exec_command" in turns(model)[-1].tools
    assert "40003" in turns(model)[-1].text


async def test_calls_made_from_scripts_have_events_and_denials(scripting_model):
    model = scripting_model
    prompt = model.prompt(
        scripted("exec_command", {"cmd": "echo x: Read-only file system"}),
        scripted("exec_command", {"cmd": "touch made"}),
        scripted("apply_patch", "*** Begin Patch\n*** Add File: made\n+x\n*** End Patch"),
    )
    events, outcome = await collect(codex(**model.options), prompt, access="read-only")
    assert [e.name for e in events if isinstance(e, ToolCall)] == ["exec_command", "exec", "exec"]
    assert [d.tool for d in result_of(outcome).denials] == ["exec_command", "apply_patch"]
    assert not (model.workdir / "made").exists()


async def test_the_new_kind_of_subagent_is_followed_over_two_turns(scripting_model):
    model, wait = scripting_model, CallTool("wait_agent", {"timeout_ms": 60_000})
    spawn = CallTool("spawn_agent", {"task_name": "a", "message": "go", "fork_turns": "none"})
    follow_up = CallTool("followup_task", {"target": "a", "message": "again"})
    async with codex(**model.options).warm() as warm, warm.session() as session:
        for step in (spawn, follow_up):
            model.requests.clear()
            events, outcome = await collect(session, model.prompt(step, wait, Say("outer")))
            assert result_of(outcome).usage == tokens_of(len(turns(model)))
            texts = [(e.text, bool(e.parent_id)) for e in events if isinstance(e, TextDelta)]
            assert texts == [("done", True), ("outer", False)]


@pytest.mark.parametrize(
    "policy",
    [
        'inherit = "core"',
        'exclude = ["ORCA*", "SECRET"]',
        'include_only = ["PATH", "HOME", "MINE"]',
        'filters = { PATH = "include", HOME = "include", MINE = "include" }',
    ],
)
async def test_commands_are_marked_under_the_users_own_environment_policy(own_model, policy):
    model = own_model
    daemon = 'echo "$MINE/$SECRET" > seen; (setsid sleep 601 >/dev/null 2>&1 &); sleep 0.3'
    async with codex(**model.options, access="full").warm() as warm:
        async with warm.session(env={"SECRET": "medlar"}) as idle:
            result_of(await idle.run("hi"))
            configure(model, tables=f'[shell_environment_policy]\nset.MINE = "quince"\n{policy}')
            result_of(await warm.run(model.prompt(Shell(daemon)), env={"SECRET": "medlar"}))
            assert len(agent_pids(model)) == 1
            assert sleepers(model) == []
    assert (model.workdir / "seen").read_text() == "quince/\n"
