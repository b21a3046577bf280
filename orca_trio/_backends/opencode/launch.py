"""What `opencode serve` is started with, and the configuration that it then reads.

Our plugin needs care. As OpenCode loads a directory, it has npm install `@opencode-ai/plugin` into
each configuration folder that lacks it. If there is any plugin it waits for that, which takes over
a minute when offline. Ours imports nothing, so where an install is pending there are three cases:

- The user has plugins or tools. OpenCode would wait anyway, so the install is left alone.
- The user has only dependencies in a `package.json`. OpenCode installs those in the background, so
  the server goes without our plugin. A run that needs the plugin gets a server that starts as in
  the next case, which leaves those packages for another OpenCode to install.
- Nothing of the user's needs it, and we *skip the install*. npm's registry is set to something that
  is no URL, so npm gives up at once, having opened no socket and written nothing. The plugin puts
  the registry back as it loads, before any provider, MCP server or command can see the change.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from ..._wire.http import LOOPBACK
from ..._wire.program import shipped_text
from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import (
    CONVERSATION_VARIABLE,
    RunOptions,
    ToolServer,
    UnsupportedFeature,
    dig,
    listed,
    mapping,
    write_private,
)
from .project import (
    CONFIG_FILES,
    CONFIG_FOLDER,
    INSTRUCTION_FILES,
    Project,
    project_id_file,
    read_project,
)

TAG = "opencode"
ARGS = ("serve", "--hostname", LOOPBACK, "--port", "0")
USERNAME = "opencode"
PASSWORD_VARIABLE = "OPENCODE_SERVER_PASSWORD"
# These may hold a provider's key, which their names do not give away.
PRIVATE_VARIABLES = ("OPENCODE_CONFIG_CONTENT", "OPENCODE_AUTH_CONTENT")

_PLUGIN = "plugin.mjs"
_INLINE_CONFIG = "OPENCODE_CONFIG_CONTENT"
_NO_PROJECT = "OPENCODE_DISABLE_PROJECT_CONFIG"
_SHELL_VARIABLE = "ORCA_TRIO_SHELL"
# OpenCode has one shell for a directory, so this one passes each command on to its conversation's.
_SHARED_SHELL = f"""#!/bin/sh
shell=${{{_SHELL_VARIABLE}:?this command belongs to no conversation}}
unset {_SHELL_VARIABLE}
exec "$shell" "$@"
"""
_SKILL_FOLDERS = (".claude/skills", ".agents/skills")
_CODE_FOLDERS = ("plugin", "plugins", "tool", "tools")
# OpenCode writes these into its configuration folders itself, as it loads them.
_INSTALLED = frozenset(
    {"node_modules", "package.json", "package-lock.json", "bun.lock", ".gitignore", ".git", "plans"}
)
_COMMENT = re.compile(r"^\s*(//[^\n]*|/\*.*?\*/)", re.MULTILINE | re.DOTALL)
_NAMES_A_PLUGIN = re.compile(r'"plugins?"\s*:\s*\[\s*[^\s\]]')
_NAMES_A_SERVER = re.compile(r'"mcp"\s*:\s*\{\s*[^\s}]')
_PLUGIN_PACKAGE = "@opencode-ai/plugin"
_DEPENDENCY_KINDS = ("dependencies", "devDependencies", "peerDependencies", "optionalDependencies")
_PACKAGE_REGISTRY = "npm_config_@opencode-ai:registry"
_EVERY_REGISTRY = "npm_config_registry"
_NO_REGISTRY = "none"


@attrs.frozen
class Survey:
    """What OpenCode would find if it loaded a directory now."""

    directory: str
    """With symbolic links resolved, as OpenCode names it."""
    stamp: Stamp
    """Of the files that a server reads once for the directory."""
    server_stamp: Stamp
    """Of the files that it reads once for as long as it runs."""
    has_users_code: bool
    """Whether there are plugins or tools, which may import what npm installs."""
    names_mcp_servers: bool
    """Whether the configuration does."""
    installs_pending: bool
    """Whether npm has work to do in any of the configuration folders."""
    users_packages_pending: bool
    """Whether that work includes dependencies that the user has named in a `package.json`."""
    project: Project
    """What is taken from the project. Only its folders, if OpenCode itself is to load it."""
    planted_link: Path | None
    """A link through which OpenCode would overwrite some other file, as it loads the directory."""

    @property
    def needs_npm(self) -> bool:
        """Whether anything of the user's own could depend on npm while the directory loads."""
        return self.has_users_code or self.users_packages_pending

    @property
    def can_skip_install(self) -> bool:
        """Whether an install is pending that nothing needs."""
        return self.installs_pending and not self.needs_npm

    @property
    def plugin_would_delay(self) -> bool:
        """Whether only our plugin would make OpenCode wait for an install that must go ahead."""
        return self.users_packages_pending and not self.has_users_code


