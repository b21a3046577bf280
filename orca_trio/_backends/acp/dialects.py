"""What some agents say beside the protocol, put into terms that the translator knows.

The protocol has no word for a repeated request, for one response's tokens, or for a turn that ended
because the model could not be reached. Each agent tells of those in its own way. A dialect reads
one turn's notifications, and gives for each some *signs*: the protocol's own updates, mended where
need be, and the few values below.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

import attrs

from ...adapter import Denial, Notice, Usage, amount, count, dig, listed, mapping, string, text_of

UPDATE = "session/update"
COPILOT_EVENTS = (
    *("assistant.turn_start", "assistant.turn_retry", "assistant.usage", "model.call_failure"),
    *("session.info", "session.warning", "session.error", "session.compaction_complete"),
    "tool.execution_start",
)
"""Copilot CLI sends these to a client that asks for them."""


@attrs.frozen
class Trouble:
    """Why a model request failed, as arguments for `describe_failure`."""

    message: str
    code: str | None = None
    status: int | None = None
    retry_after: float | None = None


@attrs.frozen
class Repeat:
    """The agent is about to repeat a request."""

    trouble: Trouble
    parent_id: str | None = None


@attrs.frozen
class Billed:
    """The tokens of one model response."""

    usage: Usage
    parent_id: str | None = None
    is_sound: bool = True
    """False if the agent may yet reject the response, and ask again."""


Sign: TypeAlias = dict[str, Any] | Repeat | Billed | Notice | Denial


class Dialect:
    """The plain protocol, and the base of the others. Each turn has a new one."""

    starts_over: ClassVar[bool] = False
    """Whether a `Repeat` makes void the text of the request that failed."""

    def __init__(self) -> None:
        self.trouble: Trouble | None = None
        """If the agent says `end_turn` while this is set, the turn has failed."""
        self.was_cut_off = False
        """Whether the last response stopped at the model's limit on output."""
        self.left_running: set[str] = set()
        """The ids of subagents that are at work in the background."""

    def read(self, method: str, params: dict[str, Any]) -> Iterator[Sign]:
        """The signs in one notification."""
        if method == UPDATE:
            yield from self.read_update(mapping(params.get("update")))

    def read_update(self, update: dict[str, Any]) -> Iterator[Sign]:
        """The signs in one of the protocol's updates."""
        yield update

    def usage_of_turn(self, reported: object, before: object, billed: Usage) -> Usage:
        """The turn's tokens.

        Args:
            reported: The `usage` in the prompt's response.
            before: That in the response to the session's previous prompt.
            billed: The sum of the turn's `Billed` signs.
        """
        return max(_tokens(reported), billed, key=lambda usage: usage.total)


class GeminiDialect(Dialect):
    """Tells of repeats among its thoughts, and says `end_turn` when the last has failed too."""

    starts_over = True
    _REPEAT = re.compile(r"\[Retry \d+/\d+\] (.*)\. Retrying in (\d+)s\.\.\.", re.DOTALL)
    _NAME_IN_ID = re.compile(r"(.+?)(?:__|-\d{10})")
    _REFUSALS = ("SAFETY_BLOCKED", "RECITATION_BLOCKED", "OTHER_BLOCKED")

    def __init__(self) -> None:
        super().__init__()
        self._has_new_text = False

    def read_update(self, update: dict[str, Any]) -> Iterator[Sign]:
        text = chunk_text(update)
        match update.get("sessionUpdate"):
            case "agent_thought_chunk" if found := self._REPEAT.fullmatch(text):
                code = "refusal" if found[1] in self._REFUSALS else None
                yield self._repeat(Trouble(found[1], code, retry_after=amount(int(found[2][:9]))))
            case "agent_thought_chunk" if dig(update, "_meta", "retry"):
                if self.trouble is None or self._has_new_text:  # else it has just been announced
                    yield self._repeat(Trouble("the model's stream was interrupted"))
            case "agent_message_chunk" if text.startswith("[MODE_UPDATE] "):
                yield Notice(text)
            case "agent_message_chunk":
                self._has_new_text = True
                yield update
            case "usage_update":
                # It comes when a response is whole, and gives the sum of its input and output.
                if is_sound := self._has_new_text:
                    self.trouble, self._has_new_text = None, False
                yield Billed(Usage(input=count(update.get("used"))), is_sound=is_sound)
            case "tool_call" | "tool_call_update":
                self.trouble = None
                yield from self._read_call(update)
            case _:
                yield update

    def usage_of_turn(self, reported: object, before: object, billed: Usage) -> Usage:
        usage = _tokens_of_response(reported, "cachedRead", "cachedWrite")
        usage += Usage(output=count(dig(reported, "thoughtTokens")))
        return usage if usage.total >= billed.total else billed

    def _repeat(self, trouble: Trouble) -> Repeat:
        self.trouble, self._has_new_text = trouble, False
        return Repeat(trouble)

    def _read_call(self, update: dict[str, Any]) -> Iterator[Sign]:
        found = self._NAME_IN_ID.match(string(update.get("toolCallId")))
        yield {"name": found and found[1], **update}
        reason = content_text(update)
        if update.get("status") == "failed" and reason.endswith("denied by policy."):
            yield Denial(found[1] if found else "tool", reason)


