"""The public face of git: checks the arguments, and gives failures as values."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar, TypeVarTuple

from .._values.ambient import StrPath
from .._values.arguments import require_text, string_list
from .._values.errors import AnyError, Result
from . import writes
from .changes import StatusEntry, read_status
from .checkout import Checkout
from .commands import attempt
from .diffs import read_diff
from .fingerprints import read_fingerprint
from .own_changes import commit_own_changes
from .reporting import reported
from .targets import Target, target_of
from .worktrees import Worktree, open_worktree

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Git:
    """A git repository. `git()` gives one, and describes the arguments. It needs git 2.34.

    A failure is an `Err` of `CommandFailed`, unless the method names another error, or of
    `FileSystemError` if a lock or a scratch folder could not be had. An empty or wrongly typed
    argument raises. Git never prompts. Reads write nothing to the repository, and writes take turns
    across tasks and processes. A cancelled write gets a moment to finish, so it may have been made.

    It runs your hooks and filters, and none that a confined agent or command has added or changed.
    Such a hook is skipped if the repository had no hooks. Otherwise the call is an `Err`, which
    says how to accept the change.

    For a fake, subclass it and pass an instance as `flow(git=...)`. The subclass need not call
    `__init__`, and the methods that it does not override are the real ones.
    """

    # Class-level, so that a fake with an `__init__` of its own need not call this one.
    _made_with = Target()

    def __init__(self, cwd: StrPath | None = None, *, timeout: float | None = None) -> None:
        self._made_with = Target(cwd, timeout=timeout)

    async def status(self) -> Result[tuple[StatusEntry, ...], AnyError]:
        """List the changed and untracked paths of the whole working tree.

        Returns:
            An entry for each file, and so none if the tree is clean. Ignored files are left out.
        """
        return await attempt(read_status(self._here()))

    async def diff(self, base: str | None = None) -> Result[str, AnyError]:
        """Make a patch of the working tree against a commit, with untracked files included.

        It works before the first commit too. Files inside a submodule or another inner repository
        are left out.

        Args:
            base: The commit to compare with. By default, HEAD.

        Returns:
            The whole patch, which is empty if nothing differs. One over 256 MiB is an `Err`.
        """
        if base is not None:
            require_text("base", base)
        return await attempt(read_diff(self._here(), base))

    async def head(self, ref: str = "HEAD") -> Result[str, AnyError]:
        """Find the hash of a commit.

        Args:
            ref: A branch, a tag, or any other name that git has for a commit.

        Returns:
            The full hash, or an `Err` if `ref` names no commit, as HEAD does in a new repository.
        """
        require_text("ref", ref)
        return await attempt(self._here().commit_of(ref))

    async def fingerprint(self) -> Result[str, AnyError]:
        """Sum up the working tree, so as to tell later whether anything has changed.

        Returns:
            A string that changes with HEAD, and with the content or the executable bit of any file
            that is not ignored, in submodules too. Staging and timestamps do not count, nor does an
            untracked inner repository whose own settings name a filter.
        """
        return await attempt(read_fingerprint(self._here()))

    async def add(self, paths: Iterable[StrPath]) -> Result[None, AnyError]:
        """Stage files and folders, deletions included.

        Args:
            paths: Literal paths, never patterns. Relative ones start at this object's directory,
                so `["."]` stages all that is beneath it.

        Raises:
            TypeError: If `paths` is one path and not a list.
            ValueError: If a path is empty or holds a null character.
        """
        return await self._change("add", writes.add, string_list("paths", paths))

    async def commit(self, message: str) -> Result[str, AnyError]:
        """Commit what is staged. The repository's hooks run.

        Args:
            message: The commit message. Lines that start with `#` are kept.

        Returns:
            The new commit's hash, or `Err(NothingToCommit())` if nothing is staged.
        """
        require_text("message", message)
        return await self._change("commit", writes.commit, message)

    async def commit_changes(self, message: str) -> Result[str, AnyError]:
        """Commit all that has changed since the flow or the worktree began, and nothing else.

        What was uncommitted at that time is the user's, and stays as it is, staged or not. Of a
        file that both have changed, only the flow's lines are committed. A flow with a job or a
        store knows the changes of its earlier runs too. The repository's hooks run.

        Args:
            message: The commit message, as for `commit`.

        Returns:
            The hash of HEAD afterwards, even if nothing was left to commit, so the call can be
            repeated. It is an `Err`, with nothing committed, if no flow or worktree began in this
            repository, during a merge or a rebase, if the flow's lines cannot be parted from the
            user's, if its changes are inside a submodule or another inner repository, if an agent
            wrote a file that git ignores, or if a hook adds the user's changes to the commit.

        Example:
            async with flow():
                await agent.run("Fix the parser.")
                commit = or_throw(await git().commit_changes("Fix the parser"))
        """
        require_text("message", message)
        return await self._change("commit", commit_own_changes, message)

    async def branch(self, name: str) -> Result[None, AnyError]:
        """Create a branch at HEAD, without switching to it.

        Returns:
            `Ok(None)`, or an `Err` of `BranchAlreadyExists` if `name` is taken.
        """
        require_text("name", name)
        return await self._change("branch", writes.branch, name)

    async def checkout(self, ref: str) -> Result[None, AnyError]:
        """Switch to the branch or commit `ref`.

        Returns:
            `Ok(None)`, or an `Err` if that would overwrite local changes or ignored files.
        """
        require_text("ref", ref)
        return await self._change("checkout", writes.checkout, ref)

    async def fast_forward(self, ref: str) -> Result[None, AnyError]:
        """Move the current branch ahead to `ref`, such as the branch of a worktree.

        Returns:
            `Ok(None)`, or an `Err` if the two have diverged: it never makes a merge commit.
        """
        require_text("ref", ref)
        return await self._change(f"merge {ref}", writes.fast_forward, ref)

    async def push(
        self, remote: str = "origin", branch: str | None = None
    ) -> Result[None, AnyError]:
        """Push one branch and set its upstream. It never forces.

        Args:
            remote: The name or the URL of the remote.
            branch: A local branch. By default, the current one.

        Returns:
            `Ok(None)`, or an `Err` of `PushRejected` if the remote refuses it.
        """
        require_text("remote", remote)
        if branch is not None:
            require_text("branch", branch)
        return await self._change(f"push {remote} {branch}", writes.push, remote, branch)

    def worktree(
        self, branch: str | None = None, *, base: str = "HEAD"
    ) -> AbstractAsyncContextManager[Result[Worktree, AnyError]]:
        """Make a checkout on a new branch, and work in it for the length of an `async with` block.

        The checkout is the directory of everything in the block, agents included, and a path into
        the original means the same place in the copy. Uncommitted and ignored files are not copied,
        but submodules and hooks work as in the original. However the block ends, commits stay on
        the branch, and the checkout is removed unless it holds unsaved work. A branch that got no
        commit is removed with it.

        In a flow with `job=` or `store=`, a rerun enters the same checkout and branch. When that
        flow finishes, the branches with generated names are removed if they have been merged.

        Args:
            branch: The name of the new branch. By default, a fresh one beneath `orca/`. A name
                that is taken gives `BranchAlreadyExists`, unless a killed run has left its worktree
                behind, which is then entered.
            base: The commit to start from.

        Returns:
            A block that gives `Ok(Worktree(...))` or an `Err`. After an `Err` its directory is one
            that cannot exist, so code that overlooks the error cannot edit the original.

        Example:
            async with git().worktree() as made:
                worktree = or_throw(made)
                await agent.run("Fix the parser, and commit.")
            or_throw(await git().fast_forward(worktree.branch))
        """
        if branch is not None:
            require_text("branch", branch)
        require_text("base", base)
        return open_worktree(self._here(), branch, base)

    async def _change(
        self, verb: str, steps: Callable[[Checkout, *Args], Awaitable[T]], *arguments: *Args
    ) -> Result[T, AnyError]:
        here = self._here()
        return await reported(f"git {verb}", here.directory, attempt(steps(here, *arguments)))

    def _here(self) -> Checkout:
        return Checkout.of(target_of(self._made_with))
