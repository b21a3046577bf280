"""Tells when the skills that a server remembers are no longer those on the disk.

Codex reads a folder of skills once, and notices a change there only some seconds later.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ..._wire.stamps import home, stamp_files
from ...adapter import RunOptions
from .settings import codex_home

_NOT_SKILLS = frozenset({".system", ".git", "node_modules"})  # Codex writes the first as it starts


def stamp_skills(options: RunOptions) -> dict[str, int]:
    """A hash for each folder in which Codex would look for a run's skills. This blocks."""
    real = Path(os.path.realpath(options.cwd))
    above = {options.cwd, *options.cwd.parents, real, *real.parents}
    places = [str(codex_home(options.environ)), f"{home(options.environ)}/.agents", "/etc/codex"]
    places += (os.path.join(each, name) for each in above for name in (".agents", ".codex"))
    return {folder: _stamp(folder) for folder in (os.path.join(each, "skills") for each in places)}


def have_changed(before: Mapping[str, int], now: Mapping[str, int]) -> bool:
    """Whether a folder that both know differs."""
    return any(before.get(folder, stamp) != stamp for folder, stamp in now.items())


def _stamp(folder: str) -> int:
    if not os.path.isdir(folder):
        return 0
    return hash(frozenset(stamp_files(Path(folder), skip=_NOT_SKILLS)))
