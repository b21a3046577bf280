"""`acp()` on Gemini CLI, Copilot CLI and Qwen Code, and the table of them in docs/acp.md.

These agents are slow to start, so each test does all that it can in one session.
"""

import re
from pathlib import Path

import pytest
import trio

from orca_trio import (
    Deny,
    Limits,
    Notice,
    Retrying,
    Success,
    TextDelta,
    ToolCall,
    ToolResult,
    acp,
    retry,
)
from orca_trio.testing import (
    Ask,
    CallTool,
    Cut,
    Delegate,
    HttpError,
    ProviderError,
    Say,
    ScriptedModel,
    Shell,
    UsageLimit,
    WriteFile,
)
from tests.agents.helpers import (
    AWAIT_GO,
    LONG_COMMAND,
    PNG,
    refusal_of,
    sleepers,
    tokens_of,
    tool_is_running,
    turns,
)
from tests.agents.test_mcp import EXPANDABLE, small_server
from tests.mcp_servers import TOKEN, http_server
from tests.support import collect, failure_of, is_alive, result_of, until

pytestmark = pytest.mark.agents

TITLES = {"gemini": "Gemini CLI", "copilot": "Copilot CLI", "qwen": "Qwen Code"}
MCP_TOOL = {"gemini": "mcp_{}_lookup", "copilot": "{}-lookup", "qwen": "mcp__{}__lookup"}


@pytest.fixture(params=[pytest.param(each, marks=getattr(pytest.mark, each)) for each in TITLES])
def cli(request):
    return request.param


def backend(cli, model, access="full", **options):
    # Qwen Code would otherwise ask the model, and not us, whether a tool call is safe.
    flags = ["--approval-mode=default"] if cli == "qwen" else []
    return acp(command=[cli, "--acp", *flags], **model.options, access=access, **options)


def documented(cli):
    """The agent's column of the table, without the remarks that follow a Yes or a No."""
    page = (Path(__file__).parents[2] / "docs/acp.md").read_text()
    section = page.partition("## The agents")[2].partition("\n## ")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    column = header.index(TITLES[cli])
    cells = {row[0].replace("`", ""): row[column] for row in rows}
    return {name: re.sub(r"^(Yes|No),.*|`", r"\1", cell) for name, cell in cells.items()}


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def yes_if(condition):
    return "Yes" if condition else "No"


def honoured(outcome, option):
    if not isinstance(outcome, Success):
        refusal_of(outcome, option)
    return yes_if(isinstance(outcome, Success))


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_the_table_in_the_docs_is_true(cli, model, tmp_path):
    agent = backend(cli, model, tools=[add], trust_project=True)
    seen = {"command": f'["{cli}", "--acp"]'}
    async with agent.warm() as warm:
        async with warm.session() as session:
            seen |= await python_tools(session, model)
            seen |= await commands_and_edits(session, model)
            seen |= await refusals(session, model)
            seen |= await questions(session, model)
            seen |= await subagents(session, model)
            seen["images"] = honoured(await session.run("look", images=[PNG]), "images")
            assert "iVBORw0KGgo" in str(turns(model)[-1].body)
        for option in ("resume", "fork"):
            prompt = model.prompt(Say("again"))
            outcome = await warm.run(prompt, resume=session.id, fork=option == "fork")
            seen[option] = honoured(outcome, option)
            if isinstance(outcome, Success):
                assert (outcome.result.output, outcome.usage) == ("again", tokens_of(1))
                assert "look" in turns(model)[-1].text
    seen["model"] = honoured(await agent.run("hello", model="scripted-alt"), "model")
    assert (turns(model)[-1].model == "scripted-alt") == (seen["model"] == "Yes")
    seen["system_prompt"] = honoured(await agent.run("hi", system_prompt="x"), "system_prompt")
    seen |= await mcp_servers(cli, model, tmp_path)
    assert seen == documented(cli)


