"""What an agent may ask of a person, and the answers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from .ambient import StrPath

ToolKind: TypeAlias = Literal["shell", "edit", "read", "web", "agent", "mcp", "python", "other"]
"""What a tool does, whatever its CLI calls it. `"agent"` starts or steers a subagent, `"mcp"` is a
tool of an MCP server, and `"python"` is one of the run's `tools`."""


def as_paths(paths: Iterable[StrPath]) -> tuple[Path, ...]:
    """Paths as a call or a request holds them."""
    return tuple(map(Path, paths))


def _labels(options: Iterable[str]) -> tuple[str, ...]:
    return tuple(options)


@attrs.frozen
class ApprovalRequest:
    """The agent wants to use a tool. `on_approval` answers it.

    `kind`, `command` and `paths` mean the same on every backend, so one policy serves them all.

    Example:
        def policy(request: ApprovalRequest) -> Allow | Deny:
            if request.kind == "shell" and "git push" in (request.command or ""):
                return Deny("leave the push to me")
            return Allow()
    """

    tool: str
    """The tool's name, as the CLI has it."""
    input: Mapping[str, Any]
    """Its arguments, as the CLI has them."""
    # Two requests compare equal without these, as two `ToolCall`s do.
    kind: ToolKind = attrs.field(default="other", kw_only=True, eq=False)
    """What the tool does."""
    command: str | None = attrs.field(default=None, kw_only=True, eq=False)
    """The shell line as the model wrote it, or None for any other kind."""
    paths: tuple[Path, ...] = attrs.field(default=(), kw_only=True, eq=False, converter=as_paths)
    """The absolute paths that it would read or change, with links followed. A shell has none."""
    call_id: str | None = attrs.field(default=None, kw_only=True, eq=False)
    """The `id` of its `ToolCall`, or None if the CLI does not tell."""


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


ApprovalHandler: TypeAlias = Callable[[ApprovalRequest], Awaitable[Allow | Deny] | Allow | Deny]
"""What `on_approval` takes: a function, plain or async. A plain one is called in a thread."""
QuestionHandler: TypeAlias = Callable[[Question], Awaitable[str]]
"""What `interactive` takes as `on_question`."""
