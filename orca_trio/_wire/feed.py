"""What waits on an agent's messages: a turn through its feed, and a request for its response.

A feed stands between a reader, which must never block or fail, and one turn. The reader pushes
messages in, the turn's translator makes events of them, and the feed emits those. A feed is open
until it is *decided*: the translator has a result, the translator has raised, or the transport has
gone. That wakes whoever waits for the result. After a failure it goes on taking messages, so that
an interrupt can see the agent stop. It is *closed* by a success or by the turn's cleanup, and
drops all that is pushed from then on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import trio

from .._conversation.turn import Turn
from .._values.errors import AnyError, Err, Ok, Result
from .._values.events import Notice
from .._values.outcomes import Reply
from .decoding import listed, question_in
from .translator import Translator

T = TypeVar("T", bound=Translator)


class Feed(Generic[T]):
    """Carries one turn's wire messages to its translator, and the resulting events to the turn.

    Push messages in from any task, and await `result` in `drive`. Pushing never blocks and never
    raises: a bug in the translator is raised by `result`, so it fails this run and no other.
    `AgentProcess.follow` makes a feed. With a transport of another kind, make one yourself, and
    call `close` at the turn's cleanup.

    Args:
        turn: Where the events go.
        translator: A new one, for this turn alone.
    """

    def __init__(self, turn: Turn[Any], translator: T) -> None:
        self.turn = turn
        self.translator = translator
        self.held = False
        """While true, events wait for `flush`, so that a whole read costs one emit."""
        self._report_messages = turn._report_messages
        self._unreported: list[Any] = []
        self._error: AnyError | None = None
        self._bug: Exception | None = None
        self._broken = False
        self._closed = False
        self._decided = trio.Event()
        self._waiters: dict[trio.Event, Callable[[], object]] = {}

    @property
    def live(self) -> bool:
        """Whether the turn is still being worked on, so that the agent may ask things of it."""
        translator = self.translator
        return not (self._closed or self._broken or translator.ended) and translator.result is None

    def push(self, message: Any) -> None:
        """Translate one message, and emit its events unless the feed is `held`."""
        self.push_all((message,))

    def push_all(self, messages: Sequence[Any]) -> None:
        """Translate several messages, for little more than the cost of one."""
        if self._closed:
            return
        if self._report_messages is not None:
            self._unreported += messages
        try:
            self.translator.feed_all(messages)
        except Exception as error:  # it is this turn's failure, not that of a shared reader
            self._bug, self._broken = error, True
        if not self.held:
            self.flush()

    def notice(self, message: str) -> None:
        """Emit a `Notice` of something that did not come through the protocol."""
        self.translator.events.append(Notice(message))
        self.flush()

    def fail(self, error: AnyError) -> None:
        """Say that the transport has gone. A result that has already arrived still stands."""
        self._error, self._broken = self._error or error, True
        self.flush()

    def flush(self) -> None:
        """Emit what the translator has produced, and wake whoever has waited for it."""
        translator = self.translator
        if not self._closed:
            if self._unreported and self._report_messages is not None:
                messages, self._unreported = self._unreported, []
                self._report_messages(self.turn, messages)
            if translator.events:
                self.turn.emit_all(translator.events)
            if translator.progressed:
                translator.progressed = False
                self.turn.note_progress()
        translator.events.clear()
        if self._waiters or translator.result is not None or self._broken:
            self._wake()

    def close(self) -> None:
        """Emit any usage that has not been announced, and drop whatever is pushed afterwards."""
        self.translator.announce_usage()
        self.flush()
        self._closed = True

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is tried at once, and after each push.

        Raises:
            OrcaError: What `fail` was given, if the transport goes first.

        Example:
            await feed.until(lambda: feed.translator.ended)
        """
        event = trio.Event()
        self._waiters[event] = condition
        try:
            self.flush()
            await event.wait()
        finally:
            del self._waiters[event]
        if self._bug is not None:
            raise self._bug
        if self._error is not None and not condition():
            raise self._error

    async def result(self) -> Result[Reply, AnyError]:
        """Wait for the turn to be decided.

        Returns:
            What `drive` should return: the translator's result, or else the transport's failure.

        Raises:
            Exception: Whatever the translator raised.
        """
        self.flush()
        await self._decided.wait()
        if self._bug is not None:
            raise self._bug
        if self.translator.result is not None:
            return self.translator.result
        assert self._error is not None
        return Err(self._error)

    def _wake(self) -> None:
        if self.translator.result is not None or self._broken:
            self._decided.set()
            # Nothing follows a success.
            self._closed = self._closed or isinstance(self.translator.result, Ok)
        for event, condition in self._waiters.items():
            if self._broken or condition():
                event.set()


async def ask_questions(turn: Turn[Any], questions: object) -> list[str] | None:
    """Put an agent's questions to the caller, one after another.

    Args:
        turn: The turn that they are asked in.
        questions: A list from the wire, in the shape that Claude, Codex and OpenCode share.

    Returns:
        An answer for each, or None as soon as one goes unanswered.
    """
    answers = []
    for question in map(question_in, listed(questions)):
        if (answer := await turn.ask(question)) is None:
            return None
        answers.append(answer)
    return answers


@attrs.define
class _Waiter:
    on_response: Callable[[Any], object] | None
    done: trio.Event = attrs.Factory(trio.Event)
    responses: list[Any] = attrs.Factory(list)


class PendingRequests:
    """Pairs our requests with the agent's responses, by id.

    No request outlives its transport: `fail` ends those that wait, and any that come later.
    """

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._waiters: dict[str, _Waiter] = {}
        self._error: AnyError | None = None

    async def ask(
        self, send: Callable[[str], object], on_response: Callable[[Any], object] | None = None
    ) -> Any:
        """Call `send` with a new id, and wait for the response.

        `on_response` sees it before any later message is read, even if the waiter has given up.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._error is not None:
            raise self._error
        id = f"orca-{next(self._ids)}"
        self._waiters[id] = waiter = _Waiter(on_response)
        send(id)
        await waiter.done.wait()
        if not waiter.responses:
            assert self._error is not None
            raise self._error
        return waiter.responses[0]

    def resolve(self, id: object, response: Any) -> None:
        """Deliver a response. One that nobody asked for is ignored."""
        if isinstance(id, str) and (waiter := self._waiters.pop(id, None)):
            waiter.responses.append(response)
            waiter.done.set()
            if waiter.on_response is not None:
                waiter.on_response(response)

    def fail(self, error: AnyError) -> None:
        """Make every request raise `error`."""
        self._error = error
        while self._waiters:
            self._waiters.popitem()[1].done.set()
