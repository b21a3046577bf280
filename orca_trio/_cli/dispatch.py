"""From arguments to a subcommand, run so that a signal makes it clean up before the exit."""

from __future__ import annotations

import argparse
import functools
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NoReturn, TypeAlias, get_args

import trio

from .._backends.selection import BACKENDS
from .._conversation.options import Access, Timeouts
from .._conversation.signal import AbortController, AbortSignal
from .._display.text import harmless
from .._tasks import open_plain_nursery
from .._values.arguments import require_positive
from .jobs import add_jobs_arguments, jobs
from .output import OutputFailed, show, tell

Subcommand: TypeAlias = Callable[[AbortSignal], Awaitable[int]]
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


def _choose(arguments: argparse.Namespace) -> Subcommand:
    # Each is loaded only when chosen: `run` should not wait for the demo's testing kit.
    if arguments.version:
        return _cancellable(_show_version)
    if arguments.command == "run":
        from .run import run
        from .run_arguments import RunArguments

        return functools.partial(run, RunArguments.of(arguments))
    if arguments.command == "demo":
        from .demo import demo

        return _cancellable(functools.partial(demo, arguments.backend))
    if arguments.command == "doctor":
        from .doctor import doctor

        return _cancellable(doctor)
    if arguments.command == "jobs":
        return _cancellable(functools.partial(jobs, arguments))
    raise ValueError("name a command: run, jobs, demo or doctor")


async def _show_version() -> int:
    from .doctor import own_version

    await show(own_version())
    return 0


def _cancellable(work: Callable[[], Awaitable[int]]) -> Subcommand:
    async def command(stop: AbortSignal) -> int:
        with stop.scope():
            return await work()
        return 1

    return command


async def _run_until_signalled(command: Subcommand) -> int:
    stop = AbortController()
    with trio.open_signal_receiver(*_stop_signals()) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_abort_on_signals, signals, stop)
            code = await _reporting_failure(command, stop.signal)
            nursery.cancel_scope.cancel()
    name = stop.signal.reason
    return code if name is None else 128 + signal.Signals[name]


async def _reporting_failure(command: Subcommand, stop: AbortSignal) -> int:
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


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(harmless(message))  # it quotes what was typed


def build_parser() -> Parser:
    """Each subcommand leaves its own parser in `parser`, for reporting later mistakes."""
    parser = Parser(prog="orca-trio", description="Run coding agents, and leave nothing running.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    run = commands.add_parser("run", help="give an agent one prompt")
    add_jobs_arguments(
        commands.add_parser("jobs", help="list jobs, show what one did, or forget it")
    )
    demo = commands.add_parser("demo", help="see it work, with no agent and no account")
    doctor = commands.add_parser("doctor", help="show the agent CLIs, their logins and the sandbox")
    _add_run_arguments(run)
    demo.add_argument("--backend", choices=BACKENDS, help="use this real CLI, on a scripted model")
    for each in (parser, run, demo, doctor):
        each.set_defaults(parser=each)
    return parser


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add(
        "prompt",
        metavar="PROMPT",
        help="what to do; piped input is added to it, and - is that alone",
    )
    add(
        "--backend",
        metavar="NAME[:MODEL]",
        action="append",
        help=f"{', '.join(BACKENDS)}; repeat it to fall back when one cannot serve "
        "(default: $ORCA_BACKEND, else the first installed)",
    )
    add("--access", choices=get_args(Access), help="what the agent may do (default: write)")
    add("--write", metavar="PATH", action="append", help="let it change this too; can be repeated")
    add("--no-sandbox", action="store_true", help="confine nothing, as suits a container")
    add("--trust-project", action="store_true", help="load the project's hooks and settings")
    add("--json", action="store_true", help="print each event, then the outcome, as JSON lines")
    add("--schema", metavar="FILE", help="print the answer as JSON that fits this JSON Schema")
    add("--model", help="for the first backend (default: $ORCA_BACKEND_MODEL, else the CLI's own)")
    add("--system-prompt", metavar="TEXT", help="add this to the CLI's own system prompt")
    add("--mcp-config", metavar="FILE", help="give it these MCP servers, written as in .mcp.json")
    add("--cwd", metavar="DIR", help="where the agent works (default: here)")
    add("--resume", metavar="SESSION", help="continue the session with this id")
    requests, dollars = _above_zero(int, "whole number"), _above_zero(float, "number of dollars")
    add("--max-requests", metavar="N", type=requests, help="fail if it needs more model requests")
    add("--cost-budget", metavar="DOLLARS", type=dollars, help="stop once it has cost this much")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_above_zero(float, "number of seconds"),
        default=Timeouts().total,
        help="fail after this long; inf for never (default: %(default)g)",
    )


def _above_zero(kind: Callable[[str], float], noun: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            require_positive("it", number := kind(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} above 0") from None
        return number

    return parse
