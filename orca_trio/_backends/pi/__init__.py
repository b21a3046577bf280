"""The Pi coding agent, over `pi --mode rpc` and a small extension of our own."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

from ...adapter import Backend, Options, Program, RunOptions, TranslatingBackend
from .launch import launch_arguments
from .process import PiProcess
from .translator import PiTranslator

__all__ = ["pi"]

PROGRAM = Program("pi", "pi", "@earendil-works/pi-coding-agent", "1.11.0")


class PiBackend(TranslatingBackend):
    """One process serves one conversation at a time."""

    tag = PROGRAM.tag
    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "tools", "on_approval", "on_question"),
        }
    )
    reports_cost = True
    translator = PiTranslator
    # The extension sets the rest for each turn.
    fixed_at_launch = frozenset(
        {"cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons", "model", "effort"}
    )

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[PiProcess]:
        return PiProcess(PROGRAM, options).running(launch_arguments(options))


def pi(**options: Unpack[Options]) -> Backend:
    """The Pi coding agent. `model` is `provider/id`, or any pattern that `pi --model` takes."""
    return PiBackend(**options)
