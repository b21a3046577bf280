"""One `codex app-server`: runs turns on it, and takes each message to the turn that it is for."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import trio

from ..._tasks import in_thread, open_plain_nursery
from ...adapter import (
    AnyError,
    Err,
    Feed,
    JsonRpcProcess,
    Ok,
    OrcaError,
    Program,
    Reply,
    Result,
    RunOptions,
    Turn,
    UnsupportedFeature,
    dig,
    load_prices,
    string,
)
from . import items, launch
from .errors import wait_in_log
from .requests import REFUSALS, CodexRequest, RpcResult
from .schema import strict_form, without_placeholders
from .threads import CodexThread, CodexThreads
from .translator import DELTAS, FOLLOW, MCP_STATUS, RATE_LIMITS, REFUSED, WAITS, CodexTranslator

_EARLY_MESSAGES_KEPT = 256
_LONGEST_LOG_LINE = 4096
_SUBAGENT_COUNT_SECONDS = 0.25
# It is about where the server started, and its advice is overruled by `trust_project`.
_UNTRUSTED_WARNING = "Project-local config"


class Router(JsonRpcProcess):
    """The listening half of the app server's client."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self.threads = CodexThreads(self)
        # A thread can speak before we learn whose it is.
        self._early: deque[dict[str, Any]] = deque(maxlen=_EARLY_MESSAGES_KEPT)
        # They are the account's, so they name no thread. They come just before a limit's error.
        self._rate_limits: object = None
        self._log_line = b""

    def attach(
        self,
        thread: CodexThread,
        feed: Feed[CodexTranslator],
        idle: float = math.inf,
        *,
        is_capped: bool = False,
    ) -> None:
        """Send what the thread says to `feed`, from now on. `idle` is its turn's timeout."""
        thread.feed = feed
        facts = {
            "sandboxed": launch.is_sandboxed(thread.options),
            "model": thread.model,
            "keepsIdle": thread.watch.seconds >= idle,
            "capped": is_capped,
        }
        feed.push({"method": FOLLOW, "params": {"threadId": thread.id, **facts}})
        self._recall(thread, thread.id)

    def fail(self, error: AnyError) -> None:
        super().fail(error)
        self.threads.abandon()

    def receive_all(self, messages: Sequence[dict[str, Any]]) -> None:
        for thread_id, stretch in itertools.groupby(messages, _streaming_thread):
            thread = None if thread_id is None else self.threads.by_id.get(thread_id)
            if thread is not None and thread.feed is not None:
                thread.feed.push_all(list(stretch))
            else:
                for message in stretch:
                    self.receive(message)

    def receive_stderr(self, data: bytes) -> None:
        super().receive_stderr(data)
        *lines, rest = (self._log_line + data).split(b"\n")
        self._log_line = rest[:_LONGEST_LOG_LINE]
        for line in lines:
            if wait := wait_in_log(line[:_LONGEST_LOG_LINE].decode(errors="replace")):
                self._report_wait(*wait)

    def _report_wait(self, turn_id: str, seconds: float) -> None:
        for thread_id, thread in self.threads.by_id.items():
            if thread.feed is not None and thread.running.get(thread_id) == turn_id:
                wait = {"threadId": thread_id, "seconds": math.ceil(seconds)}
                thread.feed.push({"method": WAITS, "params": wait})

    def on_notification(self, message: dict[str, Any]) -> None:
        thread_id = string(dig(message, "params", "threadId"))
        if message["method"] == "thread/closed":
            self.threads.note_closed(thread_id)
        elif message["method"] == "account/rateLimits/updated":
            self._rate_limits = dig(message, "params", "rateLimits")
        elif thread := self.threads.by_id.get(thread_id):
            self._track(thread, thread_id, message)
            self._forward(thread, message)
        elif thread_id:
            self._early.append(message)
        elif message["method"] in ("warning", "configWarning"):
            parts = (dig(message, "params", key) for key in ("message", "summary", "details"))
            text = " ".join(filter(None, map(string, parts)))
            if not text.startswith(_UNTRUSTED_WARNING):
                self.receive_stray(text)

    def on_request(self, message: dict[str, Any]) -> None:
        thread = self.threads.by_id.get(string(dig(message, "params", "threadId")))
        if (method := message["method"]) not in REFUSALS:
            super().on_request(message)
            return

        async def decide(feed: Feed[CodexTranslator]) -> RpcResult:
            assert thread is not None
            approvals, ask = self.threads.approvals(thread, feed), self.threads.ask
            call_tool = functools.partial(self.threads.call_tool, thread)
            request = CodexRequest(method, message["params"], feed, approvals, ask, call_tool)
            return await request.answer()

        respond = functools.partial(self.respond, message)
        self.answer(None if thread is None else thread.feed, decide, respond, REFUSALS[method])

    def _track(self, thread: CodexThread, thread_id: str, message: dict[str, Any]) -> None:
        match message["method"]:
            case "thread/tokenUsage/updated":
                thread.token_counts[thread_id] = message
            case "error" if thread.feed is not None and self._rate_limits is not None:
                limits = {"threadId": thread.id, "rateLimits": self._rate_limits}
                thread.feed.push({"method": RATE_LIMITS, "params": limits})
            case "turn/completed":
                thread.running.pop(thread_id, None)
            case "turn/started":
                thread.running[thread_id] = turn_id = string(dig(message, "params", "turn", "id"))
                # Codex starts turns of its own, in pursuit of a goal, which no run would pay for.
                if thread.feed is None or thread.feed.translator.ended:
                    self.nursery.start_soon(self.threads.interrupt, thread_id, turn_id)

    def _forward(self, thread: CodexThread, message: dict[str, Any]) -> None:
        if (feed := thread.feed) is None:
            if message["method"] in ("warning", MCP_STATUS):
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

    def _recall(self, thread: CodexThread, thread_id: str) -> None:
        if thread.feed is not None and (counts := thread.token_counts.get(thread_id)):
            thread.feed.push(counts)
        for message in [each for each in self._early if each["params"]["threadId"] == thread_id]:
            self._early.remove(message)
            self.on_notification(message)


