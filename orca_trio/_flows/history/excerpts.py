"""The short, redacted texts that a history keeps in place of prompts, output and errors."""

from __future__ import annotations

import traceback
from collections.abc import Mapping

import trio

from ..._values.errors import OrcaError
from ..._values.outcomes import Cancelled
from ..._values.redaction import Secrets, end_of, marked, start_of
from ..._values.secrecy import secret_variables
from ..._values.shapes import encodable

MOST_CHARACTERS = 2000
# This much more is searched for secrets than is kept, so that the cut goes through none unseen.
MARGIN = 8000


class Excerpts:
    """Cuts and redacts texts, by all the environments that it has been shown."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()
        self._variables: list[dict[str, str]] = []
        self._secrets = Secrets()

    def learn(self, environ: Mapping[str, str]) -> None:
        """Redact this environment's secrets from here on."""
        new = dict(environ.items() - self._seen)
        self._seen.update(new.items())
        if names := secret_variables(new):
            self._variables.append({name: new[name] for name in names})
            self._secrets = Secrets(*self._variables)

    def start(self, text: str, limit: int = MOST_CHARACTERS) -> str:
        """The start of a text."""
        kept = start_of(clean := self._clean(read := start_of(text, limit + MARGIN)), limit)
        return kept if len(kept) == len(clean) and len(read) == len(text) else f"{kept}…"

    def end(self, text: str, limit: int = MOST_CHARACTERS) -> str:
        """The end of a text."""
        kept = end_of(clean := self._clean(read := end_of(text, limit + MARGIN)), limit)
        return kept if len(kept) == len(clean) and len(read) == len(text) else f"…{kept}"

    def both_ends(self, text: str) -> str:
        """For an error, which names its cause first and quotes the telling output last."""
        if len(text) <= 2 * MOST_CHARACTERS:
            return self._clean(text)
        return f"{self.start(text)}\n{self.end(text)}"

    def _clean(self, text: str) -> str:
        spans = self._secrets.find(text)
        return encodable(marked(text, spans) if spans else text)


def explain(error: object) -> str:
    """Why work failed or was cancelled, from whatever its record carries."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(dict.fromkeys(map(explain, error.exceptions)))
    if isinstance(error, Cancelled):
        return error.reason or ""
    if isinstance(error, trio.Cancelled):
        return ""
    try:
        if hasattr(error, "stop_reason"):  # a `LoopOutcome`, which is of a layer above
            return (
                f"the loop stopped: {error.stop_reason}\n{getattr(error, 'feedback', '')}".strip()
            )
        text = str(error)
    except Exception:
        text = ""
    if text and (isinstance(error, OrcaError) or not isinstance(error, BaseException)):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def trace_of(error: object) -> str:
    """Where an exception came from. It is empty for an error that was only returned."""
    if not isinstance(error, BaseException):
        return ""
    raised = error if error.__traceback__ else error.__cause__
    return "".join(traceback.format_exception(raised)) if raised else ""
