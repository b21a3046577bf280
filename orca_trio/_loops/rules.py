"""Stop rules: each says how much is left to do, and what the next prompt should know."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from .._tools.execution import DEFAULT_TIMEOUT
from .._values.ambient import StrPath
from .._values.arguments import require_count
from .._values.results import Ok
from .calls import Halt, call
from .gates import Gates

_DEFAULT_CEILING = 10


class Reading(msgspec.Struct, frozen=True):
    """Done at 0 or below; `math.inf` means that no further cycle can help."""

    remaining: float
    feedback: str = ""


class Rule(ABC):
    """What `until` holds."""

    @property
    def ceiling(self) -> int:
        """`max_iterations`, unless that is set."""
        return _DEFAULT_CEILING

    @abstractmethod
    async def read(self, state: Any, iterations: int) -> Ok[Reading] | Halt:
        """Measure a loop that has finished this many cycles."""


class Measure(Rule):
    """A user's function of the state."""

    def __init__(self, fn: Callable[[Any], object]) -> None:
        self.fn = fn

    async def read(self, state: Any, iterations: int) -> Ok[Reading] | Halt:
        answer = await call(self.fn, state)
        return Ok(_reading(answer.ok_value)) if isinstance(answer, Ok) else answer


def _reading(answer: Any) -> Reading:
    remaining, feedback = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
    # A predicate's True would count as "one left", the opposite of what its author meant.
    is_number = isinstance(remaining, int | float) and not isinstance(remaining, bool)
    if not (is_number and isinstance(feedback, str)):
        raise TypeError(
            "a measure returns how much is left (0 when done), or that and a feedback string,"
            f" not {answer!r:.200}"
        )
    if math.isnan(remaining):
        raise ValueError("a measure must not return NaN")
    return Reading(remaining, feedback)


class _Times(Rule):
    def __init__(self, count: int) -> None:
        self.count = count

    @property
    def ceiling(self) -> int:
        return self.count

    async def read(self, state: Any, iterations: int) -> Ok[Reading] | Halt:
        return Ok(Reading(self.count - iterations))


class _GatesGreen(Rule):
    def __init__(self, gates: Gates) -> None:
        self.gates = gates

    async def read(self, state: Any, iterations: int) -> Ok[Reading] | Halt:
        return (await self.gates.failures()).map(reading_of_failures)


def reading_of_failures(reports: Sequence[str]) -> Reading:
    """One unit of work for each report, all of which the next prompt gets."""
    return Reading(len(reports), "\n\n".join(reports))


def times(count: int) -> Rule:
    """Converge after `count` cycles, which is then also the default `max_iterations`."""
    require_count("count", count)
    return _Times(count)


def until_gates_green(*commands: Sequence[StrPath], timeout: float = DEFAULT_TIMEOUT) -> Rule:
    """Converge when every command, an argv, exits with 0 within `timeout` seconds.

    The output of those that fail is the feedback. One that cannot start ends the loop as `Err`.
    """
    if not commands:
        raise ValueError("until_gates_green needs at least one command")
    return _GatesGreen(Gates(commands, timeout))
