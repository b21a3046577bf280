"""The public face of git: checks the arguments, and gives failures as values."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_positive, require_text, string_list
from .._values.errors import AnyError, Result
from . import writes
from .changes import StatusEntry, read_diff, read_fingerprint, read_status
from .checkout import Checkout
from .commands import DEFAULT_TIMEOUT, attempt
from .worktrees import Worktree, open_worktree


class Git:
    """What `git()` gives. Subclass it for a fake. `timeout` bounds each git process."""

    # Class-level, so that a fake with an `__init__` of its own need not call this one.
    _cwd: StrPath | None = None
    _timeout = DEFAULT_TIMEOUT

    def __init__(self, cwd: StrPath | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        require_positive("timeout", timeout)
        self._cwd = cwd
        self._timeout = timeout

    async def status(self) -> Result[tuple[StatusEntry, ...], AnyError]:
        """Every changed or untracked path in the working tree. Empty when it is clean."""
        return await attempt(read_status(self._here()))

    async def diff(self, base: str | None = None) -> Result[str, AnyError]:
        """The working tree against HEAD or `base` as a patch, untracked files included."""
        if base is not None:
            require_text("base", base)
        return await attempt(read_diff(self._here(), base))

    async def head(self, ref: str = "HEAD") -> Result[str, AnyError]:
        """The hash of the current commit, or of the one that `ref` names. An `Err` if none."""
        require_text("ref", ref)
        return await attempt(self._here().commit_of(ref))

    async def fingerprint(self) -> Result[str, AnyError]:
        """A string that changes when HEAD does, or any file that is not ignored."""
        return await attempt(read_fingerprint(self._here()))

    async def add(self, paths: Iterable[StrPath]) -> Result[None, AnyError]:
        """Stage files and folders, deletions included. No path is a pattern; `["."]` is all."""
        return await attempt(writes.add(self._here(), string_list("paths", paths)))

    async def commit(self, message: str) -> Result[str, AnyError]:
        """Commit what is staged and give its hash, or `Err(NothingToCommit())`. Hooks run."""
        require_text("message", message)
        return await attempt(writes.commit(self._here(), message))

    async def branch(self, name: str) -> Result[None, AnyError]:
        """Create a branch at HEAD, without switching to it, or `Err(BranchAlreadyExists(...))`."""
        require_text("name", name)
        return await attempt(writes.branch(self._here(), name))

    async def checkout(self, ref: str) -> Result[None, AnyError]:
        """Switch to a branch or a commit, unless that would overwrite local changes."""
        require_text("ref", ref)
        return await attempt(writes.checkout(self._here(), ref))

    async def fast_forward(self, ref: str) -> Result[None, AnyError]:
        """Move the current branch ahead to `ref`, such as a worktree's branch. Never merges."""
        require_text("ref", ref)
        return await attempt(writes.fast_forward(self._here(), ref))

    async def push(
        self, remote: str = "origin", branch: str | None = None
    ) -> Result[None, AnyError]:
        """Push one branch, by default the current one, or `Err(PushRejected(...))`. No force."""
        require_text("remote", remote)
        if branch is not None:
            require_text("branch", branch)
        return await attempt(writes.push(self._here(), remote, branch))

    def worktree(
        self, branch: str | None = None, *, base: str = "HEAD"
    ) -> AbstractAsyncContextManager[Result[Worktree, AnyError]]:
        """Make a checkout on a new branch, and work in it for the length of the block.

        Commits stay on the branch. A checkout with unsaved work stays on disk.
        """
        if branch is not None:
            require_text("branch", branch)
        require_text("base", base)
        return open_worktree(self._here(), branch, base)

    def _here(self) -> Checkout:
        return Checkout(resolve_directory(self._cwd), self._timeout)
