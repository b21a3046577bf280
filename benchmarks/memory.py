"""Weighs a host and its helpers from outside: `python -m benchmarks.memory PID`."""

import json
import os
import sys

import psutil

MIB = 2**20


def weigh(host):
    """All that the host has resident, and what each descendant but the agents adds to that."""
    helpers = [
        process
        for process in host.children(recursive=True)
        if process.pid != os.getpid() and "--verbose" not in process.cmdline()
    ]
    of_helpers = sum(helper.memory_full_info().uss for helper in helpers) / MIB
    return {
        "MB in all": host.memory_info().rss / MIB + of_helpers,
        "threads": host.num_threads(),
        "helpers": len(helpers),
        "their MB": of_helpers,
    }


if __name__ == "__main__":
    print(json.dumps(weigh(psutil.Process(int(sys.argv[1])))))
