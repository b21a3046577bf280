"""The git tool beside plain git on a large repository, and how long it holds the event loop."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import trio

from benchmarks.harness import Stalls, medians, table
from orca_trio import Git, Result, flow, git, loop, or_throw

FILES = 50_000
EDITED = 500
SAMPLES = 5


class Layout(NamedTuple):
    """How many files a folder has, and how far down it lies."""

    width: int
    depth: int

    def path(self, number: int) -> str:
        folders = f"package{number // self.width}/" + "inner/" * (self.depth - 1)
        return f"{folders}module{number}.py"


FLAT, DEEP = Layout(100, 1), Layout(10, 8)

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
    "add": (lambda tool: tool.add(["."]), ["add", "."]),
    "commit": (lambda tool: tool.commit("Edit"), ["commit", "--quiet", "--message=Edit"]),
}


async def report() -> None:
    table("Git on 50,000 files", {name: {"": value} for name, value in (await measure()).items()})
    table("Reading the changes, in ms. Plain `git diff` leaves out new files", await read_shapes())


async def read_shapes() -> dict[str, dict[str, float]]:
    rows = {}
    with repository(FILES, FLAT) as root:
        rows["50,000 files, clean"] = await _reads(root)
        _write(root, EDITED, "edited")
        rows["and 500 edited"] = await _reads(root) | await _cycles(root)
        _write(root / "few", 10, "new")
        rows["and 10 new"] = await _reads(root)
        _write(root / "many", 5_000, "new")
        rows["and 5,000 new"] = await _reads(root)
    with repository(FILES // 5, DEEP) as root:
        _write(root, EDITED, "edited", DEEP)
        rows["10,000 files in 8,000 folders, 500 edited"] = await _reads(root)
    with repository(100, FLAT) as root:
        _write(root, 5, "edited")
        rows["100 files, 5 edited"] = await _reads(root) | await _cycles(root)
        for number in range(3):
            (root / FLAT.path(number)).write_bytes(b"\0" + os.urandom(20 * 2**20))
        rows["and 3 of them 20 MiB"] = await _reads(root)
    return rows


async def _reads(root: Path) -> dict[str, float]:
    tool, meter = git(root), Stalls()
    rows = [
        {
            "git diff HEAD": _plain(root, "diff", "HEAD"),
            "diff": await _timed(tool.diff(), meter),
            "fingerprint": await _timed(tool.fingerprint(), meter),
        }
        for _ in range(SAMPLES)
    ]
    return medians(rows) | {"longest stall": meter.longest * 1e3}


async def _cycles(root: Path) -> dict[str, float]:
    """A loop whose state stands still takes a fingerprint in each cycle. A job also looks."""
    idle = loop("idle").step("nothing", lambda state: state).until(lambda state: 1)
    figures = {}
    with tempfile.TemporaryDirectory() as state, mock.patch.dict(os.environ, XDG_STATE_HOME=state):
        for name, job in ("cycle", None), ("cycle in a job", "idle"):
            async with flow(cwd=root, job=job):
                started = time.perf_counter()
                outcome = or_throw(await idle.run(None))
                figures[name] = (time.perf_counter() - started) * 1e3 / outcome.iterations
            assert outcome.stop_reason == "stuck"
    return figures


@contextlib.contextmanager
def repository(files: int, layout: Layout) -> Iterator[Path]:
    """A clean checkout of one packed commit, as a clone would be."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ISOLATION):
        root, lines = Path(folder), ["commit refs/heads/main", "committer <> 1 +0000", "data 0"]
        for number in range(files):
            lines += [f"M 100644 inline {layout.path(number)}", "data <<END", f"# {number}", "END"]
        _plain(root, "init", "--quiet", "--initial-branch=main")
        _plain(root, "fast-import", "--quiet", stdin="\n".join([*lines, ""]).encode())
        _plain(root, "reset", "--quiet", "--hard")
        time.sleep(1)  # git rereads the files that are from the same second as its index
        _plain(root, "status")
        yield root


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


def _write(root: Path, count: int, text: str, layout: Layout = FLAT) -> None:
    for number in range(count):
        file = root / layout.path(number)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# {number}: {text}\n")


def _plain(root: Path, *arguments: str, stdin: bytes = b"") -> float:
    started = time.perf_counter()
    argv = ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments]
    subprocess.run(argv, cwd=root, input=stdin, check=True, capture_output=True)
    return (time.perf_counter() - started) * 1e3


async def _timed(call: Awaitable[Result[object, object]], meter: Stalls) -> float:
    with meter:
        started = time.perf_counter()
        or_throw(await call)
        elapsed = time.perf_counter() - started
        await trio.lowlevel.checkpoint()  # so that the last step is seen too
    return elapsed * 1e3
