"""OpenCode, through the HTTP server of `opencode serve`."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Unpack

from ..._conversation.backend import Backend
from ..._conversation.link import Link
from ..._conversation.options import Options, RunOptions
from ..._conversation.turn import Turn
from ..._values.errors import AnyError, Result
from ..._values.outcomes import Reply
from ...adapter import Program, TranslatingBackend
from .translator import OpenCodeTranslator

# The client is imported on first use, so that other backends do not pay to load h11.
if TYPE_CHECKING:
    from .process import OpenCodeServer

__all__ = ["opencode"]

PROGRAM = Program("opencode", "opencode", package="opencode-ai", tested_version="1.19.5")


class OpenCodeBackend(TranslatingBackend):
    """One server holds any number of conversations, in any number of directories."""

    tag = PROGRAM.tag
    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "tools", "on_approval", "on_question"),
        }
    )
    reports_cost = True
    translator = OpenCodeTranslator
    fixed_at_launch = frozenset(
        {"env", "inherit_env", "command", "extra_args", "keep_daemons", "limits", "approvals"}
    )
    shares_transport = True

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[OpenCodeServer]:
        from .process import open_server

        return open_server(PROGRAM, options)

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        from .instances import Outdated

        server: OpenCodeServer = turn.transport
        while True:
            try:
                return await server.drive(turn)
            except Outdated:  # reloading the configuration would abort the server's other turns
                private = Link(self, turn.options, turn.nursery)
                turn.on_cleanup(private.close)
                await private.wait_until_ready()
                server = private.transport


def opencode(**options: Unpack[Options]) -> Backend:
    """OpenCode. `model` is `provider/model`, and `effort` is one of that model's variants."""
    return OpenCodeBackend(**options)
