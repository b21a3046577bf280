"""What a checkpoint and a load cost at 100 and at 10,000 entries."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import attrs

from orca_trio import Result, StateStore, open_snapshot_store, open_sqlite_store, or_throw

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
