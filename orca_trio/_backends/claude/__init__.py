"""Claude Code, over its stream-json protocol."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

import attrs

from ..._conversation.backend import Backend
from ..._conversation.options import ADAPTER_OPTIONS, Options, RunOptions
from ..._wire.agent import Program, TranslatingBackend
from .process import ClaudeProcess
from .translator import ClaudeTranslator

__all__ = ["claude"]

PROGRAM = Program("claude", "claude", "@anthropic-ai/claude-code", "2.1.358")


class ClaudeBackend(TranslatingBackend):
    """One process for each conversation; a warm one is cleared between conversations."""

    tag = PROGRAM.tag
    supports = ADAPTER_OPTIONS
    reports_cost = True
    translator = ClaudeTranslator
    fixed_at_launch = ADAPTER_OPTIONS - {"images"} | {"schema", "limits"}

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[ClaudeProcess]:
        return ClaudeProcess(attrs.evolve(PROGRAM, tag=self.tag), options).connected()


def claude(**options: Unpack[Options]) -> Backend:
    """Claude Code. Nothing is started until a run is."""
    return ClaudeBackend(**options)
