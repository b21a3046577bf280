"""A service to be killed: `python host.py LIMIT KEY...`, in a folder of its own.

With keys it runs those and ends. With none it takes deliveries, on the socket that is its stdin.
It appends to the file `log`, and a job's key says what the job does.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import trio

from orca_trio import command, stage
from orca_trio.serving import Trigger, _queue, _traces, serve, webhook

LOG = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
running = 0


def log(*words):
    os.write(LOG, f"{' '.join(map(str, words))}\n".encode())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def work_while_held():
    time.sleep(0.2)
    log("working")
    while os.path.exists("hold"):
        time.sleep(0.1)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.1)


async def step(key: str, number: int) -> None:
    await trio.sleep(0.003)
    log("step", key, number)


async def handle(trigger):  # noqa: C901  # one branch for each key
    global running
    running += 1
    log("began", key := trigger.key, running)
    if key == "poison":
        await stage("step", step, key, os.getpid())  # it runs every time, which is no progress
        await until(lambda: running > 1)
        die()
    elif key == "slow poison":
        await until(lambda: "began long" in Path("log").read_text())
        await trio.to_thread.run_sync(lambda: (time.sleep(0.05), die()))
    elif key == "thread":
        await trio.to_thread.run_sync(lambda: (time.sleep(0.05), die()))
    elif key == "child":
        await command().run(["kill", "-9", str(os.getpid())], sandbox=False)
    elif key == "glutton":  # it plays the kernel's part too
        await trio.sleep(0.05)
        Path("vmstat").write_text(f"pgfault 1\noom_kill {time.time_ns()}\n")
        trio.lowlevel.current_trio_token().run_sync_soon(die)
        await trio.sleep_forever()
    elif key == "busy":
        await trio.to_thread.run_sync(work_while_held)
    elif key == "blocking":
        time.sleep(0.2)  # noqa: ASYNC251
    elif key == "stumbling":
        await stage("step", step, key, 0)
        if not os.path.exists("fell"):
            os.mkdir("fell")
            die()
    elif key == "last breath":
        trio.lowlevel.current_trio_token().run_sync_soon(die)
    elif key == "long":
        await until(lambda: running == 1 and not os.path.exists("hold"))
    else:
        await stage("step", step, key, 0)
    running -= 1
    log("ended", key)


async def given(keys):
    for key in keys:
        yield Trigger(key)


async def main(limit, *keys):
    for name, value in os.environ.items():
        if name.startswith("QUEUE_"):
            setattr(_queue, name.removeprefix("QUEUE_"), int(value))
    _traces.CLUE_SECONDS = float(os.environ.get("CLUE_SECONDS", _traces.CLUE_SECONDS))
    _traces._KERNEL_COUNTS = Path("vmstat")
    service = partial(serve, handle, name="svc", limit=int(limit))
    if keys:
        await service(given(keys))
        return
    import hypercorn.trio

    hook = webhook(secret=os.environ["HOOK_SECRET"])
    async with trio.open_nursery() as nursery:
        await nursery.start(service, hook)
        await hypercorn.trio.serve(
            hook, hypercorn.Config.from_mapping(bind="fd://0", errorlog=None)
        )


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
