"""The messages that a caller sends to a running agent, and the promise that it will see them.

`send` never waits for the agent. It only puts the message here, or refuses because the run is
stopping. So a refused message has gone nowhere, and an accepted one is *owed*: the run cannot
succeed until an agent has taken it. The run finds that nothing is owed and begins to stop in one
step, which leaves no moment in which a message could be accepted and then lost.

A message reaches an agent in one of two ways. The adapter receives it during a turn, and emits a
`UserMessage` when its agent takes it. Or it goes with a prompt: each prompt carries all the
messages that its context lacks. That covers those sent before the agent started, those that a
turn left untaken, for which the run adds a follow-up turn, and those that a failed attempt may
have lost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import attrs
import trio

from .._values.errors import AnyError, BackendFailed, Err, Ok, Result, UnsupportedFeature
from .._values.events import Event, Notice, Started, ToolCall, UserMessage
from .state import RunState

FOLLOW_UP_PROMPT = "Take what follows into account, and then give your final answer."
_INTRODUCTION = "The user has since added:"
_WARNING_OF_REPEATS = "If you have had any of what follows already, it is not being asked twice."


@attrs.define(eq=False)
class _Sent:
    text: str
    announced: bool = False
    """Whether its `UserMessage` is in the log."""
    contexts: set[str | None] = attrs.Factory(set)
    """The sessions in which a model has surely seen it."""


class Inbox:
    """One run's messages, oldest first."""

    def __init__(
        self, state: RunState, hindrance: Callable[[], AnyError | None], *, steers: bool
    ) -> None:
        """`hindrance` tells why the run can make no further model request, if that is so."""
        self.stand_in: Callable[[str], Result[None, AnyError]] | None = None
        """A replay sets this, to answer each `send` as its recording does."""
        self.announced: list[str] = []
        """The text of each `UserMessage` so far."""
        self._state = state
        self._hindrance = hindrance
        self._steers = steers
        self._sent: list[_Sent] = []
        self._arrival = trio.Event()
        self._until_a_message: trio.CancelScope | None = None
        # These are about the present attempt.
        self._unreceived: list[_Sent] = []
        self.in_prompt: list[_Sent] = []
        """Those that the prompt carries, until the agent shows that it has the prompt."""
        self._untaken: list[_Sent] = []
        self._taken: list[_Sent] = []

    @property
    def texts(self) -> list[str]:
        """All that was accepted."""
        return [message.text for message in self._sent]

    @property
    def first_owed(self) -> object | None:
        """The oldest message that no model is known to have seen, to compare by identity."""
        return next((message for message in self._sent if not message.contexts), None)

    def send(self, text: str) -> Result[None, AnyError]:
        """Accept a message, or say why no model could see it in this run."""
        tag = self._state.tag
        if not self._steers:
            return Err(UnsupportedFeature("send", f"the {tag} backend cannot be steered"))
        if self.stand_in is not None:
            return self.stand_in(text)
        if self._state.stopping.aborted or self._state.outcome is not None:
            return Err(BackendFailed(tag, "the run has ended, so nothing was sent", "too_late"))
        if (hindrance := self._hindrance()) is not None:
            return Err(hindrance)
        self.add(text)
        return Ok(None)

    def add(self, text: str) -> None:
        """Owe a message."""
        self._sent.append(message := _Sent(text))
        self._unreceived.append(message)
        self._arrival.set()
        if self._until_a_message is not None:
            self._until_a_message.cancel()

    def until_a_message(self) -> trio.CancelScope:
        """A scope that is cancelled once there is something to receive. Use one at a time."""
        self._until_a_message = scope = trio.CancelScope()
        if self._unreceived:
            scope.cancel()
        return scope

    def clear(self) -> None:
        """Owe nothing. This is for a replay, whose messages come from its recording."""
        self._sent, self._unreceived, self.in_prompt, self._taken = [], [], [], []

    def begin_attempt(self, resume: str | None) -> tuple[str, ...]:
        """The messages that must go with a prompt to that session, or to a new one if None."""
        self.in_prompt = [m for m in self._sent if resume is None or resume not in m.contexts]
        self._taken = [m for m in self._sent if resume is not None and resume in m.contexts]
        self._unreceived, self._untaken = [], []
        return tuple(message.text for message in self.in_prompt)

    def added_to(self, prompt: str, resume: str | None) -> str:
        """The prompt with the messages that `begin_attempt` gave, each word for word."""
        # An attempt that took a message and then failed may or may not have saved it.
        may_repeat = resume is not None and any(message.announced for message in self.in_prompt)
        warning = [_WARNING_OF_REPEATS] if may_repeat else []
        texts = (message.text for message in self.in_prompt)
        return "\n\n".join((prompt, *warning, _INTRODUCTION, *texts))

    def receive_nowait(self) -> list[str]:
        """Hand over those that have arrived since the adapter last asked."""
        messages, self._unreceived = self._unreceived, []
        self._untaken += messages
        return [message.text for message in messages]

    async def receive(self) -> list[str]:
        """`receive_nowait`, once that would give something."""
        await trio.lowlevel.checkpoint()
        while not self._unreceived:
            if self._arrival.is_set():
                self._arrival = trio.Event()
            await self._arrival.wait()
        return self.receive_nowait()

    def with_those_in_prompt(self, events: Iterable[Event]) -> Iterator[Event]:
        """The events, with the prompt's messages at the first sign that the agent has it."""
        for event in events:
            if not isinstance(event, Started | Notice):
                yield from self.take_those_in_prompt()
            yield event
            if isinstance(event, Started):
                yield from self.take_those_in_prompt()

    def take_those_in_prompt(self) -> list[UserMessage]:
        """The agent has the prompt. Gives the events of those messages that have had none."""
        messages, self.in_prompt = self.in_prompt, []
        self._taken += (message for message in messages if message.announced)
        new = [message for message in messages if not message.announced]
        self._untaken[:0] = new
        return [UserMessage(message.text) for message in new]

    def note(self, event: UserMessage | ToolCall) -> None:
        """Follow what the agent does with the messages."""
        if event.parent_id is not None:
            return
        if isinstance(event, ToolCall):
            self.note_answer()
            return
        self.announced.append(event.text)
        if message := next((m for m in self._untaken if m.text == event.text), None):
            self._untaken.remove(message)
            self._taken.append(message)
            message.announced = True

    def note_answer(self) -> None:
        """The model has responded, so it has seen what was taken, and its session holds that."""
        while self._taken:
            self._taken.pop().contexts.add(self._state.session_id)
