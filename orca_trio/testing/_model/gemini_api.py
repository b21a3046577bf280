"""Puts a reply into the words of Google's Gemini API."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .._steps import ProviderReason, Think, ThinkSilently, UsageLimit
from .reply import USAGE, Frames, ModelCall, ModelReply, Rejection, chunk, look_up_rejection
from .request import ModelRequest

_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_FAILURES = {
    "no_credit": (429, "Your project has exceeded its monthly spending cap."),
    "overflow": (
        400,
        "The input token count (1048988) exceeds the maximum number of tokens allowed (1048576).",
    ),
    "unknown_model": (
        404,
        "models/{model} is not found for API version v1beta, "
        "or is not supported for generateContent.",
    ),
    "overloaded": (503, "The model is overloaded. Please try again later."),
}
_FINISH_REASONS: dict[ProviderReason | None, str] = {
    "refusal": "SAFETY",
    "missing_tool_call": "MALFORMED_FUNCTION_CALL",
}
_USAGE = {
    "promptTokenCount": USAGE.input + USAGE.cache_read,
    "cachedContentTokenCount": USAGE.cache_read,
    "candidatesTokenCount": USAGE.output,
    "totalTokenCount": USAGE.total,
}


def error(status: int, message: str, **fields: Any) -> dict[str, Any]:
    name = _STATUS_NAMES.get(status, "INTERNAL")
    return {"error": {"code": status, "message": message, "status": name, **fields}}


rejection = partial(look_up_rejection, _FAILURES, error)


def usage_limit(limit: UsageLimit, request: ModelRequest) -> Rejection:
    delay = f"{math.ceil(limit.resets_in)}s"
    message = (
        "You exceeded your current quota, please check your plan and billing details. "
        f"Please retry in {delay}."
    )
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
    return Rejection(429, error(429, message, details=details))


def whole(reply: ModelReply) -> dict[str, Any]:
    parts = [_thought(thought) for thought in reply.thoughts if isinstance(thought, Think)]
    if isinstance(reply.content, ModelCall):
        parts.append(_call(reply, reply.content))
    elif reply.failure is None:
        parts.append({"text": reply.content.text * reply.content.repeat})
    return _last_response(reply, parts)


def frames(reply: ModelReply) -> Frames:
    opening: list[bytes | ThinkSilently] = [
        chunk(_response(reply, [_thought(thought)])) if isinstance(thought, Think) else thought
        for thought in reply.thoughts
    ]
    content = reply.content
    part = _call(reply, content) if isinstance(content, ModelCall) else {"text": content.text}
    delta = b"" if reply.failure else chunk(_response(reply, [part]))
    closing = chunk(_last_response(reply, [] if reply.failure else [{"text": ""}]))
    return Frames(opening, delta, closing, ping=b"")  # this API sends nothing while it thinks


def _response(reply: ModelReply, parts: list[dict[str, Any]], **ending: str) -> dict[str, Any]:
    content = {"content": {"role": "model", "parts": parts}} if parts else {}
    candidate = {"index": 0, **content, **ending}
    return {"candidates": [candidate], "modelVersion": reply.model, "responseId": reply.id}


def _last_response(reply: ModelReply, parts: list[dict[str, Any]]) -> dict[str, Any]:
    reason = "MAX_TOKENS" if reply.truncated else _FINISH_REASONS.get(reply.failure, "STOP")
    return {**_response(reply, parts, finishReason=reason), "usageMetadata": _USAGE}


def _thought(thought: Think) -> dict[str, Any]:
    return {"text": thought.text, "thought": True}


def _call(reply: ModelReply, call: ModelCall) -> dict[str, Any]:
    call_id = call.id_prefix + reply.call_id
    return {"functionCall": {"id": call_id, "name": call.name, "args": call.input}}
