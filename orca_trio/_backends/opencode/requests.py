"""Answers what blocks an agent: permission requests, questions, and calls that the plugin holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias
from urllib.parse import quote

import attrs
import trio

from ..._wire.feed import ask_questions
from ...adapter import Allow, ApprovalRequest, Deny, Feed, ToolCall, dig, mapping
from .instances import ServerApi, refusal
from .tools import HARMLESS_TOOLS
from .translator import OpenCodeTranslator

BLOCKING = ("permission.asked", "question.asked", "orca.held")
_CALL_SECONDS = 1.0

Resolution: TypeAlias = Allow | Deny | list[str]
"""A decision, or the answers to questions. A `Deny` also dismisses questions."""

NO_RUN: Resolution = Deny("the run that this belongs to has ended")


@attrs.frozen
class BlockingRequest:
    """One request, and the means to answer it."""

    kind: str
    details: dict[str, Any]
    directory: str
    _api: ServerApi
    _tell_plugin: Callable[[object], None]

    async def resolve(self, feed: Feed[OpenCodeTranslator]) -> Resolution:
        """Work out what a turn says to it."""
        if self.kind != "question.asked":
            return await self._decide(feed)
        answers = await ask_questions(feed.turn, self.details.get("questions"))
        return Deny() if answers is None else answers

    async def tell(self, resolution: Resolution) -> None:
        """Let the agent go on. Raises an error value if it cannot be told."""
        if isinstance(resolution, list):
            await self._post("question", "reply", {"answers": [[each] for each in resolution]})
        elif self.kind == "question.asked":
            await self._post("question", "reject", None)
        else:
            await self._tell_decision(resolution)

    async def _decide(self, feed: Feed[OpenCodeTranslator]) -> Allow | Deny:
        turn, translator = feed.turn, feed.translator
        held = self.kind == "orca.held"
        tool = str(self.details.get("tool" if held else "permission"))
        if translator.is_python_tool(tool):
            return Allow()
        if tool in HARMLESS_TOOLS if held else turn.options.access == "full":
            return Allow()
        call = await self._announced_call(feed)
        if call is not None and call.id in translator.approved:
            return Allow()  # the handler has seen this very call
        decision = await turn.ask(self._as_request(tool, call))
        if call is not None and isinstance(decision, Allow):
            translator.approved.add(call.id)
        return decision

    async def _announced_call(self, feed: Feed[OpenCodeTranslator]) -> ToolCall | None:
        # A request can overtake the event that announces its call.
        id = self.details.get("callID") or dig(self.details, "tool", "callID")
        if not isinstance(id, str):
            return None
        with trio.move_on_after(_CALL_SECONDS):
            await feed.until(lambda: id in feed.translator.running)
        return feed.translator.running.get(id)

    def _as_request(self, tool: str, call: ToolCall | None) -> ApprovalRequest:
        # The plugin's account comes first: another plugin may have changed the arguments.
        if isinstance(input := self.details.get("input"), dict):
            return ApprovalRequest(tool, input)
        if call is not None:
            return ApprovalRequest(call.name, call.input)
        return ApprovalRequest(tool, mapping(self.details.get("metadata")))

    async def _tell_decision(self, decision: Allow | Deny) -> None:
        # A refusal with no reason would end the turn.
        reason = (decision.reason or Deny().reason) if isinstance(decision, Deny) else None
        if self.kind == "orca.held":
            refused = reason and f"The user refused this tool call: {reason}"
            self._tell_plugin({"id": self.details.get("id"), "refusal": refused})
        elif reason is None:
            await self._post("permission", "reply", {"reply": "once"})
        else:
            await self._post("permission", "reply", {"reply": "reject", "message": reason})

    async def _post(self, topic: str, verb: str, body: object) -> None:
        path = f"/{topic}/{quote(str(self.details.get('id')), safe='')}/{verb}"
        response = await self._api.send("POST", path, self.directory, body)
        if response.status not in (200, 404):  # an abort, or a refusal beside it, withdrew it
            raise refusal(f"POST {path}", response)
