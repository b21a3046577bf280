"""What a stored flow leaves behind when it is killed, so that its rerun can tell whose is whose.

While the flow runs, it keeps a file, its *trail*. The files that it is seen to change are added to
that, and a thread keeps the trail's time up to date. If the host is killed, the guardian ends the
agents and then adds git's list of the dirty files. So the trail's time is the end of the run, and
whatever was written later is the user's. When the guardian dies too, as in a power cut, there is no
list, and that time is known only to within a few seconds.

Each record has the form that `git status --porcelain -z` gives: two letters, a space and a path.
Everything here blocks. It is all best effort: without a trail, a rerun merely knows less.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import attrs

from .._process import guardian
from .marks import facts_of

_PREFIX = "orca-trail-"
_EDITED, _CHANGED, _LISTED = "ed", "ch", "##"  # the last opens git's list
_BEAT_SECONDS = 1.0
_DOUBT_NS = 3 * 10**9
# Nobody is left to tell the user's filters from an agent's, so all are turned off. That can only
# add files to the list. Inner repositories are entered only if the filters of each are known.
_STATUS_WITHOUT_FILTERS = r"""
unset GIT_INDEX_FILE
export GIT_DIR=.git GIT_WORK_TREE=. GIT_OPTIONAL_LOCKS=0 GIT_ALLOW_PROTOCOL=
export GIT_CONFIG_PARAMETERS="${GIT_CONFIG_PARAMETERS:+$GIT_CONFIG_PARAMETERS }'core.fsmonitor='"
list='git config --name-only --get-regexp "^filter\." || :'
inner=$(git submodule --quiet foreach --recursive "$list") && ignored=none || ignored=dirty
count=${GIT_CONFIG_COUNT:-0}
{ eval "$list"; printf '%s\n' "$inner"; } | {
    while IFS= read -r key; do
        [ -n "$key" ] || continue
        export "GIT_CONFIG_KEY_$count=$key" "GIT_CONFIG_VALUE_$count="
        count=$((count + 1))
    done
    GIT_CONFIG_COUNT=$count git status --porcelain -z --branch --no-ahead-behind --no-renames \
        --untracked-files=all --ignore-submodules=$ignored
}
"""
_LIST_DIRTY_FILES = ("/bin/sh", "-c", _STATUS_WITHOUT_FILTERS)


class Trail:
    """The trail of the present run. Making one raises `OSError`."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.file = folder / f"{_PREFIX}{os.urandom(8).hex()}"
        self._root = root
        self._ended = threading.Event()
        self._turn = threading.Lock()
        # It stays open, so that an agent cannot redirect the writes by putting a link in its place.
        self._descriptor = os.open(
            self.file, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600
        )
        with suppress(OSError):
            guardian.leave_will(self.file, _LIST_DIRTY_FILES, root)
        with suppress(RuntimeError):
            threading.Thread(target=self._beat, name="orca-trio-trail", daemon=True).start()

    def note_edit(self, file: Path) -> None:
        """Add a file that an agent's edit tool is called on."""
        if (real := Path(os.path.realpath(file))).is_relative_to(self._root):
            self._add(_EDITED, [real.relative_to(self._root).as_posix()])

    def note_changes(self, paths: Iterable[str]) -> None:
        """Add files that a run, a stage or a cycle has changed."""
        self._add(_CHANGED, paths)

    def close(self, *, remove: bool) -> None:
        """Stop keeping it."""
        guardian.revoke_will(self.file)
        with self._turn:
            self._ended.set()
            os.close(self._descriptor)
        if remove:
            remove_trail(self.file)

    def _add(self, kind: str, paths: Iterable[str]) -> None:
        with self._turn, suppress(OSError):
            if not self._ended.is_set():
                os.write(self._descriptor, os.fsencode("".join(f"{kind} {p}\0" for p in paths)))

    def _beat(self) -> None:
        # A thread goes by real time, and goes on while the program blocks the event loop.
        while not self._ended.wait(_BEAT_SECONDS):
            with self._turn, suppress(OSError):
                if not self._ended.is_set():
                    os.utime(self._descriptor)


def remove_trail(file: Path) -> None:
    """Remove a trail, if it is there."""
    with suppress(OSError):
        file.unlink()


@attrs.frozen
class KilledRun:
    """What a trail tells. Paths are from the root."""

    root: Path
    ended_ns: int
    edited: set[str]
    """The files that agents wrote with an edit tool."""
    changed: set[str]
    """Those, and the others that it was seen to change."""
    dirty: dict[str, str] | None
    """Git's two letters for each file that was dirty at the end, or None if there is no list."""

    def is_as_left(self, path: str) -> bool:
        """Whether a file that is dirty has, as far as can be told, not changed since the end."""
        if self.dirty is not None and path not in self.dirty and path not in self.edited:
            return False
        if (facts := facts_of(f"{self.root}/{path}")) is None:
            return self.dirty is None or "D" in self.dirty.get(path, "")
        return facts.st_mtime_ns <= self.ended_ns

    def may_have_changed(self, path: str, *, was_users: bool) -> bool:
        """Whether the run may have left uncommitted work in a file."""
        if self.dirty is None:
            return path in self.changed
        return path in self.dirty and (path in self.changed or not was_users)


def read_trail(file: Path, root: Path) -> KilledRun | None:
    """What the trail of an earlier run tells, or None if it is gone."""
    try:
        if not file.is_file():
            return None
        text, ended_ns = os.fsdecode(file.read_bytes()), file.stat().st_mtime_ns
    except OSError:
        return None
    records = [(record[:2], record[3:].removesuffix("/")) for record in text.split("\0")[:-1]]
    edited = {path for kind, path in records if kind == _EDITED}
    changed = edited | {path for kind, path in records if kind == _CHANGED}
    if all(kind != _LISTED for kind, _ in records):
        return KilledRun(root, ended_ns + _DOUBT_NS, edited, changed, None)
    dirty = {path: kind for kind, path in records if kind not in (_EDITED, _CHANGED, _LISTED)}
    return KilledRun(root, ended_ns, edited, changed, dirty)
