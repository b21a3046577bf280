"""The state machine: all that a program can do to a conversation, in any order."""

from __future__ import annotations

from typing import get_args

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from .._checks.scenario import KINDS, Kind, MakeBackend
from . import strategies
from .rig import Rig
from .stepping import TrioMachine
from .subject import TIMEOUTS, Caller, OwnerEnd, Ownership

__all__ = ["TrioMachine", "backend_machine", "strategies"]


_reasons = st.sampled_from([None, "first", "second"])
_kinds = st.sampled_from(("stall", *KINDS))  # a run that lasts has more to show
_ownerships = st.sampled_from(get_args(Ownership))
_twists = st.sampled_from([None] * 8 + ["signal already aborted", "event limit of one byte"])


def backend_machine(
    make_backend: MakeBackend, *, real_processes: bool = False
) -> type[TrioMachine]:
    """A Hypothesis stateful test of an adapter; `make_backend` is as for `check_backend`.

    In memory, the machine decides every tick and every second, so a failure replays and shrinks.
    An adapter that uses processes, sockets or threads needs `real_processes=True`: the same rules
    are checked, but the machine waits in real time, and a race may not replay.
    """
    namespace = {"make_backend": staticmethod(make_backend), "real_processes": real_processes}
    return type("BackendMachine", (ConversationMachine,), namespace)


class ConversationMachine(Rig):
    """Rules act on the newest run; earlier ones go on, and all are checked after each step."""

    @initialize(ticks_per_step=st.sampled_from([None, None, 0, 1, 2]), kind=_kinds, by=_ownerships)
    def begin(self, ticks_per_step: int | None, kind: Kind, by: Ownership) -> None:
        """With a number of ticks, each step comes before the last has had its full effect."""
        self._ticks_per_step = ticks_per_step
        self._start(kind, by, None)

    @rule(kind=_kinds, by=_ownerships, twist=_twists)
    def start(self, kind: Kind, by: Ownership, twist: str | None) -> None:
        self._start(kind, by, twist)

    @rule()
    def turn_to_the_oldest_run(self) -> None:
        self.runs.append(self.runs.pop(0))

    @rule(reason=_reasons, how=st.sampled_from(["cancel", "cancel_nowait", "signal="]))
    def cancel(self, reason: str | None, how: str) -> None:
        run = self.run
        if how == "cancel":
            run.cancel(reason)
        else:
            run.note_request(reason)
            (run.controller.abort if how == "signal=" else run.conversation.cancel_nowait)(reason)
        self.step()

    @rule(how=st.sampled_from(get_args(OwnerEnd)))
    def end_owner(self, how: OwnerEnd) -> None:
        self.run.end_owner(how)
        self.step()

    @rule()
    def ctrl_c_in_the_driver(self) -> None:
        if self.run.journal.driving:
            self.run.journal.ctrl_c.cancel()
        self.step()

    @rule()
    def await_result(self) -> None:
        self.run.await_result()
        self.step()

    @rule(batches=st.booleans())
    def read_events(self, batches: bool) -> None:
        self.run.read_events(batches=batches)
        self.step()

    @rule(how=st.sampled_from(["wait", "scope"]))
    def listen_to_the_signal(self, how: str) -> None:
        self.run.listen(in_scope=how == "scope")
        self.step()

    @rule(who=st.sampled_from(["waiters", "cancellers", "readers"]))
    def give_up(self, who: str) -> None:
        """Cancel one such task; if it has yet to start, it makes its call in a cancelled scope."""
        callers: list[Caller] = getattr(self.run, who)
        if callers:
            callers[-1].scope.cancel()
        self.step()

    @rule(seconds=st.sampled_from([1, 60, 600]))
    def let_time_pass(self, seconds: float) -> None:
        self._pass(seconds)

    @rule(timeout=st.sampled_from(["cleanup", "startup", "idle", "total"]))
    def jump_past(self, timeout: str) -> None:
        self._pass(getattr(TIMEOUTS, timeout) + 1)

    @rule()
    def let_the_agent_work(self) -> None:
        self.wait_for_the_agent()
