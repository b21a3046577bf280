"""What a call of one of OpenCode's tools would do, going by its name and its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...adapter import CallFacts, ToolKind

# OpenCode puts `invalid` in the place of a call that is wrong.
BOOKKEEPING_TOOLS = ("todowrite", "question", "invalid")
RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")
TOOL_KINDS: Mapping[str, ToolKind] = {
    "bash": "shell",
    **dict.fromkeys(("edit", "write", "apply_patch"), "edit"),
    **dict.fromkeys(("read", "glob", "grep", "list", "lsp", "skill"), "read"),
    **dict.fromkeys(("webfetch", "websearch"), "web"),
    "task": "agent",
    **dict.fromkeys(BOOKKEEPING_TOOLS, "other"),
}

_SEARCH_TOOLS = ("glob", "grep", "list")
# What JavaScript's `trim` removes. Python's `strip` differs, and so would find another file.
_SPACE = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_PATCHED_FILE = re.compile(r"^\*\*\* (?:(?:Add|Delete|Update) File|Move to):(.*)", re.MULTILINE)


def describe_call(name: str, input: Mapping[str, Any], mcp_servers: Sequence[str]) -> CallFacts:
    """The facts of a call. An MCP server's tools have its name before theirs."""
    if (kind := TOOL_KINDS.get(name)) is None:
        is_mcp = name in RESOURCE_TOOLS or name.startswith(tuple(map(_prefix, mcp_servers)))
        return CallFacts("mcp" if is_mcp else "other")
    command = input.get("command") if kind == "shell" else None
    paths = _paths(name, input) if kind in ("read", "edit") else []
    return CallFacts(kind, command if isinstance(command, str) else None, tuple(paths))


def _prefix(mcp_server: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", mcp_server) + "_"


def _paths(name: str, input: Mapping[str, Any]) -> list[str]:
    """OpenCode expands nothing. It drops a `..` with the name before it, even if that is a link.

    The exception is an absolute `filePath`, which goes to the system as it is.
    """
    if name == "apply_patch":
        files = (each.strip(_SPACE) for each in _PATCHED_FILE.findall(str(input.get("patchText"))))
        return [os.path.normpath(file) for file in files if file]
    if name in _SEARCH_TOOLS:
        return [os.path.normpath(path if isinstance(path := input.get("path"), str) else ".")]
    if not isinstance(path := input.get("filePath"), str):
        return []
    return [path if os.path.isabs(path) else os.path.normpath(path)]
