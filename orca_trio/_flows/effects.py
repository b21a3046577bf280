"""What work has done to a working tree, and whether that is still there.

Each tree has one watch. It looks at the tree as work begins and ends, and credits what has changed
since its last look to all the work that is going on there. Only a file that an agent named in an
edit is credited more exactly, and outside a repository, only such files are seen at all.

A look starts git, which costs far more than a quick stage. So all the work that is waiting for a
look shares the next to begin, and after its first looks, a watch spends at most a tenth of its time
on them. Work that ends between two looks refers to a *batch*, in which the next look saves all that
it finds.

A change is gone if its file is missing or has its old content again, and a commit is gone if HEAD
does not contain it. Further edits do not count, nor does what the job's own later work has undone:
the watch keeps a note of that.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import trio

from .._logs import logger
from .._stores.store import StateStore
from .._tasks import in_thread, without_clock_jumps
from .._values.ambient import ambient_mirrors
from .._values.errors import OrcaError
from .._workspace.checkout import Checkout
from .._workspace.survey import (
    ABSENT,
    FileChange,
    TreeState,
    changes_between,
    root_around,
    take_survey,
    version_of,
)
from .results import or_halt

_FREE_LOOKS = 128
_REST_PER_LOOK = 10
_GIT_SECONDS = 120
_UNKNOWN = "?"  # the earlier version of a file that git does not see


class Effects(msgspec.Struct, omit_defaults=True):
    """What some work has changed in one tree. Times are in nanoseconds, and 0 is never."""

    files: dict[str, FileChange] = {}
    commit: str | None = None
    """Where it left HEAD, if it moved that."""
    changed_at: int = 0
    committed_at: int = 0
    batches: set[str] = set()

    def absorb(self, later: Effects) -> None:
        """Add what was done after this."""
        for path, change in later.files.items():
            self.files[path] = total = self.files.get(path, change)._replace(after=change.after)
            if total.before == total.after or (total.before, total.after) == (_UNKNOWN, ABSENT):
                del self.files[path]
        self.commit = later.commit or self.commit
        self.changed_at = max(self.changed_at, later.changed_at)
        self.committed_at = max(self.committed_at, later.committed_at)
        self.batches |= later.batches


class Footprint:
    """The effects of one piece of work, in each tree that it or the work inside it has entered."""

    def __init__(self, outer: Footprint | None) -> None:
        self.trees: dict[Path, Effects] = {}
        self._mirrors = ambient_mirrors()
        # A worktree that is made inside some work has a life of its own, and may be gone by its
        # end.
        self._outer = outer if outer and outer._mirrors == self._mirrors else None

    def with_outer(self) -> Iterator[Footprint]:
        """This one, and those of the work around it."""
        yield self
        if self._outer is not None:
            yield from self._outer.with_outer()

    def absorb(self, root: Path, effects: Effects) -> None:
        """Add what was done in the tree at `root`."""
        self.trees.setdefault(root, Effects()).absorb(effects)


class _Undone(msgspec.Struct, omit_defaults=True):
    """What later work has taken back on purpose: versions by path, and commits that HEAD left."""

    files: dict[str, str] = {}
    commits: list[str] = []


class TreeWatch:
    """Watches one tree for a stored flow. Its methods raise `Halt` if the store fails."""

    def __init__(self, root: Path, store: StateStore[Any], key: str, *, is_git: bool) -> None:
        self.root = root
        self._store, self._key = store, key
        self._git = Checkout(root, _GIT_SECONDS) if is_git else None
        self._turn = trio.Lock()
        self._state: TreeState | None = None
        self._looks, self._next_look = 0, 0.0
        self._looks_begun = 0
        self._latest_look = 0
        """Which of those was the last to finish."""
        self._working: set[Footprint] = set()
        self._batch: str | None = None
        self._authors: dict[str, Footprint] = {}
        self._named: set[str] = set()
        self._unseen_by_git: dict[str, str] = {}
        self._old_versions: dict[str, set[str]] = {}
        self._undone: _Undone | None = None
        self._sound_batches: set[str] = set()

    async def enter(self, footprint: Footprint) -> None:
        """Credit to this work, and to that around it, what changes from now on."""
        await self._look_if_due()
        self._working.update(footprint.with_outer())

    def leave(self, footprint: Footprint) -> None:
        """Credit no more to it."""
        self._working.discard(footprint)

    def note_edit(self, footprint: Footprint, files: Iterable[Path], *, done: bool) -> None:
        """Take note of files that an agent is about to change by name, and again once it has."""
        for real in (Path(os.path.realpath(file.parent), file.name) for file in files):
            if real.is_relative_to(self.root):
                self._authors[path := str(real.relative_to(self.root))] = footprint
                if done:
                    self._named.add(path)

    async def update(self, footprint: Footprint) -> None:
        """Bring the effects of some work up to date, or else refer it to the next batch."""
        if footprint in self._working and not await self._look_if_due():
            self._batch = self._batch or os.urandom(8).hex()
            footprint.absorb(self.root, Effects(batches={self._batch}))

    async def finish(self) -> None:
        """Take the look that a batch is waiting for."""
        if self._batch is not None:
            self._next_look = 0
            await self._look_if_due()

    async def put_aside(self, effects: Effects) -> None:
        """Move the files of these effects to a batch, so that later saves need not repeat them."""
        batch, files = os.urandom(8).hex(), dict(effects.files)
        or_halt(await self._store._save_notes({f"effects:{batch}": Effects(files)}))
        effects.batches.add(batch)
        # Another task's look may have found further changes meanwhile.
        effects.files = {path: now for path, now in effects.files.items() if now != files.get(path)}

    def remember(self, effects: Effects) -> None:
        """Take note of changes that later work may undo."""
        for path, change in effects.files.items():
            self._old_versions.setdefault(path, {ABSENT}).update((change.before, change.committed))
            if change.before == _UNKNOWN:
                self._unseen_by_git[path] = change.after

    async def what_is_gone(self, effects: Effects) -> str | None:
        """One of these effects that is no longer there, in words, or None."""
        with without_clock_jumps():
            for batch in effects.batches - self._sound_batches:
                key = f"effects:{batch}"
                saved = or_halt(await self._store.load_note(key, Effects, default=Effects()))
                if gone := await self.what_is_gone(saved):
                    return gone
                self.remember(saved)
                self._sound_batches.add(batch)
            if effects.files and (path := await self._file_that_is_gone(effects.files)):
                return f"its change to {path} is gone"
            if effects.commit and not await self._has_commit(effects.commit):
                return f"its commit {effects.commit[:12]} is not in HEAD"
        return None

    # Looking

    async def _look_if_due(self) -> bool:
        if self._git is None and not (self._named or self._unseen_by_git):
            return True
        if not self._is_due():
            return False
        begun_before = self._looks_begun
        with without_clock_jumps():
            async with self._turn:
                if self._latest_look > begun_before:  # it has seen all that this one would
                    return True
                if not self._is_due():
                    return False
                started, self._looks_begun = time.monotonic(), self._looks_begun + 1
                await self._look()
                self._looks, self._latest_look = self._looks + 1, self._looks_begun
                self._next_look = (now := time.monotonic()) + _REST_PER_LOOK * (now - started)
        return True

    def _is_due(self) -> bool:
        return self._looks < _FREE_LOOKS or time.monotonic() >= self._next_look

    async def _look(self) -> None:
        # What is named or deferred while git runs may be too late for this look.
        undone, old = await self._load_undone(), self._state
        named, batch, self._named, self._batch = self._named, self._batch, set(), None
        try:
            state, files = await self._ask_git()
            files |= await self._changes_unseen_by_git(named - files.keys(), state)
            moved = old is not None and state is not None and old.head != state.head
            left = old.head if old and moved and await self._lacks(old.head, "HEAD") else None
        except BaseException:
            self._named, self._batch = self._named | named, batch or self._batch
            raise
        self._state = state
        files = {path: files[path] for path in files if path in named or not self._is_noise(path)}
        found = _effects(files, state.head if state and moved else None)
        notes: dict[str, object] = {}
        if self._note_undoing(undone, files, left, by_work=bool(self._working or batch)):
            notes[self._key] = undone
        if self._working or batch:
            self._credit(found)
        for path in named - self._named:
            self._authors.pop(path, None)
        if batch is not None and found != Effects():
            notes[f"effects:{batch}"] = found
        if notes:
            with trio.CancelScope(shield=True):
                or_halt(await self._store._save_notes(notes))

    async def _ask_git(self) -> tuple[TreeState | None, dict[str, FileChange]]:
        if self._git is None:
            return None, {}
        try:
            state = await take_survey(self._git, self._state)
            return state, await changes_between(self._git, self._state or state, state)
        except OrcaError as error:
            logger.warning("could not see what has changed in %s: %s", self.root, error)
            return None, {}

    async def _changes_unseen_by_git(
        self, named: set[str], state: TreeState | None
    ) -> dict[str, FileChange]:
        """Of the named files that git had no word on, and of the earlier ones that are gone."""

        def find() -> Iterator[tuple[str, FileChange]]:
            for path in named - (state.dirty.keys() if state else set()):
                if (version := version_of(self.root / path)) != ABSENT:
                    yield path, FileChange(_UNKNOWN, version, _UNKNOWN)
            for path, version in earlier.items():
                if version != ABSENT and not os.path.lexists(self.root / path):
                    yield path, FileChange(_UNKNOWN, ABSENT, _UNKNOWN)

        earlier = dict(self._unseen_by_git)
        return await in_thread(lambda: dict(find())) if named or earlier else {}

    def _is_noise(self, path: str) -> bool:
        """Logs and caches change beneath any work, and are emptied without harm."""
        if path.endswith((".log", "nohup.out")) or "__pycache__/" in path:
            return True
        with contextlib.suppress(OSError):
            facts = os.lstat(os.path.join(self.root, path))
            return any(os.path.samestat(facts, os.fstat(stream)) for stream in (1, 2))
        return False

    def _credit(self, found: Effects) -> None:
        self.remember(found)
        authors = {
            path: set(author.with_outer())
            for path in found.files
            if (author := self._authors.get(path)) in self._working and author is not None
        }
        for footprint in self._working if found != Effects() else ():
            own = {
                path: change
                for path, change in found.files.items()
                if path not in authors or footprint in authors[path]
            }
            footprint.absorb(self.root, _effects(own, found.commit))

    def _note_undoing(
        self, undone: _Undone, files: Mapping[str, FileChange], left: str | None, *, by_work: bool
    ) -> bool:
        """Bring the note up to date, and tell whether it has changed."""
        changed = False
        for path, change in files.items():
            changed |= undone.files.pop(path, None) is not None
            if by_work and change.after in self._old_versions.get(path, ()):
                undone.files[path], changed = change.after, True
        if by_work and left is not None:
            undone.commits.append(left)
        return changed or (by_work and left is not None)

    async def _load_undone(self) -> _Undone:
        if self._undone is None:
            saved = or_halt(await self._store.load_note(self._key, _Undone, default=_Undone()))
            self._undone = self._undone or saved
        return self._undone

    # Checking

    async def _file_that_is_gone(self, files: Mapping[str, FileChange]) -> str | None:
        undone = (await self._load_undone()).files

        def gone(versions: Mapping[str, str]) -> str | None:
            old = (
                p for p, v in versions.items() if v in (ABSENT, files[p].before, files[p].committed)
            )
            return next((path for path in old if undone.get(path) != versions[path]), None)

        def read() -> dict[str, str]:
            now = {
                p: version_of(self.root / p, max(change, key=len)) for p, change in files.items()
            }
            return {path: version for path, version in now.items() if version != files[path].after}

        edited = await in_thread(read)
        if path := gone(edited):
            return path
        unexplained = [path for path, version in edited.items() if undone.get(path) != version]
        as_committed = await self._versions_in_git(unexplained)
        return gone({path: v for path, v in as_committed.items() if v != files[path].after})

    async def _versions_in_git(self, paths: list[str]) -> dict[str, str]:
        """With line ends and other filters applied, a restored file is not its blob on disk."""
        plain = [path for path in paths if path.isprintable() and not path.startswith('"')]
        if self._git is not None and plain:
            listing = os.fsencode("\n".join(plain))
            hashing = self._git.invocation("hash-object", "--stdin-paths", stdin=listing)
            with contextlib.suppress(OrcaError):
                return dict(zip(plain, (await hashing.read())[1].decode().split(), strict=True))
        return {}

    async def _has_commit(self, commit: str) -> bool:
        left = (await self._load_undone()).commits
        return not (await self._lacks(commit, "HEAD") and await self._lacks(commit, "HEAD", *left))

    async def _lacks(self, commit: str | None, *tips: str) -> bool:
        if self._git is None or commit is None:
            return commit is not None
        try:
            return bool(await self._git.line("rev-list", "-1", commit, "--not", *tips, "--"))
        except OrcaError:  # git has no such commit any more
            return True


def _effects(files: dict[str, FileChange], commit: str | None) -> Effects:
    now = time.time_ns()
    return Effects(files, commit, now if files else 0, now if commit else 0)


class Watches:
    """The watches of one stored flow."""

    def __init__(self, store: StateStore[Any]) -> None:
        self._store = store
        self._by_root: dict[Path, TreeWatch] = {}
        self._by_directory: dict[Path, TreeWatch] = {}

    def of(self, directory: Path) -> TreeWatch:
        """The watch of the tree around `directory`, which must be a real path."""
        if (watch := self._by_directory.get(directory)) is None:
            root = root_around(directory)
            if (watch := self._by_root.get(place := root or directory)) is None:
                key = f"undone:{self._store._path_to(place)!a}"
                watch = TreeWatch(place, self._store, key, is_git=root is not None)
            self._by_directory[directory] = self._by_root[place] = watch
        return watch

    async def finish(self) -> None:
        """Take the looks that batches are waiting for."""
        for watch in list(self._by_root.values()):
            await watch.finish()
