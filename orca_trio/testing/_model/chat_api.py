"""Puts a reply into the words of OpenAI's chat-completions API, which many providers copy."""

from __future__ import annotations

import json
from typing import Any

from .._steps import ProviderReason, Think, ThinkSilently, UsageLimit
from . import openai_errors
from .reply import (
    USAGE,
    Frames,
    ModelCall,
    ModelReply,
    Rejection,
    chunk,
    retry_after_header,
    shown_text,
)
from .request import ModelRequest

_PING = b": keep-alive\n\n"
_FINISH_REASONS: dict[ProviderReason | None, str] = {
    "refusal": "content_filter",
    "missing_tool_call": "tool_calls",
}
_USAGE = {
    "prompt_tokens": USAGE.input + USAGE.cache_read,
    "prompt_tokens_details": {"cached_tokens": USAGE.cache_read},
    "completion_tokens": USAGE.output,
    "total_tokens": USAGE.total,
}

error = openai_errors.error
rejection = openai_errors.rejection


def usage_limit(limit: UsageLimit, request: ModelRequest) -> Rejection:
    message = (
        f"Rate limit reached for {request.model} on requests per day (RPD). "
        f"Please try again in {limit.resets_in:g}s."
    )
    return Rejection(429, error(429, message, type="requests"), retry_after_header(limit))


def whole(reply: ModelReply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": None}
    if reasoning := "".join(map(shown_text, reply.thoughts)):
        message["reasoning_content"] = reasoning
    if isinstance(reply.content, ModelCall):
        message["tool_calls"] = [_call(reply, reply.content)]
    else:
        message["content"] = reply.content.text * reply.content.repeat
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return {**_envelope(reply, "chat.completion"), "choices": [choice], "usage": _USAGE}


def frames(reply: ModelReply) -> Frames:
    envelope = _envelope(reply, "chat.completion.chunk")

    def delta(finish_reason: str | None = None, **fields: Any) -> bytes:
        choice = {"index": 0, "delta": fields, "finish_reason": finish_reason}
        return chunk({**envelope, "choices": [choice]})

    opening: list[bytes | ThinkSilently] = [delta(role="assistant", content="")]
    for thought in reply.thoughts:
        opening.append(
            delta(reasoning_content=thought.text) if isinstance(thought, Think) else thought
        )
    if isinstance(reply.content, ModelCall):
        content = delta(tool_calls=[{"index": 0, **_call(reply, reply.content)}])
    else:
        content = delta(content=reply.content.text)
    usage = chunk({**envelope, "choices": [], "usage": _USAGE})
    return Frames(
        opening, content, delta(_finish_reason(reply)) + usage + b"data: [DONE]\n\n", _PING
    )


def _envelope(reply: ModelReply, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": 0, "model": reply.model}


def _finish_reason(reply: ModelReply) -> str:
    reason = "tool_calls" if isinstance(reply.content, ModelCall) else "stop"
    return "length" if reply.truncated else _FINISH_REASONS.get(reply.failure, reason)


def _call(reply: ModelReply, call: ModelCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.input)}
    return {"id": call.id_prefix + reply.call_id, "type": "function", "function": function}
