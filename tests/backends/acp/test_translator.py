"""The ACP translator and its dialects, on messages in the shapes that the real agents send."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Notice, Retrying, TextDelta, ToolCall, ToolResult, Usage
from orca_trio._backends.acp.dialects import COPILOT_EVENTS
from orca_trio._backends.acp.translator import TURN, AcpTranslator

AGENTS = ("gemini-cli", "Copilot", "qwen-code", "another")


def notification(method, **params):
    return {"method": method, "params": {"sessionId": "s", **params}}


def update(name, /, **fields):
    return notification("session/update", update={"sessionUpdate": name, **fields})


def says(text, name="agent_message_chunk", **fields):
    return update(name, content={"type": "text", "text": text}, **fields)


def thinks(text, **fields):
    return says(text, "agent_thought_chunk", **fields)


def call(status, id="c", **fields):
    name = "tool_call" if status == "pending" else "tool_call_update"
    return update(name, toolCallId=id, status=status, **fields)


def copilot(kind, **data):
    return notification("github.com/copilot/sessionEvent", type=kind, data=data)


def ends(reason="end_turn", **fields):
    return {"id": "1", "result": {"stopReason": reason, **fields}}


def translate(agent, *messages, **opening):
    translator = AcpTranslator("acp", 2)
    translator.python_tools = {"add"}
    translator.feed_all([notification(TURN, agent=agent, turnId="t", **opening), *messages])
    return translator


def events_of(translator, kind):
    return [event for event in translator.events if isinstance(event, kind)]


def test_a_call_has_its_name_and_no_stale_description_for_a_result():
    description = [{"type": "content", "content": {"type": "text", "text": "List files"}}]
    turn = translate(
        "another",
        call("pending", name="Bash", title="Terminal", kind="execute", content=description),
        says("while it ran"),
        call("completed", rawOutput=""),
        says("fin"),
        ends(),
    )
    assert events_of(turn, ToolCall)[0].name == "Bash"
    assert events_of(turn, ToolResult) == [ToolResult("c", "", False)]
    assert turn.result.unwrap().output == "fin"


@pytest.mark.parametrize(
    "rest",
    [
        [says("It is "), call("in_progress"), says("serving.")],
        [says("It is serving."), call("in_progress")],
        [says("It is serving."), call("completed")],
    ],
)
def test_a_call_that_runs_in_the_background_takes_nothing_from_the_answer(rest):
    turn = translate("another", says("Starting."), call("pending"), *rest, ends())
    assert turn.result.unwrap().output == "It is serving."


def test_words_before_a_failed_result_are_no_answer():
    turn = translate("another", call("pending"), says("Trying."), call("failed"), ends())
    assert turn.result.err().kind == "model"


@pytest.mark.parametrize(
    ("fields", "name", "kind"),
    [
        ({"name": "mcp__orca__add"}, "add", "python"),
        ({"title": "orca_add", "kind": "other"}, "add", "python"),
        ({"title": "orca-add", "kind": "execute"}, "orca-add", "shell"),
        ({"name": "mcp__wiki__add"}, "mcp__wiki__add", "mcp"),
        ({"name": "Agent", "kind": "think"}, "Agent", "agent"),
    ],
)
def test_a_kind_that_the_protocol_lacks_comes_from_the_name(fields, name, kind):
    [shown] = events_of(translate("another", call("completed", **fields)), ToolCall)
    assert (shown.name, shown.kind) == (name, kind)


def test_a_repeated_id_is_another_call():
    turn = translate("another", *[call("pending"), call("completed"), call("completed")] * 2)
    assert [type(event) for event in turn.events[1:]] == [ToolCall, ToolResult] * 2


def test_notices_and_compaction_stay_out_of_the_answer():
    turn = translate(
        "another",
        says("fin"),
        update("notice", severity="warning", title="Fallback", description="to a smaller model"),
        update("compaction_update", status="in_progress"),
        update("compaction_update", status="completed"),
        ends(),
    )
    notices = [notice.message for notice in events_of(turn, Notice)]
    assert notices == ["Fallback: to a smaller model", "the agent compacted the conversation"]
    assert turn.result.unwrap().output == "fin"


def test_a_refusal_is_not_retryable():
    assert not translate("another", ends("refusal")).result.unwrap_err().retryable


GEMINI_REPEATS = [
    says("half"),
    thinks("[Retry 1/4] NO_FINISH_REASON. Retrying in 1s..."),
    thinks("_[Stream interrupted. Retrying response...]_", _meta={"retry": True}),
]


def test_geminis_repeat_voids_the_text_before_it():
    whole = [says("whole"), update("usage_update", used=9)]
    turn = translate("gemini-cli", *GEMINI_REPEATS, *whole, ends())
    [repeat], [half, _] = events_of(turn, Retrying), events_of(turn, TextDelta)
    assert (repeat.message_id, turn.result.unwrap().output) == (half.message_id, "whole")


def test_geminis_end_of_turn_is_a_failure_if_its_last_attempt_broke_too():
    turn = translate("gemini-cli", *GEMINI_REPEATS, says("half"), ends())
    assert "NO_FINISH_REASON" in turn.result.unwrap_err().message


def test_geminis_thoughts_are_output_though_its_total_leaves_them_out():
    counts = {"input": 100, "output": 7, "thought": 40, "cachedRead": 40, "total": 107}
    usage = {f"{name}Tokens": n for name, n in counts.items()}
    assert translate("gemini-cli", says("x"), ends(usage=usage)).usage == Usage(60, 47, 40)


def test_a_copilot_that_sends_no_events_is_read_by_its_words_and_its_totals():
    before, now = (
        {"inputTokens": 10 * n, "outputTokens": n, "totalTokens": 11 * n} for n in (1, 3)
    )
    turn = translate("Copilot", says("Info: hm"), says("fin"), ends(usage=now), counted=before)
    assert (turn.result.unwrap().output, turn.usage) == ("fin", Usage(20, 2))
    failed = translate("Copilot", says("half"), says("Error: 401 no entry"), ends())
    assert failed.result.unwrap_err().kind == "auth"


def test_copilots_events_tell_its_lines_from_the_models():
    turn = translate(
        "Copilot",
        copilot("session.warning", message="slow"),
        says("Warning: slow"),
        says("Error: none"),
        ends(),
    )
    assert (events_of(turn, Notice), turn.result.unwrap().output) == (
        [Notice("slow")],
        "Error: none",
    )


def test_copilots_answer_that_stops_at_the_output_limit_is_a_failure():
    turn = translate(
        "Copilot", says("ha"), copilot("assistant.usage", finishReason="length"), ends()
    )
    assert turn.result.unwrap_err().kind == "limit"


def test_qwens_empty_responses_are_bounded_by_retries():
    phases = {"phase": "started"}, {"phase": "ended", "outcome": "success"}
    request = [says("", _meta={"executionLifecycle": phase}) for phase in phases]
    assert translate("qwen-code", *request * 3).result is None
    assert translate("qwen-code", *request * 4).result.unwrap_err().kind == "model"


FIELDS = [
    *("toolCallId", "status", "kind", "name", "title", "content", "text", "rawInput", "rawOutput"),
    *("_meta", "usage", "source", "executionLifecycle", "message", "toolName", "locations", "path"),
    *("finishReason", "statusCode", "errorCode", "infoType", "parentToolCallId", "code", "data"),
]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 429, "", "c", "failed", "execute", "edit", "Error: x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=6,
)
OBJECTS = st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=5)
UPDATES = ["agent_message_chunk", "tool_call", "tool_call_update", "notice", "compaction_update"]
MESSAGES = st.one_of(
    st.builds(lambda name, fields: update(name, **fields), st.sampled_from(UPDATES), OBJECTS),
    st.builds(
        lambda kind, data: notification("github.com/copilot/sessionEvent", type=kind, data=data),
        st.sampled_from(COPILOT_EVENTS),
        OBJECTS,
    ),
)


@given(st.sampled_from(AGENTS), st.lists(MESSAGES, max_size=5), OBJECTS)
def test_no_malformed_message_keeps_a_turn_from_its_result(agent, messages, error):
    assert translate(agent, *messages, {"id": "1", "error": error}).result.is_err()
