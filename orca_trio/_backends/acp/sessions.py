"""Shakes hands with an agent, and opens, sets up and closes its sessions."""

from __future__ import annotations

from typing import Any

from ...adapter import (
    BackendFailed,
    Err,
    JsonRpcProcess,
    RunOptions,
    UnsupportedFeature,
    cwd_as_text,
    describe_failure,
    dig,
    listed,
    string,
)
from .launch import CAPABILITIES
from .translator import AUTH_REQUIRED

_PROTOCOL_VERSION = 1
_CATEGORIES = {"model": "model", "effort": "thought_level"}


class SessionHolder:
    """The one session that an agent holds for us, and what the agent can do with sessions."""

    def __init__(self, agent: JsonRpcProcess) -> None:
        self.id: str | None = None
        self.spent: float | None = None
        """The session's cost so far, which is unknown for one that began elsewhere."""
        self.counted: object = None
        """The `usage` in its last response, which for some agents is the session's so far."""
        self.agent_name = ""
        self.capabilities: object = None
        self._agent = agent
        self._tag = agent.program.tag

    async def greet(self) -> None:
        """Agree on a version, and learn which agent this is and what it can do."""
        offer = {"protocolVersion": _PROTOCOL_VERSION, "clientCapabilities": CAPABILITIES}
        greeting = await self._ask("initialize", offer)
        if (version := dig(greeting, "protocolVersion")) != _PROTOCOL_VERSION:
            message = f"the agent speaks ACP version {version!r}, not {_PROTOCOL_VERSION}"
            raise BackendFailed(self._tag, message, "protocol")
        self.capabilities = dig(greeting, "agentCapabilities")
        self.agent_name = string(dig(greeting, "agentInfo", "name"))

    def holds(self, options: RunOptions) -> bool:
        """Whether a turn with these options continues the open session."""
        return self.id is not None and self.id == options.resume and not options.fork

    async def open(self, options: RunOptions, mcp_servers: list[dict[str, Any]]) -> None:
        """Start, resume or fork a session."""
        method = self._opening_method(options)
        params: dict[str, Any] = {"cwd": cwd_as_text(self._tag, options), "mcpServers": mcp_servers}
        if options.system_prompt is not None:
            content = [{"type": "text", "text": options.system_prompt}]
            params["systemPrompt"] = {"mode": "append", "content": content}
        if options.resume is not None:
            params["sessionId"] = options.resume
        opened = await self._ask(method, params)
        is_new = options.resume is None or options.fork
        if not (id := string(dig(opened, "sessionId")) if is_new else options.resume):
            raise BackendFailed(self._tag, f"the answer to {method} names no session", "protocol")
        for option in _CATEGORIES:
            if (value := getattr(options, option)) is not None:
                opened = await self._choose(id, opened, option, value)
        self.id, self.spent, self.counted = id, 0.0 if options.resume is None else None, None

    def refuse_what_is_not_offered(self, options: RunOptions) -> None:
        """Raise `UnsupportedFeature` for an option that this agent cannot honour."""
        if options.access == "read-only":
            raise UnsupportedFeature("access", "ACP cannot keep an agent from writing")
        if options.images and not dig(self.capabilities, "promptCapabilities", "image"):
            raise UnsupportedFeature("images", "this agent does not take images")
        if options.tools and not dig(self.capabilities, "mcpCapabilities", "http"):
            raise UnsupportedFeature("tools", "this agent cannot reach an MCP server over HTTP")
        if options.system_prompt is not None and not self._can("systemPrompt"):
            raise UnsupportedFeature("system_prompt", "this agent does not take a system prompt")
        if options.system_prompt is not None and options.fork:
            raise UnsupportedFeature("system_prompt", "ACP cannot give one to a forked session")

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
            if option != "model" or dig(settings, "models") is None:
                raise UnsupportedFeature(option, f"this agent offers no choice of {option}")
            await self._set_model(id, value)
            return settings
        offers = _offers(setting)
        # Qwen Code's values hold the provider too, so a model's plain name is among the labels.
        named = (each for each, label in offers.items() if label == value)
        chosen = value if value in offers else next(named, value)
        choice = {"sessionId": id, "configId": setting.get("id"), "value": chosen}
        settings = (await self._agent.call("session/set_config_option", choice)).ok()
        if dig(_setting(settings, option), "currentValue") == chosen:
            return settings
        reason = f"the agent does not take {value!r}; it offers: {', '.join(offers)}"
        if option == "model":
            raise describe_failure(self._tag, reason, code="model_not_found")
        raise UnsupportedFeature(option, reason)

    async def _set_model(self, id: str, model: str) -> None:
        """The way that came before settings, which Gemini CLI keeps to."""
        response = await self._agent.call("session/set_model", {"sessionId": id, "modelId": model})
        if isinstance(response, Err):
            reason = f"the agent does not take {model!r}: {response.err_value.message}"
            raise describe_failure(self._tag, reason, code="model_not_found")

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


def _offers(group: object) -> dict[str, str]:
    """The label of each value that a setting can have."""
    if value := string(dig(group, "value")):
        return {value: string(dig(group, "name"))}
    members = map(_offers, listed(dig(group, "options")))
    return {value: label for offers in members for value, label in offers.items()}
