"""How a case is declared and timed."""

import contextlib
import tempfile
import time
from collections.abc import Callable

import attrs
import trio

from benchmarks.harness import Stalls, medians

CASES = []


@attrs.frozen
class Case:
    name: str
    sizes: tuple[int, ...]
    repeats: int
    work: Callable


def case(name, *sizes, repeats=3):
    """Declare `async def work(size, watch)`, which starts in an empty directory."""

    def declare(work):
        CASES.append(Case(name, sizes, repeats, work))
        return work

    return declare


class Watch:
    """Times the part of a case that is in its `async with` block."""

    async def __aenter__(self):
        await trio.lowlevel.checkpoint()
        self._stalls = Stalls().__enter__()
        self._began, self._cpu = time.perf_counter(), time.process_time()

    async def __aexit__(self, *_):
        seconds, cpu = time.perf_counter() - self._began, time.process_time() - self._cpu
        await trio.lowlevel.cancel_shielded_checkpoint()  # so that the last step is seen too
        self._stalls.__exit__()
        stall = self._stalls.longest
        self.figures = {"ms": seconds * 1e3, "host CPU ms": cpu * 1e3, "stall ms": stall * 1e3}


async def figures_of(case, home):
    rows = {}
    for size in case.sizes:
        samples = [await _once(case, size, home) for _ in range(case.repeats)]
        longest = max(sample["stall ms"] for sample in samples)
        rows[case.name.format(f"{size:,}")] = medians(samples) | {"stall ms": longest}
    if len(rows) == 2:
        (small, large), (few, many) = rows.values(), case.sizes
        large["growth"] = large["ms"] / many / (small["ms"] / few)
    return rows


async def _once(case, size, home):
    with contextlib.chdir(tempfile.mkdtemp(dir=home)):
        await case.work(size, watch := Watch())
    return watch.figures


async def succeed(backend, prompt="go", **options):
    outcome = await backend.run(prompt, **options)
    assert outcome.type == "success", outcome
    return outcome.result
