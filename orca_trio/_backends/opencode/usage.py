"""The tokens and the price of one model response.

OpenCode reports them only once the response's tools have ended, and never if it is stopped first.
So our plugin also passes on the provider's own counts, as the stream ends.
"""

from __future__ import annotations

import attrs

from ...adapter import Usage, amount, count, dig, priced

_TOKENS_IN_A_RATE = 1_000_000


def usage_of_step(step: object, model: str) -> Usage:
    """What OpenCode reports."""
    tokens = dig(step, "tokens")
    usage = Usage(
        count(dig(tokens, "input")),
        count(dig(tokens, "output")) + count(dig(tokens, "reasoning")),
        count(dig(tokens, "cache", "read")),
        count(dig(tokens, "cache", "write")),
    )
    return _at_cost(usage, amount(dig(step, "cost")), model)


def usage_of_stream(report: object, model: str) -> Usage:
    """What the plugin reports: the provider's `usage`, and OpenCode's `rates` for the model."""
    usage, rates = _providers_counts(dig(report, "usage")), dig(report, "rates")
    tokens_at_rates = (
        (usage.input, dig(rates, "input")),
        (usage.output, dig(rates, "output")),
        (usage.cache_read, dig(rates, "cache", "read")),
        (usage.cache_write, dig(rates, "cache", "write")),
    )
    cost = sum(tokens * (amount(rate) or 0) for tokens, rate in tokens_at_rates)
    return _at_cost(usage, cost / _TOKENS_IN_A_RATE, model)


def _at_cost(usage: Usage, cost: float | None, model: str) -> Usage:
    """OpenCode gives a cost of 0 where it has no price, as for a provider that the user added."""
    if cost:
        return attrs.evolve(usage, cost_usd=cost)
    return priced(usage, model) if model and usage.total else usage


def _providers_counts(counts: object) -> Usage:
    """Read Anthropic's, OpenAI's or Google's. Only the first leaves cached tokens out of input."""

    def total(*paths: str) -> int:
        return sum(count(dig(counts, *path.split("."))) for path in paths)

    included = total(
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cachedContentTokenCount",
    )
    return Usage(
        max(0, total("input_tokens", "prompt_tokens", "promptTokenCount") - included),
        total("output_tokens", "completion_tokens", "candidatesTokenCount", "thoughtsTokenCount"),
        total("cache_read_input_tokens") or included,
        total("cache_creation_input_tokens"),
    )
