"""What this host can enforce."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Mapping

import attrs

from . import linux, macos

PYTHON = os.path.realpath(getattr(sys, "_base_executable", None) or sys.executable or "")
"""What runs the launcher. A virtual environment's own would be in the agent's reach."""
PLAIN_SHELL = "/bin/sh"


@attrs.frozen
class Mechanism:
    """The means to confine a command, or the lack of any."""

    lack: str | None = None
    """Why nothing can be confined here, if that is so."""
    landlock: int = 0
    """The version of Landlock's interface. On macOS it is 0."""
    cuts_network: bool = False
    """Whether a command can be kept off the network, which a read-only shell needs too."""


def real_bash(environ: Mapping[str, str]) -> str:
    """The shell that runs commands, which is `PLAIN_SHELL` if there is no bash. This blocks."""
    # Not by the run's PATH alone, which `inherit_env=False` may have left out.
    found = shutil.which("bash", path=environ.get("PATH")) or shutil.which("bash")
    return os.path.abspath(found or PLAIN_SHELL)


@functools.cache
def mechanism() -> Mechanism:
    """Ask the system, once. No process is started."""
    if not os.path.isfile(PYTHON) or getattr(sys, "frozen", False):
        return Mechanism("there is no Python executable to start commands with")
    if sys.platform == "darwin" and os.access(macos.PROGRAM, os.X_OK):
        return Mechanism(cuts_network=True)
    if sys.platform != "linux":
        return Mechanism("the system has neither Landlock nor Seatbelt")
    from . import launcher  # it loads only on POSIX

    try:
        version = launcher.landlock_version()
    except OSError:
        return Mechanism("the kernel has no Landlock, which came with Linux 5.13, or has it off")
    try:
        launcher.require_seccomp()
    except OSError:
        return Mechanism(landlock=version)
    return Mechanism(landlock=version, cuts_network=linux.system_calls() is not None)
