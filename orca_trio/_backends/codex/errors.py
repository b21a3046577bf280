"""Reads the cause of a failure out of Codex's errors, its rate limits and its log."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from ..._wire.failures import kind_named_in
from ...adapter import FailureKind, count, dig, seconds_until, string

LOG_VARIABLE = "RUST_LOG"
LOG_FILTER = "error,codex_core::responses_retry=warn"
"""Only this part of its log says how long Codex will wait before it repeats a request."""

_USAGE_LIMIT = "usageLimitExceeded"
# Codex replaces these statuses with codes of its own.
_STATUS_BEHIND = {
    "badRequest": 400,
    "modelNotFound": 404,
    "internalServerError": 500,
    **dict.fromkeys((_USAGE_LIMIT, "apiKeySpendLimitExceeded"), 429),
    **dict.fromkeys(("projectSpendLimitExceeded", "organizationSpendLimitExceeded"), 429),
}
_WORDS_FOR_500 = "currently experiencing high demand"
# It also rewords these codes of the provider's, and reports them all as a usage limit.
_CODE_BEHIND = {
    "Quota exceeded": "insufficient_quota",
    "out of credits": "insufficient_quota",
    "spend cap": "billing_hard_limit_reached",
    "To use Codex with your ChatGPT plan": "usage_not_included",
}
# These failures are not the provider's.
_KIND_BY_PHRASE: dict[str, FailureKind] = {
    "Missing environment variable": "auth",  # the provider's `env_key`
    "no rollout found": "session_not_found",
    "invalid session id": "session_not_found",
}
_WEBSOCKET_URL = re.compile(r"\bwss?://")
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
_RESET_TIME = re.compile(r"again at (?:(\w{3}) (\d\d?)\w\w, (\d{4}) )?(\d\d?):(\d\d) ([AP])M")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOGGED_WAIT = re.compile(r"responses_retry.* turn_id=(\S+) .* delay=(\d+(?:\.\d+)?)(m?s) ")


class CodexError(NamedTuple):
    """The `error` of a turn, or of a request that will be repeated."""

    message: str
    code: str | None
    status: int | None

    @property
    def kind(self) -> FailureKind | None:
        """None if it is the provider's failure, which the code or the status tells."""
        return _kind_in(self.message)

    @property
    def is_usage_limit(self) -> bool:
        """Whether a plan's allowance is spent, until a time that Codex knows."""
        return self.code == _USAGE_LIMIT

    @property
    def is_refused_websocket(self) -> bool:
        """Whether Codex will turn to HTTPS after a few of these, which may well work."""
        return self.status not in (None, 429) and bool(_WEBSOCKET_URL.search(self.message))

    @property
    def is_dead_stream(self) -> bool:
        """Whether Codex has given up on a response from which not even a ping came."""
        return "idle timeout" in self.message


def read_error(error: object) -> CodexError:
    """An error off the wire. A retry keeps its cause in the details."""
    parts = string(dig(error, "message")), string(dig(error, "additionalDetails"))
    message, info = ": ".join(filter(None, parts)), dig(error, "codexErrorInfo")
    if isinstance(info, dict):
        status = count(dig(next(iter(info.values()), None), "httpStatusCode"))
        return CodexError(message, None, status or (500 if _WORDS_FOR_500 in message else None))
    if (code := string(info)) == "other" and message.startswith("{"):
        return CodexError(message, None, 400)  # only that status is passed on as its bare body
    behind = (each for phrase, each in _CODE_BEHIND.items() if phrase in message)
    told = next(behind, code) if code == _USAGE_LIMIT else code
    return CodexError(message, told or None, _STATUS_BEHIND.get(code))


def seconds_to_reset(rate_limits: object, message: str) -> float | None:
    """How long a usage limit lasts, by the windows that are full, or else by its message."""
    windows = (dig(rate_limits, name) for name in ("primary", "secondary"))
    ends = [count(dig(w, "resetsAt")) for w in windows if count(dig(w, "usedPercent")) >= 100]
    return seconds_until(max(ends, default=0)) or seconds_until(_reset_in(message)) or None


def _reset_in(message: str) -> float:
    """Codex gives the local time without its seconds, and the date only if that is not today's."""
    if found := _RESET_TIME.search(message):
        month, day, year, hour, minute, half = found.groups()
        with suppress(ValueError, OverflowError):
            date = datetime(int(year), _MONTHS.index(month) + 1, int(day)) if month else None
            hours = int(hour) % 12 + (12 if half == "P" else 0)
            moment = (date or datetime.now()).replace(hour=hours, minute=int(minute), second=59)
            return moment.timestamp()
    return 0


def wait_in_log(line: str) -> tuple[str, float] | None:
    """The turn and the seconds, if the line says that a provider has asked Codex to wait."""
    plain = _COLOUR.sub("", line)
    if "http_status_code=429" not in plain or not (found := _LOGGED_WAIT.search(plain)):
        return None  # any other wait is Codex's own choice
    return found[1], float(found[2]) / (1000 if found[3] == "ms" else 1)


def explain_refusal(tag: str, method: str, message: str) -> tuple[str, FailureKind]:
    """The message and the kind of failure, when the server would not carry out a request."""
    otherwise: FailureKind = "protocol" if method.startswith("turn/") else "launch"
    kind = _kind_in(message) or kind_named_in(message) or otherwise
    if message.startswith("Invalid request"):
        kind, message = "launch", f"{message}; this version of Codex may be too old, so upgrade it"
    elif "active writer" in message:
        message += "; close the session that has it open, or pass fork=True"
    return f"{tag} refused {method}: {message}", kind


def _kind_in(message: str) -> FailureKind | None:
    return next((kind for phrase, kind in _KIND_BY_PHRASE.items() if phrase in message), None)
