"""The scripted model, as a bare HTTP client sees it."""

import json
import re
import time
from pathlib import Path

import attrs
import h11
import pytest
import trio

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

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CHAT, GEMINI = "/v1/chat/completions", "/v1beta/models/scripted:streamGenerateContent"
every_api = pytest.mark.parametrize("path", [MESSAGES, RESPONSES, CHAT, GEMINI])


@attrs.define
class Response:
    status: int = 0
    headers: dict = attrs.Factory(dict)
    data: bytearray = attrs.Factory(bytearray)
    complete: bool = False

    @property
    def events(self):
        lines = self.data.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    @property
    def deltas(self):
        return [text for text in map(text_in, self.events) if text]

    @property
    def text(self):
        return "".join(self.deltas)


def text_in(event):
    match event:
        case (
            {"type": "response.output_text.delta", "delta": text}
            | {"delta": {"type": "text_delta", "text": text}}
            | {"choices": [{"delta": {"content": text}}]}
        ):
            return text
        case {"candidates": [{"content": {"parts": [part]}}]} if not part.get("thought"):
            return part.get("text")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


async def connect(model):
    return await trio.open_tcp_stream("127.0.0.1", int(model.url.rpartition(":")[2]))


async def send(stream, path, data, agent="test", headers=()):
    http = h11.Connection(h11.CLIENT)
    headers = [
        ("host", "model"),
        ("content-length", str(len(data))),
        ("user-agent", agent),
        *headers,
    ]
    for event in h11.Request(method="POST", target=path, headers=headers), h11.Data(data):
        await stream.send_all(http.send(event))
    return http


async def receive(stream, http):
    response = Response()
    while not response.complete:
        event = http.next_event()
        if event is h11.NEED_DATA:
            if not (data := await stream.receive_some()):
                break
            http.receive_data(data)
        elif isinstance(event, h11.Response):
            response.status, response.headers = event.status_code, dict(event.headers)
        elif isinstance(event, h11.Data):
            response.data += event.data
        else:
            response.complete = True
    return response


def body_of(path, history, **fields):
    if "/models/" in path:
        roles = {"user": "user", "assistant": "model"}
        contents = [{"role": roles[m["role"]], "parts": [{"text": m["content"]}]} for m in history]
        return json.dumps({"contents": contents, **fields}).encode()
    key = "input" if path == RESPONSES else "messages"
    return json.dumps({"model": "scripted", "stream": True, key: history, **fields}).encode()


def without_stream(path):
    return path.replace(":streamGenerate", ":generate")


async def post(model, *history, path=MESSAGES, agent="test", headers=(), **fields):
    async with await connect(model) as stream:
        http = await send(stream, path, body_of(path, history, **fields), agent, headers)
        return await receive(stream, http)


async def call_made(step, *, path=MESSAGES, **fields):
    async with ScriptedModel(step) as model:
        response = await post(model, user("go"), path=path, stream=False, **fields)
    return json.loads(response.data)["output" if path == RESPONSES else "content"][-1]


@every_api
async def test_streams_thoughts_then_each_delta(path):
    async with ScriptedModel(Think("hmm"), Say("é\u2028", repeat=2000)) as model:
        response = await post(model, user("go"), path=path)
    assert response.complete
    assert response.deltas == ["é\u2028"] * 2000
    assert response.data.index(b"hmm") < response.data.index(b"u2028")


async def test_both_apis_report_the_same_usage():
    async with ScriptedModel() as model:
        anthropic = (await post(model, user("go"))).events[-2]["usage"]
        openai = (await post(model, user("go"), path=RESPONSES)).events[-1]["response"]["usage"]
    assert (anthropic["input_tokens"], anthropic["cache_read_input_tokens"]) == (100, 40)
    assert (openai["input_tokens"], openai["input_tokens_details"]["cached_tokens"]) == (140, 40)
    assert anthropic["output_tokens"] == openai["output_tokens"] == model.USAGE.output


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (MESSAGES, b"max_tokens"),
        (RESPONSES, b"max_output_tokens"),
        (CHAT, b'"length"'),
        (GEMINI, b"MAX_TOKENS"),
    ],
)
async def test_truncation(path, reason):
    async with ScriptedModel(Say("so", truncated=True)) as model:
        assert reason in (await post(model, user("go"), path=path)).data


