"""Codex's messages as events and replies."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import (
    Denial,
    Retrying,
    Started,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
    UsageUpdate,
    UserMessage,
)
from orca_trio._backends.codex.items import script_of
from orca_trio._backends.codex.translator import FOLLOW, HELD, CodexTranslator
from tests.backends.codex import wire

ONE_RESPONSE = Usage(input=10, output=2, cache_read=3, cache_write=4)
CHILD = {"thread": "child", "turn": "child-turn"}


def translate(*messages, before=(), sandboxed=True):
    translator = CodexTranslator("codex", 2)
    translator.feed_all(
        [wire.note(FOLLOW, sandboxed=sandboxed), *before, *wire.begins(), *messages]
    )
    return translator


def reply_to(*messages, **settings):
    return translate(*messages, wire.ends(), **settings).result.unwrap()


def test_a_command_and_an_answer():
    command = wire.runs("/bin/bash -lc 'exit 3'", "oops", 3)
    translator = translate(*command, wire.counts(1), *wire.says("no"), wire.counts(2), wire.ends())
    assert translator.events == [
        Started(wire.THREAD),
        ToolCall("call", "exec_command", {"command": "exit 3", "cwd": "/w"}),
        ToolResult("call", "oops", is_error=True),
        UsageUpdate(ONE_RESPONSE),
        TextDelta("no", message_id="message"),
        UsageUpdate(ONE_RESPONSE + ONE_RESPONSE),
    ]
    assert translator.result.unwrap().output == "no"


def test_started_waits_until_the_thread_holds_the_prompt():
    translator = CodexTranslator("codex")
    translator.feed_all([wire.note(FOLLOW), *wire.begins()[:2]])
    assert (translator.turn_id, translator.events) == (wire.TURN, [])


@given(st.text())
def test_a_command_is_what_the_model_wrote(command):
    assert script_of(shlex.join(["/bin/zsh", "-lc", command])) == command


def test_a_progress_note_is_not_the_answer():
    notes = [wire.says(text, text, phase="commentary") for text in ("before", "after")]
    assert reply_to(*notes[0], *wire.says("answer"), *notes[1]).output == "answer"


def test_text_that_was_not_streamed_arrives_once():
    whole = wire.says("whole")[2]
    assert translate(whole).events[1:] == [TextDelta("whole", message_id="message")]


def test_earlier_turns_and_other_threads_are_ignored():
    foreign = [
        *wire.runs("late", turn="earlier"),
        *wire.says("stale", turn="earlier"),
        *wire.says("other", thread="other"),
        wire.ends(turn="earlier"),
        wire.ends(thread="other"),
    ]
    translator = translate(*foreign, before=foreign)
    assert (translator.events, translator.result) == ([Started(wire.THREAD)], None)


@pytest.mark.parametrize("replayed", [[wire.counts(7, turn="earlier")], []], ids=["resume", "fork"])
def test_a_repeated_count_is_not_spending(replayed):
    retried = [wire.counts(7), wire.retries("cut"), *wire.says("a"), wire.counts(8), wire.counts(8)]
    assert reply_to(*retried, before=replayed).usage == ONE_RESPONSE


def test_a_first_response_that_shows_nothing_is_counted():
    reply = reply_to(wire.counts(8), *wire.says("a"), wire.counts(9))
    assert reply.usage == ONE_RESPONSE + ONE_RESPONSE


def test_a_subagent_is_marked_and_counted_and_does_not_end_the_turn():
    translator = translate(
        *wire.spawns("child"),
        wire.counts(1),
        *wire.begins(**CHILD),
        *wire.says("inner", **CHILD),
        wire.counts(1, **CHILD),
        wire.ends(**CHILD),
    )
    assert TextDelta("inner", parent_id="spawn", message_id="message") in translator.events
    assert (translator.result, translator.usage) == (None, ONE_RESPONSE + ONE_RESPONSE)
    translator.feed(wire.ends())
    assert translator.result.unwrap().output == ""


def test_a_reconnection_voids_its_text_and_can_end_well():
    cut = [wire.delta("hal", "first"), wire.retries("cut")]
    translator = translate(*cut, *wire.says("whole", "second"), wire.ends())
    assert Retrying(1, "Reconnecting... 1/5: cut", message_id="first") in translator.events
    assert translator.result.unwrap().output == "whole"


@pytest.mark.parametrize(
    ("status", "kind", "repeats"), [(401, "auth", 1), (429, "rate_limited", 2), (500, "model", 2)]
)
def test_retries_are_bounded(status, kind, repeats):
    translator = translate(*[wire.retries("no", status)] * 9)
    assert sum(isinstance(event, Retrying) for event in translator.events) == repeats
    assert (translator.result.unwrap_err().kind, translator.ended) == (kind, False)


@pytest.mark.parametrize(
    ("message", "info", "kind", "retryable"),
    [
        ('{"error": {"message": "bad"}}', "other", "model", False),
        ("no", {"httpConnectionFailed": {"httpStatusCode": 401}}, "auth", False),
        ("Missing environment variable: `KEY`.", "other", "auth", False),
        ("no", {"responseTooManyFailedAttempts": {"httpStatusCode": 429}}, "rate_limited", True),
        ("no", "usageLimitExceeded", "rate_limited", True),
        ("no", "contextWindowExceeded", "limit", False),
        ("Incomplete response returned, reason: max_output_tokens", "other", "limit", False),
        ("no", "internalServerError", "model", True),
    ],
)
def test_a_failed_turn(message, info, kind, retryable):
    failed = wire.ends("failed", {"message": message, "codexErrorInfo": info})
    error = translate(*wire.says("some text"), failed).result.unwrap_err()
    assert (error.kind, error.retryable) == (kind, retryable)


@pytest.mark.parametrize("status", ["interrupted", "something new", None])
def test_only_a_completed_turn_is_a_success(status):
    assert translate(*wire.says("text"), wire.ends(status)).result.is_err()


def test_a_call_that_the_sandbox_blocks_has_no_item_and_is_shown_anyway():
    complaint = "touch: cannot touch 'x': Read-only file system"
    output = f"Process exited with code 1\nOutput:\n{complaint}\n"
    blocked = wire.raw("exec_command", '{"cmd": "touch x"}', output)
    assert translate(*blocked).events[1:] == [
        ToolCall("raw", "exec_command", {"command": "touch x", "cwd": None}),
        ToolResult("raw", f"{complaint}\n", is_error=True),
    ]
    assert reply_to(*blocked).denials == (Denial("exec_command", complaint),)
    assert reply_to(*blocked, sandboxed=False).denials == ()


def test_a_command_left_in_the_background_is_closed_with_the_turn():
    translator = translate(wire.runs("serve")[0], wire.counts(1), wire.ends())
    assert [type(event) for event in translator.events[1:]] == [ToolCall, ToolResult, UsageUpdate]


def test_a_held_call_has_one_result_however_it_ends():
    def held(id, **more):
        return wire.note(HELD, id=id, name="exec_command", input={"command": id}, **more)

    translator = translate(
        *(held("ran"), *wire.runs("ran", "out", id="ran")),
        *(held("refused"), held("refused", refusal="no")),
        *(held("raw"), *wire.raw("exec_command", "{}", "Process exited with code 1\nOutput:\nx")),
        held("unreported"),
        wire.ends(),
    )
    calls = [event.command for event in translator.events if isinstance(event, ToolCall)]
    assert calls == ["ran", "refused", "raw", "unreported"]
    results = [event.is_error for event in translator.events if isinstance(event, ToolResult)]
    assert results == [False, True, True, True]


def test_an_mcp_tool_cannot_pass_for_one_of_codexs_own():
    items = [
        wire.item("started", "mcpToolCall", n, server="s", tool=n) for n in ("a", "view_image")
    ]
    calls = translate(*items).events[1:]
    assert [(c.name, c.kind) for c in calls] == [("a", "mcp"), ("mcp__s__view_image", "mcp")]


def test_a_message_voids_the_response_that_it_cuts_off_and_any_earlier_answer():
    translator = translate(*wire.says("stale", "old"), wire.counts(1), wire.delta("hal", "half"))
    translator.untaken["sent"] = "Stop."
    end = wire.ends()
    end["params"]["turn"]["items"] = [{"type": "agentMessage", "id": "old", "text": "stale"}]
    taken = wire.item("started", "userMessage", "user", clientId="sent")
    translator.feed_all([taken, *wire.says("", "new"), wire.counts(2), end])
    voided, message = (e for e in translator.events if isinstance(e, Retrying | UserMessage))
    assert (type(voided), voided.message_id, message) == (Retrying, "half", UserMessage("Stop."))
    assert translator.result.unwrap().output == ""
