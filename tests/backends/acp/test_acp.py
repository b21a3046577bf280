"""The ACP backend, against a strict fake agent."""

import ast
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import trio
import trio.testing

import orca_trio
import orca_trio.adapter
from orca_trio import (
    Allow,
    ApprovalRequest,
    Cancelled,
    Denial,
    Deny,
    Limits,
    Notice,
    Question,
    Sandbox,
    Started,
    TextDelta,
    ThinkingDelta,
    Timeouts,
    ToolCall,
    ToolResult,
    UnsupportedFeature,
    Usage,
    acp,
    retry,
)
from orca_trio.testing import check_backend
from tests.agents.helpers import PNG, refusal_of
from tests.support import collect, failure_of, first, is_alive, result_of, until

EVERYTHING = {
    "promptCapabilities": {"image": True},
    "sessionCapabilities": {"resume": {}, "fork": {}, "close": {}},
}
REPORT = ["report"]


def fake(*script, capabilities=EVERYTHING, **config):
    settings = json.dumps({"script": script, "capabilities": capabilities, **config})
    return acp(command=[sys.executable, "-IS", Path(__file__).with_name("fake_agent.py"), settings])


def scripted(*script):
    return json.dumps(script)


def ending(reason="end_turn", **fields):
    return ["respond", {"result": {"stopReason": reason, **fields}}]


def error(message, code=-32603):
    return ["respond", {"error": {"code": code, "message": message}}]


def permission(*kinds):
    call = {
        "toolCallId": "c",
        "title": "sh",
        "kind": "execute",
        "rawInput": {"command": ["rm", "a b"]},
    }
    kinds = kinds or ("allow_always", "reject_always", "allow_once", "reject_once")
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    return ["request", "session/request_permission", {"toolCall": call, "options": options}]


def question(*labels, marked=True):
    """A question in the form that Qwen Code gives it."""
    text = "\n- ".join(["Drop the table?", *labels]) + "\n\nTo reply in chat, cancel this request."
    call = {
        "toolCallId": "q",
        "title": "Ask user 1 question",
        "kind": "think",
        "content": [{"type": "content", "content": {"type": "text", "text": text}}],
        "_meta": {"qwenInteractionKind": "user_question"} if marked else {},
    }
    options = [{"optionId": f"is:{each}", "name": each, "kind": "allow_once"} for each in labels]
    options.append({"optionId": "cancel", "name": "Cancel", "kind": "reject_once"})
    return ["request", "session/request_permission", {"toolCall": call, "options": options}]


def option_chosen(outcome):
    return json.loads(result_of(outcome).output)["outcome"]["optionId"]


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


async def report(backend, prompt="go", **options):
    return json.loads(result_of(await backend.run(prompt, **options)).output)


async def test_it_keeps_the_contract():
    def make_backend(scenario):
        say = ["say", scenario.text]
        scripts = {
            "answer": [say],
            "tool": [["shell", scenario.command], say],
            "fail": [error("Internal error")],
            "stall": [say, ["stall"]],
        }
        return nullcontext(fake(*scripts[scenario.kind]))

    await check_backend(make_backend)


def test_it_imports_only_public_names():
    for path in Path(sys.modules[acp.__module__].__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("orca_trio") for each in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.level > 1:
                assert (node.level, node.module) == (3, "adapter"), path
                assert {each.name for each in node.names} <= {*orca_trio.adapter.__all__}, path
            elif isinstance(node, ast.ImportFrom):
                assert not (node.module or "").startswith("orca_trio"), path
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert ast.unparse(node.value) in ("self", "super()"), (path, node.attr)


def test_the_command_is_required():
    with pytest.raises(TypeError, match="command="):
        acp()


async def test_a_call_is_reported_once_its_input_is_whole_and_the_answer_is_the_last_text():
    call = {"toolCallId": "c"}
    events, outcome = await collect(
        fake(
            ["update", "agent_thought_chunk", {"content": {"type": "text", "text": "hm"}}],
            ["say", "first"],
            ["update", "tool_call", {**call, "title": "read", "rawInput": {}}],
            ["update", "tool_call_update", {**call, "title": "a.txt", "rawInput": {"path": "a"}}],
            ["update", "tool_call_update", {**call, "status": "failed", "rawOutput": "no file"}],
            ["update", "something_new", {}],
            ["say", "la"],
            ["say", "st"],
        ),
        "go",
    )
    assert events[1:] == [
        ThinkingDelta("hm"),
        TextDelta("first"),
        ToolCall("c", "read", {"path": "a"}),
        ToolResult("c", "no file", True),
        TextDelta("la"),
        TextDelta("st"),
    ]
    assert (result_of(outcome).output, outcome.usage) == ("last", None)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([["say", "x"], ending("max_tokens")], "limit"),
        ([["say", "x"], ending("max_turn_requests")], "limit"),
        ([["say", "x"], ending("refusal")], "model"),
        ([["say", "x"], ending("cancelled")], "protocol"),
        ([["say", "x"], ending(None)], "protocol"),
        ([], "protocol"),
        ([["update", "tool_call", {"toolCallId": "c", "status": "failed"}]], "model"),
        ([["update", "tool_call", {"toolCallId": "c", "status": "in_progress"}]], "model"),
        ([error("please", -32000)], "auth"),
        ([error("Rate limit reached")], "rate_limited"),
        ([["say", "x"], ["exit", 0]], "crashed"),
    ],
)
async def test_only_a_real_end_is_a_success(script, kind):
    failure_of(await fake(*script).run("go"), kind)