async def mcp_servers(cli, model, folder):
    agent, seen = backend(cli, model, access=None, trust_project=True), {}
    docs = small_server(folder / "docs.log", delay=1, args=EXPANDABLE)
    async with http_server(folder / "wiki.log") as wiki:
        servers = {"my-docs": docs.entry, "wiki": wiki.entry}
        steps = {name: CallTool(MCP_TOOL[cli].format(name), {"word": name}) for name in servers}
        prompt = model.prompt(*steps.values(), Say("found"))
        events, outcome = await collect(agent, prompt, mcp_servers=servers)
        if honoured(outcome, "mcp_servers") == "No":
            prompt = model.prompt(steps["wiki"], Say("found"))
            events, outcome = await collect(agent, prompt, mcp_servers={"wiki": wiki.entry})
        assert (result_of(outcome).output, outcome.result.denials) == ("found", ())
        assert of_type(events, ToolCall)[-1].kind == "mcp"
        seen["mcp_servers with a url"] = yes_if(wiki.calls == [("wiki", TOKEN)])
        seen["mcp_servers with a command"] = yes_if(docs.calls == [("my-docs", TOKEN)])
        assert not any(map(is_alive, docs.pids))

        odd = {"wiki": {**wiki.entry, "headers": {"Authorization": "Bearer $HOME"}}}
        outcome = await agent.run(model.prompt(steps["wiki"]), mcp_servers=odd)
        if isinstance(outcome, Success):
            assert wiki.calls[-1] == ("wiki", "$HOME")
    return seen | {"A $ in a server's env or headers": honoured(outcome, "mcp_servers")}


async def python_tools(session, model):
    prompt = model.prompt(CallTool("add", {"a": 40, "b": 2}), Say("added"))
    events, outcome = await collect(session, prompt, on_approval=lambda request: Deny("no"))
    call, result = of_type(events, ToolCall)[-1], of_type(events, ToolResult)[-1]
    assert (call.name, call.kind, call.input) == ("add", "python", {"a": 40, "b": 2})
    assert (result.is_error, result.output[-2:]) == (False, "42")
    assert (result_of(outcome).output, outcome.usage) == ("added", tokens_of(len(turns(model))))
    return {"tools": "Yes"}


async def commands_and_edits(session, model):
    steps = Shell("touch ran; exit 3"), WriteFile("made", "x"), Say("Error: none")
    events, outcome = await collect(session, model.prompt(*steps))
    assert (result_of(outcome).output, outcome.usage) == ("Error: none", tokens_of(3))
    assert [event.text for event in of_type(events, TextDelta)] == ["Error: none"]
    assert {path.name for path in model.workdir.iterdir()} == {".git", "ran", "made"}
    shell, edit = of_type(events, ToolCall)
    assert (shell.kind, shell.command) == ("shell", "touch ran; exit 3")
    assert (edit.kind, edit.paths) == ("edit", (model.workdir / "made",))
    assert "made" in str(edit.input)
    return {
        "Name of the shell tool": shell.name,
        "Name of the tool that writes": edit.name,
        "A command that exits with 3 has is_error": yes_if(of_type(events, ToolResult)[0].is_error),
    }


async def refusals(session, model):
    prompt = model.prompt(Shell("touch refused"), Say("without it"))
    outcome = await session.run(prompt, on_approval=lambda request: Deny("no"))
    assert not (model.workdir / "refused").exists()
    if isinstance(outcome, Success):
        assert (outcome.result.output, len(outcome.result.denials)) == ("without it", 1)
    else:
        assert "refused" in failure_of(outcome, "model").message
    return {"Carries on after a refusal": yes_if(isinstance(outcome, Success))}


async def questions(session, model):
    async def answer(question):
        asked.append((question.text, question.options))
        return "Blue"

    asked = []
    prompt = model.prompt(Ask("Which?", ["red", "blue"]), Say("chosen"))
    async with session.interactive(prompt, on_question=answer) as convo:
        result_of(await convo.await_result())
    if asked:
        assert asked == [("Which?", ("red", "blue"))]
        assert "**: blue" in turns(model)[-1].text
    return {"on_question": yes_if(asked)}


async def subagents(session, model):
    before = len(turns(model))
    child = model.prompt(Shell("touch child"), Say("child reporting"))
    events, outcome = await collect(session, model.prompt(Delegate(child), Say("all in")))
    assert result_of(outcome).output == "all in"
    assert outcome.usage == tokens_of(len(turns(model)) - before)
    [task] = [call for call in of_type(events, ToolCall) if call.kind == "agent"]
    if delegates := (model.workdir / "child").exists():
        inner = [
            e for e in events if isinstance(e, ToolCall | TextDelta) and e.parent_id == task.id
        ]
        assert (inner[0].command, inner[1].text) == ("touch child", "child reporting")
    else:
        assert [denial.tool for denial in outcome.result.denials] == [task.name]
    return {"Subagents": yes_if(delegates)}


async def test_default_access_edits_in_cwd_and_is_refused_the_rest(cli, model):
    async with backend(cli, model, access=None).session() as session:
        assert result_of(await session.run(model.prompt(WriteFile("made", "x")))).denials == ()
        for step in (WriteFile(model.home / "outside", "x"), Shell("touch ran")):
            await session.run(model.prompt(step))
    assert not (model.home / "outside").exists()
    assert {path.name for path in model.workdir.iterdir()} == {".git", "made"}


