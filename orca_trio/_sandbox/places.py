"""Where credentials, jobs, caches, temp files and git's data are kept. Everything here blocks."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from os.path import dirname, isdir, isfile, islink, join, lexists, realpath
from pathlib import PurePosixPath

_IN_THE_HOME = (
    *(".ssh", ".gnupg", ".netrc", ".git-credentials", ".password-store", "Library/Keychains"),
    *(".aws", ".azure", ".kube", ".oci", ".boto", ".s3cfg", ".databrickscfg", ".vault-token"),
    *(".terraformrc", ".terraform.d/credentials.tfrc.json"),
    *(".pgpass", ".my.cnf", ".pypirc", ".gem/credentials", ".kaggle"),
    *(".bash_history", ".zsh_history"),
    *(".claude.json", ".claude.json.backup", ".gemini/oauth_creds.json", ".qwen/oauth_creds.json"),
    ".copilot/config.json",
    "Library/Application Support/orca-trio/jobs",
)
# A variable that moves a folder, where it is by default, and the credentials in it. A CLI's
# settings count, since each lets its user write a provider's key there.
_IN_MOVABLE_FOLDERS = {
    ("XDG_CONFIG_HOME", ".config"): (
        *("gh", "hub", "glab-cli", "gcloud", "doctl", "rclone", "op", "github-copilot"),
        *("git/credentials", "containers/auth.json", "sops/age", "pypoetry/auth.toml"),
        *("opencode/opencode.json", "opencode/opencode.jsonc", "opencode/config.json"),
    ),
    ("XDG_DATA_HOME", ".local/share"): (
        *("keyrings", "uv/credentials", "opencode/auth.json", "opencode/mcp-auth.json"),
        *("opencode/opencode.db", "opencode/opencode.db-wal"),  # it has a table of logins
    ),
    ("XDG_CACHE_HOME", ".cache"): ("huggingface/token", "huggingface/stored_tokens"),
    # A job's store says which work may be skipped, and its history quotes other repositories.
    ("XDG_STATE_HOME", ".local/state"): ("orca-trio/jobs",),
    ("HF_HOME", ".cache/huggingface"): ("token", "stored_tokens"),
    ("CARGO_HOME", ".cargo"): ("credentials", "credentials.toml"),
    ("DOCKER_CONFIG", ".docker"): ("config.json",),
    ("CLAUDE_CONFIG_DIR", ".claude"): (
        *(".credentials.json", ".claude.json", "backups", "settings.json"),
        *("sessions", "ide", "session-env"),  # the keys to running sessions, and their variables
    ),
    ("CODEX_HOME", ".codex"): ("auth.json", ".credentials.json", ".env", "config.toml"),
    ("PI_CODING_AGENT_DIR", ".pi/agent"): ("auth.json", "models.json", "mcp.json", "mcp-auth.json"),
}
_NAMED_BY_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_CONFIG_DIR"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "KUBECONFIG", "GH_CONFIG_DIR"),
    *("GNUPGHOME", "NETRC", "PGPASSFILE", "OPENCODE_CONFIG"),
)
# These also say which registry to use, so they stay readable unless they hold a login.
_REGISTRY_SETTINGS = (".npmrc", ".yarnrc.yml")
_REGISTRY_VARIABLES = ("NPM_CONFIG_USERCONFIG", "npm_config_userconfig")
_REGISTRY_LOGIN = re.compile(
    rb"(_auth|_password|npmAuth)\w*[\"']?[ \t]*(=[ \t]*|:\s*)[\"']?[^\s\"'$]"
    rb"|://[^\s/:@]+:[^\s/@$][^\s/@]*@"
)
# Whoever can connect to one of these can have a command run outside the sandbox.
_SOCKETS = ("/run/docker.sock", "/run/podman", "/run/containerd")
_IN_THE_RUNTIME_FOLDER = ("bus", "systemd", "gnupg", "keyring", "docker.sock", "podman")
# All that is in it is public, and it is far too long a list of neighbours to walk for a command.
_PUBLIC_STORE = "/nix/store"

# By the program that makes them. Each starts with one of `_roots_of_caches`.
_CACHES = {
    "python3": ("CACHE/pip",),
    "uv": ("XDG/uv",),
    "poetry": ("CACHE/pypoetry",),
    "npm": ("HOME/.npm", "CACHE/node-gyp"),
    "yarn": ("CACHE/yarn", "HOME/.yarn/berry"),
    "pnpm": ("CACHE/pnpm", "DATA/pnpm/store", "HOME/Library/pnpm/store"),
    "bun": ("HOME/.bun/install/cache",),
    "deno": ("CACHE/deno",),
    "cargo": ("CARGO/registry", "CARGO/git"),
    "go": ("CACHE/go-build", "GO/pkg"),
    "mvn": ("HOME/.m2/repository",),
    "gradle": tuple(f"GRADLE/{name}" for name in ("caches", "daemon", "native", "wrapper")),
    "dotnet": ("HOME/.nuget/packages",),
    "composer": ("CACHE/composer",),
    "ccache": ("CACHE/ccache",),
    "pre-commit": ("XDG/pre-commit",),
}
_CACHE_VARIABLES = (
    *("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "PRE_COMMIT_HOME", "CCACHE_DIR"),
    *("npm_config_cache", "NPM_CONFIG_CACHE", "YARN_CACHE_FOLDER", "BUN_INSTALL_CACHE_DIR"),
    *("DENO_DIR", "GOCACHE", "GOMODCACHE", "NUGET_PACKAGES", "COMPOSER_CACHE_DIR"),
)
_FOR_A_COMMIT = ("objects", "refs", "logs", "reftable", "rr-cache", "lfs")
_WORK_TREE_SETTING = re.compile(r"^\s*worktree\s*=\s*(.+)$", re.MULTILINE)


def is_within(path: str, folder: str) -> bool:
    """Whether a path is this folder or lies beneath it. Both are absolute and normal."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def folders_above(paths: Iterable[str], within: Sequence[str]) -> set[str]:
    """The folders on the way to these paths that are one of `within`, or lie beneath one."""
    above = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
    return {path for path in above if any(is_within(path, folder) for folder in within)}


