"""The commit that a review's diffs start from, and the diffs themselves.

It is fixed when the review starts: if it followed HEAD, the fixer's commits would escape.
"""

from __future__ import annotations

from typing import Any

import attrs

from .._flows.results import or_halt
from .._stores.store import StateStore
from .._tasks import in_thread
from .._values.ambient import StrPath
from .._values.errors import CommandFailed
from .._workspace import Git, git
from .._workspace.changes import EMPTY_TREE
from .._workspace.checkout import Checkout, as_name
from .._workspace.commands import attempt
from .._workspace.origin import Origin, origin_of
from .._workspace.own_changes import read_own_diff
from .._workspace.targets import Target
from .inner_diffs import inner_diffs
from .patches import BoundedPatch, bound_patch

_MOST_MOVES = 1000


@attrs.frozen
class ReviewedTree:
    """The working tree under review. Its methods halt if git or the store fails."""

    _cwd: StrPath | None
    _ref: str | None
    _own_only: bool
    _store: StateStore[Any] | None
    _key: str

    @property
    def checkout(self) -> Checkout:
        """Real git, in the place where `git()` acts."""
        tool = git(self._cwd)
        return tool._here() if issubclass(type(tool), Git) else Checkout.of(Target(self._cwd))

    @property
    def origin(self) -> Origin | None:
        return origin_of(self.checkout.directory)

    async def fix_base(self) -> str:
        """The commit that an unfinished earlier run began from, or else a new choice."""
        if self._store is None:
            return await self._choose_base()
        base: str | None = or_halt(await self._store.load_note(self._key, str | None))
        if base is not None:
            return await self._merge_base(base, "HEAD") or base
        base, origin = await self._choose_base(), self.origin
        if self._ref is not None or origin is None or not origin.lasts:
            or_halt(await self._store.save_note(self._key, base))
        return base

    async def forget_base(self) -> None:
        """Let the next review of this name choose its base afresh."""
        if self._store is not None:
            or_halt(await self._store.save_note(self._key, None))

    async def patch(self, base: str) -> BoundedPatch:
        """The changes as they are now."""
        if self._own_only:
            diff = or_halt(await attempt(read_own_diff(self.checkout, base)))
        else:
            diff = or_halt(await git(self._cwd).diff(base))
        # A fake's patch is not of the real tree.
        if getattr(git(self._cwd).__class__, "diff", None) is Git.diff:
            diff += or_halt(await attempt(self._inner_diffs(diff)))
        return await in_thread(bound_patch, diff)

    async def _inner_diffs(self, diff: str) -> str:
        # `commit_changes` commits nothing that is uncommitted inside a submodule.
        return await inner_diffs(await self.checkout.top(), diff, with_dirty=not self._own_only)

    async def _choose_base(self) -> str:
        if self._ref is not None:
            named = or_halt(await git(self._cwd).head(self._ref))
            return await self._merge_base(named, "HEAD") or named
        found = await git(self._cwd).head()
        no_commit_yet = isinstance(error := found.err(), CommandFailed) and error.exit_code == 1
        head, origin = EMPTY_TREE if no_commit_yet else or_halt(found), self.origin
        if origin is None or origin.start.base == head:
            return head
        if origin.start.base is None:
            return EMPTY_TREE
        began = origin.start.base
        moved = await attempt(_past_switches(self.checkout, began, origin.start.began_ns))
        return await self._merge_base(moved.unwrap_or(began), head) or head

    async def _merge_base(self, one: str, other: str) -> str | None:
        """None if they have none, or if they are a fake's commits, which git does not know."""

        async def ask() -> str | None:
            return await self.checkout.ask("merge-base", as_name(one), as_name(other))

        return (await attempt(ask())).ok()


async def _past_switches(here: Checkout, base: str, began_ns: int) -> str:
    """Where the flow's work starts, if it first pulled, or switched to a branch that existed."""
    options = ("--no-show-signature", f"--max-count={_MOST_MOVES}", "--format=%H %ct %gs")
    log = await here.line("reflog", "show", *options, "HEAD")
    moves = [line.split(" ", 2) for line in log.split("\n") if line]
    since = next((at for at, move in enumerate(moves) if move[0] == base), 0)
    for commit, made_at, reason in reversed(moves[:since]):
        # A newer commit that the flow switches to may be its own, from a worktree.
        existed = int(made_at) < began_ns // 10**9
        if not (reason.startswith("pull") or (reason.startswith("checkout: ") and existed)):
            break
        base = commit
    return base
