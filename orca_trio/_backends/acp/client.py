"""An ACP agent's process: prompts it, answers its requests and interrupts it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

import trio

from orca_trio import AnyError, BackendFailed, Result, UnsupportedFeature
from orca_trio.adapter import Feed, JsonRpcProcess, Program, Reply, RunOptions, Turn, dig

from . import permissions, safeguards
from .sessions import Sessions
from .translator import PERMISSION, TURN, AcpTranslator, dollars_spent

_CANCEL_INTERVAL_SECONDS = 0.1


class AcpClient(JsonRpcProcess):
    """Holds one session at a time, and is used again only if the agent can close that one."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._sessions = Sessions(self)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start the agent and shake hands."""
        async with self.running(env=safeguards.environment(self.options.environ)):
            await self._sessions.greet()
            yield self

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Run one turn."""
        self._refuse_the_impossible(turn.options)
        await self._enter_session(turn.options)
        await trio.lowlevel.checkpoint_if_cancelled()
        # Only now, because loading a session replays its history as updates.
        translator = AcpTranslator(self.program.tag, turn.options.limits.retries)
        feed = self.follow(turn, translator, self._cancel)
        session = {"sessionId": self._sessions.id}
        feed.push({"method": TURN, "params": {**session, "spent": self._sessions.spent}})
        await self.call("session/prompt", {**session, "prompt": _content(turn)}, feed.push)
        return await feed.result()

    async def release(self, session_id: str) -> None:
        if not await self._sessions.close():
            self._retire("it cannot close a session")

    def on_notification(self, message: dict[str, Any]) -> None:
        params = message.get("params")
        spent = dollars_spent(dig(params, "update"))
        if spent is not None and dig(params, "sessionId") == self._sessions.id:
            self._sessions.spent = spent
        super().on_notification(message)

    def on_request(self, message: dict[str, Any]) -> None:
        if message["method"] != PERMISSION:
            super().on_request(message)
        elif not self.feeds or (feed := self.feeds[-1]).translator.ended:
            self.respond(message, permissions.CANCELLED)
        else:
            feed.push(message)
            feed.turn.nursery.start_soon(self._answer, message, feed)

    def _refuse_the_impossible(self, options: RunOptions) -> None:
        if options.access == "read-only":
            raise UnsupportedFeature("access", "ACP cannot keep an agent from writing")
        if options.questions:
            raise UnsupportedFeature("on_question", "ACP gives an agent no way to ask a question")
        if options.images and not dig(self._sessions.capabilities, "promptCapabilities", "image"):
            raise UnsupportedFeature("images", "this agent does not take images")

    async def _enter_session(self, options: RunOptions) -> None:
        if self._sessions.holds(options):
            return
        try:
            await self._sessions.open(options)
        except BaseException:
            self._retire("it may hold a session that is half set up")
            raise

    def _retire(self, reason: str) -> None:
        message = f"the agent's process is not used again, since {reason}"
        self.fail(BackendFailed(self.program.tag, message, "crashed"))

    async def _answer(self, request: dict[str, Any], feed: Feed[AcpTranslator]) -> None:
        answer = permissions.CANCELLED
        try:
            answer = await permissions.decide(feed, request.get("params"))
        finally:
            self.respond(request, answer)

    async def _cancel(self, feed: Feed[AcpTranslator]) -> None:
        # An agent may lose a cancellation that comes before its work has begun.
        while not feed.translator.ended:
            self.notify("session/cancel", {"sessionId": feed.translator.session_id})
            with trio.move_on_after(_CANCEL_INTERVAL_SECONDS):
                await feed.until(lambda: feed.translator.ended)


def _content(turn: Turn[Any]) -> list[dict[str, str]]:
    texts = [safeguards.as_text(turn.prompt)]
    if (schema := turn.options.schema) is not None and schema.instructions not in turn.prompt:
        texts.append(schema.instructions)
    images = [
        {"type": "image", "mimeType": image.media_type, "data": image.base64}
        for image in turn.options.images
    ]
    return [{"type": "text", "text": "\n\n".join(texts)}, *images]
