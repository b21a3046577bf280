"""Every state transition of a run.

A run goes through three phases, and never back:

    running --(cancel, fail or succeed)--> stopping --(publish)--> settled

Until it is settled, a run only collects facts: a reply, a failure, a request to cancel, a cleanup
that failed. Any of them can arrive in any order and from any task, and of each kind the first
counts. `publish` is called once, when cleanup is over, and ranks them:

    cleanup failure > cancellation > failure > success

There are two signals. `stopping` aborts on any of the first three facts, and ends the driver and
its handlers. `signal` is the user's, and aborts only on a request to cancel.

Only this module changes a run's state. Everybody else reports a fact, and reads properties.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Final

import trio

from .._logs import log_error, redact_error
from .._values.errors import AnyError, BackendFailed, FailureKind
from .._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success, Usage
from .options import RunOptions
from .signal import AbortSignal


class RunState:
    """The facts about one run, and the outcome that follows from them."""

    def __init__(self, tag: str, options: RunOptions) -> None:
        self._tag = tag
        self.run_id: Final = os.urandom(8).hex()
        self.signal: Final = AbortSignal()
        self.stopping: Final = AbortSignal()
        self.spent_budget: str | None = None
        """The reason that a meter gave, if one has cancelled the run."""
        self._settled = trio.Event()
        self._outcome: Outcome[Any] | None = None
        self._session_id: str | None = None
        self._usage: Usage | None = None
        self._usage_of_earlier_turns: Usage | None = None
        self._options = options
        self._added_variables: dict[str, str] = {}
        self._result: BackendResult[Any] | None = None
        self._failure: AnyError | None = None
        self._cleanup_error: Exception | None = None
        self._cancellers = 0

    @property
    def tag(self) -> str:
        """That of the backend which has the run at present."""
        return self._tag

    @property
    def outcome(self) -> Outcome[Any] | None:
        """None until the run is settled."""
        return self._outcome

    @property
    def session_id(self) -> str | None:
        """The latest that was reported."""
        return self._session_id

    @property
    def usage(self) -> Usage | None:
        """The sum over the run's turns."""
        return self._usage

    @property
    def secrets(self) -> Mapping[str, str]:
        """Every variable that the agent was given, for `redact`."""
        return {**self._options.secrets, **self._added_variables}

    @property
    def cleanup_failed(self) -> bool:
        """Whether any cleanup so far has failed."""
        return self._cleanup_error is not None

    def note_session(self, session_id: str | None) -> None:
        """Record the context that the agent is in, if it has named one."""
        self._session_id = session_id or self._session_id

    def note_backend(self, tag: str, session_id: str | None) -> None:
        """Record that the run has been handed to another backend, and its context there if any."""
        self._tag, self._session_id = tag, session_id

    def note_usage(self, of_this_turn: Usage) -> Usage:
        """Record the current turn's total, and return the run's."""
        earlier = self._usage_of_earlier_turns
        self._usage = of_this_turn if earlier is None else earlier + of_this_turn
        return self._usage

    def note_environ(self, environ: Mapping[str, str]) -> None:
        """Record the environment that a wrapper gave a turn, so that its secrets are redacted."""
        known = set(self.secrets.values())
        for name, value in environ.items():
            if value not in known:  # a name may come again with another value
                self._added_variables[f"{name} #{len(self._added_variables) + 1}"] = value

    def begin_next_turn(self) -> None:
        """Count what follows on top of what the run has used so far."""
        self._usage_of_earlier_turns = self._usage

    def stop(self) -> None:
        """End the driver and its handlers."""
        self.stopping._abort(None)

    def request_cancel(self, reason: str | None) -> None:
        """Abort the signal and stop the driver, unless the outcome is already out."""
        if self.outcome is None:
            self.signal._abort(reason)
            self.stop()

    def succeed(self, result: BackendResult[Any]) -> None:
        """Record the driver's valid reply."""
        self._result = result
        self.stop()

    def fail(self, error: AnyError) -> None:
        """Record a failure and stop the driver. The signal is not touched."""
        if self._failure is None:
            self._failure = error
        self.stop()

    def crash(self, culprit: str, error: Exception) -> None:
        """Record a bug in an adapter or a handler as a failure."""
        if self.signal.aborted or self._failure is not None:  # the outcome will not show it
            self._log(f"{culprit} failed while the run was stopping", error)
        self.fail(self._wrap(f"{culprit} raised {error!r}", "internal", error))

    def fail_cleanup(self, error: Exception) -> None:
        """Record that a cleanup raised or overran."""
        if self._cleanup_error is None:
            self._cleanup_error = error
        else:
            self._log("a further cleanup failed", error)
        self.stop()

    def publish(self) -> None:
        """Settle the run."""
        assert self.outcome is None
        self._outcome = self._rank()
        if self._cleanup_error is not None and not self._cancellers:
            self._log("cleanup failed", self._cleanup_error)
        self._settled.set()

    async def wait_until_settled(self) -> Outcome[Any]:
        """Wait for `publish`."""
        await self._settled.wait()
        assert self._outcome is not None
        return self._outcome

    async def cancel(self, reason: str | None) -> None:
        """Request cancellation and wait for it. Raises what a failed cleanup raised."""
        self.request_cancel(reason)
        self._cancellers += 1
        try:
            await self._settled.wait()
        finally:
            self._cancellers -= 1
        if self._cleanup_error is not None and self.signal.aborted:
            raise self._cleanup_error

    def _rank(self) -> Outcome[Any]:
        if (cause := self._cleanup_error) is not None:
            return self._failed(self._wrap(f"cleanup failed: {cause!r}", "cleanup", cause))
        if self.signal.aborted:
            return Cancelled(self.signal.reason, usage=self.usage, session_id=self.session_id)
        if self._failure is not None:
            return self._failed(self._failure)
        if self._result is None:
            message = "the adapter was cancelled before it replied; it must not cancel turn.nursery"
            return self._failed(BackendFailed(self.tag, message))
        return Success(self._result)

    def _failed(self, error: AnyError) -> Failed:
        clean = redact_error(error, self.secrets)
        return Failed(clean, usage=self.usage, session_id=self.session_id)

    def _wrap(self, message: str, kind: FailureKind, cause: Exception) -> BackendFailed:
        error = BackendFailed(self.tag, message, kind)
        error.__cause__ = cause
        return error

    def _log(self, what: str, error: Exception) -> None:
        log_error(f"{self.tag}: {what}", error, self.secrets)
