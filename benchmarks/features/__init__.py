"""What is built on a run, each through its public interface and with the default sandbox.

Each case is run small and large. `growth` is the cost of a unit in the large case over its cost in
the small one, so much over 1 means a cost that grows faster than the job. The agents are fakes.
"""

import importlib
import os
import tempfile
from pathlib import Path

from benchmarks.features.cases import CASES, figures_of
from benchmarks.git import ISOLATION
from benchmarks.harness import sample, table

GROUPS = {
    "runs": "Around a run",
    "tracing": "With a tracer provider",
    "workspace": "In a repository",
    "services": "Served jobs",
    "commands": "The command line",
    "kit": "The testing kit",
}


async def report():
    for group, title in GROUPS.items():
        table(title, await in_a_new_home(group))


async def in_a_new_home(group, *only):
    """A group's figures, from a process that has none of this user's files or variables."""
    # Not in /tmp, which the sandbox would keep from commands if it held the home.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        env = {"HOME": folder, "PATH": os.defpath, **ISOLATION}
        return await sample("features.measure", group, *only, env=env)


async def measure(group, *only):
    importlib.import_module(f"{__name__}.{group}")
    rows = {}
    for case in CASES:
        if not only or case.work.__name__ in only:
            rows |= await figures_of(case, Path.home())
    return rows
