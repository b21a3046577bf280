import os
import socket
import tempfile
from pathlib import Path

import attrs
import pytest

from orca_trio._sandbox import host
from orca_trio.adapter import RunOptions, open_confinement
from tests import probes

needs_landlock = pytest.mark.skipif(
    not (host.mechanism().landlock >= 3 and host.mechanism().cuts_network),
    reason="this host has no Landlock that can enforce the whole table",
)


@attrs.frozen
class World:
    """A home and a repository side by side, outside the temp folders that commands may change."""

    home: Path
    work: Path
    env: dict

    def options(self, **given):
        env = {**self.env, **given.pop("env", {})}
        return RunOptions(**{"cwd": self.work, "env": env, "inherit_env": False, **given})

    async def bounds(self, **given):
        async with open_confinement(options := self.options(**given)) as confinement:
            return await confinement.enforce(options, by_agent=True)

    async def can(self, tried, **given):
        """Which of the probes succeed in a confined shell."""
        async with open_confinement(options := self.options(**given)) as confinement:
            await confinement.enforce(options)
            return await probes.succeeding(tried, [confinement.shell], options)

    def git(self, *arguments, cwd=None):
        return probes.git(cwd or self.work, self.env, *arguments)


@pytest.fixture
def world():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        root = Path(folder).resolve()
        home, work = root / "hóme", root / "work"
        for path in (home, work, root / "tmp"):
            path.mkdir()
        env = {
            "HOME": str(home),
            "PATH": os.environ["PATH"],
            "TMPDIR": str(root / "tmp"),
            **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Tests"),
            **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "tests@example.invalid"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "NPM_TOKEN": "passed",
            **probes.SECRET_VARIABLES,
        }
        probes.furnish(home, work)
        probes.git(work, env, "init", "--initial-branch=main")
        yield World(home, work, env)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def host_with(monkeypatch):
    """Makes the host seem to have another mechanism."""
    return lambda mechanism: monkeypatch.setattr(host, "mechanism", lambda: mechanism)
