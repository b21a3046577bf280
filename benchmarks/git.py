"""The git tool beside plain git on a large repository, and how long it holds the event loop."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from unittest import mock

import trio

from benchmarks.harness import Stalls
from orca_trio import Git, Result, git, or_throw

FILES = 50_000
EDITED = 500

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


async def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ISOLATION):
        root, meter = Path(folder), Stalls()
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
    return figures | {"longest_stall_ms": meter.longest * 1e3}


async def _add_by_name(root: Path, meter: Stalls) -> dict[str, float]:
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


async def _timed(call: Awaitable[Result[object, object]], meter: Stalls) -> float:
    with meter:
        started = time.perf_counter()
        or_throw(await call)
        elapsed = time.perf_counter() - started
        await trio.lowlevel.checkpoint()  # so that the last step is seen too
    return elapsed * 1e3
