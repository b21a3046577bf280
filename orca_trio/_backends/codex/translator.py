"""One turn of a Codex thread, and of the subagents that it starts, as events."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

from ..._wire.failures import kind_named_in
from ..._wire.mcp import SERVER_NAME
from ...adapter import (
    CallFacts,
    Denial,
    FailureKind,
    Limits,
    Notice,
    TextDelta,
    ThinkingDelta,
    Translator,
    Usage,
    count,
    dig,
    listed,
    mapping,
    string,
)
from . import items, launch

# What the process knows and the wire does not say, it pushes as messages of these methods.
FOLLOW = "orca/follow"
REFUSED = "orca/refused"
DENIED = "orca/denied"
HELD = "orca/held"


DELTAS: Mapping[str, type[TextDelta | ThinkingDelta]] = {
    "item/agentMessage/delta": TextDelta,
    "item/reasoning/summaryTextDelta": ThinkingDelta,
    "item/reasoning/textDelta": ThinkingDelta,
}
_UNFINISHED = "the call was still running when the turn ended"
_NEVER_BEGUN = "the call failed at once, and Codex did not report why"
_KIND_BY_CODE: dict[str, FailureKind] = {
    "unauthorized": "auth",
    "contextWindowExceeded": "limit",
    "sessionBudgetExceeded": "limit",
    "rateLimitExceeded": "rate_limited",
    "usageLimitExceeded": "rate_limited",
    "apiKeySpendLimitExceeded": "rate_limited",
    "projectSpendLimitExceeded": "rate_limited",
    "organizationSpendLimitExceeded": "rate_limited",
}
_KIND_BY_PHRASE: dict[str, FailureKind] = {
    "Missing environment variable": "auth",  # the provider's `env_key`
    "no rollout found": "session_not_found",
    "invalid session id": "session_not_found",
}

Params = dict[str, Any]


@attrs.define
class _Speaker:
    """The thread that was given the prompt, or a subagent's."""

    parent_id: str | None
    turn_id: str | None = None
    streaming: str | None = None
    """The item whose text has begun to arrive, and which a retry would void."""
    has_output: bool = False
    script_is_shown: bool = False
    """Whether the latest script has made calls that have events of their own."""
    lifetime_tokens: object = None
    doubtful: Usage = attrs.Factory(Usage)
    """A count that is an old one if an error follows it."""


