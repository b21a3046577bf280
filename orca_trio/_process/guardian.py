"""Cleans up after a host that is killed without a chance to do so itself.

The host has one guardian, for as long as it has a child or a will. It is a shell that reads
lines from a socket whose other end only the host holds, and so it costs next to nothing. It keeps
one environment variable for each live child, which the host sets before the child starts and
unsets once the child has been swept. If the socket closes, the host is gone: the shell becomes a
Python that runs `descendants.py`, which kills the families that those variables name. The
folders that confine their commands are kept track of, and removed, in the same way. A stored flow
leaves a *will* there too: a program that is run last, to record how the host left its files.

The guardian has descriptors of its own, so a host that has none left can also ask it to do a sweep.
A thread waits for the guardian's death, and starts another that knows all the live children.

Every function here blocks, and may be called from any thread.
"""

from __future__ import annotations

import binascii
import marshal
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from . import descendants
from .descendants import (
    FAMILY_VARIABLE_PREFIX,
    FOLDER_VARIABLE_PREFIX,
    WILL_VARIABLE_PREFIX,
    Family,
)
from .descriptors import using_reserve
from .pipes import Descriptor, fork_guard, write_to_pipe

if TYPE_CHECKING:
    from importlib.abc import InspectLoader

# SIGPIPE is ignored because the host may die while it is being answered.
_SCRIPT = """exec 2>/dev/null; trap '' PIPE
while read -r verb rest; do case $verb in
set) export "$rest";;
unset) unset "$rest";;
sweep) "$@" $rest </dev/null >/dev/null; echo $?;;
esac; done
exec "$@" >/dev/null"""

# The sweep's code is read on import and handed over in the environment. By the time it is needed
# the package's files may have been replaced, and in a zip they never were files.
_CODE_VARIABLE = "ORCA_TRIO_SWEEP"
_CODE = cast("InspectLoader", descendants.__loader__).get_code(descendants.__name__)
_RUN_CODE = (
    "import binascii, marshal, os; "
    f"exec(marshal.loads(binascii.a2b_base64(os.environ['{_CODE_VARIABLE}'])))"
)
# On Linux the sweep needs no site-packages, so it starts sooner and outlives a deleted virtual
# environment. Elsewhere it needs psutil.
_PYTHON = (
    (os.path.realpath(sys.executable or ""), "-I", "-S")
    if sys.platform == "linux"
    else (sys.executable, "-P")
)
_ANSWER_SECONDS = 15
_RESTART_SECONDS = 0.05


def guard(family: Family) -> None:
    """Have the family killed if the host dies. Call it again once the family has its root."""
    _guardian.remember(FAMILY_VARIABLE_PREFIX + family.mark, family.describe())


def release(family: Family) -> None:
    """Stop guarding the family. If it was the last, the guardian has gone when this returns."""
    _guardian.forget(FAMILY_VARIABLE_PREFIX + family.mark)


def guard_folder(path: str) -> None:
    """Have a folder removed if the host dies, once its children have been killed."""
    _guardian.remember(_folder_variable(path), os.fsencode(path).hex())


def release_folder(path: str) -> None:
    """Stop guarding a folder, and first remove what a host short of descriptors has left of it."""
    if os.path.lexists(path):
        with suppress(OSError):
            _guardian.ask(f"sweep remove {os.fsencode(path).hex()}")
    _guardian.forget(_folder_variable(path))


def _folder_variable(path: str) -> str:
    return FOLDER_VARIABLE_PREFIX + os.fsencode(os.path.basename(path)).hex()


def leave_will(file: Path, argv: Sequence[str], directory: Path) -> None:
    """Have a program run if the host dies, after the sweep, and its output added to a file."""
    words = map(os.fsencode, [str(file), str(directory), *argv])
    _guardian.remember(_will_variable(file), b"\0".join(words).hex())


def revoke_will(file: Path) -> None:
    """Undo `leave_will`."""
    _guardian.forget(_will_variable(file))


def _will_variable(file: Path) -> str:
    return WILL_VARIABLE_PREFIX + os.fsencode(file.name).hex()


