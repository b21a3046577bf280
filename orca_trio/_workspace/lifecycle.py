"""The steps by which a worktree is made, taken up again and put away.

Each needs the worktree's claim and the repository's write lock. A kill may come between any two
lines, so `take_stock` believes the record only as to its state, and asks git about the rest.
"""

from __future__ import annotations

import os
from pathlib import Path

from .._files import as_file_errors
from .._logs import logger
from .._tasks import in_thread
from .._values.errors import BranchAlreadyExists
from . import linked
from .checkout import Checkout
from .claims import WorktreeClaim
from .hooks import bring_hooks, settings_text
from .submodules import populate_submodules
from .unsaved import find_unsaved_work, read_moves

# The reflog of a branch tells ours from one that the user has since made under the same name.
_SIGNATURE = "orca_trio: made for a worktree"


async def take_stock(claim: WorktreeClaim) -> Path | None:
    """Clear up after a kill, and update the record. Gives the checkout's entry, if any."""
    record, git_folder = claim.record, claim.repository.directory
    if record.state == "making":
        await in_thread(linked.remove_checkout, claim.checkout.directory, git_folder)
    entry = await find_entry(claim)
    if record.state != "left":
        branches = {record.branch, record.work_branch}
        await in_thread(linked.remove_stale_locks, entry, git_folder, branches)
    if entry is not None and (found := await _branch_with_the_work(claim)) is not None:
        record.followed = None if found == record.branch else found
    if (tip := await _tip_of(claim, record.work_branch)) not in (None, record.base):
        record.tip = tip
    return entry


async def find_entry(claim: WorktreeClaim) -> Path | None:
    """The entry of the worktree's checkout, or None if there is no checkout that git can use."""
    return await in_thread(linked.entry_of, claim.checkout.directory, claim.repository.directory)


async def _branch_with_the_work(claim: WorktreeClaim) -> str | None:
    """Of the branches that the checkout has been on, the latest that has its last commit."""
    current, moves = await _branch_of(claim.checkout), await read_moves(claim.checkout)
    switches = [move.cause.rpartition(" ")[2] for move in moves if move.is_switch]
    if not switches:
        return current
    # The oldest move is the making of the checkout, at the commit where the work then stood.
    made = (m for m in moves if not m.is_switch and not m.cause.startswith(("reset: ", "Branch: ")))
    last = next(made, moves[-1]).commit
    format_ = "--format=%(refname:lstrip=2)"
    holders = await claim.repository.line("branch", "--list", format_, "--contains", last)
    visited = [current, *switches, claim.record.work_branch, claim.record.branch]
    candidates = [name for name in visited if name and name in holders.split("\n")]
    # A branch that was only looked at may well hold that commit too, with others on top of it.
    exact = [name for name in dict.fromkeys(candidates) if await _tip_of(claim, name) == last]
    return next(iter(exact or candidates), current)


async def create(claim: WorktreeClaim) -> None:
    """Make the branch and the checkout of a new record."""
    record = claim.record
    if await claim.repository.has_branch(record.branch):
        raise BranchAlreadyExists(record.branch)
    if not record.generated:
        await claim.original.read("check-ref-format", "--branch", record.branch)
    if await find_entry(claim):  # an earlier worktree of this name was kept, on another branch
        record.path += f"-{os.urandom(2).hex()}"
    await in_thread(linked.clear_place, claim.checkout.directory, claim.repository.directory)
    await _check_out(claim, record.base)


async def resume(claim: WorktreeClaim, base: str) -> None:
    """Give a block the worktree that an earlier run had, or start it at `base` if that has all."""
    record, repository = claim.record, claim.repository
    entry = await take_stock(claim)
    if await _is_the_users_branch(claim, entry):
        raise BranchAlreadyExists(record.branch)
    if record.tip is not None and not await repository.find_commit(record.tip):
        logger.warning("the commits of the branch %s are gone, so it starts anew", record.branch)
        record.tip = None
    # It is spent if it has no commit that the present base lacks.
    spent = record.tip is None or await _is_ancestor(repository, record.tip, base)
    if entry is not None:
        await _restore_branch(claim)
        outdated = spent and await claim.checkout.find_commit("HEAD") != base
        if not outdated or await find_unsaved_work(claim, entry):
            return
        await _remove_checkout(claim)
    else:
        await in_thread(linked.clear_place, claim.checkout.directory, repository.directory)
    if spent:
        await _drop_empty_branch(claim)
        record.base, record.followed = base, None
    start = base if spent else await _tip_of(claim, record.work_branch) or record.tip or base
    await _choose_free_branch(claim)
    await _check_out(claim, start)


