"""Between bytes and messages, and from a message's fields to values of the type that is expected.

A bad line never costs a good one, and an odd field reads as an empty value instead of raising.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from .._process.lines import Line, LineFramer, LineTooLong
from .._values.redaction import start_of
from .._values.requests import Question
from .._values.shapes import UNREADABLE, encodable

_SHOWN_BYTES = 2000
# Escaped backslashes and whole pairs are matched only so that they are stepped over.
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


@attrs.frozen
class Stray:
    """A line that is not protocol: a banner, a warning or broken JSON."""

    text: str


class MessageDecoder:
    """Decodes JSON objects as `message_type`: a dict, or a msgspec Struct where speed counts."""

    def __init__(self, message_type: Any = dict[str, Any]) -> None:
        self._decode = msgspec.json.Decoder(message_type).decode

    def decode_clean(self, lines: Sequence[Line]) -> list[Any] | None:
        """The messages, or None if any line needs `decode`'s care."""
        try:
            return list(map(self._decode, lines))
        except UNREADABLE:
            return None

    def decode(self, line: Line) -> Any | Stray | None:
        """A message, a stray line, or None for a blank line or an object of another shape."""
        try:
            return self._decode(line)
        except UNREADABLE:
            pass
        # Node programs emit invalid UTF-8 and halves of surrogate pairs, which msgspec refuses.
        text = line.decode("utf-8-sig", errors="replace").strip()
        try:
            return self._decode(_ESCAPES.sub(_without_lone_surrogate, text))
        except UNREADABLE as error:
            if isinstance(error, msgspec.ValidationError) and text.startswith("{"):
                return None
            return Stray(start_of(text, _SHOWN_BYTES)) if text else None


def _without_lone_surrogate(escape: re.Match[str]) -> str:
    return "\ufffd" if escape[1] else escape[0]


def encode_message(message: object) -> bytes:
    """A message as JSON. A lone surrogate, which most readers of JSON refuse, becomes `?`."""
    try:
        return msgspec.json.encode(message)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(message), ensure_ascii=False)
        return msgspec.json.encode(json.loads(encodable(text)))


def count(value: object) -> int:
    """Read a count, such as of tokens: the value if it is an integer above zero, else 0."""
    return value if type(value) is int and value > 0 else 0


def amount(value: object) -> float | None:
    """Read a cost or a delay: the value if it is a finite number and not negative, else None."""
    known = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e15
    return float(value) if known else None  # type: ignore[arg-type]


def dig(data: object, *keys: str) -> Any:
    """Read a nested field: `data[a][b]...`, or None if a step is missing or is no object.

    Example:
        tokens = count(dig(message, "usage", "output_tokens"))
    """
    for key in keys:
        if not isinstance(data, dict):
            return None
        data = data.get(key)
    return data


def listed(value: object) -> list[Any]:
    """Read a list: the value if it is one, else an empty list."""
    return value if isinstance(value, list) else []


def mapping(value: object) -> dict[str, Any]:
    """Read a JSON object: the value if it is one, else an empty dict."""
    return value if isinstance(value, dict) else {}


def string(value: object) -> str:
    """Read a string: the value if it is one, else an empty string."""
    return value if isinstance(value, str) else ""


def text_of(content: object) -> str:
    """Read text: a string itself, or the `text` of each block in a list, joined by newlines."""
    if isinstance(content, str):
        return content
    return "\n".join(text for block in listed(content) if type(text := dig(block, "text")) is str)


def question_in(asked: object) -> Question:
    """One of the `questions` that Claude, Codex and OpenCode all put in the same shape."""
    labels = (string(dig(option, "label")) for option in listed(dig(asked, "options")))
    return Question(string(dig(asked, "question")), labels)


class EventStream:
    """Gives the same messages however the stream is cut into reads.

    Event names, ids and comments are dropped, and so is an event that the stream never ends.
    """

    def __init__(self, limit: int, message_type: Any = dict[str, Any]) -> None:
        self.overflow: LineTooLong | None = None
        """Set once an event has passed the limit. Nothing after that one is delivered."""
        self._limit = limit
        self._framer = LineFramer(limit)
        self._decoder = MessageDecoder(message_type)
        self._data: list[Line] = []
        self._size = 0

    def feed(self, data: bytes) -> list[Any | Stray]:
        """The messages that `data` completes."""
        if self.overflow is not None:
            return []
        try:
            lines: Sequence[Line] = self._framer.feed(data)
        except LineTooLong as error:
            lines, self.overflow = error.lines, error
        bodies = self._bodies(lines)
        if (messages := self._decoder.decode_clean(bodies)) is not None:
            return messages
        return [message for message in map(self._decoder.decode, bodies) if message is not None]

    def _bodies(self, lines: Sequence[Line]) -> list[Line]:
        bodies: list[Line] = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])  # JSON minds no white space before or after
                self._size += len(line) - 1
                if self._size > self._limit:
                    self.overflow = LineTooLong(self._limit)
                    break
            elif self._data and line in (b"\n", b"\r\n"):
                bodies.append(b"".join(self._data))
                self._data, self._size = [], 0
        return bodies
