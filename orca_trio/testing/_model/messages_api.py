"""Puts a reply into the words of the Anthropic Messages API."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from .._steps import ProviderReason, ThinkSilently, Thought, UsageLimit
from .reply import (
    USAGE,
    Frames,
    ModelCall,
    ModelReply,
    Rejection,
    event,
    look_up_rejection,
    reset_time,
    retry_after_header,
    shown_text,
)
from .request import ModelRequest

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
_FAILURES = {
    "no_credit": (
        400,
        "Your credit balance is too low to access the Anthropic API. "
        "Please go to Plans & Billing to upgrade or purchase credits.",
    ),
    "overflow": (400, "prompt is too long: 1000412 tokens > 1000000 maximum"),
    "unknown_model": (404, "model: {model}"),
    "overloaded": (529, "Overloaded"),
}
_STOP_REASONS: dict[ProviderReason | None, str] = {
    "refusal": "refusal",
    "missing_tool_call": "tool_use",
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


rejection = partial(look_up_rejection, _FAILURES, error)


def usage_limit(limit: UsageLimit, request: ModelRequest) -> Rejection:
    headers = retry_after_header(limit)
    if "oauth" in request.headers.get("anthropic-beta", ""):  # the client is on a subscription
        reset = str(reset_time(limit))
        plan = {
            "status": "rejected",
            "reset": reset,
            "representative-claim": "five_hour",
            "5h-status": "rejected",
            "5h-reset": reset,
            "5h-utilization": "1.0",
        }
        headers |= {f"anthropic-ratelimit-unified-{name}": value for name, value in plan.items()}
    message = "This request would exceed your account's rate limit. Please try again later."
    return Rejection(429, error(429, message), headers)


def whole(reply: ModelReply) -> dict[str, Any]:
    blocks = [
        {"type": "thinking", "thinking": shown_text(thought), "signature": _SIGNATURE}
        for thought in reply.thoughts
    ]
    if isinstance(reply.content, ModelCall):
        blocks.append(_tool_use(reply, reply.content))
    elif reply.failure is None:
        blocks.append({"type": "text", "text": reply.content.text * reply.content.repeat})
    return {**_envelope(reply), "content": blocks, **_ending(reply), "usage": _USAGE}


def frames(reply: ModelReply) -> Frames:
    # As on the real API, the opening count of output tokens is provisional.
    message = {**_envelope(reply), "usage": {**_USAGE, "output_tokens": 1}}
    opening: list[bytes | ThinkSilently] = [event("message_start", message=message)]
    for index, thought in enumerate(reply.thoughts):
        opening += _thinking(index, thought)
    ending = event("message_delta", delta=_ending(reply), usage=_USAGE) + event("message_stop")
    if reply.failure is not None:
        return Frames(opening, b"", ending, event("ping"))
    index = len(reply.thoughts)
    if isinstance(reply.content, ModelCall):
        opening.append(_start(index, {**_tool_use(reply, reply.content), "input": {}}))
        delta = _delta(index, "input_json_delta", partial_json=json.dumps(reply.content.input))
    else:
        opening.append(_start(index, {"type": "text", "text": ""}))
        delta = _delta(index, "text_delta", text=reply.content.text)
    return Frames(opening, delta, event("content_block_stop", index=index) + ending, event("ping"))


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
    reason = "max_tokens" if reply.truncated else _STOP_REASONS.get(reply.failure, reason)
    return {"stop_reason": reason, "stop_sequence": None}


def _tool_use(reply: ModelReply, call: ModelCall) -> dict[str, Any]:
    return {
        "type": "tool_use",
        "id": f"toolu_{reply.call_id}",
        "name": call.name,
        "input": call.input,
    }


def _thinking(index: int, thought: Thought) -> list[bytes | ThinkSilently]:
    return [
        _start(index, {"type": "thinking", "thinking": "", "signature": ""}),
        thought
        if isinstance(thought, ThinkSilently)
        else _delta(index, "thinking_delta", thinking=thought.text),
        _delta(index, "signature_delta", signature=_SIGNATURE),
        event("content_block_stop", index=index),
    ]


def _start(index: int, block: dict[str, Any]) -> bytes:
    return event("content_block_start", index=index, content_block=block)


def _delta(index: int, kind: str, **fields: str) -> bytes:
    return event("content_block_delta", index=index, delta={"type": kind, **fields})