def sweep_for_host(family: Family, *order: str) -> bool:
    """Have the guardian do `family.carry_out(*order)`. True if nothing survived."""
    return _guardian.ask(" ".join(["sweep", family.describe(), *order])) == b"0"


class _GuardianShell:
    """One guardian process, and the host's end of its socket."""

    def __init__(self, families: dict[str, str]) -> None:
        with fork_guard.lock:
            self._lifeline, theirs = (Descriptor(end.detach()) for end in socket.socketpair())
        code = binascii.b2a_base64(marshal.dumps(_CODE)).decode()
        try:
            os.set_blocking(self._lifeline.number, False)
            os.set_blocking(theirs.number, True)  # `socket.setdefaulttimeout` would undo this
            self.process = fork_guard.popen(
                ["/bin/sh", "-c", _SCRIPT, "orca-trio-guardian", *_PYTHON, "-c", _RUN_CODE],
                (theirs, theirs, theirs),
                cwd="/",
                env={**os.environ, **families, _CODE_VARIABLE: code},
            )
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            theirs.close()

    def tell(self, line: str) -> bool:
        """Send a line. False if the shell is dead, or so far behind that the line did not fit."""
        data = f"{line}\n".encode()
        with suppress(OSError):
            return write_to_pipe(self._lifeline.number, data) == len(data)
        return False

    def answer(self) -> bytes:
        """The next line from the shell, or nothing if it has died or takes too long."""
        poller = select.poll()
        poller.register(self._lifeline.number, select.POLLIN)
        poller.poll(_ANSWER_SECONDS * 1000)
        with suppress(OSError):
            return os.read(self._lifeline.number, 64).strip()
        return b""

    def end(self) -> None:
        """Kill the shell before closing the socket, which it would take for the host's death."""
        self.process.kill()
        self.process.wait()
        self._lifeline.close()


class _Guardian:
    """The families that are guarded, and the shell that guards them at present."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._families: dict[str, str] = {}
        self._shell: _GuardianShell | None = None

    def remember(self, variable: str, value: str) -> None:
        with self._lock:
            self._families[variable] = value
            self._update(f"set {variable}={value}")

    def forget(self, variable: str) -> None:
        with self._lock, suppress(OSError):  # a shell that could not be started has nothing to lose
            self._families.pop(variable, None)
            if self._families:
                self._update(f"unset {variable}")
            else:
                self._replace_shell()

    def ask(self, line: str) -> bytes:
        with self._lock:
            for _ in range(2):
                if self._shell and self._shell.tell(line) and (answer := self._shell.answer()):
                    return answer
                self._replace_shell()
        return b""

    def _update(self, line: str) -> None:
        if self._shell is None or not self._shell.tell(line):
            self._replace_shell()

    def _replace_shell(self) -> None:
        """End the shell, if there is one, and start another if there is anything to guard."""
        if self._shell is not None:
            self._shell.end()
            self._shell = None
        if self._families:
            self._shell = using_reserve(lambda: _GuardianShell(self._families))
            watch = threading.Thread(
                target=self._outlive, args=[self._shell.process], name="orca-trio-guardian"
            )
            watch.daemon = True
            with suppress(RuntimeError):  # without a thread, the next line to be sent finds it dead
                watch.start()

    def _outlive(self, process: subprocess.Popen[bytes]) -> None:
        """Wait for a shell to exit and, unless that was our doing, see that it is replaced."""
        process.wait()
        while self._is_unguarded_without(process):
            time.sleep(_RESTART_SECONDS)  # a shell that dies as it starts must not keep a core busy
            with self._lock, suppress(OSError):
                if self._is_unguarded_without(process):
                    self._replace_shell()

    def _is_unguarded_without(self, process: subprocess.Popen[bytes]) -> bool:
        with self._lock:
            return bool(self._families) and (self._shell is None or self._shell.process is process)


def _start_afresh() -> None:
    # The children of a host that forks are not the fork's to guard.
    global _guardian
    _guardian = _Guardian()


_guardian = _Guardian()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)
