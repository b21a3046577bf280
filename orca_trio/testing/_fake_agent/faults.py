"""Ways in which an agent's process goes wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import msgspec


@attrs.frozen
class Fault:
    """A step for `FakeClaude`. Make one with a class method."""

    _act: str
    _arguments: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def write(
        cls, data: bytes | Mapping[str, Any], *, repeat: int = 1, stderr: bool = False
    ) -> Fault:
        """Write raw bytes, or a message as a line of JSON."""
        raw = data if isinstance(data, bytes) else msgspec.json.encode(data) + b"\n"
        return cls("write", {"data": raw.decode("latin-1"), "repeat": repeat, "stderr": stderr})

    @classmethod
    def result(cls, **fields: Any) -> Fault:
        """Send the turn's result now, with these fields changed. Later steps still happen."""
        return cls("result", fields)

    @classmethod
    def request(cls, **request: Any) -> Fault:
        """Send a control request, block until it is answered, and say the answer."""
        return cls("request", request)

    @classmethod
    def heartbeats(cls, gap: float = 0.01) -> Fault:
        """Send signs of life, and nothing else, until interrupted."""
        return cls("heartbeats", {"gap": gap})

    @classmethod
    def spawn(cls, command: str) -> Fault:
        """Start a shell command that inherits the agent's stdout, and do not wait for it."""
        return cls("spawn", {"command": command})

    @classmethod
    def ignore(cls, *what: Literal["interrupt", "eof", "sigterm"]) -> Fault:
        """From here on, pay no attention to these ways of being asked to stop."""
        return cls("ignore", {"what": what})

    @classmethod
    def complete_on_interrupt(cls) -> Fault:
        """From here on, answer an interrupt with an ordinary success."""
        return cls("complete_on_interrupt")

    @classmethod
    def exit(cls, code: int = 0) -> Fault:
        """Exit at once."""
        return cls("exit", {"code": code})
