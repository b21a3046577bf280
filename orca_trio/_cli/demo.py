"""`orca-trio demo`. Every claim that it prints is checked here, not taken from the agent."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from signal import Signals

import attrs
import psutil
import trio

from .._backends.selection import BACKENDS, PROGRAMS
from .._conversation.backend import Backend
from .._conversation.options import Options, Timeouts
from .._display import show_progress
from .._display.text import BAD, GOOD, WARNING, harmless, one_line
from .._planted.guarding import unwatched
from .._sandbox import host
from .._sandbox.bounds import seems_refused
from .._tasks import in_thread, open_plain_nursery
from .._values.errors import BackendFailed, CommandFailed, Err, Ok, Result
from .._values.events import ToolResult
from .._values.outcomes import Cancelled, Failed, Success
from .._workspace import CommandOutput, command
from ..testing._fake_claude import FakeClaude
from ..testing._model import ScriptedModel
from ..testing._steps import Say, Shell, Stall, Step
from .output import show, tell

_CODE = "def add(a, b):\n    return a - b\n"
_TEST = 'from calc import add\n\nassert add(2, 3) == 5, f"add(2, 3) gave {add(2, 3)}"\n'
# -B, as the fix may keep the file's size and its second, and so leave cached bytecode valid.
_RUN_TEST = (sys.executable, "-E", "-B", "test_calc.py")
_LONG_COMMAND = ["sleep", "600"]
_NOTES = "Not the agent's to change.\n"
_JOB = f"{__package__}.demo_job"
_INHERITED = ("PATH", "LD_LIBRARY_PATH")
_PATIENCE = Timeouts(total=120)
_IDLE_SECONDS = 1


async def demo(name: str | None) -> int:
    """0 only if every claim that it prints was seen to hold."""
    if name is not None and shutil.which(PROGRAMS[name].executable) is None:
        await tell(f"orca-trio: {name} is not installed; run `{PROGRAMS[name].install_command}`")
        return 1
    async with _bundled_agent() if name is None else _real_cli(name) as agent:
        await show(f"{agent.introduction}\nThe processes, the files and the signals are real.")
        if lack := host.mechanism().lack:
            await show(WARNING, f" The scripted commands run with no sandbox: {lack}.")
        try:
            for number, (title, scene) in enumerate(SCENES.items(), 1):
                await show("\n", (f"{number}. {title}", "bold"))
                with unwatched():
                    await scene(agent)
        except NotAsShown as surprise:
            await show(BAD, f" {harmless(str(surprise))}")
            return 1
    await show('\nAll as shown. Next: `orca-trio doctor`, then `orca-trio run "your task"`.')
    return 0


@asynccontextmanager
async def _bundled_agent() -> AsyncIterator[DemoAgent]:
    with tempfile.TemporaryDirectory(prefix="orca-trio-demo-") as root:
        folder, home, temp = (Path(root, name) for name in ("work", "home", "tmp"))
        for each in (folder, home, temp):
            each.mkdir()
        # With a home of its own, nothing is made in the user's, such as a package cache or a job.
        # And the sandbox closes a temp folder that holds a home, so this one is out of bounds.
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env |= {"HOME": str(home), "TMPDIR": str(temp)}
        options = Options(cwd=folder, env=env, inherit_env=False, sandbox=_sandbox())
        yield DemoAgent(
            "The agent here is scripted: no model is called, and no account is needed.",
            folder,
            env,
            lambda task, steps: (FakeClaude(*steps, **options), task),
        )


@asynccontextmanager
async def _real_cli(name: str) -> AsyncIterator[DemoAgent]:
    async with ScriptedModel() as model:
        backend = BACKENDS[name](**model.options, sandbox=_sandbox())
        yield DemoAgent(
            f"This is the real {name} CLI, on a scripted local model: no account is needed.\n"
            "Only the job at the end has the bundled agent in its place.",
            model.workdir,
            {each: model.env[each] for each in ("PATH", "HOME", "TMPDIR")},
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
    env: Mapping[str, str]
    """It names a throwaway home and temp folder, which lie next to `folder`."""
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


async def _write_outside(agent: DemoAgent) -> None:
    if host.mechanism().lack:
        await show(WARNING, " Not shown, as this host has no sandbox that could refuse it.")
        await show("  Here an agent that can write runs only if you pass sandbox=False.")
        return
    notes = trio.Path(agent.env["HOME"], "notes.txt")
    await notes.write_text(_NOTES)
    path = f"../{notes.parent.name}/{notes.name}"
    await show(f"The demo has made {path}, next to the folder that the agent works in.")
    steps: list[Step] = [Shell(f"echo oops > {path}"), Say("I was not allowed to.")]
    backend, prompt = agent.scripted("Overwrite my notes.", steps)
    async with show_progress(), backend.autonomous(prompt, timeouts=_PATIENCE) as conversation:
        results = [each async for each in conversation.events() if isinstance(each, ToolResult)]
    lines = [line for each in results if each.is_error for line in each.output.splitlines()]
    refusal = next(filter(seems_refused, lines), "")
    reason = one_line(refusal.rpartition(": ")[2])
    seen = results or conversation.outcome
    await _claim(f"the command ran, and the system refused its write: {reason}", bool(reason), seen)
    kept = await notes.read_text()
    await _claim(f"{path} is as it was", kept == _NOTES, kept)


async def _cancel_a_command(agent: DemoAgent) -> None:
    backend, prompt = agent.scripted("Run the slow job.", [Shell(shlex.join(_LONG_COMMAND))])
    async with show_progress(), backend.autonomous(prompt, timeouts=_PATIENCE) as conversation:
        running = await _wait_for_long_command(lambda: conversation.outcome)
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


async def _kill_a_job(agent: DemoAgent) -> None:
    ended: list[Result[CommandOutput, object]] = []

    async def run_until_killed() -> None:
        ended.append(await _run_job(agent, shlex.join(_LONG_COMMAND)))

    await show("A job with two stages, plan and build, starts in a process of its own.")
    async with open_plain_nursery() as nursery:
        nursery.start_soon(run_until_killed)
        running = await _wait_for_long_command(lambda: next(iter(ended), None))
        job = next(each for each in running[0].parents() if _JOB in _command_line(each))
        job.kill()
    error = ended[0].err()
    killed = isinstance(error, CommandFailed) and error.exit_code == -Signals.SIGKILL
    await _claim(f"process {job.pid} died of SIGKILL in the job's second stage", killed, ended[0])

    await show("The job is started again, in a new process.")
    rerun = await _run_job(agent, "echo built > build.txt")
    endings = rerun.ok_value.stdout.splitlines() if isinstance(rerun, Ok) else []
    plan, build = (trio.Path(agent.folder, name) for name in ("plan.txt", "build.txt"))
    skipped = "plan skipped" in endings and await plan.read_text() == "planned\n"
    await _claim("the finished stage was skipped: its command has run only once", skipped, rerun)
    built = "build done" in endings and await build.exists()
    await _claim("the stage that was cut short ran to its end", built, rerun)


async def _run_job(agent: DemoAgent, build_command: str) -> Result[CommandOutput, object]:
    """Run `demo_job` with its state in the throwaway home, and pass on the progress it showed."""
    # With another home and directory, Python might not find what is installed for this user.
    imports = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    env: dict[str, str | None] = dict.fromkeys(os.environ.keys() - set(_INHERITED))
    env |= {**agent.env, "PYTHONPATH": os.pathsep.join(imports)}
    argv = [sys.executable, "-P", "-X", "utf8", "-m", _JOB, build_command]
    result = await command().run(argv, cwd=agent.folder, env=env, timeout=_PATIENCE.total)
    if isinstance(output := result.ok() or result.err(), CommandOutput | CommandFailed):
        await tell(output.stderr.rstrip())
    return result


SCENES: Mapping[str, Callable[[DemoAgent], Awaitable[None]]] = {
    "Fix a failing test": _fix_a_test,
    "Refuse a write outside the agent's folder": _write_outside,
    "Cancel in the middle of a command": _cancel_a_command,
    f"Time out after {_IDLE_SECONDS} s of silence": _time_out,
    "Kill a job, and carry on": _kill_a_job,
}


async def _claim(claim: str, holds: bool, seen: object) -> None:
    if not holds:
        raise NotAsShown(f"expected: {claim}\n  but saw: {seen!r}")
    await show(GOOD, f" {claim}")


async def _wait_for_long_command(ending: Callable[[], object]) -> list[psutil.Process]:
    """`ending` gives None until the work that should start the command is over."""
    while ending() is None:
        if running := await in_thread(_long_commands):
            return running
        await trio.sleep(0.05)
    raise NotAsShown(f"expected a long command\n  but saw: {ending()!r}")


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
