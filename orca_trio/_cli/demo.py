"""`orca-trio demo`. Every claim that it prints is checked here, not taken from the agent."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import psutil
import trio

from .._backends.selection import BACKENDS, PROGRAMS
from .._conversation.backend import Backend
from .._conversation.conversation import Conversation
from .._conversation.options import Timeouts
from .._display import show_progress
from .._display.text import BAD, GOOD, WARNING, harmless
from .._sandbox import host
from .._tasks import in_thread
from .._values.errors import BackendFailed, Err, Ok
from .._values.outcomes import Cancelled, Failed, Success
from .._workspace import command
from ..testing._fake_claude import FakeClaude
from ..testing._model import ScriptedModel
from ..testing._steps import Say, Shell, Stall, Step
from .output import show, tell

_CODE = "def add(a, b):\n    return a - b\n"
_TEST = 'from calc import add\n\nassert add(2, 3) == 5, f"add(2, 3) gave {add(2, 3)}"\n'
# -B, as the fix may keep the file's size and its second, and so leave cached bytecode valid.
_RUN_TEST = (sys.executable, "-E", "-B", "test_calc.py")
_LONG_COMMAND = ["sleep", "600"]
_PATIENCE = Timeouts(total=120)
_IDLE_SECONDS = 1


async def demo(name: str | None) -> int:
    """0 only if every claim that it prints was seen to hold."""
    if name is not None and shutil.which(PROGRAMS[name].executable) is None:
        await tell(f"orca-trio: {name} is not installed; run `{PROGRAMS[name].install_command}`")
        return 1
    async with _bundled_agent() if name is None else _real_cli(name) as agent:
        await show(f"{agent.introduction}\nThe processes, the files and the test are real.")
        if lack := host.mechanism().lack:
            await show(WARNING, f" The scripted commands run with no sandbox: {lack}.")
        try:
            for number, (title, scene) in enumerate(SCENES.items(), 1):
                await show("\n", (f"{number}. {title}", "bold"))
                await scene(agent)
        except NotAsShown as surprise:
            await show(BAD, f" {harmless(str(surprise))}")
            return 1
    await show('\nAll as shown. Next: `orca-trio doctor`, then `orca-trio run "your task"`.')
    return 0


@asynccontextmanager
async def _bundled_agent() -> AsyncIterator[DemoAgent]:
    with tempfile.TemporaryDirectory(prefix="orca-trio-demo-") as folder:
        yield DemoAgent(
            "The agent here is scripted: no model is called, and no account is needed.",
            Path(folder),
            lambda task, steps: (FakeClaude(*steps, cwd=folder, sandbox=_sandbox()), task),
        )


@asynccontextmanager
async def _real_cli(name: str) -> AsyncIterator[DemoAgent]:
    async with ScriptedModel() as model:
        backend = BACKENDS[name](**model.options, sandbox=_sandbox())
        yield DemoAgent(
            f"This is the real {name} CLI, on a scripted local model: no account is needed.",
            model.workdir,
            lambda task, steps: (backend, model.prompt(*steps, text=task)),
        )


def _sandbox() -> bool | None:
    """The default, or none where the host cannot confine: the commands are the demo's own."""
    return False if host.mechanism().lack else None


class NotAsShown(Exception):
    """Something that the demo was about to claim did not hold."""


@attrs.frozen
class DemoAgent:
    """The agent of a demo, and where it works."""

    introduction: str
    folder: Path
    scripted: Callable[[str, Sequence[Step]], tuple[Backend, str]]
    """From a task and the steps to take, the backend and the prompt that will take them."""


async def _fix_a_test(agent: DemoAgent) -> None:
    test = trio.Path(agent.folder, "test_calc.py")
    await test.write_text(_TEST)
    await test.with_name("calc.py").write_text(_CODE)
    before = await command().run(_RUN_TEST, cwd=agent.folder)
    fails = isinstance(before, Err) and "add(2, 3) gave -1" in before.err_value.stderr
    await _claim("before: the test fails, as add(2, 3) gives -1", fails, before)

    fix, check = Shell("sed -i.bak 's/a - b/a + b/' calc.py"), Shell(shlex.join(_RUN_TEST))
    steps: list[Step] = [Shell("cat calc.py"), fix, check, Say("add() subtracted. Now it adds.")]
    backend, prompt = agent.scripted("Fix the failing test.", steps)
    async with show_progress():
        outcome = await backend.run(prompt, timeouts=_PATIENCE)
    await _claim("the outcome is Success", isinstance(outcome, Success), outcome)

    after = await command().run(_RUN_TEST, cwd=agent.folder)
    passes = isinstance(after, Ok) and await test.read_text() == _TEST
    await _claim("after: the same test, run again without the agent, passes", passes, after)


async def _cancel_a_command(agent: DemoAgent) -> None:
    backend, prompt = agent.scripted("Run the slow job.", [Shell(shlex.join(_LONG_COMMAND))])
    async with show_progress(), backend.autonomous(prompt, timeouts=_PATIENCE) as conversation:
        running = await _wait_for_long_command(conversation)
        began = trio.current_time()
        with suppress(Exception):  # a cleanup that fails is in the outcome too
            await conversation.cancel("changed my mind")
        seconds = trio.current_time() - began
    outcome, signal = conversation.outcome, conversation.signal
    cancelled = outcome == Cancelled("changed my mind")
    await _claim(f"the outcome is Cancelled, {seconds:.2f} s after cancel()", cancelled, outcome)
    await _claim(
        f"signal.aborted is True, with the reason {signal.reason!r}", signal.aborted, signal
    )
    alive = [process for process in running if _command_line(process)]
    await _claim("the agent's `sleep 600` was running, and is gone", not alive, alive)


async def _time_out(agent: DemoAgent) -> None:
    backend, prompt = agent.scripted("Think it over.", [Stall("Let me see")])
    timeouts = attrs.evolve(_PATIENCE, idle=_IDLE_SECONDS)
    async with show_progress(), backend.autonomous(prompt, timeouts=timeouts) as conversation:
        outcome = await conversation.await_result()
    error = outcome.error if isinstance(outcome, Failed) else None
    timed_out = isinstance(error, BackendFailed) and error.kind == "timeout"
    await _claim("the outcome is Failed, with the kind 'timeout'", timed_out, outcome)
    signal = conversation.signal
    await _claim("signal.aborted is False: nobody cancelled", not signal.aborted, signal)


SCENES: Mapping[str, Callable[[DemoAgent], Awaitable[None]]] = {
    "Fix a failing test": _fix_a_test,
    "Cancel in the middle of a command": _cancel_a_command,
    f"Time out after {_IDLE_SECONDS} s of silence": _time_out,
}


async def _claim(claim: str, holds: bool, seen: object) -> None:
    if not holds:
        raise NotAsShown(f"expected: {claim}\n  but saw: {seen!r}")
    await show(GOOD, f" {claim}")


async def _wait_for_long_command(conversation: Conversation[Any]) -> list[psutil.Process]:
    while conversation.outcome is None:
        if running := await in_thread(_long_commands):
            return running
        await trio.sleep(0.05)
    raise NotAsShown(f"expected a command to cancel\n  but saw: {conversation.outcome!r}")


def _long_commands() -> list[psutil.Process]:
    descendants = psutil.Process().children(recursive=True)
    # The end of it, as some systems put an interpreter or a multi-call binary first.
    return [each for each in descendants if _command_line(each)[-2:] == _LONG_COMMAND]


def _command_line(process: psutil.Process) -> list[str]:
    """Empty once the process has ended."""
    try:
        return process.cmdline() if process.is_running() else []
    except psutil.Error:
        return []
