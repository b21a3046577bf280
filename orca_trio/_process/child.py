"""One supervised child process, from spawn to the last of its descendants.

`spawn` waits for descriptors, tells the guardian, and starts the program in a session of its own.
From then on one task watches the child, shielded from cancellation, and takes it through three
states. It is *running* until the process exits. It has *exited* once its last output has been
delivered and its pipes are closed. It is *swept* once all its descendants are dead too.

`Child.stop` only hastens the first step: it closes stdin, then sends SIGTERM, then SIGKILL, and
waits for the watcher to finish. The `spawn` block always ends with it, so nothing outlives it.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar, TypeVarTuple

import trio

from .._tasks import in_thread, limiter_for_brief_calls, open_plain_nursery
from .._values.errors import UnsupportedFeature
from . import guardian
from .descendants import (
    CONVERSATION_VARIABLE,
    MARKS_VARIABLE,
    Family,
    Process,
    format_identity,
    open_table,
)
from .descriptors import Allowance, OutOfDescriptors, Rank, using_reserve
from .pipes import Descriptor, Input, Output, fork_guard

T = TypeVar("T")
Args = TypeVarTuple("Args")

# With the grace for an interrupt, these add up to less than two seconds.
EOF_GRACE_SECONDS = 0.7
_TERM_GRACE_SECONDS = 0.4
_HANG_UP_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.01

# Three pipes, `Popen`'s pipe for errors, and the guardian's socket. A running child keeps four.
_DESCRIPTORS_TO_START = 9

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
        process: subprocess.Popen[bytes],
        pipes: _Pipes,
        family: Family,
        nursery: trio.Nursery,
    ) -> None:
        self._process = process
        self._stdin, self._stdout, self._stderr = pipes
        self._family = family
        self._nursery = nursery
        self._exited = trio.Event()
        self._swept = trio.Event()
        self._unkillable: ChildProcessError | None = None

    @property
    def pid(self) -> int:
        """The process id."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether it has yet to exit, as of this instant."""
        return self._process.poll() is None

    @property
    def is_being_killed(self) -> bool:
        """Whether a SIGKILL is on its way to it, on systems that tell.

        A killed launcher takes a moment to exit. Meanwhile the program that it started is still
        reading stdin, and would take a prompt that it will not live to answer.
        """
        with (
            suppress(OSError, ValueError, IndexError),
            open(f"/proc/{self.pid}/status", "rb") as status,
        ):
            pending = int(status.read().partition(b"\nShdPnd:")[2].split(None, 1)[0], 16)
            return bool(pending >> (signal.SIGKILL - 1) & 1)
        return False

    def send(self, data: bytes) -> None:
        """Queue bytes for stdin. If the child has stopped reading, they are dropped."""
        self._stdin.send(data, self._nursery)

    @property
    def marks(self) -> str:
        """The value of `MARKS_VARIABLE` in its environment."""
        return _after_the_hosts_marks(self._family.mark)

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

    def call_when_stdout_closes(self, callback: Callable[[], object] | None) -> None:
        """It closes by the time that the child has exited. None takes the callback back."""
        self._stdout.on_close = callback

    async def outlives_stdout(self) -> bool:
        """Once stdout has closed, whether the child stays alive all the same."""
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
        with suppress(OSError):  # the mark still finds all but those that dropped it
            return await _SCANS.run(using_reserve, lambda: self._family.remember(commands_since))
        return []

    async def marked_among(self, listed: Sequence[Process], mark: str) -> list[Process]:
        """Those of `listed` that can be shown to carry a conversation's mark."""

        def marked() -> list[Process]:
            table = open_table()
            return [process for process in listed if mark in table.marks(process.pid)]

        with suppress(OSError):
            return await _SCANS.run(using_reserve, marked)
        return []

    async def kill_commands(self, listed: Sequence[Process]) -> None:
        """Kill what `remember_descendants` returned, and wait until it has gone.

        Raises:
            ChildProcessError: Something would not die.
        """
        if listed:
            await self._kill("listed", *(format_identity(row.identity) for row in listed))

    async def kill_marked(self, mark: str) -> None:
        """Kill what one conversation left running, and wait until it has gone.

        That is each descendant whose `CONVERSATION_VARIABLE` is `mark`, with its own descendants
        and the rest of its command's session. The child and its helpers are never touched, and
        with `keep_daemons` nothing is.

        Raises:
            ChildProcessError: Something would not die.
        """
        await self._kill("marked", mark)

    async def kill_helpers(self, mark: str) -> None:
        """Like `kill_marked`, but spare neither helpers nor, with `keep_daemons`, anything else."""
        await self._kill("helpers", mark)

    async def kill_leftovers(self) -> None:
        """Kill what tool calls left running, but not the child or its helpers, and wait for it.

        Call it only when no conversation is using the child. If the process table cannot be read,
        the child is stopped too, which gives its descriptors back to a host that needs them.

        Raises:
            ChildProcessError: Something would not die.
        """
        try:
            survivors = await _SCANS.run(using_reserve, lambda: self._family.carry_out("leftovers"))
        except OSError:
            await self.stop()
        else:
            _require_none(survivors)

    @trio.lowlevel.enable_ki_protection
    async def stop(self, eof_grace: float = EOF_GRACE_SECONDS) -> None:
        """Close stdin, then SIGTERM, then SIGKILL, then sweep. Cancellation only hurries it.

        Args:
            eof_grace: How many seconds the child has to exit by itself once stdin is closed.

        Raises:
            ChildProcessError: A descendant would not die.
        """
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
        if self._unkillable is not None:
            raise self._unkillable

    async def _kill(self, *order: str) -> None:
        await _SCANS.run(_carry_out, self._family, order)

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
            await _wait_for_exit(self._process)
            for output in outputs:
                output.drain()
                output.close()

    async def _sweep(self) -> None:
        try:
            if self.running:  # an output callback raised, so nobody is listening any more
                self._signal_group(signal.SIGKILL)
                await _wait_for_exit(self._process)
            self._stdin.close()
            self._exited.set()
            await self._kill("all")
        except ChildProcessError as error:
            self._unkillable = error
        finally:
            self._swept.set()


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
    is_idle: Callable[[], bool] | None = None,
    reprieve: float = 0,
    inherited: Sequence[int] = (),
) -> AsyncIterator[Child]:
    """Run a program in a session of its own. When the block ends, so has all that it started.

    If descriptors are short, this first waits its turn for them.

    Args:
        argv: The program and its arguments. No shell is involved.
        cwd: The directory to run it in.
        env: Its whole environment, to which the marks and `PWD` are added.
        on_stdout: Called with each piece of stdout as it is read. It must not block.
        on_stderr: The same for stderr.
        keep_daemons: Spare the descendants that have lost their line of parents to the child.
        eof_grace: How many seconds it has, as the block ends, to exit once stdin is closed.
        needs_exit_code: Refuse to start in a host that cannot learn exit codes.
        is_idle: For an agent, which may stay for ever: whether it has no work at present, so that
            nobody should wait for its descriptors. None means a command, which ends by itself.
        reprieve: How many seconds it has to finish if the host is killed. SIGTERM comes next.
        inherited: Descriptors that it gets too, such as that of a lock which must last as it does.

    Raises:
        SpawnError: The program could not be started.
        UnsupportedFeature: This is Windows.
        ChildProcessError: As the block ended, a descendant would not die.
    """
    _check_host(needs_exit_code=needs_exit_code)
    family = Family(os.urandom(12).hex(), keep_daemons=keep_daemons, reprieve=reprieve)
    allowance = Allowance(_DESCRIPTORS_TO_START, Rank.AGENT if is_idle else Rank.COMMAND, is_idle)
    async with AsyncExitStack() as stack:
        stack.callback(allowance.release)
        try:
            await allowance.acquire()
            stack.push_async_callback(_stop_guarding, family)
            pipes = _open_pipes(stack, on_stdout, on_stderr)
            process = await _off_the_loop(
                limiter_for_brief_calls(), _start, argv, cwd, env, pipes, family, inherited
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise _explain(error, argv[0], cwd) from error
        del env  # this frame lasts as long as the child does
        allowance.opened()
        async with open_plain_nursery() as nursery:
            child = Child(process, pipes, family, nursery)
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


def _open_pipes(
    stack: AsyncExitStack, on_stdout: Callable[[bytes], None], on_stderr: Callable[[bytes], None]
) -> _Pipes:
    stack.callback((stdin := using_reserve(Input)).close)
    stack.callback((stdout := using_reserve(lambda: Output(on_stdout))).close)
    stack.callback((stderr := using_reserve(lambda: Output(on_stderr))).close)
    return stdin, stdout, stderr


def _start(
    argv: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    pipes: _Pipes,
    family: Family,
    inherited: Sequence[int],
) -> subprocess.Popen[bytes]:
    streams, env = [pipe.theirs for pipe in pipes], _marked(env, cwd, family.mark)
    guardian.guard(family)
    process = using_reserve(
        lambda: fork_guard.popen(argv, streams, cwd=cwd, env=env, inherited=inherited)
    )
    for stream in streams:
        stream.close()
    # The child is running by now, so nothing may fail. Without these, it is known by its mark.
    with suppress(OSError):
        using_reserve(lambda: family.adopt_root(process.pid))
    with suppress(OSError):
        guardian.guard(family)
    return process


@trio.lowlevel.enable_ki_protection
async def _stop_guarding(family: Family) -> None:
    with trio.CancelScope(shield=True):
        await _RELEASES.run(guardian.release, family)


def _marked(env: Mapping[str, str], cwd: Path, mark: str) -> dict[str, str]:
    # Some programs trust PWD over the real directory.
    return {**env, "PWD": str(cwd), MARKS_VARIABLE: _after_the_hosts_marks(mark)}


def _after_the_hosts_marks(mark: str) -> str:
    # The host's own marks stay, so that a host which is itself somebody's child can be swept.
    inherited = [os.environ.get(name) for name in (MARKS_VARIABLE, CONVERSATION_VARIABLE)]
    return " ".join(filter(None, [*inherited, mark]))


def _explain(error: Exception, program: str, cwd: Path) -> SpawnError:
    if isinstance(error, OutOfDescriptors) or not isinstance(error, OSError):
        return SpawnError(f"cannot start {program!r}: {error}")
    if error.filename is not None and Path(error.filename) == cwd:
        return SpawnError(f"cannot work in the directory {str(cwd)!r}: {error.strerror}")
    if isinstance(error, FileNotFoundError):
        return SpawnError(f"{program!r} was not found", missing=True)
    if isinstance(error, PermissionError):
        return SpawnError(f"{program!r} is not executable; check its permissions")
    return SpawnError(f"cannot start {program!r}: {error.strerror}")


async def _wait_for_exit(process: subprocess.Popen[bytes]) -> None:
    try:
        pidfd = using_reserve(lambda: _open_pidfd(process.pid))
    except OSError:
        with suppress(RuntimeError):  # no thread could be started, which leaves polling
            await in_thread(process.wait, abandon_on_cancel=True)
        while process.poll() is None:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
        return
    try:
        # Once the child is reaped its id is free, so the descriptor could be another process's.
        if process.poll() is None:
            await trio.lowlevel.wait_readable(pidfd.number)
            process.wait()
    finally:
        trio.lowlevel.notify_closing(pidfd.number)
        pidfd.close()


def _open_pidfd(pid: int) -> Descriptor:
    if not hasattr(os, "pidfd_open"):
        raise OSError("only Linux has a descriptor that tells of a process's exit")
    with fork_guard.lock:
        return Descriptor(os.pidfd_open(pid))


def _carry_out(family: Family, order: Sequence[str]) -> None:
    try:
        survivors = using_reserve(lambda: family.carry_out(*order))
    except OSError as error:
        with suppress(OSError):
            if guardian.sweep_for_host(family, *order):
                return
        raise ChildProcessError(
            f"what a child left running could not be killed: {error}"
        ) from error
    _require_none(survivors)


def _require_none(survivors: Sequence[int]) -> None:
    if survivors:
        raise ChildProcessError(f"these processes could not be killed: {survivors}")


class _Workers:
    """A few threads for one kind of blocking work, which never waits for the application's."""

    def __init__(self, name: str, threads: int) -> None:
        self._limiter = trio.lowlevel.RunVar[trio.CapacityLimiter](f"orca_trio.{name}")
        self._threads = threads

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        try:
            limiter = self._limiter.get()
        except LookupError:
            self._limiter.set(limiter := trio.CapacityLimiter(self._threads))
        return await _off_the_loop(limiter, function, *args)


async def _off_the_loop(
    limiter: trio.CapacityLimiter, function: Callable[[*Args], T], *args: *Args
) -> T:
    with suppress(RuntimeError):
        return await trio.to_thread.run_sync(function, *args, limiter=limiter)
    # The host can start no more threads. Holding up its loop is better than leaking a process.
    return function(*args)


# More threads would be no faster, and each costs memory.
_SCANS = _Workers("scans", 2)
_RELEASES = _Workers("releases", 1)
