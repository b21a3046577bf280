"""Acts out the script of one turn of a `FakeBackend`.

Each step that speaks or calls a tool is one response of the model. It takes one of the run's
requests, and once its tool has run it reports a share of what the turn has yet to cost. So a turn
costs the same however long its script is, and a budget can stop it between two steps. The shares
grow as 1, 2, 3 and so on, since each request of a real agent carries all that came before it.
"""

from __future__ import annotations

import inspect
import itertools
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, assert_never

import attrs
import trio

from .._conversation.options import RunOptions, out_of_requests
from .._conversation.turn import Turn
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result
from .._values.events import (
    Event,
    Notice,
    Retrying,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
    UserMessage,
)
from .._values.outcomes import Reply, Usage
from .._values.requests import Question
from .._values.shapes import encode_json
from .._values.tools import ToolOutput
from .._wire.failures import describe_failure
from ._fake_tools import FakeTools
from ._steps import (
    Answer,
    Ask,
    CallTool,
    Cut,
    Delay,
    Delegate,
    FailingStep,
    HttpError,
    ProviderError,
    Say,
    Shell,
    Stall,
    Step,
    Think,
    ThinkSilently,
    UsageLimit,
    WriteFile,
    think_silently,
)

ScriptItem: TypeAlias = str | Step | Delay | Event | AnyError
_ToolUse: TypeAlias = Shell | WriteFile | CallTool | Ask | Delegate
_Response: TypeAlias = str | Say | Answer | Stall | _ToolUse
_TurnScript: TypeAlias = ScriptItem | Sequence["ScriptItem | LateScript"]
LateScript: TypeAlias = Callable[["FakeCall"], _TurnScript | Awaitable[_TurnScript]]
FakeReply: TypeAlias = _TurnScript | LateScript

_PROGRESS_SECONDS = 10.0  # between the signs of work during `ThinkSilently`
# The message, the code and the status that each reason is classified by.
_PROVIDER_FAILURES = {
    "no_credit": ("the account has no credit left", "billing_error", 400),
    "overflow": ("the prompt is too long for the model", "prompt_too_long", 400),
    "unknown_model": ("there is no such model", "model_not_found", 404),
    "refusal": ("the model refused the request", "refusal", None),
    "overloaded": ("the model is overloaded", "overloaded_error", 529),
    "missing_tool_call": ("the model announced a tool call and sent none", None, None),
}


@attrs.frozen
class FakeCall:
    """One turn that a `FakeBackend` was given. They are kept in its `calls`."""

    prompt: str
    """The text that an agent would have been sent."""
    options: RunOptions
    """The run's options, merged and checked."""
    session_id: str
    """The session that the turn belongs to."""
    history: tuple[str, ...]
    """The earlier prompts of this session, oldest first."""
    messages: list[str] = attrs.Factory(list)
    """What it has taken from `Conversation.send` so far, with its prompt or between its steps."""


async def script_of(reply: FakeReply, call: FakeCall) -> list[ScriptItem | LateScript]:
    """The items of a reply. If it is a function, this calls it."""
    script = reply(call) if callable(reply) else reply
    return items_of(await script if inspect.isawaitable(script) else script)


def items_of(script: object) -> list[ScriptItem | LateScript]:
    """A reply as a list. Raises `TypeError` if it is none."""
    items: list[Any] = list(script) if isinstance(script, list | tuple) else [script]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, ScriptItem) or callable(item)):
            raise TypeError(f"expected text, a step, an event or an error value, not {item!r:.200}")
    return items


@attrs.define
class ScriptProgress:
    """How far a turn has got with its script."""

    items: deque[ScriptItem | LateScript]
    """What is left. An item stays here until it has been played without a failure."""
    paid: float = 0.0
    """The part of the turn's cost that has been reported, from 0 to 1."""
    answer: list[str] = attrs.Factory(list)

    def for_another_turn(self) -> ScriptProgress:
        """What a turn has to do that takes up this one. That may be only to repeat the answer."""
        last_words = ["".join(self.answer)] if self.answer and not self.items else []
        return ScriptProgress(deque([*self.items, *last_words]), self.paid)


