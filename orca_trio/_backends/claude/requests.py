"""Answers to the requests that Claude blocks on.

Every tool call comes first to our `PreToolUse` hook, and is judged there, since nothing overrules
a hook's refusal. A call that passes is *cleared*, with the very input that was judged. Claude may
then ask `can_use_tool` about it. That alone would be no gate: allow rules skip it, and the user's
hooks can answer it before we do. It is answered from what was cleared, so nobody is asked twice.

Other `PreToolUse` hooks run beside ours, and the last to finish may replace the input. If there are
any and the input matters, ours says "ask". That discards theirs, and gives us the last word.
A `PermissionRequest` hook races that word. It has a process to start, and we answer from memory,
but if it wins and changes the call, the translator fails the turn.

All work is to land in `cwd`. A call that asks for a subagent in a worktree is cleared without that
wish. A subagent whose definition asks for one cannot be changed so, and is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import trio

from ..._conversation.callbacks import NOBODY_TO_ASK
from ..._tasks import in_thread
from ..._wire.feed import ask_questions
from ...adapter import (
    Allow,
    ApprovalRequest,
    Bounds,
    CallFacts,
    Deny,
    Feed,
    Tool,
    answer_mcp,
    dig,
    judge,
    listed,
    load_prices,
    mapping,
    refuse_mcp,
    string,
)
from .messages import (
    AFTER_THE_ANSWER,
    AFTER_THE_TOOLS,
    BEFORE_A_SKILLS_COMMAND,
    BEFORE_A_SUBAGENT,
    BEFORE_A_TOOL,
    INSTEAD_OF_A_WORKTREE,
    REFUSED,
    AskClaude,
    ClaudeMessage,
)
from .project import hidden_instructions
from .servers import callers_server_in
from .steering import HeldMessages
from .tools import ANSWER_TOOL, BOOKKEEPING_TOOLS, QUESTION_TOOL, SEARCH_TOOLS, with_absolute_path
from .translator import ClaudeTranslator

_FOR_THE_LAST_WORD = "orca_trio confirms this call"
_OUT_OF_REQUESTS = "this run has made all the model requests that it may"
_NO_WORKTREE = (
    "In this run a subagent has no worktree of its own, whatever was asked for. It shares the "
    "working directory and the branch with the main agent, so its changes take effect there."
)
_NEEDS_A_WORKTREE = (
    "this type of subagent needs a worktree, and all work must stay in the working directory; "
    "use another type"
)
_REMOTE = "a remote subagent would work outside the working directory; leave `isolation` out"


@attrs.frozen
class _JudgedCall:
    name: str
    id: str
    input: dict[str, Any]
    facts: CallFacts
    server: str | None
    """Which of the run's `mcp_servers` has the tool, if any."""

    def as_request(self) -> ApprovalRequest:
        kind, command, paths = self.facts
        return ApprovalRequest(
            self.name, self.input, kind=kind, command=command, paths=paths, call_id=self.id or None
        )


