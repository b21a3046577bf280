"""OpenAI's Codex, driven through `codex app-server`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

import attrs

from ..._tasks import in_thread
from ...adapter import (
    PROCESS_OPTIONS,
    Backend,
    Options,
    Program,
    RunOptions,
    TranslatingBackend,
    all_but,
    cwd_as_text,
)
from .environment import for_the_server
from .native import find_native, raise_file_limit
from .process import AppServer
from .settings import codex_home, stamp_of_server
from .translator import CodexTranslator

__all__ = ["codex"]

PROGRAM = Program("codex", "codex", "@openai/codex", "0.177.4")


def codex(**options: Unpack[Options]) -> Backend:
    """Make a backend that runs OpenAI's Codex. Nothing is started until a run is.

    It needs the `codex` CLI on `PATH`, or at `command`, and uses that CLI's own login and
    configuration. If the CLI is missing or too old, a run fails with `kind="launch"`.

    It runs `codex app-server`. Beneath a `flow` or under `warm`, conversations share a server, in
    any directories. Codex's own sandbox enforces `access` and `sandbox`, and leaves commands
    no network unless you ask for it. Its cost is estimated from tokens, at list prices.

    Args:
        **options: Defaults for every run, as listed in `Options`. `model` is a name that Codex or
            your provider knows, and `effort` is one of that model's reasoning levels.

    Raises:
        TypeError: For an unknown option, or a value of the wrong type.

    Example:
        agent = codex(effort="high", access="read-only")
        outcome = await agent.run("Why does test_parse fail?")
    """
    return CodexBackend(**options)


class CodexBackend(TranslatingBackend):
    """One server holds many threads, and reads the configuration of each from its own `cwd`."""

    tag = PROGRAM.tag
    supports = PROCESS_OPTIONS | {
        *("model", "effort", "system_prompt", "images", "resume", "fork"),
        *("access", "sandbox", "trust_project", "tools", "on_approval", "on_question"),
        "mcp_servers",
    }
    translator = CodexTranslator
    fixed_at_launch = all_but(
        # A thread is loaded with these, and loaded again if they change.
        *("cwd", "resume", "fork", "access", "system_prompt", "tools", "mcp_servers"),
        *("sandbox", "trust_project", "on_approval", "on_question"),
        # These are sent with each prompt.
        *("model", "effort", "images", "schema"),
    )
    shares_transport = True
    reports_cost = True
    counts_requests = True
    steers = True
    _is_stateless = True

    async def _read_at_launch(self, options: RunOptions) -> object:
        if not codex_home(options.environ).is_absolute():  # it is another in each directory
            return None
        return await in_thread(stamp_of_server, options.environ, abandon_on_cancel=True)

    @asynccontextmanager
    async def connect(self, options: RunOptions) -> AsyncIterator[AppServer]:
        cwd_as_text(self.tag, options)  # other runs must not get a server that started there
        native = await in_thread(find_native, PROGRAM, options)
        program = attrs.evolve(PROGRAM, executable=native.path) if native else PROGRAM
        env = {**for_the_server(options.environ), **(native.env if native else {})}
        async with AppServer(program, options).running(["app-server"], env) as server:
            if native and server.alive:
                raise_file_limit(server.pid)
            await server.greet()
            yield server
