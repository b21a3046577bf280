"""A run's `Bounds` as a permission profile of Codex's own sandbox. Building one blocks.

A profile gives each path one of three modes, and the innermost entry wins. Codex looks the paths up
afresh for each command and mounts them, which is behind most of what is odd here.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from ...adapter import Bounds, dig, mapping, string
from .settings import CodexSettings, merged

PathMode: TypeAlias = Literal["read", "write", "deny"]

NO_SANDBOX = ":danger-full-access"
BARE_READ_ONLY = ":read-only"

# Codex leaves its sandbox for a command that a rule allows, and to repeat an approved command that
# the sandbox blocked. It does neither under a profile that hides a path, even one that is unused.
_SEAL = Path("/orca-trio-keeps-the-sandbox-on")
# Codex keeps these read-only at the top of each writable folder, unless they have an entry.
_KEPT_BY_CODEX = frozenset({".git", ".codex", ".agents", ".aws"})
_WILDCARD = re.compile(r"[*?\[\]]")
_WORKSPACE = ":workspace_roots"
_SCAN_DEPTH = "glob_scan_max_depth"
# With no network, Codex refuses even `bind`. Behind a proxy that allows no host, a command gets a
# loopback of its own, on which it can start a server and test it.
_OWN_LOOPBACK = {"enabled": True, "allow_local_binding": True}


@attrs.frozen
class PermissionProfile:
    """What Codex is to enforce for one thread."""

    paths: Mapping[Path, PathMode]
    patterns: Mapping[str, Any]
    """Entries in Codex's own notation: wildcards, and places such as `:root`."""
    network: Mapping[str, Any]
    cwd: Path
    """A spelling of the work folder that it covers. Codex judges a patch by a path's letters."""
    # Codex merges in any table of the same name, so no settings file may know it.
    name: str = attrs.Factory(lambda: f"orca_trio_{secrets.token_hex(8)}")

    @property
    def has_own_loopback(self) -> bool:
        """Whether commands are cut off from the network by Codex's proxy."""
        return self.network is _OWN_LOOPBACK

    def config(self) -> dict[str, Any]:
        """The thread's settings that define it."""
        # In this form, a path is taken as it is even if it has a wildcard in its name.
        paths = {str(path): {".": mode} for path, mode in self.paths.items()}
        table = {"filesystem": merged([self.patterns, paths]), "network": self.network}
        proxy = {"features.network_proxy": True} if self.has_own_loopback else {}
        return {f"permissions.{self.name}": table, **proxy}

    def future_placeholders(self) -> list[Path]:
        """Where Codex will keep an empty folder to mount on, while a command runs."""
        writable = (path for path, mode in self.paths.items() if mode == "write")
        return [path for folder in writable for path in _placeholders_in(folder)]

    def lets_change(self, path: str) -> bool:
        """Whether an edit needs no more than this profile. If approved, it would get more."""
        real = Path(os.path.realpath(path))
        entry = _innermost(self.paths, (real, *real.parents))
        if entry is None or self.paths[entry] != "write":
            return False
        return real == entry or real.relative_to(entry).parts[0].lower() not in _KEPT_BY_CODEX


def build_profile(
    bounds: Bounds, settings: CodexSettings, given_cwd: Path, home: Path, also_hide: Iterable[Path]
) -> PermissionProfile:
    """The profile for these bounds, tightened by the one that Codex's settings select.

    Args:
        bounds: The run's.
        settings: Of a project's share only the denials count, whether or not it is trusted.
        given_cwd: The work folder as the run spells it, which may be by way of a link.
        home: What `~` stands for in them.
        also_hide: More paths that commands must not read.
    """
    cwd = Path(bounds.cwd)
    users, has_builtin_base = _selected_profile(settings.of_user)
    projects, _ = _selected_profile(settings.with_project)
    theirs = dict(_entries(users, cwd, home))
    theirs |= {place: mode for place, mode in _entries(projects, cwd, home) if mode == "deny"}
    paths = _paths_of(bounds, also_hide)
    _tighten(paths, {place: mode for place, mode in theirs.items() if isinstance(place, Path)}, cwd)
    patterns: dict[str, Any] = {":root": "read"} if has_builtin_base else {}
    patterns |= _patterns({place: mode for place, mode in theirs.items() if isinstance(place, str)})
    if depth := dig(users, "filesystem", _SCAN_DEPTH):
        patterns[_SCAN_DEPTH] = depth
    network = _network(bounds, settings.of_user, mapping(users.get("network")))
    paths = {**_mountable(paths), _SEAL: "deny"}
    if paths.get(cwd) != "write":
        return PermissionProfile(paths, patterns, network, given_cwd)
    spelling = given_cwd if _leads_there_for_good(given_cwd, paths) else cwd
    return PermissionProfile({**paths, spelling: "write"}, patterns, network, spelling)


def _placeholders_in(folder: Path) -> list[Path]:
    """One empty folder may be the user's. Several are those of another conversation's command."""
    places = [folder / name for name in _KEPT_BY_CODEX]
    empty = list(filter(_is_empty_folder, places))
    return [p for p in places if not os.path.lexists(p) or (p in empty and len(empty) > 1)]


def _is_empty_folder(path: Path) -> bool:
    try:
        return not os.listdir(path)
    except OSError:
        return False