@pytest.mark.parametrize(
    ("method", "code", "options", "kind"),
    [
        ("initialize", -32603, {}, "launch"),
        ("session/new", -32000, {}, "auth"),
        ("session/resume", -32002, {"resume": "gone"}, "session_not_found"),
    ],
)
async def test_a_refused_set_up_says_why(method, code, options, kind):
    agent = fake(refuse={method: {"code": code, "message": "no way"}})
    assert "no way" in failure_of(await agent.run("go", **options), kind).message


async def test_another_protocol_version_is_refused():
    assert "version 2" in failure_of(await fake(version=2).run("go"), "protocol").message


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("access", {"access": "read-only"}),
        ("system_prompt", {"system_prompt": "be brief"}),
        ("tools", {"tools": [double]}),
        ("limits", {"limits": Limits(requests=3)}),
        ("images", {"images": [PNG]}),
        ("resume", {"resume": "s"}),
        ("fork", {"resume": "s", "fork": True}),
        ("effort", {"effort": "high"}),
        ("sandbox", {"sandbox": Sandbox()}),
        ("sandbox", {"sandbox": True}),
    ],
)
async def test_what_cannot_be_promised_is_refused(feature, options):
    async with fake(REPORT, capabilities={}).interactive("go", **options) as convo:
        outcome = await convo.await_result()
    assert isinstance(outcome.error, UnsupportedFeature)
    assert outcome.error.feature == feature


async def test_options_that_ask_for_no_protection_are_accepted():
    outcome = await fake(["say", "hi"]).run("go", sandbox=False, trust_project=True)
    assert result_of(outcome).output == "hi"


async def test_model_images_resume_and_fork_reach_the_agent():
    async with fake(REPORT).warm() as agent:
        seen = await report(agent, model="large", images=[PNG])
        assert (seen["model"], seen["prompt"][1]["mimeType"]) == ("large", "image/png")
        assert (await report(agent, resume="old"))["history"] == ["resumed", "go"]
        forked = result_of(await agent.run("go", resume="old", fork=True))
        assert forked.session_id != "old"
        assert json.loads(forked.output)["history"] == ["forked", "go"]
        assert "small, large" in failure_of(await agent.run("go", model="huge"), "model").message


async def test_the_history_of_a_loaded_session_is_not_this_runs_text():
    agent = fake(["say", "new"], capabilities={"loadSession": True})
    events, outcome = await collect(agent, "go", resume="old")
    assert (events[1:], outcome.session_id) == ([TextDelta("new")], "old")


@pytest.mark.parametrize(("capabilities", "reused"), [(EVERYTHING, True), ({}, False)])
async def test_a_process_is_reused_only_if_it_can_close_a_session(capabilities, reused):
    async with fake(REPORT, capabilities=capabilities).warm() as agent:
        one, two = await report(agent, "one"), await report(agent, "two")
        assert (two["history"], one["pid"] == two["pid"]) == (["two"], reused)
        assert is_alive(one["pid"]) == reused
    assert not is_alive(two["pid"])


