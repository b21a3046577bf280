"""The caller's handle on a live run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, final

import trio

from .._tasks import require_trio
from .._values.errors import AnyError, Result
from .._values.events import Event
from .._values.outcomes import Outcome, T_co, Usage
from .inbox import Inbox
from .log import BatchCursor, EventCursor, EventLog
from .options import parse_text
from .signal import AbortSignal, check_reason
from .state import RunState


@final
class Conversation(Generic[T_co]):
    """One run, as it happens: read its events, steer it, wait for its outcome, or cancel it.

    `Backend.autonomous`, `interactive` and `start_soon` give these. Any number of tasks may use one
    at once, and every method stays usable after the outcome.

    Example:
        async with agent.autonomous("Fix the failing test.") as convo:
            async for event in convo.events():
                print(event)
            outcome = await convo.await_result()
    """

    def __init__(
        self,
        state: RunState,
        log: EventLog,
        inbox: Inbox,
        can_ask_user: bool,
        is_inside: Callable[[], bool],
    ) -> None:
        self._state = state
        self._log = log
        self._inbox = inbox
        self._can_ask_user = can_ask_user
        self._is_inside = is_inside

    def __repr__(self) -> str:
        phase = "running" if self.outcome is None else self.outcome.type
        return f"<Conversation {self.backend} {phase}>"

    @property
    def run_id(self) -> str:
        """A random name for this run alone. Unlike `session_id`, it is known from the start."""
        return self._state.run_id

    @property
    def backend(self) -> str:
        """The backend's tag. Under `fallback`, that of the one which has the run."""
        return self._state.tag

    @property
    def can_ask_user(self) -> bool:
        """True only for `interactive` with an `on_question`."""
        return self._can_ask_user

    @property
    def signal(self) -> AbortSignal:
        """Aborts when cancellation is requested. A timeout never touches it."""
        return self._state.signal

    @property
    def outcome(self) -> Outcome[T_co] | None:
        """The outcome, once cleanup has finished. Until then it is None."""
        return self._state.outcome

    @property
    def usage(self) -> Usage | None:
        """What the run has used so far, or None if the backend has reported nothing."""
        return self._state.usage

    @property
    def session_id(self) -> str | None:
        """What to pass as `resume=`, once it is known."""
        return self._state.session_id

    def events(self, start: int = 0) -> AsyncIterator[Event]:
        """Iterate over the run's events from the first, until the run has its outcome.

        Each call starts again, however late it comes. A reader that is slow, or stops early,
        affects neither the agent nor other readers. Each step is a checkpoint, and a cancelled
        step loses no event.

        Args:
            start: How many events to skip, such as those that a client had before it reconnected.
                If there are not that many yet, it waits.

        Raises:
            ValueError: If `start` is negative.
        """
        return EventCursor(self._log, start)

    def event_batches(self, start: int = 0) -> AsyncIterator[Sequence[Event]]:
        """Like `events`, but each step gives all the events that are ready, and never none.

        That costs one checkpoint for the batch, so it is several times cheaper in a fast stream.
        `start` counts events, and not batches.
        """
        return BatchCursor(self._log, start)

    @trio.lowlevel.enable_ki_protection
    async def send(self, text: str) -> Result[None, AnyError]:
        """Tell the agent something while it works. No command that is running is stopped for it.

        This returns as soon as the run has accepted the message, so a tool or a handler may call
        it. A `UserMessage` event marks where the agent takes it: at its next model request, or in
        a follow-up turn of this run if it was just finishing. Messages keep their order. A `send`
        that is cancelled has sent nothing.

        Args:
            text: The message. It is only ever text: no slash command in it is run.

        Returns:
            `Ok(None)` if the run will not succeed without the model having seen it. A run that is
            cancelled or fails drops what the agent has not taken. `Err` if nothing was sent:
            `UnsupportedFeature` from a backend that cannot be steered, or `BackendFailed` with
            `kind="too_late"` if the run is ending, and `"limit"` if `Limits.requests` is used up.

        Raises:
            TypeError: If `text` is no string.
            ValueError: If it is empty.

        Example:
            if (await convo.send("Leave the public API as it is.")).is_err():
                print("the agent had finished")
        """
        require_trio()
        parse_text("text", text)
        await trio.lowlevel.checkpoint_if_cancelled()
        result = self._inbox.send(text)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result

    async def await_result(self) -> Outcome[T_co]:
        """Wait for the run to end and clean up. Giving up the wait does not disturb the run.

        Returns:
            `Success`, `Cancelled` or `Failed`, the same for every caller. A run's failure is never
            raised.

        Raises:
            RuntimeError: If called from the run's own tool or handler, which the run waits for.
        """
        require_trio()
        if self._is_inside():
            raise RuntimeError("a run's own tool, handler or driver cannot wait for its result")
        return await self._state.wait_until_settled()

    @trio.lowlevel.enable_ki_protection
    async def cancel(self, reason: str | None = None) -> None:
        """Abort the signal, and return once the agent and its commands have stopped.

        The outcome is then `Cancelled`, with the first reason that was given. If the run has its
        outcome already, nothing changes.

        Args:
            reason: Why, for people to read.

        Raises:
            Exception: Whatever the cleanup that follows raised, or `trio.TooSlowError` if it took
                longer than `Timeouts.cleanup`. The outcome is then `Failed`, with
                `kind="cleanup"`.
        """
        require_trio()
        check_reason(reason)
        await self._state.cancel(reason)

    @trio.lowlevel.enable_ki_protection
    def cancel_nowait(self, reason: str | None = None) -> None:
        """Ask for what `cancel` does, and return at once. `await_result` waits for the end."""
        check_reason(reason)
        self._state.request_cancel(reason)
