"""What the user changes between a SIGKILL and the rerun stays the user's."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import trio

from orca_trio import CommandFailed, flow, git, or_throw
from orca_trio._workspace import trail
from orca_trio.testing import FakeBackend, Shell, WriteFile
from tests.flows.support import Memory
from tests.history.support import eventually

from .repositories import error_of, sh
from .test_own_changes import committed, shell, status

HOST = """
import os, trio
from orca_trio import flow
from orca_trio.testing import FakeBackend, Shell, WriteFile

async def main():
    async with flow(job="night"):
        steps = [WriteFile("work.log", "x"), Shell("echo job | tee first both; rm src/app.py")]
        await FakeBackend(steps).run("Go")
        os.kill(os.getpid(), 9)

trio.run(main)
"""


async def test_the_morning_after_a_sigkill(repo):
    shell("echo x > old; echo x > gone; git add .; git commit -m More; echo mine > notes")
    assert (await trio.run_process([sys.executable, "-c", HOST], check=False)).returncode == -9
    [file] = Path(os.environ["XDG_STATE_HOME"]).rglob("orca-trail-*")
    eventually(lambda: b"## " in file.read_bytes() and time.time() > file.stat().st_mtime + 0.02)
    shell("echo mine | tee -a notes later both; rm gone; git mv old moved")
    async with flow(job="night"):
        assert error_of(await git().commit_changes("x"), CommandFailed).stderr.split()[-1] == "both"
        shell("rm both")
        assert "work.log" in str(error_of(await git().commit_changes("x"), CommandFailed))
        shell("rm work.log")
        or_throw(await git().commit_changes("The job"))
    assert committed() == ["A first", "D src/app.py"]
    assert status() == [" D gone", "R  old -> moved", "?? later", "?? notes"]
    assert not list(file.parent.glob("orca-trail-*"))


@pytest.mark.parametrize("touched", ["later", "edited"])
async def test_the_morning_after_a_power_cut(repo, monkeypatch, touched):
    monkeypatch.setattr(trail, "_BEAT_SECONDS", 0.001)
    disk = Memory()
    async with flow(store=await disk.open()):
        [file] = repo.glob(".git/orca-trail-*")
        os.utime(file, (0, 0))
        eventually(lambda: file.stat().st_mtime > 0)
        await FakeBackend([WriteFile("edited", "job\n"), Shell("echo job > made")]).run("Go")
        at_the_cut = dict(disk.records)
        shutil.copy2(file, "../trail")
    Path("../trail").rename(file)
    shell(f"echo mine >> {touched}")
    os.utime(touched, (morning := time.time() + 5, morning))
    async with flow(store=await Memory(at_the_cut).open()):
        result = await git().commit_changes("The job")
    if touched == "edited":
        assert error_of(result, CommandFailed).stderr.split()[-1] == "edited"
    else:
        assert (committed(), sh("status", "--short")) == (["A edited", "A made"], "?? later")
    assert not list(repo.glob(".git/orca-trail-*"))
