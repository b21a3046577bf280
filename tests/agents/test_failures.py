"""Each way in which a provider fails, and what it comes to on every CLI, as in docs/errors.md."""

import pytest

import orca_trio
from orca_trio import Failed, Limits
from orca_trio.testing import HttpError, ProviderError, ScriptedModel, UsageLimit

pytestmark = pytest.mark.agents

RESET = 7200
# The step, and then the kind, whether it is retryable, and the statuses that the APIs give it. None
# stands for a failure inside a stream. Only the last row has a time to wait for.
FAILURES = {
    "a bad key": (HttpError(401), "auth", False, {401}),
    "no credit": (ProviderError("no_credit"), "auth", False, {400, 402, 429}),
    "a bad request": (HttpError(400), "model", False, {400}),
    "an unknown model": (ProviderError("unknown_model"), "model", False, {404}),
    "a refusal": (ProviderError("refusal"), "model", False, {None, 400}),
    "an overflow": (ProviderError("overflow"), "limit", False, {None, 400}),
    "an outage": (HttpError(500), "model", True, {500}),
    "overload": (ProviderError("overloaded"), "model", True, {None, 503, 529}),
    "throttling": (HttpError(429), "rate_limited", True, {429}),
    "a usage limit": (UsageLimit(resets_in=RESET), "rate_limited", True, {429}),
}


def is_right(outcome, step, kind, retryable, statuses):
    if not isinstance(outcome, Failed):
        return False
    error = outcome.error
    if isinstance(step, UsageLimit):
        # With an API key, Claude tells only its own delay, which is up to a quarter longer.
        latest = RESET * 1.25 if error.backend == "claude" else RESET + 60
        waits_right = RESET - 120 < (error.retry_after or 0) <= latest
    else:
        waits_right = error.retry_after is None
    return (
        (error.kind, error.retryable) == (kind, retryable)
        and error.status in statuses
        and waits_right
    )


@pytest.mark.parametrize("world", ["usual", "other"])
async def test_each_failure_has_its_kind_status_and_wait(name, world):
    """The other world has a plan's token for Claude, and chat completions for OpenCode and Pi."""
    if (name, world) == ("codex", "other"):
        rows = {"a usage limit": FAILURES["a usage limit"]}  # it speaks one API
    else:
        rows = FAILURES
    other, wrong = world == "other", {}
    async with ScriptedModel(subscription=other, chat_completions=other) as model:
        agent = getattr(orca_trio, name)(**model.options, limits=Limits(retries=0))
        async with agent.warm() as warm:
            for what, row in rows.items():
                if not is_right(outcome := await warm.run(model.prompt(row[0])), *row):
                    wrong[what] = outcome
    assert wrong == {}
