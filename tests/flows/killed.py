"""Runs the page's `build_feature` in a process of its own, for a test to kill."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import trio

import orca_trio
from tests.flows.support import ROOT, load_examples

REQUEST = "Add two files"


@asynccontextmanager
async def doomed_build(folder, backend="fake", **options):
    """Gives the process, and SIGKILLs it when the block ends."""
    process = await trio.lowlevel.open_process(
        [sys.executable, "-m", "tests.flows.killed", backend, json.dumps(options, default=str)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
    )
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


def _fake():
    from orca_trio.testing import Answer, FakeBackend, Stall, WriteFile

    def stall(call):
        print(call.prompt, flush=True)
        return Stall()

    return FakeBackend(Answer(["write one", "write two"]), WriteFile("one.txt", "1\n"), stall)


if __name__ == "__main__":
    name, options = sys.argv[1], json.loads(sys.argv[2])
    agent = _fake() if name == "fake" else getattr(orca_trio, name)(**options)
    sys.exit(f"it ended by itself: {trio.run(load_examples().build_feature, agent, REQUEST)}")
