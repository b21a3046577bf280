"""One prompt, from its request to the end of the agent's work on it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import attrs
import trio

from ..._conversation.turn import Turn
from ..._values.errors import BackendFailed, OrcaError, UnsupportedFeature
from ..._wire.feed import Feed
from .instances import Instance
from .sessions import Session
from .tools import tool_switches
from .translator import OpenCodeTranslator

_ABORT_INTERVAL_SECONDS = 0.02
_LAST_EVENTS_SECONDS = 0.1
_REASON_SECONDS = 1.0
_PLUGIN_SECONDS = 2.0


async def require_plugin(instance: Instance) -> None:
    """Raise unless tool calls in this directory wait for approval."""
    await instance.setting("/experimental/tool/ids")  # not answered until plugins have loaded
    with trio.move_on_after(_PLUGIN_SECONDS):
        return await instance.guarded.wait()
    reason = "OpenCode did not load the plugin that asks; --pure and OPENCODE_PURE turn it off"
    raise UnsupportedFeature("on_approval", reason)


async def compose(
    turn: Turn[Any], instance: Instance, session: Session, tool_server: str | None
) -> dict[str, Any]:
    """The body of a prompt, but for its model."""
    options = turn.options
    images = [{"type": "file", "mime": i.media_type, "url": i.data_url} for i in options.images]
    # OpenCode's own `format` checks nothing, forces a tool call, which rules out thinking on some
    # models, and leaves a session whose messages OpenCode itself can no longer list.
    system = [options.system_prompt, options.schema.instructions if options.schema else None]
    return {
        "parts": [{"type": "text", "text": turn.prompt}, *images],
        "tools": await tool_switches(instance, session, options, tool_server),
        **({"system": "\n\n".join(filter(None, system))} if any(system) else {}),
    }


@attrs.define
class Prompt:
    """The request blocks for the whole turn, and is the only sure sign of its end."""

    _instance: Instance
    _session_id: str
    _returned: trio.Event = attrs.Factory(trio.Event)
    _queue: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def submit(self, feed: Feed[OpenCodeTranslator], body: dict[str, Any]) -> None:
        """Run this in the turn's nursery: an interrupt needs it to go on."""
        instance, path = self._instance, f"/session/{self._session_id}/message"
        limit = feed.turn.options.limits.line_bytes
        try:
            response = await instance.api.send(
                "POST", path, instance.directory, body, limit, self._queue
            )
        except BackendFailed as error:
            feed.fail(error)
            return
        finally:
            self._returned.set()
        feed.push({"type": "orca.reply", "status": response.status, "body": response.body})
        if response.status != 200:  # the body is opaque; the reason may follow as an event
            await trio.sleep(_REASON_SECONDS)
            feed.push({"type": "orca.silence"})

    async def restate(self, feed: Feed[OpenCodeTranslator], system_prompt: str) -> None:
        """OpenCode goes on without a prompt's `system` after a compaction, so add it to each.

        A new message would not do: one that came late would be answered.
        """
        compactions = feed.translator.compactions
        text = f"<system-reminder>\n{system_prompt}\n</system-reminder>"
        with suppress(OrcaError):  # the turn hears of a lost server by itself
            while True:
                await feed.until(lambda: compactions)
                message_id, part_id = compactions.pop()
                ids = {"sessionID": self._session_id, "messageID": message_id, "id": f"{part_id}0"}
                path = "/session/{sessionID}/message/{messageID}/part/{id}".format_map(ids)
                part = {**ids, "type": "text", "text": text, "synthetic": True}
                if (await self._instance.send("PATCH", path, part)).status != 200:
                    feed.notice("the system prompt was lost when the context was compacted")

    async def interrupt(self, feed: Feed[OpenCodeTranslator]) -> None:
        """Stop the agent. An abort that comes before the work has begun is lost, so repeat it."""
        self._queue.cancel()  # a prompt that is still waiting for a socket is never sent
        while True:
            await self._instance.call("POST", f"/session/{self._session_id}/abort")
            with trio.move_on_after(_ABORT_INTERVAL_SECONDS):
                await self._returned.wait()
                break
        with trio.move_on_after(_LAST_EVENTS_SECONDS), suppress(OrcaError):
            await feed.until(lambda: feed.translator.ended or feed.translator.result is not None)
        feed.translator.ended = True
