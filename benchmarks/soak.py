"""Many conversations on the fake agent, 100 at a time, with random faults, cancels and timeouts.

Each must end in the one outcome that its script calls for, and nothing may be left afterwards.
"""

import collections
import gc
import os
import random
import sys
import tempfile
import time

import psutil
import trio

from orca_trio import Cancelled, Failed, Limits, Success, TextDelta, Timeouts
from orca_trio.testing import FakeClaude, Fault, HttpError, Say, Shell, Stall

AT_ONCE = 100
ALLOWED_GROWTH_MB = 6


def plays(answer):
    """By name: the script, the options, what the caller does, and the right ending."""
    say, stall, daemon = Say(answer), Stall(answer), Shell("sleep 600 & (sleep 601 &)")
    deaf = Fault.ignore("interrupt", "eof", "sigterm")
    noise = [Fault.write(b"{broken\n\xff\n"), Fault.write(b"x" * 999, repeat=99, stderr=True)]
    flood = Fault.write(b"x" * 1000, repeat=200)
    return {
        "plain": ([say], {}, "wait", "success"),
        "daemons": ([daemon, say], {}, "wait", "success"),
        "noise": ([*noise, say], {}, "wait", "success"),
        "lingers": ([deaf, say], {}, "wait", "success"),
        "retries": ([HttpError(500, times=2), say], {}, "wait", "success"),
        "crash": ([say, Fault.spawn("sleep 600"), Fault.exit(1)], {}, "wait", "crashed"),
        "auth": ([HttpError(401)], {}, "wait", "auth"),
        "long line": ([flood, stall], {"limits": Limits(line_bytes=99_999)}, "wait", "limit"),
        "idle": ([stall], {"timeouts": Timeouts(idle=0.2)}, "wait", "timeout"),
        "total": ([daemon, stall], {"timeouts": Timeouts(total=0.5)}, "wait", "timeout"),
        "cancel": ([daemon, stall], {}, "cancel", "cancelled"),
        "cancel, ignored": ([deaf, stall], {}, "cancel", "cancelled"),
        "scope": ([Shell("sleep 600")], {}, "leave", "cancelled"),
    }


async def converse(backend, number):
    dice, answer = random.Random(number), f"answer {number}"
    name, (steps, options, behaviour, expected) = dice.choice(list(plays(answer).items()))
    # A hundred interpreters starting on a small machine can make any one cleanup wait its turn.
    timeouts = options.get("timeouts", Timeouts())
    options["timeouts"] = Timeouts(120, timeouts.idle, timeouts.total, 120)
    texts = []
    with trio.CancelScope() as scope:
        async with backend.autonomous(FakeClaude.prompt(*steps), **options) as convo:
            if behaviour == "leave":
                scope.relative_deadline = dice.expovariate(2)
            async for event in convo.events():
                if isinstance(event, TextDelta):
                    texts.append(event.text)
                    if behaviour == "cancel":
                        await convo.cancel("enough")
    assert ending(convo.outcome, answer) == expected, (number, name, convo.outcome)
    spoke = expected in ("success", "crashed") or behaviour == "cancel"
    assert texts == [answer] or (not texts and not spoke), (number, name, texts)
    assert convo.signal.aborted == (expected == "cancelled"), (number, name)
    assert await convo.await_result() is convo.outcome
    return expected


def ending(outcome, answer):
    match outcome:
        case Success(result):
            return "success" if result.output == answer else "another's answer"
        case Cancelled():
            return "cancelled"
        case Failed(error):
            return error.kind


async def run_all(numbers, folder, endings):
    cold = FakeClaude(cwd=folder, env={"SOAK": folder, "TMPDIR": folder})

    async def worker():
        for number in numbers:
            endings.update([await converse(cold if number % 2 else warm, number)])

    async with cold.warm(limit=AT_ONCE) as warm, trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(worker)


def leftovers(folder):
    marked = [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("SOAK") == folder
    ]
    return {
        "processes": marked + [child.pid for child in psutil.Process().children()],
        "descriptors": psutil.Process().num_fds(),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "files": os.listdir(folder),
    }


async def main(total):
    endings, memory, began = collections.Counter(), [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder  # so that the host's own temporary files would show
        before = leftovers(folder)
        for part in range(4):
            await run_all(iter(range(total * part // 4, total * (part + 1) // 4)), folder, endings)
            assert leftovers(folder) == before, leftovers(folder)
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 2**20)
    assert endings.total() == total
    print(f"{total} conversations in {time.monotonic() - began:.0f} s: {dict(endings)}")
    print("host MB after each quarter:", *(f"{megabytes:.1f}" for megabytes in memory))
    assert memory[-1] - memory[0] < ALLOWED_GROWTH_MB


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 10_000)
