"""What a replay does with `Conversation.send`.

A replay runs at another pace than its recording did, and calls no tool or handler that may have
sent something. So each `UserMessage` comes from the recording, at its recorded place, and a `send`
only learns whether the recorded run accepted such a message.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from ..._values.errors import AnyError, Err, Ok, Result
from ..._values.events import Event, Notice, Started, UserMessage
from .scrubbing import Scrubber


def marks_a_place(event: Event) -> bool:
    """Whether the event counts towards a message's place. These are the same in every replay."""
    return not isinstance(event, Notice | Started | UserMessage)


class RecordedSends:
    """Accepts each message that the recorded run accepted, once."""

    def __init__(
        self, texts: Iterable[str], scrubber: Scrubber, mismatch: Callable[[str], AnyError]
    ) -> None:
        self._left = Counter(map(scrubber.comparable, texts))
        self._scrubber = scrubber
        self._mismatch = mismatch

    def __call__(self, text: str) -> Result[None, AnyError]:
        if not self._left[key := self._scrubber.comparable(text)]:
            return Err(self._mismatch(f"the recorded run did not accept the message {key!r:.300}"))
        self._left[key] -= 1
        return Ok(None)


class TakenMessages:
    """Puts one turn's `UserMessage`s back among its other events."""

    def __init__(self, places: Iterable[tuple[int, str]]) -> None:
        self._left = deque(places)
        self._place = 0

    def among(self, events: Iterable[Event]) -> Iterator[Event]:
        """The turn's next events, with the messages that came before any of them."""
        for event in events:
            if marks_a_place(event):
                while self._left and self._left[0][0] <= self._place:
                    yield UserMessage(self._left.popleft()[1])
                self._place += 1
            yield event

    def rest(self) -> list[Event]:
        """Those that no other event followed."""
        return [UserMessage(text) for _, text in self._left]
