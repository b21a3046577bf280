"""Answers what blocks an agent: permission requests, questions, and calls that the plugin holds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import attrs
import trio

from ..._values.errors import AnyError, OrcaError
from ..._values.events import ToolCall
from ..._values.requests import Allow, ApprovalRequest, Deny
from ..._wire.decoding import dig, listed, mapping, question_in
from ..._wire.feed import Feed
from .api import Api, refusal
from .tools import HARMLESS_TOOLS
from .translator import OpenCodeTranslator

BLOCKING = ("permission.asked", "question.asked", "orca.held")
_CALL_SECONDS = 1.0
_ORPHANED = Deny("the run that this belongs to has ended")


@attrs.frozen
class Blocked:
    """One request, and the means to answer it."""

    kind: str
    details: dict[str, Any]
    directory: str
    _api: Api
    _tell_plugin: Callable[[object], None]

    async def answer(self, feed: Feed[OpenCodeTranslator]) -> None:
        """Answer on behalf of a turn, which fails if the agent cannot be told."""
        try:
            if self.kind == "question.asked":
                await self._tell_answers(await self._ask_questions(feed))
            else:
                await self._tell_decision(await self._decide(feed))
        except OrcaError as error:
            failure: AnyError = error  # type: ignore[assignment]
            feed.fail(failure)

    async def refuse(self) -> None:
        """Answer a request that no turn owns."""
        with suppress(OrcaError):
            if self.kind == "question.asked":
                await self._tell_answers(None)
            else:
                await self._tell_decision(_ORPHANED)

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

    async def _ask_questions(self, feed: Feed[OpenCodeTranslator]) -> list[list[str]] | None:
        answers = []
        for question in map(question_in, listed(self.details.get("questions"))):
            if (answer := await feed.turn.ask(question)) is None:
                return None
            answers.append([answer])
        return answers

    async def _tell_answers(self, answers: list[list[str]] | None) -> None:
        if answers is None:
            await self._post("question", "reject", None)
        else:
            await self._post("question", "reply", {"answers": answers})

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
