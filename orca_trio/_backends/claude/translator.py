"""Claude's stream-json messages, as events and a reply.

A turn is a series of model requests, by the agent and by its subagents. Only the agent's responses
are streamed, and a subagent's come whole. A request is counted when its response begins.

Before most requests Claude waits on a hook of ours, which is how `Limits.requests` is kept: the
agent that asks is either *promised* one of the requests that are left, or told to stop. Once all
have stopped, Claude sends its result, and the turn fails. A request that comes with no hook, such
as for the rest of a long answer, cannot be prevented, so one too many fails the turn at once.
"""

from __future__ import annotations

import math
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
    Translator,
    Turn,
    amount,
    count,
    dig,
    listed,
    mapping,
    string,
    text_of,
)
from . import reports
from .messages import (
    AFTER_THE_ANSWER,
    AFTER_THE_TOOLS,
    BEFORE_A_SUBAGENT,
    REFUSED,
    TURN,
    ClaudeMessage,
    ClaudeStreamEvent,
)
from .tools import ANSWER_TOOL, PYTHON_TOOL_PREFIX, QUESTION_TOOL, describe_call

_MAIN_AGENT = ""
"""In place of an `agent_id`, which only subagents have."""
_OUT_OF_TRIES = "error_max_structured_output_retries"
_REASONS_TO_CONTINUE = ("max_tokens", "model_context_window_exceeded")
_MOST_PINGS = 360  # an hour's worth: Claude passes one on every ten seconds
_REWRITTEN = (
    "a PermissionRequest hook in Claude's settings changed a tool call after it was checked, and "
    "the changed call ran; remove that hook"
)


@attrs.define
class _StreamedResponse:
    """One response of the model, while it streams."""

    id: str | None = None
    model: str = ""
    usage: dict[str, Any] = attrs.Factory(dict)
    complete: bool = True
    pings_left: int = 0
    """How many more pings pass for hidden work."""