class ScriptPlayer:
    """Turns the steps of a script into events, and really runs the tools."""

    def __init__(
        self,
        tag: str,
        turn: Turn[Any],
        call: FakeCall,
        tools: FakeTools,
        usage: Usage,
        progress: ScriptProgress,
    ) -> None:
        self._tag = tag
        self._turn = turn
        self._call = call
        self._usage: Usage | None = usage
        """None once the script has reported a usage of its own."""
        self._progress = progress
        self._paid_earlier = progress.paid
        self._answer = progress.answer
        self._tools = tools
        self._nonce = secrets.token_hex(4)
        self._serials = itertools.count(1)
        self._responses_made = self._responses_left = 0
        self._has_uncounted_text = False
        self._plan_payments()
        self.unfinished: list[ScriptItem | LateScript] = []
        """What is left of the script, after a failure that the session's next turn can get past."""

    async def play(
        self, after_response: Callable[[ScriptItem], Awaitable[None]]
    ) -> Result[Reply, AnyError]:
        """Act out what is left of the script."""
        items = self._progress.items
        while items or not self._answer:
            if not items:
                items.append("done")  # as `ScriptedModel` says past the end of a script
            await trio.lowlevel.checkpoint()
            item = items[0]
            if self._turn.requests_left == 0 and _comes_from_the_model(item):
                self.unfinished = list(items)
                return Err(out_of_requests(self._tag, self._turn.options.limits))
            # A raw event may be the middle of a response, and a pause or a failure is none.
            if not isinstance(item, Event | Delay | AnyError):
                self._take_messages()
            if callable(item):
                await self._expand(item)
            elif (error := await self._play_item(item)) is not None:
                return self._fail(item, error)
            else:
                items.popleft()
                if isinstance(item, _Response):
                    self._pay_for_response()
                    await after_response(item)
        if self._has_uncounted_text:
            self._count_request()
        self._report_usage(1)
        return Ok(Reply("".join(self._answer)))

    async def _expand(self, function: LateScript) -> None:
        written = await script_of(function, self._call)
        self._progress.items.popleft()
        self._progress.items.extendleft(reversed(written))
        self._plan_payments()

    def _fail(self, item: ScriptItem, error: AnyError) -> Err[AnyError]:
        if isinstance(item, UsageLimit | ProviderError) and item.times is not None:
            left = max(0, item.times - 1 - self._retries_for(item))
            self.unfinished = [attrs.evolve(item, times=left), *list(self._progress.items)[1:]]
        self._report_usage(1)
        return Err(error)

    def _plan_payments(self) -> None:
        """Count the responses that are still to come. A function is taken for one."""
        items = self._progress.items
        responses = [item for item in items if isinstance(item, _Response) or callable(item)]
        needs_an_answer = not responses or isinstance(responses[-1], _ToolUse)
        self._responses_left = len(responses) + needs_an_answer
        if any(isinstance(item, UsageUpdate) for item in items):
            self._usage = None

    def _pay_for_response(self) -> None:
        self._responses_made += 1
        self._responses_left -= 1
        if self._responses_left > 0:  # the last is paid for as the turn ends
            paid, weight = self._progress.paid, self._responses_made
            unpaid_weights = (self._responses_left + 1) * (weight + self._responses_left / 2)
            self._report_usage(paid + (1 - paid) * weight / unpaid_weights)

    def _report_usage(self, paid: float) -> None:
        self._progress.paid = paid
        if self._usage is not None:
            self._turn.emit(UsageUpdate(_part_of(self._usage, paid - self._paid_earlier)))

    def _count_request(self) -> None:
        self._has_uncounted_text = False
        self._turn.note_request()

    def _take_messages(self) -> None:
        for text in self._turn.receive_messages_nowait():
            self._call.messages.append(text)
            self._emit(UserMessage(text))

    async def _play_item(self, item: ScriptItem) -> AnyError | None:
        if isinstance(item, AnyError):
            return item
        if isinstance(item, FailingStep):
            return self._retry_or_fail(item)
        if isinstance(item, _Response):
            self._count_request()
        if isinstance(item, str | Say | Answer):
            return await self._say(_as_speech(item))
        if isinstance(item, Event):
            self._has_uncounted_text |= isinstance(item, TextDelta)
            self._emit(item)
        elif isinstance(item, Think):
            self._emit(ThinkingDelta(item.text))
        elif isinstance(item, ThinkSilently):
            await self._think_silently(item)
        elif isinstance(item, Delay):
            await trio.sleep(item.seconds)
        elif isinstance(item, Stall):
            await self._stall(item)
        else:
            await self._use_tool(item)
        return None

    def _emit(self, event: Event) -> None:
        match event:
            case TextDelta(text, parent_id=None):
                self._answer.append(text)
            case ToolCall(parent_id=None) | Retrying(parent_id=None):
                self._answer.clear()
        self._turn.emit(event)

    def _new_id(self, kind: str) -> str:
        return f"{kind}-{self._nonce}-{next(self._serials)}"

    async def _say(self, step: Say) -> AnyError | None:
        self._answer.clear()
        for index in range(step.repeat):
            if index and step.gap:
                await trio.sleep(step.gap)
            self._emit(TextDelta(step.text))
        if not step.truncated:
            return None
        return BackendFailed(self._tag, "the answer was cut off at the output limit", "limit")

    async def _stall(self, step: Stall) -> None:
        if step.text:
            self._emit(TextDelta(step.text))
        self._report_usage(1)
        await trio.sleep_forever()

    async def _think_silently(self, step: ThinkSilently) -> None:
        async def show_progress() -> None:
            self._turn.note_progress()

        idle = self._turn.options.timeouts.idle or math.inf
        await think_silently(step, show_progress, min(_PROGRESS_SECONDS, idle / 2))

    def _retries_for(self, step: FailingStep) -> int:
        """How often an agent would ask again by itself. No agent waits out a usage limit."""
        worth_it = _failure_for(step, self._tag).retryable and not isinstance(step, UsageLimit)
        return self._turn.options.limits.retries if worth_it else 0

    def _retry_or_fail(self, step: FailingStep) -> AnyError | None:
        text = step.text if isinstance(step, Cut) else ""
        error = _failure_for(step, self._tag)
        retries = self._retries_for(step)
        for attempt in itertools.count(1) if step.times is None else range(1, step.times + 1):
            message_id = self._new_id("message")
            if text:
                self._emit(TextDelta(text, message_id=message_id))
            if attempt > retries:
                return error
            self._emit(Retrying(attempt, error.message, message_id=message_id))
        return None

    async def _use_tool(self, step: _ToolUse) -> None:
        call, earlier_advice = self._call_for(step), self._tools.advice
        self._emit(call)
        output = await self._run_tool(step, call)
        self._emit(ToolResult(call.id, output.text, output.is_error))
        if self._tools.advice and not earlier_advice:
            self._emit(Notice(self._tools.advice))

    def _call_for(self, step: _ToolUse) -> ToolCall:
        id = self._new_id("call")
        match step:
            case Shell(command):
                return ToolCall(id, "shell", attrs.asdict(step), kind="shell", command=command)
            case WriteFile(path):
                return ToolCall(id, "write", attrs.asdict(step), kind="edit", paths=[path])
            case CallTool(name, arguments):
                is_python = any(tool.name == name for tool in self._turn.options.tools)
                return ToolCall(id, name, arguments, kind="python" if is_python else "other")
            case Ask():
                return ToolCall(id, "ask", attrs.asdict(step))
            case Delegate():
                return ToolCall(id, "delegate", attrs.asdict(step), kind="agent")

    async def _run_tool(self, step: _ToolUse, call: ToolCall) -> ToolOutput:
        match step:
            case Shell() | WriteFile():
                return await self._tools.use(step, call)
            case CallTool(name, arguments):
                return await self._turn.call_tool(name, arguments)
            case Ask(question, choices):
                answer = await self._turn.ask(Question(question, choices))
                return ToolOutput("nobody answered", True) if answer is None else ToolOutput(answer)
            case Delegate() if self._turn.requests_left == 0:
                return ToolOutput("the subagent may make no request", is_error=True)
            case Delegate():
                self._count_request()  # the subagent's own
                return ToolOutput("done")
            case _:
                assert_never(step)


