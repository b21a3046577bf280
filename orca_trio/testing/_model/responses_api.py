"""Puts a reply into the words of the OpenAI Responses API."""

from __future__ import annotations

import json
import math
from typing import Any

from .._steps import ProviderReason, ThinkSilently, Thought, UsageLimit
from . import openai_errors
from .reply import USAGE, Frames, ModelCall, ModelReply, Rejection, event, reset_time, shown_text
from .request import ModelRequest

# This API accepts the request, and reports these failures in the response.
_FAILED_RESPONSES: dict[ProviderReason | None, dict[str, str]] = {
    "overflow": {
        "code": "context_length_exceeded",
        "message": "Your input exceeds the context window of this model. "
        "Please adjust your input and try again.",
    },
    "refusal": {
        "code": "invalid_prompt",
        "message": "Invalid prompt: your prompt was flagged as potentially violating our usage "
        "policy. Please try again with a different prompt.",
    },
}
_USAGE = {
    "input_tokens": USAGE.input + USAGE.cache_read,
    "input_tokens_details": {"cached_tokens": USAGE.cache_read},
    "output_tokens": USAGE.output,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": USAGE.total,
}


error = openai_errors.error


def rejection(reason: ProviderReason, request: ModelRequest) -> Rejection | None:
    return None if reason in _FAILED_RESPONSES else openai_errors.rejection(reason, request)


def usage_limit(limit: UsageLimit, request: ModelRequest) -> Rejection:
    """The limit of a ChatGPT plan."""
    reset = reset_time(limit)
    details = {
        "type": "usage_limit_reached",
        "message": "The usage limit has been reached",
        "plan_type": "plus",
        "resets_at": reset,
        "resets_in_seconds": math.ceil(limit.resets_in),
    }
    window = {"used-percent": 100, "window-minutes": 300, "reset-at": reset}
    headers = {f"x-codex-primary-{name}": str(value) for name, value in window.items()}
    return Rejection(429, {"error": details}, headers)


def whole(reply: ModelReply) -> dict[str, Any]:
    if failure := _FAILED_RESPONSES.get(reply.failure):
        return {**_envelope(reply), "status": "failed", "error": failure, "output": []}
    thoughts = [_reasoning(reply, index) for index in range(len(reply.thoughts))]
    return {
        **_envelope(reply),
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "output": thoughts if reply.failure else [*thoughts, _item(reply)],
        "usage": _USAGE,
    }


def frames(reply: ModelReply) -> Frames:
    response = whole(reply)
    opening: list[bytes | ThinkSilently] = [event("response.created", response=_envelope(reply))]
    for index, thought in enumerate(reply.thoughts):
        opening += _thinking(index, thought, _reasoning(reply, index))
    ending = event(f"response.{response['status']}", response=response)
    if reply.failure is not None:
        return Frames(opening, b"", ending, event("keepalive"))
    index, item = len(reply.thoughts), response["output"][-1]
    if isinstance(reply.content, ModelCall):
        opening.append(_added(index, item))
        delta = b""
    else:
        opening.append(_added(index, {**item, "content": []}))
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        delta = event("response.output_text.delta", **place, delta=reply.content.text)
    return Frames(opening, delta, _done(index, item) + ending, event("keepalive"))


def _envelope(reply: ModelReply) -> dict[str, Any]:
    return {"id": f"resp_{reply.id}", "object": "response", "created_at": 0, "model": reply.model}


def _item(reply: ModelReply) -> dict[str, Any]:
    if isinstance(reply.content, ModelCall):
        return _call(reply, reply.content)
    text = reply.content.text * reply.content.repeat
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": content}


def _call(reply: ModelReply, call: ModelCall) -> dict[str, Any]:
    item = {"call_id": call.id_prefix + reply.call_id, "name": call.name}
    if call.namespace is not None:
        item["namespace"] = call.namespace
    if isinstance(call.input, str):
        return {"type": "custom_tool_call", "id": f"ctc_{reply.id}", **item, "input": call.input}
    arguments = json.dumps(call.input)
    return {"type": "function_call", "id": f"fc_{reply.id}", **item, "arguments": arguments}


def _reasoning(reply: ModelReply, index: int) -> dict[str, Any]:
    text = shown_text(reply.thoughts[index])
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {"type": "reasoning", "id": f"rs_{reply.id}_{index}", "summary": summary}


def _thinking(index: int, thought: Thought, item: dict[str, Any]) -> list[bytes | ThinkSilently]:
    place = {"item_id": item["id"], "output_index": index, "summary_index": 0}
    return [
        _added(index, {**item, "summary": []}),
        thought
        if isinstance(thought, ThinkSilently)
        else event("response.reasoning_summary_text.delta", **place, delta=thought.text),
        _done(index, item),
    ]


def _added(index: int, item: dict[str, Any]) -> bytes:
    return event("response.output_item.added", output_index=index, item=item)


def _done(index: int, item: dict[str, Any]) -> bytes:
    return event("response.output_item.done", output_index=index, item=item)
