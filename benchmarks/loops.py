"""What a loop's cycle costs beyond its steps, and how a fan-out grows with its jobs."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Awaitable, Callable

import trio

from orca_trio import Ok, fan_out, loop, or_throw, times

CYCLES = 2_000
FEW, MANY = 1_000, 10_000
SAMPLES = 5


async def measure() -> dict[str, float]:
    """Median microseconds of CPU, and `growth`: a job's cost among many over its cost among few."""
    figures = {"cycle_us": await _median_us(_cycles) / CYCLES}
    for label, limit in (("bounded", 8), ("unbounded", MANY)):
        few, many = [
            await _median_us(functools.partial(_fan_out, jobs, limit)) / jobs
            for jobs in (FEW, MANY)
        ]
        figures[f"fan_out_{label}_job_of_{FEW}_us"] = few
        figures[f"fan_out_{label}_job_of_{MANY}_us"] = many
        figures[f"fan_out_{label}_growth"] = many / few
    return figures


async def _cycles() -> None:
    counting = loop("count", int).step("add", lambda n: n + 1).until(times(CYCLES))
    assert or_throw(await counting.run(0)).state == CYCLES


async def _fan_out(jobs: int, limit: int) -> None:
    assert await fan_out([_job] * jobs, limit=limit) == [Ok(None)] * jobs


async def _job() -> Ok[None]:
    await trio.lowlevel.checkpoint()
    return Ok(None)


async def _median_us(work: Callable[[], Awaitable[None]]) -> float:
    seconds = []
    for _ in range(SAMPLES):
        started = time.process_time()
        await work()
        seconds.append(time.process_time() - started)
    return statistics.median(seconds) * 1e6
