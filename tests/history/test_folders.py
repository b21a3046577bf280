import fcntl
import os
import stat
import threading
from pathlib import Path

import pytest
import trio

from orca_trio import FileSystemError, stage
from orca_trio._flows.history.folders import JobFolder, all_job_folders, jobs_folder
from orca_trio.testing import FakeBackend

from .support import job, shown, the_folder


async def test_a_job_is_known_by_its_repository_and_any_name(tmp_path):
    names = ["a", "A", "../a", "/", "a" * 5000, "a\0b\n", "\udcff"]
    jobs = {(name, tmp_path / place) for name in names for place in ("one", "two")}
    for name, place in jobs:
        place.mkdir(exist_ok=True)
        async with job(place, name):
            pass
    assert {(each.name, each.repository) for each in all_job_folders()} == jobs
    assert {each.path.parent for each in all_job_folders()} == {jobs_folder()}


async def test_only_the_user_can_read_it(tmp_path):
    earlier = os.umask(0)
    try:
        async with job(tmp_path):
            await stage("plan", FakeBackend("a plan").run, "Plan.")
            folders, files = [jobs_folder(), the_folder().path], list(the_folder().path.iterdir())
            assert {stat.S_IMODE(each.stat().st_mode) for each in folders} == {0o700}
            files = [each for each in files if each.suffix != ".new"]
            assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    finally:
        os.umask(earlier)


def test_a_relative_state_folder_is_ignored(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "state")
    assert jobs_folder().is_relative_to(Path.home())


async def test_a_state_folder_that_cannot_be_made_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(FileSystemError, match="Not a directory"):
        async with job(tmp_path):
            pass


async def test_a_running_job_is_neither_started_again_nor_forgotten(tmp_path):
    async with job(tmp_path):
        with pytest.raises(FileSystemError, match="'nightly' is running already"):
            async with job(tmp_path):
                pass
        with pytest.raises(FileSystemError, match="running already"):
            the_folder().forget()
        assert shown()["status"] == "running"
    assert [start["status"] for start in shown()["starts"]] == ["finished"]


async def test_somebody_who_only_looks_does_not_keep_a_job_from_starting(tmp_path):
    async with job(tmp_path):
        pass
    with open(the_folder().path / "lock") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        threading.Timer(0.05, fcntl.flock, (looking, fcntl.LOCK_UN)).start()
        async with job(tmp_path):
            pass
    assert len(shown()["starts"]) == 2


def test_forgetting_never_lets_two_holders_in(tmp_path):
    folder, holders, crowds = JobFolder.of("nightly", tmp_path), [], []

    def hold():
        lock = folder.claim()
        holders.append(lock)
        try:
            lock.confirm()
            crowds.append(len(holders))
        finally:
            holders.remove(lock)
            lock.release()

    def repeat(action):
        tries = 0
        while tries < 60 or len(crowds) < 10:  # every try of one thread can meet another's hold
            tries += 1
            try:
                action()
            except FileSystemError as error:
                if "running already" not in str(error):
                    crowds.append(error)

    actions = (hold, hold, folder.forget, folder.forget, folder.is_running)
    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert set(crowds) == {1}


async def test_a_cancel_at_any_moment_leaves_no_lock_and_no_thread(tmp_path):
    for checkpoints in range(40):
        async with trio.open_nursery() as nursery:

            async def work():
                async with job(tmp_path):
                    await trio.sleep_forever()

            nursery.start_soon(work)
            for _ in range(checkpoints * 3):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert not any(folder.is_running() for folder in all_job_folders())
        assert "orca_trio history" not in [each.name for each in threading.enumerate()]
