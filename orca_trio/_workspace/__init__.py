"""The workspace: git, files, commands and GitHub. They are real, unless a flow has its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec

from .._values.ambient import StrPath
from .changes import StatusEntry
from .commands import Command, CommandOutput
from .files import FileSystem
from .github import GitHub, Issue, PullRequest
from .repository import Git
from .targets import Target, redirect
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


def git(cwd: StrPath | None = None, *, timeout: float | None = None) -> Git:
    """Get git for a repository. Nothing runs until a method is called.

    Beneath `flow(git=override)`, `git()` is `override` itself. With arguments it still runs the
    methods of `override`, and the arguments that are given take the place of the override's own.

    Args:
        cwd: A directory in the repository. By default it is that of the enclosing flow or
            worktree, or else the process's, and a relative path starts there.
        timeout: The seconds that each git process may take. By default, 600.

    Raises:
        ValueError: If `timeout` is not above zero.

    Example:
        or_throw(await git().add(["."]))
        commit = or_throw(await git().commit("Fix the parser"))
    """
    if (override := _overrides.get().git) is None:
        return Git(cwd, timeout=timeout)
    return redirect(override, Target(cwd, timeout=timeout))


def fs() -> FileSystem:
    """Get access to text files. Beneath `flow(fs=override)`, this is `override`.

    Example:
        notes = or_throw(await fs().read_text("NOTES.md"))
        or_throw(await fs().write_text("NOTES.md", notes + "Done.\\n"))
    """
    override = _overrides.get().fs
    return FileSystem() if override is None else override


def command() -> Command:
    """Get the means to run programs. Beneath `flow(command=override)`, this is `override`.

    Example:
        tests = await command().run(["pytest", "-q"], timeout=300)
        if isinstance(tests, Err):
            await agent.run(f"Fix this: {tests.err_value}")
    """
    override = _overrides.get().command
    return Command() if override is None else override


def gh(
    cwd: StrPath | None = None, *, repo: str | None = None, timeout: float | None = None
) -> GitHub:
    """Get GitHub, through the `gh` program and the login that it already has.

    Beneath `flow(gh=override)`, `gh()` is `override` itself. With arguments it still runs the
    methods of `override`, and the arguments that are given take the place of the override's own.

    Args:
        cwd: A directory in the checkout, as for `git`.
        repo: `[HOST/]OWNER/NAME`. By default, the repository that the checkout's remote names.
        timeout: The seconds that each `gh` process may take. By default, 600.

    Raises:
        ValueError: If `timeout` is not above zero.

    Example:
        or_throw(await git().push())
        print(or_throw(await gh().create_pull_request("Fix the parser")).url)
    """
    if (override := _overrides.get().gh) is None:
        return GitHub(cwd, repo=repo, timeout=timeout)
    return redirect(override, Target(cwd, repo, timeout))


class _Overrides(msgspec.Struct, frozen=True):
    git: Git | None = None
    fs: FileSystem | None = None
    command: Command | None = None
    gh: GitHub | None = None


_overrides = ContextVar("orca_trio.workspace", default=_Overrides())  # noqa: B039  # it is immutable


@contextmanager
def overriding(
    *,
    git: Git | None = None,
    fs: FileSystem | None = None,
    command: Command | None = None,
    gh: GitHub | None = None,
) -> Iterator[None]:
    """Replace parts of the workspace beneath the block. Those not given stay as they were."""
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
