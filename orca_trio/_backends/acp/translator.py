"""One prompt's session updates and its response, as events and a reply."""

from __future__ import annotations

import shlex
from typing import Any

from ...adapter import (
    CallFacts,
    TextDelta,
    ThinkingDelta,
    ToolKind,
    Translator,
    Usage,
    amount,
    count,
    dig,
    listed,
    text_of,
)
from .launch import TOOL_KINDS

TURN = "orca/turn"
"""Our own message: the prompt is being sent to `sessionId`, which has cost `spent` so far."""
UPDATE = "session/update"
PERMISSION = "session/request_permission"
AUTH_REQUIRED = -32000

_PATH_ARGUMENTS = ("path", "file_path", "filePath", "filepath")


class AcpCall:
    """A tool call, put together from reports that each hold only the fields that have changed."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}
        self._first_title = ""

    def update(self, report: dict[str, Any]) -> None:
        """Take a `tool_call`, a `tool_call_update`, or the call in a permission request."""
        self._fields |= {name: value for name, value in report.items() if value is not None}
        self._first_title = self._first_title or text_of(report.get("title"))

    @property
    def id(self) -> str | None:
        """The agent's id for it."""
        return text_of(self._fields.get("toolCallId")) or None

    @property
    def name(self) -> str:
        """Calls have titles and no names. The first title is nearest: later ones tell progress."""
        return self._first_title or text_of(self._fields.get("kind")) or "tool"

    @property
    def input(self) -> dict[str, Any]:
        """The arguments, with a shell command as a string under `command`."""
        raw = self._fields.get("rawInput")
        arguments = dict(raw) if isinstance(raw, dict) else {}
        if self._kind == "shell":
            command = arguments.get("command") or text_of(self._fields.get("title"))
            is_argv = isinstance(command, list)
            arguments["command"] = shlex.join(map(str, command)) if is_argv else command
        return arguments

    @property
    def facts(self) -> CallFacts:
        """What it does, by the agent's own account."""
        if self._kind == "shell":
            return CallFacts("shell", command=text_of(self.input["command"]))
        if self._kind not in ("read", "edit"):
            return CallFacts(self._kind)
        # Each agent names the files in some of these places, and none in all.
        places = [*listed(self._fields.get("locations")), *listed(self._fields.get("content"))]
        paths = [dig(place, "path") for place in places]
        paths += [dig(self._fields, "rawInput", name) for name in _PATH_ARGUMENTS]
        return CallFacts(self._kind, paths=list(dict.fromkeys(filter(None, map(text_of, paths)))))

    @property
    def _kind(self) -> ToolKind:
        return TOOL_KINDS.get(text_of(self._fields.get("kind")), "other")

    def is_question(self, ways_to_allow: int) -> bool:
        """Whether its permission request is really a question, with an option for each answer."""
        if dig(self._fields, "_meta", "qwenInteractionKind") == "user_question":
            return True
        return ways_to_allow > 1 and self._fields.get("kind") in (None, "think", "other")

    @property
    def over(self) -> bool:
        """Whether it has its result."""
        return self._fields.get("status") in ("completed", "failed")

    @property
    def failed(self) -> bool:
        """OpenCode calls a command completed whatever its exit code."""
        exit_code = dig(self._fields, "rawOutput", "metadata", "exit")
        return self._fields.get("status") == "failed" or count(exit_code) > 0

    @property
    def output(self) -> str:
        """Its text for the user, else its raw result if that is text."""
        blocks = [dig(item, "content") for item in listed(self._fields.get("content"))]
        raw = self._fields.get("rawOutput")
        return text_of(blocks) or text_of(raw) or text_of(dig(raw, "output"))


