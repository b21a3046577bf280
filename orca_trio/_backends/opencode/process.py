"""One `opencode serve`: its start, its stream of events, and the turns that share it."""

from __future__ import annotations

import random
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import attrs
import trio

from ..._conversation.options import RunOptions
from ..._conversation.turn import Turn
from ..._logs import redact_error
from ..._values.errors import AnyError, BackendFailed, Ok, Result
from ..._values.outcomes import Reply
from ..._wire.decoding import EventStream, Stray, dig
from ..._wire.failures import session_in_use
from ..._wire.feed import Feed
from ..._wire.http import LOOPBACK, ConnectionLost, Exchange, OutOfDescriptors
from ...adapter import AgentProcess, Program
from . import launch
from .api import TAG, Api, Response, refusal
from .instances import Instances
from .prompting import Prompt, compose, require_plugin
from .requests import BLOCKING, Blocked
from .sessions import choose_model, open_session
from .tools import ToolServers
from .translator import OpenCodeTranslator

_LISTENING = re.compile(r"listening on http://(\S+):(\d{1,5})\b")
_DATABASE_CLASH = re.compile(r"sqlite|database is locked|failed (to run the )?query", re.IGNORECASE)
_STARTS = 5
_EXIT_SECONDS = 1.0
_ADOPTION_SECONDS = 5.0

_DELTA = "message.part.delta"


@asynccontextmanager
async def open_server(program: Program, options: RunOptions) -> AsyncIterator[OpenCodeServer]:
    """Run a server. Several that start at once on a new home clash over creating its database."""
    for starts_left in reversed(range(_STARTS)):
        server = OpenCodeServer(program, options)
        async with server.running(launch.ARGS, launch.environment(options, server.password)):
            if (error := await server.connect()) is None:
                yield server
                return
        if not (starts_left and _DATABASE_CLASH.search(str(error))):
            raise error
        await trio.sleep(random.uniform(0.05, 0.3))


