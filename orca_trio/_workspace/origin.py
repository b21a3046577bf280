"""Where a flow began: its base commit, and which uncommitted files were the user's.

A flow looks at its checkout once, on entry. What is dirty then is the user's, and whatever changes
afterwards is the job's. A nested flow in the same checkout shares that origin, and a worktree
begins clean at its base.

A stored flow saves its origin on entry, and saves the tree as it leaves it on exit. A rerun that
finds such a *parting* gives the user all that has changed since, and if HEAD has moved, starts a
new *round*. After a kill, the parting is pieced together from the run's `trail`. If that is gone
too, the job keeps all that was not the user's before.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Set
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import attrs
import msgspec
import trio

from .._conversation.records import FilesChanged, Record, observing
from .._logs import logger
from .._tasks import in_thread, without_clock_jumps
from .._values.ambient import StrPath, resolve_directory
from .._values.errors import Err, FileSystemError, OrcaError, or_throw
from .changes import read_overlooked, read_tree_status
from .checkout import Checkout
from .commands import attempt
from .linked import git_folder_of
from .marks import Mark, facts_of, mark_files
from .ownership import Notes
from .survey import ABSENT, root_around
from .trail import KilledRun, Trail, read_trail, remove_trail
from .unsaved import edit_observer
from .writes import with_folders

_ENTRY_SECONDS = 120
_EXIT_SECONDS = 10  # a cancellation waits for the last look at the tree
_UNSEEN = Mark(None, "unseen", False, False, True)  # no file fits it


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
    ignored_work: list[str] = []
    """The ignored files that agents wrote with an edit tool in earlier runs."""
    round: int = 0
    reviewed_head: str | None = None
    """The job has no commits that await a review while HEAD is here."""
    approved: bool = False
    """Whether the latest review of this run has converged."""
    parting: Parting | None = None
    trail: str | None = None
    """The name of the latest run's trail."""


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
    edits: set[Path] = attrs.field(factory=set)
    """The files, anywhere, that agents' edit tools have been called on."""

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

    async def ignored_work(self, top: Checkout, ignored: Iterable[str]) -> list[str]:
        """The files that an agent wrote with an edit tool, and whose changes git does not see."""
        if not (self.edits or self.start.ignored_work):
            return []
        unseen = {*ignored, *await read_overlooked(top)}
        return await in_thread(_ignored_work, top.directory, self.start, set(self.edits), unseen)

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


def _ignored_work(root: Path, start: Start, edits: Iterable[Path], ignored: Set[str]) -> list[str]:
    paths = set(start.ignored_work)
    for file in (Path(os.path.realpath(each)) for each in edits):
        # An edit may have been refused, or made in another checkout that lies within this one.
        facts = facts_of(file)
        if facts and facts.st_ctime_ns >= start.began_ns and root_around(file.parent) == root:
            paths.add(file.relative_to(root).as_posix())
    hidden = (path for path in paths if not ignored.isdisjoint(with_folders(path)))
    return sorted(path for path in hidden if os.path.isfile(root / path))


def _key(root: Path | None) -> str:
    return f"origin:{str(root)!a}"


@attrs.frozen
class _KnownOrigins:
    by_root: Mapping[Path | None, Origin] = attrs.field(factory=dict)
    store: Notes | None = None
    """That of the nearest stored flow, which keeps the origins of its other checkouts too."""
    trails: Path | None = None
    """The folder for that flow's trails. By default, each lies in its checkout's git folder."""


_known = ContextVar("orca_trio.origins", default=_KnownOrigins())  # noqa: B039  # it is immutable


def origin_of(directory: StrPath | None = None) -> Origin | None:
    """The origin of the checkout around a directory, if an enclosing flow or worktree has one."""
    root = root_around(resolve_directory(directory))
    return None if root is None else _known.get().by_root.get(root)


@contextlib.contextmanager
def _knowing(origin: Origin, known: _KnownOrigins) -> Iterator[None]:
    token = _known.set(attrs.evolve(known, by_root={**known.by_root, origin.root: origin}))
    try:
        with observing(edit_observer(origin.edits.add)):
            yield
    finally:
        _known.reset(token)


