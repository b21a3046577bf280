"""The folders of jobs, in the user's state folder. Everything here blocks.

A job has one lock. Whoever runs the job or forgets it holds that alone, and the system frees it
when its holder dies. Whoever only asks whether the job is running shares it for an instant, so a
claim that is refused asks the same question, and tries again unless the answer is yes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from ..._files import as_file_errors, make_folders, write_atomically
from ..._values.errors import FileSystemError

if TYPE_CHECKING:
    from ..._stores.place import WriterLock

_IDENTITY = "job.json"
_LOCK = "lock"
_FORGOTTEN = "forgotten-"
_CLAIM_SECONDS = 2.0


def jobs_folder() -> Path:
    """The folder that holds all the user's jobs. `_sandbox/places.py` hides it from agents."""
    import platformdirs

    folder = platformdirs.user_state_path("orca-trio", appauthor=False)
    # The XDG rules say to ignore a relative path, which would name another place after a chdir.
    return (folder if folder.is_absolute() else Path.home() / ".local/state/orca-trio") / "jobs"


@attrs.frozen
class JobFolder:
    """Where one job keeps its store and its history. The folder need not exist yet."""

    path: Path
    name: str
    repository: Path
    """The real root of its working tree, or its directory if that is in none."""

    @staticmethod
    def of(name: str, repository: Path) -> JobFolder:
        """The folder of the job that has this name there."""
        key = hashlib.sha256(json.dumps([str(repository), name]).encode()).hexdigest()[:32]
        return JobFolder(jobs_folder() / key, name, repository)

    @property
    def store(self) -> Path:
        return self.path / "store.db"

    @property
    def history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def worktrees(self) -> Path:
        return self.path / "worktrees.json"

    def is_running(self) -> bool:
        """Whether any process holds the job."""
        import fcntl

        try:
            with open(self.path / _LOCK, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def claim(self) -> WriterLock:
        """Make the folder if need be, and hold the job. Raises `FileSystemError`."""
        deadline = time.monotonic() + _CLAIM_SECONDS
        with as_file_errors(self.path):
            while True:
                try:
                    return self._try_to_claim()
                except (FileSystemError, FileNotFoundError):
                    if self.is_running():
                        problem = f"the job {self.name!r} is running already; let it end first"
                        raise FileSystemError(str(self.repository), problem) from None
                    if time.monotonic() > deadline:
                        raise
                time.sleep(0.001)

    def keep_private(self) -> None:
        """Give each file the mode that the folder has, so that a copy of one is private too."""
        for file in self.path.iterdir():
            with contextlib.suppress(OSError):  # some file systems have no modes
                file.chmod(0o600)

    def forget(self, lock: WriterLock | None = None) -> None:
        """Remove the folder, and release the job's `lock`, which by default is claimed first.

        This leaves the job's worktrees behind; `forget_job` sees to those too.

        Raises:
            FileSystemError: If the job is running.
        """
        lock = lock or self.claim()
        with as_file_errors(self.path):
            try:
                # One rename, so that neither a kill nor a new start can find half of a job.
                self.path.rename(self.path.with_name(_FORGOTTEN + os.urandom(8).hex()))
            finally:
                lock.release()
            for remains in self.path.parent.glob(f"{_FORGOTTEN}*"):
                with contextlib.suppress(FileNotFoundError):  # another process is at it too
                    shutil.rmtree(remains)

    def _try_to_claim(self) -> WriterLock:
        from ..._stores.place import WriterLock, ignore_folder

        if not self.path.is_dir():
            make_folders(self.path.parents[2])
            for folder in (self.path.parents[1], self.path.parent, self.path):
                folder.mkdir(0o700, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            lock = WriterLock(self.path / _LOCK, store=self.path)
            on_failure.callback(lock.release)
            lock.confirm()  # the job may have been forgotten since the file was opened
            if _read_folder(self.path) is None:
                ignore_folder(self.path)  # the state folder may lie in a repository of dotfiles
                identity = {"name": self.name, "repository": str(self.repository)}
                write_atomically(self.path / _IDENTITY, json.dumps(identity).encode())
            on_failure.pop_all()
        return lock


def all_job_folders() -> list[JobFolder]:
    """The folders of the user's jobs, in every repository."""
    paths = jobs_folder().glob("*")
    found = (_read_folder(path) for path in paths if not path.name.startswith(_FORGOTTEN))
    return [folder for folder in found if folder is not None]


def _read_folder(path: Path) -> JobFolder | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads((path / _IDENTITY).read_bytes()):
            case {"name": str(name), "repository": str(repository)}:
                return JobFolder(path, name, Path(repository))
    return None
