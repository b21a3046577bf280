"""What the Claude translator makes of failures, warnings, hidden work and usage."""

import subprocess
import sys
import time

import msgspec
import pytest

from orca_trio import Limits, Notice, Retrying, ToolCall, ToolResult, UsageUpdate
from orca_trio._backends.claude.messages import TURN, ClaudeMessage
from orca_trio._backends.claude.translator import ClaudeTranslator
from orca_trio.testing import FakeClaude, Fault, Say, Shell
from tests.support import failure_of, result_of

MODEL = "claude-sonnet-4-5"
TOKENS = {"input_tokens": 1000, "output_tokens": 100}
PRICE = 0.0045


def translated(*messages, retries=2):
    return fed(ClaudeTranslator("claude", retries), {"type": TURN}, *messages)


def fed(translator, *messages):
    translator.feed_all(msgspec.convert(messages, list[ClaudeMessage]))
    return translator


def of_type(translator, kind):
    return [event for event in translator.events if isinstance(event, kind)]


def stream(type, **fields):
    return {"type": "stream_event", "event": {"type": type, **fields}}


def system(subtype, **fields):
    return {"type": "system", "subtype": subtype, **fields}


def result(**fields):
    return {"type": "result", "subtype": "success", **fields}


def response(id, block, reason, model=MODEL):
    return [
        stream("message_start", message={"id": id, "model": model, "usage": TOKENS}),
        {"type": "assistant", "message": {"id": id, "content": [block]}},
        stream("message_delta", delta={"stop_reason": reason}),
    ]


def tool_step(id, name="Bash", output="", *, failed=False, model=MODEL, **fields):
    returned = {"tool_use_id": "call", "content": output, "is_error": failed}
    return [
        *response(id, {"type": "tool_use", "id": "call", "name": name}, "tool_use", model),
        {"type": "user", "message": {"content": [returned]}, **fields},
    ]


def api_error(code):
    return {"type": "assistant", "message": {"model": "<synthetic>"}, "error": code}


def api_retry(attempt, seconds, status=429):
    return system("api_retry", attempt=attempt, retry_delay_ms=seconds * 1000, error_status=status)


@pytest.mark.parametrize(
    ("messages", "kind"),
    [
        ([result(result="no", prompt_ending={"kind": "blocked_by_hook"})], "model"),
        ([result(result="", terminal_reason="hook_stopped")], "model"),
        ([api_error("invalid_request"), result(is_error=True, stop_reason="refusal")], "model"),
        ([api_error("model_not_found"), result(is_error=True)], "model"),
        ([api_error("billing_error"), result(is_error=True, api_error_status=429)], "auth"),
        ([api_error("account_on_hold"), result(is_error=True)], "auth"),
        ([result(subtype="error_max_budget_usd", terminal_reason="budget_exhausted")], "limit"),
        ([result(is_error=True, terminal_reason="blocking_limit")], "limit"),
    ],
)
def test_a_permanent_failure_is_known_by_its_code(messages, kind):
    error = translated(*messages).result.err()
    assert (error.kind, error.retryable) == (kind, False)


def test_a_hook_that_stops_a_finished_turn_leaves_its_answer():
    ending = result(result="done", terminal_reason="stop_hook_prevented")
    assert translated(ending).result.ok().output == "done"


@pytest.mark.parametrize(
    "ending", [api_retry(1, 9000), result(is_error=True, api_error_status=429)]
)
def test_a_plans_limit_fails_at_once_with_its_own_reset_time(ending):
    limit = {"status": "rejected", "resetsAt": time.time() + 7200}
    error = translated({"type": "rate_limit_event", "rate_limit_info": limit}, ending).result.err()
    assert (error.kind, error.retry_after) == ("rate_limited", pytest.approx(7200, abs=60))


@pytest.mark.parametrize(("delay", "expected"), [(0.6, None), (20, 20)])
def test_claudes_own_backoff_is_no_retry_after(delay, expected):
    assert translated(api_retry(1, delay), retries=0).result.err().retry_after == expected


def test_the_countdown_of_one_wait_is_one_retry():
    translator = translated(*(api_retry(1, left) for left in (120, 90, 60, 30)))
    assert (translator.result, len(of_type(translator, Retrying))) == (None, 1)


def test_each_subagents_retries_are_bounded_apart():
    def retry(parent, attempt):
        details = {"attempt": attempt, "error_status": 500}
        return {"type": "tool_progress", "parent_tool_use_id": parent, "subagent_retry": details}

    translator = translated(*(retry(parent, n) for n in (1, 2) for parent in "ab"))
    assert [event.parent_id for event in of_type(translator, Retrying)] == list("abab")
    assert fed(translator, retry("a", 3)).result.err().status == 500


