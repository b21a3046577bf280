"""The shell and the edit tool of `FakeBackend`, held to the same bounds and policy as an agent's.

Nothing is prepared until a step needs it, and only a command needs a thread or a process. So a
script without one does not disturb a mock clock.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import attrs
import trio

from .._conversation.turn import Turn
from .._logs import logger
from .._planted.guarding import guarding
from .._process.child import SpawnError, spawn
from .._sandbox.bounds import ADVICE, Bounds, resolve_bounds, seems_refused
from .._sandbox.confinement import open_confinement
from .._tasks import errand, without_clock_jumps
from .._values.errors import UnsupportedFeature
from .._values.events import ToolCall
from .._values.requests import ApprovalRequest, Deny
from .._values.tools import ToolOutput
from .._wire.gate import judge_request
from ._steps import Shell, WriteFile

T = TypeVar("T")


class FakeTools:
    """Runs one turn's `Shell` and `WriteFile` steps. Close it when the turn ends."""

    def __init__(self, turn: Turn[Any]) -> None:
        self.advice: str | None = None
        """Set once a command seems to have met the sandbox."""
        self._turn = turn
        self._options = turn.options
        if sys.platform == "win32":  # bounds are worked out for POSIX alone
            self._options = attrs.evolve(turn.options, sandbox=False)
        self._bounds: Bounds | None = None
        self._prefix: Sequence[str] = ()
        self._confinement: AsyncExitStack | None = None

    async def use(self, step: Shell | WriteFile, call: ToolCall) -> ToolOutput:
        """Run a step, unless it is refused. Raises an error value if the sandbox cannot be had."""
        if isinstance(step, Shell) and self._options.confined and self._confinement is None:
            await self._confine()
        if self._bounds is None:
            has_shell = self._options.access != "read-only"
            self._bounds = resolve_bounds(self._options, os.devnull, has_shell=has_shell)
        request = ApprovalRequest(
            call.name,
            call.input,
            kind=call.kind,
            command=call.command,
            paths=call.paths,
            call_id=call.id,
        )
        decision = await judge_request(self._turn, self._bounds, request, on_disk=_at_once)
        if isinstance(decision, Deny):
            return ToolOutput(decision.reason, is_error=True)
        if isinstance(step, WriteFile):
            return self._write_file(step)
        output = await self._run_shell(step.command, self._bounds)
        if self._prefix and seems_refused(output.text):
            self.advice = ADVICE
            # A host that cannot confine refuses the command, and a test should pass on both.
            if self._bounds.read_only and output.is_error:
                self._turn.refuse(request, "this run is read-only")
        return output

    async def aclose(self) -> None:
        """Remove the sandbox's folder, if a command needed one."""
        if self._confinement is not None:
            await self._confinement.aclose()

    async def _confine(self) -> None:
        self._confinement = AsyncExitStack()
        with without_clock_jumps():
            confinement = await self._confinement.enter_async_context(
                open_confinement(self._options)
            )
            try:
                self._bounds = await confinement.enforce(self._options)
            except UnsupportedFeature as lack:
                # The commands are the test's own, so only a sandbox that it asked for is a must.
                if self._options.sandbox is not None:
                    raise
                logger.warning("%s runs commands unconfined: %s", self._turn.backend, lack.reason)
            else:
                self._prefix = confinement.prefix
                if not self._bounds.read_only:
                    write = self._options.sandbox.write if self._options.sandbox else ()
                    await self._confinement.enter_async_context(guarding(self._options.cwd, write))

    def _write_file(self, step: WriteFile) -> ToolOutput:
        path = self._options.cwd / step.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(step.content.encode())
        except OSError as error:
            return ToolOutput(f"cannot write {step.path}: {error.strerror}", is_error=True)
        return ToolOutput(f"wrote {step.path}")

    async def _run_shell(self, command: str, bounds: Bounds) -> ToolOutput:
        options, output = self._options, bytearray()
        withheld = bounds.withheld(options.environ)
        try:
            with without_clock_jumps(ticking=True):
                async with (
                    errand("shell", [command], options.cwd),
                    spawn(
                        [*self._prefix, "/bin/sh", "-c", command],
                        cwd=options.cwd,
                        env={
                            name: v for name, v in options.environ.items() if name not in withheld
                        },
                        on_stdout=output.extend,
                        on_stderr=output.extend,
                        keep_daemons=options.keep_daemons,
                    ) as child,
                ):
                    child.send_eof()
                    exit_code = await child.wait()
        except SpawnError as error:
            return ToolOutput(str(error), is_error=True)
        return ToolOutput(output.decode(errors="replace"), is_error=exit_code != 0)


async def _at_once(look: Callable[[], T]) -> T:
    await trio.lowlevel.checkpoint()
    return look()