def _failure_for(step: FailingStep, tag: str) -> BackendFailed:
    match step:
        case HttpError(status, retry_after=wait):
            return describe_failure(tag, f"scripted {status}", status=status, retry_after=wait)
        case UsageLimit(wait):
            return describe_failure(tag, "the usage limit is reached", status=429, retry_after=wait)
        case ProviderError(reason):
            message, code, http_status = _PROVIDER_FAILURES[reason]
            return describe_failure(tag, message, code=code, status=http_status)
        case Cut():
            return describe_failure(tag, "the model's stream was cut")
        case _:
            assert_never(step)


def _as_speech(item: str | Say | Answer) -> Say:
    if isinstance(item, Answer):
        return Say(encode_json(item.value).decode())
    return Say(item) if isinstance(item, str) else item


def _comes_from_the_model(item: ScriptItem | LateScript) -> bool:
    return isinstance(item, str | Step | TextDelta | ThinkingDelta | ToolCall) or callable(item)


def _part_of(usage: Usage, part: float) -> Usage:
    if part == 1:
        return usage
    counts = (usage.input, usage.output, usage.cache_read, usage.cache_write)
    input, output, read, written = (round(count * part) for count in counts)
    return Usage(input, output, read, written, usage.cost_usd and usage.cost_usd * part)
