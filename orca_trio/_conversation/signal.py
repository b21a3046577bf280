"""The abort signal, and its bridge to Trio's cancel scopes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import final

import trio


def check_reason(reason: object) -> None:
    """Raise unless this can be the reason for a cancellation."""
    if reason is not None and not isinstance(reason, str):
        raise TypeError(f"reason must be a string or None, not {type(reason).__name__}")


@final
class AbortSignal:
    """Tells that cancellation was requested. It aborts at most once, and never resets.

    Each `Conversation` has one, which a timeout leaves alone. To cancel runs with a signal of your
    own, take it from an `AbortController`.
    """

    def __init__(self) -> None:
        self._aborted = False
        self._reason: str | None = None
        self._listeners: dict[object, Callable[[], object]] = {}

    def __repr__(self) -> str:
        return f"<AbortSignal aborted={self.aborted} reason={self._reason!r}>"

    @property
    def aborted(self) -> bool:
        """Whether it has aborted."""
        return self._aborted

    @property
    def reason(self) -> str | None:
        """The reason given with the first abort."""
        return self._reason

    async def wait(self) -> None:
        """Return once it has aborted."""
        with self.scope():
            await trio.sleep_forever()

    @contextmanager
    @trio.lowlevel.enable_ki_protection
    def scope(self) -> Iterator[trio.CancelScope]:
        """Enter a cancel scope that the abort cancels: at once, if it has already happened.

        Example:
            with convo.signal.scope():
                await upload_artifacts()
        """
        with trio.CancelScope() as scope:
            stop_listening = self._listen(scope.cancel)
            try:
                yield scope
            finally:
                stop_listening()

    def _listen(self, listener: Callable[[], object]) -> Callable[[], object]:
        key = object()
        if self.aborted:
            listener()
        else:
            self._listeners[key] = listener
        return lambda: self._listeners.pop(key, None)

    @trio.lowlevel.enable_ki_protection
    def _abort(self, reason: str | None) -> None:
        if self.aborted:
            return
        self._aborted, self._reason = True, reason
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener()


@final
class AbortController:
    """Owns an `AbortSignal`, to pass to any number of runs and loops as `signal=`.

    Example:
        stop = AbortController()
        convo = agent.start_soon(nursery, "Tidy the docs.", signal=stop.signal)
        stop.abort("shutting down")
    """

    def __init__(self) -> None:
        self._signal = AbortSignal()

    @property
    def signal(self) -> AbortSignal:
        """The signal that `abort` aborts."""
        return self._signal

    def abort(self, reason: str | None = None) -> None:
        """Abort the signal, which cancels all that was given it. Only the first call counts.

        Args:
            reason: Why. It becomes the `reason` of each `Cancelled`.
        """
        check_reason(reason)
        self._signal._abort(reason)
