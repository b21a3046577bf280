"""The configuration that Claude finds on disk, and how a project's is kept from it. All blocks.

Claude reads a project's settings, MCP servers, skills and subagents from its *configuration root*,
and the instruction files from around its working directory. For a project that is not trusted, the
root is a *stand-in*: a folder of ours that holds only the project's deny and ask rules.
So CLAUDE.md and its kin load exactly as ever, and no list of dangerous settings has to be kept up.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec

from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import Bounds, RunOptions, listed, mapping

_SETTINGS = ("settings.json", "settings.local.json")
_READ_ONCE = (*_SETTINGS, "agents", "output-styles")
_EXTENSIONS = ("skills", "commands", "agents", "output-styles", "workflows")
_INSTRUCTIONS = (
    *("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/CLAUDE.md", ".claude/AGENTS.md"),
)
_MANAGED = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_RESTRICTIONS = ("deny", "ask")
_MOST_KEYS_NAMED = 6
_MOST_INSTRUCTION_BYTES = 4 << 20
_IMPORT = re.compile(r"@((?:\\ |[^\s\\])+)")
_PATH_FROM_THE_ROOT = re.compile(r"^(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\(/(?!/)")


@attrs.frozen
class Configuration:
    """What a process that started at one moment would find."""

    stamp: Stamp
    """Of all that it would keep. It reads CLAUDE.md, skills and git's state again at `/clear`."""
    hidden_instructions: tuple[str, ...]
    """The instruction files and imports that lead to what the sandbox hides."""
    restrictions: Mapping[str, list[str]] = attrs.Factory(dict)
    """The deny and ask rules of a project that is not trusted."""
    left_out: tuple[str, ...] = attrs.field(default=(), eq=False)
    """The names of the rest of that project's configuration."""


def read_configuration(options: RunOptions, bounds: Bounds) -> Configuration:
    """Look at the user's and the project's configuration."""
    cwd = Path(bounds.cwd)
    above = [cwd, *cwd.parents]
    found = Configuration(_stamp(above, options.environ), tuple(hidden_instructions(above, bounds)))
    if options.trust_project:
        return found
    users = {os.path.realpath(_users_folder(cwd, options.environ))}
    users |= {os.path.realpath(home(each) / ".claude") for each in (options.environ, os.environ)}
    restrictions: dict[str, list[str]] = {kind: [] for kind in _RESTRICTIONS}
    left_out = [folder / ".mcp.json" for folder in above if os.path.isfile(folder / ".mcp.json")]
    for root in _up_to_the_repository(above):
        if str(folder := root / ".claude") in users:
            continue
        left_out += [folder / name for name in _EXTENSIONS if os.path.isdir(folder / name)]
        for name in _SETTINGS:
            settings = _settings_in(folder / name)
            for kind, rules in restrictions.items():
                rules += _anchored(listed(mapping(settings.get("permissions")).get(kind)), root)
            if keys := _keys_left_out(settings):
                left_out.append(folder / f"{name} ({', '.join(keys)})")
    names = tuple(os.path.relpath(path, cwd) for path in left_out)
    return attrs.evolve(found, restrictions=restrictions, left_out=names)


def hidden_instructions(folders: Sequence[Path], bounds: Bounds) -> Iterator[str]:
    """The instruction files in these folders, and their imports, that lead to a hidden file.

    Claude would follow the links, and its `claudeMdExcludes` goes by a link's own name.
    """
    pending = [str(folder / name) for folder in folders for name in _INSTRUCTIONS]
    pending += [str(rule) for folder in folders for rule in _rules_in(folder)]
    seen = set()
    while pending:
        if not os.path.isfile(path := pending.pop()):
            continue
        if bounds.refusal("read", [path], searches=False):
            yield path
        elif (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            starts = {os.path.dirname(path), os.path.dirname(real)}
            imports = (os.path.join(start, name) for name in _imports_in(real) for start in starts)
            pending += map(os.path.normpath, imports)


def as_pattern(path: str | Path) -> str:
    """A pattern, for Claude's settings, that matches this path alone."""
    return re.sub(r"[\\*?\[\]{}()!+@|]", r"\\\g<0>", str(path))


def _rules_in(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder / ".claude/rules"):
        yield from (Path(parent, name) for name in names)


def _imports_in(file: str) -> list[str]:
    try:
        with open(file, "rb") as opened:
            text = os.fsdecode(opened.read(_MOST_INSTRUCTION_BYTES))
    except OSError:
        return []
    return [name.partition("#")[0].replace("\\ ", " ") for name in _IMPORT.findall(text)]


def _up_to_the_repository(above: list[Path]) -> list[Path]:
    tops = (i for i, folder in enumerate(above) if os.path.lexists(folder / ".git"))
    return above[: next(tops, 0) + 1]


def _settings_in(file: Path) -> dict[str, Any]:
    try:
        return mapping(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, RecursionError):  # Claude ignores such a file too
        return {}


def _anchored(rules: list[Any], root: Path) -> list[str]:
    """In a rule, `/x` starts at the project's root, and `//x` at that of the disk."""
    start = as_pattern(root).rstrip("/")
    texts = (rule for rule in rules if isinstance(rule, str))
    return [_PATH_FROM_THE_ROOT.sub(lambda found: f"{found[0]}{start}/", rule) for rule in texts]


def _keys_left_out(settings: dict[str, Any]) -> list[str]:
    kept = {"$schema"}
    if not any(
        v for k, v in mapping(settings.get("permissions")).items() if k not in _RESTRICTIONS
    ):
        kept.add("permissions")
    keys = [key for key in settings if key not in kept and re.fullmatch(r"\w{1,40}", key)]
    return keys if len(keys) <= _MOST_KEYS_NAMED else [*keys[:_MOST_KEYS_NAMED], "and more"]


def _users_folder(cwd: Path, environ: Mapping[str, str]) -> Path:
    moved = environ.get("CLAUDE_CONFIG_DIR")
    return cwd / moved if moved else home(environ) / ".claude"


def _stamp(above: list[Path], environ: Mapping[str, str]) -> Stamp:
    users = _users_folder(above[0], environ)
    folders = {users, *(folder / ".claude" for folder in above)}
    files = stamp_files(
        *(folder / name for folder in folders for name in _READ_ONCE),
        *(folder / ".mcp.json" for folder in above),
        users / "plugins/installed_plugins.json",
        *_MANAGED,
    )
    state = (users if environ.get("CLAUDE_CONFIG_DIR") else home(environ)) / ".claude.json"
    return frozenset({*files, *_servers_in(state, above)})


class _McpSettings(msgspec.Struct, rename="camel"):
    mcp_servers: Any = None
    disabled_mcp_servers: Any = None
    projects: dict[str, _McpSettings] = {}


def _servers_in(state: Path, project: list[Path]) -> Iterator[tuple[object, ...]]:
    # Claude rewrites this file as it runs, so only its contents can show a real change.
    try:
        users = msgspec.json.decode(state.read_bytes(), type=_McpSettings)
    except (OSError, ValueError):
        return
    for scope in (users, *(users.projects.get(str(folder)) for folder in project)):
        if scope is not None and (scope.mcp_servers or scope.disabled_mcp_servers):
            yield (msgspec.json.encode([scope.mcp_servers, scope.disabled_mcp_servers]),)
