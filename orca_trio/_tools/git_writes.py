"""The steps of each change to a repository. Each holds the write lock from first to last."""

from __future__ import annotations

from .._values.errors import BranchAlreadyExists, CommandFailed, NothingToCommit, PushRejected
from .checkout import Checkout, as_name
from .write_lock import writing_to

_SWITCH_GRACE = 30.0  # a working tree stopped between two commits looks like the user's own edits


async def commit(here: Checkout, message: str) -> str:
    async with writing_to(here):
        if not await _has_staged_changes(here) and not await here.find_commit("MERGE_HEAD"):
            raise NothingToCommit
        # The cleanup mode is named because others drop lines that start with "#".
        options = ("--quiet", "--cleanup=whitespace", "--file=-")
        await here.write("commit", *options, stdin=message.encode(errors="replace"))
        return await here.commit_of("HEAD")


async def _has_staged_changes(here: Checkout) -> bool:
    plain = ("--no-ext-diff", "--no-textconv", "--no-relative", "--ignore-submodules=none")
    return await here.ask("diff", "--cached", "--quiet", *plain) is None


async def branch(here: Checkout, name: str) -> None:
    async with writing_to(here):
        if await here.has_branch(name):
            raise BranchAlreadyExists(name)
        await here.write("branch", "--no-track", as_name(name))


async def checkout(here: Checkout, ref: str) -> None:
    # Without the "--", a ref that names a file would throw away that file's edits.
    await _switch(here, "checkout", "--quiet", "--no-overwrite-ignore", as_name(ref), "--")


async def fast_forward(here: Checkout, ref: str) -> None:
    plain = ("--no-squash", "--no-autostash", "--no-overwrite-ignore")
    await _switch(here, "merge", "--quiet", "--ff-only", *plain, as_name(ref))


async def _switch(here: Checkout, *arguments: str) -> None:
    async with writing_to(here):
        await here.write(*arguments, grace=_SWITCH_GRACE)


async def push(here: Checkout, remote: str, name: str | None) -> None:
    async with writing_to(here):
        ref = f"refs/heads/{name or await here.current_branch()}"
        await here.read("show-ref", "--verify", ref)  # a refspec would take "*" for every branch
        options = ("--porcelain", "--set-upstream", "--no-follow-tags")
        try:
            await here.write("push", *options, as_name(remote), f"{ref}:{ref}")
        except CommandFailed as error:
            if refusals := [line for line in error.stdout.splitlines() if line.startswith("!\t")]:
                reasons = [refusal.rpartition("\t")[2] for refusal in refusals]
                raise PushRejected(remote, "\n".join([*reasons, error.stderr])) from error
            raise
