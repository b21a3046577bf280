"""The fake Claude, with acts to wait for the other agents and to send deltas that tell the time.

It also takes a prompt as its last argument, which is how agentabi gives one.
"""

import fcntl
import json
import os
import sys
import time

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../orca_trio/testing"))

import _fake_claude_process as process


def wait_at(turn, gate):
    with open(gate) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        turn.start = json.load(file)


def ticks(turn, offset, count, gap):
    turn._begin()
    before, after = turn._delta(type="text_delta", text="@").split(b"@")
    for tick in range(count):
        time.sleep(max(0, turn.start + offset + tick * gap - time.monotonic()))
        os.write(1, b"%b%.6f%b" % (before, time.monotonic(), after))


process.ScriptedTurn.wait_at = wait_at
process.ScriptedTurn.ticks = ticks
if sys.argv[-2:-1] == ["--"]:
    turn = process.ScriptedTurn(process.HostPipes(), process.first_session({}), None, [])
    turn._play(process.script_in(sys.argv[-1]))
else:
    process.main("[]", "[]", *sys.argv[1:])