class CopilotDialect(Dialect):
    """Puts its status lines and its failures among the model's words, and then says `end_turn`.

    Its own events come first, and tell which chunk is such a line. Until one of them has been
    heard, a line is known by its first word alone.
    """

    starts_over = True
    _STATUS_LINE = re.compile(r"(Info|Warning|Error): (.*)", re.DOTALL)

    def __init__(self) -> None:
        super().__init__()
        self._sends_events = False
        self._announced_lines: set[str] = set()
        self._failed_request: Trouble | None = None
        self._call_fields: dict[str, dict[str, Any]] = {}
        self._open_tasks: list[str] = []

    def read(self, method: str, params: dict[str, Any]) -> Iterator[Sign]:
        if method == "github.com/copilot/sessionEvent":
            self._sends_events = True
            data = mapping(params.get("data"))
            # An event of a subagent does not always name the call that started it.
            of_subagent = params.get("agentId") and (self._open_task or string(params["agentId"]))
            parent_id = string(data.get("parentToolCallId")) or of_subagent or None
            yield from self._read_event(params.get("type"), data, parent_id)
        else:
            yield from super().read(method, params)

    def read_update(self, update: dict[str, Any]) -> Iterator[Sign]:
        line = self._STATUS_LINE.fullmatch(chunk_text(update))
        if (id := string(update.get("toolCallId"))) in self._call_fields:
            if id in self._open_tasks and update.get("status") in ("completed", "failed"):
                self._open_tasks.remove(id)
            # It stays "pending" until it ends, though it is reported only once it has started.
            started = {"status": "in_progress"} if update.get("status") == "pending" else {}
            yield {**update, **self._call_fields[id], **started}
        elif line and not self._sends_events:
            yield from self._read_line(line[1].lower(), {"message": line[2]}, None)
        elif line and any(line[2].startswith(each) for each in self._announced_lines):
            self._announced_lines.discard(line[2])
        elif self._open_task:  # the agent itself is silent while it waits for a subagent
            yield {**update, "_meta": {"parentToolCallId": self._open_task}}
        else:
            yield update

    def usage_of_turn(self, reported: object, before: object, billed: Usage) -> Usage:
        if billed.total:
            return billed
        if self._sends_events:
            return Usage()
        now, then = (attrs.astuple(_tokens(totals))[:4] for totals in (reported, before))
        return Usage(*(max(0, after - earlier) for after, earlier in zip(now, then, strict=True)))

    @property
    def _open_task(self) -> str | None:
        return self._open_tasks[-1] if self._open_tasks else None

    def _read_event(
        self, kind: object, data: dict[str, Any], parent_id: str | None
    ) -> Iterator[Sign]:
        match kind:
            case "session.info" | "session.warning" | "session.error":
                if message := string(data.get("message")):
                    self._announced_lines.add(message)
                    yield from self._read_line(str(kind).removeprefix("session."), data, parent_id)
            case "session.compaction_complete":
                status = "completed" if data.get("success") else "failed"
                yield {**data, "sessionUpdate": "compaction_update", "status": status}
            case "model.call_failure":
                message, code = string(data.get("errorMessage")), string(data.get("errorCode"))
                self._failed_request = Trouble(message, code, count(data.get("statusCode")) or None)
            case "assistant.turn_retry":
                yield Repeat(self._failed_request or Trouble(string(data.get("reason"))), parent_id)
            case "assistant.usage":
                self._on_response(data, parent_id)
                yield Billed(_tokens_of_response(data, "cacheRead", "cacheWrite"), parent_id)
            case "tool.execution_start":
                self._on_call(string(data.get("toolCallId")), data, parent_id)

    def _read_line(self, level: str, data: dict[str, Any], parent_id: str | None) -> Iterator[Sign]:
        if level == "error" and parent_id is None:
            code = self._failed_request.code if self._failed_request else None
            self.trouble = Trouble(data["message"], code, count(data.get("statusCode")) or None)
        elif data.get("infoType") not in ("model_retry", "file_created"):  # other events tell
            yield Notice(data["message"], parent_id=parent_id)

    def _on_response(self, response: dict[str, Any], parent_id: str | None) -> None:
        self._failed_request = None
        if parent_id is not None:
            return
        reason = response.get("finishReason")
        self.trouble, self.was_cut_off = None, reason == "length"
        if reason == "content_filter":
            self.trouble = Trouble("a content filter blocked the model's response", reason)
        elif reason == "tool_calls" and response.get("numToolCalls") == 0:
            self.trouble = Trouble("the model announced a tool call, and made none")

    def _on_call(self, id: str, data: dict[str, Any], parent_id: str | None) -> None:
        if not id:
            return
        source = "mcp" if data.get("mcpServerName") else "builtin"
        marks = {"parentToolCallId": parent_id, "provenance": source}
        marks["serverId"] = string(data.get("mcpServerName"))
        self._call_fields[id] = {"name": data.get("toolName"), "_meta": marks}
        if isinstance(arguments := data.get("arguments"), dict):
            self._call_fields[id]["rawInput"] = arguments  # a permission request has others
        if data.get("toolName") == "task":
            self._open_tasks.append(id)


