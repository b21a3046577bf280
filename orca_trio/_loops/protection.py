"""`protect=`: paths that must be as a loop found them before it may converge.

A loop notes the version of each protected file as it begins, and every measure compares with that
start. A rerun that carries on keeps the saved start, but for files that the user has changed. A
rerun that begins new work takes a new start, but for files that are as an agent left them: waiting
must not turn a weakened test into the one to pass.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from .._flows.results import or_halt
from .._flows.scopes import current_scope
from .._tasks import in_thread, without_clock_jumps
from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_text, string_list
from .._values.errors import Ok
from .._workspace.checkout import Checkout
from .._workspace.commands import DEFAULT_TIMEOUT, attempt
from .._workspace.marks import facts_of, is_executable
from .._workspace.origin import Origin, origin_of
from .._workspace.survey import ABSENT, root_around, version_of
from .ignoring import IgnoreRules
from .patches import listed

# Running the tests writes to these, whether or not there is a git to ignore them.
_NEVER_PROTECTED = frozenset({".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_WILDCARD = re.compile(r"[*?[]")


def protected_paths(paths: Iterable[StrPath]) -> tuple[str, ...]:
    """Check the argument `protect`."""
    checked = tuple(string_list("protect", paths))
    for path in checked:
        require_text("each protected path", path)
        if "\0" in path:
            raise ValueError(f"a path cannot hold a null character: {path!r}")
    return checked


class _ProtectedFiles(msgspec.Struct):
    """What a loop remembers, by paths from its directory."""

    patterns: tuple[str, ...]
    round: int
    start: dict[str, str]
    changed: dict[str, str] = {}
    """The versions that the last measure objected to."""
    converged: bool = False
    ignore_rules: list[str] | None = None


class Protection:
    """Watches the protected paths for one run of a loop. It halts if the store fails."""

    _files: _ProtectedFiles

    def __init__(self, patterns: tuple[str, ...]) -> None:
        scope = current_scope()
        self._patterns = patterns
        self._rules = IgnoreRules()
        self._directory = _real(resolve_directory())
        self._store, self._key = scope.store, scope.key("protected", ascii(str(self._directory)))

    @classmethod
    async def begin(cls, patterns: tuple[str, ...], afresh: bool) -> Protection:
        """Settle what the files must be like. `afresh` is as for `Rule._begin`."""
        self, origin = cls(patterns), origin_of() or Origin()
        earlier = await self._load()
        if earlier and earlier.ignore_rules is not None and not (earlier.converged or afresh):
            self._rules = IgnoreRules(set(earlier.ignore_rules), is_learning=False)
        objected_to = () if earlier is None or earlier.converged else earlier.changed
        files = _ProtectedFiles(patterns, origin.round, await self._versions(objected_to))
        files.ignore_rules, self._rules.is_learning = sorted(self._rules.known), False
        if earlier is not None:
            await in_thread(self._carry_over, earlier, files, origin, afresh)
        await self._save(files)
        return self

    async def _load(self) -> _ProtectedFiles | None:
        """What an earlier run with the same patterns has saved."""
        text = self._store and or_halt(await self._store.load_note(self._key, str))
        earlier = msgspec.convert(json.loads(text), _ProtectedFiles) if text else None
        return earlier if earlier and earlier.patterns == self._patterns else None

    async def end(self) -> None:
        """Say that the loop has converged."""
        await self._save(replace(self._files, converged=True))

    def _carry_over(
        self, earlier: _ProtectedFiles, files: _ProtectedFiles, origin: Origin, afresh: bool
    ) -> None:
        same_work = earlier.round == origin.round and not earlier.converged
        for path, version in _differences(earlier.start, files.start).items():
            author = origin.author_of(Path(os.path.normpath(self._directory / path)))
            if author is None:
                is_agents = same_work and (not afresh or earlier.changed.get(path) == version)
            else:
                is_agents = author == "job" and not earlier.converged
            if is_agents:
                files.start[path] = earlier.start.get(path, ABSENT)
                files.changed[path] = version

    async def add_to(self, reports: Sequence[str]) -> list[str]:
        """The reports of the gates, with what the agent must know of the protected paths."""
        files = self._files
        changed = _differences(files.start, await self._versions(files.start))
        if changed != files.changed:
            await self._save(replace(files, changed=changed))
        if changed:
            return [*reports, _complaint(files.start, changed)]
        reminder = f"These paths are protected, so do not change them:\n{listed(self._patterns)}"
        return [*reports[:-1], f"{reports[-1]}\n\n{reminder}"] if reports else []

    async def _save(self, files: _ProtectedFiles) -> None:
        if self._store is not None:
            # The standard encoder is the one that takes file names which are not UTF-8.
            or_halt(await self._store.save_note(self._key, json.dumps(msgspec.to_builtins(files))))
        self._files = files

    async def _versions(self, known: Iterable[str]) -> dict[str, str]:
        """The protected files. Those that are `known` count even if git has come to ignore them."""
        files: list[str] = []
        with without_clock_jumps():
            for pattern in self._patterns:
                files += await _files_for(pattern, self._rules)
            return await in_thread(_versions_in, str(self._directory), known, files)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _versions_in(directory: str, known: Iterable[str], files: Iterable[str]) -> dict[str, str]:
    """Paths are strings here, since making a `Path` costs more than reading a small file."""
    paths, inside = set(known), os.path.join(directory, "")
    for file in map(os.path.normpath, files):
        is_inside = file.startswith(inside)
        paths.add(file.removeprefix(inside) if is_inside else os.path.relpath(file, directory))
    return {path: _version(inside + path) for path in paths}


def _version(file: str) -> str:
    return version_of(file) + (" executable" if is_executable(facts_of(file)) else "")


def _differences(start: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    versions = {path: present.get(path, ABSENT) for path in {*start, *present}}
    return {path: now for path, now in versions.items() if now != start.get(path, ABSENT)}


def _complaint(start: dict[str, str], changed: dict[str, str]) -> str:
    def change(path: str) -> str:
        if changed[path] == ABSENT:
            return "deleted"
        return "added" if start.get(path, ABSENT) == ABSENT else "edited"

    return (
        "These files are protected, and the work is not done while they differ from how it found"
        " them. Undo exactly these changes, and solve the problem in other files:\n"
        + listed([f"{path} ({change(path)})" for path in sorted(changed)])
    )


async def _files_for(pattern: str, rules: IgnoreRules) -> list[str]:
    """The files at or beneath a path, or beneath all that a glob matches."""
    parts = PurePosixPath(pattern).parts
    fixed = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    named = resolve_directory(pattern)
    # A name such as `pages/[id]` is no glob if there is such a path.
    if fixed == len(parts) or await in_thread(os.path.lexists, named):
        if not await in_thread(os.path.isdir, named):
            # A link, and what it leads to.
            return [str(_real(named.parent) / named.name), str(_real(named))]
        return await _files_in(_real(named), rules)
    folder = _real(resolve_directory(Path(*parts[:fixed])))
    glob = ("**", *parts) if len(parts) == 1 else parts[fixed:]
    files, depth = await _files_in(folder, rules), len(folder.parts)
    return await in_thread(lambda: [f for f in files if _matches(glob, f.split("/")[depth:])])


def _matches(glob: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a glob matches a path, or a folder above it."""
    if not glob or not parts:
        return not glob
    if glob[0] == "**":
        return _matches(glob[1:], parts) or _matches(glob, parts[1:])
    return fnmatchcase(parts[0], glob[0]) and _matches(glob[1:], parts[1:])