async def test_a_session_goes_on_after_a_cancel_that_the_agent_first_lost():
    async with fake(REPORT, capabilities={}).session() as session:
        before = await report(session, "one")
        async with session.autonomous(scripted(["say", "x"], ["stall", 1])) as convo:
            await first(convo, TextDelta)
            await convo.cancel("enough")
        after = await report(session, "three")
    assert convo.outcome == Cancelled("enough")
    assert (after["pid"], after["history"][::2]) == (before["pid"], ["one", "three"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can prove it")
async def test_a_session_resumes_elsewhere_if_its_agent_dies_with_the_prompt_unread():
    async with fake(REPORT).session() as session:
        before = await report(session, scripted(REPORT, ["go_deaf"]))
        after = await report(session, "two")
        failure_of(await session.run(scripted(["exit", 3])), "crashed")
    assert (after["pid"] != before["pid"], after["history"]) == (True, ["resumed", "two"])


async def test_a_later_turn_starts_though_the_agent_says_nothing():
    async with fake(REPORT).session() as session:
        await report(session)
        async with session.autonomous(scripted(["stall"])) as convo:
            assert await first(convo, Started) == Started(session.id)


async def test_a_process_whose_session_was_half_set_up_is_replaced():
    async with fake(REPORT, refuse={"session/fork": {"code": 1, "message": "no"}}).warm() as agent:
        before = await report(agent)
        failure_of(await agent.run("go", resume="old", fork=True), "session_not_found")
        assert (await report(agent))["pid"] != before["pid"]


async def test_one_runs_line_limit_does_not_stay_on_a_warm_process():
    async with fake(REPORT).warm() as agent:
        small = await agent.run(scripted(["say", "x"]), limits=Limits(line_bytes=500))
        large = await agent.run(scripted(["say", "x" * 5000]))
    assert result_of(small).session_id.split("-")[1] == result_of(large).session_id.split("-")[1]


async def test_a_schema_is_asked_for_in_words_and_repaired_once():
    outcome = await fake(REPORT, capabilities={}).run("go", schema={"required": ["missing"]})
    asked, repair = json.loads(outcome.error.raw)["history"]
    assert asked.startswith("go\n\n")
    assert [text.count("JSON Schema") for text in (asked, repair)] == [1, 1]
    assert result_of(await fake(["say", "[1]"]).run("go", schema=list[int])).structured == [1]


@pytest.mark.parametrize("prompt", ["/docs/x is broken", " \n/init"])
async def test_a_prompt_is_never_a_slash_command(prompt):
    assert (await report(fake(REPORT), prompt))["history"] == [f"\u200b{prompt}"]


async def test_opencodes_port_gets_a_password_and_its_subagents_are_off():
    agent, own = fake(REPORT), {"OPENCODE_PERMISSION": '{"task": "allow"}'}
    rules = {"OPENCODE_SERVER_PASSWORD": "", "OPENCODE_PERMISSION": '{"*": "ask"}'}
    one, two = [(await report(agent, env=env, inherit_env=False))["env"] for env in (rules, own)]
    assert len(one["OPENCODE_SERVER_PASSWORD"]) > 20
    assert one["OPENCODE_SERVER_PASSWORD"] != two["OPENCODE_SERVER_PASSWORD"]
    assert one["OPENCODE_PERMISSION"] == '{"*": "ask", "task": "deny"}'
    assert two["OPENCODE_PERMISSION"] == own["OPENCODE_PERMISSION"]


@pytest.mark.parametrize(
    ("decision", "chosen"), [(Allow(), "allow_once"), (Deny("no"), "reject_once")]
)
async def test_a_permission_request_goes_to_the_handler(decision, chosen):
    asked = []

    async def decide(request):
        asked.append(request)
        return decision

    async with fake(permission()).interactive("go", on_approval=decide, access="full") as convo:
        result = result_of(await convo.await_result())
    assert asked == [ApprovalRequest("sh", {"command": "rm 'a b'"})]
    assert json.loads(result.output)["outcome"] == {"outcome": "selected", "optionId": chosen}
    assert result.denials == ((Denial("sh", "no"),) if decision == Deny("no") else ())


async def test_calls_and_requests_say_what_they_do(tmp_path):
    def policy(request):
        asked.append(request)
        return Allow()

    asked, here = [], [{"path": str(tmp_path)}]
    (tmp_path / "alias").symlink_to("tests")
    reports = [
        {"kind": "execute", "rawInput": {"command": "git push"}, "locations": here},
        {"kind": "edit", "content": [{"type": "diff", "path": f"{tmp_path}/alias/a"}]},
        {"kind": "move", "locations": [{"path": "a"}, {"path": "b"}], "rawInput": {"path": "a"}},
        {"kind": "read", "rawInput": {"filePath": "/elsewhere"}, "locations": [3, {"path": 4}]},
        {"kind": "fetch", "rawInput": {"path": "/index.html"}},
        {"kind": ["new"]},
    ]
    calls = [{"toolCallId": f"c{n}", **each} for n, each in enumerate(reports)]
    script = [["request", "session/request_permission", {"toolCall": call}] for call in calls]
    events, _ = await collect(fake(*script), "go", cwd=tmp_path, on_approval=policy)
    expected = [
        ("c0", "shell", "git push", ()),
        ("c1", "edit", None, (tmp_path / "alias/a",)),
        ("c2", "edit", None, (tmp_path / "a", tmp_path / "b")),
        ("c3", "read", None, (Path("/elsewhere"),)),
        ("c4", "web", None, ()),
        ("c5", "other", None, ()),
    ]
    shown = [event for event in events if isinstance(event, ToolCall)]
    assert [(call.id, call.kind, call.command, call.paths) for call in shown] == expected
    expected[1] = ("c1", "edit", None, (tmp_path / "tests/a",))
    assert [(each.call_id, each.kind, each.command, each.paths) for each in asked] == expected


@pytest.mark.parametrize(
    ("call", "chosen"),
    [
        ({"kind": "execute"}, "reject_once"),
        ({"kind": "edit"}, "reject_once"),
        ({"kind": "edit", "locations": [{"path": "src/a"}]}, "allow_once"),
        ({"kind": "read", "locations": [{"path": "../a"}]}, "reject_once"),
        ({"kind": "edit", "locations": [{"path": "a"}, {"path": "../a"}]}, "reject_once"),
        ({"kind": "delete", "rawInput": {"path": "link/a"}}, "reject_once"),
        ({"kind": "switch_mode"}, "reject_once"),
    ],
)
async def test_default_access_allows_only_what_is_known_to_stay_in_cwd(tmp_path, call, chosen):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    asks = permission()
    asks[2]["toolCall"] |= call
    async with fake(asks).warm() as agent:
        outcome = await agent.run("go", cwd=tmp_path)
        assert option_chosen(outcome) == chosen
        assert len(outcome.result.denials) == (chosen == "reject_once")
        assert option_chosen(await agent.run("go", cwd=tmp_path, access="full")) == "allow_once"


async def test_nothing_is_allowed_for_always():
    async with fake().warm() as agent:
        events, outcome = await collect(agent, scripted(permission("allow_always")), access="full")
        assert "cancelled" in result_of(outcome).output
        assert any(isinstance(event, Notice) for event in events)


@pytest.mark.parametrize(
    ("said", "chosen"), [("No", "is:No"), (" no\n", "is:No"), ("Only the old rows", "cancel")]
)
async def test_a_question_goes_to_its_handler_and_only_an_offered_answer_is_chosen(said, chosen):
    asked = []

    async def answer(question):
        asked.append(question)
        return said

    async with fake(question("Yes", "No")).interactive("go", on_question=answer) as convo:
        notices = [event async for event in convo.events() if isinstance(event, Notice)]
    assert asked == [Question("Drop the table?", ["Yes", "No"])]
    assert option_chosen(convo.outcome) == chosen
    assert len(notices) == (chosen == "cancel")


async def test_neither_full_access_nor_an_approval_answers_a_question():
    async def allow(request):
        return Allow()

    async with fake().warm() as agent:
        for asks in (question("Yes"), question("Yes", "No", marked=False), question()):
            events, outcome = await collect(agent, scripted(asks), access="full")
            assert option_chosen(outcome) == "cancel"
            assert any(isinstance(event, Notice) and "Drop" in event.message for event in events)
            async with agent.interactive(scripted(asks), on_approval=allow) as convo:
                assert option_chosen(await convo.await_result()) == "cancel"


async def test_two_ways_to_allow_a_command_are_no_question():
    outcome = await fake(permission("allow_once", "allow_once")).run("go", access="full")
    assert option_chosen(outcome) == "allow_once"


async def test_a_request_that_is_open_at_a_cancel_is_answered_as_cancelled():
    waiting = trio.Event()

    async def wait(request):
        waiting.set()
        await trio.sleep_forever()

    async with fake(permission()).interactive("go", on_approval=wait) as convo:
        await waiting.wait()
        await convo.cancel()
    assert convo.outcome == Cancelled()
    assert "cancelled" in (await first(convo, TextDelta)).text


async def test_a_request_for_what_we_never_offered_is_rejected():
    assert (await report(fake(["request", "fs/read_text_file", {"path": "/a"}])))["code"] == -32601


@pytest.mark.parametrize(
    "counts",
    [
        {"input": 60, "output": 7, "thought": 3, "total": 110},
        {"input": 60, "output": 10, "thought": 3, "total": 110},
        {"input": 100, "output": 10, "thought": 3, "total": 110},
        {"input": 100, "output": 7, "thought": 3, "total": 110},
    ],
)
async def test_usage_is_disjoint_and_for_this_turn_alone(counts):
    usage = {f"{name}Tokens": n for name, n in {**counts, "cachedRead": 40}.items()}

    def costing(total):
        cost = ["update", "usage_update", {"cost": {"amount": total, "currency": "USD"}}]
        return scripted(["say", "x"], cost, ending(usage=usage))

    async with fake().session() as session:
        assert (await session.run(costing(0.5))).usage == Usage(60, 10, 40, 0, 0.5)
        assert (await session.run(costing(0.75))).usage.cost_usd == 0.25
    assert (await fake().run(costing(9), resume="old")).usage.cost_usd is None


async def test_a_system_prompt_is_appended_but_cannot_go_to_a_fork():
    offers = {"sessionCapabilities": {"systemPrompt": {}, "resume": {}, "fork": {}}}
    agent = fake(REPORT, capabilities=offers)
    seen = await report(agent, system_prompt="be brief", resume="old")
    assert seen["system"] == {"mode": "append", "content": [{"type": "text", "text": "be brief"}]}
    refusal_of(await agent.run("go", system_prompt="x", resume="old", fork=True), "system_prompt")


async def test_tools_that_the_agent_never_fetches_bring_a_notice():
    agent = fake(REPORT, capabilities={"mcpCapabilities": {"http": True}})
    events, outcome = await collect(agent, "go", tools=[double])
    [server] = json.loads(result_of(outcome).output)["servers"]
    assert server["url"].startswith("http://127.0.0.1:")
    assert "never asked for the run's tools" in events[-1].message


async def test_calls_of_tools_go_past_a_proxy():
    agent = fake(REPORT, capabilities={"mcpCapabilities": {"http": True}})
    env = {"HTTP_PROXY": "http://proxy.invalid", "NO_PROXY": "intranet"}
    seen = await report(agent, tools=[double], env=env, inherit_env=False)
    assert seen["env"]["NO_PROXY"] == "intranet,127.0.0.1"


async def test_an_agent_that_speaks_after_the_outcome_is_cancelled(tmp_path):
    stopped = tmp_path / "stopped"
    async with fake(REPORT, stopped=str(stopped)).session() as session:
        seen = await report(session, scripted(REPORT, ["wake_later"]))
        await until(stopped.exists)
        assert (await report(session))["pid"] == seen["pid"]
    assert seen["env"]["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] == "1"


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: retry(agent, attempts=1)])
async def test_ten_minutes_of_silence_pass_but_a_dead_stream_ends(clock, wrap):
    async with wrap(fake(["say", "x"], ["stall"])).autonomous("go") as convo:
        await first(convo, TextDelta)
        clock.jump(660)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert convo.outcome is None
        clock.jump(Timeouts().idle)
        assert "900 s" in failure_of(await convo.await_result(), "timeout").message


COLOURS = {"type": "string", "oneOf": [{"const": "r", "title": "Red"}, {"const": "b"}]}


@pytest.mark.parametrize(
    ("fields", "answers", "content"),
    [
        ({"a": COLOURS}, [" red"], {"a": "r"}),
        ({"a": COLOURS}, ["green"], None),
        ({"a": COLOURS, "a_custom": {"type": "string"}}, ["green"], {"a_custom": "green"}),
        ({"a": COLOURS, "a_custom": {"type": "string"}}, ["b"], {"a": "b"}),
        ({"a": {"type": "array", "items": {"enum": ["x", "y"]}}}, ["Y, x"], {"a": ["y", "x"]}),
        ({"a": {"type": "boolean"}, "b": {"type": "integer"}}, ["No", "0"], {"a": False, "b": 0}),
        ({"a": {"type": "number"}}, ["nan"], None),
        ({"a": {"type": "string"}}, ["anything"], {"a": "anything"}),
        ({}, ["yes"], {}),
        ({}, ["no"], None),
    ],
)
async def test_each_field_of_a_form_is_a_question(fields, answers, content):
    async def answer(question):
        assert question.text.startswith("Choose")
        return unsaid.pop(0)

    unsaid = list(answers)
    form = {"mode": "form", "message": "Choose", "requestedSchema": {"properties": fields}}
    agent = fake(["request", "elicitation/create", form])
    async with agent.interactive("go", on_question=answer) as convo:
        response = json.loads(result_of(await convo.await_result()).output)
    action = "decline" if content is None else "accept"
    assert (response["action"], response.get("content"), unsaid) == (action, content, [])


async def test_a_form_with_nobody_to_ask_is_declined():
    form = {"message": "Choose", "requestedSchema": {"properties": {"a": COLOURS}}}
    events, outcome = await collect(fake(["request", "elicitation/create", form]), "go")
    assert json.loads(result_of(outcome).output) == {"action": "decline"}
    assert "on_question" in events[1].message
