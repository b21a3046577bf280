"""The host's own cost of reading agents, beside claude-agent-sdk and agentabi.

The agent is a fake process. `hosts.py` takes each sample.
"""

import functools
import json
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trio

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import ROOT, alternate, interleaved, medians, table

SDK, AGENTABI, OURS = "claude-agent-sdk", "agentabi", "events()"
FLOORS = ["bare Trio", "bare Trio, two tasks"]
IMPORTS = {
    SDK: "import trio; from claude_agent_sdk import query",
    AGENTABI: "import asyncio; from agentabi import Session",
    "orca_trio": "import trio; from orca_trio import claude",
    "orca_trio, every name": "import trio; from orca_trio import *",
}


async def report():
    three = [SDK, AGENTABI, OURS]
    with tempfile.TemporaryDirectory() as folder:
        compare = functools.partial(_compare, write_launcher(Path(folder)))
        burst = await compare("200,000 deltas in a burst", "burst", CONTENDERS, 5, 200_000)
        _print_ratios(burst, "event_batches()", AGENTABI)
        title = "100 conversations at 100 events a second"
        paced = await compare(title, "paced", [*three, *FLOORS], 5)
        _print_ratios(paced, OURS, SDK)
        _print_ratios(paced, OURS, AGENTABI)
        await compare("100 idle conversations, with helper processes", "idle", three, 3)
        for size in (8, 64):
            await compare(f"One {size} MiB line", "long_line", three, 3, size)
    imports = {name: functools.partial(_import_time, code) for name, code in IMPORTS.items()}
    table("Import, with the event loop", await interleaved(imports, 9), SDK)


def write_launcher(folder):
    launcher = folder / "claude"
    argv = [sys.executable, "-I", "-S", str(Path(__file__).with_name("ticking_agent.py"))]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
    launcher.chmod(0o755)
    return str(launcher)


async def _compare(cli, title, measure, names, rounds, *numbers):
    async def host(name):
        argv = [sys.executable, "-m", "benchmarks.hosts", measure, name, cli, *map(str, numbers)]
        return json.loads((await trio.run_process(argv, capture_stdout=True, cwd=ROOT)).stdout)

    samples = await alternate({name: functools.partial(host, name) for name in names}, rounds)
    table(title, {name: medians(rows) for name, rows in samples.items()}, SDK)
    return samples


def _print_ratios(samples, ours, peer, figure="CPU µs an event"):
    rounds = zip(samples[ours], samples[peer], strict=True)
    ratios = [theirs[figure] / mine[figure] for mine, theirs in rounds]
    median, worst = statistics.median(ratios), min(ratios)
    print(f"{ours} against {peer}, round by round: median {median:.2f}x, worst {worst:.2f}x")


async def _import_time(code):
    began = time.perf_counter()
    await trio.run_process([sys.executable, "-c", code])
    return {"whole process ms": (time.perf_counter() - began) * 1e3}