async def test_gap_spaces_the_deltas():
    async with ScriptedModel(Say("x", repeat=3, gap=0.01)) as model:
        began = trio.current_time()
        assert (await post(model, user("go"))).text == "xxx"
        assert trio.current_time() - began >= 0.02


@every_api
async def test_position_comes_from_the_history(path):
    async with ScriptedModel(Say("default")) as model:
        first, second = model.prompt(Say("a"), Say("b")), model.prompt(Say("z"))
        opening = [user(first), assistant("a")]
        for history, expected in [
            ([user(first)], "a"),
            ([user(first)], "a"),
            ([*opening, user("try again")], "b"),
            ([*opening, user("again"), assistant("b"), user("more")], "done"),
            ([*opening, user(second)], "z"),
            ([*opening, user(first)], "a"),
            ([user("no tag")], "default"),
        ]:
            assert (await post(model, *history, path=path)).text == expected


async def test_adjacent_items_are_one_response_and_results_name_no_script():
    async with ScriptedModel() as model:
        child = model.prompt(Say("child"))
        history = [
            user(model.prompt(Think("hm"), Delegate(child), Say("parent"))),
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "c", "arguments": child},
            {"type": "function_call_output", "call_id": "c", "output": child},
        ]
        assert (await post(model, *history, path=RESPONSES)).text == "parent"


async def test_when_matches_text_and_yields_to_a_tag():
    async with ScriptedModel() as model:
        model.when("review", Say("old"))
        model.when("review", Say("fine"))
        assert (await post(model, user("please review it"))).text == "fine"
        assert (await post(model, user(model.prompt(Say("own"), text="review")))).text == "own"


@every_api
async def test_passing_errors_are_counted_for_each_conversation_and_run(path):
    async with ScriptedModel(HttpError(429, times=2, retry_after=3), Say("a"), Say("b")) as model:
        responses = [
            await post(model, user("go"), path=path, prompt_cache_key=key) for key in "xyxyxyx"
        ]
        assert [response.status for response in responses] == [429] * 4 + [200, 200, 429]
        assert responses[0].headers[b"retry-after"] == b"3"
        assert (await post(model, user("go"), assistant("a"), user("on"), path=path)).text == "b"


@pytest.mark.parametrize(
    ("path", "reason", "status", "sign"),
    [
        (MESSAGES, "no_credit", 400, b"credit balance is too low"),
        (MESSAGES, "overflow", 400, b"prompt is too long"),
        (MESSAGES, "unknown_model", 404, b"model: scripted"),
        (MESSAGES, "refusal", 200, b'"stop_reason":"refusal"'),
        (MESSAGES, "overloaded", 529, b"overloaded_error"),
        (MESSAGES, "missing_tool_call", 200, b'"stop_reason":"tool_use"'),
        (RESPONSES, "no_credit", 429, b"insufficient_quota"),
        (RESPONSES, "overflow", 200, b"context_length_exceeded"),
        (RESPONSES, "unknown_model", 404, b"model_not_found"),
        (RESPONSES, "refusal", 200, b"invalid_prompt"),
        (RESPONSES, "overloaded", 503, b"server_is_overloaded"),
        (RESPONSES, "missing_tool_call", 200, b'"output":[]'),
        (CHAT, "no_credit", 429, b"insufficient_quota"),
        (CHAT, "overflow", 400, b"context_length_exceeded"),
        (CHAT, "unknown_model", 404, b"model_not_found"),
        (CHAT, "refusal", 200, b'"finish_reason":"content_filter"'),
        (CHAT, "overloaded", 503, b"overloaded"),
        (CHAT, "missing_tool_call", 200, b'"finish_reason":"tool_calls"'),
        (GEMINI, "no_credit", 429, b"spending cap"),
        (GEMINI, "overflow", 400, b"input token count"),
        (GEMINI, "unknown_model", 404, b"models/scripted is not found"),
        (GEMINI, "refusal", 200, b"SAFETY"),
        (GEMINI, "overloaded", 503, b"UNAVAILABLE"),
        (GEMINI, "missing_tool_call", 200, b"MALFORMED_FUNCTION_CALL"),
    ],
)
async def test_a_provider_error_has_its_apis_shape_and_can_pass(path, reason, status, sign):
    async with ScriptedModel(ProviderError(reason, times=1), Say("after")) as model:
        response = await post(model, user("go"), path=path)
        assert (response.status, response.complete, response.text) == (status, True, "")
        assert sign in response.data
        assert (await post(model, user("go"), assistant(""), path=path)).text == "after"