@pytest.mark.parametrize(("block", "pings"), [("thinking", 360), ("tool_use", 360), ("text", 0)])
def test_pings_are_progress_for_an_hour_while_work_is_hidden(block, pings):
    opening = stream("content_block_start", content_block={"type": block})
    translator, counted = translated(stream("message_start"), opening), 0
    for _ in range(400):
        translator.progressed = False
        counted += fed(translator, stream("ping")).progressed
    assert counted == pings
    assert not translated(stream("ping")).progressed


def test_closing_a_dead_stream_is_no_progress():
    assert not translated(stream("content_block_stop"), stream("message_stop")).progressed


def test_a_repeated_call_id_gives_both_calls():
    translator = translated(*tool_step("a", output="one"), *tool_step("b", output="two"))
    assert len(of_type(translator, ToolCall)) == 2
    assert [event.output for event in of_type(translator, ToolResult)] == ["one", "two"]


def test_a_tool_that_the_run_lacks_is_a_denial_unless_it_is_made_up():
    absent = {"output": "<tool_use_error>Error: No such tool available", "failed": True}
    translator = translated(*tool_step("a", "Write", **absent), *tool_step("b", "Fly", **absent))
    assert [denial.tool for denial in translator.denials] == ["Write"]


def test_the_cost_is_estimated_until_claude_gives_its_own():
    translator = translated(*tool_step("a"), *tool_step("b"))
    fed(translator, result(model_usage_since_last_result={MODEL: {"inputTokens": 1, "costUSD": 1}}))
    costs = [event.usage.cost_usd for event in of_type(translator, UsageUpdate)]
    assert costs == pytest.approx([PRICE, 2 * PRICE, 1])
    assert translated(*tool_step("a", model="homemade")).usage.cost_usd is None


def test_a_response_whose_tool_never_ends_is_paid_for():
    translator = translated(*tool_step("a")[:-1])
    translator.announce_usage()
    assert translator.usage.cost_usd == pytest.approx(PRICE)


def test_a_plain_turn_loads_no_price_list():
    program = """
import sys
from tests.backends.claude.test_translator import *
answer = response("a", {"type": "text", "text": "hi"}, "end_turn")
assert translated(*answer, result(usage=TOKENS)).result.ok().usage.total
assert "genai_prices" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(("goes_on", "answer"), [(True, "one two"), (False, "two")])
def test_the_part_that_survives_a_broken_stream_is_in_the_answer(goes_on, answer):
    translator = translated(
        *response("a", {"type": "text", "text": "one "}, None)[:-1],
        *[{"type": "user", "isSynthetic": True}] * goes_on,
        *response("b", {"type": "text", "text": "two"}, "end_turn"),
        result(result="two"),
    )
    assert translator.result.ok().output == answer


@pytest.mark.parametrize(("later", "answer"), [([], "one two"), (["three"], "three")])
def test_a_part_that_was_cut_off_joins_only_its_own_answer(later, answer):
    messages = response("a", {"type": "text", "text": "one "}, "max_tokens")
    for text in ["two", *later]:
        messages += response(text, {"type": "text", "text": text}, "end_turn")
    assert translated(*messages, result(result=text)).result.ok().output == answer


def test_what_a_terminal_would_show_is_a_notice():
    servers = [{"name": "dead", "status": "failed"}, {"name": "well", "status": "connected"}]
    translator = translated(
        system("init", session_id="s", mcp_servers=servers),
        system("model_fallback", content="Switched"),
        system("informational", content="Stopped", level="notice"),
        system("informational", content="Chatter", level="info"),
    )
    assert [notice.message for notice in of_type(translator, Notice)] == [
        "the MCP server 'dead' is not available (failed)",
        *("Switched", "Stopped"),
    ]


def test_a_hook_that_gets_in_first_and_changes_a_call_fails_the_turn():
    asked = {
        "type": "control_request",
        "request": {"subtype": "can_use_tool", "tool_use_id": "call"},
    }
    meta = {"id": "call", "input_changed": True, "permission_decision": {"source": "hook"}}
    step = tool_step("a", tool_result_meta=[meta])
    assert translated(*step).result is None  # our own hook spells out a search's folder
    error = translated(asked, *step).result.err()
    assert "PermissionRequest" in error.message
    assert not error.retryable


async def test_a_claude_that_refuses_to_start_has_not_crashed():
    refusal = result(
        is_error=True, errors=["bad JSON"], startup_failure_reason="config_file_invalid"
    )
    outcome = await FakeClaude(at_launch=[Fault.write(refusal), Fault.exit(1)]).run("go")
    assert "bad JSON" in failure_of(outcome, "launch").message


async def test_the_fake_stops_at_the_cap_on_requests(tmp_path):
    agent = FakeClaude(Shell("touch one"), Shell("touch two"), Say("done"), cwd=tmp_path)
    failure_of(await agent.run("go", limits=Limits(requests=1)), "limit")
    assert [path.name for path in tmp_path.iterdir()] == ["one"]
    assert result_of(await agent.run("go", limits=Limits(requests=3))).output == "done"
