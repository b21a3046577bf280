"""`check_backend` and `check_flow`. Each has a Trio run of its own, whose stalls are not seen."""

from contextlib import nullcontext

from benchmarks.features.cases import case
from orca_trio import flow, stage
from orca_trio.testing import FakeBackend, FakeClaude, WriteFile, check_backend, check_flow


@case("check_backend, in memory", 1, repeats=1)
async def in_memory(_, watch):
    async with watch:
        await check_backend(lambda scenario: nullcontext(FakeBackend(lambda call: scenario.steps)))


@case("check_backend, on a process", 1, repeats=1)
async def on_a_process(_, watch):
    async with watch:
        await check_backend(lambda scenario: nullcontext(FakeClaude(*scenario.steps)))


@case("check_flow, {} stages that edit", 2, 8, repeats=1)
async def stages(count, watch):
    async def job():
        agent = FakeBackend(lambda call: WriteFile(call.prompt, "text"))
        async with flow(job="edit"):
            for number in range(count):
                await stage(f"stage {number}", agent.run, f"{number}.txt")

    async with watch:
        await check_flow(job)
