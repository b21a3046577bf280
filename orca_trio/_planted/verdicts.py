"""Finds what a git process would run that is not known to be the user's. It blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os.path import dirname, exists, realpath
from pathlib import Path
from typing import NamedTuple

from .inventory import Repository, Trap, modules_of, repositories_around
from .watches import all_watches

_RUN_BY_STATUS = ("filter.", "hook.", "include", "lfs.")
_FETCHES_UNASKED = (".promisor", ".partialclone")
_RUN_BY_WRITES = ("merge.", "trailer.")


class Objection(NamedTuple):
    """Why git must not act on a trap."""

    trap: Trap
    reason: str
    """What is wrong and what to do about it, in words for the user."""
    replaces_the_users: bool = False


class Verdict(NamedTuple):
    """On the traps that git would meet in one directory."""

    repositories: list[Repository]
    objections: list[Objection]
    trusted: list[Trap]

    def against_reading(self) -> list[Objection]:
        """The objections to a git that only looks at the repository, as that of a CLI does."""
        traps = (*self.trusted, *(each.trap for each in self.objections))
        fetches = any(trap.name.endswith(_FETCHES_UNASKED) for trap in traps)
        return [
            each
            for each in self.objections
            if (fetches or each.trap.kind != "transport")
            and not each.trap.name.startswith(_RUN_BY_WRITES)
            and not each.trap.name.endswith(_FETCHES_UNASKED)
        ]


def judge(
    directory: Path, *, hooks: bool = False, pushes_to: Sequence[str] | None = None
) -> Verdict:
    """Part the user's traps from the others.

    Args:
        directory: Where git runs.
        hooks: Whether it runs hooks.
        pushes_to: For a push, its arguments, one of which may name a remote.
    """
    own: list[Trap] = []
    of_inner: list[Trap] = []
    objections: list[Objection] = []
    for repository in (repositories := repositories_around(realpath(directory))):
        own += repository.settings()
        if hooks:  # a worktree may be sent to the hooks of the original
            is_linked = repository.common != repository.folder
            own += repository.hooks(*([dirname(repository.common)] if is_linked else ()))
        for inner, is_module in _inner_repositories(repository, set()):
            # A worktree inside the working tree shares the settings that are judged already.
            commands = [trap for trap in _commands_of(inner) if trap not in own]
            of_inner += commands
            objections += () if is_module else _objections_to_stranger(commands)
    if met := [trap for trap in (*own, *of_inner) if _is_met(trap, hooks, pushes_to)]:
        objections += _objections_to_planted(met, [each.root for each in repositories])
    suspect = {each.trap for each in objections}
    return Verdict(repositories, objections, [trap for trap in own if trap not in suspect])


def _objections_to_planted(traps: Sequence[Trap], roots: Sequence[str]) -> Iterator[Objection]:
    places = {*roots, *(trap.home for trap in traps)}
    found = {each.file: each.findings() for each in all_watches() if each.may_know_of(places)}
    planted = {digest for each in found.values() for digest in each.planted}
    suspects = [trap for trap in traps if trap.digest in planted]
    digests = {trap.digest for trap in suspects}
    found = {file: each for file, each in found.items() if not digests.isdisjoint(each.planted)}
    lost = {_place(digest) for each in found.values() for digest in each.removed - planted}
    files = " ".join(filter(exists, found))
    remedy = f"delete {files}" if files else "start your program again"
    for trap in suspects:
        reason = (
            f"{trap} was written while a confined agent or command was at work, and git runs "
            f"outside the sandbox; undo that, or if you trust it, {remedy}"
        )
        yield Objection(trap, reason, _place(trap.digest) in lost)


def _place(digest: str) -> str:
    return digest.partition(":")[0]


def _commands_of(repository: Repository) -> list[Trap]:
    return [trap for trap in repository.settings() if trap.kind in ("command", "transport")]


def names_commands(root: Path) -> bool:
    """Whether looking at a repository that nobody has asked for would run a command of its own."""
    return any(
        list(_objections_to_stranger(_commands_of(each)))
        for outer in repositories_around(realpath(root))
        for each in (outer, *(inner for inner, _ in _inner_repositories(outer, set())))
    )


def _inner_repositories(outer: Repository, seen: set[str]) -> Iterator[tuple[Repository, bool]]:
    """Each with whether its git folder is kept in the outer one, where a watch sees it."""
    found = [inner for inner in outer.inner_repositories() if realpath(inner.root) not in seen]
    seen.update(realpath(inner.root) for inner in found)
    modules = set(modules_of(outer.folder)) if found else ()
    for inner in found:
        yield inner, (is_module := inner.folder in modules)
        for deeper, is_its_module in _inner_repositories(inner, seen):
            yield deeper, is_module and is_its_module


def _objections_to_stranger(commands: Sequence[Trap]) -> Iterator[Objection]:
    """An agent can make a repository anywhere in its folder, which no watch could find quickly."""
    fetches = any(trap.name.endswith(_FETCHES_UNASKED) for trap in commands)
    for trap in commands:
        if trap.name.startswith(_RUN_BY_STATUS) or (fetches and _starts_a_fetch(trap)):
            reason = (
                f"{trap} would run outside the sandbox, and an agent may have made that inner "
                "repository; remove it, or if you trust it, run `git submodule absorbgitdirs`"
            )
            yield Objection(trap, reason)


def _starts_a_fetch(trap: Trap) -> bool:
    return not trap.name.endswith((*_FETCHES_UNASKED, ".worktree"))


def _is_met(trap: Trap, hooks: bool, pushes_to: Sequence[str] | None) -> bool:
    if trap.kind != "address":
        return hooks or trap.kind != "hook"
    section, _, remote = trap.name.rpartition(".")[0].partition(".")
    return pushes_to is not None and (section != "remote" or remote in pushes_to)
