"""What a server keeps for one conversation, from its first turn until it is released."""

from __future__ import annotations

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import attrs

from ...adapter import (
    Bounds,
    Confinement,
    Notice,
    RunOptions,
    Turn,
    notice_of_left_out,
    open_confinement,
)
from .project import Project


@attrs.define
class Tenant:
    """One conversation on a server."""

    run_id: str | None = None
    """The run that holds it."""
    announced: bool = False
    """Whether a `Started` event has named it, so that the runtime will release it."""
    may_have_children: bool = False
    """Whether a command may have run. If none has, the process table need not be read."""
    _told: set[str] = attrs.Factory(set)
    _confinement: Confinement | None = None
    _stack: AsyncExitStack = attrs.Factory(AsyncExitStack)

    @property
    def shell(self) -> Path:
        """What holds its commands to the bounds that `confine` last gave."""
        assert self._confinement is not None
        return self._confinement.shell

    async def confine(self, options: RunOptions) -> Bounds:
        """Set the bounds for a turn. The first makes its own shell and temp folder."""
        if self._confinement is None:
            self._confinement = await self._stack.enter_async_context(open_confinement(options))
        return await self._confinement.enforce(options)

    def tell_once(
        self, turn: Turn[Any], project: Project, turned_off: list[str], dead_servers: dict[str, str]
    ) -> None:
        """Name what it works without: parts of the project, the user's settings and MCP servers."""
        names = [*project.left_out, *(f"what `{setting}` would run" for setting in turned_off)]
        notices = {"": notice_of_left_out(names)} if names else {}
        for name, reason in dead_servers.items():
            notices[name] = Notice(f"the MCP server {name} did not start: {reason}")
        for subject, notice in notices.items():
            if subject not in self._told:
                self._told.add(subject)
                turn.emit(notice)

    async def aclose(self) -> None:
        """Remove its folder, even if the task has been cancelled."""
        await self._stack.aclose()