def homes(environ: Mapping[str, str]) -> list[str]:
    """The home of a process with this environment, and then the host's if that is another."""
    found = dict.fromkeys((environ.get("HOME"), os.path.expanduser("~"), _account_home()))
    return list(dict.fromkeys(realpath(home) for home in found if home and os.path.isabs(home)))


def credentials(environ: Mapping[str, str]) -> list[str]:
    """The real paths at which credentials and jobs are, or would be once the user has any."""
    named = [path for home in homes(environ) for path in _credentials_in(home)]
    for variables in (environ, os.environ):
        named += _credentials_moved_by(variables)
    named = list(dict.fromkeys((*named, *_SOCKETS)))
    real = {path: realpath(path) for path in named if lexists(path)}
    found = dict.fromkeys(real.get(path, path) for path in named)
    found |= dict.fromkeys(target for path in real.values() for target in _files_linked_from(path))
    # `KUBECONFIG=/dev/null` and the like mean that there is no such file.
    unhideable = (_PUBLIC_STORE, "/dev/null")
    return [path for path in found if not path.startswith(unhideable)]


def shared_folders(environ: Mapping[str, str], cwd: str) -> list[str]:
    """The real paths of the temp folders and package caches, for commands that work in `cwd`.

    CI often puts a cache in the checkout or in `/tmp`. A link there may be the repository's or an
    earlier command's, so it must not decide what else can be changed.
    """
    changeable = [cwd, *temp_folders(environ)]
    named = (*_named_temp_folders(environ), *_caches(environ))
    return [realpath(path) for path in named if not has_a_link_in(path, changeable)]


def temp_folders(environ: Mapping[str, str]) -> list[str]:
    """The real paths of the shared ones."""
    return [realpath(path) for path in _named_temp_folders(environ)]


def for_commits(cwd: str) -> tuple[list[str], list[str]]:
    """What a commit in `cwd` writes to, and the files among those that tell git what to run."""
    # While a command runs in Codex's sandbox, its directory has an empty folder of this name.
    while not lexists(join(entry, "HEAD") if isdir(entry := join(cwd, ".git")) else entry):
        if cwd == (cwd := dirname(cwd)):
            return [], []
    if islink(entry):
        return [], []
    own = entry if isdir(entry) else _folder_that_owns(entry)
    if own is None:
        return [], []
    if os.path.basename(dirname(own)) != "worktrees":
        return [own], [join(own, "hooks"), join(own, "config"), *([entry] if own != entry else [])]
    shared = (join(dirname(dirname(own)), name) for name in _FOR_A_COMMIT)
    pointers = [entry, *(join(own, name) for name in ("commondir", "gitdir", "config.worktree"))]
    return [own, *(path for path in shared if isdir(path) and not islink(path))], pointers


def has_a_link_in(path: str, folders: list[str]) -> bool:
    """Whether a path leads through a link that lies in one of these real folders."""
    while path != (parent := dirname(path)):
        if islink(path) and any(is_within(realpath(parent), folder) for folder in folders):
            return True
        path = parent
    return False


