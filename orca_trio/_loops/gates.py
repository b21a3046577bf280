"""Commands that must pass, and what an agent is told when they do not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import trio

from .._tools.overrides import command
from .._values.ambient import StrPath
from .._values.arguments import require_positive, string_list
from .._values.errors import AnyError, CommandFailed
from .._values.results import Err, Ok, Result

# Of each stream. The start has a compiler's first error, and the end a test runner's summary.
_KEPT_START, _KEPT_END = 4_000, 12_000


class Gates:
    """They run one at a time, since they share a working tree."""

    def __init__(self, commands: Iterable[Sequence[StrPath]], timeout: float) -> None:
        self._commands = [string_list("each gate", argv) for argv in commands]
        if not all(self._commands):
            raise ValueError("each gate must name a program")
        require_positive("timeout", timeout)
        self._timeout = timeout

    async def failures(self) -> Result[list[str], AnyError]:
        """A report on each that fails, or an `Err` if one could not be run at all."""
        reports = []
        for argv in self._commands:
            deadline = trio.current_time() + self._timeout
            result = await command().run(argv, timeout=self._timeout)
            if isinstance(result, Err):
                if not _is_the_agents_to_fix(result.err_value, deadline):
                    return result
                reports.append(_report(result.err_value))
        return Ok(reports)


def _is_the_agents_to_fix(error: AnyError, deadline: float) -> bool:
    # A test that hangs is. A missing program is not.
    if not isinstance(error, CommandFailed):
        return False
    return error.exit_code is not None or trio.current_time() >= deadline


def _report(failure: CommandFailed) -> str:
    ending = "timed out" if failure.exit_code is None else f"exited with {failure.exit_code}"
    streams = (_shortened(text.strip()) for text in (failure.stdout, failure.stderr))
    return "\n".join([f"`{failure.command}` {ending}", *filter(None, streams)])


def _shortened(text: str) -> str:
    if (cut := len(text) - _KEPT_START - _KEPT_END) <= 0:
        return text
    return f"{text[:_KEPT_START]}\n[{cut} characters cut]\n{text[-_KEPT_END:]}"
