"""One supervised child process, from spawn to the last of its descendants."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

import trio

from .._tasks import open_plain_nursery
from .._values.errors import UnsupportedFeature
from .descendants import CONVERSATION_VARIABLE, MARKS_VARIABLE, Family, Process, open_table
from .guardian import Guardian, guard
from .pipes import Input, Output

T = TypeVar("T")

# With the grace for an interrupt, these add up to less than two seconds.
EOF_GRACE_SECONDS = 0.7
_TERM_GRACE_SECONDS = 0.4
_HANG_UP_GRACE_SECONDS = 1.0

# A host at its limits has no descriptor to read the process table with, or no thread to do it in.
_CANNOT_SCAN = (OSError, RuntimeError)

_Pipes: TypeAlias = tuple[Input, Output, Output]


class SpawnError(Exception):
    """The program could not be started. `missing` tells that it was not found at all."""

    def __init__(self, message: str, *, missing: bool = False) -> None:
        super().__init__(message)
        self.missing = missing


class Child:
    """A running process. Its output is read, and its exit noticed, whatever is cancelled."""

    def __init__(
        self,
        process: trio.Process,
        pipes: _Pipes,
        family: Family,
        guardian: Guardian,
        nursery: trio.Nursery,
    ) -> None:
        self._process = process
        self._stdin, self._stdout, self._stderr = pipes
        self._family = family
        self._guardian = guardian
        self._nursery = nursery
        self._exited = trio.Event()
        self._swept = trio.Event()
        self._survivors: list[int] = []

    @property
    def pid(self) -> int:
        """The process id."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether it has yet to exit, as of this instant."""
        return self._process.poll() is None

    def send(self, data: bytes) -> None:
        """Queue bytes for stdin. If the child has stopped reading, they are dropped."""
        self._stdin.send(data, self._nursery)

    @property
    def bytes_sent(self) -> int:
        """How much `send` has been given so far. Note it for `may_have_read`."""
        return self._stdin.sent

    def may_have_read(self, since: int) -> bool:
        """Whether the child may have read anything that was sent once `bytes_sent` was `since`.

        False is certain, and is only ever the answer after the child has exited.
        """
        return self.running or self._stdin.most_read() > since

    def send_eof(self) -> None:
        """Close stdin, after what is queued."""
        self._stdin.send_eof()

    async def wait(self) -> int:
        """The exit code, once the child has exited and all its output has been delivered."""
        await self._exited.wait()
        assert self._process.returncode is not None
        return self._process.returncode

    async def hangs_up(self) -> bool:
        """Wait until stdout closes, and tell whether the child has stayed alive all the same."""
        await self._stdout.closed.wait()
        with trio.move_on_after(_HANG_UP_GRACE_SECONDS):
            await self._exited.wait()
        return self.running

    def now(self) -> float:
        """This moment, by the process table's clock. Note it for `remember_descendants`."""
        return open_table().now()

    async def remember_descendants(self, commands_since: float | None = None) -> list[Process]:
        """List the descendants before anything that may orphan them, such as an interrupt.

        Args:
            commands_since: A moment from `now`, such as the start of a turn.

        Returns:
            For `kill_commands`, the processes of the commands that began since that moment and
            are still running. MCP servers and the daemons of finished commands are not among them.
        """
        with suppress(*_CANNOT_SCAN):  # the mark still finds all but those that dropped it
            return await _off_loop(lambda: self._family.remember(commands_since))
        return []

    async def kill_commands(self, listed: Sequence[Process]) -> None:
        """Kill what `remember_descendants` returned, and wait until it has gone.

        Raises:
            ChildProcessError: Something would not die.
        """
        if listed:
            _require_none(await _off_loop(lambda: self._family.kill_listed(listed)))

    async def kill_marked(self, mark: str) -> None:
        """Kill what one conversation left running, and wait until it has gone.

        That is each descendant whose `CONVERSATION_VARIABLE` is `mark`, with its own descendants
        and the rest of its command's session. The child and its helpers are never touched, and
        with `keep_daemons` nothing is.

        Raises:
            ChildProcessError: Something would not die.
        """
        _require_none(await _off_loop(lambda: self._family.kill_marked(mark)))

    async def kill_leftovers(self) -> None:
        """Kill what finished tool calls left running, and let the child go on if it can."""
        try:
            survivors = await _off_loop(self._family.kill_leftovers)
        except _CANNOT_SCAN:
            await self.stop()
        else:
            _require_none(survivors)

    @trio.lowlevel.enable_ki_protection
    async def stop(self, eof_grace: float = EOF_GRACE_SECONDS) -> None:
        """Close stdin, then SIGTERM, then SIGKILL, then sweep. Cancellation only hurries it."""
        try:
            with trio.CancelScope(shield=True):
                if self.running:
                    await self.remember_descendants()
            self.send_eof()
            with trio.move_on_after(eof_grace):
                await self._exited.wait()
        finally:
            with trio.CancelScope(shield=True):
                await self._force_exit()
        _require_none(self._survivors)

    async def _force_exit(self) -> None:
        self._signal_group(signal.SIGTERM)
        try:
            with trio.move_on_after(_TERM_GRACE_SECONDS):
                await self._exited.wait()
        finally:  # no shield stops a Ctrl-C
            self._signal_group(signal.SIGKILL)
        await self._swept.wait()

    def _signal_group(self, number: signal.Signals) -> None:
        # An unreaped leader keeps the group's id from being given to anyone else.
        if self.running:
            try:
                os.killpg(self.pid, number)
            except (ProcessLookupError, PermissionError):
                self._process.send_signal(number)

    @trio.lowlevel.enable_ki_protection
    async def _watch(self) -> None:
        try:
            with trio.CancelScope(shield=True):
                await self._read_until_exit((self._stdout, self._stderr))
        finally:
            with trio.CancelScope(shield=True):
                await self._sweep()

    async def _read_until_exit(self, outputs: Sequence[Output]) -> None:
        async with open_plain_nursery() as readers:
            for output in outputs:
                readers.start_soon(output.pump)
            await self._process.wait()
            for output in outputs:
                output.drain()
                output.close()

    async def _sweep(self) -> None:
        try:
            if self.running:  # an output callback raised, so nobody is listening any more
                self._signal_group(signal.SIGKILL)
                await self._process.wait()
            self._stdin.close()
            self._exited.set()
            self._survivors = await self._kill_family()
        finally:
            self._swept.set()

    async def _kill_family(self) -> list[int]:
        try:
            return await _off_loop(self._family.kill_all)
        except _CANNOT_SCAN:
            if await self._guardian.let_go():  # it has descriptors of its own
                return []
            raise


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def spawn(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    on_stdout: Callable[[bytes], None],
    on_stderr: Callable[[bytes], None],
    keep_daemons: bool = False,
    eof_grace: float = EOF_GRACE_SECONDS,
    needs_exit_code: bool = True,
) -> AsyncIterator[Child]:
    """Run a program in a session of its own. When the block ends, so has all that it started.

    Raises `SpawnError`, or `UnsupportedFeature` on Windows.
    """
    _check_host(needs_exit_code=needs_exit_code)
    mark = os.urandom(12).hex()
    async with AsyncExitStack() as stack:
        try:
            async with _limited(_SPAWNS, 8):
                guardian = await stack.enter_async_context(guard(mark, keep_daemons=keep_daemons))
                pipes = _open_pipes(stack, on_stdout, on_stderr)
                process = await _open_process(argv, cwd, _marked(env, cwd, mark), pipes)
        except OSError as error:
            raise _explain(error, argv[0], cwd) from error
        started = _start_time(process.pid)
        guardian.name_child(process.pid, started)
        async with open_plain_nursery() as nursery:
            family = Family(mark, process.pid, started, keep_daemons=keep_daemons)
            child = Child(process, pipes, family, guardian, nursery)
            nursery.start_soon(child._watch)
            try:
                yield child
            finally:
                await child.stop(eof_grace)  # noqa: ASYNC102  # cancellation only hurries it


