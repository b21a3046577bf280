"""Pi's records in, events and a reply out."""

from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Notice, Retrying, Started, TextDelta, Usage
from orca_trio._backends.pi import PROGRAM
from orca_trio._backends.pi.process import PiProcess
from orca_trio._backends.pi.translator import TURN, PiMessage, PiTranslator
from orca_trio._conversation.options import RunOptions
from tests.backends.damage import DROPPED, damaged, json_values, places
from tests.backends.pi.wire import (
    BEGUN,
    SETTLED,
    calls,
    compacts,
    delta,
    facts,
    response,
    retries,
    says,
    ui,
)


def opening(permitted=None):
    return {"type": TURN, "data": {"sessionId": "s1", "permitted": permitted}}


def translate(*records, retries=5):
    translator = PiTranslator("pi", retries)
    for record in records:
        translator.feed(msgspec.convert(record, PiMessage))
    return translator


def turn(*records, permitted=None):
    return translate(opening(permitted), *BEGUN, *records, SETTLED)


def kinds(translator):
    return " ".join(type(event).__name__ for event in translator.events)


def test_usage_follows_a_responses_tools_and_adds_up():
    done = turn(delta("hm", "thinking_delta"), *calls("bash", {"command": "ls"}), *says("hi"))
    assert kinds(done) == (
        "Started ThinkingDelta ToolCall ToolResult UsageUpdate TextDelta UsageUpdate"
    )
    assert (done.result.unwrap().output, done.usage) == ("hi", Usage(20, 4, 6, 8, 1.0))


def test_an_unpriced_model_has_no_cost():
    assert turn(*says("hi", usage={"input": 5, "cost": {"total": 0}})).usage == Usage(5)


def test_a_known_model_that_pi_has_no_price_for_is_priced_from_the_list():
    usage = {"input": 1000, "cost": {"total": 0}}
    done = turn(*says("hi", model="claude-sonnet-4-5", usage=usage))
    assert done.usage.cost_usd == pytest.approx(0.003)
    assert turn(*says("hi", model="homemade", usage=usage)).usage.cost_usd is None


def test_the_id_is_given_only_once_pi_has_saved_the_prompt():
    assert translate(opening(), *BEGUN[:-1]).events == []
    assert translate(opening(), *BEGUN).events == [Started("s1")]


@pytest.mark.parametrize(
    ("records", "kind"),
    [
        (says("", stop="error", errorMessage="401 nope"), "auth"),
        (says("", stop="error", errorMessage="429 slow down"), "rate_limited"),
        ([*says("good"), *says("", stop="error", errorMessage="500 oops")], "model"),
        (says("and then", stop="length"), "limit"),
        (says("so far", stop="aborted"), "internal"),
        ([*calls("bash", {}), {**SETTLED, "aborted": True}], "internal"),
        (says("hi", stop="something new"), "protocol"),
        ([], "protocol"),
        (says("I will look.", stop="toolUse"), "model"),
    ],
)
def test_a_failure_settles_like_a_success_and_is_told_apart(records, kind):
    assert turn(*records).result.unwrap_err().kind == kind


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({**BEGUN[0], "success": False, "error": "No API key found"}, "auth"),
        ({**BEGUN[0], "data": {"disposition": "handled"}}, "protocol"),
        ({"type": "extension_error", "event": "send_user_message", "error": "No API key"}, "auth"),
    ],
)
def test_a_prompt_that_starts_no_run_ends_the_turn(record, kind):
    done = translate(opening(), record)
    assert (done.ended, done.result.unwrap_err().kind, done.session_id) == (True, kind, None)


@pytest.mark.parametrize(
    "setback",
    [
        retries("terminated", "half"),
        [*says("half", stop="length"), *compacts(will_retry=True)],
    ],
    ids=["retry", "overflow"],
)
def test_a_second_attempt_voids_the_first_and_gives_the_answer(setback):
    done = turn(*setback, *says("whole"))
    [void] = [event.message_id for event in done.events if isinstance(event, Retrying)]
    standing = [e.text for e in done.events if isinstance(e, TextDelta) and e.message_id != void]
    assert standing == ["whole"] == [done.result.unwrap().output]


def test_retries_are_bounded_and_pi_is_then_left_to_be_aborted():
    done = translate(opening(), *BEGUN, *retries("429 wait") * 2, retries=1)
    assert (done.result.unwrap_err().kind, done.ended) == ("rate_limited", False)


@pytest.mark.parametrize("raw", ["refusal", "sensitive", "incomplete.content_filter"])
def test_a_refusal_is_known_by_its_stop_reason_whatever_its_words(raw):
    done = turn(*says("", stop="error", errorMessage="Sorry, no.", rawStopReason=raw))
    error = done.result.unwrap_err()
    assert (error.kind, error.retryable) == ("model", False)


def test_a_long_wait_fails_at_once_and_a_status_belongs_to_its_own_request():
    done = translate(opening(), *BEGUN, facts(status=429, retryAfter=7200), *retries("busy"))
    error = done.result.unwrap_err()
    assert (error.kind, error.status, error.retry_after) == ("rate_limited", 429, 7200)
    cut = says("", stop="error", errorMessage="terminated")
    done = turn(facts(status=429, retryAfter=1), *retries("busy"), {"type": "turn_start"}, *cut)
    error = done.result.unwrap_err()
    assert (error.kind, error.status, error.retry_after) == ("model", None, None)


