"""Answers `session/request_permission`."""

from __future__ import annotations

from typing import Any

from ...adapter import ApprovalRequest, Deny, Feed, Notice, dig, listed, text_of
from .translator import AcpCall, AcpTranslator

CANCELLED = {"outcome": {"outcome": "cancelled"}}


async def decide(params: object, feed: Feed[AcpTranslator]) -> dict[str, Any]:
    """The response to one request."""
    turn, request = feed.turn, _request(feed.translator, dig(params, "toolCall"))
    unasked = turn.options.access == "full" and not turn.options.approvals
    allowed = unasked or not isinstance(await turn.ask(request), Deny)
    if turn.signal.aborted:
        return CANCELLED
    # An agent may write an "always" into the user's configuration.
    wanted = "allow_once" if allowed else "reject_once"
    for option in listed(dig(params, "options")):
        if dig(option, "kind") == wanted:
            return {"outcome": {"outcome": "selected", "optionId": option.get("optionId")}}
    if allowed:
        turn.emit(Notice(f"{request.tool} was refused: the agent cannot allow it just once"))
    return CANCELLED


def _request(translator: AcpTranslator, report: object) -> ApprovalRequest:
    if (call := translator.calls.get(text_of(dig(report, "toolCallId")))) is None:
        call = AcpCall()  # a subagent's, in a session that we do not follow
        call.update(report if isinstance(report, dict) else {})
    return ApprovalRequest(call.name, call.input)
