"""Git, files, commands and GitHub: the real ones, unless a flow has put in its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec

from .._values.ambient import StrPath
from .changes import StatusEntry
from .commands import DEFAULT_TIMEOUT, Command, CommandOutput
from .files import FileSystem
from .github import GitHub, Issue, PullRequest
from .repository import Git
from .worktrees import Worktree

__all__ = [
    "Command",
    "CommandOutput",
    "FileSystem",
    "Git",
    "GitHub",
    "Issue",
    "PullRequest",
    "StatusEntry",
    "Worktree",
    "command",
    "fs",
    "gh",
    "git",
]


class _Overrides(msgspec.Struct, frozen=True):
    git: Git | None = None
    fs: FileSystem | None = None
    command: Command | None = None
    gh: GitHub | None = None


_overrides = ContextVar("orca_trio.tools", default=_Overrides())  # noqa: B039  # it is immutable


@contextmanager
def overriding(
    *,
    git: Git | None = None,
    fs: FileSystem | None = None,
    command: Command | None = None,
    gh: GitHub | None = None,
) -> Iterator[None]:
    """Replace tools for everything beneath the block. Those not given stay as they were."""
    outer = _overrides.get()
    merged = _Overrides(
        outer.git if git is None else git,
        outer.fs if fs is None else fs,
        outer.command if command is None else command,
        outer.gh if gh is None else gh,
    )
    token = _overrides.set(merged)
    try:
        yield
    finally:
        _overrides.reset(token)


def git(cwd: StrPath | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> Git:
    """Git, for the repository around `cwd` or the ambient directory."""
    override = _overrides.get().git
    return Git(cwd, timeout=timeout) if override is None else override


def fs() -> FileSystem:
    """Text files, relative to the ambient directory."""
    override = _overrides.get().fs
    return FileSystem() if override is None else override


def command() -> Command:
    """Programs, run in the ambient directory."""
    override = _overrides.get().command
    return Command() if override is None else override


def gh(
    cwd: StrPath | None = None, *, repo: str | None = None, timeout: float = DEFAULT_TIMEOUT
) -> GitHub:
    """GitHub, for `repo` (`[HOST/]OWNER/NAME`) or else the one that the checkout points to."""
    override = _overrides.get().gh
    return GitHub(cwd, repo=repo, timeout=timeout) if override is None else override
