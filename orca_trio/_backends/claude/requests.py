"""Answers to the requests that Claude blocks on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._conversation.callbacks import NOBODY_TO_ASK
from ..._wire.feed import ask_questions
from ...adapter import (
    ApprovalRequest,
    Deny,
    Tool,
    ToolOutput,
    Turn,
    answer_mcp,
    dig,
    listed,
    mapping,
    string,
)
from .launch import QUESTION_TOOL

_FORCE_PROMPT = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}}


async def answer(
    request: object, turn: Turn[Any] | None, tools: Sequence[Tool]
) -> dict[str, Any] | None:
    """The response to a control request, or None if it is of a kind that we do not know."""
    match dig(request, "subtype"):
        case "hook_callback":
            return _FORCE_PROMPT if turn is None or turn.options.approvals else {}
        case "can_use_tool":
            return await _decide(str(dig(request, "tool_name")), dig(request, "input"), turn)
        case "mcp_message":
            call = _no_turn if turn is None else turn.call_tool
            return {"mcp_response": await answer_mcp(dig(request, "message"), tools, call)}
        case "elicitation":
            return {"action": "decline"}
    return None


async def _decide(tool: str, given: object, turn: Turn[Any] | None) -> dict[str, Any]:
    arguments = mapping(given)
    if turn is None:
        return _deny(NOBODY_TO_ASK)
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


async def _no_turn(name: str, arguments: object) -> ToolOutput:
    return ToolOutput("no conversation is running", is_error=True)


def _allow(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"behavior": "allow", "updatedInput": arguments}


def _deny(reason: str) -> dict[str, Any]:
    return {"behavior": "deny", "message": reason}
