"""Records as rows of one SQLite table, in WAL mode.

An open connection can still read files that have been removed, as by an agent's `git clean -x`. So
each call first checks that the lock, the database and its log are at their paths. If they are not,
it locks the path again, copies the data there, and goes on with the copy. It never does that over
a file that somebody else has put at the path.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._files import make_folders, write_atomically
from .._logs import logger
from .._values.errors import FileSystemError
from .ledger import RESTORE
from .place import REMOVED, WriterLock, exclude_files, ignore_files, is_at
from .storage import StateStorage

_APPLICATION_ID = int.from_bytes(b"orca")
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT NOT NULL);
"""
_UPSERT = "INSERT INTO records VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET json = excluded.json"
_EXTRA_TRIES = 3
_FOREIGN = "not an orca_trio store; use another path, or remove the file to start afresh"
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "close the other program that is writing to it",
    sqlite3.SQLITE_CANTOPEN: "check that the path names a file that you may read and write",
    sqlite3.SQLITE_CORRUPT: RESTORE,
    sqlite3.SQLITE_FULL: "free some space and try again",
    sqlite3.SQLITE_IOERR: "check that the disk works and has space, then try again",
    sqlite3.SQLITE_NOTADB: _FOREIGN,
    sqlite3.SQLITE_READONLY: "check the permissions of the file and its folder",
}


class SqliteStorage(StateStorage):
    """The storage behind `open_sqlite_store`. It holds the writer's lock until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, Path(f"{path}-wal")
        self._names = [path.name + end for end in ("", "-wal", "-shm", "-lock")]
        if path.exists() and not path.is_file():
            raise self._error("not a file; name the database itself, such as state.db")
        make_folders(path.parent)
        ignore_files(path.parent, self._names)
        with contextlib.ExitStack() as on_failure, self._reporting():
            self._folder_mode = stat.S_IMODE(path.parent.stat().st_mode)
            self._lock = WriterLock(self._companion("-lock"), store=path)
            on_failure.callback(self._lock.release)
            if not path.exists():
                self._install(lambda draft: draft.executescript(_SCHEMA))
            self._connect()
            on_failure.callback(self._database.close)
            exclude_files(path.parent, self._names)  # only now is it known not to be the user's
            on_failure.pop_all()

    def read(self, key: str) -> str | None:
        self._keep_in_place()
        with self._reporting():
            rows = self._database.execute("SELECT json FROM records WHERE key = ?", [key])
            return next((text for (text,) in rows.fetchall()), None)

    def write(self, records: Mapping[str, str]) -> None:
        self._keep_in_place()
        with self._reporting(), self._database:
            self._database.executemany(_UPSERT, records.items())
        self._keep_in_place()  # a write to a file that has just lost its name is not durable

    def close(self) -> None:
        try:
            if not self._lock.is_lost_to_a_fork:
                self._keep_in_place()
        except (FileSystemError, OSError) as error:
            logger.warning("what the store held is lost, as it could not be put back: %s", error)
        with self._reporting(), contextlib.ExitStack() as resources:
            resources.callback(self._lock.release)
            self._database.close()

    def locate(self, key: str) -> str:
        return str(self._path)

    def _keys_in(self, folder: str) -> list[str]:
        self._keep_in_place()
        with self._reporting():
            rows = self._database.execute(
                "SELECT key FROM records WHERE key GLOB ?", [f"{folder}/*"]
            )
            return [key for (key,) in rows.fetchall()]

    def _connect(self) -> None:
        """Use the file that is at the path. A failure leaves any earlier connection in use."""
        identity = self._path.stat()
        # SQLite would take it for a new database, and delete the log that may hold its data.
        if identity.st_size == 0:
            raise self._error(f"the file is empty, so truncated or never a store; {RESTORE}")
        uri = f"{self._path.as_uri()}?mode=rw"  # which does not create a file that has gone
        database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(database.close)
            self._verify(database, identity.st_size)
            database.execute("PRAGMA synchronous = FULL")
            logged = _pragma(database, "journal_mode") == "wal"
            self._log_identity = self._log.stat() if logged else None
            on_failure.pop_all()
        self._database, self._identity = database, identity

    def _install(self, fill: Callable[[sqlite3.Connection], object]) -> None:
        # It appears whole, so that no crash can leave a file that looks foreign or truncated.
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft.db")
            with contextlib.closing(sqlite3.connect(draft)) as database:
                fill(database)
                database.execute("PRAGMA journal_mode = WAL")
            # The log of a removed store would be replayed into this one.
            for suffix in ("-wal", "-shm"):
                self._companion(suffix).unlink(missing_ok=True)
            write_atomically(self._path, draft.read_bytes())

    def _verify(self, database: sqlite3.Connection, size: int) -> None:
        if _pragma(database, "application_id") != _APPLICATION_ID:
            raise self._error(_FOREIGN)
        # SQLite notices missing pages, but pads a partial one with zeros. With a log pending,
        # that is only a copy that a full disk cut short, and the log will complete it.
        pending = self._log.exists() and self._log.stat().st_size > 0
        if size % _pragma(database, "page_size") and not pending:
            raise self._error(f"the file is truncated; {RESTORE}")

    def _keep_in_place(self) -> None:
        # SQLite would go on acknowledging writes to a file that no longer has a name.
        if self._lock.is_in_place() and self._has_its_data_in_place():
            return
        with self._reporting():
            # Whatever removed the files may still be at work, and take the new ones too.
            for _ in range(_EXTRA_TRIES):
                with contextlib.suppress(FileNotFoundError, sqlite3.OperationalError):
                    self._put_back()
                    return
            self._put_back()

    def _has_its_data_in_place(self) -> bool:
        log = self._log_identity
        has_log = log is None or is_at(self._log, log)
        return has_log and is_at(self._path, self._identity)

    def _put_back(self) -> None:
        self._refuse_a_taken_path()
        if not self._path.parent.exists():
            make_folders(self._path.parent)
            self._path.parent.chmod(self._folder_mode)
        ignore_files(self._path.parent, self._names)
        if not self._lock.is_in_place():
            removed, self._lock = self._lock, WriterLock(self._companion("-lock"), self._path)
            removed.release()
            self._refuse_a_taken_path()  # nobody was kept out until now
        if not self._has_its_data_in_place():
            self._move_to_a_copy()
        exclude_files(self._path.parent, self._names)
        logger.warning("%s was removed while open, and has been put back", self._path)

    def _refuse_a_taken_path(self) -> None:
        if is_at(self._path, self._identity):
            # Another writer leaves a lock file of its own, and may have begun another log.
            taken = not self._lock.is_in_place() and self._companion("-lock").exists()
        else:
            taken = os.path.lexists(self._path)
        if taken:
            raise self._error(REMOVED)

    def _move_to_a_copy(self) -> None:
        removed = self._database
        self._install(removed.backup)
        try:
            self._path.chmod(stat.S_IMODE(self._identity.st_mode))
            self._connect()
        except BaseException:
            self._path.unlink(missing_ok=True)  # the next try would take it for another's store
            raise
        removed.close()  # SQLite sees that its file has gone, and leaves the new log alone

    def _companion(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)

    def _error(self, message: str) -> FileSystemError:
        return FileSystemError(str(self._path), message)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            remedy = _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
            raise self._error(f"{error}; {remedy}" if remedy else str(error)) from error


def _pragma(database: sqlite3.Connection, name: str) -> Any:
    [(value,)] = database.execute(f"PRAGMA {name}")
    return value
