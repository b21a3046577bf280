"""The base of each CLI's translator: wire messages in, events and a reply out, and no I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

from .._conversation.options import Limits
from .._conversation.turn import Turn
from .._values.errors import AnyError, Err, FailureKind, Ok, Result
from .._values.events import Event, Retrying, Started, ToolCall, ToolResult, UsageUpdate
from .._values.outcomes import Reply, Usage
from .._values.requests import Denial
from .failures import describe_failure

ToolKind: TypeAlias = Literal["shell", "edit", "read", "web", "agent", "mcp", "python", "other"]
"""What a tool does, whatever its CLI calls it. A backend keeps one table from names to these."""


def tools_of_kind(table: Mapping[str, ToolKind], *kinds: ToolKind) -> list[str]:
    """The names in a backend's table of tools that are of these kinds, in the table's order.

    Example:
        tools_of_kind({"bash": "shell", "grep": "read", "patch": "edit"}, "shell", "edit")
    """
    return [name for name, kind in table.items() if kind in kinds]


class Translator(ABC):
    """Follows one turn. All it knows comes through `feed`, so a recorded turn can be replayed.

    Append deltas and notices to `events`, and use the methods here for the rest: they keep the
    order of events, the retry bound and the kinds of failure the same on every backend.
    """

    message_type: ClassVar[Any] = dict[str, Any]
    """What `feed` takes."""

    def __init__(self, tag: str, retries: int = Limits().retries) -> None:
        self.tag = tag
        self.events: list[Event] = []
        self.result: Result[Reply, AnyError] | None = None
        self.ended = False
        """Set this when the agent itself has finished the turn, so that it needs no interrupt."""
        self.progressed = False
        """Set this on real work that has no event, to restart the idle timeout."""
        self.session_id: str | None = None
        self.usage: Usage | None = None
        """The turn's total. What `report_usage` has not announced is announced at the end."""
        self.denials: list[Denial] = []
        self._retries = retries
        self._attempt = 0
        self._announced: Usage | None = None
        self._open_calls: dict[str, str | None] = {}
        self._seen_calls: set[str] = set()

    @classmethod
    def for_turn(cls, turn: Turn[Any]) -> Self:
        """A new translator for a turn, with its backend's tag and its `Limits.retries`."""
        return cls(turn.backend, turn.options.limits.retries)

    @abstractmethod
    def feed(self, message: Any) -> None:
        """Take the next message. One that is unknown or malformed is ignored."""

    def feed_all(self, messages: Sequence[Any]) -> None:
        """Take several."""
        for message in messages:
            self.feed(message)

    def start(self, session_id: str) -> None:
        """The agent has taken the prompt, and the session could be resumed from here."""
        if self.session_id is None:
            self.session_id = session_id
            self.events.append(Started(session_id))

    def call(
        self, id: str, name: str, input: Mapping[str, Any], parent_id: str | None = None
    ) -> None:
        """A tool call has begun. Repeats are ignored."""
        if id not in self._seen_calls:
            self._seen_calls.add(id)
            self._open_calls[id] = parent_id
            self.events.append(ToolCall(id, name, input, parent_id=parent_id))

    def end_call(self, id: str, output: str, *, is_error: bool = False) -> None:
        """A tool call is over. Ignored unless it is open."""
        if id in self._open_calls:
            parent_id = self._open_calls.pop(id)
            self.events.append(ToolResult(id, output, is_error, parent_id=parent_id))
            if parent_id not in self._open_calls.values():
                self.announce_usage()

    def report_usage(self, total: Usage, parent_id: str | None = None) -> None:
        """Set the turn's total after a model response.

        CLIs differ on whether they count a response before or after its tools run, so the event
        always waits for the tools.
        """
        self.usage = total
        if parent_id not in self._open_calls.values():
            self.announce_usage()

    def announce_usage(self) -> None:
        """Emit the total, if it has changed."""
        if self.usage is not None and self.usage != self._announced:
            self._announced = self.usage
            self.events.append(UsageUpdate(self.usage))

    def retry(
        self,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        message_id: str | None = None,
        parent_id: str | None = None,
    ) -> None:
        """The CLI is about to repeat a request. Past the bound, this fails the turn instead."""
        self._attempt += 1
        error = describe_failure(self.tag, message, status=status, retry_after=retry_after)
        # One repeat lets the CLI refresh an expired token; more would not help.
        if self._attempt > (min(1, self._retries) if error.kind == "auth" else self._retries):
            self._finish(Err(error))
        else:
            self.events.append(
                Retrying(self._attempt, message, message_id=message_id, parent_id=parent_id)
            )

    def reset_retries(self) -> None:
        """A model request has completed, so the next failure starts a new count."""
        self._attempt = 0

    def succeed(self, output: str, structured: Any = None) -> None:
        """End the turn with its final answer."""
        self._finish(Ok(Reply(output, self.session_id, structured, self.usage, self.denials)))

    def fail(
        self,
        message: str,
        *,
        kind: FailureKind | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        """End the turn with a failure, classified by `status` or `message` unless `kind` is set."""
        error = describe_failure(
            self.tag, message, kind=kind, status=status, retry_after=retry_after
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
