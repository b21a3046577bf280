"""A job's store and history are out of reach of what it runs."""

import shlex
from pathlib import Path

import pytest

from orca_trio import loop, until_gates_green
from orca_trio._flows.history.folders import jobs_folder
from orca_trio._sandbox import places
from orca_trio.testing import FakeBackend, Shell
from tests.history.support import job, shown, the_folder

from .conftest import needs_landlock


@pytest.mark.parametrize("moved", [False, True])
def test_the_folder_that_platformdirs_gives_is_hidden(world, monkeypatch, moved):
    monkeypatch.setenv("HOME", str(world.home))
    if not moved:
        monkeypatch.delenv("XDG_STATE_HOME")
    assert str(jobs_folder()) in places.credentials({})


@needs_landlock
@pytest.mark.parametrize("place", ["home", "temp", "cwd"])
async def test_neither_an_agent_nor_a_gate_can_read_or_change_a_job(world, monkeypatch, place):
    above = {"home": world.home, "temp": Path(world.env["TMPDIR"]), "cwd": world.work}[place]
    monkeypatch.setenv("XDG_STATE_HOME", str(above / "state"))
    async with job(world.work, env=world.env):
        folder = shlex.quote(str(the_folder().path))
        tries = [f"cat {folder}/job.json", f"touch {folder}/planted", f"rm {folder}/store.db"]
        tries += [f"mv {shlex.quote(str(above))}/state moved"]
        line = "".join(f"{each} && echo {n} >> reached; " for n, each in enumerate(tries))
        line += 'touch "$TMPDIR/scratch" && echo ran >> reached'
        agent = FakeBackend([Shell(line), "done"])
        await agent.run("Try.")
        await loop("fix").reason(agent, "Fix.").until(until_gates_green(["sh", "-c", line])).run()
    assert (world.work / "reached").read_text().split() == ["ran", "ran"]
    assert shown()["status"] == "finished"
    assert "state" not in str(world.git("status", "--porcelain"))
