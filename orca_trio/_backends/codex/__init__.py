"""OpenAI's Codex, driven through `codex app-server`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

from ..._conversation.backend import Backend
from ..._conversation.options import Options, RunOptions
from ...adapter import Program, TranslatingBackend
from .process import AppServer
from .translator import CodexTranslator

__all__ = ["codex"]

PROGRAM = Program("codex", "codex", "@openai/codex", "0.177.4")


class CodexBackend(TranslatingBackend):
    """One server holds many threads, and reads the configuration of each from its own `cwd`."""

    tag = PROGRAM.tag
    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "tools", "on_approval", "on_question"),
        }
    )
    translator = CodexTranslator
    fixed_at_launch = frozenset(
        {"command", "extra_args", "env", "inherit_env", "keep_daemons", "limits"}
    )
    shares_transport = True

    @asynccontextmanager
    async def connect(self, options: RunOptions) -> AsyncIterator[AppServer]:
        async with AppServer(PROGRAM, options).running(["app-server"]) as server:
            await server.greet()
            yield server


def codex(**options: Unpack[Options]) -> Backend:
    """The Codex CLI as a backend. Nothing starts until a run does."""
    return CodexBackend(**options)