class AcpTranslator(Translator):
    """The only response that it is fed is the prompt's, which ends the turn."""

    def __init__(self, tag: str, retries: int) -> None:
        super().__init__(tag, retries)
        self.calls: dict[str, AcpCall] = {}
        self._answer: list[str] = []
        self._message_id: str | None = None
        self._last_call: AcpCall | None = None
        self._spent_before: float | None = None
        self._cost: float | None = None

    def feed(self, message: Any) -> None:
        method, params = dig(message, "method"), dig(message, "params")
        session_id = dig(params, "sessionId")
        if method == TURN and isinstance(session_id, str):
            self._spent_before = amount(params.get("spent"))
            self.start(session_id)
        elif self.session_id is None or self.ended:
            return
        elif method is None and dig(message, "id") is not None:
            self._on_response(message)
        elif method == UPDATE and session_id == self.session_id:
            self._on_update(params.get("update"))
        elif method == PERMISSION and session_id == self.session_id:
            self._on_call(params.get("toolCall"), input_is_whole=True)

    def _on_update(self, update: Any) -> None:
        match dig(update, "sessionUpdate"):
            case "agent_message_chunk" if text := _text_in(update):
                self._on_text(text, _message_id(update))
            case "agent_thought_chunk" if text := _text_in(update):
                self.events.append(ThinkingDelta(text, message_id=_message_id(update)))
            case "tool_call":
                self._on_call(update, input_is_whole=False)
            case "tool_call_update":
                self._on_call(update, input_is_whole=bool(update.get("rawInput")))
            case "plan":
                self.progressed = True
            case "usage_update":
                self._on_cost(dollars_spent(update))

    def _on_text(self, text: str, message_id: str | None) -> None:
        if message_id != self._message_id:
            self._message_id, self._answer = message_id, []
        self._answer.append(text)
        self.events.append(TextDelta(text, message_id=message_id))

    def _on_call(self, report: Any, *, input_is_whole: bool) -> None:
        if not isinstance(id := dig(report, "toolCallId"), str):
            return
        self.progressed = True
        if (call := self.calls.get(id)) is None:
            call = self.calls[id] = self._last_call = AcpCall()
            self._answer = []  # what came before a call was commentary
        call.update(report)
        # While a call is pending, the model may still be writing its input.
        if input_is_whole or report.get("status") not in (None, "pending"):
            self.call(id, call.name, call.input, facts=call.facts)
        if call.over:
            self.end_call(id, call.output, is_error=call.failed)

    def _on_cost(self, spent: float | None) -> None:
        if spent is not None and self._spent_before is not None and spent > self._spent_before:
            self._cost = spent - self._spent_before

    def _on_response(self, response: dict[str, Any]) -> None:
        self.ended = True
        for id, call in self.calls.items():
            self.call(id, call.name, call.input, facts=call.facts)
            self.end_call(id, "the turn ended with no result for this call", is_error=True)
        usage = _usage(dig(response, "result", "usage"), self._cost)
        self.usage = None if usage == Usage() else usage
        if (error := response.get("error")) is None:
            self._conclude(dig(response, "result", "stopReason"))
        else:
            needs_login = dig(error, "code") == AUTH_REQUIRED
            self.fail(_complaint(error), kind="auth" if needs_login else None)

    def _conclude(self, reason: object) -> None:
        match reason:
            case "end_turn":
                self._on_end_of_turn()
            case "max_tokens":
                self.fail_truncated()
            case "max_turn_requests":
                self.fail("the agent reached its limit on model requests in a turn", kind="limit")
            case "refusal":
                self.fail("the agent refused to continue", kind="model")
            case _:
                self.fail(f"the agent stopped with no answer ({reason!r:.80})", kind="protocol")

    def _on_end_of_turn(self) -> None:
        # Agents also say `end_turn` when they drop a prompt, or give up on a refused call.
        call = self._last_call
        if self._answer or (call is not None and call.over and not call.failed):
            self.succeed("".join(self._answer))
        elif call is None:
            self.fail("the agent ended the turn without a word or a tool call", kind="protocol")
        else:
            message = f"the agent stopped with no answer after {call.name} failed or was refused"
            self.fail(f"{message}: {call.output}" if call.output else message, kind="model")


def dollars_spent(update: object) -> float | None:
    """What the whole session has cost, if this update says so."""
    in_dollars = dig(update, "cost", "currency") == "USD"
    return amount(dig(update, "cost", "amount")) if in_dollars else None


def _text_in(chunk: object) -> str:
    return text_of(dig(chunk, "content", "text"))


def _message_id(chunk: object) -> str | None:
    return text_of(dig(chunk, "messageId")) or None


def _complaint(error: object) -> str:
    data = dig(error, "data")
    details = text_of(data) or text_of(dig(data, "details")) or text_of(dig(data, "message"))
    return ": ".join(filter(None, (text_of(dig(error, "message")), details)))


def _usage(reported: object, cost: float | None) -> Usage:
    names = ("input", "output", "thought", "cachedRead", "cachedWrite", "total")
    input, output, thought, read, written, total = (
        count(dig(reported, f"{name}Tokens")) for name in names
    )
    # The protocol does not say whether the counts overlap, but the total gives it away.
    if total in (input + output, input + output + thought) and read + written != thought:
        input = max(0, input - read - written)
    if total != input + output + read + written:
        output += thought
    return Usage(input, output, read, written, cost)
