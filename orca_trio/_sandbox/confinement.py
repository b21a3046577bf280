"""A private folder with a shell that enforces one conversation's bounds.

The CLI itself is not confined, as it needs its login and its provider. It is given this shell in
place of its own. The shell reads a plan from the folder each time that it starts, so a process that
is kept warm follows the bounds of whichever turn it is on. With no plan, it runs nothing.

The folder lies outside all that commands can change, or one could rewrite the shell for the next.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs
import trio

from .._conversation.options import RunOptions
from .._process import guardian
from .._process.child import spawn
from .._process.descriptors import using_reserve
from .._process.pipes import fork_guard
from .._tasks import in_thread
from .._values import secrecy
from .._values.errors import FileSystemError, UnsupportedFeature
from . import host, linux, macos, places
from .bounds import Bounds, resolve_bounds, with_locks

if TYPE_CHECKING:
    from importlib.abc import InspectLoader

T = TypeVar("T")

FOLDER_PREFIX = "orca-trio-box-"

_SCRIPT = """#!{folder}/bin/python -IS
import marshal, sys
with open({plan!a}, "rb") as file:
    modules, plan = marshal.loads(file.read())
for code in modules:
    exec(code)
{call}
"""
# Each makes bash read a profile, which could export a secret again.
_LOAD_A_PROFILE = ("BASH_ENV", "SSH_CLIENT", "SSH2_CLIENT")
_WAY_OUT = "pass sandbox=False if something else, such as a container, confines the agent"


class Confinement:
    """Holds commands to the bounds of one conversation at a time. `open_confinement` gives it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Commands can read it but not change it. A backend may add files of its own."""
        self.temp = folder / "tmp"
        """The private temp folder, which commands can always change."""
        self.shell = folder / "bin/bash"
        """Takes the arguments of bash, and runs bash confined."""
        self.prefix = (host.PYTHON, "-IS", str(folder / "bin/confine"))
        """Put before any command line, this runs it confined."""
        self.list_secrets = (host.PYTHON, "-IS", str(folder / "bin/secrets"))
        """A command line that prints which of its variables a command must not have. It is for a
        shell that has set more of them since it was confined."""
        self._digest_of_plan: bytes | None = None
        self._mounted: list[str] = []
        """What a command has last been seen to mask or lock."""

    async def enforce(
        self,
        options: RunOptions,
        *,
        also_write: Sequence[str] = (),
        lock: Sequence[str] = (),
        by_agent: bool = False,
    ) -> Bounds:
        """Work out a turn's bounds, and hold every command that starts from now on to them.

        Args:
            options: The turn's. If they are not `confined`, commands run as they would without us.
            also_write: Real paths that the CLI's own way of running a command has to write.
            lock: Paths that the CLI's own settings keep read-only, spelled as in a `Sandbox`. On
                Linux, a command can still create one that does not exist.
            by_agent: Only work the bounds out, for a CLI that has a sandbox of its own.

        Raises:
            UnsupportedFeature: If this host cannot enforce them.
            FileSystemError: If a path in `Sandbox.write` is missing, or the plan cannot be saved.
        """

        def prepare() -> tuple[Bounds, list[str]]:
            bounds = self._resolve(options, also_write, by_agent)
            bounds = with_locks(bounds, lock, options.environ) if lock else bounds
            bounds = self._out_of_reach(bounds, by_agent)
            if by_agent or "linux" not in self._save_plan(bounds, options):
                return bounds, []
            return bounds, list(
                filter(os.path.exists, (*linux.needing_masks(bounds), *bounds.locked))
            )

        bounds, masked = await _on_disk(prepare, self.folder)
        if masked:
            await self._require_masks(bounds, masked)
        return bounds

    async def clear_temp(self) -> None:
        """Empty the private temp folder, so that the next conversation finds nothing in it."""

        def clear() -> None:
            if os.listdir(self.temp):
                with tempfile.TemporaryDirectory(
                    dir=self.folder, ignore_cleanup_errors=True
                ) as old:
                    self.temp.rename(Path(old, "tmp"))
                    self.temp.mkdir()

        await _on_disk(clear, self.temp)

    def _resolve(self, options: RunOptions, also_write: Sequence[str], by_agent: bool) -> Bounds:
        has_shell = by_agent or _can_confine_commands(options)
        bounds = resolve_bounds(options, str(self.temp), has_shell=has_shell)
        if not bounds.confined:
            return attrs.evolve(bounds, has_shell=bounds.has_shell or by_agent)
        return attrs.evolve(bounds, writable=(*bounds.writable, *also_write))

    def _out_of_reach(self, bounds: Bounds, by_agent: bool) -> Bounds:
        """With a `cwd` such as `/`, this folder has no place outside what commands can change."""
        if not any(places.is_within(str(self.folder), folder) for folder in bounds.writable):
            return bounds
        if by_agent:
            reason = f"the sandbox's own files are in {self.folder.parent}, which would be writable"
            raise UnsupportedFeature("sandbox", f"{reason}; name narrower folders, or {_WAY_OUT}")
        own = tuple(path for path in bounds.writable if places.is_within(path, str(self.folder)))
        return attrs.evolve(bounds, locked=(*bounds.locked, str(self.folder)), unlocked=own)

    def _save_plan(self, bounds: Bounds, options: RunOptions) -> dict[str, Any]:
        file = self.folder / "plan"
        if not bounds.has_shell:
            self._digest_of_plan = None
            file.unlink(missing_ok=True)
            return {}
        bash, spare = host.real_bash(options.environ), str(self.folder / "spare")
        plan = {"bash": bash, **_plan(bounds, spare)}
        if (digest := hashlib.sha256(ascii(plan).encode()).digest()) != self._digest_of_plan:
            (new := file.with_suffix(".new")).write_bytes(marshal.dumps((_launcher_code(), plan)))
            new.replace(file)
            self._digest_of_plan = digest
        return plan

    async def _require_masks(self, bounds: Bounds, masked: list[str]) -> None:
        """Many hosts refuse the namespace that a mask needs, and only trying it tells."""
        hidden = set(masked).intersection(bounds.hidden)
        buried = [path for path in bounds.writable for h in hidden if places.is_within(path, h)]
        if not buried and (masked == self._mounted or await _can_mask(self)):
            self._mounted = masked
            return
        reason = (
            f"this host cannot {'hide' if hidden else 'lock'} {masked[0]} inside a folder that is "
            "writable, which takes a user namespace and nothing writable beneath it; move it, "
            "work in another folder, or "
        )
        raise UnsupportedFeature("sandbox", reason + _WAY_OUT)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_confinement(options: RunOptions) -> AsyncIterator[Confinement]:
    """Keep a `Confinement` for an `async with` block. Its folder goes even if the host is killed.

    Open it before the process that uses it, so that it outlasts the commands.

    Args:
        options: Those that `connect` was given, to choose a place out of their commands' reach.

    Raises:
        FileSystemError: If the folder cannot be made.

    Example:
        async with open_confinement(options) as confinement:
            bounds = await confinement.enforce(options)
            print(confinement.shell, bounds.writable)
    """
    made: list[tempfile.TemporaryDirectory[str]] = []
    try:
        yield await _on_disk(lambda: _furnish(options, made), "the sandbox's folder")
    finally:
        with trio.CancelScope(shield=True):
            await in_thread(_remove, made)


def write_private(file: Path, text: str) -> str:
    """Write a file in `Confinement.folder`, so that it can be run, and give its path. This blocks.

    Raises:
        FileSystemError: If that fails.
    """
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with fork_guard.lock:  # a fork that kept the file open would keep it from being run
            using_reserve(lambda: file.write_bytes(text.encode(errors="surrogateescape")))
        file.chmod(0o700)
    except OSError as error:
        raise FileSystemError(str(file), error.strerror or str(error)) from error
    return str(file)


def is_launchers_failure(exit_code: int | None, stderr: str) -> bool:
    """Whether a command that was given `Confinement.prefix` ended before it could start."""
    from . import launcher  # it loads only on POSIX

    return exit_code == launcher.FAILED and stderr.startswith(launcher.COMPLAINT)


def _furnish(options: RunOptions, made: list[tempfile.TemporaryDirectory[str]]) -> Confinement:
    parent = _private_place(options)
    made.append(tempfile.TemporaryDirectory("", FOLDER_PREFIX, parent, ignore_cleanup_errors=True))
    guardian.guard_folder(made[-1].name)
    confinement = Confinement(folder := Path(made[-1].name))
    for name in ("tmp", "spare", "bin"):
        (folder / name).mkdir()
    # A script's first line cannot name a path that is long or has spaces.
    (folder / "bin/python").symlink_to(host.PYTHON)
    calls = {
        str(confinement.shell): "launch(plan, [plan['bash'], *sys.argv[1:]], secret_variables)",
        confinement.prefix[-1]: "launch(plan, sys.argv[1:], secret_variables)",
        confinement.list_secrets[-1]: "print_withheld(plan, secret_variables)",
    }
    for script, call in calls.items():
        text = _SCRIPT.format(folder=folder, plan=f"{folder}/plan", call=call)
        write_private(Path(script), text)
    return confinement


def _remove(made: list[tempfile.TemporaryDirectory[str]]) -> None:
    for folder in made:
        with suppress(OSError):
            using_reserve(folder.cleanup)
        guardian.release_folder(folder.name)


def _private_place(options: RunOptions) -> str:
    """The first folder that can hold programs, and is none that these commands could change."""
    written = options.sandbox.write if options.sandbox else ()
    reachable = [os.path.realpath(options.cwd / os.path.expanduser(p)) for p in (".", *written)]
    reachable += places.temp_folders(options.environ)
    state = os.path.expanduser("~/.local/state/orca-trio")
    candidates = ("/var/tmp", os.environ.get("XDG_RUNTIME_DIR"), state)
    for place in map(os.path.realpath, filter(None, candidates)):
        if place.split() != [place] or any(places.is_within(place, each) for each in reachable):
            continue
        with suppress(OSError):
            os.makedirs(place, exist_ok=True)
            os.rmdir(tempfile.mkdtemp(dir=place))  # `os.access` is blind to a sandbox around us
            if not os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0):
                return place
    # Commands then go without that temp folder. If they can reach it otherwise, ours is locked.
    return os.path.realpath(tempfile.gettempdir())


def _can_confine_commands(options: RunOptions) -> bool:
    """False for a read-only run that has to go without a shell. Any other run is refused."""
    mechanism = host.mechanism()
    if options.access == "read-only" or not options.confined:
        return mechanism.cuts_network
    if mechanism.lack is not None:
        reason = f"this host cannot confine commands: {mechanism.lack}; {_WAY_OUT}"
        raise UnsupportedFeature("sandbox", reason)
    if options.sandbox and options.sandbox.network is False and not mechanism.cuts_network:
        reason = f"this host cannot turn the network off; leave network=False out, or {_WAY_OUT}"
        raise UnsupportedFeature("sandbox", reason)
    return True


def _plan(bounds: Bounds, spare: str) -> dict[str, Any]:
    if not bounds.confined:
        return {"prefix": [], "pass_env": None, "unset_env": set(), "set_env": {}}
    assert bounds.temp is not None
    plan = {
        "pass_env": set(map(os.fsencode, bounds.pass_env)),
        "unset_env": {name.encode() for name in _LOAD_A_PROFILE if name not in bounds.pass_env},
        "set_env": {b"TMPDIR": os.fsencode(bounds.temp)},
    }
    if not (mechanism := host.mechanism()).landlock:
        return {**plan, "prefix": list(map(os.fsencode, macos.prefix(bounds)))}
    rules = linux.plan(bounds, mechanism.landlock, spare, can_filter=mechanism.cuts_network)
    return {**plan, "prefix": [], "linux": rules}


async def _can_mask(confinement: Confinement) -> bool:
    def ignore(_: bytes) -> None:
        pass

    argv = [*confinement.prefix, "/bin/sh", "-c", ""]
    async with spawn(argv, cwd=Path("/"), env={}, on_stdout=ignore, on_stderr=ignore) as child:
        return await child.wait() == 0


@cache
def _launcher_code() -> tuple[CodeType | None, ...]:
    """Commands get a copy, as the package may be in a zip, or in a folder that they can change."""
    from . import launcher  # it loads only on POSIX

    return tuple(
        cast("InspectLoader", m.__loader__).get_code(m.__name__) for m in (secrecy, launcher)
    )


async def _on_disk(work: Callable[[], T], where: object) -> T:
    try:
        return await in_thread(using_reserve, work)
    except OSError as error:
        raise FileSystemError(str(error.filename or where), error.strerror or str(error)) from error
