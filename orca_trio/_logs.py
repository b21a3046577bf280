"""The library's one logger, and what keeps credentials out of logs, errors and transcripts."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping

import attrs

from ._values.errors import AnyError
from ._values.redaction import Secrets, marked

_QUOTING_FIELDS = ("message", "reason", "command", "stdout", "stderr")


def redact(text: str, environ: Mapping[str, str]) -> str:
    """Put `<NAME>` for each secret variable's value, and `<redacted>` for any other credential."""
    return marked(text, Secrets(environ).find(text))


def redact_error(error: AnyError, environ: Mapping[str, str]) -> AnyError:
    """The same error, with no secret in what it quotes."""
    changes: dict[str, str] = {}
    for name in _QUOTING_FIELDS:
        if (text := getattr(error, name, None)) and (clean := redact(text, environ)) != text:
            changes[name] = clean
    if not changes:
        return error
    cleaned = attrs.evolve(error, **changes)  # type: ignore[arg-type]
    cleaned.__cause__ = error.__cause__
    return cleaned


logger = logging.getLogger("orca_trio")


def log_error(what: str, error: BaseException, environ: Mapping[str, str]) -> None:
    """Log an exception that there is nobody to raise to, without the secrets in `environ`."""
    # The traceback quotes the exception's causes as well, so any of them may hold a secret.
    trace = "".join(traceback.format_exception(error))
    details = error if redact(trace, environ) == trace else None
    logger.error("%s: %s", what, redact(repr(error), environ), exc_info=details)