async def _is_the_users_branch(claim: WorktreeClaim, entry: Path | None) -> bool:
    branch, repository = claim.record.branch, claim.repository
    if claim.record.generated or not await repository.has_branch(branch):
        return False
    if entry is not None and await _branch_of(claim.checkout) == branch:
        return False
    options = ("--no-show-signature", "--format=%gs")
    log = await repository.line("reflog", "show", *options, f"refs/heads/{branch}", "--")
    return _SIGNATURE not in log.split("\n")


async def _restore_branch(claim: WorktreeClaim) -> None:
    """Put back the branch of a checkout, if the user has deleted it from under that."""
    record = claim.record
    if record.followed is None and not await claim.repository.has_branch(record.branch):
        await _set_branch(claim, record.branch, record.tip or record.base)


async def _choose_free_branch(claim: WorktreeClaim) -> None:
    """A branch that the user has checked out somewhere has become theirs."""
    record, busy = claim.record, await checked_out_branches(claim.repository)
    if record.followed in busy:
        record.followed = None
    if record.work_branch in busy:
        if not record.generated:
            raise BranchAlreadyExists(record.branch)
        record.branch = f"orca/{claim.name}-{os.urandom(2).hex()}"


async def checked_out_branches(repository: Checkout) -> set[str]:
    """The branches that the checkouts of a repository are on."""
    lines = (await repository.line("worktree", "list", "--porcelain")).split("\n")
    return {line.split("/", 2)[2] for line in lines if line.startswith("branch refs/heads/")}


async def _check_out(claim: WorktreeClaim, start: str) -> None:
    record, original, checkout = claim.record, claim.original, claim.checkout
    branch, git_folder = record.work_branch, claim.repository.directory
    await in_thread(claim.forget_checkout)
    await in_thread(claim.save, "making")
    await in_thread(linked.make_hidden_folder, checkout.directory.parent, git_folder)
    tip = await _tip_of(claim, branch)
    if tip is None or (tip != start and await _is_ancestor(claim.repository, tip, start)):
        await _set_branch(claim, branch, start, tip)
    if record.generated and record.tip is not None:
        await claim.repository.write("update-ref", "-d", keepsake_for(record.branch))
    await original.write("worktree", "add", "--quiet", str(checkout.directory), branch)
    await populate_submodules(original, checkout, await checkout.locate("--git-dir"))
    if folder := await bring_hooks(original, checkout):
        with as_file_errors(file := claim.settings_file):
            await in_thread(file.write_bytes, settings_text("core", "hooksPath", folder))


def keepsake_for(branch: str) -> str:
    """The ref that is left of a merged branch. Git finds it by the branch's name."""
    return f"refs/{branch}"


async def put_away(claim: WorktreeClaim) -> None:
    """Remove the checkout unless it holds work, and the branch if unused."""
    record, path = claim.record, claim.checkout.directory
    entry = await take_stock(claim)
    if (work := await find_unsaved_work(claim, entry)) is not None:
        logger.info(
            "kept the worktree %s, on the branch %s, for %s", path, record.work_branch, work
        )
    else:
        await _remove_checkout(claim)
        # A branch that had commits in an earlier run is still wanted by the code after the block.
        if record.tip is None or record.followed is not None:
            await _drop_empty_branch(claim)
    nothing_to_resume = record.generated and work is None and record.tip is None
    if record.job is None or nothing_to_resume:
        await in_thread(claim.forget)
    else:
        await in_thread(claim.save, "left")


async def _remove_checkout(claim: WorktreeClaim) -> None:
    if claim.record.followed is not None:  # only the checkout can tell this
        await in_thread(claim.save, "open")
    await in_thread(linked.remove_checkout, claim.checkout.directory, claim.repository.directory)
    await in_thread(claim.forget_checkout)


async def _drop_empty_branch(claim: WorktreeClaim) -> None:
    record = claim.record
    if (
        await _tip_of(claim, record.branch) == record.base
        and record.branch not in await checked_out_branches(claim.repository)
        and not await _is_the_users_branch(claim, None)
    ):
        await claim.repository.write("branch", "--delete", "--force", record.branch)


async def _set_branch(
    claim: WorktreeClaim, branch: str, commit: str, old: str | None = None
) -> None:
    options = ("--create-reflog", "-m", _SIGNATURE)
    await claim.repository.write("update-ref", *options, f"refs/heads/{branch}", commit, old or "")


async def _tip_of(claim: WorktreeClaim, branch: str) -> str | None:
    return await claim.repository.find_commit(f"refs/heads/{branch}")


async def _branch_of(checkout: Checkout) -> str | None:
    ref = await checkout.ask("symbolic-ref", "--quiet", "HEAD")
    return ref and ref.removeprefix("refs/heads/")


async def _is_ancestor(repository: Checkout, commit: str, of: str) -> bool:
    return await repository.ask("merge-base", "--is-ancestor", commit, of) is not None
