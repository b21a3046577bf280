"""Keeps what a confined turn plants for git from being run later, outside the sandbox."""

from __future__ import annotations

import sys
from contextlib import AsyncExitStack
from typing import Any

from .adapter import Adapter
from .turn import Turn


async def watch_git(adapter: Adapter, turn: Turn[Any]) -> None:
    """Have a turn watched until the cleanups that `drive` adds have stopped its agent.

    Raises:
        UnsupportedFeature: If a command is planted already. Codex runs `git status` unconfined.
        FileSystemError: If the repository cannot be read.
    """
    options = turn.options
    is_confined = options.confined and "sandbox" in adapter.supports and sys.platform != "win32"
    if not (is_confined and adapter._has_an_agent):
        return
    from .._planted.guarding import guarding

    write = options.sandbox.write if options.sandbox else ()
    stack = AsyncExitStack()
    turn.on_cleanup(stack.aclose)
    await stack.enter_async_context(
        guarding(options.cwd, None if options.access == "read-only" else write, runs_git=True)
    )
