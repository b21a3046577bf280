"""Puts an agent in the session, and on the model, that a turn asks for."""

from __future__ import annotations

from typing import Any

from orca_trio import BackendFailed, Err, UnsupportedFeature
from orca_trio.adapter import JsonRpcProcess, RunOptions, describe_failure, dig, listed, text_of

from .translator import AUTH_REQUIRED

_PROTOCOL_VERSION = 1
_CATEGORIES = {"model": "model", "effort": "thought_level"}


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
