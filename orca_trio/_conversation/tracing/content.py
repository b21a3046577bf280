"""What spans may quote: prompts, answers, tools' arguments and results, and error messages."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..._values.reading.encoding import UNWRITABLE
from ..._values.redaction import Secrets, marked, start_of
from ..._values.secrecy import secret_variables
from ..._values.shapes import encodable, encode_json

_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_ON_SPANS = ("true", "span_only", "span_and_event")
_MOST_CHARACTERS = 32_000


def content_is_wanted() -> bool:
    """Whether the application has turned on the switch that GenAI instrumentations share."""
    return os.environ.get(_SWITCH, "").strip().lower() in _ON_SPANS


class Quoter:
    """Makes text fit for a span: bounded, and without secrets.

    All the spans beneath our outermost one share a quoter, because an error that ends a stage may
    quote a secret that only one run inside it was given.
    """

    def __init__(self) -> None:
        self._variables: set[tuple[str, str]] = set()
        self._secrets = Secrets({})

    def learn(self, environ: Mapping[str, str]) -> None:
        """Keep the secrets among these variables out of all that is quoted from here on."""
        # A name that has had several values carries a number, as in `TOKEN #2`.
        pairs = {(name.partition(" #")[0], value) for name, value in environ.items()}
        if new := {pair for pair in pairs - self._variables if secret_variables(dict([pair]))}:
            self._variables |= new
            numbered: dict[str, str] = {}
            for name, value in sorted(self._variables):
                numbered[f"{name} #{len(numbered)}" if name in numbered else name] = value
            self._secrets = Secrets(numbered)

    def text(self, text: str) -> str:
        """The start of a text, with a mark in place of each secret."""
        start = start_of(text, _MOST_CHARACTERS)
        clean = encodable(marked(start, self._secrets.find(start)))
        return clean if len(start) == len(text) else f"{clean}…"

    def parts(self, text: str) -> str:
        """A text as the JSON of `gen_ai.system_instructions`."""
        return encode_json(self._parts(text)).decode()

    def messages(self, role: str, text: str, **more: str) -> str:
        """One message as the JSON of `gen_ai.input.messages` or `gen_ai.output.messages`."""
        return encode_json([{"role": role, "parts": self._parts(text), **more}]).decode()

    def arguments(self, arguments: Mapping[str, Any]) -> str | None:
        """A tool's arguments as JSON, or None if they have none."""
        # Escapes would disguise a secret inside a string, and some are known only by their keys.
        # So each string is redacted, and then the whole.
        try:
            whole = encode_json(self._each_string(arguments)).decode()
        except UNWRITABLE:
            return None
        return self.text(whole)

    def _parts(self, text: str) -> list[dict[str, str]]:
        return [{"type": "text", "content": self.text(text)}]

    def _each_string(self, data: object) -> object:
        if isinstance(data, Mapping):
            return {key: self._each_string(part) for key, part in data.items()}
        if isinstance(data, list | tuple):
            return [self._each_string(part) for part in data]
        return self.text(data) if isinstance(data, str) else data