def _roots_of_caches(environ: Mapping[str, str], home: str) -> dict[str, str]:
    def moved_by(variable: str, default: str) -> str:
        return _absolute(environ, variable) or join(home, default)

    xdg = moved_by("XDG_CACHE_HOME", ".cache")
    return {
        "HOME": home,
        "XDG": xdg,
        "CACHE": join(home, "Library/Caches") if sys.platform == "darwin" else xdg,
        "DATA": moved_by("XDG_DATA_HOME", ".local/share"),
        "CARGO": moved_by("CARGO_HOME", ".cargo"),
        "GO": moved_by("GOPATH", "go").partition(os.pathsep)[0],
        "GRADLE": moved_by("GRADLE_USER_HOME", ".gradle"),
    }


def _caches(environ: Mapping[str, str]) -> list[str]:
    """The package caches. One that an installed program would make is made now.

    A confined program could not make it, since the folder above is not writable.
    """
    home = homes(environ)[0]
    roots = _roots_of_caches(environ, home)
    found = [path for name in _CACHE_VARIABLES if (path := _absolute(environ, name))]
    wanted = list(found)
    folders = list(filter(isdir, os.get_exec_path(environ)))
    for program, places in _CACHES.items():
        paths = [join(roots[root], rest) for root, rest in (p.split("/", 1) for p in places)]
        found += paths
        missing = [path for path in paths if not isdir(path) and _suits_this_system(path)]
        if missing and any(os.access(f"{folder}/{program}", os.X_OK) for folder in folders):
            wanted += missing
    for path in wanted if isdir(home) else ():
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
    return list(filter(isdir, found))


def _named_temp_folders(environ: Mapping[str, str]) -> list[str]:
    """Python's `multiprocessing` keeps its locks in `/dev/shm`."""
    found = ["/tmp", "/dev/shm", _absolute(environ, "TMPDIR")]
    if sys.platform == "darwin" and (own := _absolute(os.environ, "TMPDIR")):
        found.append(own)  # the system's own tools use it whatever the variable says
    return [path for path in found if path and isdir(path)]


def _folder_that_owns(pointer: str) -> str | None:
    """The git folder that the `.git` file of a worktree or a submodule names.

    An agent can rewrite that file, so it is believed only if the folder points back.
    """
    checkout = dirname(pointer)
    own = realpath(join(checkout, _text(pointer).removeprefix("gitdir: ")))
    setting = _WORK_TREE_SETTING.search(_text(join(own, "config")))
    if back := _text(join(own, "gitdir")):
        return own if realpath(join(own, back)) == pointer else None
    return own if setting and realpath(join(own, setting[1].strip('"'))) == checkout else None


def _credentials_in(home: str) -> Iterator[str]:
    yield from _usual_credentials_in(home)
    yield from filter(_holds_a_login, (join(home, name) for name in _REGISTRY_SETTINGS))


@lru_cache(maxsize=8)
def _usual_credentials_in(home: str) -> tuple[str, ...]:
    movable = (f"{at}/{name}" for (_, at), names in _IN_MOVABLE_FOLDERS.items() for name in names)
    return tuple(join(home, name) for name in (*_IN_THE_HOME, *movable))


def _holds_a_login(settings: str) -> bool:
    return bool(_REGISTRY_LOGIN.search(os.fsencode(_text(settings))))


def _credentials_moved_by(environ: Mapping[str, str]) -> Iterator[str]:
    for (variable, _), names in _IN_MOVABLE_FOLDERS.items():
        if folder := _absolute(environ, variable):
            yield from (join(folder, name) for name in names)
    for variable in _NAMED_BY_VARIABLES:
        paths = environ.get(variable, "").split(os.pathsep)
        yield from (os.path.normpath(path) for path in paths if os.path.isabs(path))
    for variable in _REGISTRY_VARIABLES:
        if (settings := _absolute(environ, variable)) and _holds_a_login(settings):
            yield settings
    if folder := _absolute(environ, "XDG_RUNTIME_DIR"):
        yield from (join(folder, name) for name in _IN_THE_RUNTIME_FOLDER)


def _files_linked_from(folder: str) -> list[str]:
    """Managers of dotfiles keep the real keys elsewhere."""
    if isdir(folder):
        with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
            return [realpath(each.path) for each in entries if each.is_symlink() and isfile(each)]
    return []


def _suits_this_system(cache: str) -> bool:
    return "/Library/" not in cache or sys.platform == "darwin"


def _absolute(environ: Mapping[str, str], variable: str) -> str | None:
    return os.path.normpath(path) if os.path.isabs(path := environ.get(variable, "")) else None


def _text(path: str) -> str:
    """The start of a small file, or nothing. Opening a pipe would never return."""
    if not isfile(path):
        return ""
    with suppress(PermissionError, FileNotFoundError), open(path, "rb") as file:
        return os.fsdecode(file.read(65536)).replace("\0", "").strip()
    return ""


def _account_home() -> str | None:
    import pwd  # Windows lacks it

    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_dir
    return None
