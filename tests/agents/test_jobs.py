"""A job that is killed in the middle of a real agent's run."""

import json
import signal
import subprocess
import sys

import pytest
import trio

from orca_trio import Success, flow, stage
from orca_trio.testing import Say, Shell, Stall
from tests.agents.helpers import everything_running, turns
from tests.flows.support import ROOT
from tests.support import until

pytestmark = pytest.mark.agents

DOOMED = """
import json, sys, trio, orca_trio

async def main(name, options, prompt):
    async with orca_trio.flow(job="job", cwd=options["cwd"]):
        await orca_trio.stage("work", getattr(orca_trio, name)(**options).run, prompt)

trio.run(main, sys.argv[1], json.loads(sys.argv[2]), sys.argv[3])
"""


@pytest.mark.parametrize("moment", ["in a command", "in a response"])
async def test_a_kill_repeats_no_finished_command(name, agent, model, moment):
    def noted(word):
        return Shell(f"echo {word} >> ledger; echo {word.upper()}-OUTPUT")

    async def stalled():
        if moment == "in a command":
            await until((model.workdir / "running").exists)
        else:
            await model.wait_for_request(lambda request: "SECOND-OUTPUT" in request.text)
            await until(lambda: len(turns(model)) == 3)

    stall = Shell("touch running; sleep 600") if moment == "in a command" else Stall("so far")
    model.when("Keep the ledger", noted("first"), noted("second"), stall)
    model.when("You were interrupted", noted("third"), Say("finished"))
    arguments = [name, json.dumps(model.options, default=str), "Keep the ledger"]
    host = await trio.lowlevel.open_process(
        [sys.executable, "-c", DOOMED, *arguments], cwd=ROOT, stdin=subprocess.DEVNULL
    )
    try:
        with trio.fail_after(120):
            await stalled()
    finally:
        host.kill()
    assert await host.wait() == -signal.SIGKILL
    await until(lambda: not everything_running(model))

    before = len(turns(model))
    async with flow(job="job", cwd=model.workdir):
        outcome = await stage("work", agent.run, "Keep the ledger")
    assert isinstance(outcome, Success), outcome
    assert (before, outcome.result.output) == (3, "finished")
    assert (model.workdir / "ledger").read_text().split() == ["first", "second", "third"]
    first, _ = turns(model)[before:]
    for remembered in ("Keep the ledger", "FIRST-OUTPUT\n", "SECOND-OUTPUT\n"):
        assert remembered in f"{first.text}\n"
