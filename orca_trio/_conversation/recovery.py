"""`retry` and `fallback`: wrappers that carry a run on after a failure."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from .._values.ambient import merge_options
from .._values.arguments import require_count, require_positive
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result, failed_as
from .._values.events import Retrying
from .._values.outcomes import Reply
from .backend import Backend, Wrapper, check_backend
from .options import out_of_requests
from .sources import Source
from .turn import Turn

_FIRST_BACKOFF_SECONDS = 2.0
_MOST_DOUBLINGS = 7
CARRY_ON = (
    "You were interrupted. Carry on from where you stopped. Do not repeat steps that "
    "have finished; if one was cut short, check what it did first."
)
_PARTLY_DONE = (
    "An earlier attempt at this was cut short, so the work may be partly done. Look at the present "
    "state of things first, and do not repeat what is finished."
)
_MOST_HISTORY_CHARS = 50_000


def retry(backend: Backend, *, attempts: int = 3, max_wait: float = 6 * 3600) -> Backend:
    """Make a backend that repeats `retryable` failures, such as a usage limit or a crash.

    It waits for the error's `retry_after`, or else backs off from two seconds, with jitter. Then it
    resumes the agent's session and tells it to carry on, so that work is not done twice. It is all
    one run: usage is summed, and each wait brings a `Retrying` event.

    Waits count against no timeout, and a cancel ends one at once. `Timeouts.startup` and `idle` end
    only the attempt. `Timeouts.total` and `Limits.requests` bound all attempts together.

    Args:
        backend: Any backend, even a warm one or a session. It keeps its options.
        attempts: How many there are in all, the first included.
        max_wait: The longest wait, in seconds. Asked for a longer one, the run fails at once.

    Raises:
        TypeError: If `backend` is none.
        ValueError: If `attempts` is not above zero, or `max_wait` is below it.

    Example:
        agent = retry(claude(), attempts=5, max_wait=6 * 3600)
    """
    require_count("attempts", attempts)
    if max_wait != 0:
        require_positive("max_wait", max_wait)
    return _Retry(backend, attempts, max_wait)


def fallback(first: Backend, *others: Backend) -> Backend:
    """Make a backend that goes on to the next of these when one cannot serve.

    That is after a failure of the kind `launch` or `auth`, which covers spent credit, or one that
    is `retryable`. To have a backend try again first, wrap it in `retry`. A limit, a refusal, the
    total timeout and a cancel never fall back. If none can serve, the error is the last one's, but
    the `session_id` and a session stay with the last that called a tool, or else where they were.

    The next backend starts a context of its own. It is told that the work may be partly done, and
    in a session, what was asked and answered so far. The session then stays with it. It is all one
    run: usage is summed, each change brings a `Retrying` event, and the result's `backend` and
    `session_id` are those of the one that answered. `resume=` finds the backend that has the id.

    Args:
        first: The backend to begin with.
        *others: The rest, in order. Each keeps its own options, beneath those of a run.

    Raises:
        TypeError: If one is no backend.

    Example:
        agent = fallback(retry(claude(model="opus")), codex())
    """
    return _Fallback((first, *others))


class _Retry(Wrapper):
    handles_timeouts = True

    def __init__(self, inner: Backend, attempts: int, max_wait: float) -> None:
        super().__init__(inner)
        self._attempts = attempts
        self._max_wait = max_wait

    def __repr__(self) -> str:
        return f"<retry {self.inner!r}>"

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        calls_before = turn.so_far.tool_calls
        reply = await super().drive(turn)
        for attempt in range(1, self._attempts):
            if (wait := self._wait_after(reply.err(), attempt)) is None:
                break
            if turn.requests_left == 0:
                return Err(out_of_requests(self.tag, turn.options.limits))
            _announce(turn, attempt, f"trying again in {_in_words(wait)}", reply)
            await turn.wait(wait)
            reply = await self._carry_on(turn, has_worked=turn.so_far.tool_calls > calls_before)
        return reply

    def _wait_after(self, error: AnyError | None, attempt: int) -> float | None:
        """None if there is to be no further attempt."""
        if not (isinstance(error, BackendFailed) and error.retryable):
            return None
        if error.retry_after is not None:
            return max(0, error.retry_after) if error.retry_after <= self._max_wait else None
        longest: float = _FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, _MOST_DOUBLINGS)
        return min(longest, self._max_wait) * random.uniform(0.5, 1)

    async def _carry_on(self, turn: Turn[Any], *, has_worked: bool) -> Result[Reply, AnyError]:
        session_id = turn.so_far.session_id
        if session_id is not None and "resume" in self.supports:
            reply = await super().drive(resumed(turn, session_id, has_worked))
            if session_id == turn.options.resume or not _lacks_session(reply):
                return reply
        return await super().drive(started_again(turn, has_worked))


def resumed(turn: Turn[Any], session_id: str, has_worked: bool) -> Turn[Any]:
    """The turn that carries on with this one, in the session where it was cut short."""
    # Until it has called a tool, there is no telling that the CLI has saved the prompt.
    prompt, images = (CARRY_ON, ()) if has_worked else (turn.prompt, turn.options.images)
    options = attrs.evolve(turn.options, resume=session_id, fork=False, images=images)
    return attrs.evolve(turn, prompt=prompt, options=options)


def started_again(turn: Turn[Any], has_worked: bool) -> Turn[Any]:
    """The turn that takes the place of this one, whose session is lost."""
    return turn.replace(f"{turn.prompt}\n\n{_PARTLY_DONE}") if has_worked else turn


@attrs.define
class _Progress:
    """How far down its backends a run or a session has gone, and what the next should be told."""

    index: int = 0
    has_context: bool = False
    """Whether the present backend has started on a prompt, so that `resume` means its context."""
    history: list[str] = attrs.Factory(list)

    def remember(self, speaker: str, text: str) -> None:
        self.history.append(_quoted(speaker, text))
        # The first prompt is usually the task, so it is the last thing to forget.
        while len(self.history) > 2 and sum(map(len, self.history)) > _MOST_HISTORY_CHARS:
            del self.history[1]


class _Fallback(Wrapper):
    handles_timeouts = True
    _source = Source()

    def __init__(self, backends: Sequence[Backend]) -> None:
        for backend in backends:
            check_backend(backend)
        self._backends = backends
        self.inner = backends[0]
        self._given = {}  # a run's options must not be mixed with the first backend's own
        self.supports = frozenset.intersection(*(frozenset(each.supports) for each in backends))
        self.fixed_at_launch = frozenset().union(*(each.fixed_at_launch for each in backends))
        self.reports_cost = all(each.reports_cost for each in backends)
        self.counts_requests = all(each.counts_requests for each in backends)
        self.steers = all(each.steers for each in backends)

    def __repr__(self) -> str:
        return f"<fallback {', '.join(map(repr, self._backends))}>"

    def _with_each_inner(self, replaced: Callable[[Backend], Backend]) -> Wrapper:
        return _Fallback([replaced(backend) for backend in self._backends])

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        progress: _Progress = turn.memory.setdefault(self, _Progress())
        taken_before = len(turn._inbox.announced)
        try:
            reply = await self._try_in_order(turn, progress)
        finally:  # the prompt of a cancelled turn may be the task that the next one speaks of
            for text in (turn.prompt, *turn._inbox.announced[taken_before:]):
                progress.remember("user", text)
        if isinstance(reply, Ok):
            progress.remember("agent", reply.ok_value.output)
        return reply

    async def _try_in_order(self, turn: Turn[Any], progress: _Progress) -> Result[Reply, AnyError]:
        if turn.options.resume is not None and not (progress.index or progress.has_context):
            reply = await self._find_session(turn, progress)
        else:
            reply = await self._hand_over(turn, progress)
        given_id = None if turn.options.fork else turn.options.resume
        kept, session_id = attrs.evolve(progress), turn.so_far.session_id or given_id
        while _cannot_serve(reply) and progress.index + 1 < len(self._backends):
            calls_before = turn.so_far.tool_calls
            self._move_on(turn, progress, reply)
            reply = await self._hand_over(turn, progress)
            if turn.so_far.tool_calls > calls_before:
                kept, session_id = attrs.evolve(progress), turn.so_far.session_id
        # Otherwise a spare that is not even installed would keep the session for good.
        if _cannot_serve(reply) and kept.index != progress.index:
            progress.index, progress.has_context = kept.index, kept.has_context
            await turn._take_back(self._backends[kept.index].tag, session_id)
        return reply

    async def _find_session(self, turn: Turn[Any], progress: _Progress) -> Result[Reply, AnyError]:
        """Offer the caller's `resume` to each backend, until one shows that it has that session.

        If none does, it may be the session of one that could not serve. Then the run falls back.
        """
        unable = []
        for index in range(len(self._backends)):
            reply = await self._ask(index, turn, progress)
            if progress.has_context or not (_lacks_session(reply) or _cannot_serve(reply)):
                progress.index = index
                return reply
            if _cannot_serve(reply):
                unable.append((index, reply))
        progress.index, reply = unable[0] if unable else (0, reply)
        return reply

    def _move_on(
        self, turn: Turn[Any], progress: _Progress, reply: Result[Reply, AnyError]
    ) -> None:
        progress.index += 1
        progress.has_context = False
        _announce(
            turn, progress.index, f"going on with {self._backends[progress.index].tag}", reply
        )

    async def _hand_over(self, turn: Turn[Any], progress: _Progress) -> Result[Reply, AnyError]:
        if progress.index and not progress.has_context:
            # The runtime adds this run's own messages to the prompt of any new context.
            sent = {_quoted("user", text) for text in turn._inbox.announced}
            history = [entry for entry in progress.history if entry not in sent]
            earlier = ["The conversation so far:", *history] if history else []
            prompt = "\n\n".join([*earlier, turn.prompt, _PARTLY_DONE])
            options = attrs.evolve(turn.options, resume=None, fork=False)
            turn = attrs.evolve(turn, prompt=prompt, options=options)
        return await self._ask(progress.index, turn, progress)

    async def _ask(
        self, index: int, turn: Turn[Any], progress: _Progress
    ) -> Result[Reply, AnyError]:
        backend, reply = self._backends[index], None
        turn = attrs.evolve(turn, given=merge_options(backend._given, turn._given))
        turn = await turn._as_turn_of(backend, backend._source, turn)
        try:
            reply = await turn._pass_to(backend, turn)
            return reply
        finally:  # a cancelled turn leaves a context too
            if isinstance(reply, Ok) or turn.so_far.session_id is not None:
                progress.index, progress.has_context = index, True


def _quoted(speaker: str, text: str) -> str:
    return f"<{speaker}>\n{text}\n</{speaker}>"


def _announce(turn: Turn[Any], attempt: int, plan: str, reply: Result[Reply, AnyError]) -> None:
    cause = str(reply.err()).partition("\n")[0]
    turn.emit(Retrying(attempt, f"{plan}, after {cause}", message_id=turn.so_far.open_message))


def _cannot_serve(reply: Result[Reply, AnyError]) -> bool:
    error = reply.err()
    return isinstance(error, BackendFailed) and (
        error.retryable or error.kind in ("launch", "auth")
    )


def _lacks_session(reply: Result[Reply, AnyError]) -> bool:
    return failed_as(reply, "session_not_found")


def _in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
