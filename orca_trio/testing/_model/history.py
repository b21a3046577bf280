"""Reads the conversation so far out of a request of either API."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

# The CLIs send these in the user's name, but no user wrote them.
_INJECTED = (
    "<system-reminder>",
    "<environment_context>",
    "<turn_aborted>",
    "<subagent_notification>",
    "<task-notification>",
    "<command-name>/clear<",
    "<local-command-",
    "<image",
    "</image>",
    "# AGENTS.md instructions",
)
_CALLS = ("tool_use", "function_call", "custom_tool_call")


@attrs.frozen
class UserText:
    text: str


@attrs.frozen
class ModelTurn:
    """One earlier response of the model."""

    text: str
    call_ids: tuple[str, ...]


Entry = UserText | ModelTurn


def items_of(body: Mapping[str, Any]) -> list[dict[str, Any]]:
    items = body.get("messages") or body.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def texts_of(content: Any) -> list[str]:
    """The text blocks of a message's content, without tool results or reasoning."""
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content or () if "text" in block]


def read_history(body: Mapping[str, Any]) -> list[Entry]:
    return list(_entries(items_of(body)))


def _entries(items: list[dict[str, Any]]) -> Iterator[Entry]:
    # The Responses API spreads one response over several adjacent items.
    response: list[dict[str, Any]] = []
    for item in items:
        if item.get("role") == "assistant" or item.get("type") in (*_CALLS, "reasoning"):
            response.append(item)
            continue
        if response:
            yield _model_turn(response)
            response = []
        if item.get("role") == "user":
            texts = texts_of(item.get("content"))
            yield from (UserText(text) for text in texts if not text.lstrip().startswith(_INJECTED))
    if response:
        yield _model_turn(response)


def _model_turn(items: list[dict[str, Any]]) -> ModelTurn:
    contents = [item.get("content") for item in items if item.get("role") == "assistant"]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    calls = [part for part in (*items, *blocks) if part.get("type") in _CALLS]
    return ModelTurn(
        text="".join(text for content in contents for text in texts_of(content)),
        call_ids=tuple(call.get("call_id") or call.get("id", "") for call in calls),
    )
