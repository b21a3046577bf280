"""Codex's own binary, where `codex` is only npm's launcher for it.

The launcher starts Node, which takes a third of a cold turn, to do three things. It finds the
binary in the package for this platform, and sets variables that say how Codex was installed. And
Node raises the limit on open files, which a server with many threads needs. We can do all three,
on Linux: elsewhere, the limit of a running process cannot be raised.

Whatever is not recognised runs as it is.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..._values.shapes import UNREADABLE
from ...adapter import Program, RunOptions, dig

_LAUNCHER = "bin/codex.js"
_BINARY = "bin/codex"
_PLATFORMS = {"x86_64": "linux-x64", "aarch64": "linux-arm64"}
_ROOT_VARIABLE = "CODEX_MANAGED_PACKAGE_ROOT"
_MANAGER_VARIABLES = {
    name: f"CODEX_MANAGED_BY_{name}" for name in ("NPM", "PNPM", "BUN", "VITE_PLUS")
}
_NAME_OF_A_VARIABLE = re.compile(rb"(?<=\benv\.)\w+|\b(?!SIG)[A-Z][A-Z0-9_]{3,}\b")
_KNOWN_NAMES = {
    *(_ROOT_VARIABLE, *_MANAGER_VARIABLES.values(), "npm_config_user_agent", "npm_execpath"),
    *("JSON", "PLATFORM_PACKAGE_BY_TARGET", "OSC7577_TOKEN", "PROGRAM_RESUME_TOKEN"),
}


class NativeCodex(NamedTuple):
    """What the launcher would start."""

    path: str
    env: Mapping[str, str | None]
    """The variables that it would set and unset."""


def find_native(program: Program, options: RunOptions) -> NativeCodex | None:
    """The binary that a run can start in place of the launcher, if there is one. This blocks."""
    if options.command or sys.platform != "linux" or os.uname().machine not in _PLATFORMS:
        return None
    if (found := _on_the_path(program.executable, options.environ)) is None:
        return None
    launcher = Path(os.path.realpath(found))
    with suppress(OSError, *UNREADABLE):
        if _is_the_launcher(launcher, program) and (binary := _binary_for(launcher.parents[1])):
            return NativeCodex(str(binary), _variables(launcher.parents[1]))
    return None


def raise_file_limit(pid: int) -> None:
    """Let a process open as many files as it would under Node."""
    if sys.platform == "linux":
        import resource  # Windows lacks it

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError):  # it has exited, which its reader reports
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (hard, hard))


def _on_the_path(name: str, environ: Mapping[str, str]) -> str | None:
    """A relative entry would be searched from the run's directory, so the search ends at one."""
    folders = os.get_exec_path(environ if "PATH" in environ else None)
    return shutil.which(name, path=os.pathsep.join(itertools.takewhile(os.path.isabs, folders)))


def _is_the_launcher(file: Path, program: Program) -> bool:
    """One that names a variable that is new to us, as a later one may, does more than we would."""
    if not file.match(f"node_modules/{program.package}/{_LAUNCHER}"):
        return False
    names = {name.decode() for name in _NAME_OF_A_VARIABLE.findall(file.read_bytes())}
    return _ROOT_VARIABLE in names and names <= _KNOWN_NAMES


def _binary_for(package: Path) -> Path | None:
    """The platform's package is inside a global install by npm, and beside any other."""
    machine = os.uname().machine
    platform = _PLATFORMS[machine]
    name = f"{package.name}-{platform}"
    places = (package / "node_modules" / package.parent.name / name, package.parent / name)
    if (own := next(filter(os.path.exists, places), None)) is None:
        return None
    vendor = own.resolve() / f"vendor/{machine}-unknown-linux-musl"
    layout = _json_in(vendor / "codex-package.json")
    # In this layout the binary finds its helpers by itself. Older launchers put them on PATH.
    expected = (1, _BINARY, dig(_json_in(package / "package.json"), "version"))
    if tuple(dig(layout, key) for key in ("layoutVersion", "entrypoint", "version")) != expected:
        return None
    return vendor / _BINARY if shutil.which(vendor / _BINARY) else None


def _variables(package: Path) -> dict[str, str | None]:
    """Codex words its advice on upgrading by these."""
    parts = package.parts
    manager = "PNPM" if ".pnpm" in parts else "BUN" if ".bun" in parts else "NPM"
    others = dict.fromkeys(_MANAGER_VARIABLES.values())
    return {**others, _MANAGER_VARIABLES[manager]: "1", _ROOT_VARIABLE: str(package)}


def _json_in(file: Path) -> object:
    return msgspec.json.decode(file.read_bytes())
