"""`orca-trio run` with piped input, `jobs` and `doctor`. Each is a process, so no stall is seen."""

import os
import shlex
import sys
from pathlib import Path

import trio

from benchmarks.features.cases import case
from benchmarks.harness import ROOT
from orca_trio import flow, stage
from orca_trio.testing import FakeBackend, FakeClaude, Say


def install(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)


async def orca_trio(*arguments, stdin=b""):
    argv = [sys.executable, "-m", "orca_trio", *arguments]
    path = f"{Path.cwd()}{os.pathsep}{os.defpath}"
    env = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
    streams = {"stdin": stdin, "capture_stdout": True, "capture_stderr": True}
    return (await trio.run_process(argv, env=env, **streams)).stdout


@case("--help, which is the cost of starting", 1)
async def start(_, watch):
    async with watch:
        await orca_trio("--help")


@case("run, with {} kB piped in", 1, 10_000)
async def piped(kilobytes, watch):
    install("claude", f'exec {shlex.join(FakeClaude.command(Say("read")))} "$@"')
    text = "é of a log\n".encode() * (kilobytes * 1000 // 12)
    async with watch:
        assert b"read" in await orca_trio("run", "--backend=claude", "Explain.", stdin=text)


@case("jobs, with {} more of them", 5, 300, repeats=1)
async def jobs(count, watch):
    for number in range(count):
        async with flow(job=f"job {number}"):
            await stage("only", FakeBackend("ok").run, "go")
    async with watch:
        assert b"job 0" in await orca_trio("jobs")


@case("doctor, finding {} of the CLIs", 1, 4)
async def doctor(count, watch):
    for name in ("claude", "codex", "opencode", "pi")[:count]:
        install(name, "echo 999.0.0")
    async with watch:
        assert (await orca_trio("doctor")).count(b"999.0.0, newer") == count
