"""The rules of a conversation. A failure names the rule by its function.

Each takes `at_rest`, which tells that every task is blocked. What must never happen is checked at
any tick; what must happen in the end is checked only at rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import trio

from ..._values.errors import AnyError, BackendFailed, Err, Ok, UnsupportedFeature
from ..._values.outcomes import Cancelled, Failed, Outcome, Success
from .._checks.scenario import Violation, broken, require
from . import fidelity
from .tracked_run import OWNERS_REASON, TIMEOUTS, Caller, OwnersError, TrackedRun


def check_invariants(run: TrackedRun, *, at_rest: bool) -> None:
    """Raise `AssertionError` naming the first rule that is broken."""
    if at_rest:
        run.note_rest()
    for rule in _INVARIANTS:
        try:
            rule(run, at_rest)
        except Violation as fault:
            raise broken(rule, fault, run.place_in_report) from fault.__cause__


def one_outcome_follows_cleanup(run: TrackedRun, at_rest: bool) -> None:
    outcome, trace = run.conversation.outcome, run.trace
    run.first_outcome = run.first_outcome or outcome
    require(outcome is run.first_outcome, "the outcome changed")
    for waiter in run.waiters:
        require(not waiter.returned or waiter.value is outcome, "a waiter got another outcome")
    if outcome is None:
        return
    cleaning = trace.driving or any(each.ended_at is None for each in trace.cleanups)
    require(not cleaning, "the outcome came before cleanup had finished")
    if _cleanup_failed(run):
        _require_outcome(_made_by_runtime(run, "cleanup"), outcome, "a cleanup failure")
    elif run.conversation.signal.aborted:
        _require_outcome(isinstance(outcome, Cancelled), outcome, "Cancelled")
    elif isinstance(outcome, Failed):
        _require_outcome(_is_explained(outcome.error, run), outcome, "a failure that happened")
    else:
        answered = isinstance(trace.ending, Ok) and isinstance(outcome, Success)
        _require_outcome(answered and not run.side_errors, outcome, "a failure")


def await_result_never_raises(run: TrackedRun, at_rest: bool) -> None:
    for waiter in run.waiters:
        require(waiter.error is None, f"await_result() raised {waiter.error!r}")
    _require_woken(run, run.waiters, at_rest, "await_result()")
    require(not run.misjudged_calls, "; ".join(run.misjudged_calls))
    escaped = run.owner_raised
    leaked = isinstance(escaped, Exception) and not _holds(escaped, OwnersError)
    require(not leaked, f"{escaped!r} reached the owner")
    if (error := _made_by_runtime(run, "internal")) is not None:
        ending = run.trace.ending
        causes = [*getattr(ending, "exceptions", [ending]), *run.side_errors]
        require(error.__cause__ in causes or run.scenario, "the failure lost its __cause__")


def cancel_stops_the_run_and_waits(run: TrackedRun, at_rest: bool) -> None:
    signal, outcome, trace = run.conversation.signal, run.conversation.outcome, run.trace
    require(signal.aborted or not run.surely_cancelled, "a request did not abort the signal")
    if signal.aborted and (run.reasons or run.interrupted):
        any_will_do = OWNERS_REASON in run.reasons or not run.reasons
        require(any_will_do or signal.reason in run.reasons, "the first reason did not win")
    if isinstance(outcome, Cancelled):
        require(outcome.reason == signal.reason, "the outcome's reason is not the signal's")
    require(all(each.calls <= 1 for each in trace.cleanups), "a cleanup ran twice")
    expected = trace.cleanups[::-1][: len(trace.cleanup_order)]
    require(trace.cleanup_order == expected or run.scenario, "cleanups ran out of order")
    failure = _made_by_runtime(run, "cleanup") if signal.aborted else None
    for caller in run.cancellers:
        if caller.returned or caller.error is not None:
            require(caller.outcome_then, "cancel() returned before the backend had stopped")
            due = None if failure is None else failure.__cause__
            require(caller.error is due, f"cancel() raised {caller.error!r} instead of {due!r}")
    _require_woken(run, run.cancellers, at_rest, "cancel()")
    first_error = next((each.error for each in trace.cleanup_order if each.error), None)
    if failure is not None and isinstance(first_error, Exception) and not _overran(run):
        require(failure.__cause__ is first_error, "the cleanup's own exception was replaced")


def ending_the_owner_is_a_cancel(run: TrackedRun, at_rest: bool) -> None:
    conversation, raised = run.conversation, run.owner_raised
    require(not (run.aborted_before_start and run.trace.entered), "an aborted signal= spawned")
    require(conversation.signal.aborted or not run.interrupted, "Ctrl-C did not abort the signal")
    for cleanup in run.trace.cleanups:
        cut_short = isinstance(cleanup.error, trio.Cancelled) and not _overran(run)
        require(not cut_short, "a cleanup was cancelled before its deadline")
    if at_rest and conversation.outcome is not None and (run.owner_end or run.interrupted):
        require(run.owner.done, "the owner is still waiting for a run that has ended")
    if not run.owner.done:
        return
    require(run.owner.outcome_then, "the owner ended before its run did")
    if run.interrupted:
        alone = isinstance(raised, KeyboardInterrupt) or run.owner_end == "raises"
        require(alone and _holds(raised, KeyboardInterrupt), f"Ctrl-C came out as {raised!r}")
    elif run.owner_end == "raises":
        require(isinstance(raised, OwnersError), f"the block's exception came out as {raised!r}")
    else:
        require(raised is None, f"the owner got {raised!r}")
        went_on = run.owner.scope.cancelled_caught or run.owner_end != "cancelled"
        require(went_on, "trio.Cancelled was swallowed")


def timeouts_fail_the_run_and_spare_the_signal(run: TrackedRun, at_rest: bool) -> None:
    outcome, expired = run.conversation.outcome, run.expired_timeouts()
    if run.conversation.signal.aborted and expired:
        require(run.reasons or run.interrupted, "a timeout aborted the signal")
    if (error := _made_by_runtime(run, "timeout")) is not None:
        named = any(f"Timeouts.{name}" in error.message for name in expired)
        require(named, f"{error.message!r}, but those that had expired were {sorted(expired)}")
    require(not (run.surely_timed_out and isinstance(outcome, Success)), "a timeout was ignored")
    if at_rest and outcome is None:
        # Cleanup has its own deadline; before it starts, drive gets as long again to unwind.
        now, ended_at = trio.current_time(), run.trace.ended_at
        late = f"{'drive' if run.trace.driving else 'the run'} is still going"
        overdue = now > run.stopping_since + 2 * TIMEOUTS.cleanup
        require(not overdue, f"{late} long after it should have stopped; does it shield its work?")
        require(ended_at is None or now <= ended_at + TIMEOUTS.cleanup, "cleanup is unbounded")


def the_signal_aborts_on_request_and_wakes_listeners(run: TrackedRun, at_rest: bool) -> None:
    aborted = run.conversation.signal.aborted
    require(not aborted or run.reasons or run.interrupted, "it aborted, and nobody had asked")
    for listener in run.listeners:
        require(aborted or not listener.done, "a listener woke before the abort")
        require(listener.done or not (aborted and at_rest), "a listener slept through the abort")


def every_reader_gets_every_event(run: TrackedRun, at_rest: bool) -> None:
    events = run.logged_events() if run.readers else []
    for reader in run.readers:
        require(reader.error is None, f"a reader got {reader.error!r}")
        complete = reader.returned or (at_rest and not reader.done)
        seen = run.of_the_adapter(reader.seen)
        due = events if complete else events[: len(seen)]
        if seen != due:
            raise Violation(f"a reader got {seen!r:.300} instead of {due!r:.300}")
        require(reader.outcome_then or not reader.returned, "the events ended before the outcome")
    _require_woken(run, run.readers, at_rest, "a reader")


def send_accepts_or_refuses_at_once(run: TrackedRun, at_rest: bool) -> None:
    for text, sender in run.sent.items():
        require(sender.error is None, f"send() raised {sender.error!r}")
        require(sender.done or not at_rest, "send() waits")
        match sender.value:
            case Ok():
                require(run.steers, "a backend that cannot be steered accepted a message")
                require(text not in run.sent_late, "a run that was over accepted a message")
            case Err(UnsupportedFeature()):
                require(not run.steers, "a backend that can be steered said that it cannot")
            case Err(error) if at_rest:
                is_over = run.stopping or run.conversation.outcome is not None
                require(is_over, f"a run that goes on refused a message: {error}")


def every_async_call_is_a_checkpoint(run: TrackedRun, at_rest: bool) -> None:
    require(not run.not_checkpoints, f"{' and '.join(run.not_checkpoints)} had no checkpoint")


def the_event_limit_fails_the_run(run: TrackedRun, at_rest: bool) -> None:
    if run.over_limit:
        require(not isinstance(run.conversation.outcome, Success), "it passed it, and succeeded")
        kept = len(run.logged_events())
        seen = (run.of_the_adapter(each.seen) for each in run.readers)
        require(all(len(each) <= kept for each in seen), "events past it were kept")
    else:
        require(not _made_by_runtime(run, "limit"), "it failed below the limit")


def _require_outcome(holds: object, outcome: Outcome[Any], expected: str) -> None:
    if not holds:
        raise Violation(f"the outcome is {outcome!r:.300}, not {expected}")


def _require_woken(run: TrackedRun, callers: list[Caller], at_rest: bool, who: str) -> None:
    if at_rest and run.conversation.outcome is not None:
        require(all(caller.done for caller in callers), f"{who} still waits after the outcome")


def _holds(error: BaseException | None, kind: type[BaseException]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kind) is not None
    return isinstance(error, kind)


def _adapters_error(run: TrackedRun) -> object:
    ending = run.trace.ending
    return ending.err_value if isinstance(ending, Err) else ending


def _made_by_runtime(run: TrackedRun, kind: str) -> BackendFailed | None:
    outcome = run.conversation.outcome
    error = outcome.error if isinstance(outcome, Failed) else None
    ours = isinstance(error, BackendFailed) and error.kind == kind and error != _adapters_error(run)
    return error if ours and isinstance(error, BackendFailed) else None


def _overran(run: TrackedRun) -> bool:
    deadline = (run.trace.ended_at or 0) + TIMEOUTS.cleanup
    return any((each.ended_at or 0) >= deadline for each in run.trace.cleanups)


def _cleanup_failed(run: TrackedRun) -> bool:
    return _overran(run) or any(isinstance(each.error, Exception) for each in run.trace.cleanups)


def _is_explained(error: AnyError, run: TrackedRun) -> bool:
    scenario = run.basic_scenario
    if error == _adapters_error(run) or (scenario is not None and scenario.kind == "fail"):
        return True
    crashed = isinstance(run.trace.ending, Exception) or run.side_errors
    # Whether a timeout or the limit was really reached is for their own rules to say.
    kinds = ("timeout", "limit", "internal") if crashed else ("timeout", "limit")
    return any(_made_by_runtime(run, kind) for kind in kinds)


# The specific come before the general, so that a fault is blamed on the rule that it is about.
_INVARIANTS: tuple[Callable[[TrackedRun, bool], None], ...] = (
    fidelity.an_answer_goes_to_its_own_request,
    fidelity.the_adapter_acts_out_its_scenario,
    every_async_call_is_a_checkpoint,
    ending_the_owner_is_a_cancel,
    the_event_limit_fails_the_run,
    cancel_stops_the_run_and_waits,
    timeouts_fail_the_run_and_spare_the_signal,
    the_signal_aborts_on_request_and_wakes_listeners,
    await_result_never_raises,
    one_outcome_follows_cleanup,
    every_reader_gets_every_event,
    send_accepts_or_refuses_at_once,
    fidelity.accepted_messages_are_taken_once_and_in_order,
    fidelity.a_run_is_in_its_own_session,
    fidelity.runs_that_do_the_same_fare_alike,
)
