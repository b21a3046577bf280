import errno
import os
import resource
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from orca_trio._process import descendants
from orca_trio._process.child import spawn
from orca_trio.testing import FakeClaude
from tests.support import processes_with, until


class Lab:
    """Finds the processes of one test, by a variable that only they carry."""

    def __init__(self, folder):
        self.folder = folder
        self.options = {"cwd": folder, "env": {"LAB": str(folder)}}

    def agent(self, *steps, **options):
        return FakeClaude(*steps, **self.options, **options)

    def spawn(self, *argv, **options):
        env = {**os.environ, **self.options["env"]}
        return spawn(argv, cwd=self.folder, env=env, on_stdout=len, on_stderr=len, **options)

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


@pytest.fixture
def exhaust(monkeypatch):
    """Makes the process table as unreadable as it is to a host with no descriptor to spare."""

    def refuse(*arguments):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    table = type(descendants.open_table())
    return lambda: [monkeypatch.setattr(table, name, refuse) for name in ("since", "describe")]


@contextmanager
def only_free(count):
    """Lowers `ulimit -n`, and holds all the descriptors but `count`. It yields those it holds."""
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, limits[1]))
    try:
        with suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(held.pop())
        yield held
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in held:
            os.close(descriptor)
