"""What one run may read and change, worked out from its options and the state of the disk."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from os.path import lexists, realpath

import attrs

from .._conversation.options import RunOptions
from .._values.copies import one_copy
from .._values.errors import FileSystemError, UnsupportedFeature
from .._values.requests import ToolKind
from .._values.sandbox import Sandbox
from .._values.secrecy import secret_variables
from . import places
from .places import is_within

ADVICE = (
    "the sandbox may have refused something to a command; Sandbox(write=, network=, pass_env=) "
    "allows more, and sandbox=False lifts it"
)

_SIGNS_OF_REFUSAL = re.compile(
    "[Pp]ermission denied|not permitted|[Rr]ead-only file system|EACCES|EPERM|EROFS"
)
# In a linked worktree, a newer git prints this after a commit that is made all the same. The lock
# cannot be granted: whoever may make and remove files beside it may replace the hooks and settings.
_HARMLESS_REFUSAL = re.compile(r"^error: Unable to create '.*/packed-refs\.lock': .*", re.MULTILINE)
_ENDS_SEARCHED = 8000
_MOST_LINKS = 40
# What these hold depends on who looks, and a CLI's own process would find its keys there.
_PER_PROCESS = ("/proc", "/dev/fd")


@attrs.frozen(kw_only=True)
class Bounds:
    """What one run's commands and tools may touch. `Confinement.enforce` gives it.

    Paths are absolute, with links resolved. Where one entry lies within another, the inner wins.
    """

    cwd: str
    read_only: bool
    confined: bool = True
    """False leaves only `read_only` in force."""
    has_shell: bool = True
    """False in a read-only run whose commands nothing could confine."""
    writable: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    """Git's hooks and settings, which stay read-only. They need not exist."""
    locked: tuple[str, ...] = ()
    """What the user's own settings keep read-only, with all beneath it. They need not exist."""
    unlocked: tuple[str, ...] = ()
    """What stays writable inside the locked."""
    hidden: tuple[str, ...] = ()
    """What cannot be read or changed. They need not exist."""
    network: bool | None = None
    pass_env: tuple[str, ...] = ()
    temp: str | None = None
    """What to set `TMPDIR` to for commands."""
    instructions: str | None = None
    """A line for the agent's system prompt, which tells it of these limits."""

    def withheld(self, environ: Mapping[str, str]) -> set[str]:
        """The names of the variables in an environment that commands must not get."""
        return secret_variables(dict(environ)).difference(self.pass_env) if self.confined else set()

    def refusal(self, kind: ToolKind, paths: Sequence[str], *, searches: bool = True) -> str | None:
        """Why a tool call must not run, in words for both the agent and the user. This blocks.

        Args:
            kind: What the tool does.
            paths: All that it reads or changes, as absolute paths.
            searches: Whether it reads the files beneath a folder, and not just their names.

        Returns:
            None if it may run.
        """
        if self.read_only and (reason := self._refusal_if_read_only(kind, paths)):
            return reason
        if not self.confined:
            return None
        if kind == "web" and self.network is False:
            return 'the network is off; it needs access="write" and Sandbox(network=True)'
        if kind == "edit" and not paths:
            return "the sandbox cannot tell which files this would change"
        reasons = (
            self._refusal_of(path, real, edits=kind == "edit", searches=searches)
            for path in paths
            for real in real_paths(path)
        )
        return next(filter(None, reasons), None)

    def _refusal_if_read_only(self, kind: ToolKind, paths: Sequence[str]) -> str | None:
        if kind == "shell":
            allowed = self.has_shell
        elif kind == "edit":
            allowed = bool(paths) and all(
                _depth_in(real, self.writable) for path in paths for real in real_paths(path)
            )
        else:
            allowed = kind in ("read", "agent", "python")
        return None if allowed else "this run is read-only"

    def _refusal_of(self, path: str, real: str, *, edits: bool, searches: bool) -> str | None:
        if _depth_in(real, _PER_PROCESS):
            return f"{path} is not for tools; use the shell"
        if _depth_in(real, self.hidden) > _depth_in(real, (self.cwd, *self.writable)):
            return f"the sandbox hides {path}, as a credential or by Sandbox(hide=...)"
        if not edits:
            within = (h for h in (*self.hidden, *_PER_PROCESS) if is_within(_same(h), _same(real)))
            if searches and any(map(lexists, within)):
                return f"{path} holds files that the sandbox hides; search it with the shell"
            return None
        if _depth_in(real, self.locked) > _depth_in(real, self.unlocked):
            return f"the agent's own settings forbid changing {path}"
        if _depth_in(real, self.protected) > _depth_in(real, self.writable):
            return f"git runs what {path} says, so changing it needs Sandbox(write=[...])"
        if not _depth_in(real, self.writable):
            return f"{path} is outside the sandbox; changing it needs Sandbox(write=[...])"
        return None


def seems_refused(output: str) -> bool:
    """Whether a command's output reads as if it had met the sandbox. The system does not tell."""
    ends = (output[:_ENDS_SEARCHED], output[-_ENDS_SEARCHED:])
    return any(_SIGNS_OF_REFUSAL.search(_HARMLESS_REFUSAL.sub("", end)) for end in ends)


