"""The evidence in one of OpenCode's errors, from which the kind of a failure is worked out."""

from __future__ import annotations

import json
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypedDict

from ...adapter import amount, count, describe_failure, dig, seconds_until, string

_LONGEST_BACKOFF_SECONDS = 60  # OpenCode waits longer than this only if the provider asks it to


class Evidence(TypedDict):
    """Keyword arguments for `Translator.fail` and `Translator.retry`."""

    code: str | None
    status: int | None
    retry_after: float | None


def evidence_in(error: object) -> Evidence:
    """What an error says beside its message. An `APIError` holds the provider's whole reply."""
    name, data = string(dig(error, "name")), dig(error, "data")
    body, status = string(dig(data, "responseBody")), count(dig(data, "statusCode")) or None
    wait = _wait_in(dig(data, "responseHeaders"))
    if wait is None and body:  # a plan's limit says when it ends only there
        wait = describe_failure("", body, status=status).retry_after
    return Evidence(
        code=_providers_code(body) if name == "APIError" else name, status=status, retry_after=wait
    )


def evidence_for_retry(status: object, rejection: object) -> Evidence:
    """OpenCode announces a retry with only words and a time, so our plugin reports the rest.

    Args:
        status: The session's, whose `next` is when the request will be repeated.
        rejection: The provider's reply, as the `data` of an `APIError`, if the plugin saw one.
    """
    evidence = evidence_in({"name": "APIError", "data": rejection})
    wait = seconds_until((amount(dig(status, "next")) or 0) / 1000)
    if evidence["retry_after"] is None and wait > _LONGEST_BACKOFF_SECONDS:
        evidence["retry_after"] = wait
        evidence["status"] = evidence["status"] or 429
    return evidence


def _providers_code(body: str) -> str | None:
    with suppress(ValueError, RecursionError):
        error = dig(json.loads(body), "error")
        return next(filter(None, (string(dig(error, k)) for k in ("code", "type", "status"))), None)
    return None


def _wait_in(headers: object) -> float | None:
    for name, units_in_a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            return amount(float(string(dig(headers, name))) / units_in_a_second)
    with suppress(ValueError, OverflowError):
        return seconds_until(parsedate_to_datetime(string(dig(headers, "retry-after"))).timestamp())
    return None
