"""The real Claude backend, pointed at the fake process."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import attrs
import msgspec

from ..._backends.claude import ClaudeBackend
from ..._conversation.options import Options
from ..._values.shapes import encode_json
from .._steps import Answer, Delay, HttpError, Say, Shell, Stall, Step, Think, WriteFile
from .faults import Fault
from .process import SCRIPT_MARK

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
        program = Path(__file__).with_name("process.py")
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
