"""Claude's stream-json messages, as events and a reply.

Only the path of a streamed token is typed. The rest is `Any`, so that one odd field cannot make a
whole message, which may be the result, unreadable.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import msgspec

from ..._wire.stamps import home
from ...adapter import (
    CallFacts,
    Denial,
    Limits,
    Notice,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    Translator,
    Turn,
    Usage,
    amount,
    count,
    dig,
    listed,
    mapping,
    string,
    text_of,
)
from .tools import ANSWER_TOOL, PYTHON_TOOL_PREFIX, QUESTION_TOOL, describe_call

TURN = "orca_turn"
"""Our own message to the translator: the prompt has been sent, under `user_message_uuid`."""
REFUSED = "orca_refused"
"""Our own too: we have refused the call whose id is in `request_id`, and have listed that."""

SESSION_NOT_FOUND = ("No conversation found", "does not match any session")
_OUT_OF_TRIES = "error_max_structured_output_retries"


class _StreamDelta(msgspec.Struct, gc=False, omit_defaults=True):
    text: str | None = None
    thinking: str | None = None
    stop_reason: Any = None


class _StreamEvent(msgspec.Struct, gc=False, omit_defaults=True):
    type: Any = None
    delta: _StreamDelta | None = None
    message: Any = None
    usage: Any = None


class ClaudeMessage(msgspec.Struct, gc=False, omit_defaults=True):
    """The fields that we read, from every kind of line. Any of them may be missing or odd."""

    type: Any = None
    event: _StreamEvent | None = None
    parent_tool_use_id: str | None = None
    subtype: Any = None
    session_id: Any = None
    message: Any = None
    state: Any = None
    # Control messages.
    request_id: Any = None
    request: Any = None
    response: Any = None
    # Retries.
    error: Any = None
    error_status: Any = None
    retry_delay_ms: Any = None
    # Results.
    user_message_uuid: Any = None
    is_error: Any = None
    result: Any = None
    errors: Any = None
    api_error_status: Any = None
    stop_reason: Any = None
    structured_output: Any = None
    permission_denials: Any = None
    usage: Any = None
    model_usage_since_last_result: Any = None


@attrs.define
class _StreamedResponse:
    """One response of the model, while it streams."""

    id: str | None = None
    usage: dict[str, Any] = attrs.Factory(dict)
    complete: bool = True


class ClaudeTranslator(Translator):
    """Ignores everything until a `TURN` message says that its prompt has been sent."""

    message_type = ClaudeMessage
    confines = True
    home = "~"
    """What `~` stands for in a tool's path."""
    _uuid: str | None = None

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self._responses: dict[str | None, _StreamedResponse] = {
            None: _StreamedResponse()
        }  # by subagent
        self._streamed: set[str | None] = set()
        self._counted: set[object] = set()
        self._settled_usage = Usage()
        self._last_result: ClaudeMessage | None = None
        self._busy = False
        self._calls_put_to_us: set[str] = set()
        self._tool_errors: dict[str, str] = {}
        self._last_structured_answer: Any = None
        self._text = ""
        self._text_before_limit = ""

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        translator = super().for_turn(turn)
        translator.home = str(home(turn.options.environ))
        return translator

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        return describe_call(name, input, self.home)

    def feed_all(self, messages: Sequence[ClaudeMessage]) -> None:
        append, main = self.events.append, self._responses[None]
        for message in messages:
            # Nearly every message of a long run is this one.
            if (
                (event := message.event) is not None
                and (delta := event.delta) is not None
                and (text := delta.text)
                and message.parent_tool_use_id is None
                and not main.complete
            ):
                append(TextDelta(text, message_id=main.id))
            else:
                self.feed(message)

    def feed(self, message: ClaudeMessage) -> None:
        if message.type == TURN:
            self._uuid = str(message.user_message_uuid)
        elif self._uuid is None or self.ended:
            return
        elif message.type == REFUSED:
            self._calls_put_to_us.add(str(message.request_id))
        match message.type:
            case "stream_event" if message.event is not None:
                self._on_stream(message.event, message.parent_tool_use_id)
            case "system":
                self._on_system(message)
            case "assistant":
                self._on_assistant(message.message, message.parent_tool_use_id)
            case "user":
                self._on_tool_results(message.message)
            case "control_request":
                self._on_request(message.request)
            case "result":
                self._on_result(message)

    def _on_stream(self, event: _StreamEvent, parent: str | None) -> None:
        response = self._responses.setdefault(parent, _StreamedResponse())
        self.progressed = self.progressed or event.type != "ping"
        if event.type == "message_start":
            self._abandon_if_open(response, parent)
            response.id, response.complete = string(dig(event.message, "id")) or None, False
            response.usage = mapping(dig(event.message, "usage"))
        elif event.type == "message_delta":
            self._on_response_end(response, event, parent)
        elif event.delta is not None and event.delta.text:
            self.events.append(
                TextDelta(event.delta.text, parent_id=parent, message_id=response.id)
            )
        elif event.delta is not None and (thinking := event.delta.thinking):
            self.events.append(ThinkingDelta(thinking, parent_id=parent, message_id=response.id))
        self._streamed.add(response.id)

    def _on_response_end(
        self, response: _StreamedResponse, event: _StreamEvent, parent: str | None
    ) -> None:
        response.complete = True
        self.reset_retries()
        reason = event.delta and event.delta.stop_reason
        if parent is None and reason == "max_tokens":
            self._text_before_limit += self._text  # Claude asks for the rest, and returns only that
        elif parent is None and reason == "tool_use":
            self._text_before_limit = ""
        self._text = ""
        self.usage = (self.usage or Usage()) + _tokens({**response.usage, **mapping(event.usage)})
        if reason == "tool_use":  # the last one waits for the result, which knows the cost
            self.report_usage(self.usage, parent)

    def _abandon_if_open(self, response: _StreamedResponse, parent: str | None) -> None:
        # When a stream breaks, Claude may ask again without announcing a retry.
        if not response.complete:
            response.complete = True
            self.retry("the model's stream broke off", message_id=response.id, parent_id=parent)

    def _on_system(self, message: ClaudeMessage) -> None:
        match message.subtype:
            case "init" if isinstance(message.session_id, str):
                self.start(message.session_id)
            case "api_retry":
                self._on_retry(message)
            case "session_state_changed":
                self._busy = message.state != "idle"
                self._conclude()
            case "compact_boundary":
                self.progressed = True
                self.events.append(Notice("the context was compacted"))

    def _on_retry(self, message: ClaudeMessage) -> None:
        response = self._responses.setdefault(message.parent_tool_use_id, _StreamedResponse())
        status, delay = count(message.error_status) or None, amount(message.retry_delay_ms)
        cause = f"answered {status}" if status else "could not be reached, or broke off"
        self.retry(
            f"the model's API {cause} ({message.error})",
            status=status,
            retry_after=delay and delay / 1000,
            message_id=None if response.complete else response.id,
            parent_id=message.parent_tool_use_id,
        )
        response.complete = True

    def _on_assistant(self, body: object, parent: str | None) -> None:
        if dig(body, "model") == "<synthetic>":  # an error's text, which the result repeats
            return
        id = string(dig(body, "id")) or None
        whole = id not in self._streamed
        if whole:
            self._abandon_if_open(self._responses.setdefault(parent, _StreamedResponse()), parent)
        for block in listed(dig(body, "content")):
            self._on_block(block, id, parent, whole=whole)
        if whole and id not in self._counted and (used := _tokens(dig(body, "usage"))).total:
            self._counted.add(id)
            self.usage = (self.usage or Usage()) + used
            if parent is not None:
                self.report_usage(self.usage, parent)

    def _on_block(self, block: object, id: str | None, parent: str | None, *, whole: bool) -> None:
        match block:
            case {"type": "tool_use", "name": name, "input": answer} if name == ANSWER_TOOL:
                self._last_structured_answer = answer
            case {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                self._on_call(call_id, name, mapping(dig(block, "input")), parent)
            case {"type": "text", "text": str(text)} if text:
                self._text += text if parent is None else ""
                if whole:
                    self.events.append(TextDelta(text, parent_id=parent, message_id=id))
            case {"type": "thinking", "thinking": str(text)} if text and whole:
                self.events.append(ThinkingDelta(text, parent_id=parent, message_id=id))

    def _on_call(self, id: str, name: str, input: dict[str, Any], parent: str | None) -> None:
        # The prefix goes only once the call is described, as a Python tool may be named "Bash".
        self.call(id, name, input, parent)
        if self.events and isinstance(call := self.events[-1], ToolCall) and call.id == id:
            self.events[-1] = attrs.evolve(call, name=name.removeprefix(PYTHON_TOOL_PREFIX))

    def _on_tool_results(self, body: object) -> None:
        for block in listed(dig(body, "content")):
            if isinstance(id := dig(block, "tool_use_id"), str):
                output, failed = text_of(block.get("content")), block.get("is_error") is True
                self.end_call(id, output, is_error=failed)
                if failed:
                    self._tool_errors[id] = output[:500]

    def _on_request(self, request: object) -> None:
        # The runtime lists the refusals of its own that Claude will report back.
        if dig(request, "subtype") == "can_use_tool" and dig(request, "tool_name") != QUESTION_TOOL:
            self._calls_put_to_us.add(str(dig(request, "tool_use_id")))

    def _on_result(self, message: ClaudeMessage) -> None:
        if self._last_result is None and message.user_message_uuid not in (None, self._uuid):
            return  # it answers an earlier prompt
        self._last_result = message
        self._settled_usage += _result_usage(message)
        if self._settled_usage.total:
            self.usage = self._settled_usage
        for denied in listed(message.permission_denials):
            if (id := str(dig(denied, "tool_use_id"))) not in self._calls_put_to_us:
                reason = self._tool_errors.get(id, "denied by Claude's permission rules")
                self.denials.append(Denial(str(dig(denied, "tool_name")), reason))
        self._conclude()

    def _conclude(self) -> None:
        # A prompt can have several results, and only going idle shows which was the last.
        if (result := self._last_result) is None or (self._busy and not _is_failure(result)):
            return
        self.ended = True
        text = self._text_before_limit + string(result.result)
        if result.subtype == _OUT_OF_TRIES:
            self.succeed(
                text, self._last_structured_answer
            )  # the runtime's own check will say what is wrong
        elif result.stop_reason == "max_tokens" or "output token maximum" in _complaint(result):
            self.fail_truncated()
        elif _is_failure(result):
            self._fail_with(result)
        else:
            self.succeed(text, result.structured_output)

    def _fail_with(self, result: ClaudeMessage) -> None:
        complaint = _complaint(result) or f"the turn ended as {result.subtype}"
        if any(phrase in complaint for phrase in SESSION_NOT_FOUND):
            self.fail(complaint, kind="session_not_found")
        else:
            self.fail(complaint, status=count(result.api_error_status) or None)


def _is_failure(result: ClaudeMessage) -> bool:
    # An API error has the subtype "success".
    failed = bool(result.is_error) or result.subtype not in (None, "success")
    return failed or result.stop_reason == "refusal"


def _complaint(result: ClaudeMessage) -> str:
    if not _is_failure(result):
        return ""
    return string(result.result) or "; ".join(map(str, listed(result.errors)))


def _tokens(usage: object) -> Usage:
    names = ("input", "output", "cache_read_input", "cache_creation_input")
    return Usage(*(count(dig(usage, f"{name}_tokens")) for name in names))


def _result_usage(result: ClaudeMessage) -> Usage:
    # Of the result's figures, only these are for this turn alone and include its subagents.
    if not (by_model := mapping(result.model_usage_since_last_result)):
        return _tokens(result.usage)
    total = Usage()
    for used in by_model.values():
        total += Usage(
            count(dig(used, "inputTokens")),
            count(dig(used, "outputTokens")),
            count(dig(used, "cacheReadInputTokens")),
            count(dig(used, "cacheCreationInputTokens")),
            amount(dig(used, "costUSD")) or None,
        )
    return total
