"""Lists what a repository would have git run, and where it would have git push. It blocks."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from os.path import basename, dirname, isdir, isfile, join, realpath
from typing import Literal, NamedTuple, cast

from .formats import content_of, gitlinks_in, path_from, settings_in

Kind = Literal["hook", "command", "transport", "address"]
"""A `transport` is a command that runs only when git calls on another repository."""

_KINDS: dict[Kind, str] = {
    "hook": r"core\.hookspath",
    "address": r"(url|http)\..*|(remote\..*|lfs)\.(\w*url|proxy)",
    "transport": r"protocol\..*|credential\.(.*\.)?helper|extensions\.partialclone"
    r"|remote\..*\.(uploadpack|receivepack|vcs|promisor)|core\.(sshcommand|gitproxy)",
    "command": r"(filter|hook|include|includeif)\..*|gpg\..*(program|command)"
    r"|lfs\.((extension|customtransfer)\..*|storage)|gc\.recentobjectshook"
    r"|(diff|merge|trailer)\.(.*\.)?(command|cmd|textconv|external|driver)"
    r"|core\.(alternaterefscommand|fsmonitor|worktree)",
}
_KEY = re.compile("|".join(f"(?P<{kind}>{keys})" for kind, keys in _KINDS.items()), re.DOTALL)
# `git lfs install --local` writes the first, which run nothing but Git LFS.
_HARMLESS = re.compile(
    r"filter\.lfs\.\w+=git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?"
    r"|(filter\..*\.required|core\.fsmonitor|merge\..*\.driver)=(true|false)"
    r"|(protocol\.(version|file\.allow)|http\.(postbuffer|version|lowspeed\w+))=[\w./]*"
)
# Git LFS adds these by itself when it is first used, and a push without them would lose files.
_HOOK_OF_LFS = re.compile(
    r"#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| "
    r'\{ (echo|printf) >&2( "([^"$`\\]|\\n)*")+; exit 2; \}\ngit lfs [a-z-]+ "\$@"\n'
)
_HOOK = re.compile(r"(pre|post|prepare|commit|reference)-.*(?<!\.sample)")


class Trap(NamedTuple):
    """A hook or a setting that would do harm if an agent had chosen it."""

    kind: Kind
    name: str
    """The name of the hook, or the key of the setting."""
    file: str
    value: str
    home: str
    """The git folder that it belongs to, or else the folder of an included file."""
    digest: str
    """A hash of its place, a colon, and a hash of its value, which may hold a secret."""
    is_harmless: bool = False
    """Whether it may run whoever wrote it."""

    def __str__(self) -> str:
        return f"the hook {self.file}" if "." not in self.name else f"{self.name} in {self.file}"


class Repository:
    """One git folder, with the working tree that leads to it."""

    def __init__(self, root: str, folder: str) -> None:
        self.root, self.folder = root, folder
        self.common = _named_in(join(folder, "commondir"), folder) or folder
        files = join(self.common, "config"), join(folder, "config.worktree")
        self._settings = [setting for file in files for setting in settings_in(file)]

    def settings(self) -> Iterator[Trap]:
        """The settings that name a command, an address or a folder of hooks."""
        for file, key, value in self._settings:
            if (found := _KEY.fullmatch(key)) and not _HARMLESS.fullmatch(f"{key}={value}"):
                yield _trap(cast(Kind, found.lastgroup), key, file, value, dirname(realpath(file)))

    def hooks(self, *other_roots: str) -> Iterator[Trap]:
        """The hooks. One that is checked out in several worktrees is the same in each."""
        paths = [value for _, key, value in self._settings if key == "core.hookspath"]
        moved = (path_from(root, path) for root in (self.root, *other_roots) for path in paths)
        for folder in (join(self.common, "hooks"), *moved):
            for file in hooks_in(folder):
                # The copy of a submodule runs the hooks in the git folder of the original.
                home = above if _is_git_folder(above := realpath(dirname(folder))) else self.common
                trap = _trap("hook", basename(file), file, os.fsdecode(content_of(file)), home)
                yield trap._replace(is_harmless=bool(_HOOK_OF_LFS.fullmatch(trap.value)))

    def inner_repositories(self) -> Iterator[Repository]:
        """Those that the index names, in each of which `git status` runs a git of its own."""
        is_long = any(s[1:] == ("extensions.objectformat", "sha256") for s in self._settings)
        for path in gitlinks_in(self.folder, 32 if is_long else 20):
            if folder := _git_folder_at(root := join(self.root, path)):
                yield Repository(root, folder)


def repositories_around(directory: str) -> list[Repository]:
    """The repository that git would find from a real path, after any that it might find first."""
    found = []
    while True:
        if folder := _git_folder_at(directory):
            found.append(Repository(directory, folder))
        if _is_git_folder(directory):  # git takes this for a bare repository
            found.append(Repository(directory, directory))
        if folder or directory == (directory := dirname(directory)):
            return found


def repositories_for(directory: str) -> list[Repository]:
    """Those around a real path. Outside any, those in the folders that it holds."""
    if around := repositories_around(directory):
        return around
    roots = (join(directory, name) for name in names_in(directory))
    return [Repository(root, folder) for root in roots if (folder := _git_folder_at(root))]


def modules_of(git_folder: str) -> Iterator[str]:
    """The git folders of the submodules that are kept in this one, and of theirs."""
    for folder, inner, files in os.walk(join(git_folder, "modules")):
        if "HEAD" in files:
            inner.clear()
            yield folder
            yield from modules_of(folder)


def hooks_in(folder: str) -> list[str]:
    """The files in a folder that git would run as hooks."""
    files = (join(folder, name) for name in names_in(folder) if _HOOK.fullmatch(name))
    return [file for file in files if os.access(file, os.X_OK)]


def birth_of(home: str) -> int | None:
    """What tells a git folder from an earlier one at the same path. None if there is no folder."""
    with suppress(OSError):
        if _is_git_folder(home):  # git writes this file once, as it makes the repository
            return os.stat(join(home, "description")).st_mtime_ns
    return 0 if isdir(home) else None


def _trap(kind: Kind, name: str, file: str, value: str, home: str) -> Trap:
    parts = (home, birth_of(home), name), value
    hashes = (hashlib.sha256(ascii(part).encode()).hexdigest()[:32] for part in parts)
    return Trap(kind, name, file, value, home, ":".join(hashes))


def _git_folder_at(root: str) -> str | None:
    if not isdir(entry := join(root, ".git")):
        return _named_in(entry, root)
    return realpath(entry) if _is_git_folder(entry) else None


def _is_git_folder(folder: str) -> bool:
    return os.path.lexists(join(folder, "HEAD")) and (
        isdir(join(folder, "objects")) or isfile(join(folder, "commondir"))
    )


def _named_in(pointer: str, start: str) -> str | None:
    text = os.fsdecode(content_of(pointer)).rstrip("\r\n").removeprefix("gitdir: ")
    return realpath(join(start, text.partition("\0")[0])) if text else None


def names_in(folder: str) -> list[str]:
    """What a folder holds, if it can be listed."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)
    return []