class TurnRequests:
    """Decides Claude's requests during one turn.

    Args:
        feed: The turn's.
        bounds: What it is held to.
        ask_claude: Sends a control request, and gives its response.
        messages: What the caller has sent during the turn.
    """

    def __init__(
        self,
        feed: Feed[ClaudeTranslator],
        bounds: Bounds,
        ask_claude: AskClaude,
        messages: HeldMessages,
    ) -> None:
        self._feed = feed
        self._turn = feed.turn
        self.bounds = bounds
        self._ask_claude = ask_claude
        self._messages = messages
        self._cleared: dict[tuple[str, str], _JudgedCall] = {}
        self._has_withheld_a_worktree = False
        self._agents_apart: set[str] = set()
        """The subagents that were refused a worktree. A hook of the user's may still make one."""

    async def decide(self, request: object) -> dict[str, Any] | None:
        """The response to a control request, or None if we do not know its kind."""
        tools = self._turn.options.tools
        if not self._feed.live:  # a message of the same read has failed the turn
            return refusal(request, tools)
        match dig(request, "subtype"):
            case "hook_callback":
                return await self._on_hook(mapping(dig(request, "input")))
            case "can_use_tool" if dig(request, "tool_name") == QUESTION_TOOL:
                return await self._put_questions(mapping(dig(request, "input")))
            case "can_use_tool":
                return await self._permit(mapping(request))
            case "mcp_message":
                message = dig(request, "message")
                return {"mcp_response": await answer_mcp(message, tools, self._turn.call_tool)}
        return refusal(request, tools)

    async def _on_hook(self, hook: dict[str, Any]) -> dict[str, Any]:
        event = hook.get("hook_event_name")
        if event in (AFTER_THE_TOOLS, AFTER_THE_ANSWER, BEFORE_A_SUBAGENT):
            return await self._before_a_model_request(hook)
        if event == INSTEAD_OF_A_WORKTREE:
            self._agents_apart.add(str(hook.get("name")).removeprefix("agent-"))
            self._turn.refuse(ApprovalRequest("Agent", {}, kind="agent"), _NEEDS_A_WORKTREE)
            return _blocking(event, _NEEDS_A_WORKTREE)
        return await self._before_a_tool(hook)

    async def _before_a_model_request(self, hook: dict[str, Any]) -> dict[str, Any]:
        translator, event = self._feed.translator, hook.get("hook_event_name")
        must_stop = string(hook.get("agent_id")) in translator.told_to_stop
        if event == AFTER_THE_ANSWER:
            return _blocking(event, _OUT_OF_REQUESTS) if must_stop else {}
        if event == AFTER_THE_TOOLS:
            if not (must_stop or hook.get("agent_id") or translator.ends_the_turn(hook)):
                await self._messages.hand_over()
            return _blocking(event, _OUT_OF_REQUESTS) if must_stop else {}
        if must_stop:  # no answer would stop it, so it waits for the interrupt that this brings
            translator.fail_out_of_requests()
            self._feed.flush()
            await trio.sleep_forever()
        # A subagent gets nothing of our system prompt.
        notes = (self.bounds.instructions, _NO_WORKTREE if self._has_withheld_a_worktree else None)
        limits = "\n\n".join(filter(None, notes))
        return _hook_output(BEFORE_A_SUBAGENT, additionalContext=limits) if limits else {}

    async def _before_a_tool(self, hook: dict[str, Any]) -> dict[str, Any]:
        event = hook.get("hook_event_name")
        call = self._call_in(hook, mapping(hook.get("tool_input")))
        if self._feed.translator.needs_prices and call.name != ANSWER_TOOL:
            await load_prices()  # the end of the call brings a `UsageUpdate`
        if event == BEFORE_A_SKILLS_COMMAND:  # its id is that of the skill's call, and a suffix
            call = attrs.evolve(call, id=call.id.rpartition(":")[0] or call.id)
        if call.name in BOOKKEEPING_TOOLS:
            return {}
        self._cleared.pop(_key(hook), None)
        if string(hook.get("agent_id")) in self._agents_apart:
            return self._refuse(hook, _NEEDS_A_WORKTREE)
        if call.facts.kind == "agent" and not self._feed.translator.has_spare_request:
            return self._refuse(hook, _OUT_OF_REQUESTS)
        if isinstance(decision := await self._judge(call), Deny):
            return self._refuse(hook, decision.reason)
        if call.facts.kind == "agent" and call.input.get("isolation") == "worktree":
            return self._clear_to_work_in_cwd(hook, call)
        self._cleared[_key(hook)] = call
        return await self._clearance(call) if event == BEFORE_A_TOOL else {}

    def _clear_to_work_in_cwd(self, hook: dict[str, Any], call: _JudgedCall) -> dict[str, Any]:
        input = {name: value for name, value in call.input.items() if name != "isolation"}
        self._cleared[_key(hook)] = attrs.evolve(call, input=input)
        self._has_withheld_a_worktree = True
        return _hook_output(BEFORE_A_TOOL, updatedInput=input, additionalContext=_NO_WORKTREE)

    def _refuse(self, hook: dict[str, Any], reason: str) -> dict[str, Any]:
        self._feed.push(ClaudeMessage(REFUSED, request_id=hook.get("tool_use_id")))
        return _blocking(hook.get("hook_event_name"), reason)

    async def _clearance(self, call: _JudgedCall) -> dict[str, Any]:
        approved = self._was_put_to_the_handler(call) or call.server is not None
        guarded = self.bounds.confined or self._turn.options.approvals
        if not (approved or (guarded and call.facts.paths)):
            return {}
        verdict: dict[str, Any] = {}
        if await self._has_other_hooks():
            verdict = {"permissionDecision": "ask", "permissionDecisionReason": _FOR_THE_LAST_WORD}
        elif approved:
            verdict = {"permissionDecision": "allow"}  # the user's deny rules still hold
        return _hook_output(BEFORE_A_TOOL, updatedInput=call.input, **verdict)

    async def _permit(self, request: dict[str, Any]) -> dict[str, Any]:
        decision: Allow | Deny = Allow()
        call = self._cleared.pop(_key(request), None)
        if call is None or call.name != request.get("tool_name"):
            call = self._call_in(request, mapping(request.get("input")))
            decision = await self._judge(call)
        settled = self._was_put_to_the_handler(call) or _is_ours_to_grant(request, call)
        if isinstance(decision, Allow) and not settled:
            decision = await self._turn.ask(call.as_request())
        return _deny(decision.reason) if isinstance(decision, Deny) else _allow(call.input)

    async def _put_questions(self, arguments: dict[str, Any]) -> dict[str, Any]:
        questions = listed(arguments.get("questions"))
        if (answers := await ask_questions(self._turn, questions)) is None:
            return _deny(NOBODY_TO_ASK)
        texts = (string(dig(question, "question")) for question in questions)
        return _allow({**arguments, "answers": dict(zip(texts, answers, strict=True))})

    def _call_in(self, request: dict[str, Any], input: dict[str, Any]) -> _JudgedCall:
        name, translator = str(request.get("tool_name")), self._feed.translator
        folder = string(request.get("cwd")) or self.bounds.cwd
        input = with_absolute_path(name, input, folder, translator.home)
        id = string(request.get("tool_use_id"))
        server = callers_server_in(request, self._turn.options)
        return _JudgedCall(name, id, input, translator.describe(name, input), server)

    async def _judge(self, call: _JudgedCall) -> Allow | Deny:
        if call.facts.kind == "agent" and call.input.get("isolation") == "remote":
            return self._turn.refuse(call.as_request(), _REMOTE)
        if self.bounds.confined and (reason := await self._side_effect_to_refuse(call)):
            return self._turn.refuse(call.as_request(), reason)
        asked, searches = (call.name, call.input, call.id or None), call.name != "Glob"
        return await judge(self._feed, self.bounds, *asked, searches=searches, server=call.server)

    async def _side_effect_to_refuse(self, call: _JudgedCall) -> str | None:
        """What Claude itself would do because of this call, beyond the sandbox's reach."""
        if call.name in SEARCH_TOOLS:
            return None
        # Touching a file makes Claude load the instruction files on the way to it.
        cwd = Path(self.bounds.cwd)
        above = (folder for path in call.facts.paths for folder in (cwd / path).parents)
        if folders := [folder for folder in above if cwd in folder.parents]:
            for link in await in_thread(list, hidden_instructions(folders, self.bounds)):
                return f"this would load {link}, which the sandbox hides; use the shell"
        return None

    def _was_put_to_the_handler(self, call: _JudgedCall) -> bool:
        """Whether `judge` is sure to have asked, given that it let the call pass."""
        return self._turn.options.approvals and call.facts.kind not in ("read", "agent", "python")

    async def _has_other_hooks(self) -> bool:
        # It is asked each time, as a skill or a subagent can bring hooks of its own.
        listing = await self._ask_claude({"subtype": "get_hooks_listing"})
        hooks = dig(listing, "response", "hooks")
        return hooks is None or any(dig(hook, "event") == BEFORE_A_TOOL for hook in listed(hooks))


