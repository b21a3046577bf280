"""An ACP agent's process: opens its sessions, prompts it and interrupts it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

import trio

from ...adapter import (
    AnyError,
    BackendFailed,
    Err,
    Feed,
    JsonRpcProcess,
    Program,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    UnsupportedFeature,
    cwd_as_text,
    describe_failure,
    dig,
    listed,
    text_of,
)
from . import launch, requests
from .translator import AUTH_REQUIRED, PERMISSION, TURN, AcpTranslator, dollars_spent

_PROTOCOL_VERSION = 1
_CATEGORIES = {"model": "model", "effort": "thought_level"}
_CANCEL_INTERVAL_SECONDS = 0.1
_PRESUMED_ALIVE_SECONDS = 0.25


class AcpProcess(JsonRpcProcess):
    """Holds one session at a time, and is used again only if the agent can close that one."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._sessions = _SessionHolder(self)
        self._unannounced: Feed[AcpTranslator] | None = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start the agent and shake hands."""
        async with self.running(env=launch.environment(self.options.environ)):
            await self._sessions.greet()
            yield self

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Open a session unless the turn continues the open one, and prompt it."""
        self._refuse_the_impossible(turn.options)
        if not (continues := self._sessions.holds(turn.options)):
            await self._open_session(turn.options)
        await trio.lowlevel.checkpoint_if_cancelled()
        # It is followed only now, because loading a session replays its history as updates.
        self._unannounced = feed = self.follow(turn, AcpTranslator.for_turn(turn), self._cancel)
        if continues:
            turn.nursery.start_soon(self._announce_soon, feed)
        else:
            self._announce()
        prompt = {"sessionId": self._sessions.id, "prompt": _content(turn)}
        await self.call("session/prompt", prompt, feed.push)
        return await feed.result()

    async def release(self, session_id: str) -> None:
        if not await self._sessions.close():
            raise StaleTransport("the agent cannot close a session")

    def receive_all(self, messages: Sequence[Any]) -> None:
        self._announce()
        for message in messages:
            self.receive(message)

    def on_notification(self, message: dict[str, Any]) -> None:
        params = message.get("params")
        spent = dollars_spent(dig(params, "update"))
        if spent is not None and dig(params, "sessionId") == self._sessions.id:
            self._sessions.spent = spent
        super().on_notification(message)

    def on_request(self, message: dict[str, Any]) -> None:
        if message["method"] != PERMISSION:
            super().on_request(message)
            return
        if (feed := self.newest_feed) is not None:
            feed.push(message)  # it may be the first report of the call
        decide = partial(requests.decide, message.get("params"))
        self.answer(feed, decide, partial(self.respond, message), requests.CANCELLED)

    def _refuse_the_impossible(self, options: RunOptions) -> None:
        if options.access == "read-only":
            raise UnsupportedFeature("access", "ACP cannot keep an agent from writing")
        if options.images and not dig(self._sessions.capabilities, "promptCapabilities", "image"):
            raise UnsupportedFeature("images", "this agent does not take images")

    async def _open_session(self, options: RunOptions) -> None:
        try:
            await self._sessions.open(options)
        except BaseException:
            self.retire("the agent may hold a session that is half set up")
            raise

    def _announce(self) -> None:
        """Tell the newest turn's translator of its session, once, which makes it emit `Started`."""
        if (feed := self._unannounced) is not None:
            self._unannounced = None
            session = {"sessionId": self._sessions.id, "spent": self._sessions.spent}
            feed.push({"method": TURN, "params": session})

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


