import os
import sys

import psutil
import pytest

from orca_trio._process import descendants
from orca_trio.testing import FakeClaude
from tests.support import processes_with, until


class Lab:
    """Finds the processes of one test, by a variable that only they carry."""

    def __init__(self, folder):
        self.folder = folder
        self.options = {"cwd": folder, "env": {"LAB": str(folder)}}

    def agent(self, *steps, **options):
        return FakeClaude(*steps, **self.options, **options)

    def running(self):
        return processes_with("LAB", str(self.folder))

    async def pid_in(self, name):
        file = self.folder / name
        await until(lambda: file.exists() and file.read_text().endswith("\n"))
        return int(file.read_text())


@pytest.fixture
def lab(tmp_path):
    descriptors, children = os.listdir("/dev/fd"), psutil.Process().children()
    lab = Lab(tmp_path)
    yield lab
    left = lab.running()
    for process in left:
        process.kill()
    assert left == []
    assert psutil.Process().children() == children, "not even a zombie or a guardian"
    assert len(os.listdir("/dev/fd")) <= len(descriptors)


@pytest.fixture(params=["ProcTable", "PortableTable"][sys.platform != "linux" :])
def table(request, monkeypatch):
    chosen = getattr(descendants, request.param)
    monkeypatch.setattr(descendants, "open_table", chosen)
    monkeypatch.setattr("orca_trio._process.child.open_table", chosen)
