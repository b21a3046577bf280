"""Kills, full disks and locks, with real processes."""

import subprocess
import sys
from pathlib import Path

import trio

from orca_trio import Ok

from .support import State, complaint, latest

ROOT = Path(__file__).parents[2]


def start(scenario, kind, path):
    argv = [sys.executable, "-m", "tests.stores.children", scenario, kind, path]
    return subprocess.Popen(
        argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def play(scenario, kind, path):
    with start(scenario, kind, path) as child:
        output, _ = child.communicate()
    assert child.returncode == 0
    return output


def test_kills_lose_no_acknowledged_checkpoint(kind, path):
    assert play("kills", kind, path).startswith("survived 200 kills")
    assert not list(path.parent.rglob("*.tmp"))


def test_a_full_disk_is_an_error_that_passes(kind, path):
    assert "try again" in play("full_disk", kind, path)
    assert not list(path.parent.rglob("*.tmp"))


def test_the_lock_dies_with_its_owner_though_a_child_lives_on(kind, open_store, path):
    with start("holder", kind, path) as owner:
        assert "not to its forks" in owner.stdout.readline()
        assert "locked by another writer" in complaint(trio.run(latest, open_store, path))
        owner.kill()
        owner.wait()
        assert trio.run(latest, open_store, path) == Ok(State(1))
        owner.stdin.close()
        assert owner.stdout.read() == ""  # the forked child has ended too


async def test_another_name_for_a_store_meets_the_same_lock(open_store, path, tmp_path):
    async with (await open_store(path, State)).unwrap():
        (tmp_path / "link").symlink_to(path)
        assert "locked" in complaint(await open_store(tmp_path / "link", State))
