"""The rules on `resume` and `fork`. That a session keeps its id is among the rules of any run."""

from __future__ import annotations

import os
import uuid
from itertools import islice
from pathlib import Path

from ...._tasks import in_thread
from ...._values.outcomes import Success
from ..bench import Bench
from ..evidence import RunEvidence, leaves
from ..harness import Harness
from ..scenario import Scenario, Violation, require, skip_unless
from ..snooping import holds
from .endings import require_kind
from .options import new_word

_MOST_FILES = 500


async def _go_on(bench: Bench, option: str, *, fork: bool) -> None:
    async def run_twice(harness: Harness) -> None:
        first = await harness.probe(adding=f" {(word := new_word())}").evidence()
        first.skip_unless_it_succeeded()
        id = first.outcome.session_id or ""
        harness.footprints.forget()
        second = await harness.probe(resume=id, fork=fork).evidence()
        require(second.succeeded, f"a run with `{option}` ends as {second.outcome}")
        is_the_same = second.outcome.session_id == id
        require(is_the_same or fork, f"it starts afresh: {id!r} went on under another id")
        require(not (is_the_same and fork), f"it ignores fork: the fork has the same id, {id!r}")
        if not second.launches or not second.was_told(id, word):
            skip_unless(second.is_all_seen, "the ids are right, but what the agent knows is unseen")
            # An adapter may know the session by another id than its agent does.
            is_the_agents = id.encode() in first.stdout or first.was_told(id)
            skip_unless(is_the_agents, "the ids are right, but the agent has other ones")
            raise Violation(
                f"it starts afresh on `{option}`: the agent is told neither the session's id nor "
                "its earlier prompt"
            )
        if not fork and not second.was_told(word):
            _require_the_agents_id(first, second, id)

    await bench.watch(Scenario("answer"), run_twice)


def _require_the_agents_id(first: RunEvidence, second: RunEvidence, id: str) -> None:
    """Wherever the agent named the session in the first run, it must not name another later."""
    places = {path for path, value in leaves(first.messages) if value == id}
    named = [value for path, value in leaves(second.messages) if path in places]
    is_only_for_sessions = all(v == id for path, v in leaves(first.messages) if path in places)
    if named and is_only_for_sessions:
        require(
            id in named, f"it starts afresh: it reports {id!r}, but the agent is in {named[0]!r}"
        )


async def check_resume(bench: Bench) -> None:
    await _go_on(bench, "resume", fork=False)


async def check_fork(bench: Bench) -> None:
    skip_unless("resume" in (await bench.survey()).backend.supports, "it needs `resume` too")
    await _go_on(bench, "fork", fork=True)


async def an_unknown_session_is_refused(bench: Bench) -> None:
    survey, id = await bench.survey(), str(uuid.uuid4())
    skip_unless("resume" in survey.backend.supports, "it does not support `resume`")
    is_offered = "unknown_session" in bench.scenarios

    async def resume(harness: Harness) -> None:
        evidence = await harness.probe(resume=id).evidence("the run hangs on an unknown id")
        if not isinstance(outcome := evidence.outcome, Success):
            error = getattr(outcome, "error", outcome)
            return require_kind(error, "an unknown id as `resume`", "session_not_found")
        # A stand-in that keeps no sessions takes any id, and the adapter cannot know better.
        is_its_word = outcome.session_id == id and len(evidence.launches) <= len(
            survey.stalled.launches
        )
        if is_its_word and not await in_thread(_keeps_sessions, evidence, id):
            bench.skip_unless_offered("unknown_session", "the agent seems to keep no sessions")
        raise Violation(
            f"it accepts an unknown id as `resume`, and answers in the session "
            f"{outcome.session_id!r}; that should fail as 'session_not_found'"
        )

    await bench.watch(Scenario("unknown_session" if is_offered else "answer"), resume)


def _keeps_sessions(evidence: RunEvidence, id: str) -> bool:
    """Whether the session is on record, in memory or in a folder of the agent's. This blocks."""
    if not evidence.launches:
        return holds(evidence.trace.adapter, lambda value: isinstance(value, str) and value == id)
    launch = evidence.launches[-1]
    own_values = [value for name, value in launch.env.items() if os.environ.get(name) != value]
    folders = [Path(each) for each in (*launch.argv, *own_values) if os.path.isdir(each)]
    return any(id in file.name for each in folders for file in islice(each.rglob("*"), _MOST_FILES))
