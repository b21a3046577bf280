"""Tells whether the configuration that `/clear` does not reload has changed. It all blocks.

CLAUDE.md, skills and the state of git are not part of it, since `/clear` reads those again.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..._wire.stamps import Stamp, home, stamp_files

_IN_A_CLAUDE_FOLDER = ("settings.json", "settings.local.json", "agents", "output-styles")
_MANAGED = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))


class _Servers(msgspec.Struct, rename="camel"):
    mcp_servers: Any = None
    disabled_mcp_servers: Any = None
    projects: dict[str, _Servers] = {}


def configuration_stamp(cwd: Path, environ: Mapping[str, str]) -> Stamp:
    """Of what a process started now, in `cwd`, would load once and keep."""
    moved = environ.get("CLAUDE_CONFIG_DIR")
    users = cwd / moved if moved else home(environ) / ".claude"
    real = Path(os.path.realpath(cwd))
    project = [real, *real.parents]
    folders = {users, *(folder / ".claude" for folder in project)}
    files = stamp_files(
        *(folder / name for folder in folders for name in _IN_A_CLAUDE_FOLDER),
        *(folder / ".mcp.json" for folder in project),
        users / "plugins/installed_plugins.json",
        *_MANAGED,
    )
    state = (users if moved else home(environ)) / ".claude.json"
    return frozenset({_identity(real), *files, *_servers_in(state, project)})


def _identity(directory: Path) -> tuple[object, ...]:
    # A process stays in the directory that it started in, though another takes its name.
    try:
        return directory, directory.stat().st_ino
    except OSError:
        return (directory,)


def _servers_in(state: Path, project: list[Path]) -> Iterator[tuple[object, ...]]:
    # Claude rewrites this file as it runs, so only its contents can show a real change.
    try:
        users = msgspec.json.decode(state.read_bytes(), type=_Servers)
    except (OSError, ValueError):
        return
    for scope in (users, *(users.projects.get(str(folder)) for folder in project)):
        if scope is not None and (scope.mcp_servers or scope.disabled_mcp_servers):
            yield (msgspec.json.encode([scope.mcp_servers, scope.disabled_mcp_servers]),)