class _SessionHolder:
    """The one session that an agent holds for us, and what the agent can do with sessions."""

    def __init__(self, agent: JsonRpcProcess) -> None:
        self.id: str | None = None
        self.spent: float | None = None
        """The session's cost so far, which is unknown for one that began elsewhere."""
        self.capabilities: object = None
        self._agent = agent
        self._tag = agent.program.tag

    async def greet(self) -> None:
        """Agree on a version. We offer no files and no terminal: the agent uses its own."""
        offer = {"protocolVersion": _PROTOCOL_VERSION, "clientCapabilities": {}}
        greeting = await self._ask("initialize", offer)
        if (version := dig(greeting, "protocolVersion")) != _PROTOCOL_VERSION:
            message = f"the agent speaks ACP version {version!r}, not {_PROTOCOL_VERSION}"
            raise BackendFailed(self._tag, message, "protocol")
        self.capabilities = dig(greeting, "agentCapabilities")

    def holds(self, options: RunOptions) -> bool:
        """Whether a turn with these options continues the open session."""
        return self.id is not None and self.id == options.resume and not options.fork

    async def open(self, options: RunOptions) -> None:
        """Start, resume or fork a session."""
        method = self._opening_method(options)
        params = {"cwd": cwd_as_text(self._tag, options), "mcpServers": []}
        if options.resume is not None:
            params["sessionId"] = options.resume
        opened = await self._ask(method, params)
        is_new = options.resume is None or options.fork
        if not (id := text_of(dig(opened, "sessionId")) if is_new else options.resume):
            raise BackendFailed(self._tag, f"the answer to {method} names no session", "protocol")
        for option in _CATEGORIES:
            if (value := getattr(options, option)) is not None:
                opened = await self._choose(id, opened, option, value)
        self.id, self.spent = id, 0.0 if options.resume is None else None

    async def close(self) -> bool:
        """Have the agent forget the open session. False if it may still hold it."""
        id, self.id = self.id, None
        if id is None:
            return True
        if not self._can("close"):
            return False
        return not isinstance(await self._agent.call("session/close", {"sessionId": id}), Err)

    def _can(self, action: str) -> bool:
        return dig(self.capabilities, "sessionCapabilities", action) not in (None, False)

    def _opening_method(self, options: RunOptions) -> str:
        action = "fork" if options.fork else "resume"
        if options.resume is None:
            return "session/new"
        if self._can(action):
            return f"session/{action}"
        if action == "resume" and dig(self.capabilities, "loadSession") is True:
            return "session/load"
        raise UnsupportedFeature(action, f"this agent cannot {action} a session")

    async def _choose(self, id: str, settings: object, option: str, value: str) -> Any:
        """Returns the settings afresh, since the efforts on offer depend on the model."""
        if (setting := _setting(settings, option)) is None:
            raise UnsupportedFeature(option, f"this agent offers no choice of {option}")
        choice = {"sessionId": id, "configId": setting.get("id"), "value": value}
        settings = (await self._agent.call("session/set_config_option", choice)).ok()
        if dig(_setting(settings, option), "currentValue") == value:
            return settings
        reason = f"the agent does not take {value!r}; it offers: {', '.join(_offers(setting))}"
        if option == "model":
            raise BackendFailed(self._tag, reason, "model")
        raise UnsupportedFeature(option, reason)

    async def _ask(self, method: str, params: dict[str, Any]) -> Any:
        response = await self._agent.call(method, params)
        if not isinstance(response, Err):
            return response.ok_value
        message = f"the agent refused {method}: {response.err_value.message}"
        if response.err_value.code == AUTH_REQUIRED:
            raise describe_failure(self._tag, message, kind="auth")
        # Agents have no common code for an unknown session.
        named = "sessionId" in params
        raise describe_failure(self._tag, message, kind="session_not_found" if named else "launch")


def _setting(settings: object, option: str) -> dict[str, Any] | None:
    offered = listed(dig(settings, "configOptions"))
    return next((each for each in offered if dig(each, "category") == _CATEGORIES[option]), None)


def _offers(group: object) -> list[str]:
    if value := text_of(dig(group, "value")):
        return [value]
    return [offer for member in listed(dig(group, "options")) for offer in _offers(member)]


def _content(turn: Turn[Any]) -> list[dict[str, str]]:
    texts = [launch.as_text(turn.prompt)]
    if (schema := turn.options.schema) is not None and schema.instructions not in turn.prompt:
        texts.append(schema.instructions)
    images = [
        {"type": "image", "mimeType": image.media_type, "data": image.base64}
        for image in turn.options.images
    ]
    return [{"type": "text", "text": "\n\n".join(texts)}, *images]
