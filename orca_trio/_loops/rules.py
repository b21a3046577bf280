"""Stop rules: each says how much is left to do, and what the next prompt should know."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import attrs
import msgspec
import trio

from .._conversation.options import Options, parse_options
from .._flows.results import call_or_halt, or_halt
from .._sandbox.bounds import ADVICE, seems_refused
from .._values.ambient import StrPath, with_options
from .._values.arguments import require_count, require_positive, string_list
from .._values.errors import AnyError, CommandFailed, Err
from .._values.sandbox import Sandbox
from .._workspace import command
from .._workspace.commands import DEFAULT_TIMEOUT
from .protection import Protection, protected_paths

# How much of each stream of a failing gate goes into the feedback. The start has a compiler's first
# error, and the end a test runner's summary.
_KEPT_START, _KEPT_END = 4_000, 12_000

_DEFAULT_CEILING = 10


class Rule(ABC):
    """A stop rule for `Loop.until`, as `times` and `until_gates_green` give.

    The type is opaque: use it in annotations, and do not subclass it. For a rule of your own, pass
    `until` a function of the state. A rule holds no state, so loops can share one.

    Example:
        def tests_pass(folder: str) -> Rule:
            return until_gates_green(["pytest", "-q", folder])
    """

    @property
    def _ceiling(self) -> int:
        """`max_iterations`, unless that is set."""
        return _DEFAULT_CEILING

    def _beside(self, sandbox: Sandbox | bool) -> Rule:
        """The rule for a loop whose agent has this sandbox."""
        return self

    async def _begin(self, afresh: bool) -> Rule:
        """The rule for one run of a loop. `afresh` is false if that carries on with saved work."""
        return self

    @abstractmethod
    async def _read(self, state: Any, iterations: int) -> Reading:
        """Measure a loop that has finished this many cycles. May raise `Halt`."""


def times(count: int) -> Rule:
    """Make a stop rule that converges after a number of cycles.

    Args:
        count: How many cycles, those of earlier runs with the loop's store included. It is then
            also the default for `max_iterations`.

    Raises:
        ValueError: If `count` is not above zero.

    Example:
        await loop("polish").reason(agent, "Improve one docstring.").until(times(3)).run()
    """
    require_count("count", count)
    return _Times(count)


def until_gates_green(
    *commands: Sequence[StrPath],
    protect: Iterable[StrPath] = (),
    timeout: float = DEFAULT_TIMEOUT,
    env: Mapping[str, str | None] | None = None,
    sandbox: Sandbox | bool | None = None,
) -> Rule:
    """Make a stop rule that converges when every command, or gate, exits with 0.

    The gates run one after another in the flow's directory, before the first cycle and after each
    one. The output of those that fail or time out is the feedback, cut to the first 4,000 and the
    last 12,000 characters of each stream. One that cannot start ends the loop with an `Err` of
    `CommandFailed`.

    Gates run what the agent wrote, so they are confined like it, and get no secret variables.

    Args:
        *commands: Each is a program and its arguments, as a list. There is no shell.
        protect: Files, folders and globs, from the flow's directory. While any differs from how
            the loop found it, committed or not, the rule is not met, and the agent is told so. A
            glob without a slash, such as `test_*.py`, matches at any depth. Files that git ignores,
            by rules that were there at the start, count only if they are named. With a store, the
            start outlasts a kill.
        timeout: The seconds that each gate may take.
        env: Variables to lay over the flow's and the host's. One that looks like a secret must
            also be named in `Sandbox.pass_env`.
        sandbox: By default that of the loop's first agent that can write, else the flow's, else
            `Sandbox()`. False runs them unconfined.

    Raises:
        TypeError: If a command or `protect` is one string and not a list.
        ValueError: If there is no command, one is empty, or `timeout` is not above zero.

    Example:
        green = until_gates_green(["ruff", "check"], ["pytest", "-q"], protect=["tests"])
        await loop("fix").reason(agent, "Make the checks pass.").until(green).run()
    """
    if not commands:
        raise ValueError("until_gates_green needs at least one command")
    options = parse_options({"env": env, "sandbox": sandbox}, Options)
    return _GatesGreen(Gates(commands, timeout, options, protect))


class Reading(msgspec.Struct, frozen=True):
    """How much is left: done at 0 or below, and `math.inf` if no further cycle can help."""

    remaining: float
    feedback: str = ""

    @classmethod
    def of_problems(cls, reports: Sequence[str]) -> Reading:
        """One unit of work for each report, all of which the next prompt gets."""
        return cls(len(reports), "\n\n".join(reports))


class Measure(Rule):
    """A user's function of the state."""

    def __init__(self, fn: Callable[[Any], object]) -> None:
        self._fn = fn

    async def _read(self, state: Any, iterations: int) -> Reading:
        return _reading(await call_or_halt(self._fn, state))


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
        self._count = count

    @property
    def _ceiling(self) -> int:
        return self._count

    async def _read(self, state: Any, iterations: int) -> Reading:
        return Reading(self._count - iterations)