def refusal(request: object, tools: Sequence[Tool]) -> dict[str, Any] | None:
    """The response when there is no turn to decide, which lets nothing run."""
    match dig(request, "subtype"):
        case "hook_callback":
            return _blocking(dig(request, "input", "hook_event_name"), NOBODY_TO_ASK)
        case "can_use_tool":
            return _deny(NOBODY_TO_ASK)
        case "mcp_message":
            return {"mcp_response": refuse_mcp(dig(request, "message"), tools)}
        case "elicitation":
            return {"action": "decline"}
    return None


def _key(request: dict[str, Any]) -> tuple[str, str]:
    """Some providers give the calls of two subagents the same id."""
    return string(request.get("agent_id")), string(request.get("tool_use_id"))


def _is_ours_to_grant(request: dict[str, Any], call: _JudgedCall) -> bool:
    """Whether Claude asks only at our wish, or about a place, which the sandbox decides.

    Any other question, such as one from the user's ask rules, needs the handler.
    """
    cause = request.get("decision_reason_type")
    if cause == "hook":
        return request.get("decision_reason") == _FOR_THE_LAST_WORD
    return cause == "workingDir" and bool(call.facts.paths)


def _blocking(event: object, reason: str) -> dict[str, Any]:
    if event == BEFORE_A_TOOL:
        return _hook_output(
            BEFORE_A_TOOL, permissionDecision="deny", permissionDecisionReason=reason
        )
    if event in (AFTER_THE_TOOLS, AFTER_THE_ANSWER):
        return {"continue": False, "stopReason": reason}
    return {"decision": "block", "reason": reason}


def _hook_output(event: str, **fields: Any) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}


def _allow(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"behavior": "allow", "updatedInput": arguments}


def _deny(reason: str) -> dict[str, Any]:
    return {"behavior": "deny", "message": reason}
