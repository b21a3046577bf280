"""Records as rows of one SQLite table, in WAL mode."""

from __future__ import annotations

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._files import make_folders, write_atomically
from .._values.errors import FileSystemError
from .ledger import RESTORE
from .place import REMOVED, WriterLock, exclude_files, ignore_files, is_at
from .storage import StateStorage

_APPLICATION_ID = int.from_bytes(b"orca")
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT NOT NULL);
    PRAGMA journal_mode = WAL;
"""
_UPSERT = "INSERT INTO records VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET json = excluded.json"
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
        self._path = path
        if path.exists() and not path.is_file():
            raise self._error("not a file; name the database itself, such as state.db")
        make_folders(path.parent)
        names = [path.name + end for end in ("", "-wal", "-shm", "-lock")]
        ignore_files(path.parent, names)
        with contextlib.ExitStack() as resources, self._reporting():
            self._lock = WriterLock(self._companion("-lock"), store=path)
            resources.callback(self._lock.release)
            self._database = resources.enter_context(contextlib.closing(self._connect()))
            self._identity = path.stat()
            self._verify()
            exclude_files(path.parent, names)  # only now is it known not to be the user's file
            self._database.execute("PRAGMA synchronous = FULL")
            self._resources = resources.pop_all()

    def read(self, key: str) -> str | None:
        self._confirm()
        with self._reporting():
            rows = self._database.execute("SELECT json FROM records WHERE key = ?", [key])
            return next((text for (text,) in rows.fetchall()), None)

    def write(self, records: Mapping[str, str]) -> None:
        self._confirm()
        with self._reporting(), self._database:
            self._database.executemany(_UPSERT, records.items())

    def close(self) -> None:
        with self._reporting():
            self._resources.close()

    def locate(self, key: str) -> str:
        return str(self._path)

    def _connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._create()
        # SQLite would take it for a new database, and delete the log that may hold its data.
        if self._path.stat().st_size == 0:
            raise self._error(f"the file is empty, so truncated or never a store; {RESTORE}")
        return sqlite3.connect(self._path, check_same_thread=False)

    def _create(self) -> None:
        # It appears whole, so that no crash can leave a file that looks foreign or truncated.
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft.db")
            with contextlib.closing(sqlite3.connect(draft)) as database:
                database.executescript(_SCHEMA)
            # The log of a removed store would be replayed into this one.
            self._companion("-wal").unlink(missing_ok=True)
            write_atomically(self._path, draft.read_bytes())

    def _verify(self) -> None:
        if self._pragma("application_id") != _APPLICATION_ID:
            raise self._error(_FOREIGN)
        # SQLite notices missing pages, but pads a partial one with zeros. With a log pending,
        # that is only a copy that a full disk cut short, and the log will complete it.
        log = self._companion("-wal")
        pending = log.exists() and log.stat().st_size > 0
        if self._identity.st_size % self._pragma("page_size") and not pending:
            raise self._error(f"the file is truncated; {RESTORE}")

    def _confirm(self) -> None:
        self._lock.confirm()
        # SQLite would go on acknowledging writes to a file that no longer has a name.
        if not is_at(self._path, self._identity):
            raise self._error(REMOVED)

    def _pragma(self, name: str) -> int:
        [(value,)] = self._database.execute(f"PRAGMA {name}")
        return int(value)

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
