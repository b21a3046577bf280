"""A service's queue, in SQLite. Everything here blocks, and each change is synced.

Each key has one row, numbered in the order of arrival. A job is `waiting`, then `running`, and ends
`finished` or `failed`. Once its folder has been pruned it is `remembered`, which only keeps its key
from running again, and in the end the row goes too. A job that is still `running` when the queue
is closed or opened goes back to `waiting`, in its old place.

Finding such a job on opening means that the host died. That is held against the job unless it had
got further than ever before. If its own code was executing, it was *caught*, and a few of those in
a row set it aside. If the traces hold a clue against it, it is a *suspect* and runs alone, and a
few deaths with that same clue set it aside. Clues are sought only after a first death, and a later
one without that clue clears the job. Any other death may have come from outside or from a
neighbour, so it takes many of them, and for the last few the job runs alone.
"""

from __future__ import annotations

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from .._files import as_file_errors, make_folders
from .._flows.history.folders import JobFolder
from .._stores.place import WriterLock, ignore_folder
from .._values.errors import FileSystemError
from ._traces import Traces
from ._triggers import Trigger, pack, unpack

MOST_CATCHES = 3
MOST_SUSPICIONS = 4
DEATHS_IN_COMPANY = 20
MOST_DEATHS = 25
KEPT_JOBS = 1000
"""Of finished jobs, and again of failed ones."""
KEPT_SECONDS = 30 * 24 * 3600
_REFRESH_SECONDS = 3600  # a source that keeps repeating a key causes a write only this often

_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 4194304;
    PRAGMA cache_size = 100;
    CREATE TABLE IF NOT EXISTS jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL DEFAULT 'waiting',
        touched REAL NOT NULL,  -- when it ended, or else when it arrived
        seen REAL NOT NULL DEFAULT 0,  -- when its key last came again
        schedule TEXT,  -- the cron that it came from, until it first starts
        has_succeeded INTEGER NOT NULL DEFAULT 0,
        catches INTEGER NOT NULL DEFAULT 0,
        deaths INTEGER NOT NULL DEFAULT 0,
        suspicions INTEGER NOT NULL DEFAULT 0,
        clue INTEGER NOT NULL DEFAULT 0,  -- the one that those suspicions rest on
        milestones TEXT NOT NULL DEFAULT '[0]'
    );
    CREATE INDEX IF NOT EXISTS by_state ON jobs (state, number);
    CREATE INDEX IF NOT EXISTS by_age ON jobs (state, max(touched, seen));
    CREATE TABLE IF NOT EXISTS triggers (name TEXT PRIMARY KEY, key BLOB, content TEXT);
    CREATE TABLE IF NOT EXISTS bookmarks (schedule TEXT PRIMARY KEY, time REAL NOT NULL);
"""


@attrs.frozen
class QueuedJob:
    """A job that is waiting or running."""

    number: int
    name: str
    has_succeeded: bool
    """Whether its handler has, so that only the job's own records are left to close."""
    catches: int
    deaths: int
    suspicions: int

    @property
    def runs_alone(self) -> bool:
        return self.suspicions > 0 or self.deaths >= DEATHS_IN_COMPANY

    @property
    def why_set_aside(self) -> str | None:
        if self.catches >= MOST_CATCHES:
            return f"set aside: its code ended the host {self.catches} times in a row"
        if self.suspicions >= MOST_SUSPICIONS:
            cause = "as it began a thread or a command, or as memory ran out"
            return f"set aside: the host died {self.suspicions} times in a row {cause}"
        if self.deaths >= MOST_DEATHS:
            return f"set aside: the host died {self.deaths} times while it made no progress"
        return None


