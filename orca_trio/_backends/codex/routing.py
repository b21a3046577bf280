"""Takes each of a shared server's messages to the turn that it belongs to."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..._conversation.options import RunOptions
from ..._values.errors import AnyError
from ..._wire.decoding import dig, string
from ..._wire.feed import Feed
from ..._wire.program import Program
from ..._wire.rpc import JsonRpcProcess
from .requests import REFUSALS, Request
from .threads import Thread, Threads
from .translator import DELTAS, FOLLOW, CodexTranslator

Message = dict[str, Any]

_EARLY_MESSAGES_KEPT = 256


class Router(JsonRpcProcess):
    """The listening half of the app server's client."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self.threads = Threads(self)
        # A thread can speak before we learn whose it is.
        self._early: deque[Message] = deque(maxlen=_EARLY_MESSAGES_KEPT)

    def attach(self, thread: Thread, feed: Feed[CodexTranslator]) -> None:
        """Send what the thread says to `feed`, from now on."""
        thread.feed = feed
        sandboxed = thread.options.access != "full"
        feed.push({"method": FOLLOW, "params": {"threadId": thread.id, "sandboxed": sandboxed}})
        self._recall(thread, thread.id)

    def fail(self, error: AnyError) -> None:
        super().fail(error)
        self.threads.abandon()

    def receive_all(self, messages: Sequence[Message]) -> None:
        for thread_id, stretch in itertools.groupby(messages, _streaming_thread):
            thread = None if thread_id is None else self.threads.by_id.get(thread_id)
            if thread is not None and thread.feed is not None:
                thread.feed.push_all(list(stretch))
            else:
                for message in stretch:
                    self.receive(message)

    def on_notification(self, message: Message) -> None:
        thread_id = string(dig(message, "params", "threadId"))
        if message["method"] == "thread/closed":
            self.threads.note_closed(thread_id)
        elif thread := self.threads.by_id.get(thread_id):
            self._track(thread, thread_id, message)
            self._forward(thread, message)
        elif thread_id:
            self._early.append(message)
        elif message["method"] in ("warning", "configWarning"):
            parts = (dig(message, "params", key) for key in ("message", "summary", "details"))
            self.receive_stray(" ".join(filter(None, map(string, parts))))

    def on_request(self, message: Message) -> None:
        thread = self.threads.by_id.get(string(dig(message, "params", "threadId")))
        feed = None if thread is None else thread.feed
        if message["method"] not in REFUSALS:
            super().on_request(message)
        elif feed is None or feed.translator.result is not None:
            self.respond(message, REFUSALS[message["method"]])
        else:
            feed.turn.nursery.start_soon(self._answer, message, feed)

    async def _answer(self, message: Message, feed: Feed[CodexTranslator]) -> None:
        answer = REFUSALS[message["method"]]
        try:
            request = Request(message["method"], message["params"], feed, self.threads.ask)
            answer = await request.answer()
        finally:
            self.respond(message, answer)

    def _track(self, thread: Thread, thread_id: str, message: Message) -> None:
        match message["method"]:
            case "thread/tokenUsage/updated":
                thread.token_counts[thread_id] = message
            case "turn/completed":
                thread.running.pop(thread_id, None)
            case "turn/started":
                thread.running[thread_id] = turn_id = string(dig(message, "params", "turn", "id"))
                # Codex starts turns of its own, in pursuit of a goal, which no run would pay for.
                if thread.feed is None or thread.feed.translator.ended:
                    self.nursery.start_soon(self.threads.interrupt, thread_id, turn_id)

    def _forward(self, thread: Thread, message: Message) -> None:
        if (feed := thread.feed) is None:
            if message["method"] == "warning":
                self._early.append(message)
            return
        known = len(agents := feed.translator.agents)
        if message["params"]["threadId"] not in agents:  # an earlier turn's subagent, called anew
            self._early.append(message)
            return
        feed.push(message)
        for thread_id in list(agents)[known:]:
            # The model names the threads that it speaks to, and may name another conversation's.
            if self.threads.by_id.setdefault(thread_id, thread) is thread:
                thread.subagents.add(thread_id)
                self._recall(thread, thread_id)

    def _recall(self, thread: Thread, thread_id: str) -> None:
        if thread.feed is not None and (counts := thread.token_counts.get(thread_id)):
            thread.feed.push(counts)
        for message in [each for each in self._early if each["params"]["threadId"] == thread_id]:
            self._early.remove(message)
            self.on_notification(message)


def _streaming_thread(message: Message) -> str | None:
    """The thread of a delta. Those need no bookkeeping, and there are very many."""
    try:
        if message["method"] in DELTAS and "id" not in message:
            thread_id = message["params"]["threadId"]
            return thread_id if type(thread_id) is str else None
    except (KeyError, TypeError):
        pass
    return None