class CodexTranslator(Translator):
    """Ignores other threads, and earlier turns, whose commands and counts can arrive late."""

    confines = True

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self.agents: dict[str, _Speaker] = {}
        self.open_inputs: dict[str, Mapping[str, Any]] = {}
        """The input of each open call, which a request to approve it does not repeat."""
        self.called_tools = False
        """Whether the model has made any call, with or without an event."""
        self.hooked: set[tuple[str, str]] = set()
        """The thread and the id of each call for which Codex has started a hook."""
        self._mcp_tools: set[str] = set()
        self._thread_id = ""
        self._sandboxed = False
        self._answer = ""
        self._commentary = ""
        self._parents: dict[str, str | None] = {}  # of each call that has had its event
        self._raw_calls: dict[str, Params] = {}
        self._held_without_item: set[str] = set()

    @property
    def turn_id(self) -> str | None:
        """Known once the turn runs. Codex loses an interrupt that comes before then."""
        agent = self.agents.get(self._thread_id)
        return None if agent is None else agent.turn_id

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        if name == launch.SHELL:
            return CallFacts("shell", string(input.get("command")))
        if name == launch.EDIT:
            return CallFacts("edit", paths=items.edited_by(input))
        if name == launch.VIEW:
            return CallFacts("read", paths=[string(input.get("path"))])
        if name in self.python_tools:
            return CallFacts("python")
        return CallFacts("mcp" if name in self._mcp_tools else launch.TOOL_KINDS.get(name, "other"))

    def name_mcp_tool(self, server: str, tool: str) -> str:
        """The name for an MCP tool's calls: its own, unless it could pass for another tool."""
        if server == SERVER_NAME and tool in self.python_tools:
            return tool
        clashes = tool in launch.TOOL_KINDS or tool in self.python_tools
        self._mcp_tools.add(name := f"mcp__{server}__{tool}" if clashes else tool)
        return name

    def feed(self, message: Any) -> None:
        if type(message) is not dict:
            return
        method, params = message.get("method"), message.get("params")
        if type(method) is not str or type(params) is not dict:
            return
        thread_id = params.get("threadId")
        if type(thread_id) is not str or self.ended:
            return
        if (agent := self.agents.get(thread_id)) is None:
            if method == FOLLOW:
                self._follow(thread_id, params)
        elif (event := DELTAS.get(method)) is None:
            self._handle(method, agent, params)
        elif params.get("turnId") == agent.turn_id and type(text := params.get("delta")) is str:
            agent.streaming = id = string(params.get("itemId"))
            self.events.append(event(text, parent_id=agent.parent_id, message_id=id))

    def _follow(self, thread_id: str, params: Params) -> None:
        self._thread_id = thread_id
        self._sandboxed = params.get("sandboxed") is True
        self.agents[thread_id] = _Speaker(None)

    def _handle(self, method: str, agent: _Speaker, params: Params) -> None:
        if handler := self._OF_THE_THREAD.get(method):
            handler(self, agent, params)
        elif agent.turn_id is not None and params.get("turnId") == agent.turn_id:
            self.progressed = True
            if handler := self._OF_THE_TURN.get(method):
                handler(self, agent, params)

    def _turn_started(self, agent: _Speaker, params: Params) -> None:
        agent.turn_id = string(dig(params, "turn", "id")) or agent.turn_id

    def _item_started(self, agent: _Speaker, params: Params) -> None:
        item = params.get("item")
        if not isinstance(item, dict) or item.get("type") == "userMessage":
            return
        self.start(self._thread_id)
        id = string(item.get("id"))
        self._held_without_item.discard(id)
        if id not in self._parents and (call := items.call_in(item)):
            name, input = call
            if item.get("type") == "mcpToolCall":
                name = self.name_mcp_tool(string(item.get("server")), name)
            self._open_call(agent, id, name, input)
        for thread_id in items.subagents_in(item):
            self.agents.setdefault(thread_id, _Speaker(id))

    def _open_call(self, agent: _Speaker, id: str, name: str, input: Mapping[str, Any]) -> None:
        self.called_tools = agent.has_output = agent.script_is_shown = True
        self.open_inputs[id] = input
        self._parents[id] = agent.parent_id
        self.call(id, name, input, agent.parent_id)

    def _hook_started(self, _: _Speaker, params: Params) -> None:
        call_id = string(dig(params, "run", "id")).partition("/config.toml:")[2]
        self.hooked.add((params["threadId"], call_id))

    def _held(self, agent: _Speaker, params: Params) -> None:
        """A call is shown before the handler is asked, and Codex makes no item of a refused one."""
        id = string(params.get("id"))
        if (refusal := params.get("refusal")) is not None:
            self.open_inputs.pop(id, None)
            self.end_call(id, string(refusal), is_error=True)
        elif id not in self._parents:
            self._held_without_item.add(id)
            self._open_call(agent, id, string(params.get("name")), mapping(params.get("input")))

    def _item_completed(self, agent: _Speaker, params: Params) -> None:
        if not isinstance(item := params.get("item"), dict):
            return
        self.start(self._thread_id)  # a thread is on disk only once it holds the prompt
        self._item_started(agent, params)
        id = string(item.get("id"))
        if self.open_inputs.pop(id, None) is not None:
            output, is_error = items.result_in(item)
            self.end_call(id, output, is_error=is_error)
            if denial := items.unapproved(item):
                self.denials.append(denial)
        elif item.get("type") == "agentMessage":
            self._message_completed(agent, id, item)
        if agent.streaming == id:
            agent.streaming = None

    def _message_completed(self, agent: _Speaker, id: str, item: Params) -> None:
        agent.has_output = True
        if (text := string(item.get("text"))) and agent.streaming != id:
            self.events.append(TextDelta(text, parent_id=agent.parent_id, message_id=id))
        if agent.parent_id is None:
            self._note_answer(item)

    def _note_answer(self, item: object) -> None:
        if dig(item, "phase") == "commentary":
            self._commentary = string(dig(item, "text"))
        else:
            self._answer = string(dig(item, "text"))

    def _raw_item(self, agent: _Speaker, params: Params) -> None:
        """Codex makes no item for some calls, among them most that its sandbox blocks."""
        item = params.get("item")
        if not isinstance(item, dict):
            return
        id = string(item.get("call_id"))
        if item.get("type") in items.RAW_CALLS:
            agent.has_output, agent.script_is_shown = True, False
            self.called_tools = True
            self._raw_calls[id] = item
        elif item.get("type") in items.RAW_OUTPUTS and id in self._raw_calls:
            name, input = items.raw_call(self._raw_calls.pop(id))
            output, is_error = items.raw_result(item)
            if is_error and self.open_inputs.pop(id, None) is not None:  # held, and then blocked
                self.end_call(id, output, is_error=True)
            elif id not in self._parents and not (name == launch.SCRIPT and agent.script_is_shown):
                self._parents[id] = agent.parent_id
                self.call(id, name, input, agent.parent_id)
                self.end_call(id, output, is_error=is_error)
            if self._sandboxed and (denial := items.blocked(name, item)):
                self.denials.append(denial)

    def _usage(self, agent: _Speaker, params: Params) -> None:
        # The last response is reported again on a resume and after a failed request.
        total, last = dig(params, "tokenUsage", "total"), dig(params, "tokenUsage", "last")
        before, agent.lifetime_tokens = agent.lifetime_tokens, total
        if params.get("turnId") != agent.turn_id:
            return
        if before is None and not agent.has_output:  # a fork inherits a count, unannounced
            agent.doubtful = _usage_of(last)
            return
        spent = agent.doubtful + (Usage() if total == before else _usage_of(last))
        agent.doubtful = Usage()
        if spent.total:
            self.reset_retries()
            self.report_usage((self.usage or Usage()) + spent, agent.parent_id)

    def _error(self, agent: _Speaker, params: Params) -> None:
        agent.doubtful = Usage()
        if params.get("willRetry") is True:  # a final error comes again, in the turn's end
            voided, agent.streaming = agent.streaming, None
            self.retry(
                message_of(params.get("error")),
                status=status_of(params.get("error")),
                message_id=voided,
                parent_id=agent.parent_id,
            )

    def _turn_completed(self, agent: _Speaker, params: Params) -> None:
        turn = params.get("turn")
        if agent.turn_id is None or dig(turn, "id") != agent.turn_id:
            return
        self._close_calls(agent)
        if agent.parent_id is None:
            self.ended = True
            self._conclude(turn)
        elif dig(turn, "status") == "failed":
            message = f"a subagent failed: {message_of(dig(turn, 'error'))}"
            self.events.append(Notice(message, parent_id=agent.parent_id))

    def _close_calls(self, agent: _Speaker) -> None:
        for id, parent_id in self._parents.items():
            if agent.parent_id in (None, parent_id):
                failed = id in self._held_without_item
                self.end_call(id, _NEVER_BEGUN if failed else _UNFINISHED, is_error=failed)

    def _conclude(self, turn: object) -> None:
        error = dig(turn, "error")
        message = message_of(error)
        if (status := dig(turn, "status")) == "completed":
            for item in listed(dig(turn, "items")):
                if dig(item, "type") == "agentMessage":
                    self._note_answer(item)
            self.start(self._thread_id)
            self.succeed(self._answer or self._commentary)
        elif "reason: max_output_tokens" in message:
            self.fail_truncated()
        else:
            message = message or f"the turn ended as {string(status) or 'unknown'}, with no answer"
            self.fail(message, kind=kind_of(error), status=status_of(error))

    def _refused(self, _: _Speaker, params: Params) -> None:
        self.ended = True
        message, kind = explain_refusal(self.tag, "turn/start", string(params.get("message")))
        self.fail(message, kind=kind)

    def _denied(self, _: _Speaker, params: Params) -> None:
        self.denials.append(Denial(string(params.get("tool")), string(params.get("reason"))))

    def _warning(self, agent: _Speaker, params: Params) -> None:
        self.events.append(Notice(string(params.get("message")), parent_id=agent.parent_id))

    _ByMethod = Mapping[str, Callable[["CodexTranslator", _Speaker, Params], None]]
    _OF_THE_THREAD: ClassVar[_ByMethod] = {
        "turn/started": _turn_started,
        "turn/completed": _turn_completed,
        "thread/tokenUsage/updated": _usage,
        "warning": _warning,
        REFUSED: _refused,
        DENIED: _denied,
        HELD: _held,
    }
    _OF_THE_TURN: ClassVar[_ByMethod] = {
        "item/started": _item_started,
        "item/completed": _item_completed,
        "rawResponseItem/completed": _raw_item,
        "hook/started": _hook_started,
        "error": _error,
    }


