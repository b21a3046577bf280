"""How budgets, displays and recorders see every run that starts beneath them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._values.errors import AnyError
from .._values.events import Event
from .adapter import Adapter
from .conversation import Conversation
from .turn import Turn


class Watcher:
    """Override what you need. Each method is called synchronously, and must not raise."""

    def refusal(self, adapter: Adapter) -> AnyError | None:
        """A reason why this adapter must not run here."""
        return None

    def started(self, conversation: Conversation[Any], prompt: str) -> None:
        """Called before anything is spawned; a run cancelled here never spawns."""

    def saw(self, conversation: Conversation[Any], events: Sequence[Event]) -> None:
        """Called with each batch of events, even by `run`, which keeps none."""

    def heard(self, conversation: Conversation[Any], turn: Turn[Any], wire: Sequence[Any]) -> None:
        """Called with the wire messages that the turn's translator was fed."""

    def ended(self, conversation: Conversation[Any]) -> None:
        """Called with the outcome set, before any waiter wakes."""


_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("orca_trio.watchers", default=())


def current_watchers() -> tuple[Watcher, ...]:
    """Those in force, outermost first."""
    return _watchers.get()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show `watcher` the runs that start in this block, or in tasks started from it."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)
