"""Where a flow began: its base commit, and which uncommitted files were the user's.

A flow looks at its checkout once, on entry. What is dirty then is the user's, and whatever changes
afterwards is the job's. A nested flow in the same checkout shares that origin, and a worktree
begins clean at its base.

A stored flow saves its origin on entry, and saves the tree as it leaves it on exit. A rerun that
finds such a *parting* gives the user all that has changed since, and if HEAD has moved, starts a
new *round*. After a kill there is no parting, so the job keeps all that was not the user's before.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Set
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import attrs
import msgspec
import trio

from .._logs import logger
from .._tasks import in_thread, without_clock_jumps
from .._values.ambient import StrPath, resolve_directory
from .._values.errors import AnyError, Err, FileSystemError, Ok, OrcaError, Result, or_throw
from .changes import read_tree_status
from .checkout import Checkout
from .commands import attempt
from .marks import Mark, mark_files
from .ownership import Notes
from .survey import ABSENT, root_around
from .worktrees import Worktree

_ENTRY_SECONDS = 120
_EXIT_SECONDS = 10  # a cancellation waits for the last look at the tree


class Parting(msgspec.Struct, frozen=True):
    """The tree as a run of a stored flow left it."""

    head: str | None
    dirty: dict[str, Mark]
    cancelled: bool


class Start(msgspec.Struct):
    """What is known of a checkout from before the job's changes. Paths are from the root."""

    base: str | None = None
    """None before the first commit."""
    users: dict[str, Mark] = {}
    """The user's uncommitted files, as they were when the user last had them."""
    ignored: list[str] = []
    began_ns: int = 0
    """What lies in an ignored place and is older than this stays the user's if it is unignored."""
    overlaid: dict[str, Mark] = {}
    """The job's versions of files that the user went on to change between two runs."""
    round: int = 0
    reviewed_head: str | None = None
    """The job has no commits that await a review while HEAD is here."""
    approved: bool = False
    """Whether the latest review of this run has converged."""
    parting: Parting | None = None


@attrs.define
class Origin:
    """Where a flow or a worktree began."""

    root: Path | None = None
    """None outside a repository, and if git could not look at it."""
    start: Start = attrs.field(factory=Start)
    lasts: bool = False
    """Whether a rerun will find the same origin."""
    _store: Notes | None = None
    _leftovers: Mapping[str, Mark] = attrs.field(factory=dict)
    """The uncommitted changes of earlier runs, as this one found them."""
    _tidied: Set[str] = frozenset()
    """What the last run left dirty, and the user has since committed, put back or removed."""

    @property
    def round(self) -> int:
        """How often a stored flow has come back to a HEAD that somebody else had moved."""
        return self.start.round

    def author_of(self, file: Path) -> Literal["user", "job"] | None:
        """Who left a file as it is before this run, if the earlier runs tell. It blocks."""
        if self.root is None or not self.lasts or not file.is_relative_to(self.root):
            return None
        path = file.relative_to(self.root).as_posix()
        if path in self._tidied or (path in self.start.users and self.start.users[path].fits(file)):
            return "user"
        return "job" if path in self._leftovers and self._leftovers[path].fits(file) else None

    async def note_review(self, *, approved: bool) -> None:
        """Say that a review has begun, or has converged."""
        if self.start.approved != approved:
            self.start.approved = approved
            await self.save()

    async def save(self) -> None:
        """Save it, if there is a store. A failure is only logged, as the flow's work can go on."""
        if self._store is not None:
            # The standard encoder is the one that takes file names which are not UTF-8.
            text = await in_thread(lambda: json.dumps(msgspec.to_builtins(self.start)))
            if isinstance(saved := await self._store.save_note(_key(self.root), text), Err):
                logger.warning("could not save where the flow began: %s", saved.err_value)


def _key(root: Path | None) -> str:
    return f"origin:{str(root)!a}"


@attrs.frozen
class _KnownOrigins:
    by_root: Mapping[Path | None, Origin] = attrs.field(factory=dict)
    store: Notes | None = None
    """That of the nearest stored flow, which keeps the origins of its other checkouts too."""


_known = ContextVar("orca_trio.origins", default=_KnownOrigins())  # noqa: B039  # it is immutable


def origin_of(directory: StrPath | None = None) -> Origin | None:
    """The origin of the checkout around a directory, if an enclosing flow or worktree has one."""
    root = root_around(resolve_directory(directory))
    return None if root is None else _known.get().by_root.get(root)


