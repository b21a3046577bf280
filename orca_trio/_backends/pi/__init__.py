"""The Pi coding agent, over `pi --mode rpc` and a small extension of our own."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

from ...adapter import (
    PROCESS_OPTIONS,
    Backend,
    Options,
    Program,
    RunOptions,
    TranslatingBackend,
    all_but,
)
from .process import PiProcess
from .translator import PiTranslator

__all__ = ["pi"]

PROGRAM = Program("pi", "pi", "@earendil-works/pi-coding-agent", "1.12.0")


class PiBackend(TranslatingBackend):
    """One process serves one conversation at a time."""

    tag = PROGRAM.tag
    supports = PROCESS_OPTIONS | {
        *("model", "effort", "system_prompt", "images", "resume", "fork"),
        *("access", "tools", "on_approval", "on_question", "sandbox", "trust_project"),
        "mcp_servers",
    }
    reports_cost = True
    counts_requests = True
    steers = True
    translator = PiTranslator
    # Our extension is what lets most of these change from turn to turn.
    fixed_at_launch = all_but(
        *("system_prompt", "access", "tools", "schema", "resume", "fork"),
        *("on_approval", "on_question", "images", "limits", "sandbox"),
    )

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[PiProcess]:
        return PiProcess(PROGRAM, options).connected()


def pi(**options: Unpack[Options]) -> Backend:
    """Make a backend that runs the Pi coding agent. Nothing is started until a run is.

    It needs the `pi` CLI on `PATH`, or at `command`, and uses that CLI's own login, settings and
    extensions. If the CLI is missing, a run fails with `kind="launch"`.

    In the sandbox, commands run in a confined bash, in place of Pi's `shellPath` and of any
    extension's `bash` tool. Your extensions and MCP servers themselves are not confined.

    Args:
        **options: Defaults for every run, as listed in `Options`. `model` is `provider/id`, or any
            pattern that `pi --model` takes. `effort` is `off`, `minimal`, `low`, `medium`, `high`,
            `xhigh` or `max`, and the model must have that level.

    Raises:
        TypeError: For an unknown option, or a value of the wrong type.

    Example:
        outcome = await pi(effort="high").run("Fix the failing test.")
    """
    return PiBackend(**options)
