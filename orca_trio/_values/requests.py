"""What an agent may ask of a person, and the answers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs


def _labels(options: Iterable[str]) -> tuple[str, ...]:
    return tuple(options)


@attrs.frozen
class ApprovalRequest:
    """The agent wants to run a command or make an edit. `on_approval` answers it."""

    tool: str
    """The tool's name, as the CLI has it."""
    input: Mapping[str, Any]
    """Its arguments. A shell command is under `"command"` on every backend."""


@attrs.frozen
class Allow:
    """Let the call go ahead."""


@attrs.frozen
class Deny:
    """Refuse the call. The agent is told the reason and carries on, and `denials` lists it."""

    reason: str = "denied by the user"


@attrs.frozen
class Question:
    """The agent asks something. `options` are suggestions; any text is an answer."""

    text: str
    options: tuple[str, ...] = attrs.field(default=(), converter=_labels)


@attrs.frozen
class Denial:
    """A tool call that was refused, by the CLI or by us."""

    tool: str
    reason: str


ApprovalHandler: TypeAlias = Callable[[ApprovalRequest], Awaitable[Allow | Deny]]
"""What `interactive` takes as `on_approval`."""
QuestionHandler: TypeAlias = Callable[[Question], Awaitable[str]]
"""What `interactive` takes as `on_question`."""
