"""Appends a job's history from a thread of its own, so that the event loop only queues records.

The thread sleeps until there is a record, waits a moment for more, and writes them in one call. So
a kill loses only that moment, and can tear only the last line. The summary keeps in step, as the
next start takes the job's usage from it. The drafts of text change all the time, so they catch up
about once a second. What cannot be written is kept for a later try, up to a bound. None of these
waits is Trio's, so a mock clock knows nothing of them.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from ..._conversation.records import (
    FlowEnded,
    FlowStarted,
    LoopStopped,
    Record,
    RunMessages,
    RunStarted,
    StageEnded,
)
from ..._logs import log_error, logger
from ..._values.ambient import ambient_options
from .chronicle import Chronicle
from .entries import (
    TRIMMED,
    UNWRITTEN,
    HistoryEntry,
    HistoryGap,
    JobSummary,
    read_entries,
    read_summary,
)
from .folders import JobFolder
from .trimming import trim

MOST_BYTES = 24 * 1024 * 1024
"""A history that would grow past this is trimmed to two thirds of it."""

_BATCH_SECONDS = 0.02
_CATCH_UP_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_BATCH_BYTES = 64 * 1024
_MOST_UNWRITTEN_BYTES = 4 * 1024 * 1024

_encode = msgspec.json.Encoder().encode


class HistoryWriter:
    """Writes one start of a job, whose folder the caller holds. All but `observe` blocks."""

    def __init__(self, folder: JobFolder) -> None:
        self._file = HistoryFile(folder)
        earlier, now = read_summary(folder.summary), time.time()
        self._chronicle = Chronicle(folder.repository, earlier, now, self._file.add)
        self._chronicle.excerpts.learn(dict(os.environ))
        self._file.flush(self._chronicle.summary())
        self._inbox = queue.SimpleQueue[Record | Mapping[str, str] | None]()
        self._closing = threading.Event()
        self._error: BaseException | None = None
        self._has_complained = False
        self._thread = threading.Thread(target=self._work, name="orca_trio history", daemon=True)
        self._thread.start()

    def observe(self, record: Record) -> None:
        """Queue a record, after the environment whose secrets it may quote."""
        what = record.what
        if isinstance(what, RunMessages) or self._closing.is_set():
            return
        if isinstance(what, RunStarted):
            self._inbox.put(what.options.secrets)
        elif isinstance(what, FlowStarted):
            given = ambient_options().get("env", {})
            self._inbox.put({name: value for name, value in given.items() if value is not None})
        elif isinstance(what, StageEnded | LoopStopped | FlowEnded) and what.error is not None:
            self._inbox.put(dict(os.environ))
        self._inbox.put(record)

    def close(self, error: BaseException | None) -> None:
        """Write all that is queued, and the job's end. `error` is what has left its block."""
        self._error = error
        self._closing.set()
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        chronicle, caught_up, is_idle = self._chronicle, time.monotonic(), True
        while True:
            for item in self._next_batch(None if is_idle else _CATCH_UP_SECONDS):
                if item is None:
                    self._guarded(chronicle.finish, self._error, time.time())
                    self._file.flush(chronicle.summary(), last=True)
                    return
                take = chronicle.take if isinstance(item, Record) else chronicle.excerpts.learn
                self._guarded(take, item)
            if is_due := time.monotonic() - caught_up >= _CATCH_UP_SECONDS:
                self._guarded(chronicle.draft, time.time())
                caught_up = time.monotonic()
            self._file.flush(chronicle.summary())
            is_idle = is_due and not self._file.is_behind

    def _next_batch(self, timeout: float | None) -> Iterator[Record | Mapping[str, str] | None]:
        with contextlib.suppress(queue.Empty):
            first = self._inbox.get(timeout=timeout)
            self._closing.wait(_BATCH_SECONDS)
            yield first
            for _ in range(self._inbox.qsize()):
                yield self._inbox.get()

    def _guarded(self, function: Callable[..., None], *arguments: object) -> None:
        # Records carry the program's own objects, and none may cost the rest of the history.
        try:
            function(*arguments)
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                log_error("a record was left out of the job's history", error, os.environ)


class HistoryFile:
    """A job's history and its summary, as they are written. No failure of the disk is raised."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._unwritten = bytearray(b"\n")  # it ends a line that a kill has torn
        self._summary: JobSummary | None = None
        self._retry_at: float | None = None
        self._has_warned = False

    @property
    def is_behind(self) -> bool:
        """Whether a write has failed, and is to be tried again."""
        return self._retry_at is not None

    def add(self, entry: HistoryEntry) -> None:
        """Take an entry, which the next `flush` writes."""
        self._unwritten += _encode(entry) + b"\n"
        if len(self._unwritten) > _BATCH_BYTES:
            self.flush(None)
        if len(self._unwritten) > _MOST_UNWRITTEN_BYTES:
            newer = self._unwritten.index(b"\n", _MOST_UNWRITTEN_BYTES // 2)
            self._unwritten[:newer] = b"\n" + _encode(HistoryGap(0, time.time(), UNWRITTEN))

    def flush(self, summary: JobSummary | None, *, last: bool = False) -> None:
        """Write what has been added, and the summary if it has changed."""
        if self._retry_at is not None and time.monotonic() < self._retry_at and not last:
            return
        self._retry_at = None
        with self._tolerating_failure():
            self._append()
        if summary is not None and summary != self._summary:
            with self._tolerating_failure():
                _replace(self._folder.summary, [_encode(summary)])
                self._summary = summary

    def _append(self) -> None:
        if not self._unwritten:
            return
        history = self._folder.history
        with contextlib.suppress(FileNotFoundError):
            if history.stat().st_size + len(self._unwritten) > MOST_BYTES:
                self._trim()
        with open(history, "ab", buffering=0, opener=_privately) as file:
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]

    def _trim(self) -> None:
        history = self._folder.history
        kept, lost = trim(list(read_entries(history)), MOST_BYTES * 2 // 3)
        gap = [b"\n", _encode(HistoryGap(0, time.time(), TRIMMED)), b"\n"] if lost else []
        _replace(history, [*kept, *gap], durably=True)

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if not self._has_warned:
                self._has_warned = True
                logger.warning("cannot write the history in %s: %s", self._folder.path, error)


def _replace(file: Path, pieces: Iterable[bytes], *, durably: bool = False) -> None:
    """Readers see all of the old or all of the new. With one writer, one scratch name will do."""
    scratch = file.with_suffix(".new")
    try:
        with open(scratch, "wb", buffering=1 << 20, opener=_privately) as stream:
            for piece in pieces:
                stream.write(piece)
            stream.flush()
            if durably:
                os.fsync(stream.fileno())
        scratch.replace(file)
    except OSError:
        scratch.unlink(missing_ok=True)
        raise


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
