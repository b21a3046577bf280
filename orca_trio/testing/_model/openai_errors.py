"""The errors that OpenAI's two APIs, Responses and chat completions, have in common."""

from __future__ import annotations

from typing import Any

from .._steps import ProviderReason
from .reply import Rejection
from .request import ModelRequest

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_FAILURES = {
    "no_credit": (
        429,
        "You exceeded your current quota, please check your plan and billing details.",
        {"type": "insufficient_quota", "code": "insufficient_quota"},
    ),
    "overflow": (
        400,
        "This model's maximum context length is 1000000 tokens. However, your messages resulted "
        "in 1000412 tokens. Please reduce the length of the messages.",
        {"code": "context_length_exceeded"},
    ),
    "unknown_model": (
        404,
        "The model `{model}` does not exist or you do not have access to it.",
        {},
    ),
    "overloaded": (
        503,
        "Our servers are currently overloaded. Please try again later.",
        {"type": "service_unavailable_error", "code": "server_is_overloaded"},
    ),
}


def error(status: int, message: str, **fields: Any) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": kind, "code": _CODES.get(status), "message": message, **fields}}


def rejection(reason: ProviderReason, request: ModelRequest) -> Rejection | None:
    if reason not in _FAILURES:
        return None
    status, message, fields = _FAILURES[reason]
    return Rejection(status, error(status, message.format(model=request.model), **fields))
