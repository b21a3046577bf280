"""The worktrees of a stored flow, which a rerun enters again and a finished job clears away.

The store holds one note: a random token for the job, and the repositories in which it has made
worktrees. The names of checkouts and branches are worked out from that token, and all else is in
the repositories' own records. So the store is written once for a repository, not for a worktree.
A named job keeps that note in a file, where it can be read while the job runs.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote_to_bytes

import attrs
import msgspec
import trio

from .._files import as_file_errors, write_atomically
from .._logs import logger
from .._tasks import in_thread
from .._values.errors import AnyError, OrcaError, Result, or_throw
from .checkout import Checkout, writing_to
from .claims import WorktreeClaim, WorktreeRecord, forget_index, records_of
from .commands import DEFAULT_TIMEOUT, attempt
from .lifecycle import checked_out_branches, keepsake_for, put_away

_JOB_NOTE = "orca_trio/worktrees"
_BRANCHES_AT_ONCE = 500  # a command line has a limit
_KEEPSAKE_SECONDS = 30 * 24 * 3600


class Notes(Protocol):
    """The part of a `StateStore` in which the workspace remembers things."""

    async def load_note(self, key: str, note_type: Any, /) -> Result[Any, AnyError]: ...
    async def save_note(self, key: str, value: object, /) -> Result[None, AnyError]: ...


class _WorktreeNote(msgspec.Struct, frozen=True):
    token: str
    repositories: tuple[str, ...] = ()
    """Their git folders, quoted as in a URL, since JSON cannot hold every path."""

    def existing_repositories(self) -> list[Checkout]:
        """Those that are still there. It blocks."""
        folders = (Path(os.fsdecode(unquote_to_bytes(quoted))) for quoted in self.repositories)
        return [Checkout(folder, DEFAULT_TIMEOUT) for folder in folders if os.path.isdir(folder)]


@attrs.frozen
class WorktreeNoteFile:
    """Takes the place of a store for `owning_worktrees`, and keeps its one note in a file."""

    path: Path

    async def load_note(self, key: str, note_type: Any, /) -> Result[Any, AnyError]:
        return await attempt(in_thread(self.read))

    async def save_note(self, key: str, value: object, /) -> Result[None, AnyError]:
        return await attempt(in_thread(self._write, value))

    def read(self) -> _WorktreeNote | None:
        """The note, unless it is missing or damaged. It blocks."""
        with as_file_errors(self.path), contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self.path.read_bytes(), type=_WorktreeNote)
        return None

    def _write(self, note: object) -> None:
        with as_file_errors(self.path):
            self.path.touch(0o600)
            write_atomically(self.path, msgspec.json.encode(note))


@attrs.define(eq=False)
class JobWorktrees:
    """What the running flows of one store share."""

    store: Notes
    note: _WorktreeNote
    flows: int = 0
    _turn: trio.Lock = attrs.Factory(trio.Lock)

    async def token_in(self, git_folder: Path) -> str:
        """The job's token, once the store knows that the job has worktrees in this repository."""
        async with self._turn:
            if (quoted := quote(bytes(git_folder))) not in self.note.repositories:
                note = _WorktreeNote(self.note.token, (*self.note.repositories, quoted))
                or_throw(await self.store.save_note(_JOB_NOTE, note))
                self.note = note
        return self.note.token


_Identify = Callable[[str | None], str]
_owner = ContextVar[tuple[JobWorktrees, _Identify] | None]("orca_trio.worktrees", default=None)
_running: dict[int, JobWorktrees] = {}


def identify_block(branch: str | None) -> tuple[JobWorktrees, str] | None:
    """The job that a new worktree block belongs to, and the block's key in it, if there is one."""
    owner = _owner.get()
    return (owner[0], owner[1](branch)) if owner and owner[0].flows else None


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def owning_worktrees(store: Notes, identify: _Identify) -> AsyncIterator[None]:
    """Make the worktrees that are entered in the block belong to the job that `store` holds.

    The job has finished when the last such block for its store is left without an exception.

    Args:
        store: The flow's store.
        identify: Called once for each worktree block, with the name of its branch if it has one.
            It gives a key that is the same on every rerun, and differs for every block.

    Raises:
        FileSystemError: If the store cannot be read.
    """
    note = or_throw(await store.load_note(_JOB_NOTE, _WorktreeNote))
    fresh = JobWorktrees(store, note or _WorktreeNote(os.urandom(8).hex()))
    job = _running.setdefault(id(store), fresh)
    job.flows += 1
    outer = _owner.set((job, identify))
    try:
        yield
    finally:
        _owner.reset(outer)
        job.flows -= 1
        if not job.flows:
            del _running[id(store)]
    if job.flows or not job.note.repositories:
        return
    for repository in await in_thread(job.note.existing_repositories):
        try:
            async with writing_to(repository):
                claims = await _clear_away(repository, job.note.token)
                await _drop_old_keepsakes(repository, claims)
        except OrcaError as error:
            place = repository.directory
            logger.warning("could not clean up the worktrees of %s: %s", place, error)


def checkouts_of(file: WorktreeNoteFile) -> list[Path]:
    """The checkouts that a job has on disk. It blocks."""
    note, found = file.read() or _WorktreeNote(""), []
    for repository in note.existing_repositories():
        found += [claim.checkout.directory for claim in _claims_of(repository, note.token)]
    return sorted(path for path in found if os.path.exists(path))


