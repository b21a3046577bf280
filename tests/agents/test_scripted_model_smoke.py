"""The real CLIs act out the scripted model's steps: four run directly, and three over ACP."""

import base64
import json
import subprocess

import pytest
import trio

from orca_trio import Allow, ThinkingDelta, acp
from orca_trio.testing import (
    Answer,
    Ask,
    CallTool,
    Cut,
    Delegate,
    HttpError,
    ProviderError,
    Say,
    ScriptedModel,
    Shell,
    Stall,
    Think,
    ThinkSilently,
    UsageLimit,
    WriteFile,
)
from tests.support import collect, result_of

pytestmark = pytest.mark.agents

COMMANDS = {
    "claude": "claude -p --permission-mode=acceptEdits --allowedTools=Bash",
    "codex": "codex exec --sandbox=workspace-write",
    "opencode": "opencode run",
    "pi": "pi -p",
}
EVENT_FLAGS = {
    "claude": ["--output-format=stream-json", "--verbose"],
    "codex": ["--json"],
    "opencode": ["--format=json", "--thinking"],
    "pi": ["--mode", "json"],
}
EDIT_AND_RUN = (
    ThinkSilently(0.01),
    Think("pondering"),
    WriteFile("a.txt", "one\n\ntwo\n"),
    Shell("cp a.txt b.txt"),
    Say("la", repeat=3),
)
every_cli = pytest.mark.parametrize("cli", COMMANDS)


async def run(model, cli, prompt, *flags, check=True):
    done = await trio.run_process(
        [*COMMANDS[cli].split(), *flags],
        stdin=prompt.encode(),
        env=model.env,
        cwd=model.workdir,
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert done.returncode == 0 or not check, done.stdout.decode()
    return done.stdout.decode()


def turns(model):
    return [request for request in model.requests if not request.side]


@every_cli
async def test_thinks_edits_runs_and_answers(cli):
    async with ScriptedModel() as model:
        prompt = model.prompt(*EDIT_AND_RUN)
        output = await run(model, cli, prompt, *EVENT_FLAGS[cli])
        assert (model.workdir / "b.txt").read_text() == "one\n\ntwo\n"
        assert "pondering" in output
        assert "lalala" in output
        seen = [(request.model, request.prompt.strip()) for request in turns(model)]
        assert seen == [("scripted", prompt)] * 3


@every_cli
async def test_gets_past_passing_faults(cli):
    async with ScriptedModel() as model:
        prompt = model.prompt(
            HttpError(500, times=1, retry_after=0),
            Shell("echo ran >> log"),
            Cut("half", times=1),
            Say("recovered"),
        )
        assert "recovered" in await run(model, cli, prompt)
        assert (model.workdir / "log").read_text() == "ran\n"
        assert len(turns(model)) == 4


@every_cli
async def test_reports_a_refusal(cli):
    async with ScriptedModel(HttpError(400)) as model:
        assert "scripted 400" in await run(model, cli, "hello", check=False)


@pytest.mark.parametrize(
    ("cli", "step", "own_words"),
    [
        ("claude", UsageLimit(), "hit your 5-hour limit"),
        ("claude", ProviderError("no_credit"), "Credit balance is too low"),
        ("claude", ProviderError("overflow"), "Prompt is too long"),
        ("claude", ProviderError("unknown_model"), "issue with the selected model"),
        ("claude", ProviderError("refusal"), "safeguards flagged"),
        ("codex", UsageLimit(), "hit your usage limit"),
        ("codex", ProviderError("no_credit"), "Quota exceeded"),
        ("codex", ProviderError("overflow"), "ran out of room"),
        ("opencode", ProviderError("overflow"), "ContextOverflowError"),
        ("pi", ProviderError("refusal"), "refused to complete"),
    ],
)
async def test_recognises_a_providers_failure(cli, step, own_words):
    async with ScriptedModel(subscription=True) as model:
        prompt = model.prompt(Shell("true"), step)
        assert own_words in await run(model, cli, prompt, *EVENT_FLAGS[cli], check=False)


@pytest.mark.parametrize(
    ("cli", "flags", "sign"),
    [
        ("claude", ["--model=scripted-alt", "--effort=high"], '"effort": "high"'),
        ("codex", ["-mscripted-alt", "-cmodel_reasoning_effort=high"], '"effort": "high"'),
        ("opencode", ["--model=scripted/scripted-alt", "--variant=high"], '"effort": "high"'),
        (
            "pi",
            ["--model", "scripted/scripted-alt", "--thinking", "high"],
            '"budget_tokens": 16384',
        ),
    ],
)
async def test_has_a_second_model_and_effort(cli, flags, sign):
    async with ScriptedModel(Answer({"n": 1})) as model:
        assert '{"n": 1}' in await run(model, cli, "hello", *flags)
        [request] = turns(model)
        assert request.model == "scripted-alt"
        assert sign in json.dumps(request.body)


@pytest.mark.parametrize("cli", ["claude", "codex", "opencode"])
async def test_delegates(cli):
    async with ScriptedModel() as model:
        model.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"
        child = model.prompt(Shell("touch child"), Say("child reporting"))
        assert "all in" in await run(model, cli, model.prompt(Delegate(child), Say("all in")))
        assert (model.workdir / "child").exists()
        assert "child reporting" in turns(model)[-1].text


@pytest.mark.parametrize(
    ("cli", "flags"),
    [
        ("claude", ["-c"]),
        ("codex", ["resume", "--last", "-"]),
        ("opencode", ["-c"]),
        ("pi", ["-c"]),
    ],
)
async def test_a_resumed_conversation_gets_past_a_stall(cli, flags):
    async with ScriptedModel() as model:
        await run(model, cli, model.prompt(Say("first"), Stall("hm"), Say("third")))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, model, cli, "go on", *flags)
            await model.wait_for_request(lambda request: "go on" in request.prompt)
            nursery.cancel_scope.cancel()
        assert "third" in await run(model, cli, "wake up", *flags)
        assert len(turns(model)) == 3


