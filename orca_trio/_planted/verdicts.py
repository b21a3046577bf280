"""Finds what a git process would run that is not known to be the user's. It blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from .inventory import Repository, Trap, modules_of, repositories_around
from .watches import all_watches

_RUN_BY_STATUS = ("filter.", "hook.", "include", "lfs.")
_FETCHES_UNASKED = (".promisor", ".partialclone")


class Objection(NamedTuple):
    """Why git must not act on a trap."""

    trap: Trap
    reason: str
    """What is wrong and what to do about it, in words for the user."""
    can_be_skipped: bool = False
    """Whether it is a hook in a repository where the user had none."""


def find_objections(
    directory: Path, *, hooks: bool = False, pushes_to: Sequence[str] | None = None
) -> list[Objection]:
    """What git would meet in this directory.

    Args:
        directory: Where it runs.
        hooks: Whether it runs hooks.
        pushes_to: For a push, its arguments, one of which may name a remote.
    """
    traps: list[Trap] = []
    objections: list[Objection] = []
    for repository in repositories_around(realpath(directory)):
        traps += [*repository.settings(), *(repository.hooks() if hooks else ())]
        for inner, is_module in _inner_repositories(repository, set()):
            commands = [trap for trap in inner.settings() if trap.kind == "command"]
            traps += commands
            objections += () if is_module else _objections_to_stranger(commands)
    met = [trap for trap in traps if _is_met(trap, hooks, pushes_to)]
    for watch in all_watches() if met else ():
        planted = watch.new_traps()
        had_hooks = any(digest.startswith("hook ") for digest in watch.before)
        had_hooks |= any(trap.is_harmless for trap in met)
        for trap in (trap for trap in met if trap.digest in planted):
            reason = (
                f"{trap} was written while a confined agent or command was at work, and git runs "
                f"outside the sandbox; undo that, or if you trust it, delete {watch.file}"
            )
            objections.append(Objection(trap, reason, trap.kind == "hook" and not had_hooks))
    return objections


def names_commands(root: Path) -> bool:
    """Whether looking at a repository that nobody has asked for would run a command of its own."""
    return any(
        list(_objections_to_stranger([trap for trap in each.settings() if trap.kind == "command"]))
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
        return hooks or trap.kind == "command"
    section, _, remote = trap.name.rpartition(".")[0].partition(".")
    return pushes_to is not None and (section != "remote" or remote in pushes_to)
