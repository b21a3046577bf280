"""Tells whether the files that OpenCode reads only once have changed. Everything here blocks.

AGENTS.md is not among them: OpenCode reads it for every request to the model.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ..._wire.stamps import Stamp, home, stamp_files

_CONFIG_FILES = ("opencode.json", "opencode.jsonc")
_SKILL_FOLDERS = (".claude/skills", ".agents/skills")
# OpenCode writes these into its configuration folders itself, as it loads them.
_INSTALLED = frozenset(
    {"node_modules", "package.json", "package-lock.json", "bun.lock", ".gitignore", ".git", "plans"}
)


def server_stamp(environ: Mapping[str, str]) -> Stamp:
    """Of what a server keeps for as long as it runs."""
    folder = _folder(environ, "XDG_CONFIG_HOME", ".config")
    return frozenset(stamp_files(*(folder / name for name in ("config.json", *_CONFIG_FILES))))


def directory_stamp(directory: Path, environ: Mapping[str, str]) -> Stamp:
    """Of what a server keeps for one directory, until that is disposed of."""
    paths = [
        _folder(environ, "XDG_CONFIG_HOME", ".config"),
        _folder(environ, "XDG_DATA_HOME", ".local/share") / "auth.json",
        *(
            Path(p)
            for name in ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
            if (p := environ.get(name))
        ),
    ]
    project = _up_to_repository(directory)
    for folder in (*project, home(environ)):
        paths += (folder / name for name in (*_CONFIG_FILES, ".opencode", *_SKILL_FOLDERS))
    repository = project[-1] if os.path.exists(project[-1] / ".git") else None
    return frozenset({(directory.stat().st_ino, repository), *stamp_files(*paths, skip=_INSTALLED)})


def _up_to_repository(directory: Path) -> list[Path]:
    folders = []
    for folder in (directory, *directory.parents):
        folders.append(folder)
        if os.path.exists(folder / ".git"):
            break
    return folders


def _folder(environ: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(environ.get(variable) or home(environ) / default, "opencode")
