"""Many runs: at once on real CLIs, cold and beneath a flow; and queued at a warm backend."""

import contextlib
import functools
import os
import tempfile
import time

import psutil
import trio

import orca_trio
from benchmarks.harness import interleaved, sample, table
from benchmarks.hosts import peak_bytes
from orca_trio.testing import FakeBackend, Say, ScriptedModel

AT_ONCE = 16
MIB = 2**20
WEIGH_EVERY_SECONDS = 0.25


async def at_once(name, in_a_flow, folder):
    """Each run has a backend of its own, as in a program that has given no thought to sharing."""

    async def run():
        backend = getattr(orca_trio, name)(cwd=folder, timeouts=orca_trio.Timeouts(startup=300))
        assert (await backend.run("hello")).result.output == "hi"

    began = time.perf_counter()
    async with orca_trio.flow() if in_a_flow else contextlib.nullcontext():
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(run)
    return {"s": time.perf_counter() - began, "CPU s": sum(os.times()[:4])}


def weigh_descendants():
    """PSS shares a page out among the processes that map it. RSS counts it for each of them."""
    pss = rss = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            pss, rss = pss + getattr(memory, "pss", memory.uss), rss + memory.rss
    return {"peak PSS MB": pss / MIB, "peak RSS MB": rss / MIB}


async def weighed(measure):
    """Its figures, and the peak memory of its host with all that the host has started."""
    weights = []

    async def weigh():
        while True:
            weights.append(await trio.to_thread.run_sync(weigh_descendants))
            await trio.sleep(WEIGH_EVERY_SECONDS)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(weigh)
        figures = await measure()
        nursery.cancel_scope.cancel()
    return figures | {kind: max(weight[kind] for weight in weights) for kind in weights[0]}


async def report_at_once(name, rounds):
    async with ScriptedModel() as model:
        model.when("hello", Say("hi"))
        # The first start on a new home creates the CLI's database, which no later one pays for.
        await getattr(orca_trio, name)(**model.options).run("hello")

        def contender(in_a_flow):
            arguments = ("sharing.at_once", name, in_a_flow, str(model.workdir))
            return functools.partial(weighed, functools.partial(sample, *arguments, env=model.env))

        rows = await interleaved({"cold": contender(False), "in a flow": contender(True)}, rounds)
    table(f"{AT_ONCE} runs at once on {name}", rows, "cold")


async def queued(count, with_a_store):
    with tempfile.TemporaryDirectory() as folder:
        async with contextlib.AsyncExitStack() as stack:
            if with_a_store:
                opened = await orca_trio.open_sqlite_store(f"{folder}/state", int)
                store = await stack.enter_async_context(orca_trio.or_throw(opened))
                await stack.enter_async_context(orca_trio.flow(store=store, cwd=folder))
            began = time.process_time()
            async with (
                FakeBackend(lambda call: "ok").warm() as warm,
                trio.open_nursery() as nursery,
            ):
                convos = [warm.start_soon(nursery, "go") for _ in range(count)]
            seconds = time.process_time() - began
    assert all(convo.outcome.type == "success" for convo in convos)
    peak = peak_bytes() / MIB
    return {"CPU s": seconds, "CPU µs a run": seconds / count * 1e6, "peak RSS MB": peak}


async def report_queued(rounds):
    contenders = {
        f"{count} runs{where}": functools.partial(sample, "sharing.queued", count, bool(where))
        for where in ("", ", in a flow with a store")
        for count in (2000, 20_000)
    }
    table("Runs queued at warm(limit=8), on FakeBackend", await interleaved(contenders, rounds))


async def report():
    await report_at_once("opencode", 1)
    await report_at_once("codex", 3)
    await report_queued(1)
