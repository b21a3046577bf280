"""A tool call, put together from reports that each hold only the fields that have changed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Set
from typing import Any

from ...adapter import CallFacts, ToolKind, count, dig, listed, mapping, string, text_of
from .dialects import content_text, parent_of

SERVER_NAME = "orca"
"""The MCP server that has the run's Python tools."""

_KINDS: Mapping[str, ToolKind] = {
    "execute": "shell",
    **dict.fromkeys(("edit", "delete", "move"), "edit"),
    **dict.fromkeys(("read", "search"), "read"),
    "fetch": "web",
}
_SUBAGENT_TOOLS = ("agent", "task", "invoke_agent")
_PATH_ARGUMENTS = ("path", "file_path", "filePath", "filepath")


def _prefix_of(server: str) -> re.Pattern[str]:
    """What agents put before the name of that MCP server's tools."""
    return re.compile(rf"mcp__{server}__|(?:mcp_)?{server}(?:__|[-_])")


class AcpCall:
    """What is known so far of one call."""

    def __init__(self, python_tools: Set[str], servers: Collection[str] = ()) -> None:
        self.is_announced = False
        """Whether its `ToolCall` has been emitted."""
        self.parent_id: str | None = None
        self._python_tools = python_tools
        self._servers = servers
        self._fields: dict[str, Any] = {}
        self._first_title = ""

    def update(self, report: dict[str, Any]) -> None:
        """Take a `tool_call`, a `tool_call_update`, or the call in a permission request."""
        changes = {name: value for name, value in report.items() if value is not None}
        if changes.get("kind") == "other" and "kind" in self._fields:
            del changes["kind"]  # OpenCode says so when it asks about a path outside `cwd`
        if "content" not in changes and isinstance(changes.get("rawOutput"), str):
            changes["content"] = []  # what came earlier only described the call
        self._fields |= changes
        self._first_title = self._first_title or string(report.get("title"))
        self.parent_id = self.parent_id or parent_of(report)

    @property
    def id(self) -> str | None:
        """The agent's id for it."""
        return string(self._fields.get("toolCallId")) or None

    @property
    def name(self) -> str:
        """Without a name, the first title is nearest: later ones tell of progress."""
        return self._python_tool or self._agents_name

    @property
    def has_arguments(self) -> bool:
        """Whether they have been reported. Gemini CLI never does that."""
        return "rawInput" in self._fields

    @property
    def input(self) -> dict[str, Any]:
        """The arguments, with a shell command as a string under `command`."""
        arguments = dict(mapping(self._fields.get("rawInput")))
        if self.kind == "shell":
            command = arguments.get("command") or string(self._fields.get("title"))
            is_argv = isinstance(command, list)
            arguments["command"] = shlex.join(map(str, command)) if is_argv else command
        elif not self.has_arguments:
            # The first diff, or else the first location, says the most about what it will do.
            place = mapping(next((each for each in self._places if dig(each, "path")), None))
            arguments = {key: place[key] for key in ("path", "oldText", "newText") if key in place}
        return arguments

    @property
    def kind(self) -> ToolKind:
        """By the protocol's kind, and by the name where that says nothing."""
        if known := _KINDS.get(string(self._fields.get("kind"))):
            return known
        if self._python_tool:
            return "python"
        if self.name.lower() in _SUBAGENT_TOOLS:
            return "agent"
        is_mcp = self.name.startswith("mcp_") or dig(self._fields, "_meta", "provenance") == "mcp"
        return "mcp" if is_mcp or self.callers_server else "other"

    @property
    def callers_server(self) -> str | None:
        """Which of the run's `mcp_servers` has the tool, by the agent's word or by its name."""
        marks = mapping(self._fields.get("_meta"))
        if string(self._fields.get("kind")) in _KINDS or marks.get("provenance") == "builtin":
            return None
        if named := string(marks.get("serverId")):
            return named if named in self._servers else None
        name = self._agents_name
        return next((each for each in self._servers if _prefix_of(each).match(name)), None)

    @property
    def facts(self) -> CallFacts:
        """What it does, by the agent's own account."""
        if self.kind == "shell":
            return CallFacts("shell", command=text_of(self.input["command"]))
        if self.kind not in ("read", "edit"):
            return CallFacts(self.kind)
        # Each agent names the files in some of these places, and none in all.
        paths = [dig(place, "path") for place in self._places]
        paths += [dig(self._fields, "rawInput", name) for name in _PATH_ARGUMENTS]
        return CallFacts(self.kind, paths=list(dict.fromkeys(filter(None, map(string, paths)))))

    @property
    def switches_mode(self) -> bool:
        """Whether it would change what the agent may do without asking."""
        return self._fields.get("kind") == "switch_mode"

    def is_question(self, ways_to_allow: int) -> bool:
        """Whether its permission request is really a question, with an option for each answer."""
        if dig(self._fields, "_meta", "qwenInteractionKind") == "user_question":
            return True
        is_plain = self._fields.get("kind") in (None, "think", "other")
        return ways_to_allow > 1 and is_plain and "name" not in self._fields

    @property
    def over(self) -> bool:
        """Whether it has its result."""
        return self._fields.get("status") in ("completed", "failed")

    @property
    def failed(self) -> bool:
        """OpenCode and Copilot CLI call a command completed whatever its exit code."""
        raw = self._fields.get("rawOutput")
        exit_codes = [dig(part, "exitCode") for part in listed(dig(raw, "contents"))]
        exit_codes.append(dig(raw, "metadata", "exit"))
        return self._fields.get("status") == "failed" or any(map(count, exit_codes))

    @property
    def output(self) -> str:
        """Its text for the user, else its raw result if that is text."""
        raw = self._fields.get("rawOutput")
        texts = [content_text(self._fields), raw]
        texts += [dig(raw, name) for name in ("output", "content", "message")]
        return next(filter(None, map(text_of, texts)), "")

    @property
    def _agents_name(self) -> str:
        name, kind = string(self._fields.get("name")), string(self._fields.get("kind"))
        return name or self._first_title or kind or "tool"

    @property
    def _python_tool(self) -> str | None:
        # A command's title is the model's own text, and must not pass for a tool of ours.
        if string(self._fields.get("kind")) in _KINDS:
            return None
        prefix = _prefix_of(SERVER_NAME).match(self._agents_name)
        name = prefix and self._agents_name[prefix.end() :]
        return name if name in self._python_tools else None

    @property
    def _places(self) -> list[Any]:
        return [*listed(self._fields.get("content")), *listed(self._fields.get("locations"))]
