"""What Codex's errors mean."""

from __future__ import annotations

from ..._values.errors import BackendFailed, FailureKind
from ..._wire.decoding import count, dig, string
from ..._wire.failures import describe_failure, kind_named_in

_KIND_BY_CODE: dict[str, FailureKind] = {
    "unauthorized": "auth",
    "contextWindowExceeded": "limit",
    "sessionBudgetExceeded": "limit",
    "rateLimitExceeded": "rate_limited",
    "usageLimitExceeded": "rate_limited",
    "apiKeySpendLimitExceeded": "rate_limited",
    "projectSpendLimitExceeded": "rate_limited",
    "organizationSpendLimitExceeded": "rate_limited",
}
_KIND_BY_PHRASE: dict[str, FailureKind] = {
    "Missing environment variable": "auth",  # the provider's `env_key`
    "no rollout found": "session_not_found",
    "invalid session id": "session_not_found",
}


def message_of(error: object) -> str:
    """The text of a turn's error. A retry keeps its cause in the details."""
    parts = string(dig(error, "message")), string(dig(error, "additionalDetails"))
    return ": ".join(filter(None, parts))


def status_of(error: object) -> int | None:
    """The HTTP status behind a turn's error."""
    info = dig(error, "codexErrorInfo")
    # Of all statuses, only a 400 is passed on as its bare body.
    if info == "badRequest" or (info == "other" and message_of(error).startswith("{")):
        return 400
    details = next(iter(info.values()), None) if isinstance(info, dict) else None
    return count(dig(details, "httpStatusCode")) or None


def kind_of(error: object) -> FailureKind | None:
    """The kind of an error, where only Codex's own codes and phrases tell it."""
    message = message_of(error)
    named = (kind for phrase, kind in _KIND_BY_PHRASE.items() if phrase in message)
    return _KIND_BY_CODE.get(string(dig(error, "codexErrorInfo"))) or next(named, None)


def refusal(tag: str, method: str, message: str) -> BackendFailed:
    """The server would not carry out a request."""
    otherwise: FailureKind = "protocol" if method.startswith("turn/") else "launch"
    kind = kind_of({"message": message}) or kind_named_in(message) or otherwise
    if message.startswith("Invalid request"):
        kind, message = "launch", f"{message}; this version of Codex may be too old, so upgrade it"
    elif "active writer" in message:
        message += "; close the session that has it open, or pass fork=True"
    return describe_failure(tag, f"{tag} refused {method}: {message}", kind=kind)
