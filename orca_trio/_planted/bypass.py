"""Works out how git can go on without what has been planted."""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from os.path import basename, join, realpath
from pathlib import Path

from .formats import path_from
from .inventory import hooks_in
from .verdicts import Objection, Verdict
from .watches import state_folder

HOOKS_PATH = "core.hookspath"

# The last value of each wins, and an empty one runs nothing. Git fails by itself if it cannot do
# without, as with a required filter or a commit that must be signed. The key must be one that
# needs no quoting, so that git surely takes it for the same.
_CAN_BE_OVERRIDDEN = re.compile(
    r"(?=[\w.:/@ -]+\Z)((filter|diff|merge|trailer|gpg|credential)\..*"
    r"|core\.(hookspath|fsmonitor|sshcommand|alternaterefscommand))"
)
_CHECKS = {
    "commit": (HOOKS_PATH, "pre-commit", "prepare-commit-msg", "commit-msg"),
    "push": (HOOKS_PATH, "pre-push"),
}
_OF_THE_REPOSITORY = ("local", "worktree")


def can_be_bypassed(objection: Objection, verb: str) -> bool:
    """Whether this git command is both safe and right without the trap."""
    trap = objection.trap
    if trap.kind == "hook":  # a check of the user's must not be lost unnoticed
        return not (objection.replaces_the_users and trap.name in _CHECKS.get(verb, ()))
    if trap.kind == "transport":
        is_run_by_lfs = trap.name.startswith("credential.")
        return verb != "push" and (not is_run_by_lfs or bool(_CAN_BE_OVERRIDDEN.match(trap.name)))
    return bool(_CAN_BE_OVERRIDDEN.fullmatch(trap.name))


def overrides_for(verdict: Verdict, listing: str) -> dict[str, str]:
    """The user's value for each planted setting, and for the folder of hooks if any is planted.

    Args:
        verdict: One whose objections can all be bypassed.
        listing: The output of `git config --list --show-scope -z`.
    """
    users = {HOOKS_PATH: join(verdict.repositories[0].common, "hooks")}
    users |= _users_settings(verdict, listing)
    overrides = {}
    for trap in (each.trap for each in verdict.objections):
        if trap.kind == "hook":
            overrides[HOOKS_PATH] = users[HOOKS_PATH] or os.devnull
        elif _CAN_BE_OVERRIDDEN.fullmatch(trap.name):
            # Only an empty value takes a credential helper off git's list.
            overrides[trap.name] = "" if trap.kind == "transport" else users.get(trap.name, "")
    return overrides


def _users_settings(verdict: Verdict, listing: str) -> Iterator[tuple[str, str]]:
    trusted = {(trap.name, trap.value) for trap in verdict.trusted}
    fields = listing.split("\0")
    for scope, setting in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = setting.partition("\n")
        if scope not in _OF_THE_REPOSITORY or (key, value) in trusted:
            yield key, value


def hooks_to_keep(verdict: Verdict, setting: str) -> list[str] | None:
    """The user's hooks in the folder that a setting names, or None if all are. It blocks."""
    planted = {realpath(each.trap.file) for each in verdict.objections}
    files = hooks_in(path_from(verdict.repositories[0].root, setting))
    kept = [file for file in files if realpath(file) not in planted]
    return None if kept == files else kept


def folder_that_calls(hooks: list[str]) -> str:
    """A new folder of hooks, each of which runs one of these under its own path. It blocks."""
    folder = tempfile.mkdtemp(prefix="hooks-", dir=state_folder())  # an agent can write to /tmp
    for hook in hooks:
        caller = Path(folder, basename(hook))
        caller.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(hook)} "$@"\n'))
        caller.chmod(0o700)
        if not os.access(caller, os.X_OK):  # git would pass over it
            raise PermissionError(f"nothing can be run from {folder}")
    return folder