async def test_a_usage_limit_says_when_it_ends():
    async with ScriptedModel(UsageLimit(7200), subscription=True) as model:
        assert "ANTHROPIC_API_KEY" not in model.env
        by_key = await post(model, user("go"))
        by_plan = await post(model, user("go"), headers=[("anthropic-beta", "oauth-2025-04-20")])
        codex = await post(model, user("go"), path=RESPONSES)
        chat = await post(model, user("go"), path=CHAT)
        gemini = await post(model, user("go"), path=GEMINI)
    assert (chat.status, chat.headers[b"retry-after"]) == (429, b"7200")
    assert json.loads(gemini.data)["error"]["details"][0]["retryDelay"] == "7200s"
    assert (by_key.status, by_plan.status, codex.status) == (429, 429, 429)
    assert by_key.headers[b"retry-after"] == b"7200"
    assert b"anthropic-ratelimit-unified-reset" not in by_key.headers
    reset = pytest.approx(time.time() + 7200, abs=60)
    assert int(by_plan.headers[b"anthropic-ratelimit-unified-reset"]) == reset
    assert json.loads(codex.data)["error"]["resets_at"] == reset


async def test_a_lasting_overflow_cannot_be_compacted_away():
    async def compact(key):
        return await post(model, user("go"), system="Write a summary.", prompt_cache_key=key)

    async with ScriptedModel(ProviderError("overflow")) as model:
        await post(model, user("go"), prompt_cache_key="full")
        assert [(await compact(key)).status for key in ("full", "other")] == [400, 200]


@pytest.mark.parametrize(
    ("path", "ping"), [(MESSAGES, b"ping"), (RESPONSES, b"keepalive"), (CHAT, b": keep-alive")]
)
async def test_silent_thinking_pings_until_it_is_released(path, ping):
    enough = trio.Event()
    steps = ThinkSilently(until=enough), ThinkSilently(0.01), Say("the answer")
    async with ScriptedModel(*steps) as model, await connect(model) as stream:
        http = await send(stream, path, body_of(path, [user("go")]))
        while ping not in (early := http.trailing_data[0]):
            http.receive_data(await stream.receive_some())
        assert b"the answer" not in early
        enough.set()
        assert (await receive(stream, http)).text == "the answer"


async def test_side_requests_leave_the_script_alone():
    async with ScriptedModel(HttpError(500, times=1)) as model:
        assert (await post(model, user("go"), system="You are a title generator.")).text == "ok"
        assert (await post(model, user("go"), path=f"{MESSAGES}/count_tokens")).status == 200
        assert (await post(model, user("go"))).status == 500
        assert [request.side for request in model.requests] == [True, True, False]
        assert await model.wait_for_request() is model.requests[2]


@every_api
async def test_cut_drops_streams_and_their_fallback(path):
    async with ScriptedModel(Cut("half")) as model:
        response = await post(model, user("go"), path=path)
        assert (response.text, response.complete) == ("half", False)
        unstreamed = await post(model, user("go"), path=without_stream(path), stream=False)
        assert unstreamed.status == 0


async def test_text_kept_from_a_cut_is_no_step():
    async with ScriptedModel(Cut("half", times=1, cleanly=True), Say("whole")) as model:
        response = await post(model, user("go"))
        assert response.complete
        assert b"message_stop" not in response.data
        assert (await post(model, user("go"), assistant("half"))).text == "whole"