class OpenCodeServer(AgentProcess):
    """Events come over HTTP. Stdin and stdout carry only the words of the approvals plugin."""

    eof_grace = 0  # it does not notice
    prompts_on_stdin = False

    _api: Api
    _instances: Instances

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self.password = secrets.token_urlsafe()
        self._port: int | None = None
        self._connected_or_failed = trio.Event()
        self._failed = trio.Event()
        self._read_events = trio.Event()
        self._tool_servers = ToolServers()
        self._sessions: set[str] = set()
        self._busy: dict[str, trio.Nursery] = {}

    async def connect(self) -> AnyError | None:
        """Wait until it is listening and its events flow, or say why they never will."""
        await self._connected_or_failed.wait()
        return self._error

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer a prompt. Raises `Outdated` if only a new server has current configuration."""
        options = turn.options
        continued = options.resume in self._sessions and not options.fork
        instance = await self._instances.enter(turn, refresh=not continued)
        if options.approvals:
            await require_plugin(instance)
        model = await choose_model(instance, options)
        session = await open_session(instance, turn.prompt, options, self._instances.drop_unused)
        self._claim(session.id, turn)
        tool_server = await self._tool_servers.offer(turn, instance, session.id)
        body = await compose(turn, instance, session, tool_server)
        await trio.lowlevel.checkpoint_if_cancelled()
        prompt = Prompt(instance, session.id)
        feed = self.follow(turn, OpenCodeTranslator(TAG, options.limits.retries), prompt.interrupt)
        feed.push({"type": "orca.session", "id": session.id, "toolServer": tool_server})
        turn.nursery.start_soon(prompt.submit, feed, {**body, **model})
        if options.system_prompt:
            turn.nursery.start_soon(prompt.restate, feed, options.system_prompt)
        result = await feed.result()
        if isinstance(result, Ok) and not feed.translator.ended:
            await prompt.interrupt(feed)  # cleanup would be too late for a schema repair
        return result

    async def release(self, session_id: str) -> None:
        self._sessions.discard(session_id)
        await trio.lowlevel.checkpoint()

    async def tidy(self) -> None:
        await super().tidy()
        if self._instances.outdated:
            self.fail(BackendFailed(TAG, "the server's configuration is out of date", "crashed"))

    def fail(self, error: AnyError) -> None:
        super().fail(redact_error(error, {"OPENCODE_SERVER_PASSWORD": self.password}))
        self._failed.set()
        self._connected_or_failed.set()

    def receive_stray(self, text: str) -> None:
        if self._port is not None or not (address := _LISTENING.search(text)):
            super().receive_stray(text.replace(self.password, "<password>"))
        elif address[1] != LOOPBACK:
            message = f"opencode listens on {address[1]}, not on {LOOPBACK}; check extra_args"
            self.fail(BackendFailed(TAG, message, "launch"))
        else:
            self._port = int(address[2])
            self._api = Api(self._port, self.password, self._explain_loss)
            self._instances = Instances(self._api, self.nursery)
            self.nursery.start_soon(self._listen)

    def receive(self, message: dict[str, Any]) -> None:
        details = message.get("properties")
        if self._port is None or not isinstance(details, dict):
            return
        if message.get("type") == "orca.guarding":
            self._instances.note_guarded(details.get("directory"))
        elif message.get("type") == "orca.held":
            self.nursery.start_soon(self._assign_held, self._blocked("orca.held", details, ""))

    def _claim(self, session_id: str, turn: Turn[Any]) -> None:
        async def let_go() -> None:
            del self._busy[session_id]
            await trio.lowlevel.checkpoint()

        if session_id not in self._busy:
            self._busy[session_id] = turn.nursery
            self._sessions.add(session_id)
            turn.on_cleanup(let_go)
        elif self._busy[session_id] is not turn.nursery:
            raise session_in_use()

    async def _listen(self) -> None:
        try:
            with Exchange() as exchange:
                status = await self._api.begin(exchange, "GET", "/global/event")
                if status != 200:
                    error = refusal("GET /global/event", Response(status, "is opencode too old?"))
                    self.fail(attrs.evolve(error, kind="launch"))
                else:
                    await self._pump(exchange)
        except ConnectionLost as loss:
            self.fail(await self._explain_loss(loss))
        except OutOfDescriptors as error:
            self.fail(BackendFailed(TAG, str(error), "launch"))

    async def _pump(self, exchange: Exchange) -> None:
        stream = EventStream(self.options.limits.line_bytes)
        while stream.overflow is None:
            if not (data := await exchange.read_some()):
                raise ConnectionLost("its stream of events ended")
            self._take_events(stream.feed(data))
        self.fail(BackendFailed(TAG, str(stream.overflow), "limit"))

    def _take_events(self, envelopes: Sequence[Any]) -> None:
        with self.batch():
            route(envelopes, self.feeds, self._take_other)
        self._read_events.set()
        self._read_events = trio.Event()

    def _take_other(self, envelope: Any) -> None:
        kind, details = dig(envelope, "payload", "type"), dig(envelope, "payload", "properties")
        if isinstance(envelope, Stray):
            self.receive_stray(envelope.text)
        elif kind == "server.connected":
            self.spoke = True
            self._connected_or_failed.set()
        elif kind == "server.instance.disposed":
            self._instances.note_disposed(dig(details, "directory"))
        elif kind in BLOCKING and isinstance(details, dict):
            self._assign(self._blocked(kind, details, str(envelope.get("directory"))))

    def _blocked(self, kind: str, details: dict[str, Any], directory: str) -> Blocked:
        return Blocked(kind, details, directory, self._api, self.send)

    def _owner(self, request: Blocked) -> Feed[OpenCodeTranslator] | None:
        return owner_of(request.details.get("sessionID"), self.feeds)

    def _assign(self, request: Blocked) -> None:
        if (feed := self._owner(request)) is None:
            self.nursery.start_soon(request.refuse)
        else:
            feed.turn.nursery.start_soon(request.answer, feed)

    async def _assign_held(self, request: Blocked) -> None:
        # Stdout can be ahead of the event that says whose subagent this is.
        with trio.move_on_after(_ADOPTION_SECONDS):
            while self._owner(request) is None:
                await self._read_events.wait()
        self._assign(request)

    async def _explain_loss(self, loss: ConnectionLost) -> AnyError:
        # Most likely it has died, and its exit will tell more.
        with trio.move_on_after(_EXIT_SECONDS):
            await self._failed.wait()
        self.fail(BackendFailed(TAG, f"the connection to opencode was lost: {loss}", "crashed"))
        assert self._error is not None
        return self._error


def owner_of(
    session_id: object, feeds: Sequence[Feed[OpenCodeTranslator]]
) -> Feed[OpenCodeTranslator] | None:
    """The turn that a session works for, itself or as a subagent."""
    if isinstance(session_id, str):
        for feed in reversed(feeds):  # a schema repair takes over from the turn before it
            if session_id in feed.translator.sessions:
                return feed
    return None


def route(
    envelopes: Sequence[Any],
    feeds: Sequence[Feed[OpenCodeTranslator]],
    observe: Callable[[Any], None],
) -> None:
    """Push each event to its turn. `observe` then sees it too, unless it is a delta."""
    run: list[Any] = []  # consecutive events of one session, which cost a single push
    current = None
    for envelope in envelopes:
        try:
            event = envelope["payload"]
            kind, session_id = event["type"], event["properties"]["sessionID"]
        except (KeyError, TypeError):
            observe(envelope)
            continue
        if run and session_id != current:
            _push(run, current, feeds)
        current = session_id
        run.append(event)
        if kind != _DELTA:  # it may introduce a subagent, which changes who owns what follows
            _push(run, current, feeds)
            observe(envelope)
    _push(run, current, feeds)


def _push(run: list[Any], session_id: object, feeds: Sequence[Feed[OpenCodeTranslator]]) -> None:
    if run and (feed := owner_of(session_id, feeds)) is not None:
        feed.push_all(run[:])
    run.clear()
