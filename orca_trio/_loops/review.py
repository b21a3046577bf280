"""`review_and_fix`: a loop whose measure is a review of the diff, and whose step is a fixer."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from .._conversation.backend import Backend, check_backend
from .._conversation.options import parse_text
from .._conversation.records import StopReason
from .._conversation.signal import AbortSignal
from .._flows.results import or_halt
from .._flows.scopes import current_scope
from .._stores.store import StateStore
from .._tasks import in_thread
from .._values.ambient import StrPath
from .._values.errors import LoopRunError, Result
from .._workspace.commands import DEFAULT_TIMEOUT
from .._workspace.origin import Origin
from .builder import check_run_options, loop
from .engine import LoopOutcome
from .patches import BoundedPatch, listed
from .plan import Cycle, cwd_of, with_warm
from .review_base import ReviewedTree
from .reviewers import TASK_PROMPT, Findings, Panel
from .rules import Gates, Reading, Rule

CONCERNS = (
    "correctness: wrong results, unhandled failures, races, and security holes",
    "tests: changed behaviour that no test covers, and tests weakened or bypassed to get a pass",
)

FIX_PROMPT = """\
The changes in this repository were checked, and the problems below came up. Resolve each one by \
editing the files. Read the code first: where a problem is not real, leave that code alone. Change \
nothing unrelated, and do not weaken a test to make it pass."""

_NOT_REVIEWED = "Not reviewed: the diff is empty."
_PARTLY_REVIEWED = "Reviewed in part: the diff is too long, and reviewers were not shown:\n{}"
_ALL_DISCARDED = "The changes under review have been discarded."
_SOME_DISCARDED = """\
The changes to these files have been discarded, which nobody asked for. Bring them back:\n{}"""


async def review_and_fix(
    fixer: Backend,
    *reviewers: Backend,
    task: str | None = None,
    concerns: Sequence[str] = CONCERNS,
    gates: Iterable[Sequence[StrPath]] = (),
    protect: Iterable[StrPath] = (),
    base: str | None = None,
    own_only: bool = False,
    name: str = "review",
    max_iterations: int | None = None,
    wall_clock: float | None = None,
    token_budget: int | None = None,
    store: StateStore[Any] | None = None,
    signal: AbortSignal | None = None,
    on_cycle: Callable[[Cycle[Findings]], object] | None = None,
) -> Result[LoopOutcome[Findings], LoopRunError]:
    """Have changes reviewed and fixed, over and over, until a review finds nothing.

    Each reviewer takes each concern in a parallel, read-only run of its own. The fixer gets all the
    findings, and its work is reviewed again. If it leaves the diff as it was last reviewed, or
    discards the changes, the loop stops as `"unfixable"`. With a store, no reviewer is asked the
    same question about the same diff twice.

    Args:
        fixer: The backend or session that edits. The diff is taken in its `cwd`, if it has one.
        *reviewers: The backends that review. By default, `fixer`.
        task: What the changes are meant to do. The reviewers and the fixer are told.
        concerns: What to look for. By default, correctness and tests.
        gates: Commands that must pass before each review, as for `until_gates_green`. They
            are confined like the fixer, which gets their failures.
        protect: Paths that the fixer must leave as they are, as for `until_gates_green`.
        base: The diff is the working tree against the merge base of this commit and HEAD. By
            default it is where the flow or the worktree began, and outside one, HEAD. It is fixed
            until the review converges, so the fixer's own commits are reviewed too.
        own_only: Leave out what was uncommitted when the flow began, as `Git.commit_changes` does.
        name: What identifies the loop in a store and in the display.
        max_iterations: As for `Loop.guard`.
        wall_clock: As for `Loop.guard`.
        token_budget: As for `Loop.guard`. The reviews count too.
        store: As for `Loop.run`. Its state may have any type.
        signal: As for `Loop.run`.
        on_cycle: As for `Loop.run`. The cycle's state is the latest findings.

    Returns:
        The outcome, whose `state` is the findings of the last review. If it converged, its
        `feedback` is empty when reviewers saw all. It starts with "Not reviewed" if the diff was
        empty, and with "Reviewed in part" if that was too long to show. It is an `Err` if a
        reviewer, the fixer, git or the store fails, if a gate cannot start, or if `own_only` is
        given and no flow began in the repository.

    Raises:
        ValueError: If `concerns` is empty, or a session would have to review several at once.

    Example:
        outcome = or_throw(await review_and_fix(claude(), codex(), gates=[["pytest", "-q"]]))
        for finding in outcome.state:
            print("still open:", finding)
    """
    members = reviewers or (fixer,)
    _check(members, concerns, base=base, task=task)
    check_run_options(store, signal, on_cycle)
    fixing = (
        loop(name)
        .reason(
            fixer, FIX_PROMPT if task is None else f"{FIX_PROMPT}\n\n{TASK_PROMPT.format(task)}"
        )
        .guard(max_iterations=max_iterations, wall_clock=wall_clock, token_budget=token_budget)
    )
    checks = Gates(gates, DEFAULT_TIMEOUT, protect=protect).beside(fixing._plan.sandbox_of_gates)
    scope, cwd = current_scope(), cwd_of(fixer)
    notes = store or scope.store
    tree = ReviewedTree(cwd, base, own_only, notes, scope.key("review-base", name, base or "HEAD"))
    key = scope.key("review-work", name, ascii(str(tree.checkout.directory)))
    origin = tree.origin or Origin()

    async def run() -> LoopOutcome[Findings]:
        await origin.note_review(approved=False)
        panel = Panel(members, concerns, task, checks.protect, cwd, notes)
        rule = _NoFindings(panel, checks, tree, await tree.fix_base(), key)
        report = on_cycle and (lambda cycle: on_cycle(attrs.evolve(cycle, state=rule.findings)))
        result = await fixing.until(rule).run(None, store=store, signal=signal, on_cycle=report)
        outcome: LoopOutcome[Any] = or_halt(result)
        await rule.conclude(outcome.stop_reason)
        await origin.note_review(approved=outcome.converged)
        return attrs.evolve(outcome, state=rule.findings)

    return await with_warm(members, run)


def _check(reviewers: Sequence[Backend], concerns: Sequence[str], **texts: str | None) -> None:
    for reviewer in reviewers:
        check_backend(reviewer)
    if isinstance(concerns, str) or not isinstance(concerns, Sequence):
        raise TypeError(f"concerns must be a list of strings, not {type(concerns).__name__}")
    if not concerns:
        raise ValueError("concerns must not be empty, or every change would pass")
    for concern in concerns:
        parse_text("each concern", concern)
    if len(concerns) > 1 and any(reviewer._in_session for reviewer in reviewers):
        raise ValueError("a session takes one turn at a time; pass a backend as the reviewer")
    for name, text in texts.items():
        if text is not None:
            parse_text(name, text)


class _WorkUnderReview(msgspec.Struct, frozen=True):
    """What the fixer must not throw away. It is a note, so that it outlasts a kill."""

    base: str
    round: int
    files: list[str]
    """Those of the first diff, less any that a finding or a gate has named while it was there."""
    stopped_at: str | None = None
    """The digest of the last diff, if the loop stopped between cycles."""


@attrs.define
class _NoFindings(Rule):
    """Counts the failing gates, and once there are none, the findings."""

    _panel: Panel
    _gates: Gates
    _tree: ReviewedTree
    _base: str
    _key: str
    findings: Findings = ()
    _work: _WorkUnderReview | None = None
    _latest: BoundedPatch | None = None
    _judged: tuple[str, Reading] | None = None
    """The digest of the last diff that passed the gates, and the verdict on it."""

    async def _begin(self, afresh: bool) -> Rule:
        self._gates = await self._gates.begun(afresh)
        return self

    async def _read(self, state: Any, iterations: int) -> Reading:
        failures = await self._gates.failures()
        patch = await self._tree.patch(self._base)
        await self._note_work(patch)
        reading = Reading.of_problems(failures) if failures else await self._judge(patch)
        if self._work is not None and reading.remaining:
            # The fixer is free to drop a file that it has been told about.
            named = await in_thread(_named_in, reading.feedback, patch.files)
            files = [file for file in self._work.files if file not in named]
            await self._save(replace(self._work, files=files))
        return reading

    async def _judge(self, patch: BoundedPatch) -> Reading:
        if self._judged is not None and self._judged[0] == patch.digest:
            return Reading(
                math.inf, self._judged[1].feedback
            )  # the fixer could not act, or would not
        if not patch.files:
            return Reading(math.inf, _ALL_DISCARDED) if self._work else Reading(0, _NOT_REVIEWED)
        assert self._work is not None
        if dropped := [file for file in self._work.files if file not in patch.files]:
            reading = Reading(1, _SOME_DISCARDED.format(listed(dropped)))
        else:
            self.findings = await self._panel.review(patch)
            reading = Reading.of_problems([str(finding) for finding in self.findings])
            if patch.left_out and not self.findings:
                reading = Reading(0, _PARTLY_REVIEWED.format(patch.left_out))
        self._judged = patch.digest, reading
        return reading

    async def _note_work(self, patch: BoundedPatch) -> None:
        round = (self._tree.origin or Origin()).round
        if self._latest is None and (store := self._panel.store) is not None:
            saved = or_halt(await store.load_note(self._key, _WorkUnderReview | None))
            # A diff that has changed since an orderly stop is the user's doing, and new work.
            is_current = saved and saved.stopped_at in (None, patch.digest)
            if is_current and (saved.base, saved.round) == (self._base, round):
                await self._save(replace(saved, stopped_at=None))
        self._latest = patch
        if self._work is None and patch.files:
            await self._save(_WorkUnderReview(self._base, round, sorted(patch.files)))

    async def conclude(self, reason: StopReason) -> None:
        """Save what the next run needs to know of how this one has stopped."""
        if reason == "converged":
            await self._gates.note_converged()
            await self._save(None)
            await self._tree.forget_base()
        elif reason in ("unfixable", "stuck", "ceiling") and self._work and self._latest:
            await self._save(replace(self._work, stopped_at=self._latest.digest))

    async def _save(self, work: _WorkUnderReview | None) -> None:
        if self._panel.store is not None and (work is None or work != self._work):
            or_halt(await self._panel.store.save_note(self._key, work))
        self._work = work


def _named_in(feedback: str, files: Iterable[str]) -> set[str]:
    def is_named(name: str) -> bool:
        return name in feedback and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", feedback))

    return {file for file in files if is_named(posixpath.basename(file))}