class JobQueue:
    """The queue of the service with this name in this repository, which it holds until `close`.

    Its folder lies among those of jobs, so that the sandbox hides it too. One thread may use it at
    a time, inside `transaction`.
    """

    def __init__(self, service: str, repository: Path) -> None:
        self._folder = JobFolder.of(service, repository).path.with_suffix(".queue")
        with contextlib.ExitStack() as resources, self._reporting():
            for folder in (self._folder.parents[1], self._folder.parent, self._folder):
                make_folders(folder, 0o700)
            try:
                self._lock = WriterLock(self._folder / "lock", store=self._folder)
            except FileSystemError:
                problem = f"the service {service!r} is running already; stop that one first"
                raise FileSystemError(str(repository), problem) from None
            resources.callback(self._lock.release)
            ignore_folder(self._folder)
            for name in ("queue.db", "traces"):
                (self._folder / name).touch(0o600)
            self.traces = Traces(self._folder / "traces")
            resources.callback(self.traces.close)
            self._database = sqlite3.connect(self._folder / "queue.db", check_same_thread=False)
            resources.callback(self._database.close)
            self._database.executescript(_SCHEMA)
            with self.transaction():
                self._put_back_running(has_died=True, culprit=self.traces.executing)
            self.traces.clear()
            self._resources = resources.pop_all()

    def close(self, culprit: int) -> None:
        """`culprit` is the job whose code is ending the program, or 0."""
        with self._reporting(), self._resources, self.transaction():
            self._put_back_running(has_died=False, culprit=culprit)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's changes. Raises `FileSystemError` unless they will last."""
        with self._reporting():
            with self._database:
                yield
            self._lock.confirm()  # SQLite goes on writing to a file that has been removed

    # Arrivals

    def knows(self, name: str) -> bool:
        return bool(self._column("SELECT 1 FROM jobs WHERE name = ?", name))

    def add(self, name: str, trigger: Trigger, schedule: str | None) -> bool:
        """Whether the trigger is new. If not, its key is remembered for longer."""
        now = time.time()
        if self.knows(name):
            refresh = "UPDATE jobs SET seen = ? WHERE name = ? AND max(seen, touched) < ?"
            self._do(refresh, now, name, now - _REFRESH_SECONDS)
            return False
        self._do("INSERT INTO jobs (name, touched, schedule) VALUES (?, ?, ?)", name, now, schedule)
        self._do("INSERT INTO triggers VALUES (?, ?, ?)", name, *pack(trigger))
        return True

    def retry(self, name: str) -> bool:
        """Put a failed job at the end of the queue, and tell whether there was one."""
        if not self._do("DELETE FROM jobs WHERE name = ? AND state = 'failed'", name).rowcount:
            return False
        self._do("INSERT INTO jobs (name, touched) VALUES (?, ?)", name, time.time())
        return True

    def count_waiting(self) -> int:
        return int(self._column("SELECT count(*) FROM jobs WHERE state = 'waiting'")[0])

    # Schedules

    def bookmark(self, schedule: str, default: float) -> float:
        """The time up to which a cron has been dealt with. A new one starts at `default`."""
        self._do("INSERT OR IGNORE INTO bookmarks VALUES (?, ?)", schedule, default)
        return float(self._column("SELECT time FROM bookmarks WHERE schedule = ?", schedule)[0])

    def move_bookmark(self, schedule: str, moment: float) -> None:
        self._do("UPDATE bookmarks SET time = ? WHERE schedule = ?", moment, schedule)

    def has_unstarted(self, schedule: str) -> bool:
        query = "SELECT 1 FROM jobs WHERE state = 'waiting' AND schedule = ? LIMIT 1"
        return bool(self._column(query, schedule))

    # Running

    def first_waiting(self) -> QueuedJob:
        """There must be one."""
        query = """SELECT number, name, has_succeeded, catches, deaths, suspicions FROM jobs
            WHERE state = 'waiting' ORDER BY number LIMIT 1"""
        return QueuedJob(*self._do(query).fetchone())

    def start(self, job: QueuedJob) -> None:
        self._update(job.number, "state = 'running', schedule = NULL")

    def trigger_of(self, job: QueuedJob) -> Trigger:
        query = "SELECT key, content FROM triggers WHERE name = ?"
        return unpack(*self._do(query, job.name).fetchone())

    def end(self, job: QueuedJob, has_failed: bool) -> None:
        """A failed job keeps its trigger, for `retry`."""
        state = "failed" if has_failed else "finished"
        self._update(job.number, "state = ?, touched = ?", state, time.time())
        if not has_failed:
            self._do("DELETE FROM triggers WHERE name = ?", job.name)

    def _put_back_running(self, has_died: bool, culprit: int) -> None:
        query = "SELECT number, milestones FROM jobs WHERE state = 'running'"
        for number, earlier in self._do(query).fetchall():
            trace, milestones = self.traces.of(number), json.loads(earlier)
            change = "state = 'waiting', has_succeeded = has_succeeded OR ?"
            self._update(number, change, trace.has_succeeded)
            if trace.milestone not in milestones:
                change = "catches = 0, deaths = 0, suspicions = 0, milestones = ?"
                self._update(number, change, json.dumps([*milestones, trace.milestone]))
            elif number == culprit:
                self._update(number, "catches = catches + 1, deaths = deaths + 1")
            elif has_died and (clue := self.traces.clue_against(number)):
                # Even with a culprit, since a thread can strike while a neighbour is executing.
                change = """deaths = deaths + 1, clue = ?, suspicions = CASE
                    WHEN deaths <= 1 + catches + suspicions AND (clue = ? OR NOT suspicions)
                    THEN suspicions + 1 ELSE 0 END"""
                self._update(number, change, clue, clue)
            elif has_died and not culprit:
                self._update(number, "catches = 0, suspicions = 0, deaths = deaths + 1")

    def _update(self, number: int, change: str, *values: object) -> None:
        self._do(f"UPDATE jobs SET {change} WHERE number = ?", *values, number)

    # Pruning

    def prunable(self) -> list[str]:
        """The names of the ended jobs that are too old, or have too many newer ones."""
        query = """SELECT name FROM jobs WHERE state = ?1 AND (touched < ?2 OR number <=
            (SELECT number FROM jobs WHERE state = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?3))"""
        old = time.time() - KEPT_SECONDS
        states = ("finished", "failed")
        return [name for each in states for name in self._column(query, each, old, KEPT_JOBS)]

    def remember_only(self, name: str) -> None:
        self._do("UPDATE jobs SET state = 'remembered' WHERE name = ?", name)
        self._do("DELETE FROM triggers WHERE name = ?", name)

    def drop_old_keys(self) -> None:
        old = time.time() - KEPT_SECONDS - _REFRESH_SECONDS
        self._do("DELETE FROM jobs WHERE state = 'remembered' AND max(touched, seen) < ?", old)

    def _do(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(statement, values)

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._do(query, *values).fetchall()]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with as_file_errors(self._folder):
                yield
        except sqlite3.Error as error:
            raise FileSystemError(str(self._folder), f"the queue failed: {error}") from error
