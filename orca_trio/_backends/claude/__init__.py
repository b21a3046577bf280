"""Claude Code, over its stream-json protocol."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

import attrs

from ...adapter import (
    PROCESS_OPTIONS,
    Backend,
    Options,
    Program,
    RunOptions,
    TranslatingBackend,
    all_but,
)
from .process import ClaudeProcess
from .translator import ClaudeTranslator

__all__ = ["claude"]

PROGRAM = Program("claude", "claude", "@anthropic-ai/claude-code", "2.1.358")


class ClaudeBackend(TranslatingBackend):
    """One process for each conversation; a warm one is cleared between conversations."""

    tag = PROGRAM.tag
    supports = PROCESS_OPTIONS | {
        *("model", "effort", "system_prompt", "images", "resume", "fork"),
        *("access", "sandbox", "trust_project", "tools", "mcp_servers"),
        *("on_approval", "on_question"),
    }
    reports_cost = True
    counts_requests = True
    steers = True
    translator = ClaudeTranslator
    fixed_at_launch = all_but("images", "limits", "on_approval", "on_question")

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[ClaudeProcess]:
        """Start the process, and shake hands with it."""
        return ClaudeProcess(attrs.evolve(PROGRAM, tag=self.tag), options).connected()


def claude(**options: Unpack[Options]) -> Backend:
    """Make a backend that runs Claude Code. Nothing is started until a run is.

    It needs the `claude` CLI on `PATH`, or at `command`, and uses that CLI's own login and
    settings. If the CLI is missing, or older than 2.1.345, a run fails with `kind="launch"`.

    Args:
        **options: Defaults for every run, as listed in `Options`. `model` is whatever
            `claude --model` takes, and `effort` is `low`, `medium`, `high`, `xhigh` or `max`.

    Raises:
        TypeError: For an unknown option, or a value of the wrong type.

    Example:
        outcome = await claude(access="read-only").run("What does this project do?")
    """
    return ClaudeBackend(**options)
