"""The library's one logger, and what keeps credentials out of logs, errors and transcripts."""

from __future__ import annotations

import logging
import re
import traceback
from collections.abc import Mapping

import attrs

from ._values.errors import AnyError, BackendFailed, CommandFailed

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|HEADERS|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values are settings, such as a token limit


def redact(text: str, environ: Mapping[str, str]) -> str:
    """Replace the value of each variable that is named like a secret with its name."""
    found = [
        (name, value)
        for name, value in environ.items()
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name)
    ]
    for name, value in sorted(found, key=lambda item: -len(item[1])):
        text = text.replace(value, f"<{name}>")
    return text


def redact_error(error: AnyError, environ: Mapping[str, str]) -> AnyError:
    """The same error, with no secret in what it quotes."""
    if not isinstance(error, BackendFailed | CommandFailed):
        return error
    changes: dict[str, str] = {}
    for name in ("message", "command", "stdout", "stderr"):
        if (text := getattr(error, name, None)) and (clean := redact(text, environ)) != text:
            changes[name] = clean
    if not changes:
        return error
    cleaned = attrs.evolve(error, **changes)  # type: ignore[arg-type]
    cleaned.__cause__ = error.__cause__
    return cleaned


logger = logging.getLogger("orca_trio")


def log_error(what: str, error: Exception, environ: Mapping[str, str]) -> None:
    """Log an exception that there is nobody to raise to, without the secrets in `environ`."""
    # The traceback quotes the exception's causes as well, so any of them may hold a secret.
    trace = "".join(traceback.format_exception(error))
    details = error if redact(trace, environ) == trace else None
    logger.error("%s: %s", what, redact(repr(error), environ), exc_info=details)
