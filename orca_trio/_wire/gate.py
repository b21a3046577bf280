"""The one gate before a tool call, on every backend: first the bounds, and then the handler."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from .._conversation.turn import Turn
from .._sandbox.bounds import Bounds, real_paths
from .._tasks import in_thread
from .._values.events import Notice
from .._values.requests import Allow, ApprovalRequest, Deny
from .feed import Feed

_NEVER_ASKED_ABOUT = ("agent", "python")  # a subagent's own calls come here too
_MOST_NAMES = 12


async def judge(
    feed: Feed[Any],
    bounds: Bounds,
    name: str,
    input: Mapping[str, Any],
    call_id: str | None = None,
    *,
    searches: bool = True,
    server: str | None = None,
) -> Allow | Deny:
    """Decide whether a tool call may run. Each refusal is added to the result's `denials`.

    What the bounds forbid is refused. The rest is put to `on_approval`, if there is one, except for
    reads within `cwd`, the start of a subagent, and Python tools. The bounds do not apply to the
    run's own `mcp_servers`, which the caller chose, so those work in a read-only run too.

    Args:
        feed: The turn's. Its translator's `describe` says what the call does.
        bounds: From `Confinement.enforce`.
        name: The tool's name, as in its `ToolCall`.
        input: The very arguments that will run, after anything that may rewrite them.
        call_id: The `id` of its `ToolCall`.
        searches: False for a tool that only lists the names in a folder.
        server: For an MCP tool, the name of its server.
    """
    kind, command, paths = feed.translator.describe(name, input)
    request = ApprovalRequest(name, input, kind=kind, command=command, paths=paths, call_id=call_id)
    if server in feed.turn.options.mcp_servers:
        return await feed.turn.ask(request) if feed.turn.options.approvals else Allow()
    return await judge_request(feed.turn, bounds, request, searches=searches)


async def judge_request(
    turn: Turn[Any],
    bounds: Bounds,
    request: ApprovalRequest,
    *,
    searches: bool = True,
    on_disk: Callable[[Callable[[], Any]], Awaitable[Any]] = in_thread,
) -> Allow | Deny:
    """`judge`, for a call that is described already. `on_disk` runs each look at the disk."""
    cwd = turn.options.cwd
    paths = [str(cwd / path) for path in request.paths]
    if any("\0" in path for path in paths):
        return turn.refuse(request, "a path holds a NUL character")

    async def refusal() -> str | None:
        if not paths:
            return bounds.refusal(request.kind, paths)
        reason: str | None = await on_disk(
            lambda: bounds.refusal(request.kind, paths, searches=searches)
        )
        return reason

    if reason := await refusal():
        return turn.refuse(request, reason)
    if not turn.options.approvals or request.kind in _NEVER_ASKED_ABOUT:
        return Allow()
    reached = await on_disk(lambda: _reached_by(paths, cwd)) if paths else ()
    if request.kind == "read" and all(path.is_relative_to(cwd) for path in reached):
        return Allow()
    decision = await turn.ask(attrs.evolve(request, paths=reached))
    # A command may have moved a link while the handler was thinking.
    if isinstance(decision, Allow) and paths and (reason := await refusal()):
        return turn.refuse(request, reason)
    return decision


async def follow_links(paths: Sequence[str], cwd: Path) -> tuple[Path, ...]:
    """Where paths lead, for an `ApprovalRequest`, so that no link gets past a policy.

    `judge` does this itself. Call it if you use `Turn.ask` directly.

    Args:
        paths: Absolute, or relative to `cwd`. They need not exist.
        cwd: The run's. What lies within it keeps this spelling, which a policy compares with.
    """
    return await in_thread(_reached_by, paths, cwd) if paths else ()


def notice_of_left_out(names: Iterable[str]) -> Notice:
    """The one `Notice` that says what was not loaded from a project that is not trusted.

    Args:
        names: Its files or settings, such as `".mcp.json"`.
    """
    listed = list(dict.fromkeys(names))
    more = f" and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else ""
    shown = ", ".join(listed[:_MOST_NAMES]) + more
    return Notice(f"left out of the project's configuration: {shown}; trust_project=True loads it")


def _reached_by(paths: Iterable[str], cwd: Path) -> tuple[Path, ...]:
    real_cwd = os.path.realpath(cwd)
    found = (Path(real) for path in paths for real in sorted(real_paths(str(cwd / path))))
    return tuple(
        dict.fromkeys(
            cwd / real.relative_to(real_cwd) if real.is_relative_to(real_cwd) else real
            for real in found
        )
    )
