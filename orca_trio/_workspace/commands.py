"""Runs one program to its end, without a shell.

Inside this package a failure is raised, so that a sequence of steps reads straight down.
`attempt` turns it into a value at each public call.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Never, TypeAlias, TypeVar, overload

import attrs
import trio

from .._conversation.options import Options, RunOptions, lay_over_host, parse_options
from .._logs import redact
from .._planted.guarding import guarding
from .._process.child import Child, SpawnError, spawn
from .._process.lines import Tail
from .._sandbox.confinement import is_launchers_failure, open_confinement
from .._tasks import errand, require_trio, without_clock_jumps
from .._values.ambient import StrPath, ambient_options, merge_options, resolve_directory
from .._values.arguments import require_positive, string_list
from .._values.errors import (
    AnyError,
    CommandFailed,
    Err,
    FileSystemError,
    Ok,
    OrcaError,
    Result,
    UnsupportedFeature,
)
from .._values.redaction import CUT_NOTE
from .._values.sandbox import Sandbox
from .reporting import reported

T = TypeVar("T")
E = TypeVar("E", bound=Exception)

DEFAULT_TIMEOUT = 600.0
TAIL_BYTES = 1024 * 1024
WHOLE_OUTPUT_BYTES = 256 * 1024 * 1024


# So that programs for Linux and macOS need not handle an error that they cannot get.
if sys.platform == "win32":
    Unsupported: TypeAlias = UnsupportedFeature
else:
    Unsupported: TypeAlias = Never


@attrs.frozen
class CommandOutput:
    """What a program wrote before it exited with 0. `Command.run` gives it."""

    stdout: str
    """Decoded as UTF-8, with U+FFFD in place of other bytes."""
    stderr: str
    """Decoded in the same way."""
    duration: float
    """In seconds."""
    truncated: bool = False
    """Whether a stream passed `max_output`. That stream's first line says so too."""


class Command:
    """Runs programs. `command()` gives one.

    For a fake, subclass it and pass an instance as `flow(command=...)`. The gates of loops then go
    through the fake too.
    """

    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        sandbox: Sandbox | bool | None = None,
        stdin: str | bytes | None = None,
        max_output: int = TAIL_BYTES,
    ) -> Result[CommandOutput, CommandFailed | Unsupported]:
        """Run a program to its end, without a shell.

        When this returns or is cancelled, every process that the program started has ended.

        Args:
            argv: The program and its arguments.
            timeout: The seconds after which it is stopped.
            cwd: Where it runs. By default in the directory of the enclosing flow or worktree, or
                else the process's, and a relative path starts there.
            env: Variables to lay over the flow's and the host's. A value of None unsets one.
            sandbox: Confines it like the commands of an agent with `access="write"` in `cwd`. By
                default it is the flow's, and if no flow has set one, there is none.
            stdin: Its whole input. The host's own is never inherited.
            max_output: How many bytes to keep from the end of each output stream.

        Returns:
            The output if it exits with 0, and otherwise an `Err` of `CommandFailed`, with secrets
            redacted. If it could not start or timed out, the error's `exit_code` is None, and its
            `stderr` ends with the cause. A sandbox that this host cannot enforce is such a cause.

        Raises:
            TypeError: If `argv` is one string and not a list.
            ValueError: If `argv` is empty, or `timeout` or `max_output` is not above zero.
        """
        require_trio()
        require_positive("timeout", timeout)
        require_positive("max_output", max_output)
        given = parse_options({"env": env, "sandbox": sandbox}, Options)
        options = RunOptions(cwd=resolve_directory(cwd), **merge_options(ambient_options(), given))
        invocation = Invocation(_argv(argv), options.cwd, options.environ, timeout, _input(stdin))
        if (refused := await refuse_windows()) is not None:
            return refused
        running = attempt(_output_of(invocation, options, max_output), CommandFailed)
        return await reported("command", options.cwd, running, may_be_a_question=True)


async def _output_of(invocation: Invocation, options: RunOptions, max_output: int) -> CommandOutput:
    stdout, stderr = Tail(max_output), Tail(max_output)
    started = trio.current_time()
    if options.sandbox:
        await _run_confined(invocation, options, stdout, stderr)
    else:
        await invocation.run(stdout, stderr)
    duration = trio.current_time() - started
    truncated = bool(stdout.dropped or stderr.dropped)
    return CommandOutput(marked_text(stdout), marked_text(stderr), duration, truncated)


async def _run_confined(
    invocation: Invocation, options: RunOptions, stdout: Tail, stderr: Tail
) -> None:
    write = options.sandbox.write if options.sandbox else ()
    try:
        async with open_confinement(options) as confinement, guarding(options.cwd, write):
            await confinement.enforce(options)
            await attrs.evolve(invocation, prefix=confinement.prefix).run(stdout, stderr)
    except (UnsupportedFeature, FileSystemError) as error:
        raise invocation.failure(str(error)) from error
    except CommandFailed as error:
        if is_launchers_failure(error.exit_code, error.stderr):
            raise invocation.failure(error.stderr.strip()) from None
        raise


