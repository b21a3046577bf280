"""The library's one logger."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping

from ._values.secrets import redact

logger = logging.getLogger("orca_trio")


def log_error(what: str, error: Exception, environ: Mapping[str, str]) -> None:
    """Log an exception that there is nobody to raise to, without the secrets in `environ`."""
    # The traceback quotes the exception's causes as well, so any of them may hold a secret.
    trace = "".join(traceback.format_exception(error))
    details = error if redact(trace, environ) == trace else None
    logger.error("%s: %s", what, redact(repr(error), environ), exc_info=details)
