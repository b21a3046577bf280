"""Answers `session/request_permission`, which carries approvals, and some agents' questions."""

from __future__ import annotations

from typing import Any

from ...adapter import (
    ApprovalRequest,
    Deny,
    Feed,
    Notice,
    Question,
    Turn,
    dig,
    follow_links,
    listed,
    text_of,
)
from .translator import AcpCall, AcpTranslator

CANCELLED = {"outcome": {"outcome": "cancelled"}}


async def decide(params: object, feed: Feed[AcpTranslator]) -> dict[str, Any]:
    """The response to one request. It is never an "always", which an agent may save for good."""
    turn, call = feed.turn, _call_in(feed.translator, dig(params, "toolCall"))
    grants, refusals = _options(params, "allow_once"), _options(params, "reject_once")
    if call.is_question(len(grants)):
        chosen = await _answer(turn, call, grants) or refusals
    elif await _is_allowed(turn, call):
        chosen = grants
        if not grants and not turn.signal.aborted:
            turn.emit(Notice(f"{call.name} was refused: the agent cannot allow it just once"))
    else:
        chosen = refusals
    if turn.signal.aborted or not chosen:
        return CANCELLED
    return {"outcome": {"outcome": "selected", "optionId": chosen[0].get("optionId")}}


async def _is_allowed(turn: Turn[Any], call: AcpCall) -> bool:
    if turn.options.access == "full" and not turn.options.approvals:
        return True
    input, (kind, command, paths) = call.input, call.facts
    reached = await follow_links(paths, turn.options.cwd)
    request = ApprovalRequest(
        call.name, input, kind=kind, command=command, paths=reached, call_id=call.id
    )
    return not isinstance(await turn.ask(request), Deny)


async def _answer(
    turn: Turn[Any], call: AcpCall, choices: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The choices that match the user's answer. The protocol cannot carry any other text."""
    labels = [text_of(choice.get("name")) for choice in choices]
    text = call.output or call.name
    if not labels:
        problem = "the agent offers no answer to choose"
    else:
        text = text.partition(f"\n- {labels[0]}")[0]  # Qwen Code lists the choices there too
        if (said := await turn.ask(Question(text, labels))) is None:
            problem = "there is nobody to ask; set on_question"
        elif matches := [each for each in choices if _is_same(text_of(each.get("name")), said)]:
            return sorted(matches, key=lambda each: each.get("name") != said)
        else:
            problem = f"the agent takes only one of its choices, not {said!r}"
    if not turn.signal.aborted:
        turn.emit(Notice(f"the question {text!r} was refused: {problem}"))
    return []


def _is_same(label: str, answer: str) -> bool:
    return label.strip().casefold() == answer.strip().casefold()


def _options(params: object, kind: str) -> list[dict[str, Any]]:
    return [option for option in listed(dig(params, "options")) if dig(option, "kind") == kind]


def _call_in(translator: AcpTranslator, report: object) -> AcpCall:
    if (call := translator.calls.get(text_of(dig(report, "toolCallId")))) is None:
        call = AcpCall()  # a subagent's, in a session that we do not follow
        call.update(report if isinstance(report, dict) else {})
    return call
