"""The job that the demo kills and runs again. It is a program, and works in its directory.

Its one argument is the command that the agent runs in the second stage. It prints the name and the
status of each stage that ends.
"""

from __future__ import annotations

import sys

import trio

from .._display import show_progress
from .._flows import flow, stage
from .._flows.watching import FlowRecord, WorkEnded
from ..testing._fake_claude import FakeClaude
from ..testing._steps import Say, Shell


async def plan_and_build(build_command: str) -> None:
    """The plan is appended, so its file shows how often that stage has run."""
    planner = FakeClaude(Shell("echo planned >> plan.txt"), Say("Here is the plan."))
    builder = FakeClaude(Shell(build_command), Say("It is built."))
    async with flow(job="demo", on_event=_print_ending), show_progress():
        await stage("plan", planner.run, "Make a plan.")
        await stage("build", builder.run, "Carry out the plan.")


def _print_ending(record: FlowRecord) -> None:
    if isinstance(ended := record.what, WorkEnded) and ended.kind == "stage":
        print(ended.name, ended.status, flush=True)


if __name__ == "__main__":
    trio.run(plan_and_build, sys.argv[1])
