"""The git tool beside plain git on a large repository, and how long it holds the event loop.

Run with `python -m benchmarks.git`.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from unittest import mock

import trio

from orca_trio import Git, Result, git, or_throw

FILES = 50_000
EDITED = 500
STALL_LIMIT_MS = 20

ISOLATION = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "Benchmark",
    "GIT_AUTHOR_EMAIL": "benchmark@example.invalid",
    "GIT_COMMITTER_NAME": "Benchmark",
    "GIT_COMMITTER_EMAIL": "benchmark@example.invalid",
}

# Each step of the tool, and the nearest plain command.
STEPS: dict[str, tuple[Callable[[Git], Awaitable[Result[object, object]]], list[str]]] = {
    "status": (lambda tool: tool.status(), ["status", "--porcelain", "--untracked-files=all"]),
    "diff": (lambda tool: tool.diff(), ["diff", "HEAD"]),
    "add": (lambda tool: tool.add(["."]), ["add", "."]),
    "commit": (lambda tool: tool.commit("Edit"), ["commit", "--quiet", "--message=Edit"]),
}


class StallMeter(trio.abc.Instrument):
    """The longest that one task ran without yielding, by the clock and in processor time."""

    def __init__(self) -> None:
        self.wall = self.busy = 0.0
        self._started = (time.perf_counter(), time.thread_time())

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._started = (time.perf_counter(), time.thread_time())

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.wall = max(self.wall, time.perf_counter() - self._started[0])
        self.busy = max(self.busy, time.thread_time() - self._started[1])


async def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ISOLATION):
        root, meter = Path(folder), StallMeter()
        _plain(root, "init", "--quiet")
        _write(root, FILES, "first")
        figures = {"status_all_new_ms": await _timed(git(root).status(), meter)}
        figures |= await _add_by_name(root, meter)
        _plain(root, "commit", "--quiet", "--message=Start")
        _write(root, EDITED, "for plain git")
        for name, (_, arguments) in STEPS.items():
            figures[f"{name}_plain_ms"] = _plain(root, *arguments)
        _write(root, EDITED, "for the tool")
        figures["fingerprint_ms"] = await _timed(git(root).fingerprint(), meter)
        for name, (call, _) in STEPS.items():
            figures[f"{name}_ms"] = await _timed(call(git(root)), meter)
    return figures | {"longest_stall_ms": meter.wall * 1e3, "longest_busy_ms": meter.busy * 1e3}


async def _add_by_name(root: Path, meter: StallMeter) -> dict[str, float]:
    """Stage the new files. Then name a tenth of them again, and all, to see how the cost grows."""
    paths = [entry.path for entry in or_throw(await git(root).status())]
    return {
        "add_all_new_by_name_ms": await _timed(git(root).add(paths), meter),
        "add_tenth_by_name_ms": await _timed(git(root).add(paths[::10]), meter),
        "add_all_by_name_ms": await _timed(git(root).add(paths), meter),
    }


def _write(root: Path, count: int, text: str) -> None:
    for number in range(count):
        file = root / f"package{number // 100}" / f"module{number}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"# {number}: {text}\n")


def _plain(root: Path, *arguments: str) -> float:
    started = time.perf_counter()
    argv = ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments]
    subprocess.run(argv, cwd=root, check=True, capture_output=True)
    return (time.perf_counter() - started) * 1e3


async def _timed(call: Awaitable[Result[object, object]], meter: StallMeter) -> float:
    await trio.lowlevel.checkpoint()  # the blocking set-up is no part of the first step
    trio.lowlevel.add_instrument(meter)
    meter.before_task_step(trio.lowlevel.current_task())
    started = time.perf_counter()
    or_throw(await call)
    elapsed = time.perf_counter() - started
    meter.after_task_step(trio.lowlevel.current_task())
    trio.lowlevel.remove_instrument(meter)
    return elapsed * 1e3


if __name__ == "__main__":
    measured = trio.run(measure)
    for name, figure in sorted(measured.items()):
        print(f"{name:24}{figure:10.1f}")
    if measured["longest_stall_ms"] >= STALL_LIMIT_MS:
        raise SystemExit(f"the event loop stalled for {STALL_LIMIT_MS} ms or more")
