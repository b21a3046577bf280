"""Runs each sample in a process of its own, with the contenders interleaved, and takes medians."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import trio

ROOT = Path(__file__).parent.parent


async def sample(function, *arguments, env=None):
    """Run `module.function(*arguments)` in a new interpreter, and give what it returns."""
    argv = [sys.executable, "-m", "benchmarks.harness", function, json.dumps(arguments)]
    done = await trio.run_process(argv, capture_stdout=True, cwd=ROOT, env=env)
    return json.loads(done.stdout.splitlines()[-1])


async def alternate(contenders, rounds):
    """The figures that each contender gives in each of several alternating rounds."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(await measure())
    return samples


async def interleaved(contenders, rounds):
    """The median of each figure that each contender gives, over alternating rounds."""
    return {name: medians(rows) for name, rows in (await alternate(contenders, rounds)).items()}


def medians(rows):
    return {figure: statistics.median(row[figure] for row in rows) for figure in rows[0]}


def table(title, rows, peer=None):
    """Print figures, each with how many times better than `peer` it is."""
    print(f"\n## {title}")
    for name, figures in rows.items():
        cells = []
        for figure, value in figures.items():
            baseline = rows[peer].get(figure) if peer not in (None, name) else None
            ratio = f" ({baseline / value:.1f}x)" if baseline and value else ""
            cells.append(f"{figure} {value:.4g}{ratio}")
        print(f"{name:44} {',  '.join(cells)}", flush=True)


class Stalls(trio.abc.Instrument):
    """The longest time for which one task kept the event loop."""

    longest = 0.0

    def __enter__(self):
        self._began = time.perf_counter()
        trio.lowlevel.add_instrument(self)
        return self

    def __exit__(self, *_):
        trio.lowlevel.remove_instrument(self)

    def before_task_step(self, task):
        self._began = time.perf_counter()

    def after_task_step(self, task):
        self.longest = max(self.longest, time.perf_counter() - self._began)


async def timed(work, repeats=5):
    """The median wall time of `await work()`, and the longest stall in any repeat."""
    rows = []
    for _ in range(repeats):
        with Stalls() as stalls:
            began = time.perf_counter()
            await work()
            seconds = time.perf_counter() - began
            await trio.lowlevel.checkpoint()  # so that the last step is seen too
        rows.append({"ms": seconds * 1e3, "longest stall ms": stalls.longest * 1e3})
    return medians(rows) | {"longest stall ms": max(row["longest stall ms"] for row in rows)}


if __name__ == "__main__":
    module, _, name = sys.argv[1].rpartition(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print(json.dumps(trio.run(function, *json.loads(sys.argv[2]))))
