"""Checkpoints, branches and notes, laid out as records. Blocking, and the same on any storage.

    head            the format version, the newest hashes, and the newest checkpoint's notes
    history/N       a full page of older hashes
    states/HASH     a state, named after its content
    branches/NAME   a branch's current state
    notes/DIGEST    a note, named after its key

Every change takes effect with its last record, which for a checkpoint is `head`. Whatever a crash
leaves before that is either unreferenced or a copy of something that `head` still holds, so there
is nothing to recover. No record is cached either: after a failed write, the storage is the truth.

Failures are raised as `FileSystemError`.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Hashable, Mapping
from typing import Annotated, Literal, NamedTuple, TypeVar, cast

import msgspec

from .._files import as_file_errors
from .._values.errors import Err, FileSystemError
from .._values.shapes import encode_json, shape_of
from .storage import StateStorage

T = TypeVar("T")

FORMAT_VERSION = 1
HEAD = "head"
PAGE_LENGTH = 100
RESTORE = "restore it from a backup, or remove the store to start afresh"

_HASH = re.compile(r"\A[0-9a-f]{32}\Z")
_BRANCH = re.compile(r"\Abranch-[0-9a-f]{16}\Z")
_Hash = Annotated[str, msgspec.Meta(pattern=_HASH.pattern)]


class _FormatMark(msgspec.Struct):
    """The part of `head` that no later version may change."""

    format: Literal["orca-trio-store"]
    version: Annotated[int, msgspec.Meta(ge=1)]


class _Head(_FormatMark):
    pages: Annotated[int, msgspec.Meta(ge=0)]
    recent: list[_Hash]
    notes: dict[str, msgspec.Raw]


class _Note(msgspec.Struct):
    key: str
    value: msgspec.Raw


class Saved(NamedTuple):
    """The JSON text of a user's value, and where it was found."""

    text: str
    path: str


class Ledger:
    """The operations of a `StateStore`, on JSON texts and not on typed values."""

    def __init__(self, storage: StateStorage) -> None:
        self._storage = storage
        self.path = storage.locate(HEAD)
        self._maybe_in_head: set[str] | None = None
        """Every note that `head` can hold, once the storage has said that nobody else writes."""

    def prepare(self) -> None:
        """Start a new store, or make sure that this version can read the existing one."""
        if self._read(HEAD) is None:
            self._write({HEAD: _text(_Head("orca-trio-store", FORMAT_VERSION, 0, [], {}))})
        if (version := self._require(HEAD, _FormatMark).version) > FORMAT_VERSION:
            raise FileSystemError(
                self.path,
                f"the store has format version {version}, and this orca_trio reads up to"
                f" {FORMAT_VERSION}; upgrade orca_trio",
            )
        self._head()

    def close(self) -> None:
        with as_file_errors(self.path):
            self._storage.close()

    def checkpoint(self, state: str, notes: Mapping[str, str]) -> str:
        head, digest = self._head(), digest_of(state)
        records = {f"states/{digest}": state}
        for key, value in head.notes.items():
            if key not in notes:
                records[note_key(key)] = _text(_Note(key, value))
        if len(head.recent) >= PAGE_LENGTH:
            records[f"history/{head.pages}"] = _text(head.recent)
            head.pages, head.recent = head.pages + 1, []
        head.recent.append(digest)
        head.notes = {key: msgspec.Raw(value) for key, value in notes.items()}
        if self._maybe_in_head is not None:
            self._maybe_in_head.update(notes)  # a write that fails may take effect all the same
        self._write({**records, HEAD: _text(head)})
        return digest

    def history(self) -> list[str]:
        head = self._head()
        pages = (self._require(f"history/{page}", list[_Hash]) for page in range(head.pages))
        return [digest for page in (*pages, head.recent) for digest in page]

    def latest(self) -> Saved | None:
        recent = self._head().recent
        return self._existing(f"states/{recent[-1]}") if recent else None

    def state(self, name: str) -> Saved:
        """The state of a checkpoint or a branch."""
        folder = "states" if _HASH.match(name) else "branches" if _BRANCH.match(name) else None
        if folder is None or (saved := self._read(f"{folder}/{name}")) is None:
            raise FileSystemError(
                self.path, f"there is no checkpoint or branch {name!r}; history() lists the hashes"
            )
        return saved

    def branch(self, state: str) -> str:
        name = f"branch-{os.urandom(8).hex()}"
        self._write({f"branches/{name}": state})
        return name

    def save_branch(self, name: str, state: str) -> str:
        if not _BRANCH.match(name) or self._read(f"branches/{name}") is None:
            raise FileSystemError(self.path, f"there is no branch {name!r}; branch() makes one")
        self._write({f"branches/{name}": state})
        return name

    def note(self, key: str) -> Saved | None:
        if (value := self._head().notes.get(key)) is not None:
            return Saved(_text(value), self.path)
        if (saved := self._read(note_key(key))) is None:
            return None
        return Saved(_text(_parse(saved, _Note).value), saved.path)

    def save_notes(self, notes: Mapping[str, str]) -> None:
        """In one write, of which a crash keeps at least the first if it keeps any."""
        are_apart = self._maybe_in_head is not None and self._maybe_in_head.isdisjoint(notes)
        head, records = None if are_apart else self._head(), {}
        for key, value in notes.items():
            if head and key in head.notes:  # the copy in `head` would hide a record of its own
                head.notes[key] = msgspec.Raw(value)
                records[HEAD] = _text(head)
            else:
                records[note_key(key)] = _text(_Note(key, msgspec.Raw(value)))
        self._write(records)

    def list_notes(self) -> set[str] | None:
        """The `note_key` of every note, if the storage can tell."""
        with as_file_errors(self.path):
            keys = self._storage._keys_in("notes")
        if keys is None:
            return None
        self._maybe_in_head = set(self._head().notes)
        return {*keys, *map(note_key, self._maybe_in_head)}

    def locate_note(self, key: str) -> str:
        return self._storage.locate(note_key(key))

    def _head(self) -> _Head:
        return self._require(HEAD, _Head)

    def _require(self, key: str, layout: type[T]) -> T:
        return _parse(self._existing(key), layout)

    def _existing(self, key: str) -> Saved:
        if (saved := self._read(key)) is None:
            raise FileSystemError(self._storage.locate(key), f"{key!r} is missing; {RESTORE}")
        return saved

    def _read(self, key: str) -> Saved | None:
        path = self._storage.locate(key)
        with as_file_errors(path):
            text = self._storage.read(key)
        return None if text is None else Saved(text, path)

    def _write(self, records: Mapping[str, str]) -> None:
        with as_file_errors(self.path):
            self._storage.write(records)


def _parse(saved: Saved, layout: type[T]) -> T:
    parsed = shape_of(cast(Hashable, layout)).decode(saved.text)
    if isinstance(parsed, Err):
        issues = "; ".join(parsed.err_value)
        problem = f"damaged, or no part of a store ({issues}); correct it, {RESTORE}"
        raise FileSystemError(saved.path, problem)
    value: T = parsed.ok_value
    return value


def _text(value: object) -> str:
    return encode_json(value).decode()


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def note_key(key: str) -> str:
    """The key of the record that holds a note."""
    # Any text can be a key, but not any text can be a file name.
    return f"notes/{digest_of(key)}"
