"""The machine's rules: all that a program can do to a conversation, and an agent in it.

Each backend acts out one drawn scenario. A rule starts a run, or does one thing to the newest: it
cancels it, ends its owner or its block, adds a waiter or a reader, sends a message, answers a
request, or moves the clock. After that, every run is checked against `invariants`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_args

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from .._checks.scenario import KINDS
from . import draws
from .backends import BackendsMachine
from .pacing import Cue, deferring_failure
from .tracked_run import TIMEOUTS, Caller, OwnerEnd, Ownership
from .venues import VenueKind

_reasons = st.sampled_from([None, "first", "second"])
_ownerships = st.sampled_from(get_args(Ownership))
_wheres = st.sampled_from(get_args(VenueKind))
_special_cases = st.sampled_from([None] * 8 + ["signal already aborted", "event limit of one byte"])
_cues = st.sampled_from(get_args(Cue))
# What follows at once on the start of a run, since a later step would seldom come in time.
_OPENING: dict[str, Any] = {
    "wait_for": st.sampled_from([None, *get_args(Cue), "text"]),
    "then": st.sampled_from(
        [
            (),
            ("send",),
            ("send", "finish"),
            ("cancel and run again", "finish"),
            ("send", "cancel and run again", "finish"),
        ]
    ),
}


def _with_processes(strategy: st.SearchStrategy[str | None]) -> st.SearchStrategy[str | None]:
    return st.runner().flatmap(lambda machine: strategy if machine.real_processes else st.none())


_NEW_SCENARIO: dict[str, Any] = {
    # A run that lasts, or that has something to ask, has more to show.
    "kind": st.runner().flatmap(lambda m: st.sampled_from((*KINDS, "stall", "tool", *m.further))),
    "text": draws.texts,
    "padding": draws.paddings,
    "command": _with_processes(draws.commands),
    "approvals": st.booleans(),
    "where": _wheres,
    "by": _ownerships,
    **_OPENING,
}


class ConversationMachine(BackendsMachine):
    """Rules act on the newest run; earlier ones go on, and all are checked after each step."""

    # Rules that start a run

    @initialize(
        **_NEW_SCENARIO,
        cut=_with_processes(draws.cuts),
        ticks_per_step=st.sampled_from([None, None, 0, 1, 2]),
    )
    def begin(
        self, cut: str | None = None, ticks_per_step: int | None = None, **first_run: Any
    ) -> None:
        """With a number of ticks, each step comes before the last has had its full effect."""
        self._cuts, self._ticks_per_step = cut, ticks_per_step
        self.start(**first_run)

    @rule(**_NEW_SCENARIO, special_case=_special_cases)
    @deferring_failure
    def start(
        self,
        kind: str,
        *,
        text: str = "a",
        padding: int = 0,
        command: str | None = None,
        approvals: bool = False,
        where: VenueKind = "cold",
        by: Ownership = "block",
        special_case: str | None = None,
        **opening: Any,
    ) -> None:
        """Start a run on the backend that acts this scenario out."""
        scenario = draws.scenario_of(kind, text, padding, command)
        self._start(self._backend_for(scenario, approvals), where, by, special_case)
        self._play_opening(**opening)

    @rule(where=_wheres, by=_ownerships, **_OPENING)
    @deferring_failure
    def run_again(self, where: VenueKind, by: Ownership, **opening: Any) -> None:
        """On the backend of the newest run, which may still be going."""
        self._start(self._homes[self.run][0], where, by)
        self._play_opening(**opening)

    @rule(**_OPENING)
    @deferring_failure
    def cancel_and_run_again(self, **opening: Any) -> None:
        """In the same place, the moment that the newest run has stopped."""
        self._start_after_the_newest()
        self._play_opening(**opening)

    # Rules that act on the newest run

    @rule()
    @deferring_failure
    def turn_to_the_oldest_run(self) -> None:
        self.runs.append(self.runs.pop(0))

    @rule(reason=_reasons, how=st.sampled_from(["cancel", "cancel_nowait", "signal="]))
    @deferring_failure
    def cancel(self, reason: str | None, how: str) -> None:
        run = self.run
        if how == "cancel":
            run.cancel(reason)
        else:
            run.note_request(reason)
            (run.controller.abort if how == "signal=" else run.conversation.cancel_nowait)(reason)
        self.step()

    @rule(how=st.sampled_from(get_args(OwnerEnd)))
    @deferring_failure
    def end_owner(self, how: OwnerEnd) -> None:
        self.run.end_owner(how)
        self.step()

    @rule()
    @deferring_failure
    def leave_the_block(self) -> None:
        if (venue := self._homes[self.run][1]).where != "cold":
            venue.end()
        self.step()

    @rule()
    @deferring_failure
    def ctrl_c_in_the_driver(self) -> None:
        if self.run.trace.driving:
            self.run.trace.ctrl_c.cancel()
        self.step()

    @rule()
    @deferring_failure
    def await_result(self) -> None:
        self.run.await_result()
        self.step()

    @rule(batches=st.booleans())
    @deferring_failure
    def read_events(self, batches: bool) -> None:
        self.run.read_events(batches=batches)
        self.step()

    @rule(times=st.integers(1, 2))
    @deferring_failure
    def send(self, times: int) -> None:
        for _ in range(times):
            self.run.send()
        self.step()

    @rule(deny=st.booleans())
    @deferring_failure
    def answer_the_request(self, deny: bool) -> None:
        """Wait until the agent asks for something, if it is going to, and answer."""
        self._wait_for_the_agent(self.run, "all that comes")
        self.run.requests.answer(allow=not deny)
        self.step()

    @rule(how=st.sampled_from(["wait", "scope"]))
    @deferring_failure
    def listen_to_the_signal(self, how: str) -> None:
        self.run.listen(in_scope=how == "scope")
        self.step()

    @rule(who=st.sampled_from(["waiters", "cancellers", "readers", "senders"]))
    @deferring_failure
    def give_up(self, who: str) -> None:
        """Cancel one such task; if it has yet to start, it makes its call in a cancelled scope."""
        callers: list[Caller] = getattr(self.run, who)
        if callers:
            callers[-1].scope.cancel()
        self.step()

    @rule(seconds=st.sampled_from([1, 60, 600]))
    @deferring_failure
    def let_time_pass(self, seconds: float) -> None:
        self._pass(seconds)

    @rule(timeout=st.sampled_from(["cleanup", "startup", "idle", "total"]))
    @deferring_failure
    def jump_past(self, timeout: str) -> None:
        self._pass(getattr(TIMEOUTS, timeout) + 1)

    @rule(wait_for=_cues)
    @deferring_failure
    def let_the_agent_work(self, wait_for: Cue) -> None:
        self._wait_for_the_agent(self.run, wait_for)

    def _play_opening(self, wait_for: Cue | None = None, then: Sequence[str] = ()) -> None:
        moves: dict[str, Callable[[], None]] = {
            "send": lambda: self.send(1),
            "cancel and run again": self._start_after_the_newest,
            "finish": self._let_it_finish,
        }
        if wait_for is None:
            self.step()
        else:
            self._wait_for_the_agent(self.run, wait_for)
        for move in then:
            if self.deferred_failure is None:
                moves[move]()
