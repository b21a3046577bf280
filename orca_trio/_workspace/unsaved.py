"""Whether removing a worktree would lose anybody's work.

Git cannot tell an ignored file that is work from one that is a cache. The agents' tool calls can:
a file that an edit tool wrote is work, and one that only commands have made is taken for a product
that they can make again.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._conversation.records import Observer, Record, RunEvents
from .._tasks import in_thread
from .._values.errors import OrcaError
from .._values.events import ToolCall
from .changes import read_status
from .checkout import Checkout
from .claims import WorktreeClaim
from .linked import has_files
from .submodules import is_populated, list_submodules


class HeadMove(NamedTuple):
    """One line of the reflog of HEAD."""

    commit: str
    cause: str

    @property
    def is_switch(self) -> bool:
        """Whether HEAD went to another branch or commit."""
        return self.cause.startswith("checkout: ")


async def read_moves(checkout: Checkout) -> list[HeadMove]:
    """Where HEAD has been, newest first."""
    if not await checkout.find_commit("HEAD"):
        return []
    log = await checkout.line("reflog", "show", "--no-show-signature", "--format=%H %gs", "HEAD")
    return [HeadMove(*line.partition(" ")[::2]) for line in log.split("\n") if line]


def edit_observer(note: Callable[[Path], None]) -> Observer:
    """An observer that calls `note` once for each file that an edit tool is called on."""
    seen: set[Path] = set()

    def observe(record: Record) -> None:
        for event in record.what.events if isinstance(record.what, RunEvents) else ():
            if isinstance(event, ToolCall) and event.kind == "edit":
                for path in set(event.paths) - seen:
                    seen.add(path)
                    note(path)

    return observe


async def find_unsaved_work(claim: WorktreeClaim, entry: Path | None) -> str | None:
    """What keeps a checkout from being removed, in words, or None if nothing does."""
    checkout = claim.checkout
    if entry is None:
        return "files unknown to git" if await in_thread(has_files, checkout.directory) else None
    try:
        if await in_thread((entry / "locked").exists):
            return "a lock from `git worktree lock`"
        return (
            await _unsaved_files(checkout, claim.original, entry)
            or await _detached_commits(checkout)
            or await _ignored_edits(checkout, await in_thread(claim.edits))
            or await _inner_worktrees(checkout)
        )
    except OrcaError as error:
        return f"something that git cannot read ({error})"


async def _unsaved_files(checkout: Checkout, original: Checkout, git_folder: Path) -> str | None:
    if await read_status(checkout):
        return f"uncommitted changes in {checkout.directory}"
    examined = set()
    for path in await list_submodules(checkout):
        inner, source = (each.at(each.directory / path) for each in (checkout, original))
        if await is_populated(inner):
            examined.add(own := await inner.locate("--git-dir"))
            found = await _unsaved_files(inner, source, own)
            if found := found or await _unpushed_commits(inner, source):
                return found
        elif await in_thread(has_files, inner.directory):  # `git status` never looks in there
            return f"files in the empty submodule {inner.directory}"
    others = await in_thread(_repositories_in, git_folder / "modules") - examined
    return f"the repository of a former submodule, {min(others)}" if others else None


def _repositories_in(modules: Path) -> set[Path]:
    found = set()
    for folder, inner, files in os.walk(modules):
        if "HEAD" in files:
            found.add(Path(folder))
            inner.clear()
    return found


async def _unpushed_commits(submodule: Checkout, source: Checkout) -> str | None:
    tips = await _tips_known_only_to_head(submodule)
    commits = await submodule.read("rev-list", "--all", *tips, "--not", "--remotes", "--")
    if commits and await is_populated(source):
        _, answer = await source.invocation(
            "cat-file", "--batch-check", stdin=bytes(commits)
        ).read()
        if b" missing\n" not in answer:
            return None
    return f"unpushed commits in {submodule.directory}" if commits else None


async def _detached_commits(checkout: Checkout) -> str | None:
    tips = await _tips_known_only_to_head(checkout)
    saved = ("--branches", "--tags", "--remotes")
    unsaved = await checkout.line("rev-list", "-1", *tips, "--not", *saved, "--")
    return f"the commit {unsaved}, which is on no branch" if unsaved else None


async def _tips_known_only_to_head(checkout: Checkout) -> set[str]:
    # Only a switch counts: what an amend, a reset or a rebase replaced was given up on purpose.
    moves = itertools.pairwise(await read_moves(checkout))
    return {"HEAD", *(older.commit for newer, older in moves if newer.is_switch)}


async def _ignored_edits(checkout: Checkout, edits: set[str]) -> str | None:
    if not (present := await in_thread(_files_among, edits, checkout.directory)):
        return None
    listing = await checkout.read("ls-files", "-z", "--recurse-submodules")
    ignored = present.difference(os.fsdecode(bytes(listing)).split("\0"))
    return f"{min(ignored)}, which an agent wrote and git ignores" if ignored else None


def _files_among(paths: set[str], root: Path) -> set[str]:
    real = (Path(os.path.realpath(path)) for path in paths if os.path.isfile(path))
    return {str(path.relative_to(root)) for path in real if path.is_relative_to(root)}


async def _inner_worktrees(checkout: Checkout) -> str | None:
    # They are ignored files to the outer one.
    for line in (await checkout.line("worktree", "list", "--porcelain")).split("\n"):
        path = line.removeprefix("worktree ")
        if path.startswith(f"{checkout.directory}/") and await in_thread(os.path.exists, path):
            return f"the worktree {path}"
    return None
