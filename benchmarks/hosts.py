"""One sample of `streams`: `python -m benchmarks.hosts MEASURE CONTENDER CLI [NUMBER...]`.

This process is the host. It imports nothing of weight but the contender and its event loop.
"""

import fcntl
import json
import os
import subprocess
import sys
import time

from benchmarks.contenders import CONTENDERS, side_by_side

MIB = 2**20
DELTAS_IN_A_MESSAGE = 10_000  # a message is repeated whole, and agentabi's lines end at 64 KiB
GREETING = "hello"
GREET = ("say", {"text": GREETING})


def prompt_for(*acts):
    return f"go\nscript: {json.dumps(acts)}"


class Gate:
    """A locked file, at which agents wait until the host opens it."""

    def __init__(self, cli, name):
        path = os.path.join(os.path.dirname(cli), name)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self.wait = ("wait_at", {"gate": path})

    def open(self):
        """Let them go on, and tell them all the same moment to count from."""
        os.write(self._descriptor, b"%f" % (time.monotonic() + 0.3))
        os.close(self._descriptor)


def burst(name, cli, count):
    converse, texts = CONTENDERS[name](), []
    say = ("say", {"text": "token", "repeat": DELTAS_IN_A_MESSAGE})
    prompt = prompt_for(*[say] * (count // DELTAS_IN_A_MESSAGE))
    began = time.process_time()
    side_by_side(name, converse, cli, [prompt], texts.append)
    cpu = time.process_time() - began
    assert "".join(texts) == "token" * (DELTAS_IN_A_MESSAGE if name == "run()" else count)
    return {"CPU µs an event": cpu / count * 1e6}


def paced(name, cli, conversations=100, count=300, gap=0.01):
    # No agent starts or exits while another ticks.
    start, end = Gate(cli, "start"), Gate(cli, "end")
    greetings, delays, cpu = [], [], []

    def on_text(text):
        if text == GREETING:
            greetings.append(text)
            if len(greetings) == conversations:
                start.open()
        else:
            delays.append(time.monotonic() - float(text))
            if len(delays) in (1, conversations * count):
                cpu.append(time.process_time())
                if len(cpu) == 2:
                    end.open()

    offsets = (gap * number / conversations for number in range(conversations))
    ticks = (("ticks", {"offset": offset, "count": count, "gap": gap}) for offset in offsets)
    prompts = [prompt_for(GREET, start.wait, act, end.wait) for act in ticks]
    side_by_side(name, CONTENDERS[name](), cli, prompts, on_text)
    p99 = sorted(delays)[len(delays) * 99 // 100]
    return {"CPU µs an event": (cpu[1] - cpu[0]) / len(delays) * 1e6, "p99 ms": p99 * 1e3}


def idle(name, cli, conversations=100):
    gate, greetings, figures = Gate(cli, "end"), [], {}

    def on_text(text):
        greetings.append(text)
        if len(greetings) == conversations:
            weigh = [sys.executable, "-m", "benchmarks.memory", str(os.getpid())]
            figures.update(json.loads(subprocess.check_output(weigh)))
            gate.open()

    prompts = [prompt_for(GREET, gate.wait)] * conversations
    side_by_side(name, CONTENDERS[name](), cli, prompts, on_text)
    return figures


def long_line(name, cli, mebibytes):
    converse, sizes = CONTENDERS[name](), []
    event = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "@"}}
    message = {"type": "stream_event", "event": event, "uuid": "u", "session_id": "s"}
    opening, closing = (json.dumps(message) + "\n").split("@")
    parts = [(opening, 1), ("x" * 1024, 1024 * mebibytes), (closing, 1)]
    acts = [("write", {"data": data, "repeat": n, "stderr": False}) for data, n in parts]
    before, began = peak_bytes(), time.process_time()
    try:
        side_by_side(name, converse, cli, [prompt_for(*acts)], lambda text: sizes.append(len(text)))
    except ValueError as error:
        return {f"failures with {error!r}": 1}
    cpu = time.process_time() - began
    assert sizes == [mebibytes * MIB]
    return {"CPU ms": cpu * 1e3, "peak, in lines": (peak_bytes() - before) / sizes[0]}


def peak_bytes():
    """Not `ru_maxrss`, which starts at the peak of the process that spawned this one."""
    with open("/proc/self/status") as status:
        [kibibytes] = (line.split()[1] for line in status if line.startswith("VmHWM:"))
    return int(kibibytes) * 1024


if __name__ == "__main__":
    measure, name, cli, *numbers = sys.argv[1:]
    print(json.dumps(globals()[measure](name, cli, *map(json.loads, numbers))))