def _usage_of(tokens: object) -> Usage:
    read = count(dig(tokens, "cachedInputTokens"))
    written = count(dig(tokens, "cacheWriteInputTokens"))
    fresh = max(0, count(dig(tokens, "inputTokens")) - read - written)
    return Usage(fresh, count(dig(tokens, "outputTokens")), read, written)


def message_of(error: object) -> str:
    """The text of a turn's error. A retry keeps its cause in the details."""
    parts = string(dig(error, "message")), string(dig(error, "additionalDetails"))
    return ": ".join(filter(None, parts))


def status_of(error: object) -> int | None:
    """The HTTP status behind a turn's error."""
    info = dig(error, "codexErrorInfo")
    # Of all statuses, only a 400 is passed on as its bare body.
    if info == "badRequest" or (info == "other" and message_of(error).startswith("{")):
        return 400
    details = next(iter(info.values()), None) if isinstance(info, dict) else None
    return count(dig(details, "httpStatusCode")) or None


def kind_of(error: object) -> FailureKind | None:
    """The kind of an error, where only Codex's own codes and phrases tell it."""
    message = message_of(error)
    named = (kind for phrase, kind in _KIND_BY_PHRASE.items() if phrase in message)
    return _KIND_BY_CODE.get(string(dig(error, "codexErrorInfo"))) or next(named, None)


def explain_refusal(tag: str, method: str, message: str) -> tuple[str, FailureKind]:
    """The message and the kind of failure, when the server would not carry out a request."""
    otherwise: FailureKind = "protocol" if method.startswith("turn/") else "launch"
    kind = kind_of({"message": message}) or kind_named_in(message) or otherwise
    if message.startswith("Invalid request"):
        kind, message = "launch", f"{message}; this version of Codex may be too old, so upgrade it"
    elif "active writer" in message:
        message += "; close the session that has it open, or pass fork=True"
    return f"{tag} refused {method}: {message}", kind
