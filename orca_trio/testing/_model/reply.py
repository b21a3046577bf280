"""A response of the model, before it is put into either API's words."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import attrs

from ..._values.outcomes import Usage
from .._steps import Say

USAGE = Usage(input=100, output=7, cache_read=40)


@attrs.frozen
class ModelCall:
    """A tool call. Its input is a string only for a free-form tool."""

    name: str
    input: Any
    namespace: str | None = None
    id_prefix: str = "call_"


@attrs.frozen
class ModelReply:
    """One whole response: reasoning, and then text or a tool call."""

    id: str
    model: str
    thoughts: tuple[str, ...]
    content: Say | ModelCall

    @property
    def truncated(self) -> bool:
        return isinstance(self.content, Say) and self.content.truncated


@attrs.frozen
class Frames:
    """A streamed reply, split where a script may repeat, stall or cut it."""

    opening: bytes
    delta: bytes
    closing: bytes


def event(kind: str, **fields: Any) -> bytes:
    """One server-sent event."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def encode(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