@attrs.frozen
class PluginPlan:
    """How a server is to be started with our plugin."""

    folder: Path
    """The server's own, which no command can change."""
    skips_first_install: bool
    """Whether npm has no registry from the start until the plugin has loaded."""
    skips_later_installs: bool = True

    @property
    def shell(self) -> Path:
        """What OpenCode is to run every command with. It goes by the name."""
        return self.folder / "bash"

    @property
    def decoy(self) -> Path:
        """Where a project can be put, to see whether it is loaded."""
        return self.folder / "decoy"

    def write_files(self) -> None:
        """Put the shell and the plugin in the folder. This blocks."""
        write_private(self.shell, _SHARED_SHELL)
        write_private(self.folder / _PLUGIN, shipped_text(__package__, _PLUGIN))


def survey(cwd: Path, environ: Mapping[str, str], *, trust_project: bool = True) -> Survey:
    """Look at a directory's configuration. This blocks.

    AGENTS.md is left out, since it is read again for every turn.

    Raises:
        OSError: If the directory is unusable.
        UnreadableConfig: If the project is not trusted, and its deny rules cannot be read.
    """
    directory = Path(os.path.realpath(cwd, strict=True))
    os.scandir(directory).close()
    project = _up_to_repository(directory)
    ignores_project = _is_on(environ, _NO_PROJECT)
    places = [*project, home(environ)] if trust_project and not ignores_project else [home(environ)]
    users_folder = _folder(environ, "XDG_CONFIG_HOME", ".config")
    folders = [users_folder, *_named(environ, "OPENCODE_CONFIG_DIR")]
    folders += (place / CONFIG_FOLDER for place in places if os.path.isdir(place / CONFIG_FOLDER))
    users_files = [users_folder / name for name in ("config.json", *CONFIG_FILES)]
    files = [place / name for place in places for name in CONFIG_FILES]
    files += _named(environ, "OPENCODE_CONFIG")
    skills = [place / name for place in (*project, home(environ)) for name in _SKILL_FOLDERS]
    logins = _folder(environ, "XDG_DATA_HOME", ".local/share") / "auth.json"
    repository = project[-1] if os.path.exists(project[-1] / ".git") else None
    stamps = list(stamp_files(*folders, *files, skip=_INSTALLED))
    pending = [folder for folder in folders if _awaits_install(folder)]
    for folder in pending:
        _expire_abandoned_lock(folder, environ)
    taken = Project(tuple(project)) if trust_project else read_project(project, folders)
    if ignores_project:  # the user wants not even its instructions
        taken = Project(left_out=taken.left_out)
    id_file = repository and project_id_file(repository)
    paths = [Path(str(path)) for path, *_ in stamps]
    configs = [environ.get(_INLINE_CONFIG, ""), *(_config_in(p, folders, files) for p in paths)]
    return Survey(
        str(directory),
        frozenset(
            {
                (directory.stat().st_ino, repository, taken.deny_rules),
                *stamps,
                *stamp_files(logins, *skills, skip=_INSTALLED),
            }
        ),
        frozenset(stamp_files(*users_files)),
        has_users_code=_any_has(_NAMES_A_PLUGIN, configs)
        or any(_is_code(path, folders) for path in paths),
        names_mcp_servers=_any_has(_NAMES_A_SERVER, configs),
        installs_pending=bool(pending),
        users_packages_pending=any(_declared(folder) - {_PLUGIN_PACKAGE} for folder in pending),
        project=taken,
        planted_link=id_file if id_file and os.path.islink(id_file) else None,
    )


