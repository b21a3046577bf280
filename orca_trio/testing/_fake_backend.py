"""A backend that acts out a script, on the real runtime and with no agent."""

from __future__ import annotations

import inspect
import itertools
import math
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias, Unpack, assert_never

import attrs
import trio

from .._conversation.backend import Backend
from .._conversation.options import Options, RunOptions, all_but
from .._conversation.turn import Turn
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result
from .._values.events import (
    Event,
    Notice,
    Retrying,
    Started,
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
_TurnScript: TypeAlias = ScriptItem | Sequence["ScriptItem | _LateScript"]
_LateScript: TypeAlias = Callable[["FakeCall"], _TurnScript | Awaitable[_TurnScript]]
_FakeReply: TypeAlias = _TurnScript | _LateScript

_USAGE = Usage(input=100, output=10, cost_usd=0.001)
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


class FakeBackend(Backend):
    """A backend that acts out a script, for testing any code that takes a backend.

    It starts no agent, but it is on the real runtime: timeouts, cancellation, schemas, sessions and
    `warm` behave as they do with one. It works under an autojump clock.

    `Shell` and `WriteFile` really run, in the same sandbox as an agent's, and are put to
    `on_approval` with the same `kind`, `command`, `paths` and `call_id`. So a policy can be tested
    here. `Ask` goes to `on_question`, and `CallTool` to `tools`.

    On a host that cannot confine commands, `Shell` runs unconfined with a warning in the log. There
    a `Sandbox` that was given fails the run, and `"read-only"` refuses every command.

    It takes messages from `Conversation.send` before each step. One that comes after the last step
    brings a follow-up turn, which gets the next reply, or the same answer if there is none.
    `mcp_servers` are accepted, and never started.

    A `UsageLimit` or a `ProviderError` that no retry can mend fails the turn. If it has `times`,
    the session's next turn takes up the same reply where it stopped.

    Args:
        *replies: One for each turn, in order. A reply is the answer as a string, an error value, a
            step, a list of these and of events, or a function, plain or async, from the `FakeCall`
            to any of those. A function in last place serves every later turn. One inside a list
            is called when it is reached, so it can read the call's `messages`. When the replies
            run out, the turn fails and says so.
        usage: What each turn costs.
        tag: The backend's name in results and errors.
        **options: `Options`, as for any backend.

    Raises:
        TypeError: For a reply of any other type.

    Example:
        agent = FakeBackend("a plan", [WriteFile("a.txt", "fixed"), "done"])
        await agent.run("Plan the change.")
        await agent.run("Make the change.")
        assert agent.calls[1].prompt == "Make the change."
    """

    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "sandbox", "trust_project", "tools", "on_approval", "on_question"),
            "mcp_servers",
        }
    )
    steers = True
    fixed_at_launch = all_but("images", "schema", "limits", "on_approval", "on_question")

    def __init__(
        self,
        *replies: _FakeReply,
        usage: Usage = _USAGE,
        tag: str = "fake",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.tag = tag
        self.usage = usage
        self.calls: list[FakeCall] = []
        """Every turn that it has been given, oldest first."""
        self._replies = deque(reply if callable(reply) else _items(reply) for reply in replies)
        self._sessions: dict[str, _FakeSession] = {}

    @property
    def usage(self) -> Usage:
        """What each turn costs, unless its script has a `UsageUpdate` of its own."""
        return self._usage

    @usage.setter
    def usage(self, usage: Usage) -> None:
        if not isinstance(usage, Usage):
            raise TypeError(f"usage must be Usage, not {type(usage).__name__}")
        self._usage = usage
        self.reports_cost = usage.cost_usd is not None

    @asynccontextmanager
    async def connect(self, options: RunOptions) -> AsyncIterator[None]:
        """Fail as `launch` if there is no `cwd`, as an agent's process would."""
        # Having a transport at all is what makes a session refuse a turn that changes its options.
        if not options.cwd.is_dir():
            message = f"cannot work in the directory {str(options.cwd)!r}: there is none"
            raise BackendFailed(self.tag, message, "launch")
        yield

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Add the turn to `calls`, and act out the next reply."""
        session = self._session_for(turn.options)
        call = FakeCall(turn.prompt, turn.options, session.id, tuple(session.prompts))
        call.messages.extend(turn._messages_in_prompt)
        self.calls.append(call)
        session.prompts.append(turn.prompt)
        reply = session.unfinished or self._reply_for(turn, session)
        session.unfinished = []
        turn.emit(Started(session.id))
        items = await _written_by(reply, call) if callable(reply) else _items(reply)
        async with aclosing(FakeTools(turn)) as tools:
            player = _ScriptPlayer(self.tag, turn, call, tools, self.usage)
            result = await player.play(items)
        session.unfinished = player.unfinished
        if isinstance(result, Ok):
            session.answer = result.ok_value.output
        return result

    def _session_for(self, options: RunOptions) -> _FakeSession:
        earlier = self._sessions.get(options.resume or "")
        if options.resume is not None and earlier is None:
            message = f"there is no session {options.resume!r}"
            raise describe_failure(self.tag, message, kind="session_not_found")
        if earlier is not None and not options.fork:
            return earlier
        session = _FakeSession(
            f"fake-{secrets.token_hex(4)}", list(earlier.prompts if earlier else ())
        )
        self._sessions[session.id] = session
        return session

    def _reply_for(self, turn: Turn[Any], session: _FakeSession) -> _FakeReply:
        # A repair or a follow-up is the runtime's idea. Unless the script foresaw it, the agent
        # stands by its answer, so that the run does not fail for a lack of replies.
        if (turn.is_repair or turn.is_follow_up) and not self._replies:
            return session.answer
        if not self._replies:
            message = (
                f"FakeBackend has no reply left for turn {len(self.calls)} "
                f"({self.calls[-1].prompt!r:.200}); give it another, or end with a function"
            )
            return BackendFailed(self.tag, message)
        if len(self._replies) == 1 and callable(self._replies[0]):
            return self._replies[0]
        return self._replies.popleft()


@attrs.define
class _FakeSession:
    id: str
    prompts: list[str]
    answer: str = ""
    unfinished: list[ScriptItem | _LateScript] = attrs.Factory(list)


async def _written_by(function: _LateScript, call: FakeCall) -> list[ScriptItem | _LateScript]:
    script = function(call)
    return _items(await script if inspect.isawaitable(script) else script)


def _items(script: object) -> list[ScriptItem | _LateScript]:
    items: list[Any] = list(script) if isinstance(script, list | tuple) else [script]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, ScriptItem) or callable(item)):
            raise TypeError(f"expected text, a step, an event or an error value, not {item!r:.200}")
    return items


class _ScriptPlayer:
    """Acts out one turn's script: turns its steps into events, and really runs the tools."""

    def __init__(
        self, tag: str, turn: Turn[Any], call: FakeCall, tools: FakeTools, usage: Usage
    ) -> None:
        self._tag = tag
        self._turn = turn
        self._call = call
        self._unreported_usage: Usage | None = usage
        self._answer: list[str] = []
        self._tools = tools
        self._nonce = secrets.token_hex(4)
        self._serials = itertools.count(1)
        self.unfinished: list[ScriptItem | _LateScript] = []
        """What is left of the script, after a passing failure has ended the turn."""

    async def play(self, script: Sequence[ScriptItem | _LateScript]) -> Result[Reply, AnyError]:
        items = deque(script)
        while items:
            await trio.lowlevel.checkpoint()
            # A raw event may be the middle of a response, and a pause or a failure is none.
            if not isinstance(item := items.popleft(), Event | Delay | AnyError):
                self._take_messages()
            if callable(item):
                items.extendleft(reversed(await _written_by(item, self._call)))
            elif (error := await self._play_item(item)) is not None:
                if isinstance(item, UsageLimit | ProviderError) and item.times is not None:
                    left = max(0, item.times - 1 - self._retries_for(item))
                    self.unfinished = [attrs.evolve(item, times=left), *items]
                self._report_usage()
                return Err(error)
        if not self._answer:
            self._take_messages()
            await self._say(Say("done"))  # as `ScriptedModel` does past the end of a script
        self._report_usage()
        return Ok(Reply("".join(self._answer)))

    def _take_messages(self) -> None:
        for text in self._turn.receive_messages_nowait():
            self._call.messages.append(text)
            self._emit(UserMessage(text))

    async def _play_item(self, item: ScriptItem) -> AnyError | None:
        if isinstance(item, AnyError):
            return item
        if isinstance(item, FailingStep):
            return self._retry_or_fail(item)
        if isinstance(item, str | Say | Answer):
            return await self._say(_as_speech(item))
        if isinstance(item, Event):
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
            case UsageUpdate():
                self._unreported_usage = None
        self._turn.emit(event)

    def _report_usage(self) -> None:
        if self._unreported_usage is not None:
            self._emit(UsageUpdate(self._unreported_usage))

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
        self._report_usage()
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
            case Delegate():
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
