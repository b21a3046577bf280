"""The caller's messages to a turn that is under way.

A message is stored in the session like a prompt, but with `noReply`. OpenCode's loop reads the
whole session before each request, and goes on after an answer if a newer message is there. It tells
nobody what it read, and a message that is stored between two responses can be read without its
text, or be placed before a response that never saw it.

So a message is *posted* only while one of the agent's responses is open, which it stays while its
tools run. It is *stored* once its text has been announced, *due* once a response has ended after
that, and *taken* when the next request begins. A post can still be slow enough to miss its
response. If an answer then ends, so does the turn, and the message goes in a follow-up.

What was not taken is deleted, since it would be part of every later request. A server that dies
cannot do that, so each message is marked, and whoever next opens the session deletes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import trio

from ...adapter import Feed, dig, listed
from .instances import Instance
from .posts import MARK
from .sessions import newest_message
from .translator import OpenCodeTranslator


@attrs.define
class Steering:
    """Posts the messages of one turn, and deletes those that it leaves."""

    _feed: Feed[OpenCodeTranslator]
    _instance: Instance
    _session_id: str
    _prompt: dict[str, Any]
    """Its body. OpenCode takes the model and `system` from the newest message, so each has them."""
    _paths: dict[str, list[str]] = attrs.Factory(dict)
    """Where the parts of each message are stored. Another plugin may have added some."""
    _is_stopped: bool = False
    _waiting: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def deliver(self, id: str, text: str) -> bool:
        """Post a message, as soon as a response is open."""
        feed, posts = self._feed, self._feed.translator.posts
        with trio.CancelScope() as self._waiting:
            while feed.live and not (posts.response_is_open or self._is_stopped):
                await feed.until(lambda: posts.response_is_open or not feed.live)
        if self._is_stopped or not feed.live:
            return False
        feed.push({"type": "orca.posting", "id": id})
        path = f"/session/{self._session_id}/message"
        part = {"type": "text", "text": text, "metadata": {MARK: id}}
        body = {**self._prompt, "parts": [part], "noReply": True}
        response = await self._instance.send("POST", path, body)
        if response.status != 200:
            feed.push({"type": "orca.withdrawn", "ids": [id]})
            return False
        message_id, parts = dig(response.body, "info", "id"), listed(dig(response.body, "parts"))
        self._paths[id] = [f"{path}/{message_id}/part/{dig(each, 'id')}" for each in parts]
        return True

    def close(self) -> None:
        """The turn is over, so no response will open."""
        self._is_stopped = True
        self._waiting.cancel()

    async def withdraw(self, ids: Sequence[str]) -> None:
        """Empty these messages, which OpenCode then skips. A busy session lets none be removed."""
        self._feed.push({"type": "orca.withdrawn", "ids": list(ids)})
        for id in ids:
            for path in self._paths[id]:
                await self._instance.call("DELETE", path)


async def delete_abandoned_messages(instance: Instance, session_id: str) -> None:
    """Remove those at the end of an idle session that no request followed, emptied ones too."""
    path = f"/session/{session_id}/message"
    while newest := await newest_message(instance, session_id):
        info, parts = dig(newest, "info"), listed(dig(newest, "parts"))
        is_marked = any(dig(part, "metadata", MARK) for part in parts)
        if dig(info, "role") != "user" or (parts and not is_marked):
            return
        await instance.call("DELETE", f"{path}/{dig(info, 'id')}")
