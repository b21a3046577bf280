"""Finds and kills what a child process left behind.

A process is provably ours if its environment carries the spawn's unique mark, if it is in the
session that the child was given, or if it descends from a process that is ours. Processes are
named by id and start time together, so a recycled id is never signalled.

Killing goes in rounds: list the table, choose, send SIGKILL, wait, and list again, until a round
finds nothing. A `Family` remembers its members between listings, because the death of a parent
takes away the proof that its children are ours.

The guardian runs this module's code as a script when the host cannot sweep. That is why it imports
nothing from the package, and as little as it can from anywhere.
"""

from __future__ import annotations

import errno
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import ClassVar, NamedTuple

MARKS_VARIABLE = "ORCA_TRIO_MARKS"
"""Holds the mark of a child, after the marks that its host was itself given."""

CONVERSATION_VARIABLE = "ORCA_TRIO_CONVERSATION"
"""A shared server sets this for each conversation's commands, to one word that no other uses."""

FAMILY_VARIABLE_PREFIX = "ORCA_TRIO_FAMILY_"
"""The guardian has one such variable for each family that it guards."""

FOLDER_VARIABLE_PREFIX = "ORCA_TRIO_FOLDER_"
"""The guardian has one such variable for each folder to remove, whose path is its value, in hex."""

WILL_VARIABLE_PREFIX = "ORCA_TRIO_WILL_"
"""The guardian has one such variable for each program to run after the sweep. Its value is, in hex,
a file for the output, a directory and the arguments, with null characters between them."""

_MARKED_VARIABLES = (MARKS_VARIABLE, CONVERSATION_VARIABLE)
_MARKED_ENTRIES = tuple(f"{name}=".encode() for name in _MARKED_VARIABLES)
_PATIENCE_SECONDS = 5.0
_EXEC_SECONDS = 1.0
_TERM_SECONDS = 0.4
_WILL_SECONDS = 30
_BLANKS_TO_BE_SURE = 4
_ENVIRONMENT_BYTES = 65536
_NO_ROOT = -1

_Identity = tuple[int, float]


class Process(NamedTuple):
    """One row of the process table."""

    pid: int
    started: float
    parent: int
    session: int
    zombie: bool

    @property
    def identity(self) -> _Identity:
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
        """The processes that started at that time or later."""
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
        """The process with that id, unless it has gone or is hidden from us."""
        if not (fields := _status_fields(pid)):
            return None
        # A leader that exits before its threads shows as a zombie while they still run.
        zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
        return Process(pid, int(fields[19]), int(fields[1]), int(fields[3]), zombie)

    def marks(self, pid: int) -> set[str]:
        """The marks in the environment that the process was started with."""
        entries = _environment_of(pid).split(b"\0")
        values = (
            entry.partition(b"=")[2] for entry in entries if entry.startswith(_MARKED_ENTRIES)
        )
        return set(os.fsdecode(b" ".join(values)).split())


def _status_fields(pid: int) -> list[bytes]:
    """Those of `/proc/PID/stat` after the name, or none if the process has gone."""
    return _read_proc(pid, "stat", 2048).rpartition(b")")[2].split(None, 24)


def _environment_of(pid: int) -> bytes:
    # In the middle of an `exec` it reads as empty, and a daemon that is starting is often there.
    deadline, blanks = time.monotonic() + _EXEC_SECONDS, 0
    while not (environment := _read_proc(pid, "environ", _ENVIRONMENT_BYTES)):
        fields = _status_fields(pid)
        has_memory_but_no_code = bool(fields) and fields[20] != b"0" and fields[23] == b"0"
        blanks = 0 if has_memory_but_no_code else blanks + 1  # the `exec` may just have ended
        if blanks == _BLANKS_TO_BE_SURE or time.monotonic() > deadline:
            break
        time.sleep(0)
    return environment


