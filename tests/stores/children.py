"""Scenarios that need a process of their own: `python -m tests.stores.children NAME KIND PATH`.

Each asserts for itself and prints one line, so that a test can tell that it ran to its end.
"""

import itertools
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import trio

from orca_trio import Ok

from .support import OPENERS, State, complaint, latest

KILLS = 200


def kills(open_store, path):
    """Forks writers from this warmed-up process, which has no thread to lose in a fork."""
    moments = random.Random(0)
    acknowledged = 0
    for _ in range(KILLS):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                trio.run(_verify_then_write, open_store, path, acknowledged, writer)
            except BaseException:  # noqa: ASYNC103  # a forked child must never return
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        os.close(writer)
        with open(reader, "rb") as reports:
            started = reports.readline()
            time.sleep(moments.uniform(0, 0.004))  # picks the moment; it waits for nothing
            os.kill(pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
            acknowledged = int([started, *reports][-1])
    trio.run(_verify_all, open_store, path, acknowledged)
    print(f"survived {KILLS} kills with {acknowledged} checkpoints")


def _numbered(count):
    return State(count, "x" * 5000)


async def _verify_then_write(open_store, path, acknowledged, reports):
    store = (await open_store(path, State)).unwrap()
    saved = len((await store.history()).unwrap())
    assert saved in (acknowledged, acknowledged + 1)
    assert await store.load() == Ok(_numbered(saved) if saved else None)
    assert await store.load_note("count", int, default=0) == Ok(saved)
    for count in itertools.count(saved + 1):
        os.write(reports, b"%d\n" % (count - 1))
        (await store.checkpoint(_numbered(count), notes={"count": count})).unwrap()


async def _verify_all(open_store, path, acknowledged):
    async with (await open_store(path, State)).unwrap() as store:
        states = (await store.merge((await store.history()).unwrap(), list)).unwrap()
    assert len(states) >= acknowledged > 0
    assert states == [_numbered(count + 1) for count in range(len(states))]


def full_disk(open_store, path):
    trio.run(_fill_the_disk, open_store, path)


async def _fill_the_disk(open_store, path):
    large, usual = State(2, "x" * 1_000_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    async with (await open_store(path, State)).unwrap() as store:
        first = (await store.checkpoint(State(1))).unwrap()
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, usual[1]))
        failure = complaint(await store.checkpoint(large, notes={"count": 2}))
        assert await store.history() == Ok([first])
        assert await store.load_note("count", int) == Ok(None)
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        (await store.checkpoint(large)).unwrap()
    assert await latest(open_store, path) == Ok(large)
    print(failure)


def holder(open_store, path):
    """Holds the store, and so would its forked child, until stdin closes."""
    store = trio.run(open_store, path, State).unwrap()
    trio.run(store.checkpoint, State(1)).unwrap()
    if os.fork() == 0:
        print(complaint(trio.run(store.checkpoint, State(2))), flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    scenario, kind, place = sys.argv[1:]
    globals()[scenario](OPENERS[kind], Path(place))
