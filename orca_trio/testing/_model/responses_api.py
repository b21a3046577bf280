"""Puts a reply into the words of the OpenAI Responses API."""

from __future__ import annotations

import json
from typing import Any

from .reply import USAGE, Frames, ModelCall, ModelReply, event

_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_USAGE = {
    "input_tokens": USAGE.input + USAGE.cache_read,
    "input_tokens_details": {"cached_tokens": USAGE.cache_read},
    "output_tokens": USAGE.output,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": USAGE.total,
}


def error(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": kind, "code": _ERROR_CODES.get(status), "message": message}}


def whole(reply: ModelReply) -> dict[str, Any]:
    thoughts = [_reasoning(reply, index) for index in range(len(reply.thoughts))]
    return {
        **_envelope(reply),
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "output": [*thoughts, _item(reply)],
        "usage": _USAGE,
    }


def frames(reply: ModelReply) -> Frames:
    response = whole(reply)
    *thoughts, item = response["output"]
    index = len(thoughts)
    opening = [event("response.created", response=_envelope(reply))]
    opening += [_thinking(at, thought) for at, thought in enumerate(thoughts)]
    if isinstance(reply.content, ModelCall):
        opening.append(_added(index, item))
        delta = b""
    else:
        opening.append(_added(index, {**item, "content": []}))
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        delta = event("response.output_text.delta", **place, delta=reply.content.text)
    closing = _done(index, item) + event(f"response.{response['status']}", response=response)
    return Frames(b"".join(opening), delta, closing)


def _envelope(reply: ModelReply) -> dict[str, Any]:
    return {"id": f"resp_{reply.id}", "object": "response", "created_at": 0, "model": reply.model}


def _item(reply: ModelReply) -> dict[str, Any]:
    if isinstance(reply.content, ModelCall):
        return _call(reply.id, reply.content)
    text = reply.content.text * reply.content.repeat
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": content}


def _call(reply_id: str, call: ModelCall) -> dict[str, Any]:
    item = {"call_id": call.id_prefix + reply_id, "name": call.name}
    if call.namespace is not None:
        item["namespace"] = call.namespace
    if isinstance(call.input, str):
        return {"type": "custom_tool_call", "id": f"ctc_{reply_id}", **item, "input": call.input}
    arguments = json.dumps(call.input)
    return {"type": "function_call", "id": f"fc_{reply_id}", **item, "arguments": arguments}


def _reasoning(reply: ModelReply, index: int) -> dict[str, Any]:
    summary = [{"type": "summary_text", "text": reply.thoughts[index]}]
    return {"type": "reasoning", "id": f"rs_{reply.id}_{index}", "summary": summary}


def _thinking(index: int, item: dict[str, Any]) -> bytes:
    place = {"item_id": item["id"], "output_index": index, "summary_index": 0}
    return (
        _added(index, {**item, "summary": []})
        + event("response.reasoning_summary_text.delta", **place, delta=item["summary"][0]["text"])
        + _done(index, item)
    )


def _added(index: int, item: dict[str, Any]) -> bytes:
    return event("response.output_item.added", output_index=index, item=item)


def _done(index: int, item: dict[str, Any]) -> bytes:
    return event("response.output_item.done", output_index=index, item=item)
