"""Failures, caps and usage, from OpenCode's events and what our plugin adds to them."""

import json
import time
from email.utils import formatdate

import attrs
import pytest

from orca_trio import Retrying, ToolCall, Usage
from orca_trio._backends.opencode.translator import OpenCodeTranslator
from tests.backends.opencode.test_translator import (
    OPENING,
    answer,
    flatten,
    of,
    shell,
    translate,
    turn,
)
from tests.backends.opencode.wire import (
    Response,
    api_error,
    compaction,
    event,
    prompted,
    reply,
    retrying,
)

RATES = {"input": 1e6, "output": 2e6, "cache": {"read": 3e6, "write": 4e6}}


class Capped(OpenCodeTranslator):
    """Keeps the count that a turn would."""

    def __init__(self, requests, *items):
        super().__init__("opencode")
        self.left = requests
        self.feed_all([OPENING, prompted(), *flatten(items)])

    @property
    def may_request(self):
        return self.left > 0

    def begin_request(self):
        self.left -= 1


def rejected(status, headers=(), **error):
    body = json.dumps({"error": error})
    reply = {"statusCode": status, "responseHeaders": dict(headers), "responseBody": body}
    return event("orca.rejected", messageID="m", **reply)


def announced(id, *session, **info):
    return Response(id, *session, **info).events[0]


def delegating(*sessions):
    parent = Response("parent")
    for session in sessions:
        state = {"status": "running", "input": {}, "metadata": {"sessionId": session}}
        parent.part("tool", tool="task", callID=session, state=state)
    return parent


@pytest.mark.parametrize(
    ("rejection", "kind", "status", "retryable"),
    [
        (rejected(429), "rate_limited", 429, True),
        (rejected(429, code="insufficient_quota"), "auth", 429, False),
        (rejected(404, code="model_not_found"), "model", 404, False),
        (rejected(529, type="overloaded_error"), "model", 529, True),
    ],
)
def test_a_retry_is_judged_by_the_providers_reply(rejection, kind, status, retryable):
    error = translate(rejection, Response("m"), retrying("no"), retries=0).result.unwrap_err()
    assert (error.kind, error.status, error.retryable) == (kind, status, retryable)


def test_a_long_wait_ends_the_turn_at_once_however_it_is_told():
    end = int(time.time()) + 7200
    for told in (
        [rejected(429, {"retry-after": "7200"}), retrying("no")],
        [rejected(429, {"retry-after-ms": "7200000"}), retrying("no")],
        [rejected(429, {"retry-after": formatdate(end, usegmt=True)}), retrying("no")],
        [rejected(429, type="usage_limit_reached", resets_at=end), retrying("no")],
        [retrying("no", next=end * 1000)],
    ):
        error = translate(Response("m"), *told).result.unwrap_err()
        assert (error.kind, error.retry_after) == ("rate_limited", pytest.approx(7200, abs=60))


def test_a_refusal_is_permanent_and_a_final_error_keeps_the_providers_code():
    no_credit = api_error(429, responseBody='{"error": {"type": "insufficient_quota"}}')
    for error in ({"name": "ContentFilterError", "data": {"message": "no"}}, no_credit):
        assert turn(Response("m").ends(None, error=error)).result.unwrap_err().permanent


def test_announced_calls_that_never_come_are_bounded():
    empty = [Response(f"m{n}").says("so").ends("tool-calls") for n in range(3)]
    stuck = translate(*empty, retries=2)
    assert (len(of(stuck, Retrying)), stuck.result.unwrap_err().kind) == (2, "model")


def test_a_subagents_success_resets_only_its_own_retries():
    fine = Response("s", "ses_a").then(retrying("no", "ses_a")).says("ok").ends()
    again = Response("t", "ses_a").then(retrying("no", "ses_a"))
    assert translate(delegating("ses_a"), fine, again, retries=1).result is None


def test_a_request_over_the_cap_is_held_and_a_repeat_is_not_counted():
    cut = Response("cut").ends("unknown")
    assert Capped(2, cut, shell(), answer()).result is None
    capped = Capped(1, cut, shell(), announced("over"))
    assert (capped.lets_through("m1"), capped.lets_through("over")) == (True, False)
    assert "Limits.requests" in capped.result.unwrap_err().message


