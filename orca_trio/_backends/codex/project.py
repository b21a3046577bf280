"""What is taken from a project's own files, with and without `trust_project`. All of it blocks.

Codex has its own list of trusted folders, which a thread's settings can overrule either way.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec

from ..._values.shapes import UNREADABLE
from ...adapter import Bounds, RunOptions, dig, listed, string
from . import hooks
from .rules import PrefixRule, parse_rules
from .settings import CodexSettings, ProjectLayer

_INSTRUCTION_FILES = ("AGENTS.override.md", "AGENTS.md")
_INSTRUCTION_BYTES = 32768
_LARGEST_FILE = 1 << 20
_LOADED_BY_TRUST = ("config.toml", "hooks.json", "rules", "agents")


@attrs.frozen
class ProjectShare:
    """What a project adds to a thread."""

    config: Mapping[str, Any] = attrs.Factory(dict)
    hook_states: Mapping[str, Any] = attrs.Factory(dict)
    rules: tuple[PrefixRule, ...] = ()
    """Those that Codex will not enforce itself."""
    left_out: tuple[str, ...] = ()


def trusted_share(settings: CodexSettings, options: RunOptions) -> ProjectShare:
    """All of the project. Codex wants each hook to be trusted by itself, too."""
    folders = [options.cwd, *(layer.folder.parent for layer in settings.project)]
    states: dict[str, Any] = {}
    for layer in settings.project:
        states |= hooks.trusting(f"{layer.folder}/config.toml", layer.config.get("hooks"))
        with suppress(*UNREADABLE):
            file = layer.folder / "hooks.json"
            states |= hooks.trusting(str(file), dig(msgspec.json.decode(_text(file)), "hooks"))
    return ProjectShare(_with_trust(folders, "trusted"), states)


def untrusted_share(
    settings: CodexSettings, options: RunOptions, skills: list[str]
) -> ProjectShare:
    """Only the project's deny rules. `skills` are the paths of those that it has."""
    trusted = [layer.folder.parent for layer in settings.project if layer.enabled]
    config = _with_trust(trusted, "untrusted")
    if skills:
        turned_off = [{"path": path, "enabled": False} for path in skills]
        config["skills.config"] = [*listed(dig(settings.of_user, "skills", "config")), *turned_off]
    files = [
        file for layer in settings.project for file in sorted(layer.folder.glob("rules/*.rules"))
    ]
    left_out = [name for layer in settings.project for name in _left_out(layer, options.cwd)]
    left_out += [os.path.relpath(os.path.dirname(path), options.cwd) for path in skills]
    return ProjectShare(
        config,
        rules=tuple(rule for file in files for rule in parse_rules(_text(file))),
        left_out=tuple(left_out),
    )


def may_have_skills(cwd: Path, config: Mapping[str, Any]) -> bool:
    """Whether it is worth asking Codex for the project's skills."""
    folders = _from_the_root(cwd, config)
    return any(
        os.path.isdir(f / name / "skills") for f in folders for name in (".agents", ".codex")
    )


def read_instructions(bounds: Bounds, config: Mapping[str, Any]) -> str | None:
    """The instruction files that Codex would read, but for any that leads to a hidden file.

    Codex skips them in a folder that it is told to distrust. Under a profile that hides a path, it
    starts a sandbox for each file that it looks for, and takes its own placeholder in `cwd` for
    the top of the repository.
    """
    names = (
        *_INSTRUCTION_FILES,
        *map(string, listed(config.get("project_doc_fallback_filenames"))),
    )
    parts = []
    for folder in _from_the_root(Path(bounds.cwd), config):
        file = next(filter(os.path.isfile, (folder / name for name in names)), None)
        if file is not None and bounds.refusal("read", [str(file)]) is None:
            parts.append(
                f"The project's instructions in {file}, which yield to the user's:\n\n{_text(file)}"
            )
    limit = config.get("project_doc_max_bytes", _INSTRUCTION_BYTES)
    return "\n\n".join(parts).encode(errors="replace")[:limit].decode(errors="ignore") or None


def _from_the_root(cwd: Path, config: Mapping[str, Any]) -> list[Path]:
    """The folders from the top of the project down to `cwd`."""
    markers = [string(name) for name in listed(config.get("project_root_markers", [".git"]))]
    upwards = [cwd, *cwd.parents]
    tops = (i for i, f in enumerate(upwards) if any(_is_marker(f / name) for name in markers))
    return upwards[next(tops, 0) :: -1]


def _is_marker(path: Path) -> bool:
    """An empty `.git` is the placeholder of a command that is running there."""
    is_git_folder = path.name == ".git" and os.path.isdir(path)
    return os.path.lexists(path / "HEAD" if is_git_folder else path)


def _with_trust(folders: list[Path], level: str) -> dict[str, Any]:
    # As one table, since a path may hold a dot.
    spellings = [path for folder in folders for path in (str(folder), os.path.realpath(folder))]
    return {"projects": {path: {"trust_level": level} for path in spellings}} if folders else {}


def _left_out(layer: ProjectLayer, cwd: Path) -> Iterator[str]:
    for name in _LOADED_BY_TRUST:
        if os.path.exists(path := layer.folder / name):
            yield os.path.relpath(path, cwd) + (" that allow" if name == "rules" else "")


def _text(file: Path) -> str:
    """Opening a pipe would never return."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(_LARGEST_FILE).decode(errors="replace")
    return ""
