"""Notes which hooks and settings appear while something confined can write them.

A watch opens with a list of what the repositories in reach have, and closes by listing them again.
If nothing is new, it is dropped. Otherwise it stays, until the user deletes it or the repository.
Each watch is a file in the user's state folder, so that it holds for other processes and outlasts a
kill; the next to read the watch of a dead process closes it. Everything here blocks.
"""

from __future__ import annotations

import functools
import json
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from os.path import basename, join, realpath
from pathlib import Path

import msgspec

from .._logs import logger
from .._process.descriptors import using_reserve
from .formats import content_of
from .inventory import (
    Repository,
    Trap,
    birth_of,
    modules_of,
    names_in,
    repositories_around,
    repositories_for,
)


class WatchFindings(msgspec.Struct):
    """What has changed under a watch. Traps are named by their digests."""

    planted: set[str]
    removed: set[str]
    homes: dict[str, int | None]
    """Those of the planted traps, each with its birth."""


class Watch(msgspec.Struct):
    """Traps are named by their digests."""

    file: str
    owner: int
    folders: list[str]
    git_folders: list[str]
    exempt: list[str]
    """The hooks and settings that `Sandbox.write` names, or that a worktree has out of reach."""
    before: set[str]
    closed_with: WatchFindings | None = None

    def may_know_of(self, paths: Iterable[str]) -> bool:
        """False if it is open, and so costly to ask, and none of these paths is in its reach."""
        reach = tuple(join(folder, "") for folder in (*self.folders, *self.git_folders))
        return self.closed_with is not None or any(f"{path}/".startswith(reach) for path in paths)

    def findings(self) -> WatchFindings:
        """What it found as it closed, or else what has changed so far."""
        if self.closed_with is not None:
            return self.closed_with
        exempt, present = tuple(f"{path}/" for path in self.exempt), list(_traps(self.folders))
        new = [trap for trap in present if not (trap.digest in self.before or trap.is_harmless)]
        new = [trap for trap in new if not f"{trap.file}/".startswith(exempt)]
        removed = self.before.difference(trap.digest for trap in present)
        homes = {trap.home: birth_of(trap.home) for trap in new}
        return WatchFindings({trap.digest for trap in new}, removed, homes)


_OF_GIT = ("hooks", "config")

Reach = tuple[str, ...]
_turn = threading.Lock()
_open: dict[Reach, Watch] = {}
_holders = Counter[Reach]()
_unsaved: list[Watch] = []
"""Closed watches for which the state folder had no room."""


def _renew_lock() -> None:
    global _turn  # a thread that a fork has left behind may hold it
    _turn = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def all_watches() -> list[Watch]:
    """The watches of every process, open or closed."""
    with _turn:
        own = {watch.file: watch for watch in (*_open.values(), *_unsaved)}
        others = _saved(state_folder(), own)
        for watch in others:
            _bring_up_to_date(watch)
    return [*own.values(), *others]


def hold(cwd: Path, write: Iterable[str]) -> Reach:
    """Open a watch over these places, or share the one that is open."""
    reach = tuple(realpath(cwd / os.path.expanduser(path)) for path in (".", *write))
    _tidy_once(state_folder())
    with _turn:
        if reach not in _open:
            _open[reach] = _begin(reach)
        _holders[reach] += 1
    return reach


@functools.cache
def _tidy_once(folder: str) -> None:
    """A watch that a kill has left open would take all that the user does later for the agent's."""
    with suppress(OSError):
        all_watches()


def _begin(reach: Reach) -> Watch:
    around = [repository for each in reach for repository in repositories_around(each)]
    # The roots are named too, since a new repository in `cwd` would hide the one around it.
    folders = list(dict.fromkeys((*reach, *(each.root for each in around))))
    exempt = [path for path in reach[1:] if basename(path) in _OF_GIT]
    writable = tuple(f"{path}/" for path in (*reach, "/tmp", realpath(tempfile.gettempdir())))
    for each in around:
        if each.common != each.folder and not f"{each.common}/".startswith(writable):
            exempt += (join(each.common, name) for name in _OF_GIT)
    file = join(state_folder(), f"{os.urandom(8).hex()}.json")
    before = {trap.digest for trap in _traps(folders)}
    watch = Watch(file, os.getpid(), folders, [each.common for each in around], exempt, before)
    _save(watch)
    return watch


def release(reach: Reach) -> None:
    """Undo `hold`. The last holder closes the watch."""
    with _turn:
        _holders[reach] -= 1
        if not _holders[reach]:
            del _holders[reach]
            watch = _open.pop(reach)
            with suppress(OSError):  # it then stays open, which errs on the safe side
                using_reserve(lambda: _close(watch))


def _close(watch: Watch) -> None:
    watch.closed_with = found = watch.findings()
    if not found.planted or _is_on_record(found):
        _discard(watch)
    elif not _save(watch):
        _unsaved.append(watch)


def _is_on_record(found: WatchFindings) -> bool:
    """A job that plants the same each night leaves one file."""
    return any(watch.closed_with == found for watch in _saved(state_folder(), ()))


def _traps(folders: Iterable[str]) -> Iterator[Trap]:
    found = {(each.root, each.folder): each for f in folders for each in repositories_for(f)}
    modules = {module for _, folder in found for module in modules_of(folder)}
    for repository in (*found.values(), *(Repository(module, module) for module in modules)):
        yield from repository.hooks()
        # Every submodule names its working tree, also one that an agent has checked out.
        is_module = repository.folder in modules
        yield from (t for t in repository.settings() if not is_module or t.name != "core.worktree")


def state_folder() -> str:
    """Where the watches are saved."""
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return join(state, "orca-trio", "git-watches")


def _saved(folder: str, but_for: Container[str]) -> list[Watch]:
    found = []
    for file in (join(folder, name) for name in names_in(folder) if name.endswith(".json")):
        if file not in but_for:
            with suppress(ValueError, TypeError):  # it has just been dropped
                found.append(msgspec.convert({**json.loads(content_of(file)), "file": file}, Watch))
    return found


def _save(watch: Watch) -> bool:
    try:
        os.makedirs(os.path.dirname(watch.file), 0o700, exist_ok=True)
        # The standard encoder is the one that takes file names which are not UTF-8.
        draft = Path(f"{watch.file}.{os.getpid()}")
        draft.write_text(json.dumps(msgspec.to_builtins(watch)))
        draft.replace(watch.file)
    except OSError as error:
        logger.debug("what an agent adds to git's hooks is known only to this process: %s", error)
        return False
    return True


def _bring_up_to_date(watch: Watch) -> None:
    if (found := watch.closed_with) is None:
        # In a container, a process has the same id as the one before it.
        if watch.owner == os.getpid() or not _is_alive(watch.owner):
            with suppress(OSError):  # another repository's trouble must not stop this one's git
                _close(watch)
    elif all(birth_of(home) != birth for home, birth in found.homes.items()):
        _discard(watch)


def _discard(watch: Watch) -> None:
    with suppress(OSError):
        os.unlink(watch.file)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
