"""What confinement adds to a command, a turn and a gate, in an empty home and in a crowded one."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from orca_trio import Sandbox, command, or_throw
from orca_trio.adapter import RunOptions, open_confinement

ROUNDS = 100
HOMES = {"small": 10, "large": 300}
"""How many entries the home and its `.config` each have. Every one costs a Landlock rule."""


async def measure():
    figures = {}
    for size, entries in HOMES.items():
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            place = _furnish(Path(folder), entries)
            figures |= {
                f"{name}, {size} home, ms": ms for name, ms in (await _added(place)).items()
            }
    return figures


async def _added(place):
    columns = {
        "write": RunOptions(**place),
        "read-only": RunOptions(**place, access="read-only"),
        "hiding a file in cwd": RunOptions(**place, sandbox=Sandbox(hide=[".env"])),
    }
    figures = {}
    for name, options in columns.items():
        figures |= await _for_an_agent(name, options)

    async def gate(sandbox):
        or_throw(await command().run(["true"], sandbox=sandbox, **place))

    return figures | {"added to a gate": await _gap(lambda: gate(True), lambda: gate(False))}


async def _for_an_agent(name, options):
    async def run(shell):
        subprocess.run([shell, "-c", "true"], env=options.environ, check=True)  # noqa: ASYNC221

    async def nothing():
        pass

    async with open_confinement(options) as confinement:
        turn = await _gap(lambda: confinement.enforce(options), nothing)
        shell = await _gap(lambda: run(confinement.shell), lambda: run("/bin/bash"))
    return {f"added to a command, {name}": shell, f"added to a turn, {name}": turn}


async def _gap(confined, plain):
    """The difference of the medians, over alternating rounds."""
    samples = {confined: [], plain: []}
    for _ in range(ROUNDS):
        for work, seconds in samples.items():
            began = time.perf_counter()
            await work()
            seconds.append(time.perf_counter() - began)
    return (statistics.median(samples[confined]) - statistics.median(samples[plain])) * 1e3


def _furnish(root, entries):
    home, work = root / "home", root / "work"
    for name in (".ssh", ".aws", ".config/gh"):
        (home / name).mkdir(parents=True)
    for number in range(entries):
        (home / f"folder{number}").mkdir()
        (home / f".config/program{number}").mkdir()
    (work / ".git").mkdir(parents=True)
    (work / ".env").touch()
    return {"cwd": work, "env": {"HOME": str(home)}}
