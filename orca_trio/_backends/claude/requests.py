"""Answers to the requests that Claude blocks on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._conversation.callbacks import NOBODY_TO_ASK
from ..._wire.feed import ask_questions
from ...adapter import (
    ApprovalRequest,
    Deny,
    Feed,
    Tool,
    Turn,
    answer_mcp,
    dig,
    listed,
    mapping,
    refuse_mcp,
    string,
)
from .launch import QUESTION_TOOL

_FORCE_PROMPT = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}}


async def decide(request: object, feed: Feed[Any]) -> dict[str, Any] | None:
    """The response to a control request during a turn, or None if we do not know its kind."""
    turn = feed.turn
    match dig(request, "subtype"):
        case "hook_callback":
            return _FORCE_PROMPT if turn.options.approvals else {}
        case "can_use_tool":
            return await _permit(str(dig(request, "tool_name")), dig(request, "input"), turn)
        case "mcp_message":
            message = dig(request, "message")
            return {"mcp_response": await answer_mcp(message, turn.options.tools, turn.call_tool)}
    return refusal(request, turn.options.tools)


def refusal(request: object, tools: Sequence[Tool]) -> dict[str, Any] | None:
    """The response when there is no turn to decide, which lets nothing run."""
    match dig(request, "subtype"):
        case "hook_callback":
            return _FORCE_PROMPT
        case "can_use_tool":
            return _deny(NOBODY_TO_ASK)
        case "mcp_message":
            return {"mcp_response": refuse_mcp(dig(request, "message"), tools)}
        case "elicitation":
            return {"action": "decline"}
    return None


async def _permit(tool: str, given: object, turn: Turn[Any]) -> dict[str, Any]:
    arguments = mapping(given)
    if tool == QUESTION_TOOL:
        return await _put_questions(arguments, turn)
    decision = await turn.ask(ApprovalRequest(tool, arguments))
    return _deny(decision.reason) if isinstance(decision, Deny) else _allow(arguments)


async def _put_questions(arguments: dict[str, Any], turn: Turn[Any]) -> dict[str, Any]:
    questions = listed(arguments.get("questions"))
    if (answers := await ask_questions(turn, questions)) is None:
        return _deny(NOBODY_TO_ASK)
    texts = (string(dig(question, "question")) for question in questions)
    return _allow({**arguments, "answers": dict(zip(texts, answers, strict=True))})


def _allow(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"behavior": "allow", "updatedInput": arguments}


def _deny(reason: str) -> dict[str, Any]:
    return {"behavior": "deny", "message": reason}
