"""Runs turns on `codex app-server`."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import trio

from ..._conversation.turn import Turn
from ..._values.errors import AnyError, UnsupportedFeature
from ..._values.outcomes import Reply
from ..._values.results import Err, Ok, Result
from ..._wire.decoding import dig
from ..._wire.feed import Feed
from . import items, params, strict, transcript
from .models import choose_model
from .routing import Router
from .threads import Thread
from .translator import REFUSED, CodexTranslator

_UNLOAD_GRACE_SECONDS = 0.5


class AppServer(Router):
    """Serves any number of conversations at once, each on a thread of its own."""

    async def greet(self) -> None:
        """The handshake, which must come before any other request."""
        await self.threads.ask("initialize", params.GREETING)
        self.notify("initialized", {})

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer one prompt."""
        request = params.for_turn(turn.prompt, turn.options)
        if (schema := turn.options.schema) is not None:
            try:
                request["outputSchema"] = strict.strict_form(schema.json_schema)
            except UnsupportedFeature as refusal:
                return Err(refusal)
        thread = await self._take_thread(turn)
        request["threadId"] = thread.id
        request |= await choose_model(self.threads.ask, thread, turn.options)
        feed = await self._start_turn(turn, thread, request)
        result = await feed.result()
        if isinstance(result, Err):
            return result
        return Ok(await self._completed(result.ok_value, thread, feed))

    async def release(self, session_id: str) -> None:
        thread = self.threads.by_id.get(session_id)
        if thread is not None and thread.holder is None:
            self.threads.unload_soon(thread)
            await thread.closed.wait()

    async def _take_thread(self, turn: Turn[Any]) -> Thread:
        thread = await self.threads.claim(turn.options, turn.nursery)
        turn.on_cleanup(functools.partial(self._put_down, thread, turn.nursery))
        await thread.loaded.wait()
        if thread.error is not None:
            raise thread.error
        return thread

    async def _put_down(self, thread: Thread, holder: object) -> None:
        if thread.holder is not holder:  # a schema repair has put it down already
            return
        if thread.feed is not None and thread.feed.translator.session_id is not None:
            thread.announced = True
        thread.feed = thread.holder = None
        await self.threads.stop_subagents(thread)
        if not thread.announced:  # so the runtime has no id to release it by
            self.threads.unload_soon(thread)
            with trio.move_on_after(_UNLOAD_GRACE_SECONDS if thread.loaded.is_set() else 0):
                await thread.closed.wait()

    async def _start_turn(
        self, turn: Turn[Any], thread: Thread, request: dict[str, Any]
    ) -> Feed[CodexTranslator]:
        def report_refusal(response: dict[str, Any]) -> None:
            if (error := response.get("error")) is not None:
                refusal = {"threadId": thread.id, "message": dig(error, "message")}
                feed.push({"method": REFUSED, "params": refusal})

        # Nothing yields from here until the request is sent, so a followed turn is a real one.
        await trio.lowlevel.checkpoint_if_cancelled()
        translator = CodexTranslator(self.program.tag, turn.options.limits.retries)
        feed = self.follow(turn, translator, functools.partial(self._stop_turn, thread))
        thread.announced |= thread.feed is not None  # by the turn that this one repairs
        self.attach(thread, feed)
        thread.overridden = {name for name in ("model", "effort") if getattr(turn.options, name)}
        thread.model = request.get("model") or thread.model
        await self.call("turn/start", request, report_refusal)
        return feed

    async def _stop_turn(self, thread: Thread, feed: Feed[CodexTranslator]) -> None:
        translator = feed.translator
        await feed.until(lambda: translator.turn_id or translator.ended)
        if translator.turn_id is not None and not translator.ended:
            # Not awaited: a turn that ends by itself just now may leave the request unanswered.
            self.nursery.start_soon(self.threads.interrupt, thread.id, translator.turn_id)
            await feed.until(lambda: translator.ended)
        await self.threads.stop_terminals(thread.id)

    async def _completed(self, reply: Reply, thread: Thread, feed: Feed[CodexTranslator]) -> Reply:
        options = feed.turn.options
        if options.schema is not None:
            structured = strict.without_placeholders(reply.output, options.schema.json_schema)
            reply = attrs.evolve(reply, structured=structured)
        # Only a new thread can be asked for the raw items that show what the sandbox blocked.
        if thread.options.resume is None or options.access == "full":
            return reply
        turn_id = feed.translator.turn_id or ""
        entries = await trio.to_thread.run_sync(transcript.entries_since, thread.path, turn_id)
        return attrs.evolve(reply, denials=(*reply.denials, *items.all_blocked(entries)))
