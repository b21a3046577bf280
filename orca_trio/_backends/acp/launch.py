"""What an ACP agent is given, so that those which we know neither do harm nor hang.

`command` may be any wrapper, so there is no telling which agent it starts: all of them get these.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping

from ...adapter import ToolKind

TOOL_KINDS: Mapping[str, ToolKind] = {
    "execute": "shell",
    **dict.fromkeys(("edit", "delete", "move"), "edit"),
    **dict.fromkeys(("read", "search"), "read"),
    "fetch": "web",
}
"""By the protocol's own kinds, since its calls have no names."""

_PASSWORD = "OPENCODE_SERVER_PASSWORD"
_PERMISSIONS = "OPENCODE_PERMISSION"
_LOOKS_LIKE_A_COMMAND = re.compile(r"[\s\ufeff]*/")


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """What to lay over the run's environment."""
    # `opencode acp` also listens on a TCP port, where any local user could run commands.
    password = environ.get(_PASSWORD) or secrets.token_urlsafe(24)
    return {_PASSWORD: password, **_without_subagents(environ)}


def as_text(prompt: str) -> str:
    """The prompt in a form that no agent takes for a slash command."""
    # The protocol has no escape, and agents trim ordinary spaces before they look.
    return f"\N{ZERO WIDTH SPACE}{prompt}" if _LOOKS_LIKE_A_COMMAND.match(prompt) else prompt


def _without_subagents(environ: Mapping[str, str]) -> dict[str, str]:
    # OpenCode never forwards a subagent's permission request, and waits for the answer for ever.
    try:
        rules = json.loads(environ.get(_PERMISSIONS) or "{}")
    except ValueError:
        return {}
    if not isinstance(rules, dict) or "task" in rules:
        return {}
    return {_PERMISSIONS: json.dumps({**rules, "task": "deny"})}  # the last match wins
