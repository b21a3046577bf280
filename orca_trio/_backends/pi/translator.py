"""Pi's events for one prompt, as ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict

import msgspec

from ..._values.schemas import answer_json
from ..._wire.decoding import encode_message
from ..._wire.stamps import home
from ...adapter import (
    CallFacts,
    Denial,
    Limits,
    Notice,
    TextDelta,
    ThinkingDelta,
    Translator,
    Turn,
    Usage,
    amount,
    count,
    dig,
    listed,
    mapping,
    priced,
    text_of,
)
from .launch import ANSWER_TOOL, TOOL_KINDS
from .paths import literal_path
from .requests import unpack

TURN = "orca_turn"
"""The type of the one message that is ours: it tells a translator what Pi's events leave out."""

_FACTS = "orca-trio-facts"  # the status line on which our extensions add to Pi's events
_STEERING = "orca-trio-steering"  # the type of the message that holds what the caller has sent
_FAILED = ("error", "aborted")
_MCP_RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")
_IN_CWD_BY_DEFAULT = ("grep", "find", "ls")


class PiMessage(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """The fields that we read, from every kind of record. Any of them may be missing or odd.

    Most of each delta's line is a usage report; a dict would spend its time building that.
    """

    type: Any = None
    assistant_message_event: Any = None
    message: Any = None
    aborted: Any = None
    will_retry: Any = None
    error_message: Any = None
    entry: Any = None
    # Tool calls
    tool_call_id: Any = None
    tool_name: Any = None
    args: Any = None
    result: Any = None
    is_error: Any = None
    # Responses
    id: Any = None
    command: Any = None
    success: Any = None
    data: Any = None
    error: Any = None
    # Extensions
    event: Any = None
    method: Any = None
    title: Any = None
    placeholder: Any = None
    status_key: Any = None
    status_text: Any = None


class _HttpRefusal(TypedDict, total=False):
    """What the provider said beside the words of an error, which are all that Pi passes on."""

    status: int
    retry_after: float | None


class PiTranslator(Translator):
    """Only `agent_settled` ends a turn: retries and compaction come after `agent_end`."""

    message_type = PiMessage
    confines = True

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self.running = False
        """Whether Pi has begun. Until then, it would lose an abort."""
        self._home = Path("~")
        self._known_id: str | None = None
        self._permitted: list[Any] | None = None
        self._responses = 0
        self._message_id: str | None = None
        self._last: dict[str, Any] = {}
        self._structured: Any = None
        self._model = ""
        self._stand_in = ""  # the last model that answered in place of the one that was asked
        self._refusal: _HttpRefusal = {}  # of the newest request

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        translator = super().for_turn(turn)
        translator._home = home(turn.options.environ)
        return translator

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        if (kind := TOOL_KINDS.get(name)) == "shell":
            return CallFacts(kind, command=text_of(input.get("command")))
        if kind is not None:
            path = text_of(input.get("path")) or ("." if name in _IN_CWD_BY_DEFAULT else "")
            return CallFacts(kind, paths=[literal_path(path, self._home)] if path else [])
        is_mcp = name.startswith("mcp__") or name in _MCP_RESOURCE_TOOLS
        if is_mcp and name not in self.python_tools:
            return CallFacts("mcp")
        return super().describe(name, input)

    def feed(self, message: PiMessage) -> None:
        self.feed_all((message,))

    def feed_all(self, messages: Sequence[PiMessage]) -> None:
        for message in messages:
            kind = message.type
            if kind == "message_update":
                self._on_update(message.assistant_message_event)
            elif isinstance(kind, str) and (handle := _HANDLERS.get(kind)):
                handle(self, message)

    def _on_update(self, update: object) -> None:
        if type(update) is not dict or type(text := update.get("delta")) is not str or not text:
            return
        kind = update.get("type")
        if kind == "text_delta":
            self.events.append(TextDelta(text, message_id=self._message_id))
        elif kind == "thinking_delta":
            self.events.append(ThinkingDelta(text, message_id=self._message_id))
        else:
            self.progressed = True  # a long tool call is being written

    def _on_turn(self, message: PiMessage) -> None:
        session_id, permitted = dig(message.data, "sessionId"), dig(message.data, "permitted")
        self._known_id = session_id if isinstance(session_id, str) else None
        self._permitted = permitted if isinstance(permitted, list) else None
        self._model = text_of(dig(message.data, "model"))

    def _on_response(self, message: PiMessage) -> None:
        if message.command != "prompt":
            return
        if message.success is False:
            self._refused(text_of(message.error))
        elif dig(message.data, "disposition") == "handled":
            self.ended = True
            self.fail("one of Pi's extensions took the prompt, so no agent ran", kind="protocol")

    def _on_extension_error(self, message: PiMessage) -> None:
        if message.event == "send_user_message" and not self.running:
            self._refused(text_of(message.error))
        else:
            self.events.append(Notice(f"an extension failed: {text_of(message.error)}"))

    def _on_ui_request(self, message: PiMessage) -> None:
        if message.method == "notify" and (text := text_of(message.message)):
            self.events.append(Notice(text))
        elif message.status_key == _FACTS and (facts := unpack(message.status_text)):
            self._on_facts(facts)

    def _on_facts(self, facts: dict[str, Any]) -> None:
        if facts.get("alive"):
            self.progressed = True
        elif status := count(facts.get("status")):
            wait = amount(facts.get("retryAfter"))
            self._refusal = {"status": status, "retry_after": wait} if status >= 400 else {}
        elif (name := text_of(facts.get("refused"))) and not self._is_withheld(name):
            reason = text_of(facts.get("reason")) or "one of Pi's extensions blocked it"
            self.denials.append(Denial(name, reason))

    def _is_withheld(self, tool: str) -> bool:
        return self._permitted is not None and tool not in self._permitted

    def _refused(self, reason: str) -> None:
        self.ended = True
        self.fail(reason)

    def _on_agent_start(self, _: PiMessage) -> None:
        self.running = True

    def _before_request(self, _: PiMessage) -> None:
        self._refusal = {}
        if not self.may_request:
            self.fail_out_of_requests()

    def _on_message_start(self, message: PiMessage) -> None:
        if dig(message.message, "role") == "assistant":
            self._announce_session()
            self._responses += 1
            # The time keeps ids apart across turns, as a schema repair is a second one in a run.
            self._message_id = f"{count(message.message.get('timestamp'))}-{self._responses}"

    def _on_message_end(self, message: PiMessage) -> None:
        match dig(message.message, "role"):
            case "user":  # Pi creates the session's file with its first message
                self._announce_session()
            case "custom" if message.message.get("customType") == _STEERING:
                self._structured = None  # an answer that was given before it no longer stands
                for id in listed(dig(message.message, "details", "ids")):
                    self.take_message(text_of(id))
            case "assistant":
                self._on_model_response(message.message)
            case "toolResult":  # a tool may have called a model itself
                self._add_usage(message.message.get("usage"), model=None)

    def _announce_session(self) -> None:
        self.running = True
        if self._known_id is not None:
            self.start(self._known_id)

    def _on_model_response(self, response: dict[str, Any]) -> None:
        self._last = response
        if response.get("stopReason") not in _FAILED:
            self.reset_retries()
            self.begin_request()  # only now is it known not to be one that will be repeated
            # Opened here, before Pi runs them, so that the usage waits for their results.
            for block in _blocks(response, "toolCall"):
                self._open_call(block.get("id"), block.get("name"), block.get("arguments"))
        self._model = text_of(response.get("model")) or self._model
        self._notice_stand_in(response)
        self._add_usage(response.get("usage"), self._model)

    def _notice_stand_in(self, response: dict[str, Any]) -> None:
        # Only this API falls back by itself. On others the name differs for harmless reasons.
        actual = text_of(response.get("responseModel"))
        is_another = actual not in self._model and self._model not in actual  # and no mere alias
        if response.get("api") == "anthropic-messages" and is_another and actual != self._stand_in:
            self._stand_in = actual
            self.events.append(Notice(f"{actual} answered in place of {self._model}"))

    def _on_tool_start(self, message: PiMessage) -> None:
        self._open_call(message.tool_call_id, message.tool_name, message.args)

    def _open_call(self, id: object, name: object, arguments: object) -> None:
        if name == ANSWER_TOOL:
            self._structured = arguments
        elif isinstance(id, str) and isinstance(name, str):
            self.call(id, name, mapping(arguments), is_new=True)  # providers reuse ids

    def _on_tool_end(self, message: PiMessage) -> None:
        name, failed = message.tool_name, message.is_error is True
        if isinstance(message.tool_call_id, str):
            output = text_of(dig(message.result, "content"))
            self.end_call(message.tool_call_id, output, is_error=failed)
        if failed and isinstance(name, str) and self._is_withheld(name):
            self.denials.append(Denial(name, "this run is read-only"))

    def _on_retry(self, message: PiMessage) -> None:
        self.retry(text_of(message.error_message), message_id=self._message_id, **self._refusal)

    def _on_summary_retry(self, message: PiMessage) -> None:
        self.progressed = True
        self.events.append(Notice(f"Pi retries its summary: {text_of(message.error_message)}"))

    def _on_entry(self, message: PiMessage) -> None:
        if dig(message.entry, "type") == "usage":  # a request that keeps the provider's cache warm
            self._add_usage(message.entry.get("usage"), text_of(message.entry.get("model")))

    def _on_compaction_start(self, _: PiMessage) -> None:
        self._announce_session()  # it may come before the prompt, but never in a new session
        self.events.append(Notice("Pi is compacting the conversation"))
        self.progressed = True

    def _on_compaction_end(self, message: PiMessage) -> None:
        self.progressed = True
        self._add_usage(dig(message.result, "usage"), self._model)
        if problem := text_of(message.error_message):
            self.events.append(Notice(problem))
        if message.will_retry is True and self._last:
            reason = text_of(self._last.get("errorMessage")) or "the context window was full"
            self.retry(reason, message_id=self._message_id)

    def _add_usage(self, reported: object, model: str | None) -> None:
        tokens = (count(dig(reported, k)) for k in ("input", "output", "cacheRead", "cacheWrite"))
        input, output, cache_read, cache_write = tokens
        cost = amount(dig(reported, "cost", "total")) or None  # 0 means that Pi has no price
        if (usage := Usage(input, output, cache_read, cache_write, cost)).total:
            if cost is None and model:
                usage = priced(usage, model)
            self.report_usage(usage if self.usage is None else self.usage + usage)

    def _on_settled(self, message: PiMessage) -> None:
        self.ended = True
        reason = self._last.get("stopReason")
        if reason == "error":
            # OpenAI's reason comes after a status, as in "incomplete.content_filter".
            code = text_of(self._last.get("rawStopReason")).rpartition(".")[2]
            self.fail(text_of(self._last.get("errorMessage")), code=code, **self._refusal)
        elif reason == "aborted" or message.aborted is True:
            self.fail("the turn was aborted inside Pi, perhaps by an extension", kind="internal")
        elif reason == "length":
            self.fail_truncated()
        elif reason == "toolUse" and not _blocks(self._last, "toolCall"):
            self.fail("the model's response announced a tool call, and held none")
        elif reason in ("stop", "toolUse"):  # a tool can end the turn, as the answer tool does
            self._answer()
        else:
            self.fail(f"Pi stopped with no answer (stop reason: {reason})", kind="protocol")

    def _answer(self) -> None:
        text = "".join(text_of(block.get("text")) for block in _blocks(self._last, "text"))
        # A call that Pi rejected still counts, for the sake of its issues, unless JSON followed.
        in_text = self._last["stopReason"] == "stop" and answer_json(text).lstrip().startswith("{")
        if self._structured is None or in_text:
            self.succeed(text)
        else:
            self.succeed(encode_message(self._structured).decode(), self._structured)


def _blocks(response: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return [block for block in listed(response.get("content")) if dig(block, "type") == kind]


_HANDLERS: dict[str, Callable[[PiTranslator, PiMessage], None]] = {
    TURN: PiTranslator._on_turn,
    "response": PiTranslator._on_response,
    "extension_error": PiTranslator._on_extension_error,
    "extension_ui_request": PiTranslator._on_ui_request,
    "agent_start": PiTranslator._on_agent_start,
    "turn_start": PiTranslator._before_request,
    "message_start": PiTranslator._on_message_start,
    "message_end": PiTranslator._on_message_end,
    "tool_execution_start": PiTranslator._on_tool_start,
    "tool_execution_end": PiTranslator._on_tool_end,
    "auto_retry_start": PiTranslator._on_retry,
    "summarization_retry_scheduled": PiTranslator._on_summary_retry,
    "entry_appended": PiTranslator._on_entry,
    "compaction_start": PiTranslator._on_compaction_start,
    "compaction_end": PiTranslator._on_compaction_end,
    "agent_settled": PiTranslator._on_settled,
}
