"""An ACP agent's process: prompts it, answers its requests, and keeps it idle between turns."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import trio

from ...adapter import (
    AnyError,
    BackendFailed,
    Feed,
    JsonRpcProcess,
    McpServer,
    Notice,
    Ok,
    Program,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    dig,
    watch_mcp_servers,
)
from . import forms, launch, requests
from .quirks import Quirks, quirks_of
from .servers import entries_for, refuse_unfit_servers
from .sessions import SessionHolder
from .tools import PythonTools
from .translator import PERMISSION, TURN, AcpTranslator, dollars_spent

_CANCEL_INTERVAL_SECONDS = 0.1
_PRESUMED_ALIVE_SECONDS = 0.25
_SIGNS_OF_WORK = ("agent_message_chunk", "agent_thought_chunk", "tool_call")


class AcpProcess(JsonRpcProcess):
    """Holds one session at a time, and is used again only if the agent can close that one."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._sessions = SessionHolder(self)
        self._quirks = Quirks()
        self._tools = PythonTools(self)
        self._unannounced: Feed[AcpTranslator] | None = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start the agent and shake hands."""
        async with self.running(env=launch.environment(self.options)):
            await self._sessions.greet()
            self._quirks = quirks_of(self._sessions.agent_name)
            await self._tools.start(self._quirks)
            yield self

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Open a session unless the turn continues the open one, and prompt it."""
        self._sessions.refuse_what_is_not_offered(turn.options)
        refuse_unfit_servers(turn.options, self._sessions.capabilities, self._quirks)
        if not (continues := self._sessions.holds(turn.options)):
            await self._open_session(turn)
        await trio.lowlevel.checkpoint_if_cancelled()
        translator = AcpTranslator.for_turn(turn)
        turn.on_cleanup(partial(self._stop_subagents, turn, translator))  # after any interrupt
        # It is followed only now, because loading a session replays its history as updates.
        self._unannounced = feed = self.follow(turn, translator, self._cancel)
        if continues:
            turn.nursery.start_soon(self._announce_soon, feed)
        else:
            self._announce()
        turn.nursery.start_soon(self._prompt, feed)
        if isinstance(reply := await feed.result(), Ok) and self._tools.were_ignored:
            turn.emit(Notice("the agent never asked for the run's tools, so its model had none"))
        return reply

    async def release(self, session_id: str) -> None:
        if not await self._sessions.close():
            raise StaleTransport("the agent cannot close a session")

    async def tidy(self) -> None:
        if self.options.mcp_servers:  # closing their session need not have ended them
            raise StaleTransport("it has had MCP servers")
        await super().tidy()

    def receive_all(self, messages: Sequence[Any]) -> None:
        self._announce()
        for message in messages:
            self.receive(message)

    def on_notification(self, message: dict[str, Any]) -> None:
        update, id = dig(message, "params", "update"), self._sessions.id
        if id is not None and dig(message, "params", "sessionId") == id:
            if (spent := dollars_spent(update)) is not None:
                self._sessions.spent = spent
            is_prompted = (feed := self.newest_feed) is not None and not feed.translator.ended
            if not is_prompted and dig(update, "sessionUpdate") in _SIGNS_OF_WORK:
                self.notify("session/cancel", {"sessionId": id})
        super().on_notification(message)

    def on_request(self, message: dict[str, Any]) -> None:
        method, params, feed = message["method"], message.get("params"), self.newest_feed
        respond = partial(self.respond, message)
        if method == PERMISSION:
            if feed is not None:
                feed.push(message)  # it may be the first report of the call
            self.answer(feed, partial(requests.decide, params), respond, requests.CANCELLED)
        elif method == forms.ELICITATION:
            self.answer(feed, partial(forms.fill_in, params), respond, forms.CANCELLED)
        elif method == self._quirks.asks_to_wake:
            respond({"accepted": False})
        else:
            super().on_request(message)

    async def _open_session(self, turn: Turn[Any]) -> None:
        async def open_with(servers: Mapping[str, McpServer]) -> None:
            await self._sessions.open(
                turn.options, entries_for({**self._tools.mcp_servers, **servers})
            )
            await self._tools.refuse_if_ignored()

        try:
            await watch_mcp_servers(turn, open_with)
        except BaseException:
            self.retire("the agent may hold a session that is half set up")
            raise

    async def _prompt(self, feed: Feed[AcpTranslator]) -> None:
        """It has a task of its own, since a turn can fail while the agent is still retrying."""

        def on_response(response: dict[str, Any]) -> None:
            feed.push(response)
            self._sessions.counted = dig(response, "result", "usage") or self._sessions.counted

        prompt = {"sessionId": self._sessions.id, "prompt": _content(feed.turn)}
        with suppress(BackendFailed):  # the feed is told if the process goes
            await self.call("session/prompt", prompt, on_response)

    async def _stop_subagents(self, turn: Turn[Any], translator: AcpTranslator) -> None:
        if (method := self._quirks.stops_subagent) is None:
            return
        for id in sorted(translator.dialect.left_running):
            turn.emit(Notice(f"the subagent {id} was stopped, as the turn ended without it"))
            task = {"sessionId": translator.session_id, "taskId": id, "taskKind": "agent"}
            with suppress(BackendFailed):  # a process that has gone has no subagents
                await self.call(method, task)

    def _announce(self) -> None:
        """Tell the newest turn's translator of its session, once, which makes it emit `Started`."""
        if (feed := self._unannounced) is not None:
            self._unannounced = None
            held = self._sessions
            session = {"sessionId": held.id, "spent": held.spent, "counted": held.counted}
            params = {**session, "agent": held.agent_name, "turnId": secrets.token_hex(4)}
            feed.push({"method": TURN, "params": params})

    async def _announce_soon(self, feed: Feed[AcpTranslator]) -> None:
        # No agent acknowledges a prompt, and after `Started` a turn cannot be repeated. So one that
        # has not been heard from since its last turn gets a moment to show that it has died.
        await trio.sleep(_PRESUMED_ALIVE_SECONDS)
        if self._unannounced is feed:
            self._announce()

    async def _cancel(self, feed: Feed[AcpTranslator]) -> None:
        self._announce()
        # An agent may lose a cancellation that comes before its work has begun.
        while not feed.translator.ended:
            self.notify("session/cancel", {"sessionId": feed.translator.session_id})
            with trio.move_on_after(_CANCEL_INTERVAL_SECONDS):
                await feed.until(lambda: feed.translator.ended)


def _content(turn: Turn[Any]) -> list[dict[str, str]]:
    texts = [launch.as_text(turn.prompt)]
    if (schema := turn.options.schema) is not None and schema.instructions not in turn.prompt:
        texts.append(schema.instructions)
    images = [
        {"type": "image", "mimeType": image.media_type, "data": image.base64}
        for image in turn.options.images
    ]
    return [{"type": "text", "text": "\n\n".join(texts)}, *images]