async def test_stall_lasts_until_the_block_ends_and_a_later_message_gets_past_it():
    history = [user("go"), assistant("first"), user("on")]
    async with ScriptedModel(Say("first"), Stall("wait"), Say("third")) as model:
        stream = await connect(model)
        await send(stream, MESSAGES, body_of(MESSAGES, history))
        assert b"wait" in await stream.receive_some()
        assert (await post(model, *history, user("wake up"))).text == "third"
    async with stream:
        assert await stream.receive_some() == b""


@pytest.mark.parametrize("offered", ["add", "mcp__orca__add", "orca_add"])
async def test_tool_names_are_resolved(offered):
    tools = [{"name": "mcp__orca__bulk_add"}, {"name": "padd"}, {"name": offered}]
    call = await call_made(CallTool("add", {"a": 1}), tools=tools)
    assert (call["name"], call["input"]) == (offered, {"a": 1})


async def test_namespaced_and_unknown_tools():
    tools = [{"type": "namespace", "name": "orca", "tools": [{"name": "add"}]}]
    assert (await call_made(CallTool("add"), path=RESPONSES, tools=tools))["namespace"] == "orca"
    assert (await call_made(CallTool("nope"), path=RESPONSES, tools=tools))["name"] == "nope"


@pytest.mark.parametrize(
    ("step", "agent", "name", "arguments"),
    [
        (WriteFile("f", "x"), "claude-cli/2", "Write", {"file_path": "f", "content": "x"}),
        (WriteFile("f", "x"), "opencode/1", "write", {"filePath": "f", "content": "x"}),
        (WriteFile("f", "x"), "pi", "write", {"path": "f", "content": "x"}),
        (Shell("ls"), "claude-cli/2", "Bash", {"command": "ls"}),
        (Ask("Which?", ["a"]), "pi", "ask_user", {"question": "Which?", "options": ["a"]}),
    ],
)
async def test_a_withheld_tool_is_still_attempted(step, agent, name, arguments):
    call = await call_made(step, agent=agent, tools=[{"name": "read"}])
    assert (call["name"], call["input"]) == (name, arguments)


@every_api
async def test_every_api_answers_without_a_stream(path):
    async with ScriptedModel(Think("hmm"), Say("la", repeat=2), Shell("ls")) as model:
        said = await post(model, user("go"), path=without_stream(path), stream=False)
        history = user("go"), assistant("lala"), user("on")
        called = await post(model, *history, path=without_stream(path), stream=False)
    assert all(word in json.dumps(json.loads(said.data)) for word in ('"hmm"', '"lala"'))
    assert re.search(r"\bls\b", json.dumps(json.loads(called.data)))


@every_api
@pytest.mark.parametrize(("repeat", "different_ids"), [(True, 1), (False, 2)])
async def test_call_ids_repeat_only_on_request(path, repeat, different_ids):
    async with ScriptedModel(Shell("ls"), repeat_call_ids=repeat) as model:
        data = b"".join([(await post(model, user("go"), path=path)).data for _ in range(2)])
    assert len(set(re.findall(rb'"(?:call|toolu)_[0-9a-f]+"', data))) == different_ids


async def test_a_deferred_tool_is_looked_up_and_then_called():
    listing = '<system-reminder>\nThese are reachable through `tool_search`:\n- "mcp__orca__add"'
    tools = [{"type": "function", "function": {"name": "tool_call"}}]
    async with ScriptedModel(Think("hm"), CallTool("add", {"a": 1}), Say("added")) as model:
        history = [user(listing), user("go")]
        for _ in range(3):
            response = await post(model, *history, path=CHAT, stream=False, tools=tools)
            history += [json.loads(response.data)["choices"][0]["message"], {"role": "tool"}]
    search, call, answer = history[2::2]
    assert search["tool_calls"][0]["function"]["arguments"] == '{"query": "select:mcp__orca__add"}'
    arguments = json.loads(call["tool_calls"][0]["function"]["arguments"])
    assert arguments == {"name": "mcp__orca__add", "arguments": {"a": 1}}
    assert ("reasoning_content" in search, call["reasoning_content"]) == (False, "hm")
    assert answer["content"] == "added"


