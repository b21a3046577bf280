"""Answers what blocks an agent: permission requests, questions, and what our plugin asks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias
from urllib.parse import quote

import attrs

from ..._wire.feed import ask_questions
from ...adapter import Allow, Deny, Turn
from .gate import NO_RUN, CallGate
from .instances import ServerApi, refusal

BLOCKING = ("permission.asked", "question.asked")
FROM_THE_PLUGIN = ("orca.held", "orca.shell", "orca.request")
REPORTS = ("orca.streaming", "orca.rejected", "orca.billed")
"""What the plugin tells of a request to the model."""

Resolution: TypeAlias = Allow | Deny | list[str] | dict[str, Any]
"""A decision, the answers to questions, or what the plugin asked for. `Deny` suits any request."""


@attrs.frozen
class BlockingRequest:
    """One request, and the means to answer it."""

    kind: str
    details: dict[str, Any]
    directory: str
    _api: ServerApi
    _tell_plugin: Callable[[object], None]

    def fallback(self, *, has_owner: bool) -> Resolution:
        """What it is told if no turn can answer it."""
        # The user's own plugins may talk to the model in sessions that belong to no run.
        return {} if self.kind == "orca.request" and not has_owner else NO_RUN

    async def resolve(self, turn: Turn[Any], gate: CallGate) -> Resolution:
        """Work out what a turn says to it."""
        match self.kind:
            case "orca.held":
                return await gate.judge_held(self.details)
            case "orca.shell":
                return gate.shell_settings()
            case "orca.request":
                return await gate.judge_model_request(self.details)
            case "permission.asked":
                return await gate.judge_permission(self.details)
        answers = await ask_questions(turn, self.details.get("questions"))
        return Deny() if answers is None else answers

    async def tell(self, resolution: Resolution) -> None:
        """Let the agent go on. Raises an error value if it cannot be told."""
        if self.kind in FROM_THE_PLUGIN:
            self._tell_plugin({"id": self.details.get("id"), **self._for_plugin(resolution)})
        elif isinstance(resolution, list):
            await self._post("question", "reply", {"answers": [[each] for each in resolution]})
        elif self.kind == "question.asked":
            await self._post("question", "reject", None)
        elif isinstance(resolution, Deny):
            await self._post(
                "permission", "reply", {"reply": "reject", "message": _why(resolution)}
            )
        else:
            await self._post("permission", "reply", {"reply": "once"})

    def _for_plugin(self, resolution: Resolution) -> dict[str, Any]:
        if isinstance(resolution, dict):
            return resolution
        if isinstance(resolution, Deny):
            what = "tool call" if self.kind != "orca.request" else "request"
            return {"refusal": f"This {what} was refused: {_why(resolution)}"}
        return {}

    async def _post(self, topic: str, verb: str, body: object) -> None:
        path = f"/{topic}/{quote(str(self.details.get('id')), safe='')}/{verb}"
        response = await self._api.send("POST", path, self.directory, body)
        if response.status not in (200, 404):  # an abort, or a refusal beside it, withdrew it
            raise refusal(f"POST {path}", response)


def _why(decision: Deny) -> str:
    return decision.reason or Deny().reason  # a refusal with no reason would end the turn