def test_a_subagent_finishes_its_calls_though_another_has_met_the_cap():
    busy = Response("a", "ses_a").tool("bash", "running", {})
    capped = Capped(2, delegating("ses_a", "ses_b"), busy, announced("b", "ses_b"))
    assert capped.result is None
    capped.feed_all(busy.tool("bash", "completed", {}).ends("tool-calls").events[-3:])
    assert capped.result.unwrap_err().kind == "limit"


def test_a_subagent_that_is_woken_again_works_for_the_new_call_and_meets_the_cap():
    state = {"metadata": {"sessionId": "ses_a"}}
    first = Response("first").tool("task", "running", {}, **state)
    first.then(*Response("a", "ses_a").says("ok").ends().events)
    first.tool("task", "completed", {}, **state).ends("tool-calls")
    second = Response("second").tool("task", "running", {}, **state)
    capped = Capped(4, first, second, Response("b", "ses_a").calls("read", {}))
    assert of(capped, ToolCall)[-1].parent_id == "call_second"
    capped.feed(announced("over", "ses_a"))
    assert capped.result.unwrap_err().kind == "limit"


def test_a_request_that_fails_the_turn_is_left_for_another_attempt():
    refused = Response("m").ends(None, error=api_error(429))
    assert Capped(2, shell(), refused, reply(refused.info)).left == 1
    assert Capped(2, shell(), answer(), reply(answer().info)).left == 0
    assert Capped(2, Response("m").tool("bash", "running", {})).left == 1


@pytest.mark.parametrize("overflow", [False, True])
def test_a_compaction_is_no_step_of_the_agents(overflow):
    before = [shell(), Response("refused").ends(None)] if overflow else [shell()]
    summary = Response("sum", summary=True).says("so far").ends()
    last = answer()
    capped = Capped(2, *before, compaction(overflow=overflow), summary, last, reply(last.info))
    assert (capped.result.unwrap().output, capped.left) == ("done", 0)


def test_a_compaction_after_the_answer_does_not_break_the_cap():
    capped = Capped(1, answer("real"), compaction(), announced("sum", summary=True))
    assert capped.result.unwrap().output == "real"


@pytest.mark.parametrize(
    ("counts", "written"),
    [
        (
            {"input_tokens": 7, "output_tokens": 5}
            | {"cache_read_input_tokens": 3, "cache_creation_input_tokens": 2},
            2,
        ),
        ({"input_tokens": 10, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 3}}, 0),
        (
            {"prompt_tokens": 10, "completion_tokens": 5}
            | {"prompt_tokens_details": {"cached_tokens": 3}},
            0,
        ),
        (
            {"promptTokenCount": 10, "cachedContentTokenCount": 3}
            | {"candidatesTokenCount": 4, "thoughtsTokenCount": 1},
            0,
        ),
    ],
)
def test_a_response_that_is_stopped_in_a_tool_is_counted_once(counts, written):
    bills = [event("orca.billed", messageID=id, usage=counts, rates=RATES) for id in ("m1", "m2")]
    stopped = translate(shell("m1"), *bills, Response("m2").tool("bash", "running", {}))
    before = stopped.usage
    stopped.count_unreported_responses()
    stopped.count_unreported_responses()
    assert stopped.usage == before + Usage(7, 5, 3, written, 26.0 + 4 * written)


def test_a_count_that_comes_after_the_stop_is_not_added_to_the_providers():
    response = Response("m").says("so")
    bill = event("orca.billed", messageID="m", usage={"input_tokens": 7})
    stopped = translate(response, bill)
    stopped.count_unreported_responses()
    stopped.feed_all(response.ends().events[-2:])
    assert stopped.usage.total == 7


def test_a_model_that_opencode_cannot_price_has_its_list_price():
    usage = turn(Response("m", modelID="claude-sonnet-4-5").says("hi").ends(cost=0)).usage
    assert attrs.evolve(usage, cost_usd=round(usage.cost_usd * 1e6, 2)) == Usage(10, 3, 4, 5, 94.95)
