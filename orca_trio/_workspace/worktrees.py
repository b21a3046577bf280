"""A checkout of its own for each parallel agent, removed only when nothing would be lost.

This is the block: it finds out which worktree is meant, and whether an earlier run has left that
one behind. `claims` has the states of a worktree, and `lifecycle` the steps between them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio

from .._conversation.records import Observer, Record, RunEnded, observing
from .._logs import logger
from .._tasks import in_thread
from .._values.ambient import with_options, working_in
from .._values.errors import AnyError, BranchAlreadyExists, Err, OrcaError, Result
from . import lifecycle
from .checkout import Checkout, as_name, writing_to
from .claims import WorktreeClaim, WorktreeRecord, read_record, short_hash
from .commands import attempt
from .hooks import including
from .linked import CHECKOUTS_FOLDER, branch_in, make_folder
from .origin import beginning_in_worktree
from .ownership import JobWorktrees, identify_block
from .reporting import reported
from .unsaved import edit_observer

_NOWHERE = Path(os.devnull, "the worktree could not be made")  # nothing can be created here
_CLEANUP_SECONDS = 60  # then the checkout is left, rather than hold up a cancellation


@attrs.define(eq=False)
class Worktree:
    """A checkout on a branch of its own. `Git.worktree` gives it."""

    path: Path
    """The root of the checkout."""
    branch: str
    """The branch that holds the commits made in the block. If an agent made them on a branch of
    its own, this names that one."""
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
        entering = attempt(_enter(stack, here, branch, base))
        made = await reported("git worktree", here.directory, entering)
        if isinstance(made, Err):
            # A block that overlooks the Err must not set an agent loose in the original.
            stack.enter_context(working_in(_NOWHERE))
        yield made


async def _enter(
    stack: contextlib.AsyncExitStack, here: Checkout, branch: str | None, base: str
) -> Worktree:
    # This comes before any await, which would let parallel blocks change places.
    owner = identify_block(branch)
    top = await here.top()
    try:
        claim = await _plan(top, branch, base, owner)
        stack.callback(claim.release)
        async with writing_to(top):
            await _open(claim)
            record = claim.record
            worktree = Worktree(claim.checkout.directory, record.work_branch, record.base)
            stack.push_async_callback(_leave, claim, worktree)
        await _work_in(stack, claim, worktree, here.directory)
    except OrcaError:
        stack.enter_context(working_in(_NOWHERE, mirror=(top.directory, _NOWHERE)))
        raise
    return worktree


async def _work_in(
    stack: contextlib.AsyncExitStack, claim: WorktreeClaim, worktree: Worktree, directory: Path
) -> None:
    """Make the checkout the place of all that the block does."""
    inside = _same_place_in_copy(claim, directory)
    await in_thread(make_folder, inside)  # a folder with no tracked file in it is not checked out
    if entry := await lifecycle.find_entry(claim):
        stack.enter_context(observing(_branch_observer(worktree, entry)))
        if await in_thread(claim.settings_file.exists):
            stack.enter_context(with_options({"env": including(claim.settings_file, entry)}))
    edits = await in_thread(claim.edits)
    stack.enter_context(beginning_in_worktree(worktree.path, worktree.base, edits))
    # The note is one small append. It is made at once, as a kill may follow the edit closely.
    stack.enter_context(observing(edit_observer(claim.note_edit)))
    stack.enter_context(working_in(inside, mirror=(claim.original.directory, worktree.path)))


def _branch_observer(worktree: Worktree, entry: Path) -> Observer:
    """Keeps `branch` true for the code that follows a run, at the cost of reading one line."""

    def observe(record: Record) -> None:
        if isinstance(record.what, RunEnded):
            worktree.branch = branch_in(entry) or worktree.branch

    return observe


async def _plan(
    top: Checkout, branch: str | None, base: str, owner: tuple[JobWorktrees, str] | None
) -> WorktreeClaim:
    """A claim that is not yet taken, with the record that a new worktree would have."""
    commit, git_folder = await top.commit_of(base), await top.locate("--git-common-dir")
    original = os.path.relpath(top.directory, git_folder)  # noqa: ASYNC240  # it reads no disk
    if owner is None:
        job, blocks, unique = None, [], os.urandom(4).hex()
    else:
        job, blocks = await owner[0].token_in(git_folder), [owner[1]]
        block = (job, original, branch or owner[1])
        unique = (
            short_hash(*block)
            if branch
            else await _name_with_base(top, git_folder, block, base, commit)
        )
    label = re.sub(r"[^A-Za-z0-9]+", "-", branch or "orca").strip("-")[:40]
    record = WorktreeRecord(
        path=os.path.join(original, CHECKOUTS_FOLDER, f"{label}-{unique}".lstrip("-")),
        original=original,
        branch=as_name(branch or f"orca/{unique}"),
        generated=branch is None,
        base=commit,
        job=job,
        blocks=blocks,
    )
    return WorktreeClaim(top.at(git_folder), short_hash(branch) if branch else unique, record)


async def _name_with_base(
    top: Checkout, git_folder: Path, block: tuple[str, ...], base: str, commit: str
) -> str:
    """The name of a job's generated worktree, which is another for another base."""
    if base == commit:
        # A program that reads the hash from HEAD gets a new one once the job has moved HEAD.
        earlier = await in_thread(read_record, git_folder, name := short_hash(*block))
        if earlier is None or commit in (earlier.base, await top.find_commit("HEAD")):
            return name
    return short_hash(*block, base)


