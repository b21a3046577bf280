"""The command's grammar."""

from __future__ import annotations

import argparse
from typing import NoReturn, get_args

from .._backends.select import BACKENDS
from .._conversation.options import Access
from .._display.text import harmless
from .._values.arguments import require_positive
from .._values.bounds import Timeouts


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(harmless(message))  # it quotes what was typed


def build_parser() -> Parser:
    """Each subcommand leaves its own parser in `parser`, for reporting later mistakes."""
    parser = Parser(prog="orca-trio", description="Run coding agents, and leave nothing running.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    run = commands.add_parser("run", help="give an agent one prompt")
    demo = commands.add_parser("demo", help="see it work, with no agent and no account")
    doctor = commands.add_parser("doctor", help="show which agent CLIs are installed")
    _add_run_arguments(run)
    demo.add_argument("--backend", choices=BACKENDS, help="use this real CLI, on a scripted model")
    for each in (parser, run, demo, doctor):
        each.set_defaults(parser=each)
    return parser


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("prompt", metavar="PROMPT", help="what to do; - reads it from stdin, as UTF-8")
    add("--backend", choices=BACKENDS, help="default: $ORCA_BACKEND, else the first installed")
    add("--access", choices=get_args(Access), help="what the agent may do (default: write)")
    add("--json", action="store_true", help="print each event, then the outcome, as JSON lines")
    add("--model", help="default: $ORCA_BACKEND_MODEL, else the CLI's own choice")
    add("--cwd", metavar="DIR", help="where the agent works (default: here)")
    add("--resume", metavar="SESSION", help="continue the session with this id")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=Timeouts().total,
        help="fail after this long; inf for never (default: %(default)g)",
    )


def _seconds(text: str) -> float:
    try:
        require_positive("it", seconds := float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0") from None
    return seconds
