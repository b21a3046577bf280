"""One Claude process, and the turns on it."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from ..._tasks import in_thread
from ..._wire.stamps import Stamp
from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
    Feed,
    Reply,
    Result,
    StaleTransport,
    Turn,
    describe_failure,
    dig,
    listed,
)
from . import launch, requests
from .launch import configuration_stamp
from .translator import SESSION_NOT_FOUND, TURN, ClaudeTranslator, Message


class ClaudeProcess(AgentProcess):
    """Holds one conversation at a time."""

    message_type = Message
    _clearing: str | None = None
    _prompt_id: str | None = None
    _launched_with: Stamp | None = None
    """None once the process is unlike a fresh one in a way that no file shows."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start it and shake hands."""
        self._launched_with = await self._stamp()
        async with self.running(launch.arguments(self.options), launch.ENVIRONMENT):
            response = await self._request(launch.handshake(self.options))
            if dig(response, "subtype") == "error":
                message = f"Claude refused the handshake: {dig(response, 'error')}"
                raise BackendFailed(self.program.tag, message, "launch")
            yield self

    async def drive(self, turn: Turn[Self]) -> Result[Reply, AnyError]:
        """Send the prompt, and wait for its result."""
        translator = ClaudeTranslator(self.program.tag, turn.options.limits.retries)
        feed = self.follow(turn, translator, self._stop_turn)
        self._prompt_id = None
        # Even a process that has never had a turn is stale: it read CLAUDE.md when it started.
        if turn.options.resume is None and not turn.transport_is_new:
            await self._clear(feed)
        self._prompt_id = self._say(_content(turn), as_text=True)
        feed.push(Message(TURN, user_message_uuid=self._prompt_id))
        return await feed.result()

    def receive_all(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.event is None:
                self.receive(message)
        if self.feeds:
            self.feeds[-1].push_all(messages)

    def receive(self, message: Message) -> None:
        if message.type == "control_response":
            self.requests.resolve(dig(message.response, "request_id"), message.response)
        elif message.type == "control_request":
            if dig(message.request, "tool_name") == "ExitPlanMode":  # `extra_args` began in it
                self._launched_with = None
            feed = self.feeds[-1] if self.feeds and not self.feeds[-1].translator.ended else None
            nursery = feed.turn.nursery if feed else self.nursery
            nursery.start_soon(self._answer, message, feed.turn if feed else None)
        elif message.type == "result" and message.user_message_uuid == self._clearing:
            self._on_cleared(message)

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        if any(phrase in output for phrase in SESSION_NOT_FOUND):
            message = f"there is no session {self.options.resume!r}"
            return describe_failure(self.program.tag, message, kind="session_not_found")
        if self.options.access == "full" and "root/sudo" in output:
            message = 'Claude refuses access="full" as root; run as another user, or use "write"'
            return BackendFailed(self.program.tag, message, "launch")
        return super().diagnose(exit_code, output)

    async def _stamp(self) -> Stamp:
        return await in_thread(
            configuration_stamp,
            self.options.cwd,
            self.options.environ,
            abandon_on_cancel=True,
        )

    async def _clear(self, feed: Feed[ClaudeTranslator]) -> None:
        self._clearing = self._say("/clear", as_text=False)
        if await self._stamp() != self._launched_with:
            raise StaleTransport("Claude's configuration has changed")
        await feed.until(lambda: self._clearing is None)
        if self._launched_with is None:
            raise StaleTransport("Claude could not be cleared")

    def _on_cleared(self, result: Message) -> None:
        if self._clearing is not None and result.is_error:
            self._launched_with = None
        self._clearing = None

    def _say(self, content: object, *, as_text: bool) -> str:
        id = str(uuid.uuid4())
        message = {"role": "user", "content": content}
        # Without `client_composed`, Claude runs slash commands and inlines `@path` files.
        self.send({"type": "user", "uuid": id, "client_composed": as_text, "message": message})
        return id

    async def _request(self, request: dict[str, Any]) -> Any:
        return await self.requests.ask(
            lambda id: self.send({"type": "control_request", "request_id": id, "request": request})
        )

    async def _answer(self, message: Message, turn: Turn[Any] | None) -> None:
        body = await requests.answer(message.request, turn, self.options.tools)
        response = (
            {"subtype": "error", "error": "this client does not support that request"}
            if body is None
            else {"subtype": "success", "response": body}
        )
        response["request_id"] = message.request_id
        self.send({"type": "control_response", "response": response})

    async def _stop_turn(self, feed: Feed[ClaudeTranslator]) -> None:
        if self._prompt_id is None:
            await feed.until(lambda: self._clearing is None)
            return
        # Without `cancel_queued`, an early interrupt is acknowledged and the turn then runs.
        response = await self._request({"subtype": "interrupt", "cancel_queued": True})
        if self._prompt_id not in listed(dig(response, "response", "cancelled")):
            await feed.until(lambda: feed.translator.ended)


def _content(turn: Turn[Any]) -> object:
    if not turn.options.images:
        return turn.prompt
    sources = [
        {"type": "base64", "media_type": image.media_type, "data": image.base64}
        for image in turn.options.images
    ]
    images = [{"type": "image", "source": source} for source in sources]
    return [*images, {"type": "text", "text": turn.prompt}]
