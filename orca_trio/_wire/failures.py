"""From what a CLI or a model's API said to a `BackendFailed` of the right kind.

Every backend's failures are classified here, by the best evidence that there is. A code comes
first, whether the CLI passed it on as one or only quoted the provider's reply. Then comes the HTTP
status, and the wording last, since providers change it and use the same words for different things.
"""

from __future__ import annotations

import math
import re
import time
from typing import NamedTuple

from .._values.errors import BackendFailed, FailureKind, UnsupportedFeature
from .._values.redaction import start_of


class _Cause(NamedTuple):
    kind: FailureKind
    advice: str = ""
    permanent: bool = False


_NO_LOGIN = _Cause("auth", "log in with the CLI, or pass a valid API key in env")
_NO_CREDIT = _Cause("auth", "add credit to the account, or raise its spending limit", True)
_THROTTLED = _Cause("rate_limited", "try again later, or run fewer agents at once")
_TOO_LONG = _Cause("limit", "send less at once, or start a new session")
_CAPPED = _Cause("limit")
_NO_SUCH_MODEL = _Cause("model", "check the option model=", True)
_REFUSED = _Cause("model", permanent=True)
_PASSING = _Cause("model")
_BY_KIND: dict[FailureKind, _Cause] = {
    "auth": _NO_LOGIN,
    "rate_limited": _THROTTLED,
    "session_not_found": _Cause(
        "session_not_found",
        "check the id given as resume=, and that the home directory is the same",
    ),
}

# Those of the CLIs and of the providers, as each spells them. Only codes that mean one thing.
_CODES = {
    _NO_CREDIT: (
        *("insufficient_quota", "billing_error", "billing_hard_limit_reached", "quotaExceeded"),
        *("usage_not_included", "usageNotIncluded", "apiKeySpendLimitExceeded"),
        *("projectSpendLimitExceeded", "organizationSpendLimitExceeded"),
    ),
    _NO_LOGIN: (
        *("authentication_error", "authentication_failed", "invalid_api_key", "API_KEY_INVALID"),
        *("unauthorized", "ProviderAuthError", "oauth_org_not_allowed", "account_on_hold"),
        *("verification_required", "cloud_credential_error"),
    ),
    _TOO_LONG: (
        *("context_length_exceeded", "model_context_window_exceeded", "request_too_large"),
        *("prompt_too_long", "contextWindowExceeded", "ContextOverflowError"),
        *("blocking_limit", "rapid_refill_breaker"),
    ),
    _CAPPED: ("error_max_turns", "error_max_budget_usd", "sessionBudgetExceeded"),
    _NO_SUCH_MODEL: ("model_not_found", "modelNotFound", "ProviderModelNotFoundError"),
    _REFUSED: (
        *("refusal", "content_filter", "content_policy_violation", "ContentFilterError"),
        *("bioPolicy", "misalignmentPolicyViolation", "inferenceHookDenied", "tooManyDenials"),
        *("cyber_policy", "cyberPolicy", "invalid_prompt", "sensitive", "content_filtered"),
        *("guardrail_intervened", "PROHIBITED_CONTENT"),
    ),
    _THROTTLED: (
        *("rate_limit", "rate_limit_error", "rate_limit_exceeded", "rateLimitExceeded"),
        *("usage_limit_reached", "usageLimitExceeded", "RESOURCE_EXHAUSTED", "ThrottlingException"),
        *("GoUsageLimitError", "FreeUsageLimitError", "subscription_sharing_usage_limit_exceeded"),
    ),
    _PASSING: ("overloaded_error", "serverOverloaded"),
}
_BY_CODE = {code: cause for cause, codes in _CODES.items() for code in codes}
# One plain word, such as "refusal", is no evidence when it merely turns up in a sentence.
_QUOTABLE = [code for code in _BY_CODE if not (code.isalpha() and code.islower())]
_BY_STATUS = {401: _NO_LOGIN, 402: _NO_CREDIT, 403: _NO_LOGIN, 413: _TOO_LONG, 429: _THROTTLED}
_BY_WORDING = {
    _NO_CREDIT: (
        r"credit balance|(insufficient|out of|no more|requires more) (credit|balance|funds|budget)"
        r"|payment required|available balance|spend(ing)? (limit|cap)"
    ),
    _NO_LOGIN: (
        r"not logged in|please (run \S*|log ?)in|/login\b|unauthori[sz]ed|authentication"
        r"|(invalid|incorrect|missing|no)\W(\S+\W)?api.?key|api.?key (is )?(missing|not )"
        r"|no credentials"
    ),
    # Before what is too long, since one provider throttles with the words "too many tokens".
    _THROTTLED: (
        r"rate.?limit|too many requests|usage limit|hit your (\w+ )?limit|quota|throttl"
        r"|resource (has been )?exhausted|rate increased too quickly"
    ),
    _TOO_LONG: (
        r"(prompt|input) (is )?too long|context.(length|window|size)|too many tokens"
        r"|exceeds (the )?max(imum)? (length|number of tokens|allowed input)|maximum prompt length"
        r"|token count .{0,40}exceeds|token limit|reduce the length of|range of input length"
        r"|body exceeds \d+ bytes"
    ),
    _NO_SUCH_MODEL: (
        r"(unknown|invalid|unsupported|no such) model|not a valid model"
        r"|\bmodels?\b.{0,80}(not found|does not exist|may not exist)"
    ),
    _REFUSED: (
        r"(usage|content|safety) polic|content filter|(blocked|flagged) (by|for|as)"
        r"|stopped with: (safety|recitation|blocklist|spii)"
    ),
}

