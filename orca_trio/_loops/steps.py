"""The parts of a cycle. Each takes the cycle so far, and gives the next state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from .._conversation.backend import Backend
from .._values.ambient import StrPath
from .._values.outcomes import Cancelled, Failed, Success
from .._values.results import Err, Ok
from .calls import Halt, call
from .values import Cycle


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
