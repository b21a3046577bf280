"""Finds the tasks and processes that a backend has left behind."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import trio

from ..._conversation.backend import Backend
from .spy import Spy
from .tasks import all_tasks
from .verdicts import require

_MARK = "ORCA_TRIO_CHECK"


class Leaks:
    """Marks the runs of backends through their `env`, so that their processes can be told apart."""

    def __init__(self, *, processes: bool = True) -> None:
        self._processes = processes
        self._mark = os.urandom(12).hex()
        self._all_marked = True
        self._tasks: set[trio.lowlevel.Task] = set()
        self._children: set[psutil.Process] = set()

    def spy_on(self, backend: Backend) -> Spy:
        """A spy on the backend, whose runs carry the mark if they can."""
        takes_env = "env" in getattr(backend, "supports", ())
        self._all_marked &= takes_env
        return Spy(backend, {_MARK: self._mark} if takes_env else None)

    def take_stock(self) -> None:
        """What is running now is not the doing of any run."""
        self._tasks, self._children = all_tasks(), self._all_children()

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Nor is what appears during this block."""
        tasks, children = all_tasks(), self._all_children()
        yield
        self._tasks |= all_tasks() - tasks
        self._children |= self._all_children() - children

    def new_tasks(self) -> list[str]:
        """The names of those that have appeared since `take_stock`."""
        return sorted(task.name for task in all_tasks() - self._tasks)

    def require_no_process(self) -> None:
        """Raise a `Violation` if any is left. Without a mark, every new child is a suspect."""
        suspects = set() if self._all_marked else self._all_children() - self._children
        left = [name for process in {*self._marked(), *suspects} if (name := _describe(process))]
        require(not left, f"it leaks a process: {', '.join(sorted(left))}")

    def kill_marked(self) -> None:
        """End what provably came from the backend. A mere suspect is never signalled."""
        for process in self._marked():
            with suppress(psutil.Error):
                process.kill()  # psutil refuses if the id has been given to another process

    def _all_children(self) -> set[psutil.Process]:
        return set(psutil.Process().children() if self._processes else ())

    def _marked(self) -> Iterator[psutil.Process]:
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get(_MARK) == self._mark:
                    yield process


def _describe(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.name()} (pid {process.pid})"
    return None
