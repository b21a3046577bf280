"""Any agent that speaks version 1 of the Agent Client Protocol on stdio."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import Unpack

from ...adapter import (
    PROCESS_OPTIONS,
    Backend,
    Options,
    Program,
    RunOptions,
    Timeouts,
    TranslatingBackend,
    all_but,
)
from .process import AcpProcess
from .translator import AcpTranslator

__all__ = ["acp"]


class AcpBackend(TranslatingBackend):
    """One process serves one conversation at a time."""

    tag = "acp"
    translator = AcpTranslator
    supports = PROCESS_OPTIONS | {
        *("model", "effort", "images", "resume", "fork", "system_prompt", "tools"),
        *("access", "on_approval", "on_question", "trust_project", "mcp_servers"),
    }
    # A model is set for each session too, but an agent may keep the last choice as its default.
    fixed_at_launch = all_but(
        *("images", "schema", "limits", "resume", "fork"),
        *("access", "on_approval", "on_question"),
    )

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[AcpProcess]:
        return AcpProcess(Program(self.tag, self.tag), options).connected()


def acp(**options: Unpack[Options]) -> Backend:
    """Make a backend for any agent that speaks the Agent Client Protocol, version 1, on stdio.

    It is tested with Gemini CLI, Copilot CLI, Qwen Code and OpenCode. Nothing is started until a
    run is. The protocol cannot carry `access="read-only"` or `Limits.requests`, so a run with one
    fails as `UnsupportedFeature`. So does one with `system_prompt`, `tools`, `mcp_servers`,
    `images`, `resume`, `fork`, `model` or `effort`, if this agent does not offer that. A run cannot
    be steered, so `send` gives `Err(UnsupportedFeature)`.

    The agent is not confined, and a run with a `Sandbox` is refused. The agent also chooses which
    of the project's settings it loads, and what it asks about, so `on_approval` may not see every
    command. Without `on_approval`, it is allowed to read and edit within `cwd`, and a command that
    it asks about is refused unless `access="full"`.

    An agent shows nothing while its model reasons in silence, so the default for `timeouts` is
    `Timeouts(idle=900)`.

    Args:
        **options: Defaults for every run, as listed in `Options`. `command` is required.

    Raises:
        TypeError: Without `command`, for an unknown option, or for a value of the wrong type.

    Example:
        outcome = await acp(command=["gemini", "--acp"]).run("Fix the failing test.")
    """
    if options.get("command") is None:
        raise TypeError('acp() needs the agent to start, such as command=["opencode", "acp"]')
    if options.get("timeouts") is None:
        options["timeouts"] = Timeouts(idle=900)
    return AcpBackend(**options)
