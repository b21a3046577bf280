"""How a start of a job went.

A block cannot see what its function returns, so the answer comes from the exception that left it,
or else from the stages, loops, runs and writes of the workspace directly in it. A command that
fails may only have been a question, so it counts if nothing followed it. What lies inside a
stage or a loop is for that one to judge.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from ..._conversation.records import CallEnded, status_after
from ..._values.outcomes import Cancelled
from ..watching import WorkEnded
from .entries import JobStatus


class _Setback(NamedTuple):
    moment: int
    status: JobStatus
    reason: str


class JobVerdict:
    """Collects the endings of a job's outermost work."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._latest_success = 0
        self._setbacks: dict[Hashable, list[_Setback]] = {}
        self._spent_budgets: set[str] = set()
        self._last_word: list[_Setback] = []

    def now(self) -> int:
        """A number that is higher than any given before."""
        return next(self._clock)

    def note_spent_budget(self, reason: str) -> None:
        """Take the reason with which a meter cancelled a run. Work that ends so has failed."""
        self._spent_budgets.add(reason)

    def note(self, work: Hashable, began: int, ended: WorkEnded, reason: str) -> None:
        """Take an ending. `work` is equal for two tries at one thing, and `began` is from `now`."""
        self._last_word = []
        if ended.status in ("done", "skipped"):
            self._latest_success = self.now()
            if later := [each for each in self._setbacks.pop(work, ()) if each.moment > began]:
                self._setbacks[work] = later  # they ran beside this, which is no new try of them
            return
        failed = ended.status == "failed" or self._is_over_budget(ended.error)
        lost_a_race = not failed and self._latest_success > began
        if not lost_a_race:
            setback = _Setback(self.now(), "failed" if failed else "cancelled", reason)
            self._setbacks.setdefault(work, []).append(setback)

    def note_call(self, call: CallEnded, reason: str | None) -> None:
        """Take the end of a call of the workspace, with a reason if it has failed."""
        setbacks = [] if reason is None else [_Setback(self.now(), "failed", reason)]
        self._last_word = setbacks if call.may_be_a_question else []
        if not call.may_be_a_question:
            self._setbacks[call.name, call.directory] = setbacks

    def after(self, error: BaseException | None) -> tuple[JobStatus, str | None]:
        """The job's status, and the reason if that is not the block's exception."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self._by_the_work()
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            return "failed", self._by_the_work()[1]  # an exit code says nothing of the cause
        return status_after(error), None

    def _by_the_work(self) -> tuple[JobStatus, str | None]:
        setbacks = sorted(itertools.chain(self._last_word, *self._setbacks.values()))
        if worst := [each for each in setbacks if each.status == "failed"] or setbacks:
            others = f" (and {len(worst) - 1} more)" if len(worst) > 1 else ""
            first, newline, rest = worst[0].reason.partition("\n")
            return worst[0].status, f"{first}{others}{newline}{rest}"
        return "finished", None

    def _is_over_budget(self, error: object) -> bool:
        return isinstance(error, Cancelled) and error.reason in self._spent_budgets
