"""What a repository holds for Pi, and how it is kept out of a run that does not trust it.

`--no-approve` keeps out all its content but one setting: Pi reads the project's `sessionDir`
before it decides on trust. An environment variable beats that setting, so we set the variable to
the folder that Pi would have used without the project. Most of this module reads files, and blocks.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path

import attrs

from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import RunOptions, UnsupportedFeature, dig, text_of
from .paths import literal_path

_SESSION_FOLDER_VARIABLE = "PI_CODING_AGENT_SESSION_DIR"
_AGENT_FOLDER_VARIABLE = "PI_CODING_AGENT_DIR"
_CODE_CACHE_VARIABLE = "NODE_COMPILE_CACHE"
_PROJECT_FILES = (
    *("settings.json", "mcp.json", "extensions", "skills", "prompts"),
    *("SYSTEM.md", "APPEND_SYSTEM.md"),
)
_SHARED_SKILLS = ".agents/skills"


def environment(options: RunOptions) -> dict[str, str]:
    """What to lay over the run's environment, so that neither project nor command can steer Pi."""
    # Pi runs the code in these two caches, unconfined, and would keep them in the temp folder,
    # which commands can write. One is as safe beside the user's extensions as those are. The other,
    # of compiled TypeScript, cannot be moved.
    variables = {"JITI_FS_CACHE": "false"}
    if not options.environ.get(_CODE_CACHE_VARIABLE):
        variables[_CODE_CACHE_VARIABLE] = str(_agent_folder(options) / "orca-trio-cache")
    is_guarded = not options.trust_project and os.path.exists(options.cwd / ".pi/settings.json")
    if is_guarded and not options.environ.get(_SESSION_FOLDER_VARIABLE):
        variables[_SESSION_FOLDER_VARIABLE] = str(_users_session_folder(options))
    return variables


def require_harmless_start(options: RunOptions) -> None:
    """Refuse to start Pi if it would rename a folder that this run may not change.

    It renames `.pi/commands` to `.pi/prompts`, whatever it trusts, and `.pi` may be a link.
    """
    folder = options.cwd / ".pi"
    if options.trust_project or os.path.exists(folder / "prompts"):
        return
    is_guarded = options.access == "read-only" or (options.confined and os.path.islink(folder))
    if is_guarded and os.path.exists(folder / "commands"):
        reason = (
            "Pi would rename .pi/commands to .pi/prompts as it starts; rename it yourself, or pass "
            "trust_project=True"
        )
        raise UnsupportedFeature("cwd", reason)


def other_session_folders(options: RunOptions) -> list[str]:
    """Where runs that differed from this one in `trust_project` have kept their sessions."""
    if (chosen := _session_folder_set_in(options.cwd / ".pi", options)) is None:
        return []
    return [str(_users_session_folder(options) if options.trust_project else chosen)]


def left_out(options: RunOptions) -> list[str]:
    """The project's files and folders that Pi loads only if it trusts the project."""
    cwd, users = (Path(os.path.realpath(each)) for each in (options.cwd, home(options.environ)))
    paths = [cwd / ".pi" / name for name in _PROJECT_FILES]
    paths += [folder / _SHARED_SKILLS for folder in (cwd, *cwd.parents) if folder != users]
    return [os.path.relpath(path, cwd) for path in paths if os.path.exists(path)]


def stamp_of_extensions(options: RunOptions) -> Stamp:
    """Of the code that Pi imports once. It reads the rest of its files for each session."""
    folders = [_agent_folder(options), *([options.cwd / ".pi"] if options.trust_project else [])]
    extensions = (folder / "extensions" for folder in folders)
    return frozenset(stamp_files(*extensions, skip=("node_modules", ".git")))


def naming_agent_folder(options: RunOptions) -> RunOptions:
    """The options in a form from which the sandbox can tell where Pi's login is, to hide it."""
    if (folder := _moved_agent_folder(options)) is None:
        return options
    return attrs.evolve(options, env={**options.env, _AGENT_FOLDER_VARIABLE: str(folder)})


def _moved_agent_folder(options: RunOptions) -> Path | None:
    """The folder of the user's own settings, login and sessions, unless it is the usual one."""
    chosen = options.environ.get(_AGENT_FOLDER_VARIABLE)
    for flag, value in itertools.pairwise((*(options.command or ()), *options.extra_args)):
        if flag == "--agent-dir":
            chosen = value
    return _as_folder(chosen, options)


def _agent_folder(options: RunOptions) -> Path:
    return _moved_agent_folder(options) or home(options.environ) / ".pi/agent"


def _users_session_folder(options: RunOptions) -> Path:
    folder = _agent_folder(options)
    name = re.sub(r"[/\\:]", "-", os.path.realpath(options.cwd).removeprefix("/"))
    return _session_folder_set_in(folder, options) or folder / "sessions" / f"--{name}--"


def _session_folder_set_in(folder: Path, options: RunOptions) -> Path | None:
    file = folder / "settings.json"
    try:
        # A repository can make this a link to a device, whose reading would never end.
        settings = json.loads(file.read_bytes()) if file.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    return _as_folder(text_of(dig(settings, "sessionDir")), options)


def _as_folder(setting: str | None, options: RunOptions) -> Path | None:
    return options.cwd / literal_path(setting, home(options.environ)) if setting else None
