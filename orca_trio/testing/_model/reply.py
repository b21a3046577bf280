"""A response of the model, before it is put into an API's words."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from ..._values.outcomes import Usage
from .._steps import ProviderReason, Say, ThinkSilently, Thought, UsageLimit
from .request import ModelRequest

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
    call_id: str
    """What follows the prefix in the id of its tool call."""
    model: str
    thoughts: tuple[Thought, ...]
    content: Say | ModelCall
    failure: ProviderReason | None = None
    """What goes wrong, where the API tells of that in a response with the status 200."""

    @property
    def truncated(self) -> bool:
        return isinstance(self.content, Say) and self.content.truncated


@attrs.frozen
class Frames:
    """A streamed reply, split where a script may repeat, stall or cut it."""

    opening: Sequence[bytes | ThinkSilently]
    delta: bytes
    closing: bytes
    ping: bytes
    """What keeps the stream alive during a silence in the opening."""


@attrs.frozen
class Rejection:
    """A response with an error status."""

    status: int
    body: Mapping[str, Any]
    headers: Mapping[str, str] = attrs.Factory(dict)


def look_up_rejection(
    failures: Mapping[str, tuple[int, str]],
    error: Callable[[int, str], Mapping[str, Any]],
    reason: ProviderReason,
    request: ModelRequest,
) -> Rejection | None:
    """Make a rejection from an API's table of statuses and messages, and its form of error."""
    if reason not in failures:
        return None
    status, message = failures[reason]
    return Rejection(status, error(status, message.format(model=request.model)))


def shown_text(thought: Thought) -> str:
    return "" if isinstance(thought, ThinkSilently) else thought.text


def reset_time(limit: UsageLimit) -> int:
    """When the limit ends, in seconds since the epoch."""
    return math.ceil(time.time() + limit.resets_in)


def retry_after_header(limit: UsageLimit) -> dict[str, str]:
    return {"retry-after": str(math.ceil(limit.resets_in))}


def event(kind: str, **fields: Any) -> bytes:
    """One server-sent event."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def chunk(value: Mapping[str, Any]) -> bytes:
    """One server-sent event, for the APIs that do not name theirs."""
    return b"data: %s\n\n" % encode(value)


def encode(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
