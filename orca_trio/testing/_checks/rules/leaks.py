"""The rules on what a run leaves behind. Every trial looks for tasks and processes by itself."""

from __future__ import annotations

import gc
import shlex
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import attrs
import trio

from ...._tasks import in_thread
from ..bench import BackendTrial, Bench, count_descriptors, files_left, in_a_shell
from ..harness import LINGER_SECONDS, Harness
from ..scenario import Scenario, ScenarioKind, Violation, require, skip_unless, with_processes
from ..spy import LeakFinder
from . import runs
from .permissions import RUNS_NO_COMMAND

_REPEATS = 3
_MOST_SUSPECTS = 6
_CLOSING_SECONDS = 0.3
_DYING_SECONDS = 2.0
_DETACH = "import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])"
_ENDINGS: tuple[tuple[ScenarioKind, Callable[[Harness], Awaitable[None]]], ...] = (
    ("tool", runs.a_tool_call_is_paired_with_its_result),
    ("fail", runs.a_failure_is_a_failed_outcome),
    ("stall", runs.cancel_stops_the_agent),
)


async def no_descriptor_or_file_is_left(bench: Bench) -> None:
    for kind, body in _ENDINGS:  # `only` may have left out the rules that end a run in these ways
        if body not in bench.bodies_held:
            await bench.hold(BackendTrial(with_processes(kind), body))
    # A cache or a pool grows once, and the host has other threads. A leak grows with every run.
    # One that shows in many trials is likely to show in the first of them.
    for trial in bench.suspects[:_MOST_SUSPECTS]:
        await bench.hold(attrs.evolve(trial, body=partial(_repeat, trial.body)))


async def _repeat(body: Callable[[Harness], Awaitable[Any]], harness: Harness) -> None:
    descriptors, files = count_descriptors(), set[str]()
    leaks_descriptors = leaks_files = True
    began = trio.current_time()
    for _ in range(_REPEATS):
        await body(harness)
        new_files = await in_thread(files_left, harness) - files
        files |= new_files
        harness.forget()
        before, descriptors = descriptors, await _descriptors_once_closed(descriptors)
        leaks_descriptors &= descriptors > before
        leaks_files &= bool(new_files)
        if not (leaks_descriptors or leaks_files):
            return
    where = f"with every run of the scenario {harness.scenario.kind!r}"
    require(not leaks_files, f"it leaks a temporary file {where}, such as {min(files, default='')}")
    # The count is the whole host's, so it must stand still while no run is made.
    await trio.sleep(trio.current_time() - began)
    is_still = await _descriptors_once_closed(descriptors) <= descriptors
    skip_unless(is_still, "something else in this process keeps opening descriptors")
    raise Violation(f"it leaks a descriptor {where}")


async def _descriptors_once_closed(expected: int) -> int:
    if count_descriptors() > expected:
        gc.collect()  # what the collector closes is late, but not lost
    with trio.move_on_after(_CLOSING_SECONDS):
        while count_descriptors() > expected:  # noqa: ASYNC110  # another thread may be closing it
            await trio.sleep(LINGER_SECONDS)
    return count_descriptors()


async def _child_left_by(bench: Bench, *, is_cancelled: bool, **options: Any) -> str:
    """Have a command start a child in the background, and name it if it outlives the run."""
    skip_unless((await bench.plain_tool_run()).ran, RUNS_NO_COMMAND)
    finder, (folder, place) = LeakFinder(), await bench.writable_folder()
    started = folder / "started"
    sign, is_kept = shlex.quote(str(started)), options.get("keep_daemons", False)
    child = in_a_shell(f"touch {sign}; exec sleep 300")
    if is_kept:  # an agent may itself end the process group of a command that has finished
        child = f"{shlex.join([sys.executable, '-IS', '-c', _DETACH])} {child}"
    script = (
        f"env {finder.assignment} {child} </dev/null >/dev/null 2>&1 & "
        f"while [ ! -e {sign} ] && kill -0 $!; do sleep 0.01; done"
        f"{'; wait' if is_cancelled else ''}"
    )

    async def run(harness: Harness) -> str:
        await in_thread(partial(started.unlink, missing_ok=True))
        probe = harness.probe(**place, **options)
        try:
            if is_cancelled:
                await probe.until(started.exists)
            evidence = await (probe.cancel() if is_cancelled else probe.evidence())
            reason = f"the command did not start its child{evidence.tool_error}"
            skip_unless(await in_thread(started.exists), reason)
            left = await in_thread(finder.marked_processes)
            with trio.move_on_after(0 if is_kept else min(_DYING_SECONDS, bench.seconds_to_notice)):
                while left:
                    await trio.sleep(LINGER_SECONDS)
                    left = await in_thread(finder.marked_processes)
            return left
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(finder.kill_marked)
                while await in_thread(finder.marked_processes):
                    await in_thread(finder.kill_marked)

    try:
        return await bench.hold(BackendTrial(Scenario("tool", command=in_a_shell(script)), run))
    finally:
        with trio.CancelScope(shield=True):  # the trial may have been abandoned
            await in_thread(finder.kill_marked)


async def no_child_of_a_tool_is_left(bench: Bench) -> None:
    for is_cancelled, when in ((False, "has ended"), (True, "is cancelled during the call")):
        left = await _child_left_by(bench, is_cancelled=is_cancelled)
        require(not left, f"it leaks a tool's child process when the run {when}: {left}")


async def check_keep_daemons(bench: Bench) -> None:
    # A sandbox may have a namespace of processes, which ends with its command, as Codex's does.
    unconfined = {"sandbox": False} if "sandbox" in (await bench.survey()).backend.supports else {}
    left = await _child_left_by(bench, is_cancelled=False, keep_daemons=True, **unconfined)
    require(left, "it ignores `keep_daemons`: what a finished command left running was killed")
