"""What running jobs leave behind for the next start, in case the host dies.

The traces are a small file that is mapped into memory. Writing one takes no system call and no
wait, and the system keeps it however the process ends. They tell whose code was executing at that
moment, which stage or cycle each job finished last, and whether its handler had succeeded.

They are hints, and are never synced. Losing one can repeat a handler, but cannot lose a job.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import trio

from .._conversation.records import Section

_EXECUTING = struct.Struct("q")
_SLOT = struct.Struct("qq?")
_SLOTS = 4096
_SIZE = _EXECUTING.size + _SLOTS * _SLOT.size


class JobTrace(NamedTuple):
    """How far one try at a job came."""

    milestone: int = 0
    """It stands for the stage or the cycle that finished last, and is 0 if none did."""
    has_succeeded: bool = False


class Traces(trio.abc.Instrument):
    """The traces of one service. Jobs are known by their numbers, which are never used again."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.write(bytes(max(0, _SIZE - file.tell())))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _SIZE)
        self._job = ContextVar("orca_trio.served_job", default=0)

    def close(self) -> None:
        self._memory.close()

    def clear(self) -> None:
        self._memory[:] = bytes(_SIZE)

    @property
    def executing(self) -> int:
        """The job whose code has the event loop, or 0."""
        return int(_EXECUTING.unpack_from(self._memory)[0])

    def of(self, job: int) -> JobTrace:
        owner, *trace = _SLOT.unpack_from(self._memory, _offset(job))
        return JobTrace(*trace) if owner == job else JobTrace()

    def note_progress(self, job: int, path: Sequence[Section]) -> None:
        """Say that the stage or the cycle at this path is done."""
        names = ascii([(section.name, section.iteration) for section in path])
        milestone = int.from_bytes(hashlib.sha256(names.encode()).digest()[:7])
        _SLOT.pack_into(self._memory, _offset(job), job, milestone, False)

    def note_success(self, job: int) -> None:
        _SLOT.pack_into(self._memory, _offset(job), job, 0, True)

    @contextmanager
    def following(self, job: int) -> Iterator[None]:
        """Count the code in this block, and the tasks that it starts, as the job's."""
        token = self._job.set(job)
        self._note_executing(job)
        try:
            yield
        finally:
            self._job.reset(token)
            self._note_executing(0)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._note_executing(task.context.get(self._job, 0))

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._note_executing(0)

    def _note_executing(self, job: int) -> None:
        _EXECUTING.pack_into(self._memory, 0, job)


def _offset(job: int) -> int:
    return _EXECUTING.size + job % _SLOTS * _SLOT.size
