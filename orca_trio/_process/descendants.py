"""Finds and kills what a child process left behind.

A process is provably ours if its environment carries the spawn's unique mark, if it is in the
session that the child was given, or if it descends from a process that is ours. Processes are
named by id and start time together, so a recycled id is never signalled.

The guardian runs this file as a script when the host cannot sweep. That is why it imports nothing
from the package, and as little as it can from anywhere.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import ClassVar, NamedTuple

MARKS_VARIABLE = "ORCA_TRIO_MARKS"
"""Holds the mark of a child, after the marks that its host was itself given."""

CONVERSATION_VARIABLE = "ORCA_TRIO_CONVERSATION"
"""A shared server sets this for each conversation's commands, to one word that no other uses."""

_MARKED_VARIABLES = (MARKS_VARIABLE, CONVERSATION_VARIABLE)
_MARKED_ENTRIES = tuple(f"{name}=".encode() for name in _MARKED_VARIABLES)
_PATIENCE_SECONDS = 5.0


class Process(NamedTuple):
    """One row of the process table."""

    pid: int
    started: float
    parent: int
    session: int
    zombie: bool

    @property
    def identity(self) -> tuple[int, float]:
        """What tells it from a later process that is given the same id."""
        return self.pid, self.started


_Choice = Callable[[list[Process]], list[Process]]