def _streaming_thread(message: dict[str, Any]) -> str | None:
    """The thread of a delta. Those need no bookkeeping, and there are very many."""
    try:
        if message["method"] in DELTAS and "id" not in message:
            thread_id = message["params"]["threadId"]
            return thread_id if type(thread_id) is str else None
    except (KeyError, TypeError):
        pass
    return None


async def _vouch_for_silent_work(feed: Feed[CodexTranslator], server: AppServer) -> None:
    """Hold off the idle timeout while a model reasons unseen, for as long as Codex answers."""
    due = trio.current_time()
    while True:
        await trio.sleep_until(due + feed.turn.options.timeouts.idle / 2)
        due = trio.current_time()
        if feed.translator.works_silently:
            feed.turn.note_progress()
            with suppress(OrcaError):  # the turn hears by itself if Codex is lost
                await server.ping()


async def _leave_to_codex(_: Sequence[str]) -> None:
    """A message cannot be withdrawn. Codex drops those that are waiting when it is interrupted."""
    await trio.lowlevel.checkpoint()


class AppServer(Router):
    """Serves any number of conversations at once, each on a thread of its own."""

    async def greet(self) -> None:
        """The handshake, which must come before any other request."""
        self.nursery.start_soon(load_prices)  # while we would only be waiting for Codex to start
        await self.threads.ask("initialize", launch.GREETING)
        self.notify("initialized", {})

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer one prompt."""
        request: dict[str, Any] = {}
        if (schema := turn.options.schema) is not None:
            try:
                request["outputSchema"] = strict_form(schema.json_schema)
            except UnsupportedFeature as refusal:
                return Err(refusal)
        thread = await self._take_thread(turn)
        skills = await self.threads.skills_in_reach(thread, turn.prompt)
        request["threadId"] = thread.id
        profile = None if thread.has_its_profile else thread.policy.profile_name
        request |= launch.for_turn(turn.prompt, turn.options, profile, skills)
        request |= await self.threads.choose_model(thread, turn.options)
        await load_prices()
        feed = await self._start_turn(turn, thread, request)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_vouch_for_silent_work, feed, self)
            deliver = functools.partial(self._deliver_message, thread, feed)
            result = await self.steer(feed, deliver, _leave_to_codex)
            nursery.cancel_scope.cancel()
        if isinstance(result, Err):
            return result
        thread.has_its_profile = True
        return Ok(await self._completed(result.ok_value, thread, feed))

    async def release(self, session_id: str) -> None:
        await self.threads.release(session_id)

    async def ping(self) -> None:
        await self.call("thread/loaded/list", {})

    def serves_others(self, turn: Turn[Any]) -> bool:
        return any(thread.run_id != turn.run_id for thread in self.threads.by_id.values())

    async def _take_thread(self, turn: Turn[Any]) -> CodexThread:
        thread = await self.threads.claim(turn)
        turn.on_cleanup(functools.partial(self.threads.let_go, thread, turn.run_id))
        was_loaded = thread.loaded.is_set()
        await thread.loaded.wait()
        if thread.error is not None:
            raise thread.error
        continues = turn.is_repair or turn.is_follow_up
        if was_loaded and not continues and await thread.is_outdated(turn.options):
            thread.closing.set()
            thread.run_id = None
            return await self._take_thread(turn)
        return thread

    async def _start_turn(
        self, turn: Turn[Any], thread: CodexThread, request: dict[str, Any]
    ) -> Feed[CodexTranslator]:
        def report_refusal(response: dict[str, Any]) -> None:
            if (error := response.get("error")) is not None:
                refusal = {"threadId": thread.id, "message": dig(error, "message")}
                feed.push({"method": REFUSED, "params": refusal})

        # Nothing yields from here until the request is sent, so a followed turn is a real one.
        await trio.lowlevel.checkpoint_if_cancelled()
        interrupt = functools.partial(self._stop_turn, thread)
        feed = self.follow(
            turn, CodexTranslator.for_turn(turn), interrupt, mark=thread.lineage.mark
        )
        thread.note_turn()  # the one that this repairs or follows up, if any
        thread.model = request.get("model") or thread.model
        is_capped = turn.requests_left is not None
        self.attach(thread, feed, turn.options.timeouts.idle, is_capped=is_capped)
        for notice in thread.policy.notices:
            if notice not in thread.lineage.noticed:
                thread.lineage.noticed.add(notice)
                feed.notice(notice.message)
        chosen = {"model": turn.options.model, "effort": turn.options.effort}
        thread.lineage.overridden = {name for name, value in chosen.items() if value}
        await self.call("turn/start", request, report_refusal)
        return feed

    async def _deliver_message(
        self, thread: CodexThread, feed: Feed[CodexTranslator], id: str, text: str
    ) -> bool:
        request = {
            "threadId": thread.id,
            "expectedTurnId": feed.translator.turn_id,
            "clientUserMessageId": id,
            "input": launch.plain_text(text, await self.threads.skills_in_reach(thread, text)),
        }
        return feed.live and (await self.call("turn/steer", request)).is_ok()

    async def _stop_turn(self, thread: CodexThread, feed: Feed[CodexTranslator]) -> None:
        translator, thread.was_interrupted = feed.translator, True
        await feed.until(lambda: translator.turn_id or translator.ended)
        if translator.turn_id is not None and not translator.ended:
            # Not awaited: a turn that ends by itself just now may leave the request unanswered.
            for thread_id, turn_id in {**thread.running, thread.id: translator.turn_id}.items():
                self.nursery.start_soon(self.threads.interrupt, thread_id, turn_id)
            await feed.until(lambda: translator.ended)
            # A response whose tools are running is counted only as its turn ends.
            with trio.move_on_after(_SUBAGENT_COUNT_SECONDS):
                await feed.until(lambda: not thread.running)
        await self.threads.stop_terminals(thread.id)

    async def _completed(
        self, reply: Reply, thread: CodexThread, feed: Feed[CodexTranslator]
    ) -> Reply:
        options = feed.turn.options
        if options.schema is not None:
            structured = without_placeholders(reply.output, options.schema.json_schema)
            reply = attrs.evolve(reply, structured=structured)
        # Only a new thread can be asked for the raw items that show what the sandbox blocked.
        if thread.options.resume is None or not launch.is_sandboxed(options):
            return reply
        turn_id = feed.translator.turn_id or ""
        entries = await in_thread(items.entries_since, thread.path, turn_id)
        return attrs.evolve(reply, denials=(*reply.denials, *items.all_blocked(entries)))