def resolve_bounds(options: RunOptions, private_temp: str, *, has_shell: bool) -> Bounds:
    """The bounds for these options as of now. This blocks.

    Raises:
        FileSystemError: If a path in `Sandbox.write` does not exist, or is a link out of `cwd`.
        UnsupportedFeature: If a path is to be both hidden and usable.
    """
    cwd, read_only = realpath(options.cwd), options.access == "read-only"
    if not options.confined:
        return Bounds(cwd=cwd, read_only=read_only, confined=False, has_shell=not read_only)
    sandbox, environ = options.sandbox or Sandbox(), options.environ
    homes = places.homes(environ)
    write = [_to_write(_placed(path, cwd, homes[0]), cwd) for path in sandbox.write]
    hide = [realpath(_placed(path, cwd, home)) for path in sandbox.hide for home in homes]
    if both := {cwd, *write}.intersection(hide):
        raise UnsupportedFeature("sandbox", f"{min(both)} cannot be both hidden and worked in")
    credentials = (path for path in places.credentials(environ) if path not in (cwd, *write))
    hidden = one_copy(tuple(dict.fromkeys((*hide, *credentials))))
    bounds = Bounds(
        cwd=cwd,
        read_only=read_only,
        has_shell=has_shell,
        writable=(private_temp,),
        hidden=hidden,
        network=False if read_only else sandbox.network,
        pass_env=sandbox.pass_env,
        temp=private_temp,
    )
    if not read_only:
        bounds = _opened_for_work(bounds, write, hide, environ)
    return attrs.evolve(bounds, instructions=_instructions(bounds, write))


def with_locks(bounds: Bounds, paths: Iterable[str], environ: Mapping[str, str]) -> Bounds:
    """The bounds, with those of these paths locked that could otherwise be changed. This blocks."""
    placed = {realpath(_placed(path, bounds.cwd, places.homes(environ)[0])) for path in paths}
    inside = {path for path in placed if _depth_in(path, bounds.writable)}
    covered = {folder for folder in bounds.writable if _depth_in(folder, placed)}
    return attrs.evolve(bounds, locked=tuple(sorted(inside | covered)))


def _opened_for_work(
    bounds: Bounds, write: list[str], hide: list[str], environ: Mapping[str, str]
) -> Bounds:
    cwd = bounds.cwd
    for_git, protected = places.for_commits(cwd)
    guarded = [*hide, *filter(lexists, bounds.hidden), places.homes(environ)[0], *bounds.writable]
    shared = [
        folder
        for folder in places.shared_folders(environ, cwd)
        # A test or a container may keep a whole home in a temp folder, and it is no less a home.
        # The sandbox's own files, beside the private temp folder, may have no other place either.
        if not any(path != folder and is_within(path, folder) for path in guarded)
    ]
    usual = [
        path for path in (*for_git, *shared) if _depth_in(path, hide) <= _depth_in(path, [cwd])
    ]
    for path in write:
        if not lexists(path) and not _depth_in(path, [cwd, *usual]):
            raise FileSystemError(path, "Sandbox.write names it, but it does not exist; create it")
    given_temp = realpath(environ.get("TMPDIR") or "/tmp")
    return attrs.evolve(
        bounds,
        writable=tuple(dict.fromkeys((cwd, *write, *usual, *bounds.writable))),
        protected=tuple(path for path in protected if path not in write),
        temp=given_temp if given_temp in usual else bounds.temp,
    )


def _instructions(bounds: Bounds, write: Iterable[str]) -> str:
    if bounds.read_only:
        change = "you can change nothing but $TMPDIR"
    else:
        extra = "".join(f"{path!r}, " for path in write)
        change = f"you can change only the working directory, {extra}$TMPDIR and package caches"
    network = ", there is no network" if bounds.network is False else ""
    is_linked = any(path.endswith("/commondir") for path in bounds.protected)
    about_git = (
        " A git commit succeeds despite an error about packed-refs.lock." if is_linked else ""
    )
    return (
        f"You work in a sandbox: {change}{network}, and credential files and secret variables are "
        "withheld. If that stops you, do not work around it: say what you need, which the user "
        f"can grant with the `access` and `sandbox` options.{about_git}"
    )


def _placed(path: str, cwd: str, home: str) -> str:
    in_home = path == "~" or path.startswith("~/")
    return home + path[1:] if in_home else os.path.join(cwd, os.path.expanduser(path))


def _to_write(path: str, cwd: str) -> str:
    """A repository or an agent can make any link in `cwd`, so none may choose what is writable."""
    if not is_within(real := realpath(path), cwd) and places.has_a_link_in(path, [cwd]):
        message = f"Sandbox.write names it, but it is a link out of cwd; name {real} if you mean it"
        raise FileSystemError(path, message)
    return real


def _depth_in(path: str, folders: Iterable[str]) -> int:
    """The length of the innermost of these that holds the path, or 0 if none does."""
    path = _same(path)
    return max((len(folder) for folder in folders if is_within(path, _same(folder))), default=0)


def _same(path: str) -> str:
    """A form that is equal for all the spellings that name one file."""
    return unicodedata.normalize("NFC", path).casefold() if sys.platform == "darwin" else path


def real_paths(path: str) -> set[str]:
    """Where an absolute path leads, whether a tool takes `..` by its letters or by the disk."""
    return {_follow(spelling) for spelling in {path, os.path.normpath(path)}}


def _follow(path: str) -> str:
    """`realpath`, but it stops at a place that would lead another process elsewhere."""
    real, rest, links = "/", path.split("/")[::-1], 0
    while rest and real not in _PER_PROCESS:
        step = os.path.normpath(os.path.join(real, rest.pop()))
        if not os.path.islink(step) or links == _MOST_LINKS:
            real = step
            continue
        target, links = os.readlink(step), links + 1
        real = "/" if target.startswith("/") else real
        rest += target.split("/")[::-1]
    return real
