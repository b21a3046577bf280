"""Carries the caller's messages to an agent that is at work, and takes back what it leaves.

Delivery begins once the agent has started on the prompt, and goes one message at a time. It ends
when the turn is decided or cancelled, or the agent refuses a message. A delivery that is under way
then is allowed to finish, since a message that landed after we had looked would reach a later turn.
Whatever was delivered and not taken is then withdrawn. The runtime still owes those messages, and
puts them in its next prompt.
"""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import trio

from .._conversation.signal import AbortSignal
from .._values.errors import AnyError, Ok, OrcaError, Result
from .._values.outcomes import Reply
from .feed import Feed

Deliver: TypeAlias = Callable[[str, str], Awaitable[bool]]
Withdraw: TypeAlias = Callable[[Sequence[str]], Awaitable[object]]

_PATIENCE_SECONDS = 5.0
_PATIENCE_WHEN_STOPPING_SECONDS = 1.0  # the agent's interrupt waits behind it


class Courier:
    """Serves one turn. `retire` is called if the agent may still hold a message afterwards."""

    def __init__(
        self, feed: Feed[Any], deliver: Deliver, withdraw: Withdraw, retire: Callable[[str], None]
    ) -> None:
        self._feed = feed
        self._deliver = deliver
        self._withdraw = withdraw
        self._retire = retire
        self._turn_over = AbortSignal()
        self._working = trio.CancelScope()
        self._done = trio.Event()
        self._is_settled = True
        """Whether the agent surely holds no message that it has not taken."""

    async def result(self) -> Result[Reply, AnyError]:
        """The feed's result, with messages delivered until there is one."""
        with self._feed.turn._inbox.until_a_message():  # most turns get none, and need no task
            return await self._feed.result()
        return await self._result_while_delivering()

    async def _result_while_delivering(self) -> Result[Reply, AnyError]:
        turn = self._feed.turn
        turn.on_cleanup(lambda: self._finish(_PATIENCE_WHEN_STOPPING_SECONDS))
        turn.nursery.start_soon(self._serve, name=f"orca_trio courier ({turn.backend})")
        try:
            reply = await self._feed.result()
        finally:
            self._turn_over._abort(None)
        if isinstance(reply, Ok):  # a follow-up turn would come before any cleanup
            await self._finish(_PATIENCE_SECONDS)
        return reply

    async def _finish(self, seconds: float) -> None:
        if self._is_settled:
            return
        deadline = trio.current_time() + seconds
        self._working.deadline = min(self._working.deadline, deadline)
        await self._done.wait()

    @trio.lowlevel.enable_ki_protection
    async def _serve(self) -> None:
        try:
            # An error value means that the process has gone or refuses, and the turn reports that.
            with self._working, suppress(OrcaError):
                await self._deliver_until_refused()
                await self._turn_over.wait()
                if untaken := list(self._feed.translator.untaken):
                    await self._withdraw(untaken)
                self._is_settled = True
        finally:
            if not self._is_settled:
                self._retire("it may hold a message that was sent to an earlier run")
            self._done.set()

    async def _deliver_until_refused(self) -> None:
        feed, translator = self._feed, self._feed.translator
        while texts := await self._next_messages():
            for text in texts:
                if not feed.live or self._turn_over.aborted:
                    return
                translator.untaken[id := str(uuid.uuid4())] = text
                self._is_settled = False
                if not await self._deliver(id, text):
                    translator.untaken.pop(id, None)
                    return  # a later message must not overtake this one

    async def _next_messages(self) -> list[str]:
        """None are given once the turn is over."""
        with self._turn_over.scope():
            texts = await self._feed.turn.receive_messages()
            await self._feed.until(lambda: self._feed.translator.session_id is not None)
            return texts
        return []