def _read_proc(pid: int, name: str, size: int) -> bytes:
    """The whole file in one read, so that an `exec` cannot cut it short. Empty if it is hidden."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            while len(data := os.pread(descriptor, size, 0)) == size:
                size *= 8
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
    return data


class PortableTable:
    """The table on other systems, read through psutil."""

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
        """The processes that started at that time or later."""
        rows = map(self.describe, self._psutil.pids())
        return [row for row in rows if row and row.started >= started]

    def describe(self, pid: int) -> Process | None:
        """The process with that id, unless it has gone or is hidden from us."""
        try:
            found = self._psutil.Process(pid)
            zombie = found.status() == self._psutil.STATUS_ZOMBIE
            return Process(pid, found.create_time(), found.ppid(), os.getsid(pid), zombie)
        except (self._psutil.Error, ProcessLookupError, PermissionError):
            return None

    def marks(self, pid: int) -> set[str]:
        """The marks in the environment that the process was started with."""
        try:
            environ = self._psutil.Process(pid).environ()
        except (self._psutil.Error, OSError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise  # the answer is unknown, which is not the same as no
            return set()
        return {mark for name in _MARKED_VARIABLES for mark in environ.get(name, "").split()}


def open_table() -> ProcTable | PortableTable:
    """This system's process table."""
    return ProcTable() if sys.platform == "linux" else PortableTable()


class Family:
    """One spawned child, which is its root, and the child's descendants.

    The methods block. Those that kill wait for the processes to go, and return the ids of any
    that would not. They raise `OSError` if the table cannot be read.
    """

    def __init__(self, mark: str, *, keep_daemons: bool, reprieve: float = 0) -> None:
        self.mark = mark
        self.reprieve = reprieve
        """The seconds for which the child may go on after the death of its host."""
        self._table = open_table()
        self._keep_daemons = keep_daemons
        self._root = _NO_ROOT
        self._started = 0.0
        self._known: set[_Identity] = set()

    @classmethod
    def from_description(cls, description: str) -> Family:
        """The family that `describe` was called on, in another process."""
        mark, daemons, reprieve, root = description.split(",")
        pid, started = _parse_identity(root)
        # A host that died in the middle of spawning never named the root. The mark still finds it.
        keep_daemons = daemons == "keep" and pid != _NO_ROOT
        family = cls(mark, keep_daemons=keep_daemons, reprieve=float(reprieve))
        family._set_root(pid, started)
        return family

    def describe(self) -> str:
        """One word that tells the guardian all that it needs."""
        daemons = "keep" if self._keep_daemons else "kill"
        root = format_identity((self._root, self._started))
        return f"{self.mark},{daemons},{self.reprieve},{root}"

    def adopt_root(self, pid: int) -> None:
        """Name the child, as soon as it has been started."""
        self._set_root(pid, 0.0)  # if its start time cannot be read, it is known by its mark
        if row := self._table.describe(pid):
            self._set_root(pid, row.started)

    def _set_root(self, pid: int, started: float) -> None:
        self._root, self._started = pid, started
        self._known = {(pid, started)}

    def carry_out(self, order: str, *details: str) -> list[int]:
        """Kill what an order names. Orders are words, so that the guardian can be given them.

        The orders are `all`, `leftovers`, `marked` or `helpers` with a mark, and `listed` with the
        `format_identity` of each process that `remember` returned.
        """
        if order == "all":
            return self._kill(self._members)
        if order == "listed":
            return self._kill_commands(map(_parse_identity, details), lambda _: [])
        if order == "helpers":
            return self._kill_commands([], lambda rows: self._marked(self._members(rows), *details))
        if self._keep_daemons:
            return []
        if order == "marked":
            return self._kill_commands(
                [], lambda rows: self._marked(self._leftovers(rows), *details)
            )
        return self._kill(self._leftovers)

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

    @staticmethod
    def kill_together(families: list[Family]) -> list[int]:
        """Kill several families with one reading of the table a round, however many they are."""
        eldest = min(families, key=lambda family: family._started)

        def choose(candidates: list[Process]) -> list[Process]:
            marks = cache(eldest._table.marks)
            chosen: list[Process] = []
            for family in families:
                young = [row for row in candidates if row.started >= family._started]
                chosen += family._members(young, marks)
            return chosen

        return eldest._kill(choose)

    def kill_after_reprieve(self, since: float) -> list[int]:
        """Let the child finish, or else clean up on SIGTERM, and only then kill the family."""
        if members := self._outwait(since + self.reprieve):
            for row in members:
                with suppress(OSError):
                    if self._is_running(row):
                        os.kill(row.pid, signal.SIGTERM)
            self._outwait(time.monotonic() + _TERM_SECONDS)
        return self._kill(self._members)

    def _outwait(self, deadline: float) -> list[Process]:
        """Wait for the child to exit. If it has not by the deadline, give the family's members."""
        while True:
            members = self._members(self._candidates())
            if not any(self._root in (row.pid, _NO_ROOT) for row in members):
                return []
            if time.monotonic() > deadline:
                return members
            time.sleep(0.02)

    def _marked(self, rows: list[Process], mark: str) -> list[Process]:
        return [row for row in rows if mark in self._table.marks(row.pid)]

    def _kill_commands(self, listed: Iterable[_Identity], find_more: _Choice) -> list[int]:
        doomed = set(listed)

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

    def _members(
        self, candidates: list[Process], marks: Callable[[int], set[str]] | None = None
    ) -> list[Process]:
        marks = marks or self._table.marks
        # If another process has the root's id, then the session of that name is not ours either.
        recycled = any(row.pid == self._root and row.started != self._started for row in candidates)
        session = None if recycled else self._root
        # To spare daemons, the mark and the session are ignored: only parentage counts.
        proven = [
            row
            for row in candidates
            if row.identity in self._known
            or (not self._keep_daemons and (row.session == session or self.mark in marks(row.pid)))
        ]
        members = _with_descendants(proven, candidates)
        self._known = {row.identity for row in members}
        return members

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


