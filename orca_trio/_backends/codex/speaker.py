"""What a translator knows of one thread in a turn, and how that thread's tokens are counted.

Codex counts a response once its tools have ended, so a new count also marks where one response
ends and the next begins. It repeats the latest count on a resume and after a failed request, which
shows in the thread's lifetime total staying the same.
"""

from __future__ import annotations

from typing import Any

import attrs

from ...adapter import Usage, count, dig, priced


@attrs.define
class Speaker:
    """The thread that was given the prompt, or a subagent's."""

    parent_id: str | None
    model: str = ""
    turn_id: str | None = None
    streaming: str | None = None
    """The item whose text has begun to arrive, and which a retry would void."""
    works_silently: bool = False
    """Whether an item is open during which nothing is heard, such as hidden reasoning."""
    has_output: bool = False
    """Whether any response of this turn has held a message or a call."""
    owes_output: bool = True
    """Whether the response that is under way has held neither yet."""
    fell_silent: bool = False
    """Whether the latest response that was counted held neither."""
    call_ids: dict[str, str] = attrs.Factory(dict)
    """Ours, for the latest call with each of the provider's ids. Some providers repeat those."""
    shown: set[str] = attrs.Factory(set)
    """The provider's ids of the calls in the latest response that have had their event."""
    raw_calls: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """Those that have had no output yet, as the model wrote them."""
    asked_to_wait: float | None = None
    """By the provider, as it throttled the latest request."""
    script_is_shown: bool = False
    """Whether the latest script has made calls that have events of their own."""
    lifetime_tokens: object = None
    doubtful: Usage = attrs.Factory(Usage)
    """A count that is an old one if an error follows it."""

    def note_output(self) -> None:
        """The response that is under way holds a message or a call."""
        self.has_output, self.owes_output, self.fell_silent = True, False, False

    def newly_spent(self, counts: object, *, is_current: bool) -> Usage:
        """What a count adds to the turn. One from an earlier turn only gives the total to go by."""
        total, last = dig(counts, "total"), dig(counts, "last")
        before, self.lifetime_tokens = self.lifetime_tokens, total
        if not is_current or total == before:
            return Usage()
        self.fell_silent, self.owes_output = self.owes_output, True
        self.asked_to_wait = None
        self.shown.clear()
        if before is None and not self.has_output:  # a fork inherits a count, unannounced
            self.doubtful = self._usage_of(last)
            return Usage()
        return self.take_doubtful() + self._usage_of(last)

    def take_doubtful(self) -> Usage:
        """The doubtful count, once it has proved to be new."""
        spent, self.doubtful = self.doubtful, Usage()
        return spent

    def _usage_of(self, tokens: object) -> Usage:
        read = count(dig(tokens, "cachedInputTokens"))
        written = count(dig(tokens, "cacheWriteInputTokens"))
        fresh = max(0, count(dig(tokens, "inputTokens")) - read - written)
        usage = Usage(fresh, count(dig(tokens, "outputTokens")), read, written)
        return priced(usage, self.model) if self.model else usage
