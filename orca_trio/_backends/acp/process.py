"""An ACP agent's process: opens its sessions, prompts it and interrupts it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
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
    Turn,
    UnsupportedFeature,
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


class Sessions:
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
        params = {"cwd": str(options.cwd), "mcpServers": []}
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


class AcpClient(JsonRpcProcess):
    """Holds one session at a time, and is used again only if the agent can close that one."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._sessions = Sessions(self)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start the agent and shake hands."""
        async with self.running(env=launch.environment(self.options.environ)):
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
            self.respond(message, requests.CANCELLED)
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
        answer = requests.CANCELLED
        try:
            answer = await requests.decide(feed, request.get("params"))
        finally:
            self.respond(request, answer)

    async def _cancel(self, feed: Feed[AcpTranslator]) -> None:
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
