"""Answers the extension's requests: approvals, questions and Python tools."""

from __future__ import annotations

from typing import Any

from ..._wire.decoding import MessageDecoder, encode_message
from ...adapter import ApprovalRequest, Deny, Question, Turn, listed, text_of
from .launch import QUESTION_TOOL

_decoder = MessageDecoder()


def unpack(text: object) -> dict[str, Any] | None:
    """The JSON object that the extension put in a field meant for text."""
    decoded = _decoder.decode(text.encode(errors="replace")) if isinstance(text, str) else None
    return decoded if isinstance(decoded, dict) else None


async def answer(turn: Turn[Any], request: dict[str, Any]) -> str:
    """The reply to one request, packed for the extension."""
    ok, text = await _decide(turn, request)
    return encode_message({"ok": ok, "text": text}).decode()


async def _decide(turn: Turn[Any], request: dict[str, Any]) -> tuple[bool, str]:
    name, input = request.get("name"), request.get("input")
    if not isinstance(name, str) or not isinstance(input, dict):
        return False, "the request could not be read"
    if request.get("action") == "approve":
        decision = await turn.ask(ApprovalRequest(name, input))
        return (False, decision.reason) if isinstance(decision, Deny) else (True, "")
    if name == QUESTION_TOOL:
        options = map(text_of, listed(input.get("options")))
        said = await turn.ask(Question(text_of(input.get("question")), options))
        return (False, "there is nobody to ask") if said is None else (True, said)
    output = await turn.call_tool(name, input)
    return not output.is_error, output.text
