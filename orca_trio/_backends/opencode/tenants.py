"""What a server keeps for one conversation, from its first turn until it is released."""

from __future__ import annotations

from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import attrs

from ...adapter import (
    Bounds,
    Confinement,
    Feed,
    OrcaError,
    RunOptions,
    Turn,
    notice_of_left_out,
    open_confinement,
)
from .instances import Instance
from .project import Project
from .tools import failed_mcp_servers


@attrs.define
class Tenant:
    """One conversation on a server."""

    run_id: str | None = None
    """The run that holds it."""
    announced: bool = False
    """Whether a `Started` event has named it, so that the runtime will release it."""
    may_have_children: bool = False
    """Whether a command may have run. If none has, the process table need not be read."""
    _told_of_left_out: bool = False
    _told_of_servers: set[str] = attrs.Factory(set)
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

    def tell_once_of_left_out(self, turn: Turn[Any], project: Project, settings: list[str]) -> None:
        """Name what was not loaded from the project, and the user's settings that are off."""
        names = [*project.left_out, *(f"what `{setting}` would run" for setting in settings)]
        if names and not self._told_of_left_out:
            self._told_of_left_out = True
            turn.emit(notice_of_left_out(names))

    async def tell_once_of_dead_servers(self, feed: Feed[Any], instance: Instance) -> None:
        """Name the MCP servers that did not start. A slow one takes a while, so run it aside."""
        with suppress(OrcaError):  # the turn hears by itself if OpenCode is lost
            for name, reason in (await failed_mcp_servers(instance)).items():
                if name not in self._told_of_servers:
                    self._told_of_servers.add(name)
                    feed.notice(f"the MCP server {name} did not start: {reason}")

    async def aclose(self) -> None:
        """Remove its folder, even if the task has been cancelled."""
        await self._stack.aclose()
