"""The real Claude backend, pointed at a process that follows a script and misbehaves on request."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, Unpack

import attrs
import msgspec

from .._backends.claude import ClaudeBackend
from .._conversation.options import Options
from .._values.shapes import encode_json
from ._fake_claude_process import SCRIPT_MARK
from ._steps import Answer, Delay, HttpError, Say, Shell, Stall, Step, Think, WriteFile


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


Act: TypeAlias = Step | Delay | Fault

_ACTS: Mapping[type, str] = {
    Answer: "answer",
    Delay: "delay",
    HttpError: "http_error",
    Say: "say",
    Shell: "shell",
    Stall: "stall",
    Think: "think",
    WriteFile: "write_file",
}


class FakeClaude(ClaudeBackend):
    """`claude()`, with a small Python process in place of the CLI. It needs no Node and no model.

    `steps` serve every prompt that has no script of its own. `at_launch` are acted out before the
    process reads anything.
    """

    tag = "scripted"

    def __init__(
        self, *steps: Act, at_launch: Sequence[Act] = (), **options: Unpack[Options]
    ) -> None:
        options["command"] = self.command(*steps, at_launch=at_launch)
        super().__init__(**options)

    @staticmethod
    def command(*steps: Act, at_launch: Sequence[Act] = ()) -> list[str]:
        """The argv prefix, for `command=`."""
        program = Path(__file__).with_name("_fake_claude_process.py")
        return [sys.executable, "-I", "-S", str(program), _script(at_launch), _script(steps)]

    @staticmethod
    def prompt(*steps: Act, text: str = "do the task") -> str:
        """A prompt that carries its own script."""
        return f"{text}{SCRIPT_MARK}{_script(steps)}"


def _script(steps: Iterable[Act]) -> str:
    return encode_json([_act(step) for step in steps]).decode()


def _act(step: Act) -> tuple[str, Any]:
    if isinstance(step, Fault):
        return step._act, dict(step._arguments)
    if type(step) not in _ACTS:
        raise TypeError(f"FakeClaude cannot act out {type(step).__name__}")
    return _ACTS[type(step)], msgspec.Raw(encode_json(attrs.asdict(step, recurse=False)))
