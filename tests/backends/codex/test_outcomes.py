"""What a turn comes to when the provider, a hook or the model does not behave."""

import json
import time
from datetime import datetime, timedelta

import pytest

from orca_trio import Notice, Retrying, ToolCall, ToolResult, UsageUpdate
from orca_trio._backends.codex.errors import seconds_to_reset, wait_in_log
from orca_trio._backends.codex.items import call_behind
from orca_trio._backends.codex.translator import (
    FOLLOW,
    HELD,
    MCP_STATUS,
    RATE_LIMITS,
    REQUEST,
    WAITS,
    CodexTranslator,
)
from tests.backends.codex import wire
from tests.backends.codex.test_translator import CHILD, ONE_RESPONSE, reply_to, translate


class Capped(CodexTranslator):
    """Keeps the count that a turn would."""

    def __init__(self, requests, *messages):
        super().__init__("codex")
        self.left = requests
        self.feed_all([wire.note(FOLLOW, capped=True), *wire.begins(), *messages])

    @property
    def may_request(self):
        return self.left > 0

    def begin_request(self):
        self.left -= 1


def error_of(*messages):
    return translate(*messages).result.unwrap_err()


def failed(message, code):
    return wire.ends("failed", {"message": message, "codexErrorInfo": code})


def of_type(translator, kind):
    return [event for event in translator.events if isinstance(event, kind)]


def hook_ended(event, status):
    run = {"eventName": event, "status": status, "entries": [{"text": "not today"}]}
    return wire.note("hook/completed", run=run)


def following(**facts):
    translator = CodexTranslator("codex")
    translator.feed_all([wire.note(FOLLOW, **facts), *wire.begins()])
    return translator


@pytest.mark.parametrize(
    ("message", "code", "kind", "status"),
    [
        ("no", "modelNotFound", "model", 404),
        ("no", "cyberPolicy", "model", None),
        ("no", "bioPolicy", "model", None),
        ("no", "projectSpendLimitExceeded", "auth", 429),
        ("Quota exceeded. Check your plan.", "usageLimitExceeded", "auth", 429),
        ("To use Codex with your ChatGPT plan, upgrade.", "usageLimitExceeded", "auth", 429),
    ],
)
def test_what_no_repeat_could_mend(message, code, kind, status):
    error = error_of(failed(message, code))
    assert (error.kind, error.status, error.retryable) == (kind, status, False)


def test_a_usage_limit_lasts_until_its_full_windows_end():
    now = int(time.time())
    windows = {
        "primary": {"usedPercent": 100, "resetsAt": now + 600},
        "secondary": {"usedPercent": 40, "resetsAt": now + 90_000},
    }
    error = error_of(wire.note(RATE_LIMITS, rateLimits=windows), failed("no", "usageLimitExceeded"))
    assert (error.kind, error.retry_after) == ("rate_limited", pytest.approx(600, abs=30))


@pytest.mark.parametrize(("said", "hour"), [("12:05 AM", 0), ("12:05 PM", 12), ("5:05 PM", 17)])
def test_without_windows_the_message_tells_when(said, hour):
    year = (datetime.now() + timedelta(days=400)).year
    seconds = seconds_to_reset(None, f"Try again at Mar 2nd, {year} {said}.")
    end = datetime(year, 3, 2, hour, 6).timestamp()
    assert time.time() + seconds == pytest.approx(end, abs=30)
    assert seconds_to_reset(None, "Try again at Feb 31st, 2099 1:05 PM.") is None


def test_only_a_long_wait_that_the_provider_asks_for_ends_the_turn():
    line = "WARN codex_core::responses_retry: x \x1b[3mturn_id\x1b[0m=t a=1 delay={} {}"
    assert wait_in_log(line.format("250.5ms", "http_status_code=429")) == ("t", 0.2505)
    assert wait_in_log(line.format("400s", "error_kind=stream")) is None
    throttled = wire.retries("no", 429)
    assert translate(wire.note(WAITS, seconds=3), throttled).result is None
    error = error_of(throttled, wire.note(WAITS, seconds=7200))
    assert (error.kind, error.status, error.retry_after) == ("rate_limited", 429, 7200)


def test_a_request_that_fails_the_turn_is_left_for_another_attempt():
    step = [wire.note(REQUEST), *wire.runs("ls"), wire.counts(1)]
    assert Capped(2, *step).left == 1
    assert Capped(2, *step, wire.note(REQUEST), failed("no", "usageLimitExceeded")).left == 1
    assert Capped(2, *step, wire.note(REQUEST), *wire.says("done"), wire.ends()).left == 0
    assert Capped(2, *[wire.note(REQUEST)] * 2).result is None
    assert Capped(2, *[wire.note(REQUEST)] * 3).result.unwrap_err().kind == "limit"


def test_a_cap_that_codex_does_not_keep_is_not_ignored():
    error = Capped(5, *wire.runs("ls")).result.unwrap_err()
    assert (error.kind, "Limits.requests" in error.message) == ("launch", True)


def test_refused_websockets_use_up_no_retries():
    refused = [wire.retries("403 Forbidden, url: wss://host.invalid/v1", 403)] * 5
    assert reply_to(*refused, *wire.says("by HTTPS")).output == "by HTTPS"