async def test_a_providers_failure_is_a_failure_of_its_kind(cli, model, slow_clock):
    # Qwen Code passes on no code, and without one its provider's words are those of any quota.
    no_credit = ("rate_limited", True) if cli == "qwen" else ("auth", False)
    expected = [
        (HttpError(401), ("auth", False)),
        (ProviderError("no_credit"), no_credit),
        (ProviderError("unknown_model"), ("model", False)),
        (UsageLimit(7200), ("rate_limited", True)),
        (ProviderError("missing_tool_call"), ("model", True)),
        (Cut("half"), ("model", True)),
        (ProviderError("refusal"), ("model", cli == "qwen")),
        (ProviderError("overflow"), ("limit", False)),
    ]
    async with backend(cli, model, limits=Limits(retries=1)).session() as session:
        errors = {}
        for step, _ in expected:
            outcome = await session.run(model.prompt(Shell("true"), step))
            errors[step] = outcome.error
            assert outcome.usage.total >= ScriptedModel.USAGE.total, step
    assert [(step, (error.kind, error.retryable)) for step, error in errors.items()] == expected
    assert errors[HttpError(401)].status == 401
    assert errors[UsageLimit(7200)].retry_after == pytest.approx(7200, rel=0.3)


async def test_a_session_survives_a_cut_stream_and_a_cancel(cli, slow_clock):
    async with ScriptedModel(repeat_call_ids=True) as model:
        async with retry(backend(cli, model)).session() as session:
            steps = Shell("echo a >> log"), Shell("echo b >> log"), Cut("half", times=1), Say("all")
            events, outcome = await collect(session, model.prompt(*steps))
            answer = "halfall" if cli == "qwen" else "all"  # Qwen Code has the model carry on
            assert (result_of(outcome).output, outcome.usage.total) == (answer, tokens_of(3).total)
            assert (model.workdir / "log").read_text() == "a\nb\n"
            assert len({call.id for call in of_type(events, ToolCall)}) == 2
            [repeat] = of_type(events, Retrying)
            void = {repeat.message_id} - {None}
            standing = [e.text for e in of_type(events, TextDelta) if e.message_id not in void]
            assert "".join(standing) == answer

            async with session.autonomous(model.prompt(LONG_COMMAND)) as convo:
                await tool_is_running(model)
                await convo.cancel("enough")
            assert convo.outcome.reason == "enough"
            assert convo.usage.total == ScriptedModel.USAGE.total
            assert "sleep 600" not in sleepers(model)
            assert result_of(await session.run(model.prompt(Say("next")))).output == "next"


@pytest.mark.gemini
async def test_gemini_is_refused_tools_in_a_folder_that_it_does_not_trust(model):
    outcome = await backend("gemini", model).run("hello", tools=[add])
    assert "trust_project=True" in refusal_of(outcome, "tools")
    assert turns(model) == []


@pytest.mark.gemini
async def test_gemini_is_refused_servers_there_too(model, tmp_path):
    docs = small_server(tmp_path / "docs.log")
    outcome = await backend("gemini", model).run("hello", mcp_servers={"docs": docs.entry})
    assert "trust_project=True" in refusal_of(outcome, "mcp_servers")
    assert (turns(model), docs.pids) == ([], [])


@pytest.mark.qwen
async def test_qwen_does_no_work_after_the_outcome(model):
    job = {"command": f"{AWAIT_GO}; touch finished", "is_background": True}
    child = model.prompt(Shell(f"touch running; {AWAIT_GO}"), Shell("touch late"))
    task = {"description": "Later", "prompt": child, "run_in_background": True}
    wait = Shell("until [ -e running ]; do sleep 0.02; done")
    steps = CallTool("run_shell_command", job), CallTool("agent", task), wait, Say("started")
    agent = acp(command=["qwen", "--acp", "--approval-mode=yolo"], **model.options)
    async with agent.session() as session:
        events, outcome = await collect(session, model.prompt(*steps))
        assert result_of(outcome).output == "started"
        assert any("was stopped" in notice.message for notice in of_type(events, Notice))
        before = len(model.requests)
        (model.workdir / "go").touch()
        await until((model.workdir / "finished").exists)
        with trio.move_on_after(2):  # only time can show that nothing comes
            await model.wait_for_request(lambda request: len(model.requests) > before)
        assert len(model.requests) == before
        assert result_of(await session.run(model.prompt(Say("next")))).output == "next"
    assert not (model.workdir / "late").exists()
