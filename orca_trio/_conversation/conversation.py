"""The caller's handle on a live run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, final

import trio

from .._values.events import Event
from .._values.outcomes import Outcome, T_co, Usage
from .log import BatchCursor, EventCursor, EventLog
from .signal import AbortSignal, check_reason
from .state import RunState


@final
class Conversation(Generic[T_co]):
    """One run, as it happens. Backends make these; every method stays usable after the outcome."""

    def __init__(
        self, state: RunState, log: EventLog, can_ask_user: bool, is_inside: Callable[[], bool]
    ) -> None:
        self._state = state
        self._log = log
        self._can_ask_user = can_ask_user
        self._is_inside = is_inside

    def __repr__(self) -> str:
        phase = "running" if self.outcome is None else self.outcome.type
        return f"<Conversation {self.backend} {phase}>"

    @property
    def backend(self) -> str:
        """The backend's tag."""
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
        """The outcome, once cleanup has finished."""
        return self._state.outcome

    @property
    def usage(self) -> Usage | None:
        """What the run has used so far."""
        return self._state.usage

    @property
    def session_id(self) -> str | None:
        """What to pass as `resume=`, once it is known."""
        return self._state.session_id

    def events(self) -> AsyncIterator[Event]:
        """A new cursor at the first event. It ends when the run has its outcome."""
        return EventCursor(self._log)

    def event_batches(self) -> AsyncIterator[Sequence[Event]]:
        """Like `events`, but each step gives all that is ready, for one checkpoint."""
        return BatchCursor(self._log)

    async def await_result(self) -> Outcome[T_co]:
        """Wait for the outcome. A failed run is a value; giving up does not disturb the run."""
        if self._is_inside():
            raise RuntimeError("a run's own tool, handler or driver cannot wait for its result")
        await self._state.settled.wait()
        assert self._state.outcome is not None
        return self._state.outcome

    @trio.lowlevel.enable_ki_protection
    async def cancel(self, reason: str | None = None) -> None:
        """Abort the signal, and return once the backend has stopped.

        If the cleanup that follows fails, this raises what the cleanup raised.
        """
        check_reason(reason)
        await self._state.cancel(reason)

    @trio.lowlevel.enable_ki_protection
    def cancel_nowait(self, reason: str | None = None) -> None:
        """Make the request, without waiting."""
        check_reason(reason)
        self._state.request_cancel(reason)
