"""A history outlives kills and full disks, and stays within its bound."""

import errno
import os
import random

import pytest

from orca_trio import stage
from orca_trio._flows.history import writer
from orca_trio._flows.history.entries import PieceBegan
from orca_trio._flows.history.folders import JobFolder
from orca_trio.testing import FakeBackend

from .support import CRASH, job, outline, page, ran, shown, the_folder

BOUND = 60_000


def chatty(commands, ending="done"):
    events = (event for n in range(commands) for event in ran(f"step {n}", "output " * 9))
    return FakeBackend([*events, ending])


async def test_a_history_that_is_cut_anywhere_is_read_and_carried_on(tmp_path):
    async with job(tmp_path):
        await stage("plan", chatty(2).run, "Plän.")
    history = the_folder().history
    whole = history.read_bytes()
    for size in range(0, len(whole), 7):
        history.write_bytes(whole[:size])
        assert page(40)[0].startswith("✓ nightly")
    for size in random.Random(0).sample(range(len(whole)), 10):
        history.write_bytes(whole[:size] + b"\0\xff" * (size % 2))
        async with job(tmp_path):
            await FakeBackend("fine").run("Go.")
        assert (outline()[-1].split()[:2], shown()["status"]) == (["fake", "done"], "finished")


@pytest.fixture
def disk(monkeypatch):
    """Has room for `disk.room` more bytes of history and summaries."""

    class File:
        room = 0

        def __init__(self, path, mode, *, buffering, opener):
            self._file = open(path, mode, buffering=0, opener=opener)  # noqa: SIM115
            self.flush, self.fileno = self._file.flush, self._file.fileno

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

        def write(self, data):
            if not File.room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = self._file.write(data[: File.room])
            File.room -= written
            return written

    monkeypatch.setattr(writer, "open", File, raising=False)
    return File


async def test_a_full_disk_does_not_fail_the_job(tmp_path, disk, caplog):
    async with job(tmp_path):
        outcome = await stage("plan", chatty(3).run, "Plan.")
    assert outcome.result.output == "done"
    assert ["No space left" in each.message for each in caplog.records] == [True]
    assert page()


async def test_work_whose_end_could_not_be_written_is_not_called_killed(tmp_path):
    async with job(tmp_path):
        await chatty(1).run("Go.")
    history = the_folder().history
    history.write_bytes(history.read_bytes().partition(b"step 0")[0])
    assert (outline(), shown()["gaps"]) == (["fake unknown 1"], [writer.UNWRITTEN])


async def test_what_a_full_disk_refused_is_written_once_there_is_room(tmp_path, disk):
    disk.room = 30
    async with job(tmp_path):
        await stage("plan", chatty(3).run, "Plan.")
        disk.room = 10**9
    assert outline() == ["plan done 1", "  fake done 1"]
    assert (shown()["status"], shown()["gaps"]) == ("finished", [])


def test_what_cannot_be_written_takes_bounded_memory(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_UNWRITTEN_BYTES", 2000)
    (folder := JobFolder.of("nightly", tmp_path)).claim().release()
    file = writer.HistoryFile(folder)
    for number in range(1000):
        file.add(PieceBegan(number + 2, 1.0, 1, "stage", str(number)))
    disk.room = 10**9
    file.flush(None, last=True)
    assert folder.history.stat().st_size <= 2000
    assert (outline()[-1], shown()["gaps"]) == ("999 killed 1", [writer.UNWRITTEN])


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(writer, "MOST_BYTES", BOUND)
    monkeypatch.setattr(writer, "_BATCH_BYTES", BOUND // 20)


async def test_trimming_keeps_an_early_failure_and_every_stage(tmp_path, small):
    async with job(tmp_path):
        await stage("broken", chatty(100, CRASH).run, "Go.")
        for number in range(20):
            await stage(f"fine {number}", chatty(100).run, "Go.")
    assert BOUND // 2 < the_folder().history.stat().st_size <= BOUND
    broken, *fine = (whole := shown())["children"]
    assert (len(fine), whole["gaps"]) == (20, [writer.TRIMMED])
    assert {each["usage"]["input"] for each in fine} == {100}
    [run] = broken["children"]
    assert [step["text"] for step in run["steps"]] == [f"step {n}" for n in range(85, 100)]
    assert "it fell over" in run["error"]
    assert (len(fine[0]["children"][0]["steps"]), fine[-1]["children"][0]["answer"]) == (0, "done")


async def test_the_bound_holds_when_there_is_nothing_but_failures(tmp_path, small):
    async with job(tmp_path):
        for number in range(60):
            await FakeBackend(CRASH).run(f"{number} {'long ' * 300}")
    assert the_folder().history.stat().st_size <= BOUND
    assert shown()["children"][-1]["prompt"].startswith("59 ")
    assert "(and 59 more)" in shown()["error"]


async def test_reruns_that_skip_do_not_push_the_real_work_out(tmp_path, small, monkeypatch):
    monkeypatch.setattr(writer, "MOST_BYTES", BOUND // 4)
    for _ in range(20):
        async with job(tmp_path):
            for number in range(6):
                await stage(f"stage {number}", FakeBackend("done").run, "Go.")
    assert outline()[::2] == [f"stage {n} skipped 20" for n in range(6)]
    assert (outline()[1::2], shown()["gaps"]) == (["  fake done 1"] * 6, [])
