"""What an ACP agent is given, so that those which we know neither do harm nor hang.

`command` may be any wrapper, so there is no telling which agent it starts: all of them get these.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping

from ...adapter import RunOptions, ToolServer
from .dialects import COPILOT_EVENTS

CAPABILITIES = {
    "elicitation": {"form": {}},
    "session": {"notices": {}, "compaction": {}},
    "_meta": {"github.com/copilot": {"events": COPILOT_EVENTS}},
}
"""What we offer an agent. That is no files and no terminal: it uses its own."""

# A finished background job or a schedule would wake the agent after the run has its outcome.
_NO_LATE_WORK = dict.fromkeys(
    ("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "CLAUDE_CODE_DISABLE_CRON", "QWEN_CODE_DISABLE_CRON"),
    "1",
)
_PASSWORD = "OPENCODE_SERVER_PASSWORD"
_PERMISSIONS = "OPENCODE_PERMISSION"
_LOOKS_LIKE_A_COMMAND = re.compile(r"[\s\ufeff]*[/$]")


def environment(options: RunOptions) -> dict[str, str]:
    """What to lay over the run's environment."""
    # `opencode acp` also listens on a TCP port, where any local user could run commands.
    password = options.environ.get(_PASSWORD) or secrets.token_urlsafe(24)
    trust = {"GEMINI_CLI_TRUST_WORKSPACE": "true"} if options.trust_project else {}
    tools = _for_tools(options.environ) if options.tools or options.mcp_servers else {}
    subagents = _without_subagents(options.environ)
    return {_PASSWORD: password, **_NO_LATE_WORK, **trust, **tools, **subagents}


def as_text(prompt: str) -> str:
    """The prompt in a form that no agent takes for a command of its own."""
    # The protocol has no escape, and agents trim ordinary spaces before they look.
    return f"\N{ZERO WIDTH SPACE}{prompt}" if _LOOKS_LIKE_A_COMMAND.match(prompt) else prompt


def _for_tools(environ: Mapping[str, str]) -> dict[str, str]:
    # Qwen Code would otherwise begin the first turn before it has fetched them.
    return {"QWEN_CODE_LEGACY_MCP_BLOCKING": "1", **ToolServer.past_any_proxy(environ)}


def _without_subagents(environ: Mapping[str, str]) -> dict[str, str]:
    # OpenCode never forwards a subagent's permission request, and waits for the answer for ever.
    try:
        rules = json.loads(environ.get(_PERMISSIONS) or "{}")
    except ValueError:
        return {}
    if not isinstance(rules, dict) or "task" in rules:
        return {}
    return {_PERMISSIONS: json.dumps({**rules, "task": "deny"})}  # the last match wins
