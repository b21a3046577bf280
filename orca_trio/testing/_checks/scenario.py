"""What a backend under test is asked to act out, and how a check says that a rule is broken."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractAsyncContextManager
from typing import ClassVar, Literal, TypeAlias, get_args

import attrs

from ..._conversation.backend import Backend
from .._steps import Ask, CallTool, HttpError, Say, Shell, Stall, Step

ScenarioKind: TypeAlias = Literal["answer", "tool", "fail", "stall"]
KINDS: tuple[ScenarioKind, ...] = get_args(ScenarioKind)
FurtherKind: TypeAlias = Literal[
    "cut_off", "throttled", "late_fail", "python_tool", "question", "unknown_session"
]
FURTHER_KINDS: tuple[FurtherKind, ...] = get_args(FurtherKind)

PYTHON_TOOL = "count_orcas"
QUESTION = "Which pod?"


@attrs.frozen
class Scenario:
    """What the agent does in every fresh conversation, whatever the prompt.

    `check_backend` and `backend_machine` give one to `make_backend`. Its `kind` is one of these:

    - `answer`: it streams `text`, which is its answer.
    - `tool`: it calls a tool, gets the result, and then answers with `text`.
    - `fail`: its model refuses the request.
    - `stall`: it streams `text`, and then nothing more until it is stopped.

    A factory gets these further kinds only if they are named in `check_backend`'s `scenarios`:

    - `cut_off`: it streams `text`, and its model then stops at the limit on output tokens.
    - `throttled`: its model refuses every request with HTTP 429.
    - `late_fail`: it calls a tool, in a response that costs tokens, and is then refused.
    - `python_tool`: it calls the run's tool `count_orcas` with `{"pod": "J"}`, and then answers.
    - `question`: it asks the user "Which pod?", and then answers.
    - `unknown_session`: as `answer`, and it refuses to resume a session that it did not begin.
    """

    FURTHER: ClassVar[tuple[str, ...]] = FURTHER_KINDS
    """All the further kinds."""

    kind: ScenarioKind | FurtherKind = attrs.field(
        validator=attrs.validators.in_((*KINDS, *FURTHER_KINDS))
    )
    text: str = "Orcas hunt in pods,\nnaïve or not 🐋."
    """What the agent says. It has a line break and wide characters, to show careless decoding."""
    command: str | None = None
    """For `tool`: a shell command to run, if the agent has a shell. None where no process may."""

    @property
    def steps(self) -> tuple[Step, ...]:
        """The scenario as a script, for `ScriptedModel`, `FakeBackend` or `FakeClaude`."""
        tool = CallTool("look_around") if self.command is None else Shell(self.command)
        scripts: dict[str, tuple[Step, ...]] = {
            "answer": (Say(self.text),),
            "tool": (tool, Say(self.text)),
            "fail": (HttpError(400),),
            "stall": (Stall(self.text),),
            "cut_off": (Say(self.text, truncated=True),),
            "throttled": (HttpError(429),),
            "late_fail": (tool, HttpError(400)),
            "python_tool": (CallTool(PYTHON_TOOL, {"pod": "J"}), Say(self.text)),
            "question": (Ask(QUESTION, ("J", "K")), Say(self.text)),
            "unknown_session": (Say(self.text),),
        }
        return scripts[self.kind]


def with_processes(kind: ScenarioKind | FurtherKind) -> Scenario:
    """The scenario for a backend that may start real processes."""
    return Scenario(kind, command="echo hello" if kind in ("tool", "late_fail") else None)


MakeBackend: TypeAlias = Callable[[Scenario], AbstractAsyncContextManager[Backend]]


def known_names(argument: str, names: Iterable[str], valid: Collection[str]) -> set[str]:
    """The names that an argument gives. Raises `ValueError` for one that is not valid."""
    given = {names} if isinstance(names, str) else set(names)
    if unknown := given.difference(valid):
        raise ValueError(f"{argument} names {min(unknown)!r}; there are: {', '.join(valid)}")
    return given


class Violation(AssertionError):
    """What went wrong, before it is known which rule was being checked."""


class Unchecked(Exception):
    """A rule cannot be tried on this backend, or proves nothing. The message says why."""


def require(condition: object, otherwise: str) -> None:
    """Like `assert`, but `python -O` does not remove it."""
    if not condition:
        raise Violation(otherwise)


def skip_unless(condition: object, otherwise: str) -> None:
    """Leave the rule unchecked, for this reason, unless the condition holds."""
    if not condition:
        raise Unchecked(otherwise)


def name_of(rule: Callable[..., object]) -> str:
    """A rule is named by its function."""
    return rule.__name__.replace("_", " ")


def broken(
    rule: Callable[..., object] | str, cause: BaseException, where: str = ""
) -> AssertionError:
    """The error for a rule, which is given as its function or its name."""
    name = rule if isinstance(rule, str) else name_of(rule)
    how = str(cause) if isinstance(cause, Violation) else repr(cause)
    return AssertionError(f'the rule "{name}" is broken{where}: {how}')