async def _open(claim: WorktreeClaim) -> None:
    wanted = claim.record
    if not await in_thread(claim.take):
        raise BranchAlreadyExists(wanted.branch)
    resumed = await _take_over(claim)
    try:
        await (lifecycle.resume(claim, wanted.base) if resumed else lifecycle.create(claim))
        await in_thread(claim.save, "open")
    except BaseException:
        with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
            if claim.record.state == "making":
                await attempt(lifecycle.put_away(claim))
        raise


async def _take_over(claim: WorktreeClaim) -> bool:
    """Give the claim the record that an earlier run has left, if this block is to carry it on."""
    wanted = claim.record
    earlier = await in_thread(read_record, claim.repository.directory, claim.name)
    if earlier is None and wanted.generated and wanted.job is not None:
        # Only this block can have made a branch of that name, so its record has been lost.
        if await claim.repository.has_branch(wanted.branch):
            earlier = attrs.evolve(wanted, state="open")
    elif earlier is not None and not _may_resume(earlier, wanted):
        await _make_way(attrs.evolve(claim, record=earlier), wanted)
        return False
    if earlier is not None:
        blocks = list(dict.fromkeys((*earlier.blocks, *wanted.blocks)))
        claim.record = attrs.evolve(earlier, job=wanted.job, blocks=blocks)
    return earlier is not None


def _may_resume(earlier: WorktreeRecord, wanted: WorktreeRecord) -> bool:
    if earlier.original != wanted.original or earlier.job not in (None, wanted.job):
        return False
    return earlier.state != "left" or not set(earlier.blocks).isdisjoint(wanted.blocks)


async def _make_way(other: WorktreeClaim, wanted: WorktreeRecord) -> None:
    """Free the name of a branch from another block's worktree, as far as nothing is lost."""
    if other.record.state != "left":
        await lifecycle.put_away(other)
    if other.record.job == wanted.job:
        wanted.blocks += other.record.blocks


def _same_place_in_copy(claim: WorktreeClaim, directory: Path) -> Path:
    real, original, copy = directory.resolve(), claim.original.directory, claim.checkout.directory
    return copy / real.relative_to(original) if real.is_relative_to(original) else copy


@trio.lowlevel.enable_ki_protection
async def _leave(claim: WorktreeClaim, worktree: Worktree) -> None:
    with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
        try:
            async with writing_to(claim.repository):
                await lifecycle.put_away(claim)
        except OrcaError as error:
            logger.warning("could not clean up the worktree %s: %s", worktree.path, error)
    with trio.CancelScope(shield=True):
        worktree.kept = await in_thread(os.path.exists, worktree.path)
    worktree.branch = claim.record.work_branch
