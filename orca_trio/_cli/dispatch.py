"""From arguments to a subcommand, run so that a signal makes it clean up before the exit."""

from __future__ import annotations

import argparse
import functools
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeAlias

import trio

from .._conversation.signal import AbortController, AbortSignal
from .._values.nurseries import open_plain_nursery
from .arguments import build_parser
from .output import OutputFailed, show, tell

Command: TypeAlias = Callable[[AbortSignal], Awaitable[int]]
"""Gives the exit code. It must wind up promptly once the signal aborts."""


def dispatch(argv: Sequence[str] | None) -> int:
    """The exit code. A mistake in the arguments raises `SystemExit(2)`."""
    arguments = build_parser().parse_args(argv)
    try:
        command = _choose(arguments)
    except ValueError as mistake:
        arguments.parser.error(str(mistake))
    if sys.platform != "win32" and signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # inherited, and it hides exit codes
    return trio.run(_run_until_signalled, command)


def _choose(arguments: argparse.Namespace) -> Command:
    # Each is loaded only when chosen: `run` should not wait for the demo's testing kit.
    if arguments.version:
        return _cancellable(_show_version)
    if arguments.command == "run":
        from .job import Job
        from .run import run

        return functools.partial(run, Job.of(arguments))
    if arguments.command == "demo":
        from .demo import demo

        return _cancellable(functools.partial(demo, arguments.backend))
    if arguments.command == "doctor":
        from .doctor import doctor

        return _cancellable(doctor)
    raise ValueError("name a command: run, demo or doctor")


async def _show_version() -> int:
    from .doctor import own_version

    await show(own_version())
    return 0


def _cancellable(work: Callable[[], Awaitable[int]]) -> Command:
    async def command(stop: AbortSignal) -> int:
        with stop.scope():
            return await work()
        return 1

    return command


async def _run_until_signalled(command: Command) -> int:
    stop = AbortController()
    with trio.open_signal_receiver(*_stop_signals()) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_abort_on_signals, signals, stop)
            code = await _reporting_failure(command, stop.signal)
            nursery.cancel_scope.cancel()
    name = stop.signal.reason
    return code if name is None else 128 + signal.Signals[name]


async def _reporting_failure(command: Command, stop: AbortSignal) -> int:
    try:
        return await command(stop)
    except (OutputFailed, OSError) as error:
        await tell(f"orca-trio: {error}")
        return 1


async def _abort_on_signals(signals: AsyncIterator[int], stop: AbortController) -> None:
    async for number in signals:  # later ones are absorbed, so that the cleanup can finish
        stop.abort(signal.Signals(number).name)


def _stop_signals() -> list[int]:
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # nohup
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