# Google gives this the code and the status of any throttling.
_SPENDING_CAP = r"exceeded \w+ (monthly )?spend(ing)? cap"

_LONGEST_MESSAGE = 4000
_STATUS_IN_TEXT = r"(?i)(?:^|\b(?:status|http|error|code)\W{1,3})([45]\d\d)\b"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?) ?(?!month)(ms|s|m|h|d)[a-z]*"
_WAIT_IN_TEXT = (
    rf"(?i)(?:again in|retry (?:in|after)|resets? in|retryDelay\W+) ?~?"
    rf"((?:{_SPAN}[, ]*(?:and )?)+)"
)


def kind_named_in(text: str) -> FailureKind | None:
    """The kind of failure that an error text speaks of, if it speaks of one."""
    shown = text[:_LONGEST_MESSAGE]
    cause = _code_in(shown) or _wording_of(shown)
    return cause and cause.kind


def session_in_use() -> UnsupportedFeature:
    """The refusal to resume a session in the middle of a turn: both runs would get one answer."""
    reason = "another run is using that session; wait for it, or pass fork=True"
    return UnsupportedFeature("resume", reason)


def describe_failure(
    tag: str,
    message: str,
    *,
    kind: FailureKind | None = None,
    code: str | None = None,
    status: int | None = None,
    retry_after: float | None = None,
) -> BackendFailed:
    """Make a `BackendFailed` of the right kind from what a CLI or a model's API said.

    Args:
        tag: The backend's name.
        message: The error's text. It is cut to a few pages, and gains advice where there is any.
        kind: For a failure that is not the provider's. Otherwise it comes from the code, then the
            status, then the wording, and is `model` if none tells.
        code: The CLI's or the provider's own, such as `"insufficient_quota"`, or `"refusal"` for a
            model that would not go on. Without one that is known, one is looked for in the text.
        status: The HTTP status. Without it and `kind`, one is looked for in the text.
        retry_after: How many seconds the API asked to be left alone. Without it, a wait is looked
            for in the text.

    Example:
        assert describe_failure("minnow", "HTTP 429: slow down").kind == "rate_limited"
    """
    message = message.strip() or "the agent reported an error with no message"
    message = start_of(message, _LONGEST_MESSAGE)
    if status is None and kind is None and (found := re.search(_STATUS_IN_TEXT, message)):
        status = int(found[1])
    cause = _BY_KIND.get(kind, _Cause(kind)) if kind else _cause_of(message, code, status)
    if retry_after is None and cause in (_THROTTLED, _PASSING):
        retry_after = _wait_in(message)
    return BackendFailed(
        tag,
        f"{message.rstrip('.')}; {cause.advice}" if cause.advice else message,
        cause.kind,
        retry_after=None if cause.permanent else retry_after,
        status=status,
        permanent=cause.permanent,
    )


def seconds_until(moment: float) -> float:
    """The `retry_after` for a limit that ends at a Unix time. It errs on the late side."""
    return max(0, math.ceil(moment - time.time()))


def _cause_of(message: str, code: str | None, status: int | None) -> _Cause:
    given, quoted = _BY_CODE.get(code or ""), _code_in(message)
    # A CLI may file a lack of credit under its one code for every 429.
    if quoted is _NO_CREDIT or re.search(_SPENDING_CAP, message):
        return _NO_CREDIT
    by_status = _PASSING if (status or 0) >= 500 else _BY_STATUS.get(status or 0)
    return given or quoted or by_status or _wording_of(message) or _PASSING


def _code_in(text: str) -> _Cause | None:
    words = set(re.findall(r"\w+", text))
    return next((_BY_CODE[code] for code in _QUOTABLE if code in words), None)


def _wording_of(text: str) -> _Cause | None:
    found = (cause for cause, words in _BY_WORDING.items() if re.search(words, text, re.IGNORECASE))
    return next(found, None)


def _wait_in(text: str) -> float | None:
    if found := re.search(r'"resets_(at|in_seconds)"\s*:\s*(\d{1,12})', text):
        return seconds_until(int(found[2])) if found[1] == "at" else int(found[2])
    if found := re.search(_WAIT_IN_TEXT, text):
        spans = re.findall(_SPAN, found[1].lower().replace("milli", "m"))
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in spans)
    if found := re.search(r"""(?i)retry-after["']?: ?["']?(\d{1,12})\b""", text):
        return int(found[1])
    return None
