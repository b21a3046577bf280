"""Hands the caller's messages to Claude, at the one moment when that is safe.

Claude makes a turn of its own out of a message that comes during its last response. That turn would
start even after a failure, and whatever `Limits.requests` says. So a message is held here until the
main agent's tools have ended, and Claude waits on our hook before its next model request. Queued
then, it joins that request. If no such moment comes, the runtime sends it in a follow-up turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...adapter import BackendFailed, Feed, dig
from .messages import AskClaude
from .translator import ClaudeTranslator


class HeldMessages:
    """One turn's messages. Each is held, then written, and then taken or withdrawn.

    Args:
        feed: The turn's.
        write: Writes a message to Claude, given its id and its text.
        ask_claude: Sends a control request, and gives its response.
    """

    def __init__(
        self,
        feed: Feed[ClaudeTranslator],
        write: Callable[[str, str], object],
        ask_claude: AskClaude,
    ) -> None:
        self._feed = feed
        self._write = write
        self._ask_claude = ask_claude
        self._held: dict[str, str] = {}

    async def hold(self, id: str, text: str) -> bool:
        """Keep a message for `hand_over`."""
        self._held[id] = text
        return True

    async def hand_over(self) -> None:
        """Write all that is held, and wait until Claude has queued it."""
        if not (self._held and self._feed.live):
            return
        messages, self._held = self._held, {}
        for id, text in messages.items():
            self._write(id, text)
        await self._feed.until(lambda: messages.keys() <= self._feed.translator.queued)

    async def withdraw(self, ids: Sequence[str]) -> None:
        """Drop what is held, and take back what has been written."""
        written, self._held = [id for id in ids if id not in self._held], {}
        translator = self._feed.translator
        for id in written:
            response = await self._ask_claude(
                {"subtype": "cancel_async_message", "message_uuid": id}
            )
            if id in translator.untaken and dig(response, "response", "cancelled") is not True:
                raise BackendFailed(translator.tag, "Claude kept a message", "protocol")
