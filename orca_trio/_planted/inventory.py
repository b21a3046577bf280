"""Lists what a repository would have git run, and where it would have git push. It blocks."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from os.path import dirname, isdir, isfile, join, realpath
from typing import Literal, NamedTuple

from .formats import content_of, gitlinks_in, path_from, settings_in

_COMMAND = re.compile(
    r"(filter|hook|include|includeif|protocol)\..*|credential\.(.*\.)?helper"
    r"|lfs\.((extension|customtransfer)\..*|storage)|gpg\..*(program|command)"
    r"|(diff|merge|trailer)\.(.*\.)?(command|cmd|textconv|external|driver)"
    r"|remote\..*\.(uploadpack|receivepack|vcs|promisor)|extensions\.partialclone"
    r"|core\.(sshcommand|gitproxy|alternaterefscommand|fsmonitor|worktree)|gc\.recentobjectshook",
    re.DOTALL,
)
_ADDRESS = re.compile(r"(url|http)\..*|(remote\..*|lfs)\.(\w*url|proxy)", re.DOTALL)
# `git lfs install --local` writes these, and they run nothing but Git LFS.
_HARMLESS = re.compile(
    r"filter\.lfs\.\w+=git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?"
    r"|(filter\..*\.required|core\.fsmonitor)=(true|false)"
)
# Git LFS adds these by itself when it is first used, and a push without them would lose files.
_HOOK_OF_LFS = re.compile(
    rb"#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| "
    rb'\{ (echo|printf) >&2( "([^"$`\\]|\\n)*")+; exit 2; \}\ngit lfs [a-z-]+ "\$@"\n'
)
_HOOK = re.compile(r"(pre|post|prepare|commit|reference)-.*(?<!\.sample)")


class Trap(NamedTuple):
    """A hook or a setting that would do harm if an agent had chosen it."""

    kind: Literal["hook", "command", "address"]
    name: str
    """The name of the hook, or the key of the setting."""
    file: str
    digest: str
    """Its kind, and a hash of what it says. The text itself may hold a secret."""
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
            if key == "core.hookspath":
                yield _trap("hook", key, file, (file, key, value))
            elif _ADDRESS.fullmatch(key):
                yield _trap("address", key, file, (file, key, value))
            elif _COMMAND.fullmatch(key) and not _HARMLESS.fullmatch(f"{key}={value}"):
                yield _trap("command", key, file, (file, key, value))

    def hooks(self) -> Iterator[Trap]:
        """The hooks. One that is checked out in several worktrees is the same in each."""
        moved = (path_from(self.root, v) for _, key, v in self._settings if key == "core.hookspath")
        for folder in (join(self.common, "hooks"), *moved):
            for name in filter(_HOOK.fullmatch, _names_in(folder)):
                if os.access(file := join(folder, name), os.X_OK):
                    trap = _trap("hook", name, file, (self.common, name, text := content_of(file)))
                    yield trap._replace(is_harmless=bool(_HOOK_OF_LFS.fullmatch(text)))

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
    roots = (join(directory, name) for name in _names_in(directory))
    return [Repository(root, folder) for root in roots if (folder := _git_folder_at(root))]


def modules_of(git_folder: str) -> Iterator[str]:
    """The git folders of the submodules that are kept in this one, and of theirs."""
    for folder, inner, files in os.walk(join(git_folder, "modules")):
        if "HEAD" in files:
            inner.clear()
            yield folder
            yield from modules_of(folder)


def _trap(kind: Literal["hook", "command", "address"], name: str, file: str, says: object) -> Trap:
    return Trap(kind, name, file, f"{kind} {hashlib.sha256(ascii(says).encode()).hexdigest()[:32]}")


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


def _names_in(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)
    return []
