"""The real Claude backend, pointed at a process that follows a script and misbehaves on request."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias, Unpack

import attrs
import msgspec
import trio

from .._backends.claude import ClaudeBackend
from .._backends.claude.process import ClaudeProcess
from .._conversation.options import Options, RunOptions
from .._values.errors import UnsupportedFeature
from .._values.shapes import encode_json
from ._fake_claude_process import SCRIPT_MARK
from ._steps import Answer, Delay, HttpError, Say, Shell, Stall, Step, Think, WriteFile

Act: TypeAlias = "Step | Delay | Fault"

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

# The module is imported from its folder, which may be inside a zip, and without its package.
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "import _fake_claude_process as fake; fake.main(*sys.argv[2:])"
)


@attrs.frozen
class Fault:
    """A step that makes the process behind `FakeClaude` misbehave. Make one with a class method.

    Example:
        crashes = FakeClaude(Say("Half an ans"), Fault.exit(1))
        will_not_stop = FakeClaude(Fault.ignore("interrupt", "eof", "sigterm"), Stall())
    """

    _act: str
    _arguments: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def write(
        cls, data: bytes | Mapping[str, Any], *, repeat: int = 1, stderr: bool = False
    ) -> Fault:
        """Write something that the real CLI would not.

        Args:
            data: Bytes are written as they are, with no newline added. A mapping becomes a line
                of JSON.
            repeat: How many times to write it.
            stderr: Whether it goes to stderr instead of stdout.
        """
        raw = data if isinstance(data, bytes) else msgspec.json.encode(data) + b"\n"
        return cls("write", {"data": raw.decode("latin-1"), "repeat": repeat, "stderr": stderr})

    @classmethod
    def result(cls, **fields: Any) -> Fault:
        """Send the turn's result now. Later steps still happen, and ask nobody for approval.

        Args:
            **fields: Laid over those of Claude's `result` message, as in `is_error=True`.
        """
        return cls("result", fields)

    @classmethod
    def request(cls, **request: Any) -> Fault:
        """Send a control request, wait until it is answered, and say the answer as JSON.

        Args:
            **request: Its fields, as in `subtype="can_use_tool", tool_name="Bash", input={}`.
        """
        return cls("request", request)

    @classmethod
    def heartbeats(cls, gap: float = 0.01) -> Fault:
        """Send signs of life `gap` seconds apart, and nothing else, until interrupted."""
        return cls("heartbeats", {"gap": gap})

    @classmethod
    def spawn(cls, command: str) -> Fault:
        """Start a shell command that inherits the agent's stdout, and do not wait for it."""
        return cls("spawn", {"command": command})

    @classmethod
    def ignore(cls, *what: Literal["interrupt", "eof", "sigterm"]) -> Fault:
        """From here on, pay no attention to these ways of being asked to stop.

        Args:
            *what: `"interrupt"` is the protocol's request, `"eof"` the end of stdin, and
                `"sigterm"` the signal.
        """
        return cls("ignore", {"what": what})

    @classmethod
    def complete_on_interrupt(cls) -> Fault:
        """From here on, answer an interrupt with an ordinary success."""
        return cls("complete_on_interrupt")

    @classmethod
    def exit(cls, code: int = 0) -> Fault:
        """Exit at once with this code, and send no result."""
        return cls("exit", {"code": code})


class FakeClaude(ClaudeBackend):
    """`claude()`, with a small Python process in place of the CLI. It needs no Node and no model.

    All but the process is real: the pipes, the protocol, the translator and the sweep. So this is
    the stand-in for testing what a crash, junk output or a child that lingers does to a program.

    `Shell` and `WriteFile` really run. Like Claude, it asks an `on_approval` handler before each,
    and they are held to `access` and `sandbox`. Unlike Claude, on a host that cannot confine them
    it runs as with `sandbox=False`, unless it was given a `Sandbox`, so that tests pass anywhere.

    A message from `Conversation.send` is taken between a tool and the next response, or else gets a
    follow-up turn. If `prompt` gave it a script, that replaces what was left to do. `mcp_servers`
    are accepted, and never started.

    Each response costs $0.001. The price comes with the turn's result, so a crash leaves none.

    Args:
        *steps: What it does for every prompt that has no script of its own: `Say`, `Think`,
            `Answer`, `Shell`, `WriteFile`, `HttpError`, `Stall`, `Delay` or a `Fault`.
        at_launch: Steps that it acts out before it reads anything.
        **options: `Options`, as for `claude()`, but not `command`.

    Raises:
        TypeError: For any other step, and for `command`.

    Example:
        outcome = await FakeClaude(Say("Fix the"), Fault.exit(1)).run("Fix the parser.")
        assert outcome.error.kind == "crashed"
    """

    tag = "scripted"

    def __init__(
        self, *steps: Act, at_launch: Sequence[Act] = (), **options: Unpack[Options]
    ) -> None:
        if options.get("command") is not None:
            raise TypeError("FakeClaude runs its own process, so it takes no command")
        options["command"] = self.command(*steps, at_launch=at_launch)
        super().__init__(**options)

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def connect(self, options: RunOptions) -> AsyncIterator[ClaudeProcess]:
        """Start the process, without a sandbox if none was asked for and none can be had."""
        async with AsyncExitStack() as stack:
            try:
                process = await stack.enter_async_context(super().connect(options))
            except UnsupportedFeature as error:
                if error.feature != "sandbox" or options.sandbox is not None:
                    raise
                unconfined = super().connect(attrs.evolve(options, sandbox=False))
                process = await stack.enter_async_context(unconfined)
            yield process

    @staticmethod
    def command(*steps: Act, at_launch: Sequence[Act] = ()) -> list[str]:
        """The command line of the process, for `claude(command=...)` or a script on `PATH`.

        The arguments are those of `FakeClaude`.
        """
        python = [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parent)]
        return [*python, _script(at_launch), _script(steps)]

    @staticmethod
    def prompt(*steps: Act, text: str = "do the task") -> str:
        """A prompt that starts with `text`, and for which any `FakeClaude` acts out `steps`."""
        return f"{text}{SCRIPT_MARK}{_script(steps)}"


def _script(steps: Iterable[Act]) -> str:
    return encode_json([_act(step) for step in steps]).decode()


def _act(step: Act) -> tuple[str, Any]:
    if isinstance(step, Fault):
        return step._act, dict(step._arguments)
    if type(step) not in _ACTS:
        raise TypeError(f"FakeClaude cannot act out {type(step).__name__}")
    return _ACTS[type(step)], msgspec.Raw(encode_json(attrs.asdict(step, recurse=False)))
