"""What a loop is made of: its steps, the backends that they run on, its rule and its guards.

A step takes the cycle so far and gives the next state, or raises `Halt`.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import msgspec
import trio

from .._conversation.backend import Backend
from .._conversation.options import TurnOptions, optional_count, parse_options
from .._conversation.sharing import sharing
from .._flows.meter import optional_bound
from .._flows.results import as_result, call_or_halt, or_halt
from .._values.ambient import StrPath, ambient_options, resolve_directory
from .._values.errors import AnyError, Err, Result
from .._values.outcomes import Success, Usage
from .._values.sandbox import Sandbox
from .rules import Rule

T = TypeVar("T")
S_co = TypeVar("S_co", covariant=True)


@attrs.frozen
class Cycle(Generic[S_co]):
    """A loop at one moment.

    A prompt function gets one as its step starts, and `on_cycle` gets one once a finished cycle has
    been measured.
    """

    state: S_co
    """The state as the latest step left it."""
    iteration: int
    """The number of the cycle. It counts from 1, and carries on over reruns."""
    feedback: str
    """What the latest measure had to say, such as the output of failing gates."""
    remaining: float
    """How much work the latest measure found to be left."""
    usage: Usage
    """What the loop's agents have used so far."""


class FunctionStep(msgspec.Struct, frozen=True):
    """A function of the state, added by `Loop.step`."""

    name: str
    fn: Callable[[Any], object]

    @property
    def inputs(self) -> tuple[object, ...]:
        return (self.fn,)

    async def take(self, cycle: Cycle[Any]) -> Any:
        try:
            return _next_state(await call_or_halt(self.fn, cycle.state), cycle)
        except Exception as error:
            error.add_note(f"in the step {self.name!r} of cycle {cycle.iteration}")
            raise


class AgentStep(msgspec.Struct, frozen=True):
    """One run of an agent, added by `Loop.reason`."""

    backend: Backend
    prompt: str | Callable[[Cycle[Any]], object]
    schema: Any
    fold: Callable[[Any, Any], object] | None
    options: Mapping[str, Any]

    @property
    def inputs(self) -> tuple[object, ...]:
        run = functools.partial(Backend.run, self.backend, schema=self.schema, **self.options)
        return run, self.prompt, self.fold

    @property
    def given(self) -> Mapping[str, Any]:
        """The step's options, over its backend's."""
        return {**self.backend._usual_given, **parse_options(self.options, TurnOptions)}

    @property
    def cwd(self) -> StrPath | None:
        """Where the agent works, if not in the flow's directory."""
        return self.given.get("cwd")

    async def take(self, cycle: Cycle[Any]) -> Any:
        prompt = await self._prompt_for(cycle)
        outcome = await Backend.run(self.backend, prompt, schema=self.schema, **self.options)
        success: Success[Any] = or_halt(outcome)
        if self.fold is None:
            return cycle.state
        return _next_state(await call_or_halt(self.fold, cycle.state, success.result), cycle)

    async def _prompt_for(self, cycle: Cycle[Any]) -> Any:
        if not isinstance(self.prompt, str):
            return await call_or_halt(self.prompt, cycle)
        return f"{self.prompt}\n\n{cycle.feedback}" if cycle.feedback else self.prompt


def _next_state(answer: object, cycle: Cycle[Any]) -> object:
    done_for_its_effect = isinstance(answer, Success | None)
    return cycle.state if done_for_its_effect else answer


@attrs.frozen
class LoopPlan:
    """All that a `Loop` has been told."""

    name: str
    state_type: Any = None
    steps: tuple[FunctionStep | AgentStep, ...] = ()
    rule: Rule | None = None
    max_iterations: int | None = attrs.field(default=None, validator=optional_count)
    wall_clock: float | None = attrs.field(default=None, validator=optional_bound)
    token_budget: int | None = attrs.field(default=None, validator=optional_bound)

    @property
    def inputs(self) -> tuple[object, ...]:
        """What makes it other work. The rule does not, since it is asked anew on every run."""
        return tuple(part for step in self.steps for part in step.inputs)

    @property
    def agent_steps(self) -> list[AgentStep]:
        return [step for step in self.steps if isinstance(step, AgentStep)]

    @property
    def sandbox_of_gates(self) -> Sandbox | bool:
        """That of the first agent that can write, since gates run what it wrote."""
        of_each = (step.given for step in self.agent_steps)
        writers = (given for given in of_each if given.get("access") != "read-only")
        given = {**ambient_options(), **next(writers, {})}
        sandbox = given.get("sandbox", Sandbox())
        if not sandbox or given.get("access") == "full":
            return False
        return _with_paths_from(resolve_directory(given.get("cwd")), sandbox)


def _with_paths_from(cwd: Path, sandbox: Sandbox) -> Sandbox:
    """The agent's sandbox, for gates, which run in the flow's directory wherever it works."""

    def placed(paths: Iterable[str]) -> list[StrPath]:
        return [path if path.startswith("~") else cwd / path for path in paths]

    own = [cwd.resolve()] if cwd != resolve_directory() else []  # `write` refuses a link
    return attrs.evolve(sandbox, write=[*placed(sandbox.write), *own], hide=placed(sandbox.hide))


def cwd_of(backend: Backend) -> StrPath | None:
    """The directory that a backend was made with, if any."""
    return backend._usual_given.get("cwd")


async def with_warm(
    backends: Iterable[Backend], work: Callable[[], Awaitable[T]]
) -> Result[T, AnyError]:
    """Keep the backends warm while `work` runs. It is an `Err` if that halts, or closing fails."""
    # They are told apart by identity: a user's backend may be a dataclass, and so have no hash.
    kept = list({id(backend): backend for backend in backends}.values())
    for backend in kept:
        backend._source.check_open()
    await trio.lowlevel.checkpoint()
    async with sharing(kept) as commons:
        result = await as_result(work())
    return result if commons.failure is None else Err(commons.failure)
