"""The worktrees of a stored flow, which a rerun of that flow enters again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any, Protocol

import attrs

from .._values.errors import AnyError, Result, or_throw

_JOB_NOTE = "orca_trio/worktrees"


class WorktreeNotes(Protocol):
    """The part of a `StateStore` in which a job remembers its worktrees."""

    async def load_note(self, key: str, note_type: Any, /) -> Result[Any, AnyError]: ...
    async def save_note(self, key: str, value: object, /) -> Result[None, AnyError]: ...


@attrs.frozen
class WorktreeOwner:
    """A stored flow that is running."""

    token: str
    identify: Callable[[str | None], str]

    def name_for(self, branch: str | None) -> str:
        """A name for the block that is being entered, which is the same on every rerun."""
        return hashlib.sha256(ascii((self.token, self.identify(branch))).encode()).hexdigest()[:12]


current_owner = ContextVar[WorktreeOwner | None]("orca_trio.worktree_owner", default=None)


@contextlib.asynccontextmanager
async def owning_worktrees(
    store: WorktreeNotes, identify: Callable[[str | None], str]
) -> AsyncIterator[None]:
    """Make the worktrees that are entered in the block belong to the job that `store` holds."""
    if (token := or_throw(await store.load_note(_JOB_NOTE, str))) is None:
        or_throw(await store.save_note(_JOB_NOTE, token := os.urandom(8).hex()))
    outer = current_owner.set(WorktreeOwner(token, identify))
    try:
        yield
    finally:
        current_owner.reset(outer)
