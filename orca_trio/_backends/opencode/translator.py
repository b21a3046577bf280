"""OpenCode's events, and the response to a prompt, as one turn's events and reply.

Beside the payloads of `/global/event`, it is fed messages of our own. `orca.session` names the
session before anything else, `orca.reply` is the response to the prompt, and `orca.silence` says
that no event has come to explain a response that was an error. From our plugin, `orca.rejected` is
a provider's error, and `orca.billed` its count of a response's tokens. `orca.posting` and
`orca.withdrawn` tell what is being done with the caller's messages.

OpenCode announces each of the model's messages before it sends the request for it, and the plugin
holds that request until `lets_through` says so. One that `Limits.requests` has no room for stays
held. The turn then fails, as soon as its other subagents have finished with what they were allowed.
A request is counted once it has called a tool, been followed by another, or given the answer. So
one that fails the turn is left for the attempt that repeats it. A compaction is never counted.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from ...adapter import (
    CallFacts,
    Denial,
    FailureKind,
    Limits,
    Notice,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    Translator,
    Usage,
    dig,
    listed,
    mapping,
    string,
)
from .calls import describe_call
from .errors import evidence_for_retry, evidence_in
from .posts import Posts
from .usage import usage_of_step, usage_of_stream

_DELTAS: dict[str, type[TextDelta | ThinkingDelta]] = {
    "text": TextDelta,
    "reasoning": ThinkingDelta,
}
_DENIED = re.compile(r"The user (has specified a rule|dismissed this question)")
_UNAVAILABLE = "unavailable tool"
# OpenCode answers these reasons for a response's end by asking again, for ever.
_FRUITLESS = {
    "unknown": "the model's stream ended before its final event",
    "tool-calls": "the model announced a tool call and made none",
}


@attrs.define
class _ModelMessage:
    """One of the model's responses. A retry starts it afresh, under the same id."""

    id: str
    parent_id: str | None
    attempt_id: str
    is_summary: bool
    """Whether it compacts the context, so that its words are not for the caller."""
    model: str
    is_over_cap: bool = False
    is_counted: bool = False
    """Whether its tokens are in the turn's usage."""
    is_settled: bool = False
    """Whether those are the provider's counts, which a late report of OpenCode's would repeat."""
    texts: dict[str, str] = attrs.Factory(dict)
    used_tools: bool = False
    completed: bool = False


class _CallKey(NamedTuple):
    """Some providers number their calls afresh in each session, or even in each response."""

    session: str
    message_id: str
    wire_id: str


