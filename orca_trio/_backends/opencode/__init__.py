"""OpenCode, through the HTTP server of `opencode serve`."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Unpack

from ...adapter import (
    PROCESS_OPTIONS,
    Backend,
    Options,
    Program,
    RunOptions,
    TranslatingBackend,
    all_but,
)
from .translator import OpenCodeTranslator

# The client is imported on first use, so that other backends do not pay to load h11.
if TYPE_CHECKING:
    from .process import OpenCodeServer

__all__ = ["opencode"]

PROGRAM = Program("opencode", "opencode", package="opencode-ai", tested_version="1.19.5")


def opencode(**options: Unpack[Options]) -> Backend:
    """Make a backend that runs OpenCode. Nothing is started until a run is.

    It needs the `opencode` CLI on `PATH`, or at `command`, and uses that CLI's own logins and
    configuration. If the CLI is missing, a run fails with `kind="launch"`.

    It runs `opencode serve` on loopback, with a fresh password and a small plugin of ours. A server
    takes seconds to start, so put many runs beneath a `flow`, or use `warm`: they then share a
    server, in any directories. Where plugins are off, as with `--pure`, conversations that overlap
    get a server each, and a run needs `sandbox=False` and cannot have `on_approval` or
    `Limits.requests`. Those that have `mcp_servers` also get a server each while they overlap. If
    OpenCode's own configuration names MCP servers, only `warm` and loops share a server, and runs
    in one directory then share those too.

    Without `trust_project`, OpenCode's formatters and language servers are off, even those that you
    have configured, since they run a project's code outside the sandbox.

    Args:
        **options: Defaults for every run, as listed in `Options`. `model` is `provider/model`, as
            `opencode models` lists them, and `effort` is one of that model's variants.

    Raises:
        TypeError: For an unknown option, or a value of the wrong type.

    Example:
        async with opencode().warm() as agent:
            outcome = await agent.run("Fix the failing test.")
    """
    return OpenCodeBackend(**options)


class OpenCodeBackend(TranslatingBackend):
    """One server holds any number of conversations, in any number of directories."""

    tag = PROGRAM.tag
    supports = PROCESS_OPTIONS | {
        *("model", "effort", "system_prompt", "images", "resume", "fork"),
        *("access", "sandbox", "trust_project", "tools", "on_approval", "on_question"),
        "mcp_servers",
    }
    reports_cost = True
    counts_requests = True
    steers = True
    translator = OpenCodeTranslator
    # Each request names its directory and its session, and each prompt carries the rest.
    fixed_at_launch = all_but(
        *("cwd", "resume", "fork"),
        *("model", "effort", "system_prompt", "images", "schema"),
        *("access", "sandbox", "tools", "on_approval", "on_question"),
    )
    shares_transport = True
    _is_stateless = True

    async def _read_at_launch(self, options: RunOptions) -> object:
        from .instances import look_at_directory
        from .launch import names_a_relative_path

        if names_a_relative_path(options.environ):
            return None
        # A server notices changed files by itself. But it starts the MCP servers that they name
        # once for each directory, so conversations there would see each other's state in those.
        found = await look_at_directory(options)
        return None if found.names_mcp_servers else ()

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[OpenCodeServer]:
        from .process import open_server

        return open_server(PROGRAM, options)
