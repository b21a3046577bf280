"""What running jobs leave behind for the next start, in case the host dies.

The traces are a small file that is mapped into memory. Writing one takes no system call and no
wait, and the system keeps it however the process ends. They tell whose code was executing at that
moment, which stage or cycle each job finished last, and whether its handler had succeeded.

A job can also end the host from outside the event loop. While a job that has seen a death is
running, the traces therefore hold a *clue* for each job that has only just started a thread or a
command: which of that try's it is. A kill from outside will seldom leave the same clue twice.

They are hints, and are never synced. Losing one can repeat a handler, but cannot lose a job.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import trio

from .._conversation.records import Section
from .._tasks import in_thread
from .._workspace.commands import Command

CLUE_SECONDS = 0.5
_OUT_OF_MEMORY = -1  # the clue for every job, if the system has killed something for its memory
_KERNEL_COUNTS = Path("/proc/vmstat")
_CALLS_OUT = {call.__code__ for call in (trio.to_thread.run_sync, trio.run_process, Command.run)}

# The file holds the executing job, the count of kills for memory, and then the slots.
_NUMBER = struct.Struct("q")
_SLOT = struct.Struct("qqq?")
_SLOTS = 4096
_SIZE = 2 * _NUMBER.size + _SLOTS * _SLOT.size


class JobTrace(NamedTuple):
    """How far one try at a job came."""

    milestone: int = 0
    """It stands for the stage or the cycle that finished last, and is 0 if none did."""
    clue: int = 0
    has_succeeded: bool = False


class Traces(trio.abc.Instrument):
    """The traces of one service. Jobs are known by their numbers, which are never used again."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.write(bytes(max(0, _SIZE - file.tell())))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _SIZE)
        self._job = ContextVar("orca_trio.served_job", default=0)
        self.seeks_clues = False
        """It is set only while they are needed, since the search takes time at each step."""
        self._calls_made = Counter[int]()
        self._calls: dict[trio.lowlevel.Task, FrameType] = {}
        self._fresh_clues: dict[int, tuple[trio.lowlevel.Task, float]] = {}
        """For each job, the task that left its clue, and when that goes stale."""
        self._has_clues = trio.Event()

    def close(self) -> None:
        self._memory.close()

    def clear(self) -> None:
        self._memory[:] = bytes(_SIZE)
        _NUMBER.pack_into(self._memory, _NUMBER.size, _count_kills_for_memory())

    @property
    def executing(self) -> int:
        """The job whose code has the event loop, or 0."""
        return int(_NUMBER.unpack_from(self._memory)[0])

    def of(self, job: int) -> JobTrace:
        owner, *trace = _SLOT.unpack_from(self._memory, _offset(job))
        return JobTrace(*trace) if owner == job else JobTrace()

    def clue_against(self, job: int) -> int:
        """What links the job with the host's death, or 0. It blocks."""
        [before] = _NUMBER.unpack_from(self._memory, _NUMBER.size)
        return _OUT_OF_MEMORY if _count_kills_for_memory() > before else self.of(job).clue

    def note(self, job: int, **changes: Any) -> None:
        """Change these fields of the job's `JobTrace`."""
        _SLOT.pack_into(self._memory, _offset(job), job, *self.of(job)._replace(**changes))

    def note_progress(self, job: int, path: Sequence[Section]) -> None:
        """Say that the stage or the cycle at this path is done."""
        names = ascii([(section.name, section.iteration) for section in path])
        self.note(job, milestone=int.from_bytes(hashlib.sha256(names.encode()).digest()[:7]))

    @contextmanager
    def following(self, job: int) -> Iterator[None]:
        """Count the code in this block, and the tasks that it starts, as the job's."""
        token = self._job.set(job)
        self._note_executing(job)
        try:
            yield
        finally:
            self._job.reset(token)
            self._calls_made.pop(job, None)
            self._note_executing(0)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._note_executing(task.context.get(self._job, 0))

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if self.seeks_clues or task in self._calls:
            self._follow_calls(task)
        self._note_executing(0)

    async def keep_clues_fresh(self) -> None:
        """Drop clues as they go stale, even while no other task takes a step. It never returns."""
        while True:
            await self._has_clues.wait()
            self._has_clues = trio.Event()
            while self._fresh_clues:
                await trio.sleep(CLUE_SECONDS / 5)
                self._drop_stale_clues()

    def _drop_stale_clues(self) -> None:
        for job, (task, expiry) in list(self._fresh_clues.items()):
            if task not in self._calls or trio.current_time() > expiry:
                del self._fresh_clues[job]
                self.note(job, clue=0)

    def _follow_calls(self, task: trio.lowlevel.Task) -> None:
        job, earlier = task.context.get(self._job, 0), self._calls.pop(task, None)
        if job and (call := _call_awaited_by(task)) is not None:
            self._calls[task] = call
            if call is not earlier and self.seeks_clues:
                self._calls_made[job] += 1
                self._fresh_clues[job] = task, trio.current_time() + CLUE_SECONDS
                self._has_clues.set()
                self.note(job, clue=self._calls_made[job])
        self._drop_stale_clues()

    def _note_executing(self, job: int) -> None:
        _NUMBER.pack_into(self._memory, 0, job)


def _call_awaited_by(task: trio.lowlevel.Task) -> FrameType | None:
    """The call of a thread or a command that the task waits in. Our own threads do not count."""
    if getattr(task.coro, "cr_frame", None) is None:  # it has ended
        return None
    for frame, _ in task.iter_await_frames():
        if frame.f_code is in_thread.__code__:
            break
        if frame.f_code in _CALLS_OUT:
            return frame
    return None


def _count_kills_for_memory() -> int:
    """How many processes Linux has killed for want of memory since it booted. Elsewhere it is 0."""
    with suppress(OSError, IndexError):
        return int(_KERNEL_COUNTS.read_text().partition("\noom_kill ")[2].split()[0])
    return 0


def _offset(job: int) -> int:
    return 2 * _NUMBER.size + job % _SLOTS * _SLOT.size
