"""`FakeBackend` gives a provider's failures the outcomes that a real backend should."""

import pytest
import trio

from orca_trio import Limits, Retrying, Timeouts, ToolCall
from orca_trio.testing import Delegate, FakeBackend, ProviderError, ThinkSilently, UsageLimit
from tests.support import collect, failure_of, result_of


@pytest.mark.parametrize(
    ("step", "kind", "retryable", "retry_after", "retries"),
    [
        (UsageLimit(7200), "rate_limited", True, 7200, 0),
        (ProviderError("no_credit"), "auth", False, None, 0),
        (ProviderError("overflow"), "limit", False, None, 0),
        (ProviderError("unknown_model"), "model", False, None, 0),
        (ProviderError("refusal"), "model", False, None, 0),
        (ProviderError("overloaded"), "model", True, None, 2),
        (ProviderError("missing_tool_call"), "model", True, None, 2),
    ],
)
async def test_each_failure_has_its_outcome(step, kind, retryable, retry_after, retries):
    events, outcome = await collect(FakeBackend(step, tag="mine"), "go", limits=Limits(retries=2))
    error = failure_of(outcome, kind)
    assert (error.backend, error.retryable, error.retry_after) == ("mine", retryable, retry_after)
    assert sum(isinstance(event, Retrying) for event in events) == retries


@pytest.mark.parametrize("step", [UsageLimit(times=2), ProviderError("overloaded", times=5)])
async def test_the_session_carries_on_after_a_passing_failure(step):
    script = [Delegate("once"), step, "finished"]
    fake = FakeBackend(script, "elsewhere", "next", limits=Limits(retries=1))
    session_id = (await fake.run("go")).session_id
    assert result_of(await fake.run("another session")).output == "elsewhere"
    assert (await fake.run("go on", resume=session_id)).error.retryable
    events, outcome = await collect(fake, "go on", resume=session_id)
    assert result_of(outcome).output == "finished"
    assert not any(isinstance(event, ToolCall) for event in events)
    assert result_of(await fake.run("more", resume=session_id)).output == "next"


async def test_silent_thinking_is_not_idle(autojump_clock):
    outcome = await FakeBackend([ThinkSilently(600), "42"]).run("go", timeouts=Timeouts(idle=7))
    assert (result_of(outcome).output, trio.current_time()) == ("42", 600)


async def test_silent_thinking_ends_on_its_event(autojump_clock):
    enough = trio.Event()
    async with FakeBackend([ThinkSilently(until=enough), "42"]).autonomous("go") as convo:
        await trio.sleep(405)
        enough.set()
        assert result_of(await convo.await_result()).output == "42"
    assert trio.current_time() == 405