def lay_over_flow(env: Mapping[str, str | None]) -> dict[str, str]:
    """The host's environment, with the flow's `env` on top, and this on top of that."""
    return lay_over_host({**ambient_options().get("env", {}), **env})


async def refuse_windows() -> Err[Unsupported] | None:
    """The workspace's answer on Windows, and None anywhere else."""
    if sys.platform == "win32":
        await trio.lowlevel.checkpoint()
        return Err(UnsupportedFeature("Windows", "the workspace needs Linux or macOS; use WSL"))
    return None


@overload
async def attempt(steps: Awaitable[T]) -> Result[T, AnyError]: ...
@overload
async def attempt(steps: Awaitable[T], expected: type[E]) -> Result[T, E]: ...
async def attempt(steps: Awaitable[T], expected: type[Exception] = OrcaError) -> Result[T, Any]:
    """What `steps` gives as an `Ok`, or the `expected` error that it raises as an `Err`."""
    try:
        return Ok(await steps)
    except expected as error:
        return Err(error)


@attrs.frozen
class Invocation:
    """A program, and all that it needs to run."""

    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str] = attrs.field(repr=False)
    timeout: float
    stdin: bytes = b""
    grace: float = 0
    """How long it may go on after a cancellation or the host's death, so as not to stop halfway."""
    prefix: Sequence[str] = ()
    """What confines it. Errors leave this out."""
    locks: Sequence[int] = ()
    """The descriptors of locks that it shares, so that they outlast the host if it does."""

    async def run(self, stdout: Tail, stderr: Tail, accept: Collection[int] = (0,)) -> int:
        """The exit code, if it is an accepted one. Raises `CommandFailed`."""
        require_trio()
        exit_code, cause = None, ""
        try:
            with without_clock_jumps(ticking=True):
                async with errand("program", self.argv, self.cwd):
                    exit_code = await self._supervise(stdout, stderr)
        except (SpawnError, ChildProcessError, TimeoutError) as error:
            cause = str(error)
        if exit_code is not None and exit_code in accept:
            return exit_code
        complaint = "\n".join(filter(None, [marked_text(stderr), cause]))
        raise self.failure(complaint, exit_code, marked_text(stdout))

    async def read(self, accept: Collection[int] = (0,)) -> tuple[int, bytearray]:
        """The exit code and all of stdout: output that is to be parsed is never cut."""
        stdout = _WholeOutput()
        try:
            return await self.run(stdout, Tail(TAIL_BYTES), accept), stdout.data
        except _TooLarge:
            raise self.failure(f"its output is larger than {WHOLE_OUTPUT_BYTES} bytes") from None

    def failure(self, stderr: str, exit_code: int | None = None, stdout: str = "") -> CommandFailed:
        # Redacted before quoting, which would change a secret that holds a quote.
        argv = [redact(argument, self.env) for argument in self.argv]
        return CommandFailed(argv, exit_code, redact(stdout, self.env), redact(stderr, self.env))

    async def _supervise(self, stdout: Tail, stderr: Tail) -> int:
        await trio.lowlevel.checkpoint()
        async with spawn(
            [*self.prefix, *self.argv],
            cwd=self.cwd,
            env=self.env,
            on_stdout=stdout.feed,
            on_stderr=stderr.feed,
            eof_grace=0,
            reprieve=self.grace,
            inherited=self.locks,
        ) as child:
            child.send(self.stdin)
            child.send_eof()
            return await self._wait(child)

    async def _wait(self, child: Child) -> int:
        try:
            with trio.move_on_after(self.timeout):
                return await child.wait()
        except trio.Cancelled:
            with trio.move_on_after(self.grace, shield=True):
                await child.wait()
            raise
        raise TimeoutError(f"timed out after {self.timeout:g} s; pass a larger timeout")


def marked_text(tail: Tail) -> str:
    """What is kept of a stream, with a first line that tells if there was more."""
    return f"[{tail.dropped}{CUT_NOTE}{tail.text()}" if tail.dropped else tail.text()


class _TooLarge(Exception):
    pass


class _WholeOutput(Tail):
    """Keeps all of a stream, beside the tail that an error would quote."""

    def __init__(self) -> None:
        super().__init__(TAIL_BYTES)
        self.data = bytearray()

    def feed(self, data: bytes) -> None:
        super().feed(data)
        self.data += data
        if len(self.data) > WHOLE_OUTPUT_BYTES:
            raise _TooLarge


def _argv(argv: Sequence[StrPath]) -> list[str]:
    arguments = string_list("argv", argv)
    if not arguments:
        raise ValueError("argv must name a program")
    return arguments


def _input(stdin: str | bytes | None) -> bytes:
    if isinstance(stdin, str):
        return stdin.encode()
    if stdin is None or isinstance(stdin, bytes):
        return stdin or b""
    raise TypeError(f"stdin must be a string or bytes, not {type(stdin).__name__}")
