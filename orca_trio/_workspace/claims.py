"""What a repository remembers of each worktree, and the lock that shows one to be in use.

The record lies in the repository's own git folder, where it outlives the checkout, and where an
agent that is confined to the worktree cannot change it. It has one of three states:

- `making`: git is at work. Nobody has been given the path, so whatever is there may be destroyed.
- `open`: a block has been given the checkout.
- `left`: no block is in it, and there is no checkout unless it holds unsaved work.

An empty file for each record, in a folder that is named after its job, lets a job find its records
without reading those of all the others.

Each state is saved before it is acted on. A process holds a claim for as long as it uses the
worktree, so whoever can take the claim and finds `making` or `open` knows that its process died.
Records are read and written under the repository's write lock. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import Literal

import attrs

from .._files import as_file_errors, make_folders, write_atomically
from .checkout import Checkout, try_lock, unlock

_FOLDER = "orca-worktrees"


def short_hash(*parts: str | None) -> str:
    """A name that stands for these texts, and suits both a file and a branch."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


@attrs.define(kw_only=True)
class WorktreeRecord:
    """One worktree. Its paths start at the git folder, so a copied repository names its own."""

    path: str
    original: str
    branch: str
    """The branch that was made for it."""
    generated: bool
    """Whether the name of that branch is ours, and not the caller's."""
    base: str
    job: str | None
    """The token of the stored flow that it belongs to."""
    blocks: list[str]
    """The keys of that flow's blocks which have entered it."""
    state: Literal["making", "open", "left"] = "left"
    followed: str | None = None
    """Another branch, to which the agent has taken the work."""
    tip: str | None = None
    """Its last commit that was seen, or None if it has never had one."""

    @property
    def work_branch(self) -> str:
        """The branch that holds the work."""
        return self.followed or self.branch


def read_record(git_folder: Path, name: str) -> WorktreeRecord | None:
    """The record of that name, unless it is missing or damaged."""
    file = git_folder / _FOLDER / f"{name}.json"
    with as_file_errors(file), contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return WorktreeRecord(**json.loads(file.read_bytes()))
    return None


def records_of(git_folder: Path, job: str) -> dict[str, WorktreeRecord]:
    """A job's records by name, in the order in which they were last saved."""
    with as_file_errors(index := _index_of(git_folder, job)):
        files = sorted(index.glob("*"), key=lambda file: file.stat().st_mtime_ns)
    records = {file.name: read_record(git_folder, file.name) for file in files}
    return {name: record for name, record in records.items() if record and record.job == job}


def forget_index(git_folder: Path, job: str) -> None:
    """Remove the folder by which a job finds its records."""
    shutil.rmtree(_index_of(git_folder, job), ignore_errors=True)


def _index_of(git_folder: Path, job: str) -> Path:
    return git_folder / _FOLDER / "jobs" / job


@attrs.define(eq=False)
class WorktreeClaim:
    """The sole right to a worktree, from `take` until `release` or the death of the process."""

    repository: Checkout
    """Runs git in the git folder, which is there even if the original checkout is not."""
    name: str
    record: WorktreeRecord
    _descriptor: int | None = None

    @property
    def checkout(self) -> Checkout:
        """Runs git in the worktree."""
        return self._at(self.record.path)

    @property
    def original(self) -> Checkout:
        """Runs git in the checkout that the worktree is a copy of."""
        return self._at(self.record.original)

    @property
    def settings_file(self) -> Path:
        """Where git settings for this worktree alone are kept, if it needs any."""
        return self._file("config")

    def take(self) -> bool:
        """Take the claim, unless a living process has it, this one included."""
        with as_file_errors(file := self._file("live")):
            file.parent.mkdir(exist_ok=True)
            while self._descriptor is None:
                descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
                if not try_lock(descriptor):
                    os.close(descriptor)
                    return False
                if os.fstat(descriptor).st_nlink:
                    self._descriptor = descriptor
                else:  # its last holder removed it just after we had opened it
                    os.close(descriptor)
        return True

    def release(self) -> None:
        """Give up the claim, if it was taken."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._file("live").unlink()
            unlock(self._descriptor)
            self._descriptor = None

    def save(self, state: Literal["making", "open", "left"]) -> None:
        """Write the record durably."""
        self.record.state = state
        with as_file_errors(file := self._file("json")):
            if self.record.job is not None:
                make_folders(index := _index_of(self.repository.directory, self.record.job))
                (index / self.name).touch()
            write_atomically(file, json.dumps(attrs.asdict(self.record)).encode())

    def forget(self) -> None:
        """Remove the record, and all that is kept beside it."""
        self.forget_checkout()
        self._remove("json")
        if self.record.job is not None:
            with contextlib.suppress(OSError):
                index = _index_of(self.repository.directory, self.record.job)
                (index / self.name).unlink()
                index.rmdir()

    def seconds_unused(self) -> float:
        """How long ago the record was last saved."""
        with as_file_errors(file := self._file("json")):
            return time.time() - file.stat().st_mtime

    def forget_checkout(self) -> None:
        """Remove what is kept beside the record for as long as there is a checkout."""
        self._remove("edits")
        self._remove("config")

    def note_edit(self, path: Path) -> None:
        """Remember, even across a kill, that an agent's tool has written to this file."""
        with contextlib.suppress(OSError), self._file("edits").open("ab") as stream:
            stream.write(os.fsencode(path) + b"\0")

    def edits(self) -> set[str]:
        """The paths that were given to `note_edit`."""
        with as_file_errors(file := self._file("edits")):
            listing = file.read_bytes() if file.exists() else b""
        return set(os.fsdecode(listing).split("\0")[:-1])

    def _at(self, path: str) -> Checkout:
        return self.repository.at(Path(os.path.normpath(self.repository.directory / path)))

    def _file(self, kind: str) -> Path:
        return self.repository.directory / _FOLDER / f"{self.name}.{kind}"

    def _remove(self, kind: str) -> None:
        with as_file_errors(file := self._file(kind)):
            file.unlink(missing_ok=True)
