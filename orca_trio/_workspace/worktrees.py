"""A checkout of its own for each parallel agent, removed only when nothing would be lost."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio

from .._files import as_file_errors
from .._logs import logger
from .._tasks import in_thread
from .._values.ambient import working_in
from .._values.errors import AnyError, BranchAlreadyExists, Err, OrcaError, Result
from .changes import read_status
from .checkout import Checkout, as_name, writing_to
from .commands import attempt
from .ownership import current_owner

# Not under .git, where agent CLIs refuse to write, nor in a temporary folder that a reboot clears.
_FOLDER = ".orca-worktrees"
_NOWHERE = Path(os.devnull, "the worktree could not be made")  # nothing can be created here
_CLEANUP_SECONDS = 60  # then the checkout is left, rather than hold up a cancellation


@attrs.define(eq=False)
class Worktree:
    """A checkout on a branch of its own. `Git.worktree` gives it."""

    path: Path
    """The root of the checkout."""
    branch: str
    """The new branch, which holds the commits made in the block."""
    base: str
    """The hash of the commit that the branch started at."""
    kept: bool = False
    """After the block: whether the checkout is still on disk, as it holds unsaved work."""


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_worktree(
    here: Checkout, branch: str | None, base: str
) -> AsyncIterator[Result[Worktree, AnyError]]:
    """The block behind `Git.worktree`."""
    async with contextlib.AsyncExitStack() as stack:
        made = await attempt(_enter(stack, here, branch, base))
        if isinstance(made, Err):
            # A block that overlooks the Err must not set an agent loose in the original.
            stack.enter_context(working_in(_NOWHERE))
        yield made


async def _enter(
    stack: contextlib.AsyncExitStack, here: Checkout, branch: str | None, base: str
) -> Worktree:
    owner = current_owner.get()
    unique = owner.name_for(branch) if owner else os.urandom(4).hex()
    top = await here.top()
    try:
        worktree = _plan(top, unique, branch, await top.commit_of(base))
        async with writing_to(top):
            await _create(top, worktree, here.directory)
            stack.push_async_callback(_leave, top, worktree)
    except OrcaError:
        stack.enter_context(working_in(_NOWHERE, mirror=(top.directory, _NOWHERE)))
        raise
    inside = _same_place_in_copy(top, worktree, here.directory)
    stack.enter_context(working_in(inside, mirror=(top.directory, worktree.path)))
    return worktree


def _plan(top: Checkout, unique: str, branch: str | None, base: str) -> Worktree:
    label = re.sub(r"[^A-Za-z0-9]+", "-", branch or "orca").strip("-")[:40]
    path = top.directory / _FOLDER / f"{label}-{unique}".lstrip("-")
    return Worktree(path, as_name(branch or f"orca/{unique}"), base)


def _same_place_in_copy(top: Checkout, worktree: Worktree, directory: Path) -> Path:
    real = directory.resolve()
    inside = real.is_relative_to(top.directory)
    return worktree.path / real.relative_to(top.directory) if inside else worktree.path


async def _create(top: Checkout, worktree: Worktree, directory: Path) -> None:
    if await in_thread(worktree.path.exists):
        return
    if await top.has_branch(worktree.branch):
        if worktree.branch.endswith(worktree.path.name[-12:]):
            await top.write("worktree", "add", "--quiet", str(worktree.path), worktree.branch)
            return
        raise BranchAlreadyExists(worktree.branch)
    path = worktree.path
    try:
        await in_thread(_make_ignored_folder, path.parent)
        await top.write(
            "worktree", "add", "--quiet", "-b", worktree.branch, str(path), worktree.base
        )
        # A folder with no tracked file in it is not checked out.
        await in_thread(_make_folder, _same_place_in_copy(top, worktree, directory))
    except BaseException:
        with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
            await _undo(top, worktree)
        raise


def _make_folder(folder: Path) -> None:
    with as_file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)


def _make_ignored_folder(folder: Path) -> None:
    _make_folder(folder)
    with as_file_errors(folder):
        if not (rules := folder / ".gitignore").exists():
            rules.write_text("*\n")


async def _undo(top: Checkout, worktree: Worktree) -> None:
    # Nobody has been given the path yet, so force can destroy no work.
    await in_thread(shutil.rmtree, worktree.path, True)
    await attempt(top.write("worktree", "remove", "--force", "--force", str(worktree.path)))
    await attempt(_drop_unused_branch(top, worktree))


@trio.lowlevel.enable_ki_protection
async def _leave(top: Checkout, worktree: Worktree) -> None:
    worktree.kept = True
    with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
        try:
            await _remove_if_saved(top, worktree)
        except OrcaError as error:
            logger.warning("could not clean up the worktree %s: %s", worktree.path, error)
    if worktree.kept:
        logger.info("kept the worktree %s, on the branch %s", worktree.path, worktree.branch)


async def _remove_if_saved(top: Checkout, worktree: Worktree) -> None:
    if await in_thread(worktree.path.exists) and await _holds_work(top.at(worktree.path)):
        return
    async with writing_to(top):
        if await _holds_worktrees(top, worktree):
            return
        # Without --force, git looks once more, and also refuses a locked one or submodules.
        await top.write("worktree", "remove", str(worktree.path))
        worktree.kept = False
        await _drop_unused_branch(top, worktree)


async def _holds_work(checkout: Checkout) -> bool:
    if await read_status(checkout):
        return True
    # Commits made on a detached HEAD are known only to this checkout's HEAD and its reflog.
    tips = ["HEAD", *await _commits_left_behind(checkout)]
    saved = ("--branches", "--tags", "--remotes")
    return bool(await checkout.line("rev-list", "-1", *tips, "--not", *saved, "--"))


async def _commits_left_behind(checkout: Checkout) -> set[str]:
    # Only by a checkout: what an amend, a reset or a rebase replaced was given up on purpose.
    log = await checkout.line("reflog", "show", "--no-show-signature", "--format=%H %gs", "HEAD")
    moves = [line.partition(" ") for line in log.split("\n")]
    return {
        older[0] for newer, older in itertools.pairwise(moves) if newer[2].startswith("checkout: ")
    }


async def _holds_worktrees(top: Checkout, worktree: Worktree) -> bool:
    # They are ignored files to the outer one, which git would delete with it.
    listing = await top.read("worktree", "list", "--porcelain")
    return os.fsencode(f"worktree {worktree.path}/") in listing


async def _drop_unused_branch(top: Checkout, worktree: Worktree) -> None:
    ref = f"refs/heads/{worktree.branch}"
    if await top.find_commit(ref) == worktree.base:
        await top.write("branch", "--delete", "--force", worktree.branch)
