"""Answers the extension's requests: approvals, questions and Python tools."""

from __future__ import annotations

from typing import Any

from ..._wire.decoding import MessageDecoder, encode_message
from ...adapter import ApprovalRequest, Deny, Feed, Question, listed, text_of
from .launch import QUESTION_TOOL

REFUSAL = False, "no conversation is running"

_decoder = MessageDecoder()


def unpack(text: object) -> dict[str, Any] | None:
    """The JSON object that the extension put in a field meant for text."""
    decoded = _decoder.decode(text.encode(errors="replace")) if isinstance(text, str) else None
    return decoded if isinstance(decoded, dict) else None


def pack(decision: tuple[bool, str]) -> str:
    """A decision, as the text that the extension reads."""
    ok, text = decision
    return encode_message({"ok": ok, "text": text}).decode()


async def decide(request: dict[str, Any], feed: Feed[Any]) -> tuple[bool, str]:
    """Whether a request is granted, and the answer, the tool's output or the reason why not."""
    turn = feed.turn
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
