"""One Claude process, and the turns on it.

A process holds one conversation at a time. Before a warm one takes another, it is sent `/clear`.
That does not make it read its settings again, so one whose settings have changed is replaced.
"""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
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
from .translator import SESSION_NOT_FOUND, TURN, ClaudeMessage, ClaudeTranslator


class ClaudeProcess(AgentProcess):
    """Holds one conversation at a time."""

    message_type = ClaudeMessage
    _clearing: str | None = None
    """The id of a `/clear` that has no result yet."""
    _prompt_id: str | None = None
    """The id of the present turn's prompt, once that has been sent."""
    _launched_with: Stamp | None = None
    """A stamp of the configuration that it loaded."""
    _keeps_state = False
    """Whether `/clear` would leave it unlike a new process, in a way that no file shows."""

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
        feed = self.follow(turn, ClaudeTranslator.for_turn(turn), self._stop_turn)
        self._prompt_id = None
        # Even a process that has never had a turn is stale: it read CLAUDE.md when it started.
        if turn.options.resume is None and not turn.transport_is_new:
            with self.preparing(feed):
                await self._clear(feed)
        self._prompt_id = self._say(_content(turn), as_text=True)
        feed.push(ClaudeMessage(TURN, user_message_uuid=self._prompt_id))
        return await feed.result()

    def receive_all(self, messages: Sequence[ClaudeMessage]) -> None:
        for message in messages:
            if message.event is None:
                self.receive(message)
        if self.feeds:
            self.feeds[-1].push_all(messages)

    def receive(self, message: ClaudeMessage) -> None:
        if message.type == "control_response":
            self.requests.resolve(dig(message.response, "request_id"), message.response)
        elif message.type == "control_request":
            self._on_request(message)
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
            launch.configuration_stamp,
            self.options.cwd,
            self.options.environ,
            abandon_on_cancel=True,
        )

    async def _clear(self, feed: Feed[ClaudeTranslator]) -> None:
        self._clearing = self._say("/clear", as_text=False)
        if await self._stamp() != self._launched_with:
            raise StaleTransport("Claude's configuration has changed")
        await feed.until(lambda: self._clearing is None)
        if self._keeps_state:
            raise StaleTransport("Claude could not be cleared")

    def _on_cleared(self, result: ClaudeMessage) -> None:
        self._keeps_state |= self._clearing is not None and bool(result.is_error)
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

    def _on_request(self, message: ClaudeMessage) -> None:
        request = message.request
        # A process that `extra_args` began in plan mode does not go back to it.
        self._keeps_state |= dig(request, "tool_name") == "ExitPlanMode"
        self.answer(
            self.newest_feed,
            partial(requests.decide, request),
            partial(self._respond, message.request_id),
            requests.refusal(request, self.options.tools),
        )

    def _respond(self, request_id: object, body: dict[str, Any] | None) -> None:
        response = (
            {"subtype": "error", "error": "this client does not support that request"}
            if body is None
            else {"subtype": "success", "response": body}
        )
        self.send({"type": "control_response", "response": {**response, "request_id": request_id}})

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
