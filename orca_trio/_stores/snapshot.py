"""Records as indented JSON files, one each."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from .._files import SCRATCH_PATTERN, as_file_errors, make_folders, write_atomically
from .._values.errors import FileSystemError
from .ledger import HEAD, RESTORE
from .place import WriterLock, ignore_folder
from .storage import StateStorage


class SnapshotStorage(StateStorage):
    """The storage behind `open_snapshot_store`. It holds the writer's lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        # A folder of its own can ignore itself whole, whatever else the given one holds.
        self._root = folder / "orca-store"
        make_folders(self._root)
        self._refuse_foreign_files()
        with contextlib.ExitStack() as on_failure:
            self._lock = WriterLock(self._root / "lock", store=folder)
            on_failure.callback(self._lock.release)
            ignore_folder(self._root)
            for left_by_a_crash in list(self._root.rglob(SCRATCH_PATTERN)):
                left_by_a_crash.unlink()
            on_failure.pop_all()

    def read(self, key: str) -> str | None:
        self._lock.confirm()
        try:
            return self._file(key).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except UnicodeDecodeError as error:
            problem = f"not UTF-8 text (at byte {error.start}); save it again as UTF-8"
            raise FileSystemError(self.locate(key), problem) from error

    def write(self, records: Mapping[str, str]) -> None:
        self._lock.confirm()
        for key, text in records.items():
            file = self._file(key)
            with as_file_errors(file):
                if not file.parent.exists():
                    make_folders(file.parent)
                write_atomically(file, _indented(text))

    def close(self) -> None:
        self._lock.release()

    def locate(self, key: str) -> str:
        return str(self._file(key))

    def _file(self, key: str) -> Path:
        return self._root / f"{key}.json"

    def _refuse_foreign_files(self) -> None:
        # A new store here would hide the user's files, or bury a store that lost only its head.
        foreign = [
            entry
            for entry in self._root.iterdir()
            if entry.name not in ("lock", ".gitignore") and not entry.match(SCRATCH_PATTERN)
        ]
        if foreign and not self._file(HEAD).exists():
            raise FileSystemError(
                self.locate(HEAD),
                f"missing, though its folder holds {foreign[0].name!r}; if that is yours, use"
                f" another folder, and otherwise {RESTORE}",
            )


def _indented(text: str) -> bytes:
    return f"{msgspec.json.format(text)}\n".encode()
