"""One prompt's session updates and its response, as events and a reply.

The answer is the agent's own last message after its last call. A `Dialect` first takes out of the
updates whatever is not the model's, and knows when `end_turn` hides a failure.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Self

import attrs

from ...adapter import (
    Denial,
    Notice,
    TextDelta,
    ThinkingDelta,
    Translator,
    Turn,
    Usage,
    amount,
    count,
    dig,
    mapping,
    string,
)
from .calls import AcpCall
from .dialects import Billed, Dialect, Repeat, Sign, chunk_text, parent_of
from .quirks import quirks_of

TURN = "orca/turn"
"""Our own message: the prompt is being sent to `sessionId`, of the `agent` of that name. The
session has `spent` these dollars, its last response `counted` this usage, and `turnId` is new."""
TOOL_USE = "orca/tool"
"""Our own message: the Python tool `name` has been called with `arguments`."""
PERMISSION = "session/request_permission"
AUTH_REQUIRED = -32000


class AcpTranslator(Translator):
    """The only response that it is fed is the prompt's, which ends the turn."""

    def __init__(self, tag: str, retries: int) -> None:
        super().__init__(tag, retries)
        self.calls: dict[str, AcpCall] = {}
        self.mcp_servers: tuple[str, ...] = ()
        """The names of the run's."""
        self.dialect = Dialect()
        self._opening: dict[str, Any] = {}
        self._answer: list[str] = []
        self._said_during_call: list[str] = []
        """It is the answer if the last call goes well, and nothing is said after its result."""
        self._message_id: str | None = None
        self._messages_ended: Counter[str | None] = Counter()
        self._last_call: AcpCall | None = None
        self._billed = Usage()
        self._cost: float | None = None

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        translator = super().for_turn(turn)
        translator.mcp_servers = tuple(turn.options.mcp_servers)
        return translator

    def feed(self, message: Any) -> None:
        method, params = dig(message, "method"), mapping(dig(message, "params"))
        session_id = params.get("sessionId")
        if method == TURN and isinstance(session_id, str):
            self._opening, self.dialect = params, quirks_of(string(params.get("agent"))).dialect()
            self.start(session_id)
        elif self.session_id is None or self.ended:
            return
        elif method is None and dig(message, "id") is not None:
            self._on_response(message)
        elif method == TOOL_USE:
            self._on_tool_use(params)
        elif method == PERMISSION and session_id == self.session_id:
            request = {**mapping(params.get("toolCall")), "sessionUpdate": "tool_call"}
            for sign in self.dialect.read_update({**request, PERMISSION: True}):
                self._on_sign(sign)
        elif isinstance(method, str) and session_id == self.session_id:
            for sign in self.dialect.read(method, params):
                self._on_sign(sign)

    def _on_sign(self, sign: Sign) -> None:
        match sign:
            case dict():
                self._on_update(sign)
            case Notice():
                self.events.append(sign)
            case Denial():
                self.denials.append(sign)
            case Repeat():
                self._on_repeat(sign)
            case Billed(usage, parent_id, is_sound):
                if is_sound:
                    self.reset_retries(parent_id)
                # The event waits, since the tools that this response calls have yet to be reported.
                self._billed += usage
                self.usage, self.progressed = self._billed, True

    def _on_update(self, update: dict[str, Any]) -> None:
        match update.get("sessionUpdate"):
            case "agent_message_chunk" if text := chunk_text(update):
                self._on_text(text, self._id_of(update), parent_of(update))
            case "agent_thought_chunk" if text := chunk_text(update):
                id, parent_id = self._id_of(update), parent_of(update)
                self.events.append(ThinkingDelta(text, message_id=id, parent_id=parent_id))
            case "tool_call" | "tool_call_update":
                self._on_call(update)
            case "plan" | "compaction_summary_chunk":
                self.progressed = True
            case "notice":
                self.events.append(Notice(_joined(update.get("title"), update.get("description"))))
            case "compaction_update":
                self._on_compaction(update)
            case "usage_update":
                self._on_cost(dollars_spent(update))

    def _id_of(self, chunk: object) -> str | None:
        """A repeat can void only deltas that have an id, so one is made up for those without."""
        if (given := string(dig(chunk, "messageId"))) or not self.dialect.starts_over:
            return given or None
        return self._made_up_id(parent_of(chunk))

    def _made_up_id(self, parent_id: str | None) -> str:
        return f"{parent_id or self._opening.get('turnId')}-{self._messages_ended[parent_id]}"

    def _end_message(self, parent_id: str | None) -> None:
        self._messages_ended[parent_id] += 1
        if parent_id is None:
            self._answer = []

    def _on_text(self, text: str, message_id: str | None, parent_id: str | None) -> None:
        if parent_id is None:
            if message_id != self._message_id:
                self._message_id, self._answer = message_id, []
            self._answer.append(text)
        self.events.append(TextDelta(text, message_id=message_id, parent_id=parent_id))

    def _on_repeat(self, repeat: Repeat) -> None:
        void = self._made_up_id(repeat.parent_id) if self.dialect.starts_over else None
        self.retry(**attrs.asdict(repeat.trouble), message_id=void, parent_id=repeat.parent_id)
        if void is not None:
            self._end_message(repeat.parent_id)

    def _on_compaction(self, update: dict[str, Any]) -> None:
        self.progressed = True
        if update.get("status") == "completed":
            self.events.append(Notice("the agent compacted the conversation"))
        elif update.get("status") == "failed":
            self.events.append(Notice(_joined("compaction failed", update.get("error"))))

    def _on_call(self, report: dict[str, Any]) -> None:
        if not isinstance(id := report.get("toolCallId"), str):
            return
        self.progressed = True
        is_first_report = report["sessionUpdate"] == "tool_call"
        # Some providers give every call the same id.
        if is_new := id not in self.calls or (self.calls[id].over and is_first_report):
            self.calls[id] = AcpCall(self.python_tools, self.mcp_servers)
        if (call := self.calls[id]).over:
            return
        call.update(report)
        # While a call is pending, the model may still be writing its input.
        input_is_whole = PERMISSION in report or (not is_first_report and report.get("rawInput"))
        is_ready = input_is_whole or report.get("status") not in (None, "pending")
        if call.over or (is_ready and (call.has_arguments or call.kind != "python")):
            self._announce_call(id, call)
        if is_new or call.over or PERMISSION in report:  # mere progress may come amid the answer
            self._end_message_at(call, is_new=is_new)
        if call.over:
            self.reset_retries(call.parent_id)
            self.end_call(id, call.output, is_error=call.failed)

    def _end_message_at(self, call: AcpCall, *, is_new: bool) -> None:
        """What comes before a call, or before its result, is commentary."""
        if call.parent_id is None:
            self._last_call = call
            self._said_during_call = [] if is_new else self._answer or self._said_during_call
        self._end_message(call.parent_id)

    def _on_tool_use(self, use: dict[str, Any]) -> None:
        for id, call in self.calls.items():
            if call.kind == "python" and call.name == use.get("name") and not call.is_announced:
                call.update({"rawInput": use.get("arguments")})
                self._announce_call(id, call)
                return

    def _announce_call(self, id: str, call: AcpCall) -> None:
        if not call.is_announced:
            call.is_announced = True
            self.call(id, call.name, call.input, call.parent_id, facts=call.facts, is_new=True)

    def _on_cost(self, spent: float | None) -> None:
        before = amount(self._opening.get("spent"))
        if spent is not None and before is not None and spent > before:
            self._cost = spent - before

    def _on_response(self, response: dict[str, Any]) -> None:
        self.ended = True
        reported, before = dig(response, "result", "usage"), self._opening.get("counted")
        tokens = self.dialect.usage_of_turn(reported, before, self._billed)
        usage = attrs.evolve(tokens, cost_usd=self._cost)
        self.usage = None if usage == Usage() else usage
        for id, call in self.calls.items():
            self._announce_call(id, call)
            self.end_call(id, "the turn ended with no result for this call", is_error=True)
        if (error := response.get("error")) is None:
            self._conclude(dig(response, "result", "stopReason"))
        else:
            self._on_error(error)

    def _on_error(self, error: object) -> None:
        code, data = dig(error, "code"), dig(error, "data")
        details = string(data) or dig(data, "details") or dig(data, "message")
        # Gemini CLI gives the HTTP status as the code, and 500 for an error that had none.
        status = code if 400 <= count(code) < 600 and code != 500 else None
        self.fail(
            _joined(dig(error, "message"), details),
            kind="auth" if code == AUTH_REQUIRED else None,
            code=string(dig(data, "errorKind")),
            status=status,
        )

    def _conclude(self, reason: object) -> None:
        match reason:
            case "end_turn" if (trouble := self.dialect.trouble) is not None:
                self.fail(trouble.message, code=trouble.code, status=trouble.status)
            case "end_turn" if not self.dialect.was_cut_off:
                self._on_end_of_turn()
            case "end_turn" | "max_tokens":
                self.fail_truncated()
            case "max_turn_requests":
                self.fail("the agent reached its limit on model requests in a turn", kind="limit")
            case "refusal":
                self.fail("the agent refused to continue", code="refusal")
            case _:
                self.fail(f"the agent stopped with no answer ({reason!r:.80})", kind="protocol")

    def _on_end_of_turn(self) -> None:
        # Agents also say `end_turn` when they drop a prompt, or give up on a refused call.
        call = self._last_call
        if self._answer or (call is not None and call.over and not call.failed):
            self.succeed("".join(self._answer or self._said_during_call))
        elif call is None:
            self.fail("the agent ended the turn without a word or a tool call", kind="protocol")
        else:
            message = f"the agent stopped with no answer after {call.name} failed or was refused"
            self.fail(_joined(message, call.output), kind="model")


def dollars_spent(update: object) -> float | None:
    """What the whole session has cost, if this update says so."""
    in_dollars = dig(update, "cost", "currency") == "USD"
    return amount(dig(update, "cost", "amount")) if in_dollars else None


def _joined(*parts: object) -> str:
    return ": ".join(dict.fromkeys(filter(None, map(string, parts))))
