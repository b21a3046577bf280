"""What came before a piece of work, going by the tree of tasks and not by the clock.

Finished work leaves marks, each a name with a time. A task sees its own marks, those of the tasks
around it, and those from nurseries that these have left. It does not see the marks of the tasks
beside it, so parallel work is independent, in whichever order it happens to run.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import trio
from trio.lowlevel import Task


class Order:
    """The marks of one stored flow."""

    def __init__(self) -> None:
        # For each task and name: the latest time from each of its nurseries, and its own at None.
        self._marks: weakref.WeakKeyDictionary[Task, dict[str, dict[trio.Nursery | None, int]]]
        self._marks = weakref.WeakKeyDictionary()

    def mark(self, name: str, time: int) -> None:
        """Leave a mark for all that follows the current task's work."""
        if time:
            for task, nursery in lineage():
                times = self._marks.setdefault(task, {}).setdefault(name, {})
                times[nursery] = max(time, times.get(nursery, 0))

    def latest(self, name: str) -> int:
        """The latest time that the current task can see under `name`, or 0."""
        found = 0
        for task, _ in lineage() if self._marks else ():
            if times := self._marks.get(task, {}).get(name):
                for closed in times.keys() - {None, *task.child_nurseries}:
                    times[None] = max(times.pop(closed), times.get(None, 0))
                found = max(found, times.get(None, 0))
        return found


def lineage() -> Iterator[tuple[Task, trio.Nursery | None]]:
    """The current task and those around it, each with its nursery that leads here."""
    task = trio.lowlevel.current_task()
    yield task, None
    while (nursery := task.parent_nursery) is not None:
        task = nursery.parent_task
        yield task, nursery
