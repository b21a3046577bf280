"""What a backend under test is asked to act out, and how a check says that a rule is broken."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, TypeAlias, get_args

import attrs

from ..._conversation.backend import Backend
from .._steps import CallTool, HttpError, Say, Shell, Stall, Step

ScenarioKind: TypeAlias = Literal["answer", "tool", "fail", "stall"]
KINDS: tuple[ScenarioKind, ...] = get_args(ScenarioKind)


@attrs.frozen
class Scenario:
    """What the agent does in every fresh conversation, whatever the prompt.

    `check_backend` and `backend_machine` give one to `make_backend`. Its `kind` is one of these:

    - `answer`: it streams `text`, which is its answer.
    - `tool`: it calls a tool, gets the result, and then answers with `text`.
    - `fail`: its model refuses the request.
    - `stall`: it streams `text`, and then nothing more until it is stopped.
    """

    kind: ScenarioKind = attrs.field(validator=attrs.validators.in_(KINDS))
    text: str = "Orcas hunt in pods,\nnaïve or not 🐋."
    """What the agent says. It has a line break and wide characters, to show careless decoding."""
    command: str | None = None
    """For `tool`: a shell command to run, if the agent has a shell. None where no process may."""

    @property
    def steps(self) -> tuple[Step, ...]:
        """The scenario as a script, for `ScriptedModel`, `FakeBackend` or `FakeClaude`."""
        tool = CallTool("look_around") if self.command is None else Shell(self.command)
        scripts: dict[ScenarioKind, tuple[Step, ...]] = {
            "answer": (Say(self.text),),
            "tool": (tool, Say(self.text)),
            "fail": (HttpError(400),),
            "stall": (Stall(self.text),),
        }
        return scripts[self.kind]


def with_processes(kind: ScenarioKind) -> Scenario:
    """The scenario for a backend that may start real processes."""
    return Scenario(kind, command="echo hello" if kind == "tool" else None)


MakeBackend: TypeAlias = Callable[[Scenario], AbstractAsyncContextManager[Backend]]


class Violation(AssertionError):
    """What went wrong, before it is known which rule was being checked."""


def require(condition: object, otherwise: str) -> None:
    """Like `assert`, but `python -O` does not remove it."""
    if not condition:
        raise Violation(otherwise)


def broken(rule: Callable[..., object], cause: BaseException, where: str = "") -> AssertionError:
    """The error for a rule, which is named by its function."""
    name = rule.__name__.replace("_", " ")
    how = str(cause) if isinstance(cause, Violation) else repr(cause)
    return AssertionError(f'the rule "{name}" is broken{where}: {how}')
