"""Programs, run without a shell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import trio

from .._conversation.options import lay_over_host
from .._process.lines import Tail
from .._values.ambient import StrPath, resolve_directory
from .._values.arguments import require_positive, require_string, string_list
from .._values.errors import CommandFailed
from .._values.results import Err, Ok, Result
from .execution import DEFAULT_TIMEOUT, TAIL_BYTES, Invocation, Unsupported, marked_text, refusal


@attrs.frozen
class CommandOutput:
    """What a command that exited with 0 wrote, and how many seconds it took."""

    stdout: str
    stderr: str
    duration: float
    truncated: bool = False
    """Whether a stream passed `max_output`. That stream's first line says so too."""


class Command:
    """What `command()` gives. Subclass it for a fake."""

    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: str | bytes | None = None,
        max_output: int = TAIL_BYTES,
    ) -> Result[CommandOutput, CommandFailed | Unsupported]:
        """Run a program to its end, and stop all that it started.

        `env` is laid over the host's, and None unsets. Of each stream, the last `max_output`
        bytes are kept.
        """
        require_positive("timeout", timeout)
        require_positive("max_output", max_output)
        invocation = Invocation(
            _argv(argv), resolve_directory(cwd), _environ(env or {}), timeout, _input(stdin)
        )
        if (refused := await refusal()) is not None:
            return refused
        stdout, stderr = Tail(max_output), Tail(max_output)
        started = trio.current_time()
        try:
            await invocation.run(stdout, stderr)
        except CommandFailed as error:
            return Err(error)
        duration = trio.current_time() - started
        truncated = bool(stdout.dropped or stderr.dropped)
        return Ok(CommandOutput(marked_text(stdout), marked_text(stderr), duration, truncated))


def _argv(argv: Sequence[StrPath]) -> list[str]:
    arguments = string_list("argv", argv)
    if not arguments:
        raise ValueError("argv must name a program")
    return arguments


def _environ(env: Mapping[str, str | None]) -> dict[str, str]:
    for name, value in env.items():
        if value is not None:
            require_string(f"env[{name!r}]", value)
    return lay_over_host(env)


def _input(stdin: str | bytes | None) -> bytes:
    if isinstance(stdin, str):
        return stdin.encode()
    if stdin is None or isinstance(stdin, bytes):
        return stdin or b""
    raise TypeError(f"stdin must be a string or bytes, not {type(stdin).__name__}")