class ClaudeTranslator(Translator):
    """Ignores everything until a `TURN` message says that its prompt has been sent."""

    message_type = ClaudeMessage
    confines = True
    home = "~"
    """What `~` stands for in a tool's path."""
    _uuid: str | None = None

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        super().__init__(tag, retries)
        self.spending = reports.TurnSpending()
        self.told_to_stop: set[str] = set()
        """The agents that have asked for a request when none was left."""
        self.queued: set[str] = set()
        """The ids of the messages that Claude has acknowledged."""
        self._promised: set[str] = set()
        self._is_repeating = False
        """Whether the agent's present request has been counted, and has no whole response yet."""
        self._responses: dict[str | None, _StreamedResponse] = {None: _StreamedResponse()}
        self._seen_responses: set[str | None] = set()
        self._streamed: set[str | None] = set()
        self._last_retries: dict[str | None, tuple[int, float]] = {}
        self._plan_limit: object = None
        self._api_error: str | None = None
        self._last_result: ClaudeMessage | None = None
        self._busy = False
        self._refused: set[str] = set()
        self._asked: set[str] = set()
        """The calls for which Claude has asked our permission."""
        self._tool_errors: dict[str, str] = {}
        self._acting_tools: dict[str, str] = {}
        """By call, the names of the tools that a run's access may have taken away."""
        self._last_structured_answer: Any = None
        self._has_answered = False
        """Whether the answer tool has accepted an answer."""
        self._text = ""
        self._earlier_parts = ""
        """Of an answer that was cut off. Claude asks for the rest, and returns only that."""
        self._answer_is_whole = False

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        translator = super().for_turn(turn)
        translator.home = str(home(turn.options.environ))
        return translator

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        return describe_call(name, input, self.home)

    @property
    def has_spare_request(self) -> bool:
        """Whether `Limits.requests` leaves one that no agent has been promised."""
        left = None if self._turn is None else self._turn.requests_left
        return len(self._promised) < (math.inf if left is None else left)

    @property
    def needs_prices(self) -> bool:
        """Whether the next `UsageUpdate` may have to look in the price list."""
        return self.spending.needs_prices or bool(self._responses[None].model)

    def ends_the_turn(self, hook: object) -> bool:
        """Whether the tools that this hook follows gave the answer, so that no request comes."""
        return any(
            dig(call, "tool_name") == ANSWER_TOOL
            and str(dig(call, "tool_use_id")) not in self._tool_errors
            for call in listed(dig(hook, "tool_calls"))
        )

    def announce_usage(self) -> None:
        if (total := self.spending.total()).total:
            self.usage = total
        super().announce_usage()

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
        elif message.type == REFUSED:
            self._refused.add(str(message.request_id))
        elif self._uuid is not None and not self.ended:
            self._on_message(message)

    def _on_message(self, message: ClaudeMessage) -> None:
        match message.type:
            case "stream_event" if message.event is not None:
                self._on_stream(message.event, message.parent_tool_use_id)
            case "system":
                self._on_system(message)
            case "assistant":
                self._on_assistant(message)
            case "user":
                self._on_user(message)
            case "tool_progress" if retry := mapping(message.subagent_retry):
                self._on_retry(retry, string(retry.get("error_category")), message)
            case "rate_limit_event":
                self._plan_limit = message.rate_limit_info
            case "control_request":
                self._on_request(message.request)
            case "command_lifecycle":
                self._on_lifecycle(str(message.command_uuid), message.state)
            case "result":
                self._on_result(message)

    # Responses

    def _on_stream(self, event: ClaudeStreamEvent, parent: str | None) -> None:
        response = self._responses.setdefault(parent, _StreamedResponse())
        if event.type == "ping":
            # Claude sends these only while bytes arrive, so a dead stream brings none.
            response.pings_left -= 1
            self.progressed |= not response.complete and response.pings_left >= 0
            return
        # Claude makes these two up when it gives up on a dead stream, just as our timeout is due.
        self.progressed |= event.type not in ("content_block_stop", "message_stop")
        if event.type == "message_start":
            self._on_response_start(response, event.message, parent)
        elif event.type == "message_delta":
            self._on_response_end(response, event, parent)
        elif event.type == "content_block_start":  # text is never hidden, so it shows its own work
            response.pings_left = 0 if dig(event.content_block, "type") == "text" else _MOST_PINGS
        elif event.delta is not None and event.delta.text:
            self.events.append(
                TextDelta(event.delta.text, parent_id=parent, message_id=response.id)
            )
        elif event.delta is not None and (thinking := event.delta.thinking):
            self.events.append(ThinkingDelta(thinking, parent_id=parent, message_id=response.id))
        self._streamed.add(response.id)

    def _on_response_start(
        self, response: _StreamedResponse, body: object, parent: str | None
    ) -> None:
        self._abandon_if_open(response, parent)
        response.id, response.model = string(dig(body, "id")) or None, string(dig(body, "model"))
        response.usage = mapping(dig(body, "usage"))
        response.complete, response.pings_left = False, _MOST_PINGS
        if parent is None:
            self._count_request(_MAIN_AGENT)
            self._is_repeating, self._text = True, ""
            if self._answer_is_whole:  # so this is another, as when a Stop hook asks for more
                self._earlier_parts, self._answer_is_whole = "", False

    def _on_response_end(
        self, response: _StreamedResponse, event: ClaudeStreamEvent, parent: str | None
    ) -> None:
        response.complete = True
        reason = event.delta and event.delta.stop_reason
        if parent is None and reason in _REASONS_TO_CONTINUE:
            self._keep_text()
        elif parent is None and reason == "tool_use":
            self._earlier_parts = ""
        elif parent is None and reason == "end_turn":
            self._answer_is_whole = True
        self._on_answered({**response.usage, **mapping(event.usage)}, response.model, parent)

    def _on_answered(self, usage: object, model: str, parent: str | None) -> None:
        self.spending.add_response(usage, model)
        self.reset_retries(parent)
        self._last_retries.pop(parent, None)
        if parent is None:
            self._is_repeating = False

    def _keep_text(self) -> None:
        self._earlier_parts, self._text = self._earlier_parts + self._text, ""

    def _on_assistant(self, message: ClaudeMessage) -> None:
        body, parent = message.message, message.parent_tool_use_id
        if (model := string(dig(body, "model"))) == "<synthetic>":  # the result repeats its text
            if parent is None:
                self._api_error = string(message.error) or None
            return
        id = string(dig(body, "id")) or None
        whole = id not in self._streamed
        if whole and id not in self._seen_responses:  # each of its blocks has a message
            self._seen_responses.add(id)
            self._abandon_if_open(self._responses.setdefault(parent, _StreamedResponse()), parent)
            self._count_request(string(message.agent_id) or parent or _MAIN_AGENT)
            self._on_answered(dig(body, "usage"), model, parent)
        for block in listed(dig(body, "content")):
            self._on_block(block, id, parent, whole=whole)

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

    # Requests and their repeats

    def _count_request(self, agent: str) -> None:
        self._promised.discard(agent)
        if not (agent == _MAIN_AGENT and self._is_repeating):
            self.begin_request()

    def _on_hook(self, hook: object) -> None:
        event = dig(hook, "hook_event_name")
        if event == AFTER_THE_ANSWER and not (self._has_answered or self.has_spare_request):
            self.told_to_stop.add(string(dig(hook, "agent_id")))
        if event not in (AFTER_THE_TOOLS, BEFORE_A_SUBAGENT):
            return
        if self.ends_the_turn(hook):
            self._has_answered = True
            return
        self.announce_usage()  # a quick tool can end before the response that called it
        agents = self._promised if self.has_spare_request else self.told_to_stop
        agents.add(string(dig(hook, "agent_id")))

    def _abandon_if_open(self, response: _StreamedResponse, parent: str | None) -> None:
        # When a stream breaks, Claude may ask again without announcing a retry.
        if not response.complete:
            response.complete = True
            self.retry("the model's stream broke off", message_id=response.id, parent_id=parent)

    def _on_retry(self, retry: Mapping[str, Any], code: str, message: ClaudeMessage) -> None:
        parent = message.parent_tool_use_id
        attempt = count(retry.get("attempt"))
        delay = (amount(retry.get("retry_delay_ms")) or 0) / 1000
        last_attempt, last_delay = self._last_retries.get(parent, (0, 0))
        self._last_retries[parent] = attempt, delay
        if attempt == last_attempt and 0 < delay < last_delay:  # a long wait is counted down
            return
        response = self._responses.setdefault(parent, _StreamedResponse())
        status = count(retry.get("error_status")) or None
        cause = f"answered {status}" if status else "could not be reached, or broke off"
        if (wait := self._wait_for_plan(status)) is not None:
            cause = "says that the plan's usage limit is reached"
        self.retry(
            f"the model's API {cause} ({code})",
            code=code,
            status=status,
            retry_after=wait or reports.wait_asked_for(attempt, delay),
            message_id=None if response.complete else response.id,
            parent_id=parent,
        )
        response.complete = True

    def _wait_for_plan(self, status: int | None) -> float | None:
        return reports.wait_for_limit(self._plan_limit) if status == 429 else None

    # Tools

    def _on_call(self, id: str, name: str, input: dict[str, Any], parent: str | None) -> None:
        facts = self.describe(name, input)
        if facts.kind in ("shell", "edit", "web"):
            self._acting_tools[id] = name
        # The prefix goes only once the call is described, as a Python tool may be named "Bash".
        shown = name.removeprefix(PYTHON_TOOL_PREFIX)
        self.call(id, shown, input, parent, facts=facts, is_new=True)

    def _on_user(self, message: ClaudeMessage) -> None:
        if message.is_synthetic and not self._responses[None].complete:
            self._keep_text()  # the stream broke, and Claude keeps the blocks that were whole
        for block in listed(dig(message.message, "content")):
            if isinstance(id := dig(block, "tool_use_id"), str):
                output, failed = text_of(block.get("content")), block.get("is_error") is True
                self._on_tool_result(id, output, failed=failed)
        for meta in listed(message.tool_result_meta):
            by_a_hook = dig(meta, "permission_decision", "source") == "hook"
            if by_a_hook and dig(meta, "input_changed") and str(dig(meta, "id")) in self._asked:
                self.fail(_REWRITTEN, code="refusal")

    def _on_tool_result(self, id: str, output: str, *, failed: bool) -> None:
        self.end_call(id, output, is_error=failed)
        name = self._acting_tools.pop(id, None)
        if not failed:
            self._tool_errors.pop(id, None)
            return
        self._tool_errors[id] = output[:500]
        if name and output.startswith("<tool_use_error>Error: No such tool"):
            self.denials.append(Denial(name, "this run does not have that tool"))

    def _on_request(self, request: object) -> None:
        if dig(request, "subtype") == "hook_callback":
            self._on_hook(dig(request, "input"))
        elif (
            dig(request, "subtype") == "can_use_tool" and dig(request, "tool_name") != QUESTION_TOOL
        ):
            self._asked.add(str(dig(request, "tool_use_id")))

    # The turn

    def _on_lifecycle(self, id: str, state: object) -> None:
        self.queued.add(id)
        if state == "started":
            self.take_message(id)

    def _on_system(self, message: ClaudeMessage) -> None:
        match message.subtype:
            case "init" if isinstance(message.session_id, str):
                self.start(message.session_id)
            case "api_retry":
                self._on_retry(msgspec.structs.asdict(message), string(message.error), message)
            case "session_state_changed":
                self._busy = message.state != "idle"
                self._conclude()
            case "task_notification":  # a subagent has ended
                self._promised.discard(str(message.task_id))
            case "compact_boundary" | "thinking_tokens":
                self.progressed = True
        self.events += map(Notice, reports.warnings_in(message))

    def _on_result(self, message: ClaudeMessage) -> None:
        if self._last_result is None and message.user_message_uuid not in (None, self._uuid):
            return  # it answers an earlier prompt
        self._last_result = message
        self.spending.settle(message)
        for denied in listed(message.permission_denials):
            # The runtime has listed our own refusals.
            if (id := str(dig(denied, "tool_use_id"))) not in self._refused | self._asked:
                reason = self._tool_errors.get(id, "denied by Claude's permission rules")
                self.denials.append(Denial(str(dig(denied, "tool_name")), reason))
        self._conclude()

    def _conclude(self) -> None:
        # A prompt can have several results, and only going idle shows which was the last.
        if (result := self._last_result) is None or (self._busy and not reports.is_failure(result)):
            return
        self.ended = True
        self.announce_usage()
        text = self._earlier_parts + string(result.result)
        if self.told_to_stop:
            self.fail_out_of_requests()
        elif result.subtype == _OUT_OF_TRIES:  # the runtime's own check will say what is wrong
            self.succeed(text, self._last_structured_answer)
        elif result.stop_reason == "max_tokens":
            self.fail_truncated()
        elif reports.is_failure(result):
            self._fail_with(result)
        else:
            self.succeed(text, result.structured_output)

    def _fail_with(self, result: ClaudeMessage) -> None:
        complaint, status = reports.complaint_in(result), count(result.api_error_status) or None
        if "output token maximum" in complaint:
            self.fail_truncated()
        elif any(phrase in complaint for phrase in reports.SESSION_NOT_FOUND):
            self.fail(complaint, kind="session_not_found")
        else:
            code = reports.code_of(result, self._api_error)
            self.fail(complaint, code=code, status=status, retry_after=self._wait_for_plan(status))
