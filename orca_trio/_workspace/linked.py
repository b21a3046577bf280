"""A linked checkout on disk: its folder, and its *entry* beneath `worktrees` in the git folder.

Git cannot remove a checkout that has submodules, and a kill in the middle of its removal leaves
what looks like an agent's deletions. So removal is done here, starting with one rename. Everything
here blocks.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import stat
from pathlib import Path

from .._files import as_file_errors
from .._logs import logger
from .._values.errors import FileSystemError

# Not under .git, where agent CLIs refuse to write, nor in a temporary folder that a reboot clears.
CHECKOUTS_FOLDER = ".orca-worktrees"


def make_folder(folder: Path) -> None:
    """Make a folder and those above it, unless it is there."""
    with as_file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)


def make_hidden_folder(folder: Path, git_folder: Path) -> None:
    """Make the folder of checkouts, and have git ignore it."""
    make_folder(folder)
    with as_file_errors(folder):
        if not (own_rules := folder / ".gitignore").exists():
            own_rules.write_text("*\n")
    # `git clean -x` spares the checkouts, but not the file above.
    make_folder(git_folder / "info")
    rule = f"/{CHECKOUTS_FOLDER}/".encode()
    with as_file_errors(file := git_folder / "info/exclude"), file.open("ab+") as stream:
        stream.seek(0)
        if rule not in stream.read().splitlines():
            stream.write(b"\n%b\n" % rule)


def entry_of(path: Path, git_folder: Path) -> Path | None:
    """The entry of the checkout at `path`, if the two name each other."""
    entry = _named_by(path / ".git")
    if entry is None or entry.parent != git_folder / "worktrees":
        return None
    return entry if _named_by(entry / "gitdir") == path.resolve() / ".git" else None


def git_folder_of(root: Path) -> Path:
    """The folder in which git keeps the HEAD and the index of a working tree."""
    return _named_by(root / ".git") or root / ".git"


def branch_in(entry: Path) -> str | None:
    """The branch that a checkout is on, if that can be told without starting git."""
    with contextlib.suppress(FileSystemError):
        on_branch, name = _text_of(entry / "HEAD").partition("ref: refs/heads/")[1:]
        if on_branch and not name.startswith("."):  # a reftable has only a placeholder here
            return name
    return None


def has_files(folder: Path) -> bool:
    """Whether there is anything but folders beneath it."""
    return any(files for _, _, files in os.walk(folder))


def remove_checkout(path: Path, git_folder: Path) -> None:
    """Remove a checkout and its entry, whatever they hold, and the remains of earlier removals."""
    with as_file_errors(path), contextlib.suppress(FileNotFoundError):
        path.rename(f"{path}.removed-{os.urandom(4).hex()}")
    name = glob.escape(path.name)
    for entry in (git_folder / "worktrees").glob(f"{name}*"):
        if _is_dead(entry, path, git_folder):
            # Git passes over an entry that lacks this file, and dies on one that lacks others.
            with as_file_errors(entry):
                (entry / "gitdir").unlink(missing_ok=True)
            _remove_tree(entry)
    for remains in path.parent.glob(f"{name}.removed-*"):
        _remove_tree(remains)


def clear_place(path: Path, git_folder: Path) -> None:
    """Make room for a checkout where git knows of none. Any files there are moved aside."""
    if has_files(path):
        with as_file_errors(path):
            aside = path.rename(f"{path}.saved-{os.urandom(4).hex()}")
        logger.warning("%s is no checkout of this repository, and was moved to %s", path, aside)
    remove_checkout(path, git_folder)


def remove_stale_locks(entry: Path | None, git_folder: Path, branches: set[str]) -> None:
    """Remove the lock files that a killed git has left in a checkout and on its branches."""
    locks = [git_folder / f"refs/heads/{branch}.lock" for branch in branches]
    for lock in (*locks, *(entry.rglob("*.lock") if entry else ())):
        with contextlib.suppress(OSError):
            lock.unlink()


def _is_dead(entry: Path, path: Path, git_folder: Path) -> bool:
    pointer = _named_by(entry / "gitdir")
    if pointer is None or pointer.parent == path.resolve():
        return True
    # The user has moved it, maybe to a disk that is absent, which is what git's lock is for.
    return not (entry / "locked").exists() and entry_of(pointer.parent, git_folder) != entry


def _named_by(pointer: Path) -> Path | None:
    text = _text_of(pointer).removeprefix("gitdir: ")
    return Path(os.path.realpath(pointer.parent / text)) if text and "\0" not in text else None


def _text_of(file: Path) -> str:
    # An agent may have put anything in its place, and opening a pipe would never return.
    with as_file_errors(file):
        return os.fsdecode(file.read_bytes()).rstrip("\r\n") if os.path.isfile(file) else ""


def _remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        if folder.is_symlink():
            folder.unlink()
        # Some tools, such as Go, make the folders of their caches read-only.
        for parent, names, _ in os.walk(folder):
            for inner in (os.path.join(parent, name) for name in names):
                if not os.path.islink(inner):
                    os.chmod(inner, stat.S_IRWXU)
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        logger.warning("could not remove %s: %s", folder, error)
