"""The host's own cost of reading agents, beside claude-agent-sdk. The agent is a fake process."""

import functools
import json
import resource
import shlex
import sys
import tempfile
import time
from pathlib import Path

import psutil
import trio

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import interleaved, sample, table

PEER = "claude-agent-sdk"
MIB = 2**20


def prompt_for(*acts):
    return f"go\nscript: {json.dumps(acts)}"


async def burst(name, cli, count):
    converse, texts = CONTENDERS[name](), []
    began = time.process_time()
    await converse(cli, prompt_for(("say", {"text": "token", "repeat": count})), texts.append)
    cpu = time.process_time() - began
    assert "".join(texts) == "token" * count
    return {"CPU µs an event": cpu / count * 1e6}


async def paced(name, cli, conversations=100, count=300, gap=0.01):
    converse, delays, cpu = CONTENDERS[name](), [], []
    start = time.monotonic() + 6  # by when every process is up

    def on_text(text):
        if text:
            delays.append(time.monotonic() - float(text))
            if len(delays) in (1, conversations * count):
                cpu.append(time.process_time())

    async with trio.open_nursery() as nursery:
        for number in range(conversations):
            ticks = {"start": start + gap * number / conversations, "count": count, "gap": gap}
            nursery.start_soon(converse, cli, prompt_for(("ticks", ticks)), on_text)
    p99 = sorted(delays)[len(delays) * 99 // 100]
    return {"CPU µs an event": (cpu[1] - cpu[0]) / len(delays) * 1e6, "p99 ms": p99 * 1e3}


async def idle(name, cli, conversations=100):
    converse, started, figures = CONTENDERS[name](), trio.Semaphore(0), {}
    prompt = prompt_for(("say", {"text": "hello"}), ("delay", {"seconds": 8}))
    async with trio.open_nursery() as nursery:
        for _ in range(conversations):
            nursery.start_soon(converse, cli, prompt, lambda text: started.release())
        for _ in range(conversations):
            await started.acquire()
        figures.update(_memory(psutil.Process()))
    return figures


def _memory(host):
    helpers = [child for child in host.children() if "--verbose" not in child.cmdline()]
    return {
        "host RSS MB": host.memory_info().rss / MIB,
        "helper processes": len(helpers),
        "their own MB": sum(helper.memory_full_info().uss for helper in helpers) / MIB,
    }


async def long_line(name, cli, mebibytes):
    converse, sizes = CONTENDERS[name](), []
    event = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "@"}}
    message = {"type": "stream_event", "event": event, "uuid": "u", "session_id": "s"}
    opening, closing = (json.dumps(message) + "\n").split("@")
    parts = [(opening, 1), ("x" * 1024, 1024 * mebibytes), (closing, 1)]
    acts = [("write", {"data": data, "repeat": n, "stderr": False}) for data, n in parts]
    before, began = psutil.Process().memory_info().rss, time.process_time()
    await converse(cli, prompt_for(*acts), lambda text: sizes.append(len(text)))
    cpu = time.process_time() - began
    assert sizes == [mebibytes * MIB]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return {"CPU ms": cpu * 1e3, "peak, in lines": peak / sizes[0]}


async def import_time(module):
    began = time.perf_counter()
    await trio.run_process([sys.executable, "-c", f"import trio, {module}"])
    return {"whole process ms": (time.perf_counter() - began) * 1e3}


async def report():
    async def compare(title, function, names, rounds, *arguments):
        run = functools.partial(sample, f"streams.{function}")
        contenders = {name: functools.partial(run, name, cli, *arguments) for name in names}
        table(title, await interleaved(contenders, rounds), PEER)

    with tempfile.TemporaryDirectory() as folder:
        cli = _write_launcher(Path(folder))
        pair = [PEER, "events()"]
        await compare("200,000 deltas in a burst", "burst", CONTENDERS, 5, 200_000)
        await compare("100 conversations at 100 events a second", "paced", [*pair, "bare Trio"], 5)
        await compare("100 idle conversations", "idle", pair, 3)
        for size in (8, 64):
            await compare(f"One {size} MiB line", "long_line", pair, 3, size)
    modules = {PEER: "claude_agent_sdk", "orca_trio": "orca_trio"}
    imports = {name: functools.partial(import_time, module) for name, module in modules.items()}
    table("Import, with Trio", await interleaved(imports, 9), PEER)


def _write_launcher(folder):
    launcher = folder / "claude"
    argv = [sys.executable, "-I", "-S", str(Path(__file__).with_name("ticking_agent.py"))]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
    launcher.chmod(0o755)
    return str(launcher)
