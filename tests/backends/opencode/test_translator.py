"""OpenCode's events in, events and a reply out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import Retrying, TextDelta, ToolCall, ToolResult, Usage
from orca_trio._backends.opencode.process import route
from orca_trio._backends.opencode.translator import OpenCodeTranslator
from tests.backends.damage import DROPPED, damaged, json_values, places
from tests.backends.opencode.wire import (
    MAIN,
    Response,
    api_error,
    compaction,
    event,
    prompted,
    reply,
    retrying,
)

OPENING = {"type": "orca.session", "id": MAIN, "toolServer": "orca00000000001"}
OPAQUE = {"type": "orca.reply", "status": 500, "body": {"data": {"message": "Unexpected"}}}


def flatten(items):
    return [m for item in items for m in (item.events if isinstance(item, Response) else [item])]


def translate(*items, retries=5):
    translator = OpenCodeTranslator("opencode", retries)
    translator.feed_all([OPENING, prompted(), *flatten(items)])
    return translator


def turn(*items):
    return translate(*items, reply(items[-1].info))


def answer(text="done", id="last"):
    return Response(id).says(text).ends()


def shell(id="m1", exit=0):
    thinking = Response(id).says("hm", "", kind="reasoning")
    return thinking.calls("bash", {"command": "ls"}, output="a", metadata={"exit": exit})


def delegation():
    inner = Response("s1", "ses_sub").says("inner").ends()
    outer = Response("m2").tool("task", "running", {}, metadata={"sessionId": "ses_sub"})
    outer.then(prompted("ses_sub"), *inner.events)
    return outer.tool("task", "completed", {}, output="inner").ends("tool-calls")


def of(translator, kind):
    return [event for event in translator.events if isinstance(event, kind)]


def test_a_turn_gives_the_usual_events_and_sums_its_usage():
    done = turn(shell(), answer())
    assert " ".join(type(event).__name__ for event in done.events) == (
        "Started ThinkingDelta ToolCall ToolResult UsageUpdate TextDelta UsageUpdate"
    )
    assert (done.result.unwrap().output, done.usage) == ("done", Usage(20, 6, 8, 10, 1.0))
    assert done.ended


def test_an_unpriced_model_has_no_cost():
    assert turn(Response("m").says("hi").ends(cost=0)).usage == Usage(10, 3, 4, 5)


def test_a_reply_that_outruns_the_events_waits_for_them():
    last = answer()
    early = translate(reply(last.info), *last.events[:-1])
    assert (early.result, early.ended) == (None, False)
    early.feed(last.events[-1])
    assert early.result.unwrap().output == "done"


def test_idle_does_not_end_a_turn():
    assert translate(answer(), event("session.idle"), event("session.idle")).result is None


def test_the_remains_of_an_earlier_turn_are_not_this_ones():
    translator = OpenCodeTranslator("opencode")
    translator.feed_all([OPENING, prompted(summary={"diffs": []}), *answer("old", "old").events])
    assert translator.events == []


@pytest.mark.parametrize(("exit", "is_error"), [(0, False), (3, True), (None, True)])
def test_a_command_that_fails_or_is_killed_is_an_error(exit, is_error):
    assert of(turn(shell(exit=exit), answer()), ToolResult) == [
        ToolResult("call_m1", "a", is_error)
    ]


def test_a_subagent_is_marked_and_counted_but_does_not_answer():
    done = turn(delegation(), answer("outer"))
    deltas = [(delta.text, delta.parent_id) for delta in of(done, TextDelta)]
    assert deltas == [("inner", "call_m2"), ("outer", None)]
    assert (done.result.unwrap().output, done.usage.input) == ("outer", 30)


def test_python_tools_have_their_bare_names():
    done = turn(Response("m").calls("orca00000000001_add", {"a": 1}, output="2"), answer())
    assert of(done, ToolCall) == [ToolCall("call_m", "add", {"a": 1})]


def test_denied_and_withheld_tools_are_denials_and_other_errors_are_not():
    done = turn(
        Response("a").calls("read", {}, "error", error="The user has specified a rule which..."),
        Response("b").calls("invalid", {"tool": "bash"}, output="called unavailable tool 'bash'"),
        Response("c").calls("read", {}, "error", error="File not found"),
        answer(),
    )
    assert [denial.tool for denial in done.result.unwrap().denials] == ["read", "bash"]
    assert [result.is_error for result in of(done, ToolResult)] == [True] * 3


@pytest.mark.parametrize(
    ("finish", "error", "kind"),
    [
        (None, api_error(400), "model"),
        (None, api_error(401), "auth"),
        (None, api_error(429), "rate_limited"),
        (None, {"name": "ProviderAuthError", "data": {"message": "x"}}, "auth"),
        (None, {"name": "MessageAbortedError", "data": {}}, "model"),
        ("error", {"name": "ContextOverflowError", "data": {}}, "limit"),
        ("stop", {"name": "ContentFilterError", "data": {}}, "model"),
        ("length", None, "limit"),
        ("tool-calls", None, "model"),
        (None, None, "model"),
    ],
)
def test_http_200_is_not_success(finish, error, kind):
    last = Response("m").says("half").ends(finish, error=error)
    assert turn(last).result.unwrap_err().kind == kind


def test_a_reply_that_is_no_answer_fails_without_waiting():
    user = {"id": "msg_user", "role": "user"}
    assert translate(reply(user)).result.unwrap_err().kind == "protocol"


def test_a_rate_limit_says_when_to_try_again():
    error = api_error(429, responseHeaders={"retry-after": "7"})
    assert turn(Response("m").ends(None, error=error)).result.unwrap_err().retry_after == 7


def test_an_opaque_error_is_explained_by_its_event_if_one_comes():
    reason = event("session.error", error={"name": "Unknown", "data": {"message": "No such model"}})
    assert translate(OPAQUE).result is None
    assert "No such model" in translate(OPAQUE, reason).result.unwrap_err().message
    assert translate(OPAQUE, {"type": "orca.silence"}).result.unwrap_err().kind == "protocol"


def test_a_retry_voids_only_the_attempt_before_it():
    last = Response("m").says("half").then(retrying("reset")).part("step-start").says("whole")
    done = turn(last.ends())
    [retry], (half, whole) = of(done, Retrying), of(done, TextDelta)
    assert retry.message_id == half.message_id != whole.message_id
    assert done.result.unwrap().output == "whole"


@pytest.mark.parametrize(("reason", "kind"), [("Too Many Requests", "rate_limited"), ("", "model")])
def test_retries_are_bounded(reason, kind):
    stuck = translate(Response("m"), *[retrying(reason)] * 3, retries=2)
    assert (len(of(stuck, Retrying)), stuck.result.unwrap_err().kind) == (2, kind)
    assert not stuck.ended, "so that it is interrupted"


def test_streams_with_no_final_event_are_bounded_unless_work_comes_between():
    cuts = [Response(f"cut{n}").says("half").ends("unknown") for n in range(3)]
    assert translate(*cuts, retries=2).result.unwrap_err().kind == "model"
    assert translate(*cuts[:2], shell(), cuts[2], retries=2).result is None


def test_compaction_after_the_answer_does_not_replace_it():
    summary = Response("sum", summary=True).says("Summary").ends()
    done = translate(answer("real"), compaction(), summary)
    assert (done.result.unwrap().output, done.usage.input, done.ended) == ("real", 20, False)
    assert [delta.text for delta in of(done, TextDelta)] == ["real"]


def test_compaction_before_the_answer_lets_the_work_go_on():
    overflow = event("session.error", error={"name": "ContextOverflowError"})
    summary = Response("sum", summary=True).says("Summary").ends()
    refused = Response("m2").then(overflow).ends(None)
    done = turn(shell(), refused, compaction(overflow=True), summary, answer())
    assert done.result.unwrap().output == "done"


class Listener:
    """As much of a `Feed` as routing uses."""

    def __init__(self, opening):
        self.translator = OpenCodeTranslator("opencode")
        self.translator.feed(opening)
        self.push_all = self.translator.feed_all


def test_interleaved_sessions_reach_their_own_turns():
    ours, theirs = Listener(OPENING), Listener({"type": "orca.session", "id": "ses_other"})
    mine = [prompted(), *delegation().events, *Response("m").says(*"abcdefgh").events]
    others = [prompted("ses_other"), *Response("o", "ses_other").says(*"x" * len(mine)).events]
    mixed = [{"payload": each} for pair in zip(mine, others, strict=False) for each in pair]
    route(mixed, [ours, theirs], lambda _: None)
    assert "".join(delta.text for delta in of(ours.translator, TextDelta)) == "innerabcdefgh"
    assert {delta.text for delta in of(theirs.translator, TextDelta)} == {"x"}


FAILED = Response("bad").ends(None, error=api_error(429, responseHeaders={"retry-after": "1"}))
REAL = flatten(
    [
        *(OPENING, prompted(), shell(), delegation(), retrying("429"), compaction(overflow=True)),
        Response("i").calls("invalid", {"tool": "bash"}, output="unavailable tool"),
        *(answer(), event("session.error", error=api_error(500)), FAILED, reply(FAILED.info)),
    ]
)


PLACES = list(places(REAL))


def survives(messages):
    direct, routed = OpenCodeTranslator("opencode"), Listener(OPENING)
    direct.feed_all(messages)
    route([*({"payload": message} for message in messages), *messages], [routed], lambda _: None)
    for translator in (direct, routed.translator):
        assert all(type(delta.text) is str for delta in of(translator, TextDelta))
        assert all(type(call.input) is dict for call in of(translator, ToolCall))


@pytest.mark.parametrize("replacement", [DROPPED, None, [], {}])
def test_every_field_may_be_missing_or_empty(replacement):
    for place in PLACES:
        survives(damaged(REAL, place, replacement))


@given(st.sampled_from(PLACES), json_values, st.lists(json_values, max_size=3))
def test_no_message_crashes_the_translator_or_the_routing(place, replacement, junk):
    survives([*junk, *damaged(REAL, place, replacement), *junk])


def test_calls_that_share_an_id_are_told_apart():
    def call(response, status, command):
        state = {"status": status, "input": {"command": command}, "output": command}
        return response.part("tool", tool="bash", callID="bash:0", state=state)

    outer = Response("m1").tool("task", "running", {}, metadata={"sessionId": "ses_sub"})
    inner = call(call(Response("s1", "ses_sub"), "running", "b"), "completed", "b")
    later = call(Response("s2", "ses_sub"), "running", "c")
    done = translate(call(outer, "running", "a"), inner, later)
    calls = [(each.id, each.command) for each in of(done, ToolCall)[1:]]
    assert calls == [("bash:0", "a"), ("bash:0#2", "b"), ("bash:0#3", "c")]
    assert [result.output for result in of(done, ToolResult)] == ["b"]
    assert [each.id for each in done.running_calls("ses_sub", "bash:0")] == ["bash:0#3"]


def test_a_python_tool_is_not_taken_for_the_built_in_one_of_its_name():
    python = Response("m").calls("orca00000000001_bash", {"command": "ls"}, output="")
    calls = of(turn(python, shell(), answer()), ToolCall)
    facts = [(call.name, call.kind, call.command) for call in calls]
    assert facts == [("bash", "python", None), ("bash", "shell", "ls")]
