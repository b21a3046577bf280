"""One working tree, how git is run in it, and the lock that allows one write at a time."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import attrs
import trio

from .._files import as_file_errors
from .._tasks import without_clock_jumps
from .._values.ambient import resolve_directory
from .._values.errors import CommandFailed, FileSystemError
from .commands import DEFAULT_TIMEOUT, lay_over_flow
from .targets import Target
from .wary import GitInvocation

WRITE_GRACE = 1.0
"""Time for a cancelled write to finish. After it comes SIGTERM, on which git drops its locks."""

# These would change what a diff or a path means.
_UNWANTED_VARIABLES = (
    *("GIT_DIFF_OPTS", "GIT_EXTERNAL_DIFF", "GIT_GLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"),
    *("GIT_LITERAL_PATHSPECS", "GIT_NOGLOB_PATHSPECS"),
)

_RETRY_SECONDS = 0.02

_write_locks = ContextVar[tuple[int, ...]]("orca_trio.write_locks", default=())


GIT_ENVIRONMENT: Mapping[str, str | None] = {
    **dict.fromkeys(_UNWANTED_VARIABLES),
    "GCM_INTERACTIVE": "never",
    "GIT_ASKPASS": "",  # unset, git would go on to core.askPass and SSH_ASKPASS
    "GIT_EDITOR": "false",
    "GIT_OPTIONAL_LOCKS": "0",  # or `status` would take the index lock from under an agent
    "GIT_TERMINAL_PROMPT": "0",
    "LANGUAGE": "en",  # LC_ALL=C would also change the encoding that hooks work in
    "SSH_ASKPASS_REQUIRE": "never",
}

_SETTINGS = (
    # These start background processes, which the sweep would kill in the middle of their work.
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    # These change what is printed or stored.
    "color.ui=never",
    "core.quotePath=false",
    "diff.suppressBlankEmpty=false",
    "i18n.commitEncoding=UTF-8",
)


def git_environment(*settings: str) -> dict[str, str]:
    """The environment for git. Settings go here and not in `-c`, to keep errors readable."""
    environ = lay_over_flow(GIT_ENVIRONMENT)
    quoted = " ".join(f"'{setting}'" for setting in (*_SETTINGS, *settings))
    inherited = environ.get("GIT_CONFIG_PARAMETERS", "")
    return {**environ, "GIT_CONFIG_PARAMETERS": f"{inherited} {quoted}".lstrip()}


@attrs.frozen
class Checkout:
    """Runs git in `directory`. Every method raises `CommandFailed`."""

    directory: Path
    timeout: float
    env: Mapping[str, str] = attrs.field(factory=git_environment, repr=False)

    @classmethod
    def of(cls, target: Target) -> Checkout:
        return cls(resolve_directory(target.cwd), target.timeout or DEFAULT_TIMEOUT)

    def at(self, directory: Path) -> Checkout:
        return attrs.evolve(self, directory=directory)

    def invocation(self, *arguments: str, stdin: bytes = b"", grace: float = 0) -> GitInvocation:
        argv = ["git", *arguments]
        return GitInvocation(argv, self.directory, self.env, self.timeout, stdin, grace)

    async def read(self, *arguments: str) -> bytearray:
        _, output = await self.invocation(*arguments).read()
        return output

    async def write(self, *arguments: str, stdin: bytes = b"", grace: float = WRITE_GRACE) -> None:
        invocation = self.invocation(*arguments, stdin=stdin, grace=grace)
        await attrs.evolve(invocation, locks=_write_locks.get(), writes=True).read()

    async def line(self, *arguments: str) -> str:
        return _line(await self.read(*arguments))

    async def ask(self, *arguments: str) -> str | None:
        """For commands that exit with 1 to say no, which gives None."""
        exit_code, output = await self.invocation(*arguments).read(accept=(0, 1))
        return None if exit_code else _line(output)

    async def locate(self, *question: str) -> Path:
        return Path(await self.line("rev-parse", "--path-format=absolute", *question))

    async def top(self) -> Checkout:
        """The same working tree, from its root."""
        return self.at(await self.locate("--show-toplevel"))

    async def find_commit(self, ref: str) -> str | None:
        return await self.ask("rev-parse", "--verify", "--quiet", f"{as_name(ref)}^{{commit}}")

    async def commit_of(self, ref: str) -> str:
        if commit := await self.find_commit(ref):
            return commit
        cause = "there are no commits yet" if ref == "HEAD" else f"{ref!r} names no commit"
        raise self.invocation("rev-parse", ref).failure(cause, exit_code=1)

    async def has_branch(self, name: str) -> bool:
        return await self.ask("show-ref", "--verify", "--quiet", f"refs/heads/{name}") is not None

    async def current_branch(self) -> str:
        if ref := await self.ask("symbolic-ref", "--quiet", "HEAD"):
            return ref.removeprefix("refs/heads/")
        cause = "HEAD is detached; check out a branch, or name one"
        raise self.invocation("symbolic-ref", "HEAD").failure(cause, exit_code=1)


def as_name(name: str) -> str:
    """A ref or a remote that git cannot mistake for an option."""
    if name.startswith("-"):
        raise CommandFailed("git", None, "", f"{name!r} is no valid name: it starts with a dash")
    return name


def _line(output: bytearray) -> str:
    return os.fsdecode(bytes(output)).removesuffix("\n")


_queues: weakref.WeakValueDictionary[tuple[object, Path], trio.Lock] = weakref.WeakValueDictionary()


@asynccontextmanager
async def writing_to(checkout: Checkout) -> AsyncIterator[None]:
    """Hold the repository's write lock, which all its worktrees share.

    Tasks queue in order. Other processes are kept out by `flock`, which ends with its owner.
    Git shares it while it writes, so the rerun of a killed host waits for that write to end.
    """
    repository = await checkout.locate("--git-common-dir")
    async with _queues.setdefault((trio.lowlevel.current_trio_token(), repository), trio.Lock()):
        with as_file_errors(repository):
            descriptor = os.open(repository, os.O_RDONLY)
        outer = _write_locks.set((descriptor,))
        try:
            await _acquire(descriptor, repository, checkout.timeout)
            yield
        finally:
            _write_locks.reset(outer)
            unlock(descriptor)


async def _acquire(descriptor: int, repository: Path, timeout: float) -> None:
    with without_clock_jumps(ticking=True), trio.move_on_after(timeout):
        while not try_lock(descriptor):  # noqa: ASYNC110  # flock has no event to wait on
            await trio.sleep(_RETRY_SECONDS)
        return
    raise FileSystemError(str(repository), f"another process has been writing for {timeout:g} s")


def try_lock(descriptor: int) -> bool:
    """Take the `flock` of an open file, unless somebody else holds it."""
    import fcntl  # Windows has none, and must get as far as being told that it is unsupported

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # NFS cannot lock a folder. Git's own lock files still keep the repository whole there.
        return not isinstance(error, BlockingIOError)
    return True


def unlock(descriptor: int) -> None:
    """Close a file, and free its lock even if a child or a fork still has the descriptor."""
    import fcntl

    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
