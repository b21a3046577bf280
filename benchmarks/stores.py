"""What a checkpoint and a load cost at 100 and at 10,000 entries, and a job with a long history."""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import trio

from orca_trio import (
    Result,
    StateStore,
    ToolCall,
    ToolResult,
    flow,
    open_snapshot_store,
    open_sqlite_store,
    or_throw,
    stage,
)
from orca_trio.testing import FakeBackend, Say

OPENERS = {"sqlite": open_sqlite_store, "snapshot": open_snapshot_store}
SHORT, LONG = 100, 10_000
SAMPLES = 100


@attrs.frozen
class State:
    cycle: int
    failing: tuple[str, ...] = tuple(f"tests/test_module.py::test_{n}" for n in range(20))


CALLS: dict[str, Callable[[StateStore[State], int], Awaitable[Result[Any, Any]]]] = {
    "checkpoint": lambda store, sample: store.checkpoint(State(LONG + sample)),
    "load": lambda store, sample: store.load(),
}


async def measure() -> dict[str, float]:
    """Median microseconds a call, and `growth`: the long history's figure over the short one's."""
    figures = {}
    for kind in OPENERS:
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stores = [await _filled(stack, kind, folder, length) for length in (SHORT, LONG)]
            for call in CALLS:
                short, long = await _medians(stores, call)
                figures[f"{kind}_{call}_at_{SHORT}_us"] = short
                figures[f"{kind}_{call}_at_{LONG}_us"] = long
                figures[f"{kind}_{call}_growth"] = long / short
    return figures


async def _filled(
    stack: contextlib.AsyncExitStack, kind: str, folder: Path, length: int
) -> StateStore[State]:
    store = or_throw(await OPENERS[kind](folder / str(length), State))
    await stack.enter_async_context(store)
    for cycle in range(length):
        or_throw(await store.checkpoint(State(cycle)))
    return store


async def _medians(stores: list[StateStore[State]], call: str) -> list[float]:
    # The stores take turns, so that a busy moment on the disk slows both alike.
    timings: list[list[float]] = [[] for _ in stores]
    for sample in range(SAMPLES):
        for store, seconds in zip(stores, timings, strict=True):
            started = time.perf_counter()
            or_throw(await CALLS[call](store, sample))
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds) * 1e6 for seconds in timings]


async def _time_plain_stages(work: str, stages: int) -> float:
    async def double(number: int) -> int:
        return 2 * number

    started = time.perf_counter()
    async with flow(job="plain", cwd=work):
        for number in range(stages):
            await stage(f"stage {number}", double, number)
    return (time.perf_counter() - started) / stages * 1e3


async def measure_job(stages: int = LONG) -> dict[str, float]:
    """A job of this many stages, each a run of about 100 events, and `jobs show` on it."""
    call = ToolCall("1", "Bash", {}, kind="shell", command="pytest -q tests/test_module.py")
    script = [Say("word ", repeat=90), *[call, ToolResult("1", "3 passed in 0.1s")] * 4, "Done."]
    with (
        tempfile.TemporaryDirectory() as state,
        tempfile.TemporaryDirectory() as work,
        mock.patch.dict(os.environ, XDG_STATE_HOME=state),
    ):
        started = time.perf_counter()
        async with flow(job="long", cwd=work):
            for number in range(stages):
                await stage(f"stage {number}", FakeBackend(script).run, "Fix the module.")
        ended = time.perf_counter()
        show = [sys.executable, "-m", "orca_trio", "jobs", "show", "long"]
        await trio.run_process(show, capture_stdout=True)
        shown = time.perf_counter()
        [history] = await trio.Path(state).rglob("history.jsonl")
        size = (await history.stat()).st_size
        plain, skipped = [await _time_plain_stages(work, stages) for _ in range(2)]
    return {
        "plain_stage_ms": plain,
        "skipped_stage_ms": skipped,
        "stage_with_run_ms": (ended - started) / stages * 1e3,
        "history_mib": size / 2**20,
        "show_s": shown - ended,
    }