async def disown_worktrees(file: WorktreeNoteFile) -> list[str]:
    """Clear away a job's worktrees as if it had finished, and remove every record of them.

    What holds work stays, and belongs to no job. It can be repeated after a kill.

    Returns:
        The branches that stay.

    Raises:
        OrcaError: If git fails, or a file cannot be read or removed.
    """
    note, branches = await in_thread(file.read) or _WorktreeNote(""), []
    for repository in await in_thread(note.existing_repositories):
        async with writing_to(repository):
            claims = await _clear_away(repository, note.token)
            tips = await _branch_tips(repository) if claims else {}
            branches += [name for claim in claims if (name := claim.record.work_branch) in tips]
            await _forget(repository, claims)
            await in_thread(forget_index, repository.directory, note.token)
    return sorted(branches)


def _claims_of(repository: Checkout, token: str) -> list[WorktreeClaim]:
    records = records_of(repository.directory, token)
    return [WorktreeClaim(repository, name, record) for name, record in records.items()]


async def _clear_away(repository: Checkout, token: str) -> list[WorktreeClaim]:
    """Gives the worktrees that still have a record. It needs the write lock."""
    if not (claims := await in_thread(_claims_of, repository, token)):
        return []
    # A worktree that lies inside another would keep it, so the longest paths come first.
    for claim in sorted(claims, key=lambda claim: -len(claim.record.path)):
        if claim.record.state != "left" or await in_thread(claim.checkout.directory.exists):
            await _put_away_unless_in_use(claim)
    await _retire_merged_branches(repository, [claim.record for claim in claims])
    return await in_thread(_claims_of, repository, token)


async def _drop_old_keepsakes(repository: Checkout, claims: Sequence[WorktreeClaim]) -> None:
    """Without this, a job that runs every night would gather refs and records for ever."""

    def is_old(claim: WorktreeClaim) -> bool:
        is_spent = claim.record.generated and not claim.checkout.directory.exists()
        return is_spent and claim.seconds_unused() > _KEEPSAKE_SECONDS

    if old := await in_thread(lambda: [claim for claim in claims if is_old(claim)]):
        tips = await _branch_tips(repository)
        await _forget(repository, [claim for claim in old if claim.record.work_branch not in tips])


async def _forget(repository: Checkout, claims: Sequence[WorktreeClaim]) -> None:
    refs = [keepsake_for(claim.record.branch) for claim in claims if claim.record.generated]
    if refs:
        orders = "".join(f"delete {ref}\n" for ref in refs)
        await repository.write("update-ref", "--stdin", stdin=orders.encode())
    for claim in claims:
        await in_thread(claim.forget)


async def _put_away_unless_in_use(claim: WorktreeClaim) -> None:
    try:
        if await in_thread(claim.take):
            await put_away(claim)
    except OrcaError as error:
        logger.warning("could not clean up the worktree %s: %s", claim.checkout.directory, error)
    finally:
        claim.release()


async def _branch_tips(repository: Checkout) -> dict[str, str]:
    listing = await repository.line(
        "for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads"
    )
    return dict(line.split(" ") for line in listing.split("\n") if line)


async def _retire_merged_branches(repository: Checkout, records: Sequence[WorktreeRecord]) -> None:
    """Delete the generated branches whose commits are on another, in a few calls for them all."""
    others = await _branch_tips(repository)
    busy = await checked_out_branches(repository)
    ours = {
        record.branch: others.pop(record.branch)
        for record in records
        if record.generated and record.branch in others and record.branch not in busy
    }
    if not ours:
        return
    saved = [*others.values(), *filter(None, [await repository.find_commit("HEAD")])]
    merged = await _merged_among(repository, ours, saved, {record.base for record in records})
    # The program may yet use `Worktree.branch`, as in a `fast_forward` after the flow.
    keepsakes = "".join(f"update {keepsake_for(branch)} {ours[branch]}\n" for branch in merged)
    await repository.write("update-ref", "--stdin", stdin=keepsakes.encode())
    for first in range(0, len(merged), _BRANCHES_AT_ONCE):
        await repository.write("branch", "-D", *merged[first : first + _BRANCHES_AT_ONCE])


async def _merged_among(
    repository: Checkout, tips: dict[str, str], saved: Sequence[str], bases: set[str]
) -> list[str]:
    """Those of the job's branches that are merged into a saved commit, or into one another.

    A branch that another was merely started from is not merged. Of two at one commit, the one
    that was left later has taken in the other.
    """
    question = "".join(f"{line}\n" for line in (*tips.values(), *(f"^{each}" for each in saved)))
    walk = repository.invocation("rev-list", "--parents", "--stdin", stdin=question.encode())
    rows = [line.split() for line in (await walk.read())[1].decode().splitlines()]
    unmerged = {row[0] for row in rows}
    parents = {parent for row in rows for parent in row[1:]}
    latest = {tip: branch for branch, tip in tips.items()}
    return [
        branch
        for branch, tip in tips.items()
        if tip not in unmerged or (tip not in bases and (tip in parents or latest[tip] != branch))
    ]
