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
from .calls import AcpCall
from .forms import NO_HANDLER, is_same_answer, refuse_question
from .translator import AcpTranslator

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
    options, input, (kind, command, paths) = turn.options, call.input, call.facts
    needs_no_approval = options.access == "full" or call.callers_server is not None
    if kind == "python" or (needs_no_approval and not options.approvals):
        return True
    reached = await follow_links(paths, options.cwd)
    request = ApprovalRequest(
        call.name, input, kind=kind, command=command, paths=reached, call_id=call.id
    )
    if options.approvals or call.switches_mode:
        return not isinstance(await turn.ask(request), Deny)
    # Nothing confines this agent, so only a file in `cwd` is known to be within `access="write"`.
    inside = reached and all(path.is_relative_to(options.cwd) for path in reached)
    if kind == "agent" or (kind in ("edit", "read") and inside):
        return True
    what = "this is outside cwd" if reached else "nothing would confine this"
    turn.refuse(request, f'{what}; access="full" or on_approval allows it')
    return False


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
            problem = NO_HANDLER
        elif matches := [each for each in choices if is_same_answer(each.get("name"), said)]:
            return sorted(matches, key=lambda each: each.get("name") != said)
        else:
            problem = f"the agent takes only one of its choices, not {said!r}"
    refuse_question(turn, text, problem)
    return []


def _options(params: object, kind: str) -> list[dict[str, Any]]:
    return [option for option in listed(dig(params, "options")) if dig(option, "kind") == kind]


def _call_in(translator: AcpTranslator, report: object) -> AcpCall:
    if (call := translator.calls.get(text_of(dig(report, "toolCallId")))) is None:
        # It is a subagent's, in a session that we do not follow.
        call = AcpCall(translator.python_tools, translator.mcp_servers)
        call.update(report if isinstance(report, dict) else {})
    return call