async def test_a_gemini_request_is_read_like_any_other():
    system = {"parts": [{"text": "be kind"}]}
    tools = [{"functionDeclarations": [{"name": "t"}]}, {"googleSearch": {}}]
    async with ScriptedModel() as model:
        await post(model, user("mine"), path=GEMINI, systemInstruction=system, tools=tools)
        counted = await post(model, user("mine"), path="/v1beta/models/scripted:countTokens")
    turn, count = model.requests
    assert (turn.model, turn.tools, turn.text) == ("scripted", ("t",), "be kind\nmine")
    assert (turn.side, count.side, json.loads(counted.data)) == (False, True, {"totalTokens": 100})


async def test_answer_prefers_the_tool():
    tools = [{"name": "orca_structured_output"}]
    assert (await call_made(Answer({"n": 1}), tools=tools))["input"] == {"n": 1}
    assert (await call_made(Answer({"n": 1})))["text"] == '{"n": 1}'


async def test_the_echo_of_a_warm_claudes_clear_is_no_prompt():
    echo = "<local-command-caveat>", "<command-name>/clear</command-name>", "<local-command-stdout>"
    async with ScriptedModel() as model:
        await post(model, *map(user, echo))
    assert not model.requests[0].prompt


async def test_requests_are_recorded_and_awaited():
    async with ScriptedModel() as model, trio.open_nursery() as nursery:
        nursery.start_soon(post, model, user("other"))
        history = user("mine"), user("<system-reminder>aside</system-reminder>")
        nursery.start_soon(lambda: post(model, *history, system="be kind", tools=[{"name": "t"}]))
        request = await model.wait_for_request(lambda request: request.prompt == "mine")
    assert (request.path, request.model, request.tools) == (MESSAGES, "scripted", ("t",))
    assert request.text == "be kind\nmine\n<system-reminder>aside</system-reminder>"
    with pytest.raises(trio.ClosedResourceError):
        await model.wait_for_request(lambda request: False)


async def test_bad_requests_are_refused_on_a_reusable_connection():
    async with ScriptedModel() as model, await connect(model) as stream:
        assert (await receive(stream, await send(stream, "/elsewhere", b"{}"))).status == 404
        assert (await receive(stream, await send(stream, MESSAGES, b"{"))).status == 400
        assert model.requests == []


async def test_the_home_is_isolated_and_removed(monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "real")
    async with ScriptedModel() as model:
        assert "HOST_SECRET" not in model.env
        assert model.options == {"env": model.env, "inherit_env": False, "cwd": model.workdir}
        assert not model.workdir.is_relative_to(model.home)
        assert all(path.is_file() for path in model.config_files)
        commit = ["git", "commit", "--quiet", "--allow-empty", "--message=first"]
        await trio.run_process(commit, env=model.env, cwd=model.workdir)
    assert not any(path.exists() for path in (model.home, model.workdir, Path(model.env["TMPDIR"])))


async def test_errors_and_cancellation_leave_the_block_plainly():
    with pytest.raises(KeyError):
        async with ScriptedModel() as failed:
            raise KeyError
    with trio.CancelScope() as scope:
        async with ScriptedModel() as cancelled:
            scope.cancel()
            await trio.sleep_forever()
    assert not failed.home.exists()
    assert not cancelled.home.exists()


async def test_misuse_raises():
    with pytest.raises(TypeError, match="expected a step"):
        ScriptedModel("hello")
    with pytest.raises(ValueError, match="no_credit"):
        ProviderError("broke")
    with pytest.raises(RuntimeError, match="enter the model first"):
        _ = ScriptedModel().url
    async with ScriptedModel() as model:
        with pytest.raises(RuntimeError, match="only once"):
            await model.__aenter__()
