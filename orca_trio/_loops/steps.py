"""The parts of a cycle. Each takes the cycle so far, and gives the next state."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import msgspec

from .._conversation.backend import Backend
from .._conversation.records import StopReason
from .._flows.verdicts import Attempt
from .._values.ambient import StrPath
from .._values.errors import AnyError, Err, Ok, Result
from .._values.outcomes import Cancelled, Failed, Success, Usage

T = TypeVar("T")

S_co = TypeVar("S_co", covariant=True)


Halt: TypeAlias = Err[AnyError] | Cancelled
"""What ends a loop in the middle of a cycle."""

Fallible: TypeAlias = T | Result[T, AnyError] | Failed | Cancelled
Eventually: TypeAlias = Awaitable[T] | T


async def call(fn: Callable[..., object], *args: object) -> Ok[Any] | Halt:
    """What `fn` gives, in one form."""
    value = fn(*args)
    if inspect.isawaitable(value):
        value = await value
    if isinstance(value, Failed):
        return Err(value.error)
    return value if isinstance(value, Ok | Err | Cancelled) else Ok(value)


@attrs.frozen
class Cycle(Generic[S_co]):
    """A loop at one moment: as a cycle starts, for a prompt, or as it ends, for `on_cycle`."""

    state: S_co
    iteration: int
    """Counts from 1, and carries on over reruns."""
    feedback: str
    """What the latest measure had to say, such as the output of failing gates."""
    remaining: float
    """The latest measure."""
    usage: Usage


@attrs.frozen
class LoopOutcome(Attempt, Generic[S_co]):
    """How a loop stopped. `state` and `iterations` are those of its finished cycles."""

    state: S_co
    stop_reason: StopReason
    iterations: int
    usage: Usage
    feedback: str = attrs.field(default="", kw_only=True, eq=False)
    """What the latest measure had to say."""

    @property
    def converged(self) -> bool:
        """Whether it reached its goal. An `Ok` alone does not say so."""
        return self.stop_reason == "converged"


class Step(msgspec.Struct, frozen=True):
    """A function of the state."""

    name: str
    fn: Callable[[Any], object]

    async def take(self, cycle: Cycle[Any]) -> Ok[Any] | Halt:
        try:
            return _next_state(await call(self.fn, cycle.state), cycle)
        except Exception as error:
            error.add_note(f"in the step {self.name!r} of cycle {cycle.iteration}")
            raise


class Reason(msgspec.Struct, frozen=True):
    """One run of an agent, in a fresh context unless its backend is a session."""

    backend: Backend
    prompt: str | Callable[[Cycle[Any]], object]
    schema: Any
    fold: Callable[[Any, Any], object] | None
    options: Mapping[str, Any]

    @property
    def cwd(self) -> StrPath | None:
        """Where the agent works, if not in the flow's directory."""
        return self.options.get("cwd") or cwd_of(self.backend)

    async def take(self, cycle: Cycle[Any]) -> Ok[Any] | Halt:
        prompt = await self._prompt_for(cycle)
        if not isinstance(prompt, Ok):
            return prompt
        outcome = await self.backend.run(prompt.ok_value, schema=self.schema, **self.options)
        if isinstance(outcome, Cancelled):
            return outcome
        if isinstance(outcome, Failed):
            return Err(outcome.error)
        if self.fold is None:
            return Ok(cycle.state)
        return _next_state(await call(self.fold, cycle.state, outcome.result), cycle)

    async def _prompt_for(self, cycle: Cycle[Any]) -> Ok[Any] | Halt:
        if not isinstance(self.prompt, str):
            return await call(self.prompt, cycle)
        return Ok(f"{self.prompt}\n\n{cycle.feedback}" if cycle.feedback else self.prompt)


def cwd_of(backend: Backend) -> StrPath | None:
    """The directory that a backend was made with, if any."""
    return backend._given.get("cwd")


def _next_state(answer: Ok[Any] | Halt, cycle: Cycle[Any]) -> Ok[Any] | Halt:
    done_for_its_effect = isinstance(answer, Ok) and isinstance(answer.ok_value, Success | None)
    return Ok(cycle.state) if done_for_its_effect else answer