class _GatesGreen(Rule):
    def __init__(self, gates: Gates) -> None:
        self._gates = gates

    def _beside(self, sandbox: Sandbox | bool) -> Rule:
        return _GatesGreen(self._gates.beside(sandbox))

    async def _begin(self, afresh: bool) -> Rule:
        return _GatesGreen(await self._gates.begun(afresh))

    async def _read(self, state: Any, iterations: int) -> Reading:
        if not (failures := await self._gates.failures()):
            await self._gates.note_converged()
        return Reading.of_problems(failures)


def _command_lines(commands: Iterable[Sequence[StrPath]]) -> list[list[str]]:
    lines = [string_list("each gate", argv) for argv in commands]
    if not all(lines):
        raise ValueError("each gate must name a program")
    return lines


@attrs.frozen
class Gates:
    """Commands that must all pass. They run one at a time, since they share a working tree."""

    _commands: list[list[str]] = attrs.field(converter=_command_lines)
    _timeout: float
    _options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """Their own `env` and `sandbox`, parsed."""
    protect: tuple[str, ...] = attrs.field(default=(), converter=protected_paths)
    _protection: Protection | None = None

    def __attrs_post_init__(self) -> None:
        require_positive("timeout", self._timeout)

    def beside(self, sandbox: Sandbox | bool) -> Gates:
        """The same gates in an agent's sandbox, unless they have their own."""
        return attrs.evolve(self, options={"sandbox": sandbox, **self._options})

    async def begun(self, afresh: bool) -> Gates:
        """The same gates for one run of a loop, over which they watch the protected paths."""
        protection = await Protection.begin(self.protect, afresh) if self.protect else None
        return attrs.evolve(self, protection=protection)

    async def failures(self) -> list[str]:
        """A report on each gate that fails, and on protected paths. Halts if a gate cannot run."""
        reports = await self._run()
        return reports if self._protection is None else await self._protection.add_to(reports)

    async def note_converged(self) -> None:
        """Say that the loop is done, so that later changes to protected paths are not its own."""
        if self._protection is not None:
            await self._protection.end()

    async def _run(self) -> list[str]:
        reports = []
        for argv in self._commands:
            deadline = trio.current_time() + self._timeout
            # Not as arguments, which a user's fake of `command()` need not take.
            with with_options(self._options):
                result = await command().run(argv, timeout=self._timeout)
            if isinstance(result, Err) and _is_the_agents_to_fix(error := result.err(), deadline):
                reports.append(_report(error, confined=bool(self._options["sandbox"])))
            else:
                or_halt(result)
        return reports


def _is_the_agents_to_fix(error: AnyError, deadline: float) -> TypeGuard[CommandFailed]:
    # An agent can fix a test that fails or hangs, but not a program that cannot be started.
    if not isinstance(error, CommandFailed):
        return False
    return error.exit_code is not None or trio.current_time() >= deadline


def _report(failure: CommandFailed, *, confined: bool) -> str:
    ending = "timed out" if failure.exit_code is None else f"exited with {failure.exit_code}"
    streams = (_shortened(text.strip()) for text in (failure.stdout, failure.stderr))
    refused = confined and any(map(seems_refused, (failure.stdout, failure.stderr)))
    advice = [f"Note: {ADVICE}."] if refused else []
    return "\n".join([f"`{failure.command}` {ending}", *filter(None, streams), *advice])


def _shortened(text: str) -> str:
    if (cut := len(text) - _KEPT_START - _KEPT_END) <= 0:
        return text
    return f"{text[:_KEPT_START]}\n[{cut} characters cut]\n{text[-_KEPT_END:]}"
