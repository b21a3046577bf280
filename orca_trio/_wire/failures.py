"""From what a CLI or a model's API said to a `BackendFailed` of the right kind."""

from __future__ import annotations

import re

from .._values.errors import BackendFailed, FailureKind, UnsupportedFeature
from .._values.redaction import start_of

_LONGEST_MESSAGE = 4000
_STATUS_IN_TEXT = re.compile(
    r"(?:^|\b(?:status|http|error|code)\W{1,3})([45]\d\d)\b", re.IGNORECASE
)
_KIND_BY_STATUS: dict[int, FailureKind] = {
    401: "auth",
    403: "auth",
    413: "limit",
    429: "rate_limited",
}
_PHRASES: dict[FailureKind, str] = {
    "auth": (
        r"not logged in|please (run \S*|log ?)in|/login\b|unauthori[sz]ed|authentication"
        r"|(invalid|incorrect|missing|no)\W(\S+\W)?api.?key|api.?key (is )?(missing|not )"
        r"|no credentials"
    ),
    "rate_limited": r"rate.?limit|too many requests|usage limit|quota",
    "limit": r"prompt is too long|context.(length|window)|exceeds the maximum length",
}
_ADVICE: dict[FailureKind, str] = {
    "auth": "log in with the CLI, or pass a valid API key in env",
    "rate_limited": "try again later, or run fewer agents at once",
    "session_not_found": "check the id given as resume=, and that the home directory is the same",
}


def kind_named_in(text: str) -> FailureKind | None:
    """The kind of failure that an error text speaks of, if it speaks of one."""
    shown = text[:_LONGEST_MESSAGE]
    found = (kind for kind, phrase in _PHRASES.items() if re.search(phrase, shown, re.IGNORECASE))
    return next(found, None)


def session_in_use() -> UnsupportedFeature:
    """The refusal to resume a session in the middle of a turn: both runs would get one answer."""
    reason = "another run is using that session; wait for it, or pass fork=True"
    return UnsupportedFeature("resume", reason)


def describe_failure(
    tag: str,
    message: str,
    *,
    kind: FailureKind | None = None,
    status: int | None = None,
    retry_after: float | None = None,
) -> BackendFailed:
    """Make a `BackendFailed` of the right kind from what a CLI or a model's API said.

    Args:
        tag: The backend's name.
        message: The error's text. It is cut to a few pages, and gains advice where there is any.
        kind: Give it if it is known. Otherwise it comes from the status, then from the wording,
            and is `model` if neither tells.
        status: The HTTP status. Without it and `kind`, one is looked for in the text.
        retry_after: How many seconds the API asked to be left alone.

    Example:
        assert describe_failure("minnow", "HTTP 429: slow down").kind == "rate_limited"
    """
    message = message.strip() or "the agent reported an error with no message"
    message = start_of(message, _LONGEST_MESSAGE)
    if status is None and kind is None and (found := _STATUS_IN_TEXT.search(message)):
        status = int(found[1])
    if kind is None and status is not None:
        kind = _KIND_BY_STATUS.get(status) or ("model" if status >= 500 else None)
    kind = kind or kind_named_in(message) or "model"
    if advice := _ADVICE.get(kind):
        message = f"{message.rstrip('.')}; {advice}"
    return BackendFailed(tag, message, kind, retry_after=retry_after, status=status)