def instruction_names(environ: Mapping[str, str]) -> list[str]:
    """The instruction files that OpenCode looks for, in order. The user can turn Claude's off."""
    switches = ("OPENCODE_DISABLE_CLAUDE_CODE", "OPENCODE_DISABLE_CLAUDE_CODE_PROMPT")
    off = ["CLAUDE.md"] if any(_is_on(environ, name) for name in switches) else []
    return [name for name in INSTRUCTION_FILES if name not in off]


def names_a_relative_path(environ: Mapping[str, str]) -> bool:
    """Whether a server's configuration would depend on the directory in which it starts."""
    paths = (*_named(environ, "OPENCODE_CONFIG"), *_named(environ, "OPENCODE_CONFIG_DIR"))
    return not all(path.is_absolute() for path in paths)


def can_load_plugin(options: RunOptions) -> bool:
    """Whether a server for these options can be expected to load our plugin."""
    arguments = (*(options.command or ()), *options.extra_args)
    pure = "--pure" in arguments or _is_on(options.environ, "OPENCODE_PURE")
    return not pure and _users_inline_config(options.environ) is not None


def plan_plugin(options: RunOptions, found: Survey, folder: Path) -> PluginPlan | None:
    """The plan for a server whose first directory is as `found`, or None to go without."""
    can_do_without = refusal_without_plugin(options, found) is None
    if not can_load_plugin(options) or (found.plugin_would_delay and can_do_without):
        return None
    skips = found.can_skip_install or found.plugin_would_delay
    return PluginPlan(folder, skips_first_install=skips)


def refusal_without_plugin(options: RunOptions, found: Survey) -> UnsupportedFeature | None:
    """What a server without our plugin says to a run, or None if the run can do without."""
    missing = (
        f"OpenCode did not load our plugin (--pure and OPENCODE_PURE turn it off, and "
        f"{_INLINE_CONFIG} must be plain JSON for it to be added)"
    )
    if options.approvals:
        return UnsupportedFeature("on_approval", f"{missing}, so nothing can ask")
    if options.limits.requests is not None:
        return UnsupportedFeature("limits", f"{missing}, so nothing can hold a request back")
    if options.confined:
        reason = f"{missing}, so nothing can confine it; pass sandbox=False to run it unconfined"
        return UnsupportedFeature("sandbox", reason)
    if found.project.left_out or found.project.deny_rules:
        reason = (
            f"{missing}, so it cannot load just a part of this project; pass trust_project=True"
        )
        return UnsupportedFeature("trust_project", reason)
    return None


def environment(options: RunOptions, password: str, plugin: PluginPlan | None) -> dict[str, str]:
    """What to lay over the run's environment."""
    env = {
        "OPENCODE_SERVER_USERNAME": USERNAME,
        PASSWORD_VARIABLE: password,
        **ToolServer.past_any_proxy(options.environ),
        **({} if options.trust_project else {_NO_PROJECT: "1"}),
    }
    if (config := _users_inline_config(options.environ)) is None:
        return env
    # Refusing one request also refuses those beside it, which would otherwise end the turn.
    config["experimental"] = {"continue_loop_on_deny": True, **config.get("experimental", {})}
    if options.mcp_servers:  # a namesake would be replaced anyway, so it need not start
        namesakes = {name: {"enabled": False} for name in options.mcp_servers}
        config["mcp"] = {**mapping(config.get("mcp")), **namesakes}
    if plugin is not None:
        config["plugin"] = [*listed(config.get("plugin")), (plugin.folder / _PLUGIN).as_uri()]
        env |= _for_plugin(options, plugin)
    elif not options.trust_project:  # the plugin would turn these off, and says why
        config |= {"formatter": False, "lsp": False}
    return {**env, _INLINE_CONFIG: json.dumps(config)}


