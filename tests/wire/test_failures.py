"""The one place where failures are classified, and the one where tokens are priced."""

import subprocess
import sys
import time

import pytest

from orca_trio import Retrying, Usage
from orca_trio.adapter import Translator, describe_failure, load_prices, priced

QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("text", "given", "kind", "retryable"),
    [
        (QUOTA, {"status": 429, "code": "insufficient_quota"}, "auth", False),
        (f'429 {{"message": "{QUOTA}", "code": "insufficient_quota"}}', {}, "auth", False),
        ('{"type": "insufficient_quota"}', {"code": "usageLimitExceeded"}, "auth", False),
        (QUOTA, {"status": 429}, "rate_limited", True),
        ("Your credit balance is too low to access the API", {"status": 400}, "auth", False),
        ("RESOURCE_EXHAUSTED: has exceeded its monthly spending cap", {}, "auth", False),
        ("Insufficient Balance", {"status": 402}, "auth", False),
        ("Resource has been exhausted", {}, "rate_limited", True),
        (
            "ThrottlingException: Too many tokens, please wait",
            {"status": 400},
            "rate_limited",
            True,
        ),
        ("You've hit your session limit", {}, "rate_limited", True),
        ("no", {"code": "model_not_found", "status": 403}, "model", False),
        ("The model `x-1.5` does not exist", {}, "model", False),
        ("no", {"code": "refusal"}, "model", False),
        ("a refusal of the connection", {}, "model", True),
        ("authentication service is down", {"status": 503}, "model", True),
        ("Overloaded", {"code": "overloaded_error"}, "model", True),
        ("stopped", {"code": "error_max_turns"}, "limit", False),
        ("nothing known", {"code": "brand_new", "status": 401}, "auth", False),
        *(
            (overflow, {"status": 400}, "limit", False)
            for overflow in (
                "prompt is too long: 213462 tokens > 200000 maximum",
                "Input is too long for requested model",
                "The input token count (1196265) exceeds the maximum number of tokens allowed",
                "This model's maximum prompt length is 131072 but the request contains more",
                "Please reduce the length of the messages or completion",
                "the request exceeds the available context size",
                "Your request exceeded model token limit: 262144",
                "prompt token count of 9 exceeds the limit of 8",
                "Range of input length should be [1, 30720]",
            )
        ),
    ],
)
def test_the_code_comes_before_the_status_and_that_before_the_words(text, given, kind, retryable):
    error = describe_failure("x", text, **given)
    assert (error.kind, error.retryable) == (kind, retryable)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("Please try again in 1h2m3.5s.", 3723.5),
        ("Please try again in 250ms", 0.25),
        ("Try again in ~2 hours, 5 minutes", 7500),
        ("Try again in 2 hours and 5 minutes", 7500),
        ("Try again in 1 month", None),
        ("Retry-After: 120", 120),
        ('{"retry-after": "120", "retry-after-ms": "9"}', 120),
        ('"retryDelay": "34s"', 34),
        ('{"resets_in_seconds": 90}', 90),
        ('{"resets_at": 1}', 0),
        ("try again in a while", None),
    ],
)
def test_a_wait_is_read_from_the_words_if_it_must_be(text, seconds):
    assert describe_failure("x", text, status=429).retry_after == seconds
    assert describe_failure("x", text, status=429, retry_after=7).retry_after == 7


def test_a_reset_time_becomes_a_wait():
    text = f'{{"resets_at": {int(time.time()) + 7200}}}'
    assert 7100 < describe_failure("x", text, status=429).retry_after <= 7200


class Bare(Translator):
    def feed(self, message):
        pass


def test_each_subagent_has_its_own_retries_and_some_failures_get_none():
    translator = Bare("x", retries=2)
    for parent_id in ("a", "b", None) * 2:
        translator.retry("busy", status=529, parent_id=parent_id)
    assert [e.attempt for e in translator.events if isinstance(e, Retrying)] == [1, 1, 1, 2, 2, 2]
    assert translator.result is None
    for given in ({"retry_after": 300}, {"code": "insufficient_quota"}):
        (translator := Bare("x")).retry("no", status=429, **given)
        assert (translator.events, translator.result.is_err()) == ([], True)


async def test_tokens_are_priced_by_their_kind_and_an_unknown_model_is_not():
    await load_prices()
    usage = Usage(input=1000, output=100, cache_read=10_000, cache_write=2000)
    dollars = (1000 * 3 + 100 * 15 + 10_000 * 0.3 + 2000 * 3.75) / 1e6
    for name in ("claude-sonnet-4-5", "anthropic/claude-sonnet-4-5-20250929"):
        assert priced(usage, name).cost_usd == pytest.approx(dollars)
    assert priced(usage, "us.anthropic.claude-sonnet-4-5-20250929-v1:0").cost_usd >= dollars
    assert [priced(usage, name) for name in ("scripted", "", None)] == [usage] * 3


def test_the_price_list_is_not_loaded_until_it_is_needed():
    code = "import orca_trio.testing, sys; sys.exit('genai_prices' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
