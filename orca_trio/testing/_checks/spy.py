"""Stands between the runtime and an adapter, and writes down all that crosses the seam."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import trio

from ..._conversation.backend import Backend
from ..._conversation.conversation import Conversation
from ..._conversation.options import merge_options
from ..._conversation.turn import Cleanup, Turn
from ..._values.errors import AnyError
from ..._values.events import Event
from ..._values.outcomes import Reply
from ..._values.results import Result


@attrs.frozen
class Emission:
    """One call of `emit` or `emit_all`; with no events, of `note_progress`."""

    time: float
    events: tuple[Event, ...]
    after_drive: bool
    after_outcome: bool


@attrs.define(eq=False)
class CleanupRecord:
    """One function that was given to `on_cleanup`."""

    calls: int = 0
    ended_at: float | None = None
    error: BaseException | None = None


@attrs.define(eq=False)
class Journal:
    """What the adapter did in one run."""

    conversation: Conversation[Any] | None = None
    entered: bool = False
    resumes: bool = False
    ended_at: float | None = None
    ending: Result[Reply, AnyError] | BaseException | None = None
    """What `drive` returned or raised."""
    returned_though_cancelled: bool = False
    emissions: list[Emission] = attrs.Factory(list)
    cleanups: list[CleanupRecord] = attrs.Factory(list)
    cleanup_order: list[CleanupRecord] = attrs.Factory(list)
    ctrl_c: trio.CancelScope = attrs.Factory(trio.CancelScope)
    """Cancel this to have a KeyboardInterrupt raised in the driver's task."""

    @property
    def events(self) -> list[Event]:
        """All that it emitted."""
        return [event for emission in self.emissions for event in emission.events]

    @property
    def driving(self) -> bool:
        """Whether `drive` is running."""
        return self.entered and self.ended_at is None


class Spy(Backend):
    """The same backend, with a journal for each prompt."""

    def __init__(self, inner: Backend, env: Mapping[str, str] | None = None) -> None:
        if not isinstance(inner, Backend) or inner._shared_source is not None:
            raise TypeError(f"make_backend must give a backend, not warm or a session: {inner!r}")
        self.journals: defaultdict[str, Journal] = defaultdict(Journal)
        self._inner = inner
        self._given = merge_options(inner._given, {"env": env} if env else {})
        for name in ("tag", "supports", "reports_cost", "fixed_at_launch", "shares_transport"):
            setattr(self, name, getattr(inner, name))
        self.connect = inner.connect  # type: ignore[method-assign]

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        journal = self.journals[turn.prompt]
        journal.entered, journal.ended_at = True, None
        journal.resumes = turn.options.resume is not None
        tap: Any = _Tap(turn, journal)
        try:
            with journal.ctrl_c:
                tapped = attrs.evolve(turn, recorder=tap, deadlines=tap, cleanups=tap)
                journal.ending = reply = await self._inner.drive(tapped)
                journal.returned_though_cancelled = trio.current_effective_deadline() < 0
                return reply
            raise KeyboardInterrupt
        except BaseException as error:
            journal.ending = error
            raise
        finally:
            journal.ended_at = trio.current_time()
            journal.ctrl_c = trio.CancelScope()


@attrs.frozen
class _Tap:
    """Takes the place of the three things that a `Turn` reports to."""

    _turn: Turn[Any]
    _journal: Journal

    def record(self, events: Iterable[Event]) -> None:
        if batch := tuple(events):
            self._note(batch)
            self._turn.emit_all(batch)

    def note_progress(self, _: None) -> None:
        self._note(())
        self._turn.note_progress()

    def append(self, cleanup: Cleanup) -> None:
        async def recorded() -> None:
            record.calls += 1
            self._journal.cleanup_order.append(record)
            try:
                await cleanup()
            except BaseException as error:
                record.error = error
                raise
            finally:
                record.ended_at = trio.current_time()

        self._journal.cleanups.append(record := CleanupRecord())
        self._turn.on_cleanup(recorded)

    def _note(self, events: tuple[Event, ...]) -> None:
        journal = self._journal
        settled = journal.conversation is not None and journal.conversation.outcome is not None
        emission = Emission(trio.current_time(), events, not journal.driving, settled)
        journal.emissions.append(emission)