def beginning_in_worktree(
    path: Path, base: str, edits: Iterable[str]
) -> contextlib.AbstractContextManager[None]:
    """Make a worktree's base the origin in a block. `edits` are those of earlier runs."""
    known, earlier = _known.get(), set(map(Path, edits))
    lasts = known.store is not None
    return _knowing(Origin(root_around(path), Start(base), lasts, edits=earlier), known)


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def beginning(store: Notes | None, trails: Path | None = None) -> AsyncIterator[Origin]:
    """Take note of where a flow begins.

    Args:
        store: Given only by the flow that brings it.
        trails: A folder that belongs with that store, if there is one.

    Raises:
        FileSystemError: If what the store has of an earlier run cannot be read.
    """
    inherited, known = origin_of(), _known.get()
    if inherited is not None and store is None:
        yield inherited
        return
    if store is not None:
        known = _KnownOrigins(known.by_root, store, trails)
    with without_clock_jumps():
        origin = await _find_origin(known, inherited)
    async with contextlib.AsyncExitStack() as stack:
        if origin.lasts:
            await stack.enter_async_context(_saved_until_parting(origin, known))
        with _knowing(origin, known):
            yield origin


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def _saved_until_parting(origin: Origin, known: _KnownOrigins) -> AsyncIterator[None]:
    """Save the origin, keep a trail during the block, and save how the block leaves the tree."""
    assert origin.root is not None
    root, start, earlier, cancelled = origin.root, origin.start, origin.start.trail, False
    trail = None
    try:
        with without_clock_jumps(), trio.CancelScope(shield=True):
            folder = await in_thread(_folder_of_trails, known, root)
            with contextlib.suppress(OSError):
                trail = await in_thread(Trail, folder, root)
            start.trail = None if trail is None else trail.file.name
            await origin.save()
            if earlier is not None:
                await in_thread(remove_trail, folder / earlier)
        with contextlib.nullcontext() if trail is None else _adding_to(trail, root):
            yield
    except BaseException as error:
        cancelled = not isinstance(error, Exception)
        raise
    finally:
        with without_clock_jumps():
            with trio.move_on_after(_EXIT_SECONDS, shield=True):
                await attempt(_part(origin, cancelled))
            if trail is not None:
                with trio.CancelScope(shield=True):
                    await in_thread(lambda: trail.close(remove=start.parting is not None))


def _folder_of_trails(known: _KnownOrigins, root: Path) -> Path:
    return known.trails or git_folder_of(root)


@contextlib.contextmanager
def _adding_to(trail: Trail, root: Path) -> Iterator[None]:
    # Each note is one small append. It is made at once, as a kill may follow closely.
    def observe(record: Record) -> None:
        if isinstance(record.what, FilesChanged) and record.what.root == root:
            trail.note_changes(record.what.paths)

    with observing(observe), observing(edit_observer(trail.note_edit)):
        yield


async def _find_origin(known: _KnownOrigins, inherited: Origin | None) -> Origin:
    root, store = root_around(resolve_directory()), known.store
    if root is None:
        return Origin()
    earlier = None if store is None else await _load(store, root)
    try:
        start = await _look(root)
    except OrcaError as error:
        logger.info("could not see where the flow began: %s", error)
        return Origin()
    if earlier is not None:
        return await in_thread(_origin_of_rerun, root, known, earlier, start)
    if inherited is None:
        return Origin(root, start, store is not None, store)
    outer = inherited.start
    start = msgspec.structs.replace(
        outer, users={**outer.users}, round=0, approved=False, trail=None
    )
    return Origin(root, start, store is not None, store, edits=set(inherited.edits))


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


def _origin_of_rerun(root: Path, known: _KnownOrigins, earlier: Start, found: Start) -> Origin:
    """`found` is the start that a first run would have. It blocks."""
    dirty = found.users
    tidied = earlier.parting.dirty.keys() - dirty.keys() if earlier.parting else set()
    trail = None if earlier.parting else earlier.trail
    if trail and (killed := read_trail(_folder_of_trails(known, root) / trail, root)):
        earlier = _with_parting(earlier, killed, found)
    start = _carry_on(root, earlier, found)
    leftovers = {path: mark for path, mark in dirty.items() if start.users.get(path) != mark}
    return Origin(root, start, True, known.store, leftovers, tidied)


def _with_parting(earlier: Start, killed: KilledRun, found: Start) -> Start:
    """The start as a killed run would have saved it, had it been cancelled instead."""
    left = {}
    for path, mark in found.users.items():
        if killed.is_as_left(path):
            left[path] = mark
        elif killed.may_have_changed(path, was_users=path in earlier.users):
            left[path] = _UNSEEN
    edits = (killed.root / path for path in killed.edited)
    # The user may since have added such a file to git, which leaves it the job's.
    ignored_work = _ignored_work(killed.root, earlier, edits, {*found.ignored, *earlier.ignored})
    parting = Parting(found.base, left, cancelled=True)
    return msgspec.structs.replace(earlier, parting=parting, ignored_work=ignored_work)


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
        if left is None and path in earlier.ignored_work:
            continue  # the user has made way for it to be committed
        left_by_job = left is not None and (users is None or not _is_same(users, left))
        if left is None or not left.fits(root / path):
            start.users[path] = mark
            if left is not None and left_by_job and mark.version != ABSENT:
                start.overlaid[path] = left
        elif not left_by_job:
            start.users[path] = mark  # the user may have staged it since
    if found.base != parting.head and not parting.cancelled:
        start.round, start.ignored_work = start.round + 1, []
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
    top = Checkout(origin.root, _EXIT_SECONDS)
    start.ignored_work = await origin.ignored_work(top, left.ignored)
    start.parting = Parting(left.base, left.users, cancelled)
    if start.approved:
        start.reviewed_head, start.approved = left.base, False
    await origin.save()