@contextlib.contextmanager
def _knowing(origin: Origin, store: Notes | None) -> Iterator[None]:
    token = _known.set(_KnownOrigins({**_known.get().by_root, origin.root: origin}, store))
    try:
        yield
    finally:
        _known.reset(token)


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def beginning_in_worktree(
    block: AbstractAsyncContextManager[Result[Worktree, AnyError]],
) -> AsyncIterator[Result[Worktree, AnyError]]:
    """A worktree's block, with its base as the origin. Every change in it is the job's."""
    async with block as made:
        store, origin = _known.get().store, Origin()
        if isinstance(made, Ok):
            root, base = root_around(made.ok_value.path), made.ok_value.base
            origin = Origin(root, Start(base), lasts=store is not None)
        with _knowing(origin, store):
            yield made


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def beginning(store: Notes | None) -> AsyncIterator[Origin]:
    """Take note of where a flow begins. `store` is given only by the flow that brings it.

    Raises:
        FileSystemError: If what the store has of an earlier run cannot be read.
    """
    inherited = origin_of()
    if inherited is not None and store is None:
        yield inherited
        return
    store = store or _known.get().store
    with without_clock_jumps():
        origin = await _find_origin(store, inherited)
    cancelled = False
    try:
        with _knowing(origin, store):
            yield origin
    except BaseException as error:
        cancelled = not isinstance(error, Exception)
        raise
    finally:
        if origin.lasts:
            with without_clock_jumps(), trio.move_on_after(_EXIT_SECONDS, shield=True):
                await attempt(_part(origin, cancelled))


async def _find_origin(store: Notes | None, inherited: Origin | None) -> Origin:
    root = root_around(resolve_directory())
    if root is None:
        return Origin()
    earlier = None if store is None else await _load(store, root)
    try:
        start = await _look(root)
    except OrcaError as error:
        logger.info("could not see where the flow began: %s", error)
        return Origin()
    if earlier is not None:
        origin = await in_thread(_origin_of_rerun, root, store, earlier, start)
    else:
        if inherited is not None:
            outer = inherited.start
            start = msgspec.structs.replace(outer, users={**outer.users}, round=0, approved=False)
        origin = Origin(root, start, store is not None, store)
    await origin.save()
    return origin


async def _load(store: Notes, root: Path) -> Start | None:
    text = or_throw(await store.load_note(_key(root), str))
    if text is None:
        return None
    try:
        return await in_thread(lambda: msgspec.convert(json.loads(text), Start))
    except ValueError as error:
        raise FileSystemError(str(root), f"the note {_key(root)} is damaged: {error}") from error


async def _look(root: Path) -> Start:
    """The start of a job that has changed nothing yet."""
    began_ns = time.time_ns()
    status = await read_tree_status(Checkout(root, _ENTRY_SECONDS), with_ignored=True)
    users = await in_thread(mark_files, root, status.entries) if status.entries else {}
    return Start(status.head, users, status.ignored, began_ns, reviewed_head=status.head)


def _origin_of_rerun(root: Path, store: Notes | None, earlier: Start, found: Start) -> Origin:
    """`found` is the start that a first run would have. It blocks."""
    start, dirty = _carry_on(root, earlier, found), found.users
    leftovers = {path: mark for path, mark in dirty.items() if start.users.get(path) != mark}
    tidied = earlier.parting.dirty.keys() - dirty.keys() if earlier.parting else set()
    return Origin(root, start, True, store, leftovers, tidied)


def _carry_on(root: Path, earlier: Start, found: Start) -> Start:
    start = msgspec.structs.replace(
        earlier,
        users={path: mark for path, mark in earlier.users.items() if path in found.users},
        overlaid={path: mark for path, mark in earlier.overlaid.items() if path in found.users},
        parting=None,
    )
    if (parting := earlier.parting) is None:
        return start
    start.ignored, start.began_ns = found.ignored, found.began_ns
    for path, mark in found.users.items():
        left, users = parting.dirty.get(path), start.users.get(path)
        left_by_job = left is not None and (users is None or not _is_same(users, left))
        if left is None or not left.fits(root / path):
            start.users[path] = mark
            if left is not None and left_by_job and mark.version != ABSENT:
                start.overlaid[path] = left
        elif not left_by_job:
            start.users[path] = mark  # the user may have staged it since
    if found.base != parting.head and not parting.cancelled:
        start.round += 1
        if parting.head == start.reviewed_head:
            start.base = start.reviewed_head = found.base
    return start


def _is_same(one: Mark, other: Mark) -> bool:
    if one.version is None or other.version is None:
        return (one.stamp, one.executable) == (other.stamp, other.executable)
    return (one.version, one.executable) == (other.version, other.executable)


async def _part(origin: Origin, cancelled: bool) -> None:
    assert origin.root is not None
    start, left = origin.start, await _look(origin.root)
    start.parting = Parting(left.base, left.users, cancelled)
    if start.approved:
        start.reviewed_head, start.approved = left.base, False
    await origin.save()