class ProcTable:
    """Linux's table, read directly: psutil costs too much for something done after every run."""

    # Start times from the last listing, so that older processes need not be read again. A recycled
    # id has another inode. Threads share this, and so it is only ever replaced whole.
    _starts: ClassVar[dict[tuple[str, int], float]] = {}

    def now(self) -> float:
        """The start time that a process would get at this instant: clock ticks since boot."""
        assert sys.platform == "linux"
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9

    def since(self, started: float) -> list[Process]:
        with os.scandir("/proc") as entries:
            keys = [(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()]
        known = ProcTable._starts
        starts = {key: known[key] for key in keys if known.get(key, started) < started}
        rows = {
            key: row for key in keys if key not in starts and (row := self.describe(int(key[0])))
        }
        ProcTable._starts = starts | {key: row.started for key, row in rows.items()}
        return [row for row in rows.values() if row.started >= started]

    def describe(self, pid: int) -> Process | None:
        try:
            descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
            try:
                fields = os.read(descriptor, 2048).rpartition(b")")[2].split(None, 20)
            finally:
                os.close(descriptor)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return None
        # A leader that exits before its threads shows as a zombie while they still run.
        zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
        return Process(pid, int(fields[19]), int(fields[1]), int(fields[3]), zombie)

    def carries(self, pid: int, mark: str) -> bool:
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                entries = file.read().split(b"\0")
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return False
        marked = (entry for entry in entries if entry.startswith(_MARKED_ENTRIES))
        return any(mark.encode() in entry.partition(b"=")[2].split() for entry in marked)


class PortableTable:
    """The table on other systems."""

    def __init__(self) -> None:
        import psutil

        self._psutil = psutil

    def now(self) -> float:
        """The start time that a process would get at this instant."""
        # On Linux, psutil adds ticks to a rounded boot time, which is not what the clock says.
        if sys.platform == "linux":
            return self._psutil.boot_time() + ProcTable().now() / os.sysconf("SC_CLK_TCK")
        return time.time()

    def since(self, started: float) -> list[Process]:
        rows = map(self.describe, self._psutil.pids())
        return [row for row in rows if row and row.started >= started]

    def describe(self, pid: int) -> Process | None:
        try:
            found = self._psutil.Process(pid)
            zombie = found.status() == self._psutil.STATUS_ZOMBIE
            return Process(pid, found.create_time(), found.ppid(), os.getsid(pid), zombie)
        except (self._psutil.Error, ProcessLookupError, PermissionError):
            return None

    def carries(self, pid: int, mark: str) -> bool:
        try:
            environ = self._psutil.Process(pid).environ()
        except (self._psutil.Error, OSError):
            return False
        return any(mark in environ.get(name, "").split() for name in _MARKED_VARIABLES)


def open_table() -> ProcTable | PortableTable:
    """This system's process table."""
    return ProcTable() if sys.platform == "linux" else PortableTable()


class Family:
    """One spawned child and its descendants. Every method blocks."""

    def __init__(self, mark: str, root: int, started: float, *, keep_daemons: bool) -> None:
        self._table = open_table()
        self._mark = mark
        self._root = root
        self._started = started
        self._keep_daemons = keep_daemons
        self._known: set[tuple[int, float]] = {(root, started)}

    def remember(self, commands_since: float | None = None) -> list[Process]:
        """List the members now: once a parent dies, nothing may tie its children to us.

        Returns the processes of the commands that began at `commands_since` or later and are
        still running. A command that began earlier is left out, with whatever it starts.
        """
        candidates = self._candidates()
        members = self._members(candidates)
        if commands_since is None:
            return []
        parents = {row.pid for row in self._child_and_helpers(members)}
        commands = [
            row
            for row in members
            if row.parent in parents and row.pid not in parents and row.started >= commands_since
        ]
        return self._whole_commands(commands, candidates)

    def kill_all(self) -> list[int]:
        """Kill every member, and return the ids of any that would not die."""
        return self._kill(self._members)

    def kill_leftovers(self) -> list[int]:
        """Kill what tools left running, but not the child itself or the helpers it relies on."""
        return [] if self._keep_daemons else self._kill(self._leftovers)

    def kill_marked(self, mark: str) -> list[int]:
        """Kill the leftovers that also carry `mark`, and the rest of their commands."""

        def marked(candidates: list[Process]) -> list[Process]:
            leftovers = self._leftovers(candidates)
            return [row for row in leftovers if self._table.carries(row.pid, mark)]

        return [] if self._keep_daemons else self._kill_commands([], marked)

    def kill_listed(self, listed: Iterable[Process]) -> list[int]:
        """Kill the commands that `remember` returned, and what they have started since."""
        return self._kill_commands(listed, lambda _: [])

    def _kill_commands(self, listed: Iterable[Process], find_more: _Choice) -> list[int]:
        doomed = {row.identity for row in listed}

        def choose(candidates: list[Process]) -> list[Process]:
            found = [row for row in candidates if row.identity in doomed] + find_more(candidates)
            chosen = self._whole_commands(found, candidates)
            doomed.update(row.identity for row in chosen)
            self._known |= doomed  # so that a host which adopts them reaps them
            return chosen

        return self._kill(choose)

    def _whole_commands(self, found: list[Process], candidates: list[Process]) -> list[Process]:
        """Add the descendants of `found`, and whatever shares a command's session with them."""
        found = _with_descendants(found, candidates)
        # A session whose living leader was not found is a helper's, and serves other commands too.
        others = {row.pid for row in candidates} - {row.pid for row in found}
        sessions = {row.session for row in found} - others - {self._root}
        peers = [row for row in candidates if row.session in sessions]
        return _with_descendants(found + peers, candidates)

    def _candidates(self) -> list[Process]:
        recent = self._table.since(self._started)
        self._reap(row for row in recent if row.zombie)
        return [row for row in recent if not row.zombie]

    def _reap(self, zombies: Iterable[Process]) -> None:
        # A host that is a container's init adopts every orphan, and nothing else waits for them.
        for row in zombies:
            adopted = row.parent == os.getpid() and row.pid != self._root
            if adopted and row.identity in self._known:
                with suppress(ChildProcessError):
                    os.waitpid(row.pid, os.WNOHANG)

    def _members(self, candidates: list[Process]) -> list[Process]:
        # A daemon is what has lost its line of parents, so sparing them means trusting only that.
        recycled = any(row.pid == self._root and row.started != self._started for row in candidates)
        session = None if recycled else self._root
        proven = [
            row
            for row in candidates
            if row.identity in self._known
            or (not self._keep_daemons and self._is_marked(row, session))
        ]
        members = _with_descendants(proven, candidates)
        self._known = {row.identity for row in members}
        return members

    def _is_marked(self, row: Process, session: int | None) -> bool:
        return row.session == session or self._table.carries(row.pid, self._mark)

    def _leftovers(self, candidates: list[Process]) -> list[Process]:
        members = self._members(candidates)
        kept = set(self._child_and_helpers(members))
        return [row for row in members if row not in kept]

    def _child_and_helpers(self, members: list[Process]) -> list[Process]:
        # Tools run in sessions of their own; launchers and MCP servers stay in the child's.
        at_home = [row for row in members if row.session == self._root]
        return _with_descendants([row for row in at_home if row.pid == self._root], at_home)

    def _kill(self, choose: _Choice) -> list[int]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        # Listing again catches what was forked while we were killing.
        while doomed := choose(self._candidates()):
            signalled = [row for row in doomed if self._send_kill(row)]
            if not signalled or time.monotonic() > deadline:
                return [row.pid for row in doomed]
            while any(map(self._is_running, signalled)) and time.monotonic() < deadline:
                time.sleep(0.001)
        return []

    def _send_kill(self, row: Process) -> bool:
        try:
            with suppress(ProcessLookupError):
                if self._is_running(row):
                    os.kill(row.pid, signal.SIGKILL)
        except PermissionError:
            return False
        return True

    def _is_running(self, row: Process) -> bool:
        now = self._table.describe(row.pid)
        return now is not None and now.started == row.started and not now.zombie


def _with_descendants(roots: Iterable[Process], candidates: Iterable[Process]) -> list[Process]:
    children = defaultdict(list)
    for row in candidates:
        children[row.parent].append(row)
    found = list(roots)
    for row in found:  # grows as it goes
        found += children.pop(row.pid, ())
    return list(dict.fromkeys(found))


def _sweep_as_guardian(mark: str, mode: str, root: str = "-1", started: str = "0") -> int:
    # The root is missing if the host died in the middle of spawning; the mark still finds it.
    keep_daemons = mode == "keep" and root != "-1"
    family = Family(mark, int(root), float(started), keep_daemons=keep_daemons)
    return 1 if family.kill_all() else 0


if __name__ == "__main__":
    sys.exit(_sweep_as_guardian(*sys.argv[1:]))
