"""The directory, environment and sandbox that a block sets for everything beneath it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

StrPath: TypeAlias = str | os.PathLike[str]
"""A path, as text or as a `pathlib.Path`."""

# A deleted directory has no name any more. Nothing can exist or be made beneath this one, so
# whatever needs the directory fails in its usual way, with an error that quotes the cause.
_DELETED = Path(os.devnull, "the current directory has been deleted")


@attrs.frozen
class _Surroundings:
    directory: Path | None = None
    mirrors: tuple[tuple[Path, Path], ...] = ()


_place = ContextVar("orca_trio.place", default=_Surroundings())  # noqa: B039  # it is immutable
_options = ContextVar[Mapping[str, Any]]("orca_trio.options", default=MappingProxyType({}))


def absolute(path: Path) -> Path:
    """Make `path` absolute against the process's directory, even if that has been deleted."""
    try:
        return path.absolute()
    except FileNotFoundError:
        return _DELETED / path


def resolve_directory(path: StrPath | None = None) -> Path:
    """Make `path` absolute against the ambient directory, which is also what None means."""
    place = _place.get()
    start = place.directory or Path()
    resolved = absolute(start / path if path else start)
    for original, copy in place.mirrors:
        real = resolved.resolve()
        if real.is_relative_to(original) and not real.is_relative_to(copy):
            resolved = copy / real.relative_to(original)
    return resolved


@contextmanager
def working_in(directory: Path, *, mirror: tuple[Path, Path] | None = None) -> Iterator[None]:
    """Set the ambient directory. `mirror` maps the real paths of a checkout to a copy of it."""
    mirrors = _place.get().mirrors
    token = _place.set(_Surroundings(directory, (*mirrors, mirror) if mirror else mirrors))
    try:
        yield
    finally:
        _place.reset(token)


def ambient_mirrors() -> tuple[tuple[Path, Path], ...]:
    """For each worktree that the task is in, outermost first: the original and the copy."""
    return _place.get().mirrors


def ambient_options() -> Mapping[str, Any]:
    """The parsed `env` and `sandbox` that the enclosing blocks have set, if any."""
    return _options.get()


@contextmanager
def with_options(given: Mapping[str, Any]) -> Iterator[None]:
    """Lay parsed options over the ambient ones."""
    token = _options.set(merge_options(_options.get(), given))
    try:
        yield
    finally:
        _options.reset(token)


def merge_options(farther: Mapping[str, Any], nearer: Mapping[str, Any]) -> dict[str, Any]:
    """The nearer wins, and `env` and `mcp_servers` merge by key."""
    merged = {**farther, **nearer}
    for name in ("env", "mcp_servers"):
        if name in farther and name in nearer:
            merged[name] = {**farther[name], **nearer[name]}
    return merged
