"""Looks at all the tasks of the current Trio run, and gives up on a run that will not end."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import NoReturn

import trio


def tasks_below(task: trio.lowlevel.Task | None) -> Iterator[trio.lowlevel.Task]:
    """A task and its descendants."""
    if task is not None:
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from tasks_below(child)


def all_tasks() -> set[trio.lowlevel.Task]:
    """Those of the current run."""
    return set(tasks_below(trio.lowlevel.current_root_task()))


def abandon_run() -> None:
    """Make the current run, which must be on a `MockClock`, end with `TrioInternalError`."""

    def stop() -> NoReturn:
        raise SystemExit

    # Collecting a task that never ended would run its `finally` blocks outside Trio. A global
    # would only put that off until the interpreter exits, so this reference is never given back.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(all_tasks()))
    # Trio has no way to drop a run, but it ends one whose clock fails, and frees the thread.
    trio.lowlevel.current_clock().current_time = stop  # type: ignore[method-assign]
