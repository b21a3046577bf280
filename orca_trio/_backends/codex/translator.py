"""One turn of a Codex thread, and of the subagents that it starts, as events."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..._wire.mcp import SERVER_NAME
from ...adapter import (
    CallFacts,
    Denial,
    Limits,
    Notice,
    Retrying,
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
from .errors import CodexError, explain_refusal, read_error, seconds_to_reset
from .speaker import Speaker

# What the process knows and the wire does not say, it pushes as messages of these methods.
FOLLOW = "orca/follow"
REFUSED = "orca/refused"
DENIED = "orca/denied"
HELD = "orca/held"
REQUEST = "orca/request"
WAITS = "orca/waits"
RATE_LIMITS = "orca/rateLimits"

MCP_STATUS = "mcpServer/startupStatus/updated"
DELTAS: Mapping[str, type[TextDelta | ThinkingDelta]] = {
    "item/agentMessage/delta": TextDelta,
    "item/reasoning/summaryTextDelta": ThinkingDelta,
    "item/reasoning/textDelta": ThinkingDelta,
}
_COUNTS = "thread/tokenUsage/updated"
_UNFINISHED = "the call was still running when the turn ended"
_NEVER_BEGUN = "the call failed at once, and Codex did not report why"
_NO_ANSWER = "the model's last response held neither an answer nor a tool call"
_CUT_SHORT = "the response was dropped, so that the model sees a new message at once"
_DEAD_STREAM = (
    "idle timeout: the model's stream went dead while it was reasoning; "
    "raise Timeouts.idle if that is too short"
)
_NO_CAP = (
    "Codex did not run the hook that holds each request to Limits.requests; "
    "this version may be too old, so upgrade it"
)
# While one of these is open the model is at work, and Codex passes on none of its pings.
_SILENT_ITEMS = ("reasoning", "contextCompaction", "webSearch", "imageGeneration")

Params = dict[str, Any]


class CodexTranslator(Translator):
    """Ignores other threads, and earlier turns, whose commands and counts can arrive late."""

    confines = True
    lists_blocked_commands = True

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self.agents: dict[str, Speaker] = {}
        self.open_inputs: dict[str, Mapping[str, Any]] = {}
        """The input of each open call, which a request to approve it does not repeat."""
        self.called_tools = False
        """Whether the model has made any call, with or without an event."""
        self.hooked: set[tuple[str, str]] = set()
        """The thread and the id of each call for which Codex has started a hook."""
        self._mcp_tools: set[str] = set()
        self._thread_id = ""
        self._sandboxed = False
        self._codex_keeps_idle = False
        self._awaits_request_hook = False
        self._rate_limits: object = None
        self._stopped_by_hook: str | None = None
        self._partial_answers: dict[str, str] = {}
        self._answer = ""
        self._commentary = ""
        self._was_steered = False
        self._parents: dict[str, str | None] = {}  # of each call that has had its event
        self._held_without_item: set[str] = set()

    @property
    def turn_id(self) -> str | None:
        """Known once the turn runs. Codex loses an interrupt that comes before then."""
        agent = self.agents.get(self._thread_id)
        return None if agent is None else agent.turn_id

    @property
    def works_silently(self) -> bool:
        """Whether a model is at work that has no events. Codex then sees if its stream dies."""
        return any(agent.works_silently for agent in self.agents.values())

    def id_of(self, thread_id: str, call_id: str) -> str:
        """The id in the events of a thread's latest call with this id."""
        agent = self.agents.get(thread_id)
        return call_id if agent is None else agent.call_ids.get(call_id, call_id)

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
        # A subagent that is interrupted along with the turn may be counted after it.
        if type(thread_id) is not str or (self.ended and method != _COUNTS):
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
        self._codex_keeps_idle = params.get("keepsIdle") is True
        self._awaits_request_hook = params.get("capped") is True
        self.agents[thread_id] = Speaker(None, string(params.get("model")))

    def _handle(self, method: str, agent: Speaker, params: Params) -> None:
        if handler := self._OF_THE_THREAD.get(method):
            handler(self, agent, params)
        elif agent.turn_id is not None and params.get("turnId") == agent.turn_id:
            self.progressed = True
            if handler := self._OF_THE_TURN.get(method):
                handler(self, agent, params)

    def _turn_started(self, agent: Speaker, params: Params) -> None:
        agent.turn_id = string(dig(params, "turn", "id")) or agent.turn_id

    def _item_started(self, agent: Speaker, params: Params) -> None:
        item = params.get("item")
        if not isinstance(item, dict):
            return
        if item.get("type") == "userMessage":
            if agent.parent_id is None and (id := string(item.get("clientId"))):
                self._steered(agent, id)
            return
        self.start(self._thread_id)
        agent.works_silently = item.get("type") in _SILENT_ITEMS
        id = string(item.get("id"))
        if (held := agent.call_ids.get(id)) in self._held_without_item:
            self._held_without_item.remove(held)
            self._notice_rewriting(agent, self.open_inputs.get(held, {}), item)
        elif id not in agent.shown and not items.lacks_input(item):
            self._show_item(agent, id, item)
        self._follow_subagents(agent, id, item)

    def _steered(self, agent: Speaker, id: str) -> None:
        """Codex has taken a message from `send`, and has dropped any response under way."""
        if agent.streaming is not None:
            self.events.append(Retrying(1, _CUT_SHORT, message_id=agent.streaming))
        agent.streaming, agent.works_silently = None, False
        self._answer = self._commentary = ""
        self._partial_answers.clear()
        self._was_steered = True
        self.take_message(id)

    def _notice_rewriting(self, agent: Speaker, held: Mapping[str, Any], item: Params) -> None:
        """Hooks run side by side, so ours sees a command as it was before the user's changed it."""
        command = items.script_of(item.get("command"))
        if item.get("type") == "commandExecution" and command != held.get("command"):
            self._notice(agent, f"a hook in Codex's settings rewrote the command as: {command}")

    def _show_item(self, agent: Speaker, id: str, item: Params) -> None:
        if call := items.call_in(item):
            name, input = call
            if item.get("type") == "mcpToolCall":
                name = self.name_mcp_tool(string(item.get("server")), name)
            self._open_call(agent, id, name, input)

    def _follow_subagents(self, agent: Speaker, id: str, item: Params) -> None:
        for thread_id in items.subagents_in(item):
            model = string(item.get("model")) or agent.model
            self.agents.setdefault(thread_id, Speaker(agent.call_ids.get(id, id), model))

    def _open_call(self, agent: Speaker, id: str, name: str, input: Mapping[str, Any]) -> str:
        """Emit a call, and return the id that it is given."""
        if self._awaits_request_hook:  # Codex passes over a kind of hook that it does not know
            self.fail(_NO_CAP, kind="launch")
        self.count_served_request()
        agent.note_output()
        agent.shown.add(id)
        agent.call_ids[id] = ours = f"{id}#{len(self._parents) + 1}" if id in self._parents else id
        self.called_tools = agent.script_is_shown = True
        self.open_inputs[ours] = input
        self._parents[ours] = agent.parent_id
        self.call(ours, name, input, agent.parent_id)
        return ours

    def _close_call(self, agent: Speaker, id: str, output: str, is_error: bool) -> None:
        ours = agent.call_ids.get(id, id)
        self.open_inputs.pop(ours, None)
        self._held_without_item.discard(ours)
        self.end_call(ours, output, is_error=is_error)

    def _hook_started(self, _: Speaker, params: Params) -> None:
        call_id = string(dig(params, "run", "id")).partition("/config.toml:")[2]
        self.hooked.add((params["threadId"], call_id))

    def _hook_completed(self, agent: Speaker, params: Params) -> None:
        """Codex reports a turn that a hook has stopped as completed."""
        run = params.get("run")
        event, status = string(dig(run, "eventName")), dig(run, "status")
        said = " ".join(string(dig(entry, "text")) for entry in listed(dig(run, "entries")))
        stops = status == "stopped" or (event, status) == ("userPromptSubmit", "blocked")
        if stops and event != "stop" and agent.parent_id is None:
            self._stopped_by_hook = (
                f"a {event} hook stopped the turn: {said or 'it gave no reason'}"
            )
        elif status == "failed" and self.result is None:
            self._notice(agent, f"a {event} hook failed: {said}")

    def _held(self, agent: Speaker, params: Params) -> None:
        """A call is shown before the handler is asked, and Codex makes no item of a refused one."""
        id = string(params.get("id"))
        if (refusal := params.get("refusal")) is not None:
            self._close_call(agent, id, string(refusal), is_error=True)
        elif id not in agent.shown:
            name, input = string(params.get("name")), mapping(params.get("input"))
            self._held_without_item.add(self._open_call(agent, id, name, input))

    def _item_completed(self, agent: Speaker, params: Params) -> None:
        if not isinstance(item := params.get("item"), dict):
            return
        self.start(self._thread_id)  # a thread is on disk only once it holds the prompt
        id, kind = string(item.get("id")), item.get("type")
        if kind in _SILENT_ITEMS:
            agent.works_silently = False
        if id not in (agent.shown if kind == "webSearch" else agent.call_ids):
            self._show_item(agent, id, item)
        self._follow_subagents(agent, id, item)
        if agent.call_ids.get(id) in self.open_inputs:
            self._close_call(agent, id, *items.result_in(item))
            if denial := items.unapproved(item):
                self.denials.append(denial)
        elif kind == "agentMessage":
            self._message_completed(agent, id, item)
        elif kind == "contextCompaction":
            self._notice(agent, "the conversation was compacted to fit the model's context")
        if agent.streaming == id:
            agent.streaming = None

    def _message_completed(self, agent: Speaker, id: str, item: Params) -> None:
        agent.note_output()
        if (text := string(item.get("text"))) and agent.streaming != id:
            self.events.append(TextDelta(text, parent_id=agent.parent_id, message_id=id))
        if agent.parent_id is None:
            self._stopped_by_hook = None  # the model has gone on all the same
            self._note_answer(item)

    def _note_answer(self, item: object) -> None:
        match dig(item, "phase"), string(dig(item, "text")):
            case "commentary", text:
                self._commentary = text
            case "partial_answer", text:
                self._partial_answers[string(dig(item, "id"))] = text
            case _, text:
                self._answer = text

    def _raw_item(self, agent: Speaker, params: Params) -> None:
        """Codex makes no item for some calls, among them most that its sandbox blocks."""
        item = params.get("item")
        if not isinstance(item, dict):
            return
        id = string(item.get("call_id"))
        if item.get("type") in items.RAW_CALLS:
            agent.note_output()
            if agent.call_ids.get(id) not in self.open_inputs:
                agent.shown.discard(id)
            self.called_tools, agent.script_is_shown = True, False
            agent.raw_calls[id] = item
        elif item.get("type") in items.RAW_OUTPUTS and id in agent.raw_calls:
            name, input = items.raw_call(agent.raw_calls.pop(id))
            output, is_error = items.raw_result(item)
            if id in agent.shown:
                if is_error:  # it may have been held, and then blocked
                    self._close_call(agent, id, output, is_error)
            elif not (name == launch.SCRIPT and agent.script_is_shown):
                self._open_call(agent, id, name, input)
                self._close_call(agent, id, output, is_error)
            if self._sandboxed and (denial := items.blocked(name, item)):
                self.denials.append(denial)

    def _usage(self, agent: Speaker, params: Params) -> None:
        is_current = params.get("turnId") == agent.turn_id
        self._count(agent, agent.newly_spent(params.get("tokenUsage"), is_current=is_current))

    def _count(self, agent: Speaker, spent: Usage) -> None:
        if spent.total:
            self.reset_retries(agent.parent_id)
            self.report_usage((self.usage or Usage()) + spent, agent.parent_id)

    def _error(self, agent: Speaker, params: Params) -> None:
        was_silent, agent.works_silently = agent.works_silently, False
        agent.doubtful, agent.fell_silent = Usage(), False
        error = read_error(params.get("error"))
        # A final error comes again, in the turn's end.
        if params.get("willRetry") is not True or error.is_refused_websocket:
            return
        voided, agent.streaming = agent.streaming, None
        if was_silent and error.is_dead_stream and self._codex_keeps_idle and not agent.parent_id:
            self.fail(_DEAD_STREAM, kind="timeout")
            return
        self.retry(
            error.message,
            code=error.code,
            status=error.status,
            retry_after=self._wait_after(agent, error),
            message_id=voided,
            parent_id=agent.parent_id,
        )

    def _wait_after(self, agent: Speaker, error: CodexError) -> float | None:
        if error.is_usage_limit:
            return seconds_to_reset(self._rate_limits, error.message)
        return agent.asked_to_wait if error.status == 429 else None

    def _waits(self, agent: Speaker, params: Params) -> None:
        """This comes from Codex's log, just before or after the error that it belongs to."""
        agent.asked_to_wait = seconds = count(params.get("seconds"))
        if seconds >= self.longest_wait:
            message = f"the provider asks for a wait of {seconds} s (429 Too Many Requests)"
            self.fail(message, status=429, retry_after=seconds)

    def _note_rate_limits(self, _: Speaker, params: Params) -> None:
        self._rate_limits = params.get("rateLimits")

    def _request(self, *_: object) -> None:
        self._awaits_request_hook = False
        self.count_served_request()
        if self.may_request:
            self.has_uncounted_request = True
        else:
            self.fail_out_of_requests()

    def _turn_completed(self, agent: Speaker, params: Params) -> None:
        turn = params.get("turn")
        if agent.turn_id is None or dig(turn, "id") != agent.turn_id:
            return
        agent.works_silently = False
        if completed := dig(turn, "status") == "completed":
            self._count(agent, agent.take_doubtful())
        self._close_calls(agent, completed)
        if agent.parent_id is None:
            self.ended = True
            self._conclude(agent, turn)
        elif dig(turn, "status") == "failed":
            self._notice(agent, f"a subagent failed: {read_error(dig(turn, 'error')).message}")

    def _close_calls(self, agent: Speaker, completed: bool) -> None:
        """Only a command that was left in the background of a completed turn has not failed."""
        for id, parent_id in self._parents.items():
            if agent.parent_id in (None, parent_id):
                never_begun = id in self._held_without_item
                failed = never_begun or not completed or parent_id != agent.parent_id
                self.end_call(id, _NEVER_BEGUN if never_begun else _UNFINISHED, is_error=failed)

    def _conclude(self, agent: Speaker, turn: object) -> None:
        error, status = read_error(dig(turn, "error")), string(dig(turn, "status"))
        if self._stopped_by_hook is not None and status != "failed":
            self.fail(self._stopped_by_hook, code="refusal")
        elif status == "completed":
            self._answer_with(agent, listed(dig(turn, "items")))
        elif "reason: max_output_tokens" in error.message:
            self.fail_truncated()
        else:
            self.fail(
                error.message or f"the turn ended as {status or 'unknown'}, with no answer",
                kind=error.kind,
                code=error.code,
                status=error.status,
                retry_after=self._wait_after(agent, error),
            )

    def _answer_with(self, agent: Speaker, last_items: list[Any]) -> None:
        for item in () if self._was_steered else last_items:  # they may be from before that
            if dig(item, "type") == "agentMessage":
                self._note_answer(item)
        self.start(self._thread_id)
        answer = "\n\n".join(filter(None, (*self._partial_answers.values(), self._answer)))
        if agent.fell_silent and not answer:
            self.fail(_NO_ANSWER)
        else:
            self.count_served_request()
            self.succeed(answer or self._commentary)

    def _refused(self, _: Speaker, params: Params) -> None:
        self.ended = True
        message, kind = explain_refusal(self.tag, "turn/start", string(params.get("message")))
        self.fail(message, kind=kind)

    def _denied(self, _: Speaker, params: Params) -> None:
        self.denials.append(Denial(string(params.get("tool")), string(params.get("reason"))))

    def _warning(self, agent: Speaker, params: Params) -> None:
        if "from WebSockets" in (message := string(params.get("message"))):
            self.reset_retries(agent.parent_id)  # Codex's own count starts again on HTTPS
        self._notice(agent, message)

    def _mcp_status(self, agent: Speaker, params: Params) -> None:
        if params.get("status") == "failed":
            otherwise = f"the MCP server {string(params.get('name'))} failed to start"
            self._notice(agent, string(params.get("error")) or otherwise)

    def _rerouted(self, agent: Speaker, params: Params) -> None:
        agent.model = string(params.get("toModel"))
        asked_for = string(params.get("fromModel"))
        self._notice(agent, f"the provider used the model {agent.model} in place of {asked_for}")

    def _notice(self, agent: Speaker, message: str) -> None:
        self.events.append(Notice(message, parent_id=agent.parent_id))

    _ByMethod = Mapping[str, Callable[["CodexTranslator", Speaker, Params], None]]
    _OF_THE_THREAD: ClassVar[_ByMethod] = {
        "turn/started": _turn_started,
        "turn/completed": _turn_completed,
        _COUNTS: _usage,
        "warning": _warning,
        REFUSED: _refused,
        DENIED: _denied,
        HELD: _held,
        REQUEST: _request,
        WAITS: _waits,
        RATE_LIMITS: _note_rate_limits,
        MCP_STATUS: _mcp_status,
    }
    _OF_THE_TURN: ClassVar[_ByMethod] = {
        "item/started": _item_started,
        "item/completed": _item_completed,
        "rawResponseItem/completed": _raw_item,
        "hook/started": _hook_started,
        "hook/completed": _hook_completed,
        "model/rerouted": _rerouted,
        "error": _error,
    }
