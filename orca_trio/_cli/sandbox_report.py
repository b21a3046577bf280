"""What `orca-trio doctor` says of the sandbox. What only trying can tell is tried."""

from __future__ import annotations

import tempfile

import trio

from .._display.text import GOOD, WARNING, StyledPart, one_line
from .._planted.guarding import unwatched
from .._sandbox import host, linux
from .._values.errors import Err
from .._values.sandbox import Sandbox
from .._workspace import command

_WAY_OUT = "`run` needs --no-sandbox (in Python, sandbox=False), which suits a container"


async def examine_sandbox(patience: float) -> list[tuple[StyledPart, str]]:
    """A mark and a line for each thing that this host can or cannot enforce."""
    mechanism = host.mechanism()
    if lack := mechanism.lack or await _why_not(Sandbox(), patience):
        return [(WARNING, f"none, as {lack}"), (WARNING, _WAY_OUT)]
    if mechanism.landlock:
        lines = [(GOOD, f"Landlock {mechanism.landlock} confines commands")]
        lines += [(WARNING, lack) for lack in linux.lacks(mechanism.landlock)]
    else:
        lines = [(WARNING, "Seatbelt starts a command, but our profile is untried on macOS")]
    if mechanism.cuts_network:
        lines.append((GOOD, "the network can be turned off, so a read-only run has a shell"))
    else:
        lines.append((WARNING, "the network cannot be turned off, so a read-only run has no shell"))
    hiding = "be hidden inside a writable folder"
    if await _why_not(Sandbox(hide=["private"]), patience) is None:
        return [*lines, (GOOD, f"a file can {hiding}")]
    return [*lines, (WARNING, f"no file can {hiding}, which takes a user namespace")]


async def _why_not(sandbox: Sandbox, patience: float) -> str | None:
    """Why no command can be started in this sandbox, in a scratch folder with a file `private`."""
    with tempfile.TemporaryDirectory(prefix="orca-trio-doctor-") as folder, unwatched():
        await trio.Path(folder, "private").touch()
        # With a home that does not exist, no package cache is made in the user's.
        env = {"HOME": f"{folder}/home"}
        tried = await command().run(
            ["/bin/sh", "-c", ""], cwd=folder, env=env, sandbox=sandbox, timeout=patience
        )
    return one_line(str(tried.err_value), 400) if isinstance(tried, Err) else None
