"""What to do with a child's output as it arrives: cut it into lines, or keep only its end.

Both keep a bounded amount in memory, however much the child writes.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TypeAlias

from .._values.redaction import after_the_cut

Line: TypeAlias = bytes | bytearray


class LineTooLong(Exception):
    """A line passed the limit. `lines` are the good ones that came before it."""

    def __init__(self, limit: int, lines: Sequence[Line] = ()) -> None:
        super().__init__(f"a line is longer than Limits.line_bytes ({limit} bytes)")
        self.lines = lines


class LineFramer:
    """Splits on LF alone, since JSON text may hold any other separator. Linear in the input."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Line]:
        """The lines that `data` completes, each with its LF, which the limit does not count.

        Raises:
            LineTooLong: A line, finished or not, is longer than the limit.
        """
        may_overflow = len(self._partial) + len(data) > self.limit
        # `bytes.split` looks at each byte in turn, and takes five times as long.
        lines: list[Line] = io.BytesIO(data).readlines()  # type: ignore[assignment]  # it is fresh
        rest = lines.pop() if data and not data.endswith(b"\n") else b""
        if lines and self._partial:
            self._partial += lines[0]
            lines[0], self._partial = self._partial, bytearray()  # handed over, not copied
        if rest:
            self._partial += rest
        if may_overflow:
            self._check(lines)
        return lines

    def finish(self) -> list[Line]:
        """The last line, if the stream ended without an LF."""
        rest, self._partial = self._partial, bytearray()
        return [rest] if rest else []

    def _check(self, lines: list[Line]) -> None:
        for index, line in enumerate([*lines, self._partial]):
            if len(line) - line.endswith(b"\n") > self.limit:
                self._partial = bytearray()
                raise LineTooLong(self.limit, lines[:index])


class Tail:
    """Keeps the end of a stream, however long the stream is."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.dropped = 0
        """How many bytes came before what is kept."""

    def feed(self, data: bytes) -> None:
        """Add the next bytes, and drop the oldest if that passes the limit."""
        self._data += data
        if (excess := len(self._data) - self._limit) > 0:
            del self._data[:excess]
            self.dropped += excess

    def text(self) -> str:
        """What is kept, as UTF-8, with a replacement character for anything that is not."""
        return self._data.decode(errors="replace")

    def quotable(self) -> str:
        """`text`, less a first line that the limit has cut, where a key may have lost its start."""
        return after_the_cut(self.text()) if self.dropped else self.text()
