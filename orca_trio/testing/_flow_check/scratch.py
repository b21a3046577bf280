"""The scratch folder: a repository, its remote and a state folder, which can be wound back."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..._process import guardian
from ..._values.ambient import StrPath, working_in

_IDENTITY = "[user]\n\tname = check_flow\n\temail = check_flow@example.invalid\n"
# These change all the time, and no rerun depends on them.
_BY_PRODUCTS = ("history.jsonl", "summary.json", "-shm")


class SavedFile(NamedTuple):
    """A file, a link or a folder."""

    mode: int
    content: bytes
    """For a link, its target."""
    modified_ns: int


DiskImage: TypeAlias = dict[str, SavedFile]
"""By absolute path, with each folder before what it holds."""


class Scratch:
    """Every run has the same paths, since stores and worktrees remember theirs. It all blocks."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.repository = root / "repository"
        self.environment = _environment_for(self)
        """What each run begins with, since a kill loses the variables that a job has set."""
        self._contents: dict[bytes, bytes] = {}
        self._date = int(time.time())

    def holds(self, path: StrPath) -> bool:
        """Whether a path leads into the folder."""
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def git(self, *arguments: str) -> str:
        """The output of git in the repository."""
        done = subprocess.run(
            ["git", *arguments], cwd=self.repository, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            raise RuntimeError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')}")
        return os.fsdecode(done.stdout)

    def furnish(self, files: Mapping[str, str | bytes]) -> None:
        """Make the repository, with one commit of these files, and an empty `origin`."""
        self.repository.mkdir()
        for name, content in files.items():
            if not (path := (self.repository / name).resolve()).is_relative_to(self.repository):
                raise ValueError(f"files must lie inside the repository, and {name!r} does not")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        origin = str(self.root / "origin.git")
        for place in (["."], ["--bare", origin]):
            self.git("init", "--quiet", "--template=", "--initial-branch=main", *place)
        with open(self.repository / ".git/config", "a") as settings:
            settings.write(_IDENTITY)
        self.git("remote", "add", "origin", origin)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=Start")

    def take_image(self) -> DiskImage:
        """All that is in the folder."""
        image: DiskImage = {}
        folders = [str(self.root)]
        while folders:
            for entry in _entries(folders.pop()):
                # A command that is still running may remove a file at any moment.
                with contextlib.suppress(FileNotFoundError):
                    image[entry.path] = self._read(entry)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        return image

    def restore(self, image: DiskImage) -> None:
        """Put the folder back as it was, and give the process its directory and environment."""
        _empty(str(self.root))
        for path, (mode, content, modified_ns) in image.items():
            if stat.S_ISDIR(mode):
                os.mkdir(path, stat.S_IMODE(mode) | stat.S_IRWXU)
            elif stat.S_ISLNK(mode):
                os.symlink(content, path)
            elif stat.S_ISREG(mode):
                Path(path).write_bytes(content)
                os.chmod(path, stat.S_IMODE(mode))
                os.utime(path, ns=(modified_ns, modified_ns))
        os.chdir(self.repository)
        # A commit that is made again has another hash in real life, however quick a test is.
        self._date += 1
        _set_environment({**self.environment, "GIT_COMMITTER_DATE": f"{self._date} +0000"})

    def _read(self, entry: os.DirEntry[str]) -> SavedFile:
        facts = entry.stat(follow_symlinks=False)
        if stat.S_ISLNK(facts.st_mode):
            return SavedFile(facts.st_mode, os.fsencode(os.readlink(entry)), 0)
        if not stat.S_ISREG(facts.st_mode):
            return SavedFile(facts.st_mode, b"", 0)
        content = Path(entry).read_bytes()
        shared = self._contents.setdefault(content, content)  # most files are in every image
        return SavedFile(facts.st_mode, shared, facts.st_mtime_ns)


def are_alike(one: DiskImage, other: DiskImage) -> bool:
    """Whether a rerun would find the same in both."""

    def essentials(image: DiskImage) -> dict[str, tuple[int, bytes]]:
        return {path: file[:2] for path, file in image.items() if not path.endswith(_BY_PRODUCTS)}

    return essentials(one) == essentials(other)


def _empty(folder: str) -> None:
    """Remove all that a folder holds, even where the job has taken away the right to write."""
    for entry in _entries(folder):
        if entry.is_dir(follow_symlinks=False):
            os.chmod(entry, stat.S_IRWXU)
            _empty(entry.path)
            os.rmdir(entry)
        else:
            os.unlink(entry)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        return list(entries)
    return []


@contextlib.contextmanager
def open_scratch() -> Iterator[Scratch]:
    """Move the whole process to a new folder for the length of a block, and then remove that."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="orca-trio-check-"))
        scratch = Scratch(Path(folder).resolve())
        # This also keeps one guardian alive, where each call of git would start its own.
        guardian.guard_folder(folder)
        stack.callback(guardian.release_folder, folder)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(working_in(Path()))  # in place of the directory of an enclosing flow
        stack.callback(_set_environment, dict(os.environ))
        _set_environment(scratch.environment)
        yield scratch


def _environment_for(scratch: Scratch) -> dict[str, str]:
    # In a git hook, variables such as GIT_DIR lead to the user's own repository.
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name == "GIT_EXEC_PATH"
    }
    state = str(scratch.root / "state")
    return {
        **kept,
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "PWD": str(scratch.repository),
        "PYTHONDONTWRITEBYTECODE": "1",
        "XDG_STATE_HOME": state,
        **({"HOME": state} if sys.platform == "darwin" else {}),  # its state folder is beneath that
    }


def _set_environment(wanted: Mapping[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)
