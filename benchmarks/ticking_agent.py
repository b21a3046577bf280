"""The fake Claude, with one more act: deltas that carry the time at which they were sent."""

import os
import sys
import time

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../orca_trio/testing"))

import _fake_claude_process as process


def ticks(turn, start, count, gap):
    turn.say("")
    turn._begin()
    before, after = turn._delta(type="text_delta", text="@").split(b"@")
    for tick in range(count):
        time.sleep(max(0, start + tick * gap - time.monotonic()))
        os.write(1, b"%b%.6f%b" % (before, time.monotonic(), after))
    time.sleep(1)  # so that no agent's exit disturbs another's last ticks


process.ScriptedTurn.ticks = ticks
process.main("[]", "[]", *sys.argv[1:])
