"""Claude's tools: what each does, and which files a call of one touches."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ..._wire.mcp import SERVER_NAME
from ...adapter import CallFacts, ToolKind, string

PYTHON_TOOL_PREFIX = f"mcp__{SERVER_NAME}__"
QUESTION_TOOL = "AskUserQuestion"
ANSWER_TOOL = "StructuredOutput"
PLAN_TOOL = "ExitPlanMode"
SEARCH_TOOLS = ("Glob", "Grep")

TOOL_KINDS: Mapping[str, ToolKind] = {
    **dict.fromkeys(("Bash", "PowerShell"), "shell"),
    **dict.fromkeys(("Edit", "MultiEdit", "Write", "NotebookEdit"), "edit"),
    **dict.fromkeys(("Read", *SEARCH_TOOLS, "LSP"), "read"),
    **dict.fromkeys(("WebFetch", "WebSearch", "Artifact", "RemoteTrigger"), "web"),
    **dict.fromkeys(("Agent", "Task"), "agent"),
    **dict.fromkeys(("ListMcpResourcesTool", "ReadMcpResourceTool"), "mcp"),
}
BOOKKEEPING_TOOLS = frozenset(
    {
        *(QUESTION_TOOL, ANSWER_TOOL, PLAN_TOOL, "ToolSearch", "ReportFindings"),
        *("TodoWrite", "TaskCreate", "TaskGet", "TaskUpdate", "TaskList"),
    }
)
"""These touch nothing outside the conversation."""

_PATH_ARGUMENTS = ("file_path", "notebook_path", "filePath")
_WILDCARD = re.compile(r"[*?\[{]")


def describe_call(name: str, input: Mapping[str, Any], home: str) -> CallFacts:
    """What a call does. `name` is Claude's own, so a Python tool's still has its prefix."""
    if name.startswith("mcp__"):
        return CallFacts("python" if name.startswith(PYTHON_TOOL_PREFIX) else "mcp")
    kind = TOOL_KINDS.get(name, "other")
    if kind == "shell":
        return CallFacts(kind, string(input.get("command")))
    if name in SEARCH_TOOLS:
        return CallFacts(kind, paths=[_searched_folder(name, input, home)])
    given = (string(input.get(argument)) for argument in _PATH_ARGUMENTS)
    return CallFacts(kind, paths=[_expanded(path, home) for path in given if path])


def with_absolute_path(name: str, input: dict[str, Any], folder: str, home: str) -> dict[str, Any]:
    """A search's input with its folder spelled out, as Claude does for its other tools.

    Args:
        name: The tool's.
        input: As a hook is given it.
        folder: Where relative paths start, which follows the shell's `cd`.
        home: What `~` stands for.
    """
    if name not in SEARCH_TOOLS:
        return input
    path = os.path.join(folder, _expanded(string(input.get("path")), home))
    return {**input, "path": os.path.normpath(path)}


def _searched_folder(name: str, input: Mapping[str, Any], home: str) -> str:
    if name == "Glob" and os.path.isabs(pattern := string(input.get("pattern"))):
        fixed, *varying = _WILDCARD.split(pattern, maxsplit=1)
        return os.path.dirname(fixed) if varying else fixed
    return _expanded(string(input.get("path")), home) or "."


def _expanded(path: str, home: str) -> str:
    """Claude trims a path, as JavaScript does, composes its accents, and knows `~`."""
    path = unicodedata.normalize("NFC", re.sub(r"^[\s\ufeff]+|[\s\ufeff]+$", "", path))
    return home + path[1:] if path == "~" or path.startswith("~/") else path