class QwenDialect(Dialect):
    """Says nearly everything, in the `_meta` of its updates.

    It marks the start and the end of each model request, and explains only some of its repeats.
    After a broken stream it has the model carry on, so the text so far stays in the answer.
    """

    _TASK_ID = re.compile(r"Background agent launched.*\ntask_id: (\S+)")

    def __init__(self) -> None:
        super().__init__()
        self._owes_a_repeat = False
        """Whether the latest request has failed or given nothing, with no word of a repeat."""

    def read(self, method: str, params: dict[str, Any]) -> Iterator[Sign]:
        if method == "qwen/notify/session/retry-status" and params.get("active"):
            self._owes_a_repeat = False
            message = string(params.get("errorMessage")) or "the model request failed"
            status, wait = count(params.get("statusCode")), count(params.get("delayMs")) / 1000
            yield Repeat(Trouble(message, None, status or None, wait or None))
        else:
            yield from super().read(method, params)

    def read_update(self, update: dict[str, Any]) -> Iterator[Sign]:
        marks = mapping(update.get("_meta"))
        if "usage" in marks or chunk_text(update) or "toolCallId" in update:
            self._owes_a_repeat = False
        if "usage" in marks:
            yield Billed(_tokens(marks["usage"]), parent_of(update))
        if (request := mapping(marks.get("executionLifecycle"))) and "subagentId" not in request:
            yield from self._read_request(request)
        if launched := self._TASK_ID.match(content_text(update)):
            self.left_running.add(launched[1])
        if string(marks.get("source")) in ("background_task_completed", "background_notification"):
            self.left_running.discard(string(dig(marks, "backgroundTask", "taskId")))
            yield Notice(chunk_text(update))
        else:
            yield {"name": marks.get("toolName"), **update}

    def _read_request(self, request: dict[str, Any]) -> Iterator[Sign]:
        has_started = request.get("phase") == "started"
        if has_started and self._owes_a_repeat:
            yield Repeat(Trouble("the model request failed, or its response was empty"))
        self._owes_a_repeat |= has_started or request.get("outcome") == "error"


def chunk_text(update: object) -> str:
    """The text in a chunk of a message or of a thought."""
    return string(dig(update, "content", "text"))


def content_text(report: object) -> str:
    """The text in a report of a call."""
    return text_of([dig(item, "content") for item in listed(dig(report, "content"))])


def parent_of(update: object) -> str | None:
    """If a subagent made this update, the id of the call that started the subagent."""
    marks = dig(update, "_meta")
    named = dig(marks, "parentToolCallId") or dig(marks, "claudeCode", "parentToolUseId")
    return string(named) or None


def _tokens_of_response(counts: object, read_name: str, written_name: str) -> Usage:
    """From counts in which the input includes what the cache held."""
    names = ("input", "output", read_name, written_name)
    input, output, read, written = (count(dig(counts, f"{name}Tokens")) for name in names)
    return Usage(max(0, input - read - written), output, read, written)


def _tokens(reported: object) -> Usage:
    names = ("input", "output", "thought", "cachedRead", "cachedWrite", "total")
    input, output, thought, read, written, total = (
        count(dig(reported, f"{name}Tokens")) for name in names
    )
    # The protocol does not say whether the counts overlap, but the total gives it away.
    if total == input + output or (total == input + output + thought and read + written != thought):
        input = max(0, input - read - written)
    if total != input + output + read + written:
        output += thought
    return Usage(input, output, read, written)
