"""Cleans up after a host that is killed without a chance to do so itself.

A guardian is a shell that waits on a pipe which only the host can write to. If the pipe closes,
the host is gone, and the shell becomes a Python that sweeps. Until then it costs next to nothing.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from . import descendants
from .pipes import write_to_pipe

_SCRIPT = 'read -r root; read -r _; exec "$@" $root'
# On Linux the sweep needs no site-packages, and skipping them halves its start-up.
_PYTHON_FLAGS = ("-I", "-S") if sys.platform == "linux" else ("-P",)

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    # A fork of the host would otherwise keep each pipe open after the host's death.
    with open(os.devnull, "wb") as null:
        for lifeline in _lifelines:
            os.dup2(null.fileno(), lifeline, inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_lifelines)


class Guardian:
    """The host's end of one guardian."""

    def __init__(self, shell: trio.Process) -> None:
        assert isinstance(shell.stdin, trio.lowlevel.FdStream)
        self._shell = shell
        self._pipe = shell.stdin
        self._lifeline = shell.stdin.fileno()
        _lifelines.add(self._lifeline)

    def name_child(self, pid: int, started: float) -> None:
        """Tell it the child's identity."""
        with suppress(BrokenPipeError):
            write_to_pipe(self._lifeline, f"{pid} {started}\n".encode())

    async def let_go(self) -> bool:
        """Close the pipe, so that it sweeps now unless it is dead. True if nothing survived."""
        if self._pipe.fileno() >= 0:
            _lifelines.discard(self._lifeline)
            self._pipe.close()
        with trio.CancelScope(shield=True):
            await self._shell.wait()
        return self._shell.returncode == 0


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def guard(mark: str, *, keep_daemons: bool) -> AsyncIterator[Guardian]:
    """Guard what carries `mark`."""
    sweep = [sys.executable, *_PYTHON_FLAGS, descendants.__file__, mark]
    shell = await trio.lowlevel.open_process(
        ["/bin/sh", "-c", _SCRIPT, "orca-trio-guardian", *sweep, "keep" if keep_daemons else "all"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # out of reach of Ctrl-C and of a kill aimed at the host's group
    )
    guardian = Guardian(shell)
    try:
        yield guardian
    finally:
        shell.kill()
        await guardian.let_go()  # noqa: ASYNC102  # it shields itself
