"""Tells whether files that a CLI reads only once have changed since. Everything here blocks."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = frozenset[tuple[object, ...]]

_DEEPEST = 4  # as far as skills/group/name/SKILL.md, and an end to any loop of links


def stamp_files(
    *paths: Path, skip: Container[str] = (), depth: int = 0
) -> Iterator[tuple[object, ...]]:
    """An entry for each of these files that exists, and for each file in these folders."""
    for path in paths:
        try:
            if not path.is_dir():
                status = path.stat()
                yield path, status.st_mtime_ns, status.st_size, status.st_ino
            elif depth < _DEEPEST:
                entries = (entry for entry in path.iterdir() if entry.name not in skip)
                yield from stamp_files(*entries, skip=skip, depth=depth + 1)
        except OSError:
            continue


def home(environ: Mapping[str, str]) -> Path:
    """The home directory of a CLI that is given this environment."""
    return Path(environ.get("HOME") or os.path.expanduser("~"))
