"""The one rule for saved work: it is used only for the same work, while its effects are there.

A stage, a loop and an agent's turn are each a piece of `Work`, saved together with its `Basis`. On
a rerun the work is held against that basis. If there is no objection, it is reused, and the work
around it learns of its effects as if it had just been done. If there is one, it is done again, and
leaves a mark by which all that comes after it is stale too.

Work has a *token*, which is among the inputs of all the work inside it. It changes with the work's
own inputs, so that no part of one request is taken for a part of another.
"""

from __future__ import annotations

import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
import trio

from .._conversation.records import FilesChanged, current_reporter
from .._stores.store import StateStore
from .effects import Effects, Footprint, TreeWatch, Watches
from .inputs import Inputs, digest
from .order import Order
from .results import as_result
from .wording import Wording

_DONE_AGAIN = "done again"
_MOST_FILES_IN_A_BASIS = 50  # a loop or a turn saves its basis again and again


class Basis(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a saved result rests on."""

    inputs: str
    token: str
    wording: list[str] = []
    after: int = 0
    """When anything before it had last been done again."""
    until: int = 0
    """The same at its end, so with itself and its parts included."""
    effects: dict[str, Effects] = {}
    """By the path from its directory to each tree."""
    sessions: list[str | None] = []
    """The ids that it left the sessions among its inputs with."""
    request: str = ""
    """Of unfinished work: its inputs without the numbers."""


class Tracking:
    """What all the work beneath the outermost store shares."""

    def __init__(self, store: StateStore[Any]) -> None:
        self.watches = Watches(store)
        self.order = Order()


@asynccontextmanager
async def tracking_with(store: StateStore[Any], outer: Tracking | None) -> AsyncIterator[Tracking]:
    """Give `outer`, or else a new one, which is wound up with the block."""
    if outer is not None:
        yield outer
        return
    tracking = Tracking(store)
    try:
        yield tracking
    finally:
        with trio.CancelScope(shield=True):  # whatever uses the store next will report its failure
            await as_result(tracking.watches.finish())


class Work:
    """One go at a stage, a loop or a turn. Its async methods raise `Halt` if the store fails."""

    def __init__(
        self,
        store: StateStore[Any],
        tracking: Tracking,
        outer: Work | None,
        inputs: Inputs,
        directory: Path,
        run_id: str | None = None,
    ) -> None:
        self._reporter, self._run_id = current_reporter(), run_id
        self.store, self.tracking, self._outer = store, tracking, outer
        real = os.path.realpath(directory)
        self._directory = directory if real == str(directory) else Path(real)
        context = (outer.token if outer else "", store._path_to(self._directory))
        exact, without_numbers = inputs.digests()
        self.inputs, self._request = digest(context, exact), digest(context, without_numbers)
        self.token: str = self._request
        self.is_repeat = False
        """Whether it takes the place of saved work, and has yet to leave a mark for that."""
        self.trusts_names: bool = (outer is None or outer.trusts_names) and not self._last_repeat
        """Whether what format 1 saved for it, with no basis, can still be right."""
        self._after = self._last_repeat
        self._sessions = inputs.sessions
        self._wording = Wording(inputs)
        self._footprint: Footprint = Footprint(outer._footprint if outer else None)
        self._watches: set[TreeWatch] = set()
        self._reported: set[tuple[Path, str]] = set()
        if outer is not None:
            outer.note_prompt("\n".join(inputs.texts))

    async def objection(self, basis: Basis) -> str | None:
        """Why what was saved with this basis cannot be used, or None if it can."""
        if basis.inputs != self.inputs:
            return "its inputs have changed"
        if not self._wording.still_has(basis.wording):
            return "its prompt has changed"
        if basis.after != self._after:
            return "work before it was done again"
        for watch, effects in self._trees_of(basis):
            if gone := await watch.what_is_gone(effects):
                return gone
            if self._would_miss_files(watch.root, effects):
                return "work before it has changed files since its commit"
        return None

    def reuse(self, basis: Basis) -> None:
        """Count what was saved as done."""
        self.token = basis.token
        self.tracking.order.mark(_DONE_AGAIN, basis.until)
        for work in self._with_outer():
            work._wording.note_used(basis.wording)
        for watch, effects in self._trees_of(basis):
            watch.remember(effects)
            self._mark(watch.root, effects)
            self._note_reported(watch.root, set(effects.files))
            for footprint in self._footprint.with_outer():
                footprint.absorb(watch.root, effects)
        for session, session_id in zip(self._sessions, basis.sessions, strict=False):
            session._source.take_up(session_id)

    def repeat(self, basis: Basis | None, *, from_scratch: bool = False) -> None:
        """Take the place of what was saved. Its parts are kept if it is still the same request."""
        self.is_repeat, self.trusts_names = True, False
        if basis is not None and basis.inputs == self.inputs and not from_scratch:
            self.token = basis.token
        else:
            self.token = digest(self.token, os.urandom(8))

    def go_on_repeating(self, basis: Basis) -> None:
        """Take the place of a repeat that was never finished."""
        if basis.request == self._request:
            self.is_repeat, self.trusts_names, self.token = True, False, basis.token
        else:
            self.repeat(None)

    async def __aenter__(self) -> None:
        """Watch its tree for the length of a block."""
        try:
            await self.begin()
        except BaseException:
            self.end()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.end()

    async def begin(self) -> None:
        """Watch its tree from now until `end`."""
        watch = self.tracking.watches.of(self._directory)
        for work in self._with_outer():
            work._watches.add(watch)
        await watch.enter(self._footprint)

    async def look(self) -> None:
        """Find out what it has changed by now."""
        for watch in list(self._watches):
            await watch.update(self._footprint)

    def end(self) -> None:
        """Undo `begin`."""
        for watch in self._watches:
            watch.leave(self._footprint)
        self._report_files()

    def note_prompt(self, prompt: str) -> None:
        """Take note of a text that this work, and so that around it, has passed on."""
        for work in self._with_outer():
            work._wording.note_prompt(prompt)

    def note_edit(self, files: tuple[Path, ...], *, done: bool) -> None:
        """Take note of files that its agent is about to change by name, or has."""
        for watch in self._watches:
            watch.note_edit(self._footprint, files, done=done)

    def bare_basis(self) -> Basis:
        """The basis of work that has done nothing yet."""
        return Basis(self.inputs, self.token, after=self._after, request=self._request)

    async def basis(self) -> Basis:
        """The basis of all that it has done so far."""
        await self.look()
        if self.is_repeat:
            self.is_repeat = False
            self.tracking.order.mark(_DONE_AGAIN, max(time.time_ns(), self._last_repeat + 1))
        effects = {}
        for root, changes in list(self._footprint.trees.items()):
            if len(changes.files) > _MOST_FILES_IN_A_BASIS:
                self._report_files()
                await self.tracking.watches.of(root).put_aside(changes)
            self._mark(root, changes)
            effects[self._way_to(root)] = changes
        sessions = [session.id for session in self._sessions]
        wording = self._wording.used()
        return Basis(
            self.inputs, self.token, wording, self._after, self._last_repeat, effects, sessions
        )

    @property
    def _last_repeat(self) -> int:
        return self.tracking.order.latest(_DONE_AGAIN)

    def _with_outer(self) -> Iterator[Work]:
        yield self
        if self._outer is not None:
            yield from self._outer._with_outer()

    def _way_to(self, root: Path) -> str:
        return os.path.relpath(root, self._directory)

    def _trees_of(self, basis: Basis) -> Iterator[tuple[TreeWatch, Effects]]:
        for way, effects in basis.effects.items():
            yield self.tracking.watches.of(Path(os.path.normpath(self._directory / way))), effects

    def _report_files(self) -> None:
        """Make a record of the changed files that none of its parts has reported."""
        for root, effects in self._footprint.trees.items():
            if paths := {path for path in effects.files if (root, path) not in self._reported}:
                self._note_reported(root, paths)
                self._reporter.report(FilesChanged(root, sorted(paths)), self._run_id)

    def _note_reported(self, root: Path, paths: set[str]) -> None:
        for work in self._with_outer():
            work._reported.update((root, path) for path in paths)

    def _mark(self, root: Path, effects: Effects) -> None:
        self.tracking.order.mark(f"changed {root}", effects.changed_at)
        self.tracking.order.mark(f"committed {root}", effects.committed_at)

    def _would_miss_files(self, root: Path, effects: Effects) -> bool:
        """Whether this only made a commit, and a stage that had failed has succeeded since."""
        if effects.changed_at or not effects.commit:
            return False
        latest = self.tracking.order.latest
        return latest(f"changed {root}") > max(latest(f"committed {root}"), effects.committed_at)
