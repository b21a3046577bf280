"""The base of each CLI's translator: wire messages in, events and a reply out, and no I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple, Self

from .._conversation.options import Limits, out_of_requests
from .._conversation.turn import Turn
from .._sandbox.bounds import ADVICE, seems_refused
from .._values.errors import AnyError, Err, FailureKind, Ok, Result
from .._values.events import (
    Event,
    Notice,
    Retrying,
    Started,
    ToolCall,
    ToolResult,
    UsageUpdate,
    UserMessage,
)
from .._values.outcomes import Reply, Usage
from .._values.requests import Denial, ToolKind
from .failures import describe_failure

_LONGEST_WAIT_SECONDS = 300.0
"""A CLI that is asked to wait this long is stopped, so that the caller can choose what to do."""


class CallFacts(NamedTuple):
    """What a tool call does, in terms that all backends share. `Translator.describe` gives it."""

    kind: ToolKind = "other"
    command: str | None = None
    """The shell line as the model wrote it."""
    paths: Sequence[str] = ()
    """All that it reads or changes: absolute, or relative to `cwd`."""


def tools_of_kind(table: Mapping[str, ToolKind], *kinds: ToolKind) -> list[str]:
    """The names in a backend's table of tools that are of these kinds, in the table's order.

    Example:
        tools_of_kind({"bash": "shell", "grep": "read", "patch": "edit"}, "shell", "edit")
    """
    return [name for name, kind in table.items() if kind in kinds]


class Translator(ABC):
    """Turns one turn's wire messages into events and a result. It does no I/O.

    Write a `feed` that appends deltas and notices to `events`, and uses the methods here for the
    rest: they keep the order of events, the bound on retries and the kinds of failure the same on
    every backend. The first call of `succeed` or `fail` sets the result.

    A replay builds it with `for_turn`, and gives it only the recorded messages. So push whatever
    else it must know, such as a session id, as a message of your own.

    Args:
        tag: The backend's name, for errors.
        retries: How often one model request may be repeated before the turn fails.

    Example:
        class MinnowTranslator(Translator):
            def feed(self, message):
                if message.get("type") == "end":
                    self.ended = True
                    self.succeed(string(message.get("answer")))
    """

    message_type: ClassVar[Any] = dict[str, Any]
    """What `feed` takes: a dict, or a msgspec Struct. A replay converts messages to it."""

    confines: ClassVar[bool] = False
    """Whether its backend has a sandbox. If so, the first command that seems to have been stopped
    by it brings a `Notice` that names the options."""

    lists_blocked_commands: ClassVar[bool] = False
    """Whether it adds the commands that its CLI's own sandbox stopped to `denials`. Otherwise those
    of a read-only run are known by their output."""

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        self.tag = tag
        self.events: list[Event] = []
        """What has been produced and not yet emitted."""
        self.result: Result[Reply, AnyError] | None = None
        """The turn's reply or failure, once there is one."""
        self.ended = False
        """Set this when the agent itself has finished the turn, so that it needs no interrupt."""
        self.progressed = False
        """Set this on real work that has no event, to restart the idle timeout."""
        self.session_id: str | None = None
        self.usage: Usage | None = None
        """The turn's total. What `report_usage` has not announced is announced at the end."""
        self.denials: list[Denial] = []
        """Append the calls that the CLI refused by itself. Those of `Turn.ask` are known."""
        self.python_tools: Set[str] = frozenset()
        """The names of the run's `tools`, for `describe`."""
        self.has_uncounted_request = False
        """Set this as a request is let go, if `count_served_request` is to count it later."""
        self.untaken: dict[str, str] = {}
        """By id, the messages that `AgentProcess.steer` has delivered, and the agent has yet to
        take. In a replay there are none."""
        self._retries = retries
        self._advises = False
        self._is_read_only = False
        self._commands: dict[str, str] = {}
        self._attempts: Counter[str | None] = Counter()
        self.longest_wait = _LONGEST_WAIT_SECONDS
        """A provider that asks for a wait of this many seconds fails the turn at once."""
        self._turn: Turn[Any] | None = None
        self._announced: Usage | None = None
        self._open_calls: dict[str, str | None] = {}
        self._seen_calls: set[str] = set()

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        """A new translator for a turn, with its backend's tag and its `Limits.retries`."""
        translator = cls(turn.backend, turn.options.limits.retries)
        translator.python_tools = {tool.name for tool in turn.options.tools}
        translator._advises = cls.confines and turn.options.confined
        translator._is_read_only = translator._advises and turn.options.access == "read-only"
        translator.longest_wait = min(_LONGEST_WAIT_SECONDS, turn.options.timeouts.idle)
        translator._turn = turn
        return translator

    @abstractmethod
    def feed(self, message: Any) -> None:
        """Take the next message. One that is unknown or malformed is ignored."""

    def feed_all(self, messages: Sequence[Any]) -> None:
        """Take the messages of one read. Override it to give tokens a shorter path."""
        for message in messages:
            self.feed(message)

    def describe(self, name: str, input: Mapping[str, Any]) -> CallFacts:
        """Say what a call does, for its `ToolCall` and for `judge`. Override it for your tools.

        By default, a Python tool is `"python"` and any other is `"other"`.
        """
        return CallFacts("python" if name in self.python_tools else "other")

    def start(self, session_id: str) -> None:
        """Emit `Started`, once: the agent has the prompt, and the session could be resumed."""
        if self.session_id is None:
            self.session_id = session_id
            self.events.append(Started(session_id))

    def take_message(self, id: str) -> None:
        """Emit the `UserMessage` for one of `untaken`. Any other id is ignored.

        Call it only when the message is sure to be in the agent's next model request.
        After `succeed` it does nothing, since the reply cannot be an answer to the message.
        """
        if not isinstance(self.result, Ok) and (text := self.untaken.pop(id, None)) is not None:
            self.events.append(UserMessage(text))

    def call(
        self,
        id: str,
        name: str,
        input: Mapping[str, Any],
        parent_id: str | None = None,
        *,
        facts: CallFacts | None = None,
        is_new: bool = False,
    ) -> None:
        """Emit a `ToolCall`, unless one with this id has been emitted before.

        Args:
            id: The call's id.
            name: The tool's name.
            input: Its arguments, with a shell's command line under `"command"`.
            parent_id: If a subagent makes the call, the id of the call that started the subagent.
            facts: What it does, if the CLI says so itself. By default `describe` works that out.
            is_new: True if this is surely no second report of a call. It is then emitted even if a
                call that has ended had the same id, and the runtime makes the id unique.
        """
        if id not in (self._open_calls if is_new else self._seen_calls):
            self._seen_calls.add(id)
            self._open_calls[id] = parent_id
            kind, command, paths = facts or self.describe(name, input)
            if kind == "shell":
                self._commands[id] = name
            self.events.append(
                ToolCall(
                    id, name, input, parent_id=parent_id, kind=kind, command=command, paths=paths
                )
            )

    def end_call(self, id: str, output: str, *, is_error: bool = False) -> None:
        """Emit the `ToolResult` of a call. It is ignored unless the call is open."""
        if id in self._open_calls:
            parent_id = self._open_calls.pop(id)
            self.events.append(ToolResult(id, output, is_error, parent_id=parent_id))
            if (self._advises or self._is_read_only) and id in self._commands:
                self._look_for_refusal(self._commands[id], output, is_error=is_error)
            if parent_id not in self._open_calls.values():
                self.announce_usage()

    def _look_for_refusal(self, tool: str, output: str, *, is_error: bool) -> None:
        if not seems_refused(output):
            return
        if self._advises:
            self._advises = False
            self.events.append(Notice(ADVICE))
        # A host that cannot confine refuses such a command outright, and `denials` tells alike.
        if self._is_read_only and is_error and not self.lists_blocked_commands:
            self.denials.append(Denial(tool, "this run is read-only"))

    @property
    def may_request(self) -> bool:
        """Whether `Limits.requests` allows another model request."""
        return self._turn is None or self._turn.requests_left != 0

    def begin_request(self) -> None:
        """Count a model request that is not the repeat of one that failed.

        One too many fails the turn, before any of its tools can be allowed. It is better not to
        make it: check `may_request` once the tools of the one before have ended.
        """
        if not self.may_request:
            self.fail_out_of_requests()
        elif self._turn is not None:
            self._turn.note_request()

    def count_served_request(self) -> None:
        """Count the latest request, now that it has served. One that fails is left uncounted."""
        if self.has_uncounted_request:
            self.has_uncounted_request = False
            self.begin_request()

    def fail_out_of_requests(self) -> None:
        """End a turn that needs another model request, when `may_request` is false."""
        limits = Limits() if self._turn is None else self._turn.options.limits
        self._finish(Err(out_of_requests(self.tag, limits)))

    def report_usage(self, total: Usage, parent_id: str | None = None) -> None:
        """Set the turn's total after a model response.

        CLIs differ on whether they count a response before or after its tools run, so the event
        always waits for the tools.
        """
        self.usage = total
        if parent_id not in self._open_calls.values():
            self.announce_usage()

    def announce_usage(self) -> None:
        """Emit `usage` as a `UsageUpdate` without waiting for tools, if it has changed."""
        if self.usage is not None and self.usage != self._announced:
            self._announced = self.usage
            self.events.append(UsageUpdate(self.usage))

    def retry(
        self,
        message: str,
        *,
        code: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        message_id: str | None = None,
        parent_id: str | None = None,
    ) -> None:
        """Emit `Retrying`, as the CLI is about to repeat a request. Past the bound, fail the turn.

        It fails at once if the cause is permanent, or the wait is as long as `Timeouts.idle` or
        five minutes. Each subagent has a count of its own.

        Args:
            message: Why the request failed.
            code: As for `describe_failure`.
            status: Its HTTP status, if known.
            retry_after: How many seconds the API asked to be left alone.
            message_id: That of the deltas which the repeat makes void.
            parent_id: As for `call`.
        """
        self._attempts[parent_id] = attempt = self._attempts[parent_id] + 1
        error = describe_failure(
            self.tag, message, code=code, status=status, retry_after=retry_after
        )
        # One repeat lets the CLI refresh an expired token; more would not help.
        most = min(1, self._retries) if error.kind == "auth" else self._retries
        if attempt > most or error.permanent or (error.retry_after or 0) >= self.longest_wait:
            self._finish(Err(error))
        else:
            self.events.append(
                Retrying(attempt, message, message_id=message_id, parent_id=parent_id)
            )

    def reset_retries(self, parent_id: str | None = None) -> None:
        """A request of the agent, or of this subagent, has completed, so its count starts again."""
        self._attempts.pop(parent_id, None)

    def succeed(self, output: str, structured: Any = None) -> None:
        """End the turn with its final answer.

        Args:
            output: The answer's text.
            structured: The answer as JSON data, if the CLI gave it so. Otherwise a schema is
                checked against the text.
        """
        self._finish(Ok(Reply(output, self.session_id, structured, self.usage, self.denials)))

    def fail(
        self,
        message: str,
        *,
        kind: FailureKind | None = None,
        code: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        """End the turn with a failure. The arguments are those of `describe_failure`."""
        error = describe_failure(
            self.tag, message, kind=kind, code=code, status=status, retry_after=retry_after
        )
        self._finish(Err(error))

    def fail_truncated(self) -> None:
        """End a turn whose answer stopped at the model's limit on output tokens."""
        message = "the answer was cut off at the model's output limit; ask for less at once"
        self.fail(message, kind="limit")

    def _finish(self, result: Result[Reply, AnyError]) -> None:
        self.announce_usage()
        if self.result is None:
            self.result = result