def _check_host(*, needs_exit_code: bool) -> None:
    if sys.platform == "win32":
        raise UnsupportedFeature("Windows", "processes are supervised on Linux and macOS; use WSL")
    # The kernel then discards exit codes, and Python reports each of them as 0.
    if needs_exit_code and signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        raise SpawnError(
            "this process ignores SIGCHLD, so a failed command would look like a success; "
            "call signal.signal(signal.SIGCHLD, signal.SIG_DFL) first"
        )


def _start_time(pid: int) -> float:
    # The child is running by now, so nothing may fail. Without this, it is known by its mark.
    with suppress(OSError):
        if row := open_table().describe(pid):
            return row.started
    return 0.0


def _open_pipes(
    stack: AsyncExitStack, on_stdout: Callable[[bytes], None], on_stderr: Callable[[bytes], None]
) -> _Pipes:
    stack.callback((stdin := Input()).close)
    stack.callback((stdout := Output(on_stdout)).close)
    stack.callback((stderr := Output(on_stderr)).close)
    return stdin, stdout, stderr


async def _open_process(
    argv: Sequence[str], cwd: Path, env: Mapping[str, str], pipes: _Pipes
) -> trio.Process:
    stdin, stdout, stderr = pipes
    try:
        return await trio.lowlevel.open_process(
            argv,
            cwd=cwd,
            env=env,
            stdin=stdin.theirs,
            stdout=stdout.theirs,
            stderr=stderr.theirs,
            start_new_session=True,
        )
    except (ValueError, subprocess.SubprocessError) as error:
        raise SpawnError(f"cannot start {argv[0]!r}: {error}") from error
    finally:
        for pipe in pipes:
            pipe.close_theirs()


