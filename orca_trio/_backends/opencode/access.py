"""Which tools a turn may use.

A prompt's `tools` replace its session's permission rules, which outrank all configuration.
Restrictions are written as denials alone, because subagents inherit nothing else, and because
an allowance would override the user's own denials.
"""

from __future__ import annotations

import re

from ..._conversation.options import RunOptions
from ..._values.errors import BackendFailed
from ..._wire.decoding import dig
from .api import TAG
from .instances import Instance
from .sessions import Session
from .tools import SERVER_NAME, visibility

HARMLESS_TOOLS = frozenset(
    {"read", "glob", "grep", "list", "lsp", "webfetch", "websearch", "skill"}
    | {"task", "todowrite", "question", "invalid"}
)
"""These neither run a command nor edit a file. `invalid` stands in for a call that is wrong."""

_WRITING = ("bash", "edit")


async def tool_switches(
    instance: Instance, session: Session, options: RunOptions, tool_server: str | None
) -> dict[str, bool]:
    """The `tools` of a prompt. They are never empty, which would leave the old rules standing."""
    denied = [] if options.questions else ["question"]
    if options.access == "read-only":
        denied += [*_WRITING, *await _all_but_harmless(instance)]
        denied += ["task"] if _may_have_writing_subagents(session) else []
    return {**dict.fromkeys(denied, False), **visibility(tool_server)}


async def _all_but_harmless(instance: Instance) -> list[str]:
    tools = await instance.setting("/experimental/tool/ids")
    servers = await instance.setting("/mcp")
    if not isinstance(tools, list) or not isinstance(servers, dict):
        raise BackendFailed(TAG, "opencode did not list the tools to turn off", "protocol")
    theirs = (name for name in servers if not SERVER_NAME.fullmatch(name))
    return [
        *(name for name in map(str, tools) if name not in HARMLESS_TOOLS),
        *(re.sub(r"[^A-Za-z0-9_-]", "?", name) + "_*" for name in theirs),
    ]


def _may_have_writing_subagents(session: Session) -> bool:
    # The agent can wake an earlier subagent, and that one keeps the rules that it began with.
    if session.earlier_rules is None:
        return False
    rules = session.earlier_rules
    denied = [dig(rule, "permission") for rule in rules if dig(rule, "action") == "deny"]
    return "task" in denied or not all(name in denied for name in _WRITING)
