"""Tells from the order of OpenCode's events which of the caller's messages a request holds.

`steering` explains the states that a message goes through.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from ...adapter import dig, listed, string

MARK = "orcaTrioMessage"
"""The key, in the metadata of a message's text, of our id for the message."""


@attrs.define
class _Post:
    is_stored: bool = False
    is_due: bool = False
    is_late: bool = False
    """Whether the response that it was posted during ended before it was stored."""


@attrs.define
class Posts:
    """The messages that have been posted to a turn's own session and not taken, oldest first."""

    response_is_open: bool = False
    """Whether one of the agent's responses is open. A compaction's summary is none."""
    _posts: dict[str, _Post] = attrs.Factory(dict)

    @property
    def any_due(self) -> bool:
        """Whether the next request will take a message."""
        return any(post.is_due for post in self._posts.values())

    @property
    def any_late(self) -> bool:
        """Whether a message may be out of place, so that no request should follow an answer."""
        return any(post.is_late for post in self._posts.values())

    def note(self, message: dict[str, Any]) -> None:
        """Follow what we do with the messages, and see OpenCode announce their texts."""
        match message.get("type"):
            case "orca.posting":
                self._posts[string(message.get("id"))] = _Post()
            case "orca.withdrawn":
                self._forget(map(string, listed(message.get("ids"))))
            case "message.part.updated" if self._posts:
                id = string(dig(message, "properties", "part", "metadata", MARK))
                if id in self._posts:
                    self._posts[id].is_stored = True

    def end_response(self) -> None:
        """OpenCode reads the session only after this, so it will find all that is stored."""
        self.response_is_open = False
        for post in self._posts.values():
            post.is_due = post.is_stored
            post.is_late |= not post.is_stored

    def begin_request(self, *, is_summary: bool) -> list[str]:
        """The ids of the messages that the request takes."""
        self.response_is_open = not is_summary
        taken = [id for id, post in self._posts.items() if post.is_due]
        self._forget(taken)
        return taken

    def _forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._posts.pop(id, None)