def _marked(env: Mapping[str, str], cwd: Path, mark: str) -> dict[str, str]:
    # The host's own marks stay, so that a host which is itself somebody's child can be swept.
    inherited = [os.environ.get(name) for name in (MARKS_VARIABLE, CONVERSATION_VARIABLE)]
    marks = " ".join(filter(None, [*inherited, mark]))
    # Some programs trust PWD over the real directory.
    return {**env, "PWD": str(cwd), MARKS_VARIABLE: marks}


def _explain(error: OSError, program: str, cwd: Path) -> SpawnError:
    if error.filename is not None and Path(error.filename) == cwd:
        return SpawnError(f"cannot work in the directory {str(cwd)!r}: {error.strerror}")
    if isinstance(error, FileNotFoundError):
        return SpawnError(f"{program!r} was not found", missing=True)
    if isinstance(error, PermissionError):
        return SpawnError(f"{program!r} is not executable; check its permissions")
    return SpawnError(f"cannot start {program!r}: {error.strerror}")


async def _off_loop(scan: Callable[[], T]) -> T:
    # A limiter of its own: cleanup must not queue behind the application's threads.
    return await trio.to_thread.run_sync(scan, limiter=_limited(_SCANS, 2))


_Limiter: TypeAlias = trio.lowlevel.RunVar[trio.CapacityLimiter]
_SCANS: _Limiter = trio.lowlevel.RunVar("orca_trio.scans")
_SPAWNS: _Limiter = trio.lowlevel.RunVar("orca_trio.spawns")


def _limited(limiter: _Limiter, threads: int) -> trio.CapacityLimiter:
    # More threads would be no faster, and each costs memory.
    try:
        return limiter.get()
    except LookupError:
        limiter.set(trio.CapacityLimiter(threads))
        return limiter.get()


def _require_none(survivors: Sequence[int]) -> None:
    if survivors:
        raise ChildProcessError(f"these processes could not be killed: {survivors}")
