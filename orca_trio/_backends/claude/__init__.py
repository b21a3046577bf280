"""Claude Code, over its stream-json protocol."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

import attrs

from ...adapter import Backend, Options, Program, RunOptions, TranslatingBackend, all_but
from .process import ClaudeProcess
from .translator import ClaudeTranslator

__all__ = ["claude"]

PROGRAM = Program("claude", "claude", "@anthropic-ai/claude-code", "2.1.358")


class ClaudeBackend(TranslatingBackend):
    """One process for each conversation; a warm one is cleared between conversations."""

    tag = PROGRAM.tag
    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "tools", "on_approval", "on_question"),
        }
    )
    reports_cost = True
    translator = ClaudeTranslator
    fixed_at_launch = all_but("images", "on_approval", "on_question")

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[ClaudeProcess]:
        return ClaudeProcess(attrs.evolve(PROGRAM, tag=self.tag), options).connected()


def claude(**options: Unpack[Options]) -> Backend:
    """Claude Code. Nothing is started until a run is."""
    return ClaudeBackend(**options)
