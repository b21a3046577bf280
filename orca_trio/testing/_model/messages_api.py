"""Puts a reply into the words of the Anthropic Messages API."""

from __future__ import annotations

import json
from typing import Any

from .reply import USAGE, Frames, ModelCall, ModelReply, event

_SIGNATURE = "c2NyaXB0ZWQ="
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_USAGE = {
    "input_tokens": USAGE.input,
    "output_tokens": USAGE.output,
    "cache_read_input_tokens": USAGE.cache_read,
    "cache_creation_input_tokens": USAGE.cache_write,
}


def error(status: int, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def whole(reply: ModelReply) -> dict[str, Any]:
    blocks = [
        {"type": "thinking", "thinking": text, "signature": _SIGNATURE} for text in reply.thoughts
    ]
    if isinstance(reply.content, ModelCall):
        blocks.append(_tool_use(reply, reply.content))
    else:
        blocks.append({"type": "text", "text": reply.content.text * reply.content.repeat})
    return {**_envelope(reply), "content": blocks, **_ending(reply), "usage": _USAGE}


def frames(reply: ModelReply) -> Frames:
    # As on the real API, the opening count of output tokens is provisional.
    message = {**_envelope(reply), "usage": {**_USAGE, "output_tokens": 1}}
    opening = [event("message_start", message=message)]
    opening += [_thinking(index, text) for index, text in enumerate(reply.thoughts)]
    index = len(reply.thoughts)
    if isinstance(reply.content, ModelCall):
        opening.append(_start(index, {**_tool_use(reply, reply.content), "input": {}}))
        delta = _delta(index, "input_json_delta", partial_json=json.dumps(reply.content.input))
    else:
        opening.append(_start(index, {"type": "text", "text": ""}))
        delta = _delta(index, "text_delta", text=reply.content.text)
    closing = (
        event("content_block_stop", index=index)
        + event("message_delta", delta=_ending(reply), usage=_USAGE)
        + event("message_stop")
    )
    return Frames(b"".join(opening), delta, closing)


def _envelope(reply: ModelReply) -> dict[str, Any]:
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def _ending(reply: ModelReply) -> dict[str, Any]:
    reason = "tool_use" if isinstance(reply.content, ModelCall) else "end_turn"
    return {"stop_reason": "max_tokens" if reply.truncated else reason, "stop_sequence": None}


def _tool_use(reply: ModelReply, call: ModelCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{reply.id}", "name": call.name, "input": call.input}


def _thinking(index: int, text: str) -> bytes:
    return (
        _start(index, {"type": "thinking", "thinking": "", "signature": ""})
        + _delta(index, "thinking_delta", thinking=text)
        + _delta(index, "signature_delta", signature=_SIGNATURE)
        + event("content_block_stop", index=index)
    )


def _start(index: int, block: dict[str, Any]) -> bytes:
    return event("content_block_start", index=index, content_block=block)


def _delta(index: int, kind: str, **fields: str) -> bytes:
    return event("content_block_delta", index=index, delta={"type": kind, **fields})
