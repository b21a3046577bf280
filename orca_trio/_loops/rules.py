"""Stop rules: each says how much is left to do, and what the next prompt should know."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import trio

from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_count, require_positive, string_list
from .._values.errors import AnyError, CommandFailed, Err, Ok, Result
from .._values.shapes import encode_json
from .._workspace import Git, command, git
from .._workspace.commands import DEFAULT_TIMEOUT
from .steps import Halt, call

# Of each stream. The start has a compiler's first error, and the end a test runner's summary.
_KEPT_START, _KEPT_END = 4_000, 12_000

_DEFAULT_CEILING = 10

PATIENCE = 3


class Gates:
    """They run one at a time, since they share a working tree."""

    def __init__(self, commands: Iterable[Sequence[StrPath]], timeout: float) -> None:
        self._commands = [string_list("each gate", argv) for argv in commands]
        if not all(self._commands):
            raise ValueError("each gate must name a program")
        require_positive("timeout", timeout)
        self._timeout = timeout

    async def failures(self) -> Result[list[str], AnyError]:
        """A report on each that fails, or an `Err` if one could not be run at all."""
        reports = []
        for argv in self._commands:
            deadline = trio.current_time() + self._timeout
            result = await command().run(argv, timeout=self._timeout)
            if isinstance(result, Err):
                if not _is_the_agents_to_fix(result.err_value, deadline):
                    return result
                reports.append(_report(result.err_value))
        return Ok(reports)


def _is_the_agents_to_fix(error: AnyError, deadline: float) -> bool:
    # A test that hangs is. A missing program is not.
    if not isinstance(error, CommandFailed):
        return False
    return error.exit_code is not None or trio.current_time() >= deadline


def _report(failure: CommandFailed) -> str:
    ending = "timed out" if failure.exit_code is None else f"exited with {failure.exit_code}"
    streams = (_shortened(text.strip()) for text in (failure.stdout, failure.stderr))
    return "\n".join([f"`{failure.command}` {ending}", *filter(None, streams)])


def _shortened(text: str) -> str:
    if (cut := len(text) - _KEPT_START - _KEPT_END) <= 0:
        return text
    return f"{text[:_KEPT_START]}\n[{cut} characters cut]\n{text[-_KEPT_END:]}"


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


class StuckDetector:
    """Stuck is `PATIENCE` cycles in a row that keep the state and measure, and end on one tree."""

    def __init__(self, directories: Iterable[StrPath | None]) -> None:
        self._directories = {None, *directories}
        self._position: object = None
        self._files: list[str] | None = None
        self._idle_cycles = 0

    async def is_stuck(self, state: object, remaining: float) -> bool:
        """Call it before each cycle."""
        position = (remaining, _snapshot(state))
        moved, self._position = position != self._position, position
        # Git is asked only when all else stands still, so a loop that moves pays nothing for it.
        files = None if moved else await self._fingerprints()
        if files is None:
            self._idle_cycles = 0
        else:
            self._idle_cycles = self._idle_cycles + 1 if files == self._files else 1
        self._files = files
        return self._idle_cycles >= PATIENCE

    async def _fingerprints(self) -> list[str] | None:
        if not isinstance(git(), Git):  # a fake that has only the methods that its owner calls
            return None
        fingerprints = []
        # An override may have a directory of its own, beside the flow's.
        places = {git()._here().directory, *map(resolve_directory, self._directories)}
        for directory in sorted(places, key=str):
            fingerprint = await git(directory).fingerprint()
            if not isinstance(fingerprint, Ok):
                return None
            fingerprints.append(fingerprint.ok_value)
        return fingerprints


def _snapshot(state: object) -> object:
    # Not the state itself, which would equal itself after a step changed it in place.
    try:
        return encode_json(state)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return object()
