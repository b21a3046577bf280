"""A tool call, put together from the agent's partial reports of it."""

from __future__ import annotations

import shlex
from typing import Any

from orca_trio.adapter import count, dig, listed, text_of


class Call:
    """Each report holds only the fields that have changed."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}
        self._first_title = ""

    def update(self, report: dict[str, Any]) -> None:
        """Take a `tool_call`, a `tool_call_update`, or the call in a permission request."""
        self._fields |= {name: value for name, value in report.items() if value is not None}
        self._first_title = self._first_title or text_of(report.get("title"))

    @property
    def name(self) -> str:
        """Calls have titles and no names. The first title is nearest: later ones tell progress."""
        return self._first_title or text_of(self._fields.get("kind")) or "tool"

    @property
    def input(self) -> dict[str, Any]:
        """The arguments, with a shell command as a string under `command`."""
        raw = self._fields.get("rawInput")
        arguments = dict(raw) if isinstance(raw, dict) else {}
        if self._fields.get("kind") == "execute":
            command = arguments.get("command") or text_of(self._fields.get("title"))
            is_argv = isinstance(command, list)
            arguments["command"] = shlex.join(map(str, command)) if is_argv else command
        return arguments

    @property
    def over(self) -> bool:
        """Whether it has its result."""
        return self._fields.get("status") in ("completed", "failed")

    @property
    def failed(self) -> bool:
        """OpenCode calls a command completed whatever its exit code."""
        exit_code = dig(self._fields, "rawOutput", "metadata", "exit")
        return self._fields.get("status") == "failed" or count(exit_code) > 0

    @property
    def output(self) -> str:
        """Its text for the user, else its raw result if that is text."""
        blocks = [dig(item, "content") for item in listed(self._fields.get("content"))]
        raw = self._fields.get("rawOutput")
        return text_of(blocks) or text_of(raw) or text_of(dig(raw, "output"))