def _for_plugin(options: RunOptions, plugin: PluginPlan) -> dict[str, str]:
    def as_given(*names: str) -> dict[str, str | None]:
        return {name: options.environ.get(name) for name in names}

    # A `sh` launcher drops a variable with a name like the first, hence the second.
    blocked = (_PACKAGE_REGISTRY, _EVERY_REGISTRY) if plugin.skips_first_install else ()
    # OpenCode's runtime keeps native libraries in the temp folder, and compiled scripts in Bun's
    # package cache. Commands can change both, and what is loaded from there is not confined.
    runtime = {"BUN_TMPDIR": str(plugin.folder), "BUN_RUNTIME_TRANSPILER_CACHE_PATH": "0"}
    settings = {
        "trustsProjects": options.trust_project,
        "shell": str(plugin.shell),
        "decoy": str(plugin.decoy),
        "shellVariable": _SHELL_VARIABLE,
        "markVariable": CONVERSATION_VARIABLE,
        "loadedEnv": as_given(*blocked, *runtime),
        "skippingEnv": {_PACKAGE_REGISTRY: _NO_REGISTRY},
        # With the password, a command could answer the requests that are meant for the handler.
        "commandEnv": {
            **as_given(_PACKAGE_REGISTRY, _INLINE_CONFIG, _NO_PROJECT),
            PASSWORD_VARIABLE: "",
        },
    }
    registries = dict.fromkeys(blocked, _NO_REGISTRY)
    return {**registries, **runtime, "ORCA_TRIO_PLUGIN": json.dumps(settings)}


def _users_inline_config(environ: Mapping[str, str]) -> dict[str, Any] | None:
    """None for what only OpenCode can read, or can best say what is wrong with."""
    try:
        config = json.loads(environ.get(_INLINE_CONFIG) or "{}")
    except ValueError:
        return None
    readable = isinstance(config, dict) and isinstance(config.get("experimental", {}), dict)
    return config if readable else None


def _is_code(path: Path, folders: list[Path]) -> bool:
    """Whether a file is a plugin or a tool."""
    is_script = path.suffix in (".js", ".ts")
    return is_script and path.parent.name in _CODE_FOLDERS and path.parent.parent in folders


def _config_in(path: Path, folders: list[Path], files: list[Path]) -> str:
    """The text of a file, if it is configuration."""
    if path in files or (path.name in ("config.json", *CONFIG_FILES) and path.parent in folders):
        with suppress(OSError):
            return path.read_text("utf-8", "replace") if path.is_file() else ""
    return ""


def _any_has(pattern: re.Pattern[str], configs: list[str]) -> bool:
    return any(pattern.search(_COMMENT.sub("", config)) for config in configs)


def _awaits_install(folder: Path) -> bool:
    if os.path.exists(folder) and not os.access(folder, os.W_OK):
        return False  # OpenCode does not try
    locked = _dependencies(dig(_read_json(folder / "package-lock.json"), "packages", ""))
    wanted = {_PLUGIN_PACKAGE, *_declared(folder)}
    return not (os.path.exists(folder / "node_modules") and wanted <= locked)


def _declared(folder: Path) -> set[str]:
    return _dependencies(_read_json(folder / "package.json"))


def _dependencies(package: object) -> set[str]:
    return {name for kind in _DEPENDENCY_KINDS for name in mapping(dig(package, kind))}


def _read_json(path: Path) -> object:
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes()) if path.is_file() else None
    return None


def _expire_abandoned_lock(folder: Path, environ: Mapping[str, str]) -> None:
    """Let OpenCode see that the process which was installing into a folder has died.

    An OpenCode that is stopped during an install leaves its lock behind, and the next waits until
    the lock's heartbeat is a minute old. We only age the heartbeat, and it breaks the lock itself.
    """
    key = hashlib.sha1(os.fsencode(f"npm-install:{folder}"), usedforsecurity=False).hexdigest()
    lock = _folder(environ, "XDG_STATE_HOME", ".local/state") / "locks" / f"{key}.lock"
    with suppress(OSError, ValueError, OverflowError):
        holder = json.loads((lock / "meta.json").read_bytes())
        if dig(holder, "hostname") == socket.gethostname() and _has_died(dig(holder, "pid")):
            os.utime(lock / "heartbeat", (0, 0))


def _has_died(pid: object) -> bool:
    try:
        if isinstance(pid, int):
            os.getpgid(pid)
    except ProcessLookupError:
        return True
    return False


def _is_on(environ: Mapping[str, str], variable: str) -> bool:
    return environ.get(variable, "").lower() in ("1", "true")


def _named(environ: Mapping[str, str], variable: str) -> list[Path]:
    return [Path(path)] if (path := environ.get(variable)) else []


def _up_to_repository(directory: Path) -> list[Path]:
    folders = []
    for folder in (directory, *directory.parents):
        folders.append(folder)
        if os.path.exists(folder / ".git"):
            break
    return folders


def _folder(environ: Mapping[str, str], variable: str, default: str) -> Path:
    return Path(environ.get(variable) or home(environ) / default, "opencode")