def _leads_there_for_good(path: Path, paths: Mapping[Path, PathMode]) -> bool:
    """Whether all the links on the way to a path are out of commands' reach."""
    for link in filter(os.path.islink, (path, *path.parents)):
        folder = Path(os.path.realpath(link.parent))
        entry = _innermost(paths, (folder, *folder.parents))
        if entry is not None and paths[entry] == "write":
            return False
        if os.path.normpath(folder / os.readlink(link)) != os.path.realpath(link):
            return False  # it leads to yet another link
    return True


def _paths_of(bounds: Bounds, also_hide: Iterable[Path]) -> dict[Path, PathMode]:
    """Codex puts an empty file in the place of a missing path, which git would trip over."""
    # A link to a missing writable path could be made later, and Codex would follow it.
    paths: dict[Path, PathMode] = {Path(bounds.cwd): "read"}
    paths |= {Path(path): "write" for path in bounds.writable if os.path.exists(path)}
    for path in map(Path, bounds.protected):
        if path.name != "commondir" or path.exists():  # git can bear any other being empty
            paths[path] = "read"
    hidden = (*map(Path, bounds.hidden), *also_hide)
    return paths | {path: "deny" for path in hidden if os.path.exists(path)}


def _tighten(paths: dict[Path, PathMode], theirs: Mapping[Path, PathMode], cwd: Path) -> None:
    """Lay the entries of a settings file over ours, as far as they open nothing."""
    ours = dict(paths)
    for path, mode in theirs.items():
        entry = _innermost(ours, (path, *path.parents))
        present = None if entry is None else ours[entry]
        if mode == "deny":
            for opened in [each for each in paths if path in each.parents]:
                if not opened.is_relative_to(cwd) or path.is_relative_to(cwd):
                    del paths[opened]
            if present != "write" or path.exists():
                paths[path] = "deny"
            continue
        # A profile that cannot read everything needs to read the places that it names.
        only_read = present is None or (present == "write" and mode == "read" and path != cwd)
        if only_read and path.exists() and paths.get(path) != "deny":
            paths[path] = "read"


def _mountable(paths: Mapping[Path, PathMode]) -> dict[Path, PathMode]:
    """The same permissions, in a form that Codex can mount and that no rename gets round."""
    result: dict[Path, PathMode] = {}
    for path, mode in paths.items():
        outer = _innermost(paths, path.parents)
        around = None if outer is None else paths[outer]
        if around == mode == "deny":  # there is nothing left to mount it on
            continue
        result[path] = mode
        if outer is not None and around == "write":
            # A folder on the way could be renamed, and the next command would find a hidden file
            # under a new name, or a link in place of a writable folder. A mount point cannot be.
            for folder in path.parents[: path.parents.index(outer)]:
                kept = _KEPT_BY_CODEX.intersection(folder.relative_to(outer).parts)
                result[folder] = "read" if kept else "write"
    return result


def _innermost(paths: Mapping[Path, PathMode], outwards: Iterable[Path]) -> Path | None:
    return next((path for path in outwards if path in paths), None)


def _selected_profile(config: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The profile with all that it extends, and whether that ends at one that reads everything."""
    profiles, chain = dict(mapping(config.get("permissions"))), []
    name = string(config.get("default_permissions"))
    while name in profiles:
        chain.append(profile := profiles.pop(name))
        name = string(dig(profile, "extends"))
    return merged(reversed(chain)), not chain or name.startswith(":")


def _entries(
    profile: Mapping[str, Any], cwd: Path, home: Path
) -> Iterator[tuple[Path | str, PathMode]]:
    """Each entry of a profile, as a real path if it names one, and otherwise as text."""
    for base, value in mapping(profile.get("filesystem")).items():
        for inner, given in value.items() if isinstance(value, dict) else [(".", value)]:
            if not isinstance(given, str):
                continue
            mode: PathMode = "write" if given == "write" else "read" if given == "read" else "deny"
            if base == _WORKSPACE and _WILDCARD.search(inner):
                yield f"{base}/{inner}", mode
                continue
            start = (
                str(cwd) if base == _WORKSPACE else re.sub("^~(?=/|$)", lambda _: str(home), base)
            )
            place = os.path.normpath(os.path.join(start, inner))
            is_pattern = not os.path.isabs(place) or _WILDCARD.search(base + inner)
            yield place if is_pattern else Path(os.path.realpath(place)), mode


def _patterns(theirs: Mapping[str, PathMode]) -> dict[str, Any]:
    """What denies, and what a profile that lists its readable places needs."""
    tables: list[dict[str, Any]] = []
    for place, mode in theirs.items():
        base, _, inner = place.partition("/")
        if mode == "deny":
            tables.append({base: {inner: mode}} if base == _WORKSPACE else {place: mode})
        elif place in (":root", ":minimal"):
            tables.append({place: "read"})
    return merged(tables)


def _network(
    bounds: Bounds, config: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Mapping[str, Any]:
    if bounds.read_only or bounds.network is False:
        return {"enabled": False}
    if bounds.network or dig(config, "sandbox_workspace_write", "network_access") is True:
        return {"enabled": True, **theirs}
    # A proxy that the user has set up allows some hosts, so it must stay off with the network.
    if theirs or isinstance(dig(config, "features", "network_proxy"), dict):
        return {"enabled": False, **theirs}
    return _OWN_LOOPBACK