async def _files_in(folder: Path, rules: IgnoreRules) -> list[str]:
    """What the rules do not ignore in a folder, or all if it is ignored or git cannot say."""
    names = await attempt(_names_from_git(folder, rules))
    if not isinstance(names, Ok) or names.ok_value is None:
        return await in_thread(lambda: list(_walk(folder)))
    wanted = (name for name in names.ok_value if _NEVER_PROTECTED.isdisjoint(name.split("/")))
    files = await in_thread(lambda: [os.path.join(folder, name) for name in wanted])
    # Git lists an inner repository as one entry.
    inner = await in_thread(lambda: [Path(f) for f in files if os.path.exists(f"{f}/.git")])
    for repository in inner:
        if repository != folder and not repository.is_symlink():
            files += await _files_in(repository, rules)
    return files


async def _names_from_git(folder: Path, rules: IgnoreRules) -> list[str] | None:
    if (root := root_around(folder)) is None:
        return None
    here = Checkout(folder, DEFAULT_TIMEOUT)
    output = await here.read("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not output and folder != root and await here.ask("check-ignore", "-q", ".") is not None:
        return None
    names = os.fsdecode(bytes(output)).split("\0")[:-1]
    sources = [folder / name for name in names if name.endswith(".gitignore")]
    hidden = await rules.newly_ignored(here, root, sources)
    return names + await in_thread(lambda: list(_names_of(hidden, folder)))


def _names_of(paths: Iterable[Path], folder: Path) -> Iterator[str]:
    for path in paths:
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        for file in _walk(path) if is_folder else [str(path)]:
            yield os.path.relpath(file, folder)


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = set(folders) - _NEVER_PROTECTED
        links = [name for name in folders if os.path.islink(Path(parent, name))]
        yield from (os.path.join(parent, name) for name in (*files, *links))
