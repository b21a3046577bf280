"""A job with fan-out, worktrees, stages, a loop and a review, for a test to kill again and again.

Its agents keep nothing in memory, so that each process of the job is answered alike. It kills
itself a given time after a given number of records, and prints each stage that it finishes.
"""

import itertools
import os
import signal
import sys
import threading
from functools import partial

import trio

from orca_trio import (
    Outcome,
    WorkEnded,
    command,
    fan_out,
    flow,
    git,
    loop,
    or_throw,
    review_and_fix,
    stage,
    until_gates_green,
)
from orca_trio.testing import Answer, FakeBackend, WriteFile

PARTS = ("lexer", "parser", "printer")
MERGE = ["git", "merge", "--quiet", "--no-edit"]


def respond(call):
    cwd, words = call.options.cwd, call.prompt.split()
    if call.options.access == "read-only":
        if words[0] == "Plan":
            return Answer(list(PARTS))
        faulty = (cwd / "parser.code").read_text() == "parser\n"
        return Answer({"findings": [{"path": "parser.code", "problem": "terse"}] * faulty})
    if words[0] == "Write":
        return [WriteFile(f"{words[1]}.{words[2]}", f"{words[1]}\n"), WriteFile(words[2], "shared")]
    if words[0] == "Count":
        return [WriteFile(f"count.{words[1]}", "begun"), WriteFile(f"counted.{words[1]}", "done")]
    return WriteFile("parser.code", "a whole parser\n")


async def build(agent, part):
    async with git().worktree() as made:
        branch = or_throw(made).branch
        for kind in ("code", "docs"):
            await stage(f"{part} {kind}", agent.run, f"Write {part} {kind}")
        commit = await stage(f"commit {part}", git().commit_changes, f"Add the {part}")
        return commit.map(lambda _: branch)


async def merge(branch) -> None:
    await command().run(["git", "merge", "--abort"])
    or_throw(await command().run([*MERGE, branch]))


async def job(agent, on_event):
    async def plan() -> Outcome[list[str]]:
        return await agent.run("Plan it", schema=list[str], access="read-only")

    counting = loop("count").reason(agent, lambda cycle: f"Count {cycle.iteration}")
    async with flow(job="overnight", token_budget=10_000_000, sandbox=False, on_event=on_event):
        parts = (await stage("plan", plan)).result.structured
        branches = await fan_out([partial(build, agent, part) for part in parts])
        for part, branch in zip(parts, branches, strict=True):
            await stage(f"merge {part}", merge, or_throw(branch))
        assert or_throw(await counting.until(until_gates_green(["cat", "count.2"])).run()).converged
        assert or_throw(await review_and_fix(agent)).converged
        or_throw(await stage("commit", git().commit_changes, "Count, and mend the parser"))


def main(records, seconds):
    def watch(record):
        if isinstance(ended := record.what, WorkEnded) and ended.kind == "stage":
            print(f"{ended.status} {ended.name}", flush=True)
        if next(numbers) == records:
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()

    numbers = itertools.count(1)
    trio.run(job, FakeBackend(respond), watch)
    print(next(numbers), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
