"""Faults that `check_backend` passes, and that the machine finds, shrinks and can replay.

Shrinking takes seconds, so the quick suite does it for one. ORCA_TRIO_WHOLE_KIT=1 does it for all.
"""

import os
import re

import pytest
import trio
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from orca_trio.testing import backend_machine, check_backend
from tests.kit import seal

# What the failure says, and a first step that is enough to bring it on.
FAULTS = {
    seal.KeepsACancelledTurnsText: (
        r"its deltas add up to .* but the output is .* left over from run \d",
        {"kind": "answer", "where": "session", "wait_for": "text"},
    ),
    seal.KeepsACancelledTurnsTokens: (
        "usage has passed from one run to another",
        {"kind": "tool", "where": "warm", "wait_for": "a tool call"},
    ),
    seal.StaysInACancelledSession: (
        r"it should start afresh, but is in the session of run \d",
        {"kind": "answer", "where": "warm"},
    ),
    seal.AnswersAnApprovalLate: (
        "the agent got the answer to another request",
        {"kind": "tool", "where": "warm", "approvals": True, "wait_for": "all that comes"},
    ),
    seal.RemembersAnAllow: (
        "asked 0 times.* an earlier answer was used again",
        {"kind": "tool", "where": "warm", "approvals": True},
    ),
    seal.LeavesAStaleReply: (
        r"(left over from|in the session of) run \d",
        {"kind": "answer", "where": "warm"},
    ),
    seal.LeavesAMessageBehind: (
        r"took 'message \d of run \d+', which was not withdrawn",
        {"kind": "stall", "where": "session", "then": ("send",)},
    ),
    seal.DeliversAMessageTwice: (
        r"took 'message \d of run \d+' twice",
        {"kind": "answer", "wait_for": "text", "then": ("send",)},
    ),
    seal.DropsBlankLines: ("it loses text", {"kind": "answer", "text": "a\n\nz"}),
    seal.TakesAnAnswerForAnError: (
        "(?s)it failed, though the agent did not.*Error: ",
        {"kind": "answer", "text": "Error: none"},
    ),
    seal.DecodesEachRead: (
        "(?s)UnicodeDecodeError.*The output of processes was cut",
        {"kind": "answer", "cut": "inside each wide character"},
    ),
}
SHRUNK = FAULTS if os.environ.get("ORCA_TRIO_WHOLE_KIT") else [seal.StaysInACancelledSession]


def for_each(adapters):
    return pytest.mark.parametrize("adapter", adapters, ids=lambda adapter: adapter.__name__)


def machine_for(adapter):
    return backend_machine(adapter.make, real_processes=issubclass(adapter, seal.Walrus))


def run(adapter, examples, *more_phases):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=10,
        phases=[Phase.generate, *more_phases],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(2)(machine_for(adapter)), settings=chosen)


def steps_to_the_fault(adapter, *more_phases):
    with pytest.raises(AssertionError, match=FAULTS[adapter][0]) as found:
        run(adapter, 200, *more_phases)
    story, *notes = found.value.__notes__
    assert story.startswith("What happened:")
    return [note for note in notes if re.match(r"state\b", note)]


def replay(adapter, steps):
    names = {"BackendMachine": machine_for(adapter)}
    try:
        exec("\n".join(steps), names)
    finally:
        names["state"].teardown()


def assert_they_replay(adapter, steps):
    with pytest.raises(AssertionError, match=FAULTS[adapter][0]):
        replay(adapter, steps)


@pytest.mark.parametrize(("adapter", "examples"), [(seal.Seal, 30), (seal.Walrus, 4)])
def test_the_sound_ones_pass(adapter, examples):
    run(adapter, examples)


@for_each(FAULTS)
def test_check_backend_does_not_find_it(adapter):
    assert "runs share no state" in trio.run(check_backend, adapter.make).checked


@for_each(FAULTS)
def test_the_machine_finds_it_and_the_report_replays(adapter):
    assert_they_replay(adapter, steps_to_the_fault(adapter))


@for_each(FAULTS)
def test_one_step_shows_it_and_spares_the_sound_adapter(adapter):
    steps = ["state = BackendMachine()", f"state.begin(**{FAULTS[adapter][1]})", "state.teardown()"]
    assert_they_replay(adapter, steps)
    replay(adapter.__base__, steps)


@for_each(SHRUNK)
def test_it_shrinks_to_a_few_steps(adapter):
    steps = steps_to_the_fault(adapter, Phase.shrink)
    assert len(steps) <= 6, steps  # three, and the making of the machine, its seed and teardown
    assert_they_replay(adapter, steps)
