"""A loop's place in its store.

A loop is known by its name and its inputs. The first that had a name keeps the plain name, under
which format 1 saved it, and any other has its inputs added to the name. So one loop can be run on
many inputs, and each carries on from its own place.

A cycle is saved in one write. In a store that was given to the loop, its state is a checkpoint,
with a note that names that checkpoint. A rerun goes by the note, so other loops and code can
checkpoint to the same store. In the flow's store, which may be of any type, the state is in the
note itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from .._conversation.records import StopReason
from .._flows.meter import save_meters
from .._flows.results import or_halt
from .._flows.runs import saved_or_halt
from .._flows.scopes import Scope
from .._flows.work import Basis, Work
from .._logs import logger
from .._values.errors import Ok
from .._values.outcomes import Usage
from .rules import Reading
from .stuck import Standstill


class LoopProgress(msgspec.Struct, frozen=True):
    """The note that says how far a loop has come."""

    iterations: int = 0
    seconds: float = 0.0
    state_hash: str | None = None
    """None before the first cycle, and while the state is None, which needs no checkpoint."""
    state: msgspec.Raw = msgspec.Raw(b"null")
    state_type: int | None = None
    """Which of the types that it may have fits the `state`, if that is in use."""
    basis: Basis | None = None
    """None in format 1."""
    round: int = 0
    unfinished: Reading | None = None
    """What a cycle that was cut short began from."""
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    """What it had used when it converged."""
    standstill: Standstill | None = None
    """None once it has stopped, so that a rerun, perhaps with another agent, has a full try."""


class Bookmark:
    """Reads and writes one loop's note. If the store fails, it halts."""

    def __init__(self, work: Work, scope: Scope, state_types: Sequence[Any] | None) -> None:
        self.name = ""
        """What the loop is called in the keys of its notes."""
        self.saved: LoopProgress | None = None
        self.follows_another = False
        """Whether it is new, and its name has been used for other work."""
        self._work = work
        self._scope = scope
        self._state_types = state_types
        self._can_save = True

    async def find(self, name: str) -> None:
        """Settle on a `name`, and load what is `saved` under it."""
        own_name = f"{name} #{self._work.inputs}"
        keys = [self._scope.key("loop", each) for each in (name, own_name)]
        plain, own = or_halt(await self._work.store._load_notes(dict.fromkeys(keys, LoopProgress)))
        basis = plain and plain.basis
        is_anothers = basis is not None and basis.inputs != self._work.inputs
        if own is None and not is_anothers and self._scope.claim(keys[0], self._work.inputs):
            self.name, self.saved = name, plain
        else:
            self.name, self.saved = own_name, own
        # A namesake in this very run is other work beside it, and not work that it replaces.
        self.follows_another = own is None and is_anothers and keys[0] not in self._scope.claims

    async def load_state(self, initial: Any) -> Any:
        """The state to go on from."""
        saved, store = self.saved or LoopProgress(), self._work.store
        if saved.state_hash is not None:
            return or_halt(await store.load(saved.state_hash))
        if saved.state_type is not None and self._state_types is not None:
            state_type = self._state_types[saved.state_type]
            return or_halt(store._from_json(self._key, saved.state, state_type))
        return None if saved.iterations else initial

    async def start_afresh(self) -> None:
        """Forget how far it had come."""
        self.saved = None
        await self.save()

    async def save(self, **changes: Any) -> None:
        """Bring the note up to date, even if cancellation has just arrived."""
        with trio.CancelScope(shield=True):
            await self._write(await self._progress(**changes))

    async def save_cycle(self, state: Any, seconds: float, standstill: Standstill) -> None:
        """Save a finished cycle, even if cancellation has just arrived."""
        with trio.CancelScope(shield=True):
            await save_meters()
            iterations = (self.saved.iterations if self.saved else 0) + 1
            basis, round = await self._work.basis(), self._scope.round
            progress = LoopProgress(
                iterations, seconds, basis=basis, round=round, standstill=standstill
            )
            if state is None:
                await self._write(progress)
            elif self._state_types is not None:
                await self._write(self._with_state(progress, state, self._state_types))
            else:
                saved = await self._work.store._checkpoint(
                    state, lambda hash: {self._key: replace(progress, state_hash=hash)}
                )
                self.saved = replace(progress, state_hash=or_halt(saved))

    @property
    def _key(self) -> str:
        return self._scope.key("loop", self.name)

    async def _progress(self, **changes: Any) -> LoopProgress:
        basis, round = await self._work.basis(), self._scope.round
        return replace(self.saved or LoopProgress(), basis=basis, round=round, **changes)

    async def _write(self, progress: LoopProgress) -> None:
        if self._can_save:
            saved_or_halt(await self._work.store._save_notes({self._key: progress}))
        self.saved = progress

    def _with_state(self, progress: LoopProgress, state: Any, types: Sequence[Any]) -> LoopProgress:
        for index, state_type in enumerate(types):
            if isinstance(text := self._work.store._to_json(self._key, state, state_type), Ok):
                self._can_save = True
                return replace(progress, state=text.ok_value, state_type=index)
        # Nobody asked for this loop to be saved, so that it cannot be is no reason to stop it.
        if self._can_save:
            self._can_save = False
            advice = "name a type that JSON can hold, as in loop(name, State)"
            logger.warning("the state of the loop %r cannot be saved; %s", self.name, advice)
        return progress
