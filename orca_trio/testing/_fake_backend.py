"""A backend that acts out a script, on the real runtime and with no agent."""

from __future__ import annotations

import inspect
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias, Unpack

import attrs

from .._conversation.backend import Backend
from .._conversation.options import ADAPTER_OPTIONS, Options, RunOptions
from .._conversation.turn import Turn
from .._values.errors import AnyError, BackendFailed
from .._values.events import (
    Started,
)
from .._values.outcomes import Reply
from .._values.results import Ok, Result
from .._values.usage import Usage
from .._wire.failures import describe_failure
from ._performance import Item, Performance

__all__ = ["FakeBackend", "FakeCall"]


@attrs.frozen
class FakeCall:
    """One turn that a `FakeBackend` was given."""

    prompt: str
    options: RunOptions
    session_id: str
    history: tuple[str, ...]
    """The earlier prompts of this session, oldest first."""


_Script: TypeAlias = Item | Sequence[Item]
_Reply: TypeAlias = _Script | Callable[[FakeCall], _Script | Awaitable[_Script]]

_USAGE = Usage(input=100, output=10, cost_usd=0.001)


class FakeBackend(Backend):
    """Serves one reply to each turn, in order, and records every turn in `calls`.

    A reply is the answer as a string, an error value, a step, a list of these and of raw events,
    or a function from the `FakeCall` to any of those. A function in last place goes on serving.
    """

    supports = ADAPTER_OPTIONS

    def __init__(
        self, *replies: _Reply, usage: Usage = _USAGE, tag: str = "fake", **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.tag = tag
        self.usage = usage
        self.calls: list[FakeCall] = []
        self._replies = deque(reply if callable(reply) else _items(reply) for reply in replies)
        self._sessions: dict[str, _Context] = {}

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
        # Having a transport at all is what makes a session refuse a turn that changes its options.
        if not options.cwd.is_dir():
            message = f"cannot work in the directory {str(options.cwd)!r}: there is none"
            raise BackendFailed(self.tag, message, "launch")
        yield

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        context = self._context_for(turn.options)
        call = FakeCall(turn.prompt, turn.options, context.id, tuple(context.prompts))
        self.calls.append(call)
        context.prompts.append(turn.prompt)
        # A schema's repair turn is the runtime's idea. Unless the script foresaw it, the agent
        # stands by its answer, so that the run fails for that and not for a lack of replies.
        unforeseen_repair = context.run is turn.signal and not self._replies
        reply = context.answer if unforeseen_repair else self._next_reply()
        turn.emit(Started(context.id))
        script = reply(call) if callable(reply) else reply
        items = _items(await script if inspect.isawaitable(script) else script)
        result = await Performance(self.tag, turn, self.usage).play(items)
        if isinstance(result, Ok):
            context.run, context.answer = turn.signal, result.ok_value.output
        return result

    def _context_for(self, options: RunOptions) -> _Context:
        earlier = self._sessions.get(options.resume or "")
        if options.resume is not None and earlier is None:
            message = f"there is no session {options.resume!r}"
            raise describe_failure(self.tag, message, kind="session_not_found")
        if earlier is not None and not options.fork:
            return earlier
        context = _Context(f"fake-{secrets.token_hex(4)}", list(earlier.prompts if earlier else ()))
        self._sessions[context.id] = context
        return context

    def _next_reply(self) -> _Reply:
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
class _Context:
    id: str
    prompts: list[str]
    run: object = None
    answer: str = ""


def _items(script: object) -> list[Item]:
    items: list[Any] = list(script) if isinstance(script, list | tuple) else [script]
    for item in items:
        if not isinstance(item, Item):
            raise TypeError(f"expected text, a step, an event or an error value, not {item!r:.200}")
    return items
