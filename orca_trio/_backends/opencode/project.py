"""What is taken from a project that is not trusted: its instruction files and its deny rules.

OpenCode loads all of a project or none of it. So it is told to load none, and the harmless parts
are read here. Everything here blocks, and expects files that were made to mislead.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from ...adapter import Bounds, dig, listed, mapping

CONFIG_FILES = ("opencode.json", "opencode.jsonc")
CONFIG_FOLDER = ".opencode"
INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", "CONTEXT.md")

_LOADED_FOLDERS = re.compile(r"(agent|command|mode|plugin|skill|tool)s?")
_EDITING_TOOLS = ("write", "edit", "patch")  # one permission, `edit`, covers them all
_LARGEST_FILE = 2**20
_MOST_INSTRUCTION_CHARS = 2**22  # more than any model takes, but a pattern can match every file
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT_OR_VARIABLE = re.compile(
    rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)|(\{{(?:env|file):[^{{}}]*\}})", re.DOTALL
)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[]}}])", re.DOTALL)


class UnreadableConfig(Exception):
    """A configuration file is broken, so its deny rules are unknown. The argument is its path."""


@attrs.frozen
class DenyRule:
    """One of OpenCode's permission rules, with the action `deny`."""

    permission: str
    pattern: str
    agent: str | None = None
    """The one agent that it binds, if not all."""


@attrs.frozen
class Project:
    """The configuration of a project that is not trusted."""

    folders: tuple[Path, ...] = ()
    """The working directory, and its parents as far as the repository's root."""
    deny_rules: tuple[DenyRule, ...] = ()
    instruction_patterns: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """The rest of it, by names that the user would know."""


def read_project(folders: Sequence[Path], users_folders: Sequence[Path]) -> Project:
    """Read the configuration that OpenCode would find in these folders, nearest first.

    Raises:
        UnreadableConfig: If a file is not valid.
    """
    inner = [each / CONFIG_FOLDER for each in folders if each / CONFIG_FOLDER not in users_folders]
    paths = (folder / name for folder in (*folders, *inner) for name in CONFIG_FILES)
    configs = {path: _read_config(path) for path in paths if os.path.isfile(path)}
    left_out = [
        f"{os.path.relpath(path, folders[0])} ({', '.join(keys)})"
        for path, config in configs.items()
        if (keys := [key for key, value in config.items() if _is_left_out(key, value)])
    ]
    left_out += (os.path.relpath(path, folders[0]) for each in inner for path in _loaded_from(each))
    patterns = (each for config in configs.values() for each in listed(config.get("instructions")))
    return Project(
        tuple(folders),
        tuple(rule for config in configs.values() for rule in _deny_rules(config)),
        tuple(map(str, patterns)),
        tuple(left_out),
    )


def read_instructions(
    project: Project, patterns: Sequence[str], names: Sequence[str], bounds: Bounds
) -> list[str]:
    """The project's instruction files, each under a line that names it.

    Args:
        project: Where to look.
        patterns: Further files, as the user's own `instructions` setting names them.
        names: The names to look for. The first that any folder has is the only one used.
        bounds: What the agent may not see.
    """
    texts: list[str] = []
    room = _MOST_INSTRUCTION_CHARS
    for path, within in dict(_instruction_paths(project, patterns, names)).items():
        # A link must not put some other file of the user's before the model.
        is_inside = Path(os.path.realpath(path)).is_relative_to(within)
        may_read = room > 0 and is_inside and not bounds.refusal("read", [str(path)])
        if may_read and (text := _read_text(path)):
            texts.append(f"Instructions from: {path}\n{text}")
            room -= len(text)
    return texts


def project_id_file(repository: Path) -> Path:
    """Where OpenCode reads and rewrites its id for a repository, each time that it loads it."""
    git = repository / ".git"
    if pointer := _read_text(git):
        git = repository / pointer.removeprefix("gitdir:").strip()
    return git / (_read_text(git / "commondir") or "").strip() / "opencode"


def _instruction_paths(
    project: Project, patterns: Sequence[str], names: Sequence[str]
) -> Iterator[tuple[Path, Path]]:
    """Each file, with the folder that it must really be in.

    Outside a repository the folders go up to `/`, and only the first is the project's own.
    """
    folders = project.folders
    repository = next((each for each in folders[-1:] if os.path.exists(each / ".git")), None)
    by_name = ([each / name for each in folders if os.path.isfile(each / name)] for name in names)
    for path in next(filter(None, by_name), []):
        yield path, repository or path.parent
    for pattern in (*patterns, *project.instruction_patterns):
        for folder in folders if repository else folders[:1]:
            yield from ((path, repository or folder) for path in _matches(folder, pattern))


def _matches(folder: Path, pattern: str) -> list[Path]:
    # OpenCode reads the user's URLs and absolute paths itself, and a project's are not followed.
    is_local = not pattern.startswith(("/", "~", "http://", "https://"))
    with suppress(OSError, ValueError, IndexError, RecursionError):
        return sorted(folder.glob(pattern)) if is_local else []
    return []


def _read_text(path: Path) -> str | None:
    """None for what is not a file that can be read. A pipe in its place does not block."""
    with suppress(OSError, ValueError), open(path, "rb", opener=_open_at_once) as file:
        if os.path.isfile(file.fileno()):
            return file.read(_LARGEST_FILE).decode("utf-8-sig", "replace")
    return None


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _read_config(path: Path) -> dict[str, Any]:
    """Parse JSON that may have comments, trailing commas and `{env:NAME}` in place of a value."""
    text = _COMMENT_OR_VARIABLE.sub(
        lambda m: m[1] or ("null" if m[2] else " "), _read_text(path) or ""
    )
    with suppress(ValueError, RecursionError):
        config = json.loads(_TRAILING_COMMA.sub(lambda m: m[1] or "", text).strip() or "{}")
        if isinstance(config, dict):
            return config
    raise UnreadableConfig(path)


def _deny_rules(config: dict[str, Any]) -> Iterator[DenyRule]:
    agents = [each for key in ("agent", "mode") for each in mapping(config.get(key)).items()]
    for agent, settings in ((None, config), *agents):
        for tool, enabled in mapping(dig(settings, "tools")).items():
            if enabled is False:
                yield DenyRule("edit" if tool in _EDITING_TOOLS else tool, "*", agent)
        for permission, pattern, action in _rules(dig(settings, "permission")):
            # OpenCode would refuse to load a misspelt "deny", so that must not pass for nothing.
            if isinstance(action, str) and action not in ("allow", "ask"):
                yield DenyRule(permission, pattern, agent)


def _rules(setting: object) -> Iterator[tuple[str, str, object]]:
    for permission, patterns in _spelled_out(setting).items():
        for pattern, action in _spelled_out(patterns).items():
            yield permission, pattern, action


def _spelled_out(setting: object) -> dict[str, Any]:
    return {"*": setting} if isinstance(setting, str) else dict(mapping(setting))


def _is_left_out(key: str, value: object) -> bool:
    if key == "permission":
        return any(action != "deny" for *_, action in _rules(value))
    if key == "tools":
        return any(mapping(value).values())
    return key not in ("$schema", "instructions")


def _loaded_from(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in folder.iterdir() if _LOADED_FOLDERS.fullmatch(path.name))
    return []