def test_a_call_that_repeats_an_earlier_ones_id_has_its_own_events():
    done = turn(*calls("bash", {}), *calls("read", {}))
    assert kinds(done) == "Started" + " ToolCall ToolResult UsageUpdate" * 2


def test_a_model_that_stands_in_is_told_of_once_and_an_alias_is_not():
    def notices(actual):
        names = {"api": "anthropic-messages", "model": "opus-5", "responseModel": actual}
        events = turn(*says("a", **names), *says("b", **names)).events
        return [event.message for event in events if isinstance(event, Notice)]

    assert notices("sonnet-5") == ["sonnet-5 answered in place of opus-5"]
    assert notices("opus-5-20261101") == notices(None) == []


def test_compaction_after_the_answer_is_counted_and_changes_nothing_else():
    reply = turn(*says("hi"), *compacts(will_retry=False)).result.unwrap()
    assert (reply.output, reply.usage.input) == ("hi", 20)


def test_the_answer_tool_is_hidden_and_its_last_call_counts():
    wrong = calls("StructuredOutput", {"n": "x"}, failed=True, id="call-0")
    done = turn(*wrong, *calls("StructuredOutput", {"n": 1}))
    assert "Tool" not in kinds(done)
    assert done.result.unwrap().structured == {"n": 1}
    assert turn(*wrong, *says("I give up")).result.unwrap().structured == {"n": "x"}
    in_text = turn(*wrong, *says('```json\n{"n": 2}\n```')).result.unwrap()
    assert (in_text.structured, '{"n": 2}' in in_text.output) == (None, True)


def test_only_tools_that_read_only_withholds_are_denials():
    records = [*calls("bash", {}, failed=True), *calls("read", {}, failed=True, id="call-2")]
    assert [denial.tool for denial in turn(*records, permitted=["read"]).denials] == ["bash"]
    assert turn(*records).denials == []


@pytest.mark.parametrize(
    ("name", "input", "meaning"),
    [
        ("bash", {"command": "ls", "path": "a"}, ("shell", "ls", ())),
        ("write", {"path": "link/../a"}, ("edit", None, ["a"])),
        ("edit", {"path": 3}, ("edit", None, [])),
        ("read", {"path": "file://localhost/a%20b?c"}, ("read", None, ["/a b"])),
        ("read", {"path": "~other/a"}, ("read", None, ["~other/a"])),
        ("grep", {"pattern": "a", "path": ""}, ("read", None, ["."])),
        ("mcp__docs__find", {"path": "a"}, ("mcp", None, ())),
        ("codemode", {"code": ""}, ("other", None, ())),
    ],
)
def test_a_call_is_described_as_pi_would_take_it(name, input, meaning):
    assert translate().describe(name, input) == meaning


def test_writing_a_long_tool_call_is_progress():
    done = translate(delta('{"path', "toolcall_delta"))
    assert (done.progressed, done.events) == (True, [])


REAL = [
    opening(["read"]),
    *BEGUN,
    ui("notify", message="hello"),
    ui("input", title="orca-trio", placeholder='{"action": "call", "name": "f", "input": {}}'),
    ui("setStatus", statusKey="orca-trio", statusText="{}"),
    {"type": "extension_error", "event": "command", "error": "oops"},
    {**BEGUN[0], "id": "orca-1"},
    {"type": "turn_start"},
    facts(status=500, retryAfter=1),
    facts(refused="read", reason="no"),
    {"type": "entry_appended", "entry": {"type": "usage", "model": "m", "usage": {"input": 1}}},
    *retries("500 oops", "half"),
    *calls("bash", {"command": "ls"}, failed=True),
    *compacts(will_retry=True),
    *calls("StructuredOutput", {"n": 1}),
    *response({"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "hi"}),
    SETTLED,
]
FIELDS = st.sampled_from(PiMessage.__struct_encode_fields__)
KINDS = st.sampled_from([record["type"] for record in REAL])


def survive(records):
    process = PiProcess(PROGRAM, RunOptions(cwd=Path()))
    process.send = msgspec.json.encode
    for record in records:
        process.receive(msgspec.convert(record, PiMessage))
    done = translate(*records, SETTLED)
    assert done.ended
    assert isinstance(done.result.map(lambda reply: reply.output).unwrap_or(""), str)
    assert all(isinstance(e.text, str) for e in done.events if isinstance(e, TextDelta))


PLACES = [path for path in places(REAL) if len(path) > 1]


@pytest.mark.parametrize("replacement", [DROPPED, None, 7, "x", [[]], {"x": {}}])
def test_each_field_may_be_dropped_nulled_or_retyped(replacement):
    for path in PLACES:
        survive(damaged(REAL, path, replacement))


@given(st.sampled_from(PLACES), json_values)
def test_any_field_may_hold_anything(path, replacement):
    survive(damaged(REAL, path, replacement))


@given(
    st.lists(
        st.tuples(KINDS | json_values, st.dictionaries(FIELDS, json_values, max_size=4)), max_size=6
    )
)
def test_arbitrary_records_do_no_harm(records):
    survive([{**fields, "type": kind} for kind, fields in records])
