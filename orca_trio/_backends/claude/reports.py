"""Reads what Claude reports about a turn: its usage, its warnings, its waits and how it ended."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ...adapter import Usage, amount, count, dig, listed, mapping, priced, seconds_until, string
from .messages import ClaudeMessage

SESSION_NOT_FOUND = ("No conversation found", "does not match any session")

_STOPPED_BY_A_HOOK = ("hook_stopped", "tool_deferred")
_CHANGES_OF_MODEL = ("model_fallback", "model_refusal_fallback")
_FIRST_BACKOFF_SECONDS, _MOST_DOUBLINGS, _MOST_JITTER = 0.5, 10, 1.25


class TurnSpending:
    """A turn's usage. Claude prices it only in a result, so until then the cost is an estimate."""

    def __init__(self) -> None:
        self._settled = Usage()
        self._estimated = Usage()
        self._unpriced: list[tuple[Usage, str]] = []

    @property
    def needs_prices(self) -> bool:
        """Whether `total` would look in the price list."""
        return any(model for _, model in self._unpriced)

    def add_response(self, usage: object, model: str) -> None:
        """Count a response. It is priced only in `total`, so a plain run loads no price list."""
        self._unpriced.append((tokens_in(usage), model))

    def settle(self, result: ClaudeMessage) -> None:
        """Put a result's figures, if it has any, in place of the estimates since the last."""
        if (used := _usage_of(result)).total:
            self._settled += used
            self._estimated, self._unpriced = Usage(), []

    def total(self) -> Usage:
        """All that has been used so far."""
        for used, model in self._unpriced:
            self._estimated += priced(used, model) if model else used
        self._unpriced.clear()
        return self._settled + self._estimated


def tokens_in(usage: object) -> Usage:
    """The counts in a `usage` of Anthropic's API."""
    names = ("input", "output", "cache_read_input", "cache_creation_input")
    return Usage(*(count(dig(usage, f"{name}_tokens")) for name in names))


def warnings_in(message: ClaudeMessage) -> Iterator[str]:
    """What a system message says that a person at Claude's own terminal would have been shown."""
    if message.subtype == "init":
        for server in listed(message.mcp_servers):
            if (status := dig(server, "status")) in ("failed", "needs-auth"):
                yield f"the MCP server {dig(server, 'name')!r} is not available ({status})"
    elif message.subtype == "compact_boundary":
        yield "the context was compacted"
    elif text := string(message.content):
        is_shown = message.subtype == "informational" and message.level != "info"
        if is_shown or message.subtype in _CHANGES_OF_MODEL:
            yield text


def wait_asked_for(attempt: int, delay: float | None) -> float | None:
    """The delay before a retry, unless it is Claude's own backoff and not the API's wish.

    Claude adds up to a quarter to either, and does not tell how much.
    """
    backoff = _FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, _MOST_DOUBLINGS)
    return None if not delay or backoff <= delay <= backoff * _MOST_JITTER else delay


def wait_for_limit(limit: object) -> float | None:
    """The seconds until a plan's limit ends, if this `rate_limit_info` says that one is reached."""
    ends = amount(dig(limit, "resetsAt"))
    is_reached = dig(limit, "status") == "rejected" and not dig(limit, "isUsingOverage")
    return seconds_until(ends) if ends and is_reached else None


def was_stopped_by_a_hook(result: ClaudeMessage) -> bool:
    """Whether a hook ended the turn before the model had answered, which Claude calls a success."""
    is_blocked = dig(result.prompt_ending, "kind") == "blocked_by_hook"
    return is_blocked or result.terminal_reason in _STOPPED_BY_A_HOOK


def is_failure(result: ClaudeMessage) -> bool:
    """Whether a result holds no answer. Even an API error has the subtype "success"."""
    failed = bool(result.is_error) or result.subtype not in (None, "success")
    return failed or result.stop_reason == "refusal" or was_stopped_by_a_hook(result)


def complaint_in(result: ClaudeMessage) -> str:
    """Why a turn failed, in Claude's words where it has any."""
    said = string(result.result) or "; ".join(map(str, listed(result.errors)))
    if was_stopped_by_a_hook(result):
        return "a hook in Claude's settings stopped the turn" + (said and f": {said}")
    return said or f"the turn ended as {result.subtype}"


def code_of(result: ClaudeMessage, api_error: str | None) -> str | None:
    """The most telling code for a failed result. `api_error` is that of the message before it."""
    if result.stop_reason == "refusal" or was_stopped_by_a_hook(result):
        return "refusal"
    if result.terminal_reason not in (None, "api_error") and result.subtype == "success":
        return string(result.terminal_reason)
    return api_error or string(result.subtype)


def _usage_of(result: ClaudeMessage) -> Usage:
    # Of the result's figures, only these are for this turn alone and include its subagents.
    if not (by_model := mapping(result.model_usage_since_last_result)):
        return tokens_in(result.usage)
    return sum(map(_usage_of_one_model, by_model.values()), Usage())


def _usage_of_one_model(used: object) -> Usage:
    names = ("input", "output", "cacheReadInput", "cacheCreationInput")
    tokens = Usage(*(count(dig(used, f"{name}Tokens")) for name in names))
    return attrs.evolve(tokens, cost_usd=amount(dig(used, "costUSD")) or None)