def test_a_subagents_response_restarts_only_its_own_count_of_retries():
    child = [*wire.says("a", **CHILD), wire.counts(1, **CHILD)]
    cut = wire.retries("cut")
    translator = translate(*wire.spawns("child"), *wire.begins(**CHILD), cut, *child, cut)
    assert [event.attempt for event in of_type(translator, Retrying)] == [1, 2]


@pytest.mark.parametrize("run", [("userPromptSubmit", "blocked"), ("sessionStart", "stopped")])
def test_a_turn_that_a_hook_stops_has_failed_for_good(run):
    error = error_of(hook_ended(*run), wire.ends())
    assert ("not today" in error.message, error.retryable) == (True, False)


def test_other_hooks_leave_the_answer_standing():
    before, after = hook_ended("preToolUse", "blocked"), hook_ended("stop", "stopped")
    assert reply_to(before, *wire.says("done"), after).output == "done"


@pytest.mark.parametrize("calls", [0, 1])
def test_a_last_response_that_holds_nothing_is_a_failure_and_is_paid_for(calls):
    earlier = [*wire.says("I will", phase="commentary"), *wire.runs("ls"), wire.counts(1)] * calls
    translator = translate(*earlier, wire.counts(calls + 1), wire.ends())
    assert translator.result.unwrap_err().retryable
    assert translator.usage.total == ONE_RESPONSE.total * (calls + 1)
    assert reply_to(*earlier, *wire.says(""), wire.counts(calls + 1)).usage == translator.usage


def test_the_answer_has_all_its_parts():
    parts = [*wire.says("one", "a", "partial_answer"), *wire.says("two", "b", "final_answer")]
    assert reply_to(*parts).output == "one\n\ntwo"


def test_a_search_is_shown_with_its_query():
    stages = {"started": "", "completed": "trio"}
    events = translate(*(wire.item(s, "webSearch", "w", query=q) for s, q in stages.items())).events
    assert events[1:] == [ToolCall("w", "web_search", {"query": "trio"}), ToolResult("w", "")]


def test_calls_with_one_id_each_have_their_events():
    held = wire.note(HELD, id="call", name="exec_command", input={"command": "b"})
    begun, ended = wire.runs("c", "C")
    translator = translate(
        *(*wire.spawns("child"), *wire.begins(**CHILD), *wire.runs("a", "A"), wire.counts(1)),
        *(held, *wire.runs("b", "B"), wire.counts(2)),
        *(begun, *wire.runs("d", "D", **CHILD), ended),
    )
    commands = {call.id: call.command for call in of_type(translator, ToolCall)}
    pairs = [(commands[result.id], result.output) for result in of_type(translator, ToolResult)]
    assert pairs[1:] == [("a", "A"), ("b", "B"), ("d", "D"), ("c", "C")]


def test_an_earlier_call_with_the_same_id_does_not_vouch_for_a_later_one(tmp_path):
    call, output = (each["params"]["item"] for each in wire.raw("exec_command", "{}", "out"))
    for entries, expected in (([call, output], None), ([call, output, call], call)):
        lines = [json.dumps({"payload": entry}) for entry in ({"turn_id": "t"}, *entries)]
        (tmp_path / "transcript").write_text("\n".join(lines))
        assert call_behind(str(tmp_path / "transcript"), "t", "raw") == expected


def test_an_interrupted_command_has_failed_and_a_subagent_is_still_counted():
    running = [wire.runs("a")[0], wire.runs("b", id="inner", **CHILD)[0]]
    translator = translate(
        *(*wire.spawns("child"), *wire.begins(**CHILD), *running),
        *(wire.counts(1), wire.ends("interrupted"), wire.counts(1, **CHILD)),
    )
    assert [result.is_error for result in of_type(translator, ToolResult)] == [False, True, True]
    assert translator.usage == ONE_RESPONSE + ONE_RESPONSE


def test_what_degrades_a_run_is_noticed():
    translator = translate(
        *(wire.note(MCP_STATUS, name="docs", status=status) for status in ("starting", "failed")),
        wire.item("completed", "contextCompaction", "c"),
        wire.note("model/rerouted", fromModel="large", toModel="small"),
        hook_ended("postToolUse", "failed"),
    )
    words = ["docs", "compacted", "small", "not today"]
    assert all(w in n.message for w, n in zip(words, of_type(translator, Notice), strict=True))


def test_each_response_has_the_price_of_the_model_that_gave_it():
    translator = following(model="gpt-5")
    for number, model in enumerate(("gpt-5-nano", "a model of my own", ""), 1):
        rerouted = wire.note("model/rerouted", toModel=model)
        translator.feed_all([*wire.says("a"), wire.counts(number), rerouted])
    first, second, third = (event.usage.cost_usd for event in of_type(translator, UsageUpdate))
    assert (0 < second - first < first, third) == (True, None)


@pytest.mark.parametrize("keeps_idle", [False, True])
def test_a_stream_that_dies_in_hidden_reasoning(keeps_idle):
    translator = following(keepsIdle=keeps_idle)
    translator.feed(wire.item("started", "reasoning", "r"))
    assert translator.works_silently
    translator.feed(wire.retries("idle timeout waiting for SSE"))
    assert not translator.works_silently
    if keeps_idle:
        assert translator.result.unwrap_err().kind == "timeout"
    else:
        assert (translator.result, len(of_type(translator, Retrying))) == (None, 1)
