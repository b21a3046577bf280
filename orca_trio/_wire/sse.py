"""Server-sent events whose data is JSON: bytes in, messages out, and no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._process.lines import Line, LineFramer, LineTooLong
from .decoding import MessageDecoder, Stray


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
                self._data.append(line[5:])  # JSON minds neither the space before nor a CR after
                self._size += len(line)
                if self._size > self._limit:
                    self.overflow = LineTooLong(self._limit)
                    break
            elif self._data and (not line or line == b"\r"):
                bodies.append(b"\n".join(self._data))
                self._data, self._size = [], 0
        return bodies
