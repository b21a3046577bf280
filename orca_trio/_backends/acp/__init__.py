"""Any agent that speaks version 1 of the Agent Client Protocol on stdio."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

from ...adapter import Backend, Options, Program, RunOptions, TranslatingBackend
from .process import AcpClient
from .translator import AcpTranslator

__all__ = ["acp"]


class AcpBackend(TranslatingBackend):
    """One process serves one conversation at a time."""

    tag = "acp"
    translator = AcpTranslator
    # Models are set per session, but an agent may keep the last choice as its default.
    fixed_at_launch = frozenset(
        {"cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons", "model", "effort"}
    )
    supports = fixed_at_launch | {"access", "resume", "fork", "images", "on_approval"}

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[AcpClient]:
        return AcpClient(Program(self.tag, self.tag), options).connected()


def acp(**options: Unpack[Options]) -> Backend:
    """The ACP agent that `command` starts: `acp(command=["opencode", "acp"])`."""
    if options.get("command") is None:
        raise TypeError('acp() needs the agent to start, such as command=["opencode", "acp"]')
    return AcpBackend(**options)