class OpenCodeTranslator(Translator):
    """The response to the prompt outruns the events, so a turn ends when both have arrived."""

    confines = True

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self.sessions: dict[str, str | None] = {}
        """The turn's own session and its subagents', each with the call that started it."""
        self.called_tools = False
        self.compactions: list[tuple[str, str]] = []
        """The message and part of each compaction that the turn's own work goes on after."""
        self.posts = Posts()
        self._last_copy = ""
        self._tool_prefix: str | None = None
        self._mcp_servers: list[str] = []
        self._running: dict[_CallKey, ToolCall] = {}
        self._call_ids: dict[_CallKey, str] = {}
        self._uses_of_id: Counter[str] = Counter()
        self._messages: dict[str, _ModelMessage] = {}
        self._latest: dict[str, _ModelMessage] = {}
        self._streams: dict[str, tuple[type[TextDelta | ThinkingDelta], str | None, str]] = {}
        self._counted: set[str] = set()
        self._repeating: set[str] = set()  # the sessions whose next message repeats a request
        self._rejections: dict[str, list[object]] = {}
        self._bills: dict[str, object] = {}
        self._reached_cap = False
        self._answer: str | None = None
        self._error: object = None
        self._reply: dict[str, Any] | None = None

    def is_python_tool(self, name: str) -> bool:
        """Whether OpenCode's name for a tool is that of one in `tools=`."""
        return self._tool_prefix is not None and name.startswith(self._tool_prefix)

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        """A Python tool may share a name with one of OpenCode's, so it is known by its prefix."""
        return describe_call(name, input, self._mcp_servers)

    def running_calls(self, session: str, wire_id: str) -> list[ToolCall]:
        """The open calls that the model gave this id in a session, oldest first."""
        running = self._running.items()
        return [call for key, call in running if (key.session, key.wire_id) == (session, wire_id)]

    def knows(self, message_id: str) -> bool:
        """Whether one of the model's messages has been announced."""
        return message_id in self._messages

    def lets_through(self, message_id: str) -> bool:
        """Whether the request for a message may be sent."""
        return not (self.knows(message_id) and self._messages[message_id].is_over_cap)

    def count_unreported_responses(self) -> None:
        """Once the agent is stopped, add what it was billed for calls that it did not finish."""
        for id, message in self._messages.items():
            if id in self._bills and not message.is_counted:
                message.is_settled = True
                self._count(message, usage_of_stream(self._bills[id], message.model))

    def succeed(self, output: str, structured: Any = None) -> None:
        self.count_served_request()
        super().succeed(output, structured)

    def feed(self, message: Any) -> None:
        try:  # the path of every token
            delta = message["properties"]
            if message["type"] == "message.part.delta":
                self.progressed = True
                kind, parent_id, attempt_id = self._streams[delta["partID"]]
                if type(text := delta["delta"]) is str and text:
                    self.events.append(kind(text, parent_id=parent_id, message_id=attempt_id))
                return
        except (KeyError, TypeError):
            pass
        if isinstance(message, dict):
            self.posts.note(message)
            self._take(message)
            if self._reached_cap and not any(map(self._is_working, self._latest)):
                self.fail_out_of_requests()
            if self._reply is not None and not self.ended:
                self._try_to_end(self._reply, patient=message.get("type") != "orca.silence")

    def _take(self, message: dict[str, Any]) -> None:
        details = message.get("properties")
        session = string(dig(details, "sessionID"))
        match message.get("type"):
            case "orca.session":
                self.sessions[string(message.get("id"))] = None
                self._last_copy = string(message.get("after"))
                server = string(message.get("toolServer"))
                self._tool_prefix = f"{server}_" if server else None
                self._mcp_servers = list(map(string, listed(message.get("mcpServers"))))
            case "orca.reply":
                self._reply = message
            case "orca.rejected":
                self._rejections.setdefault(string(dig(details, "messageID")), []).append(details)
            case "orca.billed":
                self._bills[string(dig(details, "messageID"))] = details
            case _ if session not in self.sessions:
                pass
            case "message.updated":
                self._on_message(session, dig(details, "info"))
            case "message.part.updated":
                self._on_part(session, dig(details, "part"))
            case "session.status" if dig(details, "status", "type") == "retry":
                self._on_retry(session, dig(details, "status"))
            case "session.error" if self.sessions[session] is None:
                self._error = self._error or dig(details, "error")

    def _on_message(self, session: str, info: object) -> None:
        id, role, parent_id = string(dig(info, "id")), dig(info, "role"), self.sessions[session]
        # A fork announces the history that it copies, and that can arrive late. Ids ascend.
        if self._last_copy and id <= self._last_copy:
            return
        # Earlier prompts are announced again as they get their `summary` of changes.
        if role == "user" and parent_id is None and dig(info, "summary") is None:
            self.start(session)
        if role != "assistant" or self.session_id is None:
            return
        if (message := self._messages.get(id)) is None:
            is_summary, model = dig(info, "summary") is True, string(dig(info, "modelID"))
            message = _ModelMessage(id, parent_id, id, is_summary, model)
            self._messages[id] = self._latest[session] = message
            self.progressed = True
            self._on_request(session, message)
            if parent_id is None and not message.is_over_cap:
                self._take_messages(message)
        if dig(info, "time", "completed") is not None and not message.completed:
            message.completed = True
            finish = None if dig(info, "error") else string(dig(info, "finish")) or None
            self._on_completion(session, message, finish)
            message.texts.clear()

    def _on_request(self, session: str, message: _ModelMessage) -> None:
        if session in self._repeating:
            if not message.is_summary:
                self._repeating.remove(session)
            return
        self.count_served_request()
        if self.may_request:
            self.has_uncounted_request = not message.is_summary
        else:
            message.is_over_cap = self._reached_cap = True
            if self._answer is not None and message.is_summary:  # the answer does not need it
                self.succeed(self._answer)

    def _take_messages(self, request: _ModelMessage) -> None:
        for id in self.posts.begin_request(is_summary=request.is_summary):
            self._answer = None
            self.take_message(id)

    def _is_working(self, session: str) -> bool:
        """Whether its model or its tools are at work. Waiting for a subagent is no work."""
        message = self._latest[session]
        if message.completed or message.is_over_cap:
            return False
        calls = {call.id for key, call in self._running.items() if key.session == session}
        return not (calls and calls <= set(self.sessions.values()))

    def _on_completion(self, session: str, message: _ModelMessage, finish: str | None) -> None:
        if finish in _FRUITLESS and not message.used_tools:
            self._repeating.add(session)
            reason = _FRUITLESS[finish]
            self.retry(reason, message_id=message.attempt_id, parent_id=message.parent_id)
        elif finish is not None and not message.is_summary:
            self.reset_retries(message.parent_id)
        if message.parent_id is not None:
            return
        self.posts.end_response()
        if not message.is_summary:
            answered = finish == "stop" and not message.used_tools
            self._answer = "".join(message.texts.values()) if answered else None
        # After a summary, OpenCode would tell the model to continue regardless.
        if self._answer is not None and (message.is_summary or self.posts.any_late):
            self.succeed(self._answer)

    def _on_retry(self, session: str, status: object) -> None:
        if (message := self._latest.get(session)) is not None:
            rejections = self._rejections.get(message.id)
            self.retry(
                string(dig(status, "message")),
                **evidence_for_retry(status, rejections.pop(0) if rejections else None),
                message_id=message.attempt_id,
                parent_id=message.parent_id,
            )

    def _on_part(self, session: str, part: object) -> None:
        id, kind = string(dig(part, "id")), string(dig(part, "type"))
        if kind == "compaction" and self.session_id is not None:
            self._on_compaction(session, id, part)
        if (message := self._messages.get(string(dig(part, "messageID")))) is None:
            return
        self.progressed = True
        if kind in _DELTAS:
            self._on_words(message, id, kind, string(dig(part, "text")))
        elif kind == "tool":
            self._on_tool(session, message, part)
        elif kind == "step-start":
            message.attempt_id = id
            message.texts.clear()
            if message.is_over_cap:  # the plugin has failed to hold it
                self.fail_out_of_requests()
        elif kind == "step-finish" and self._is_new(id) and not message.is_settled:
            self._count(message, usage_of_step(part, message.model))

    def _count(self, message: _ModelMessage, usage: Usage) -> None:
        message.is_counted = True
        if usage.total:
            self.report_usage(self.usage + usage if self.usage else usage, message.parent_id)

    def _is_new(self, part_id: str) -> bool:
        new = part_id not in self._counted
        self._counted.add(part_id)
        return new

    def _on_compaction(self, session: str, id: str, part: object) -> None:
        if not self._is_new(id):
            return
        self._error = None
        if self.sessions[session] is None and (self._answer is None or self.posts.any_due):
            self.compactions.append((string(dig(part, "messageID")), id))
        # Nothing else bounds a prompt that is too long even after compaction.
        if dig(part, "overflow") is True:
            self._repeating.add(session)
            refused = self._latest.get(session)
            self.retry(
                "the prompt is too long for the model's context window",
                message_id=refused.attempt_id if refused else None,
                parent_id=self.sessions[session],
            )
        else:
            notice = "the context is nearly full, and is being compacted"
            self.events.append(Notice(notice, parent_id=self.sessions[session]))

    def _on_words(self, message: _ModelMessage, id: str, kind: str, text: str) -> None:
        if message.is_summary or message.completed:  # pruning announces old parts again
            return
        if kind == "text":
            message.texts[id] = text
        self._streams[id] = (_DELTAS[kind], message.parent_id, message.attempt_id)

    def _on_tool(self, session: str, message: _ModelMessage, part: object) -> None:
        key = _CallKey(session, string(dig(part, "messageID")), string(dig(part, "callID")))
        if not message.used_tools:
            self.count_served_request()
        self.called_tools = message.used_tools = True
        if (status := dig(part, "state", "status")) not in ("running", "completed", "error"):
            return
        if key not in self._running:
            self._running[key] = self._begin_call(self._id_for(key), part, message.parent_id)
        subagent = dig(part, "state", "metadata", "sessionId")
        if dig(part, "tool") == "task" and isinstance(subagent, str):
            is_woken = status == "running" and self.sessions.get(subagent) is not None
            if is_woken or subagent not in self.sessions:  # it works for the latest call
                self.sessions[subagent] = self._running[key].id
        if status != "running":
            self._end_call(self._running.pop(key), part)

    def _id_for(self, key: _CallKey) -> str:
        """The model's own id, with a number added if another call of this turn has had it."""
        if key not in self._call_ids:
            self._uses_of_id[key.wire_id] += 1
            uses = self._uses_of_id[key.wire_id]
            self._call_ids[key] = key.wire_id if uses == 1 else f"{key.wire_id}#{uses}"
        return self._call_ids[key]

    def _begin_call(self, id: str, part: object, parent_id: str | None) -> ToolCall:
        name, input = string(dig(part, "tool")), dig(part, "state", "input")
        if name == "invalid":  # OpenCode's stand-in, which does not keep the arguments
            name, input = string(dig(input, "tool")) or name, {}
        call = ToolCall(id, name.removeprefix(self._tool_prefix or ""), mapping(input))
        emitted = len(self.events)
        self.call(id, call.name, call.input, parent_id)
        if self.is_python_tool(name) and len(self.events) > emitted:
            self.events[-1] = attrs.evolve(call, parent_id=parent_id, kind="python")
        return call

    def _end_call(self, call: ToolCall, part: object) -> None:
        if not self._is_new(call.id):
            return
        state, tool = dig(part, "state"), string(dig(part, "tool"))
        failed = dig(state, "status") == "error"
        output = string(dig(state, "error" if failed else "output"))
        if tool == "invalid" and _UNAVAILABLE in output:
            self.denials.append(Denial(call.name, "this tool is not available to this run"))
        elif failed and _DENIED.match(output):
            self.denials.append(Denial(call.name, output))
        # A command that timed out or was killed has no exit code.
        failed = failed or (tool == "bash" and dig(state, "metadata", "exit") != 0)
        self.end_call(call.id, output, is_error=failed or tool == "invalid")
        if self.is_python_tool(tool) and dig(state, "metadata", "truncated") is True:
            notice = f"OpenCode cut the result of {call.name} to its tool_output limits"
            self.events.append(Notice(notice, parent_id=call.parent_id))

    def _try_to_end(self, reply: dict[str, Any], *, patient: bool) -> None:
        info = dig(reply, "body", "info")
        if reply.get("status") != 200:
            if self._error is not None or not patient:
                self.ended = True
                self._fail_request(reply)
            return
        message = self._messages.get(string(dig(info, "id")))
        if dig(info, "time", "completed") is None or (message is not None and message.completed):
            self.ended = True
            self._conclude(info)

    def _fail_request(self, reply: dict[str, Any]) -> None:
        if self._error is not None:
            self._fail_with(self._error)
        else:
            detail = string(dig(reply, "body", "data", "message")) or reply.get("body")
            self.fail(f"the prompt gave HTTP {reply.get('status')}: {detail}", kind="protocol")

    def _conclude(self, info: object) -> None:
        error, finish = dig(info, "error"), dig(info, "finish")
        last = self._messages.get(string(dig(info, "id")))
        if self._answer is not None and last is not None and error is None:
            self.succeed(self._answer)
        elif error is not None:
            self._fail_with(error)
        elif finish == "length":
            self.fail_truncated()
        else:
            kind: FailureKind = "protocol" if last is None else "model"
            self.fail(f"the agent stopped without an answer (finish: {finish})", kind=kind)

    def _fail_with(self, error: object) -> None:
        if (name := string(dig(error, "name"))) == "MessageOutputLengthError":
            self.fail_truncated()
        else:
            self.fail(string(dig(error, "data", "message")) or name, **evidence_in(error))