@pytest.mark.parametrize(
    ("cli", "step"),
    [
        ("claude", CallTool("Read", {"file_path": "dot.png"})),
        ("codex", CallTool("view_image", {"path": "dot.png"})),
        ("opencode", CallTool("read", {"filePath": "dot.png"})),
        ("pi", CallTool("read", {"path": "dot.png"})),
    ],
)
async def test_calls_a_tool_by_name_and_takes_images(cli, step):
    dot = (
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
        "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
    )
    async with ScriptedModel(step) as model:
        (model.workdir / "dot.png").write_bytes(base64.b64decode(dot))
        await run(model, cli, "look")
        assert "iVBORw0KGgo" in json.dumps(turns(model)[-1].body)


async def test_claude_takes_a_structured_answer():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    async with ScriptedModel(Answer({"n": 1})) as model:
        flags = ["--output-format=json", f"--json-schema={json.dumps(schema)}"]
        result = json.loads((await run(model, "claude", "count", *flags)).splitlines()[-1])
        assert result["structured_output"] == {"n": 1}
        assert result["usage"]["cache_read_input_tokens"] == model.USAGE.cache_read
        assert result["total_cost_usd"] > 0


async def test_claude_accepts_a_question():
    async with ScriptedModel(Ask("Which?", ["red", "blue"])) as model:
        flags = [*EVENT_FLAGS["claude"], "--permission-prompt-tool=stdio"]
        await run(model, "claude", "ask", *flags)
        assert "AskUserQuestion" in turns(model)[0].tools
        assert "permission request failed" in turns(model)[-1].text  # valid, with nobody to answer


async def test_codex_accepts_a_question():
    async with ScriptedModel(Ask("Which?", ["red", "blue"])) as model:
        await run(model, "codex", "ask", "-cfeatures.default_mode_request_user_input=true")
        assert '{"answers":{}}' in turns(model)[-1].text


async def test_a_turn_without_tools_is_no_side_request():
    async with ScriptedModel(Say("bare")) as model:
        assert "bare" in await run(model, "claude", "hello", "--tools=")
        assert "bare" in await run(model, "pi", "hello", "--no-tools")


async def test_opencode_installs_and_rewrites_nothing():
    async with ScriptedModel() as model:
        before = [path.read_text() for path in model.config_files]
        await run(model, "opencode", "hello")
        assert [path.read_text() for path in model.config_files] == before
        assert not (model.home / ".npm").exists()


@pytest.mark.parametrize("cli", ["opencode", "pi"])
async def test_speaks_chat_completions_with_repeated_call_ids(cli):
    async with ScriptedModel(chat_completions=True, repeat_call_ids=True) as model:
        output = await run(model, cli, model.prompt(*EDIT_AND_RUN), *EVENT_FLAGS[cli])
        assert (model.workdir / "b.txt").read_text() == "one\n\ntwo\n"
        assert "pondering" in output
        assert "lalala" in output
        assert [request.path for request in turns(model)] == ["/v1/chat/completions"] * 3
        calls = [m["tool_calls"][0] for m in turns(model)[-1].body["messages"] if "tool_calls" in m]
        assert [call["id"] for call in calls] == ["call_0", "call_0"]


async def allow(request):
    return Allow()


def over_acp(cli, model):
    # Qwen Code would otherwise ask the model, and not the handler, whether a tool call is safe.
    flags = ["--approval-mode=default"] if cli == "qwen" else []
    return acp(command=[cli, "--acp", *flags], on_approval=allow, **model.options)


def marked(*clis):
    return [pytest.param(cli, marks=getattr(pytest.mark, cli)) for cli in clis]


@pytest.mark.parametrize("cli", marked("gemini", "copilot", "qwen"))
async def test_an_acp_agent_thinks_edits_runs_and_answers(cli, model):
    prompt = model.prompt(*EDIT_AND_RUN, CallTool("glob", {"pattern": "b.*"}), Say("found"))
    (folder := model.workdir / "a folder").mkdir()
    async with over_acp(cli, model).session(cwd=folder) as session:
        events, outcome = await collect(session, prompt)
        assert (folder / "b.txt").read_text() == "one\n\ntwo\n"
        assert "pondering" in "".join(e.text for e in events if isinstance(e, ThinkingDelta))
        assert result_of(outcome).output == "lalala"
        assert [(each.model, each.prompt) for each in turns(model)] == [("scripted", prompt)] * 3
        assert result_of(await session.run("go on")).output == "found"
        before, after = (request.text.count("b.txt") for request in turns(model)[-2:])
        assert after > before


@pytest.mark.parametrize("cli", marked("copilot", "qwen"))
async def test_an_acp_agent_delegates(cli, model):
    child = model.prompt(Shell("touch child"), Say("child reporting"))
    outcome = await over_acp(cli, model).run(model.prompt(Delegate(child), Say("all in")))
    assert result_of(outcome).output.endswith("all in")
    assert (model.workdir / "child").exists()
    assert "child reporting" in turns(model)[-1].text


@pytest.mark.qwen
async def test_qwen_asks_a_question(model):
    async def choose(question):
        return question.options[-1]

    prompt = model.prompt(Ask("Which?", ["red", "blue"]))
    async with over_acp("qwen", model).interactive(prompt, on_question=choose) as convo:
        result_of(await convo.await_result())
    assert "**: blue" in turns(model)[-1].text
