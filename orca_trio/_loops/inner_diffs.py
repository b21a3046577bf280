"""The changes inside submodules, of which git's own patch names only the commits."""

from __future__ import annotations

from .._tasks import in_thread
from .._workspace.changes import read_status
from .._workspace.checkout import Checkout
from .._workspace.diffs import read_diff
from .._workspace.submodules import is_populated
from .patches import beneath, moved_submodules


async def inner_diffs(top: Checkout, diff: str, *, with_dirty: bool) -> str:
    """A patch of the files in each submodule that `diff` moves, or that has uncommitted changes."""
    bases = await in_thread(moved_submodules, diff)
    for entry in await read_status(top) if with_dirty else ():
        if entry.is_repository and entry.unstaged != "untracked":
            bases.setdefault(entry.path, None)
    patches = []
    for path, base in bases.items():
        if await is_populated(inner := top.at(top.directory / path)):
            patch = await read_diff(inner, base and await inner.find_commit(base))
            patch += await inner_diffs(inner, patch, with_dirty=with_dirty)
            patches.append(await in_thread(beneath, path, patch))
    return "".join(patches)