def format_identity(identity: _Identity) -> str:
    """A process's id and start time, as one word."""
    return f"{identity[0]}:{identity[1]}"


def _parse_identity(word: str) -> _Identity:
    pid, started = word.split(":")
    return int(pid), float(started)


def _sweep_as_guardian(arguments: list[str]) -> bool:
    """Carry out the host's order or, given none, kill every family. True if anything survived."""
    if arguments[:1] == ["remove"]:
        _remove_folders(arguments[1:])
        return False
    if arguments:
        return bool(Family.from_description(arguments[0]).carry_out(*arguments[1:]))
    guarded = (text for name, text in os.environ.items() if name.startswith(FAMILY_VARIABLE_PREFIX))
    families = [Family.from_description(text) for text in guarded]
    began, at_once = time.monotonic(), [family for family in families if not family.reprieve]
    survivors = Family.kill_together(at_once) if at_once else []
    for family in sorted(set(families).difference(at_once), key=lambda each: each.reprieve):
        survivors += family.kill_after_reprieve(began)
    _remove_folders(v for name, v in os.environ.items() if name.startswith(FOLDER_VARIABLE_PREFIX))
    for name, text in os.environ.items():
        if name.startswith(WILL_VARIABLE_PREFIX):
            _carry_out_will(*bytes.fromhex(text).split(b"\0"))
    return bool(survivors)


def _carry_out_will(file: bytes, directory: bytes, *argv: bytes) -> None:
    import subprocess  # only now, so that it does not delay the killing

    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(argv, cwd=directory, timeout=_WILL_SECONDS)
        # An agent may have put a link or a pipe in the file's place.
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(file, flags), "wb") as stream:
            stream.write(output)


def _remove_folders(in_hex: Iterable[str]) -> None:
    import shutil  # only now, so that it does not delay the killing

    for path in in_hex:
        shutil.rmtree(bytes.fromhex(path), ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_sweep_as_guardian(sys.argv[1:]))
