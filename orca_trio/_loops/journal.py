"""A loop's place in its store.

A cycle is saved in one write: the state as a checkpoint, with a note that names that checkpoint.
A rerun goes by the note, so other loops and code can checkpoint to the same store without their
states being taken for this loop's.
"""

from __future__ import annotations

import functools
from typing import Any

import msgspec
import trio

from .._flows.metering import save_meters
from .._stores.store import StateStore
from .._values.errors import AnyError, Err, Ok, Result


class Progress(msgspec.Struct, frozen=True):
    iterations: int = 0
    seconds: float = 0.0
    state_hash: str | None = None
    """None before the first cycle, and while the state is None, which needs no checkpoint."""


class Journal:
    """With no store, it forgets."""

    def __init__(self, store: StateStore[Any] | None, key: str) -> None:
        self._store = store
        self._key = key
        self._saved = Progress()

    async def resume(self, initial: Any) -> Result[tuple[Any, Progress], AnyError]:
        """The state to go on from, and how far the loop had come."""
        if self._store is not None:
            loaded = await self._store.load_note(self._key, Progress, default=Progress())
            if isinstance(loaded, Err):
                return loaded
            self._saved = saved = loaded.ok_value
            if saved.state_hash is not None:
                return (await self._store.load(saved.state_hash)).map(lambda state: (state, saved))
        return Ok((None if self._saved.iterations else initial, self._saved))

    async def record_cycle(self, state: Any, seconds: float) -> Result[None, AnyError]:
        """Save a finished cycle, even if cancellation has just arrived."""
        if self._store is None:
            return Ok(None)
        progress = functools.partial(Progress, self._saved.iterations + 1, seconds)
        with trio.CancelScope(shield=True):
            if isinstance(metered := await save_meters(), Err):
                return metered
            if state is None:
                return await self._note(progress())
            saved = await self._store._checkpoint(state, lambda hash: {self._key: progress(hash)})
        if isinstance(saved, Err):
            return saved
        self._saved = progress(saved.ok_value)
        return Ok(None)

    async def record_time(self, seconds: float) -> Result[None, AnyError]:
        """Save the time used since the last cycle too."""
        return await self._note(msgspec.structs.replace(self._saved, seconds=seconds))

    async def _note(self, progress: Progress) -> Result[None, AnyError]:
        if self._store is not None:
            with trio.CancelScope(shield=True):
                if isinstance(saved := await self._store.save_note(self._key, progress), Err):
                    return saved
            self._saved = progress
        return Ok(None)
