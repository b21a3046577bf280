"""Stops an agent that is still at work on a turn when the turn's run ends.

The commands that are running are listed, the agent is interrupted in its own protocol, and then
those commands are killed. An agent that does not obey in time is ended with its whole process.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import attrs
import trio

from .._conversation.deadlines import outlast
from .._process.child import Child
from .._process.descendants import Process
from .._tasks import open_plain_nursery
from .._values.errors import OrcaError
from .feed import Feed

_GRACE_SECONDS = 1.0
_SHARED_GRACE_SECONDS = 5.0  # giving up would fail the other conversations too


@attrs.define(eq=False)
class FollowedTurn:
    """What a process keeps for a turn, from `follow` until the turn's cleanup."""

    feed: Feed[Any]
    interrupt: Callable[[Feed[Any]], Awaitable[object]] | None
    mark: str | None
    began: float
    """By the process table's clock."""
    sent_before: int | None
    """How many bytes the process was sent before the prompt. None while it is being prepared."""
    overlapped: bool = False
    """Whether another run's turn has been followed at the same time."""
    decisions: set[trio.CancelScope] = attrs.Factory(set)

    async def stop_work(
        self,
        child: Child,
        *,
        alive: bool,
        is_shared: Callable[[], bool],
        give_up: Callable[[], None],
    ) -> None:
        """Return once the agent and this turn's commands have stopped.

        `give_up` is called just before the process is ended, if it comes to that.
        """
        stopped, commands = False, []
        try:
            if self.interrupt is not None and alive:
                # They are listed first, as an interrupt may cut what ties them to the agent.
                commands = await self._running_commands(child)
                stopped = await self._interrupt_in_time(is_shared)
        finally:
            if not stopped:
                give_up()
                await child.stop(eof_grace=0)  # noqa: ASYNC102  # cancellation only hurries it
        if stopped:
            # Agents report an interrupt as done once they have signalled their commands.
            with trio.CancelScope(shield=True):
                await child.kill_commands([*commands, *await self._running_commands(child)])

    async def _interrupt_in_time(self, is_shared: Callable[[], bool]) -> bool:
        assert self.interrupt is not None
        stopped = False

        async def keep_time(scope: trio.CancelScope) -> None:
            await outlast(_GRACE_SECONDS)
            if is_shared():
                await outlast(_SHARED_GRACE_SECONDS - _GRACE_SECONDS)
            scope.cancel()

        async with open_plain_nursery() as nursery:
            nursery.start_soon(keep_time, nursery.cancel_scope)
            with suppress(OrcaError):
                await self.interrupt(self.feed)
                stopped = True
            nursery.cancel_scope.cancel()
        return stopped

    async def _running_commands(self, child: Child) -> list[Process]:
        """The processes of the running commands that are provably this turn's."""
        commands = await child.remember_descendants(self.began)
        if not (commands and self.overlapped):
            return commands
        return [] if self.mark is None else await child.marked_among(commands, self.mark)
