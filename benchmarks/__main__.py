"""`python -m benchmarks [SECTION...]`, through `nox -s bench`, with nothing else running."""

import functools
import platform
import sys
from importlib.metadata import version

import trio

from benchmarks import (
    features,
    git,
    jobs,
    loops,
    machine,
    real,
    sandbox,
    sharing,
    stores,
    streams,
    translators,
    wide,
)
from benchmarks.harness import table


def figures(title, measure):
    def run():
        table(title, {name: {"": value} for name, value in measure().items()})

    return run


SECTIONS = {
    "streams": functools.partial(trio.run, streams.report),
    "real": functools.partial(trio.run, real.report),
    "sharing": functools.partial(trio.run, sharing.report),
    "translators": functools.partial(trio.run, translators.report),
    "wide": functools.partial(trio.run, wide.report),
    "features": functools.partial(trio.run, features.report),
    "sandbox": figures("Confinement", functools.partial(trio.run, sandbox.measure)),
    "git": functools.partial(trio.run, git.report),
    "stores": figures("Stores", functools.partial(trio.run, stores.measure)),
    "jobs": functools.partial(trio.run, jobs.report),
    "loops": figures("Loops and fan-out", functools.partial(trio.run, loops.measure)),
    "machine": figures("The stateful test", machine.measure),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"no section {unknown.pop()!r}; there are: {', '.join(SECTIONS)}")
    names = ("trio", "claude-agent-sdk", "openai-codex", "agentabi", "dbos")
    packages = (f"{name} {version(name)}" for name in names)
    print(f"Python {platform.python_version()} on {platform.platform()};", ", ".join(packages))
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
