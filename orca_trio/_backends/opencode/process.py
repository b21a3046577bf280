"""One `opencode serve`: its start, its stream of events, and the conversations that share it.

A conversation is a *tenant* from its first turn until it is released, and at most one run holds it
at a time. Our plugin marks each command with the id of its session, so a release kills that
conversation's leftovers and no others. The runtime can release only a session whose id it has been
told, so one that no `Started` event has announced is released by its own run.

Without the plugin there are no marks. Such a server has one tenant at a time, and is stale to any
other that comes.
"""

from __future__ import annotations

import functools
import os
import random
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import attrs
import trio

from ..._logs import redact_error
from ..._wire.decoding import EventStream, Stray
from ..._wire.failures import session_in_use
from ..._wire.http import LOOPBACK, ConnectionLost, Exchange, OutOfDescriptors
from ..._wire.program import data_file
from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
    Feed,
    Ok,
    Program,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    count,
    dig,
)
from . import launch
from .instances import ApiResponse, Instance, Instances, ServerApi, look_at_directory, refusal
from .launch import TAG, Survey
from .requests import BLOCKING, NO_RUN, BlockingRequest, Resolution
from .sessions import PromptRequest, choose_model, compose, open_session
from .tools import ToolServers
from .translator import OpenCodeTranslator

_LISTENING = re.compile(r"listening on http://(\S+):(\d{1,5})\b")
_DATABASE_CLASH = re.compile(r"sqlite|database is locked|failed (to run the )?query", re.IGNORECASE)
_STARTS = 5
_EXIT_SECONDS = 1.0
_ADOPTION_SECONDS = 5.0
_PLUGIN_SECONDS = 2.0
_DELTA = "message.part.delta"


@asynccontextmanager
async def open_server(
    program: Program, options: RunOptions, *, expect_plugins: bool
) -> AsyncIterator[OpenCodeServer]:
    """Run a server. Several that start at once on a new home clash over creating its database.

    `expect_plugins` says that the user has plugins which no file on this machine names.
    """
    if options.approvals and not launch.can_load_plugin(options):
        raise launch.refuse_approvals()
    found = await look_at_directory(options)
    found = attrs.evolve(found, has_users_code=found.has_users_code or expect_plugins)
    with data_file(program, __package__, launch.PLUGIN) as plugin:
        for starts_left in reversed(range(_STARTS)):
            server = OpenCodeServer(program, options, found, expect_plugins=expect_plugins)
            env = launch.environment(options, server.password, plugin, found)
            async with server.running(launch.ARGS, env):
                if (error := await server.connect()) is None:
                    yield server
                    return
            if not (starts_left and _DATABASE_CLASH.search(str(error))):
                raise error
            await trio.sleep(random.uniform(0.05, 0.3))


@attrs.define
class _Tenant:
    run_id: str | None = None
    """The run that holds it."""
    announced: bool = False
    """Whether a `Started` event has named it, so that the runtime will release it."""
    may_have_children: bool = False
    """Whether a command may have run. If none has, the process table need not be read."""


class OpenCodeServer(AgentProcess):
    """Events come over HTTP. Stdin and stdout carry only the words of our plugin."""

    eof_grace = 0  # it does not notice
    prompts_on_stdin = False

    _api: ServerApi
    _instances: Instances

    def __init__(
        self, program: Program, options: RunOptions, found: Survey, *, expect_plugins: bool
    ) -> None:
        super().__init__(program, options)
        self.password = secrets.token_urlsafe()
        self.has_unforeseen_plugins = expect_plugins
        """Whether there are plugins that no local file names, as an organisation can add."""
        self._plugin_is_on = launch.can_load_plugin(options)
        self._plugin_has_spoken = False
        self._skips_install = self._plugin_is_on and not found.has_users_code
        self._port: int | None = None
        self._connected_or_failed = trio.Event()
        self._failed = trio.Event()
        self._read_events = trio.Event()
        self._tool_servers = ToolServers()
        self._tenants: dict[str, _Tenant] = {}
        self._runs: set[str] = set()
        self._first_run_has_come = False

    @property
    def can_be_shared(self) -> bool:
        """Whether conversations may overlap on it. With `keep_daemons`, they need no marks."""
        return self._plugin_is_on or self.options.keep_daemons

    async def connect(self) -> AnyError | None:
        """Wait until it is listening and its events flow, or say why they never will."""
        await self._connected_or_failed.wait()
        return self.error

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer a prompt. Raises `StaleTransport` if a new conversation needs another server."""
        options, translator = turn.options, OpenCodeTranslator.for_turn(turn)
        continued = options.resume in self._tenants and not options.fork
        instance = await self._admit(turn, continued=continued)
        model = await choose_model(instance, options)
        session = await open_session(instance, turn.prompt, options, self._instances.drop_unused)
        self._claim(session.id, turn, translator)
        tool_server = await self._tool_servers.offer(turn, instance, session.id)
        body = await compose(turn, instance, session, tool_server)
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._skips_install and self.has_unforeseen_plugins and not continued:
            raise StaleTransport("the user's plugins may need the install that it skipped")
        prompt = PromptRequest(instance, session.id)
        feed = self.follow(turn, translator, prompt.interrupt, mark=session.id)
        feed.push({"type": "orca.session", "id": session.id, "toolServer": tool_server})
        turn.nursery.start_soon(prompt.submit, feed, {**body, **model})
        if options.system_prompt:
            turn.nursery.start_soon(prompt.restate, feed, options.system_prompt)
        result = await feed.result()
        if isinstance(result, Ok) and not feed.translator.ended:
            await prompt.interrupt(feed)  # cleanup would be too late for a schema repair
        return result

    async def release(self, session_id: str) -> None:
        if (tenant := self._tenants.get(session_id)) is None:
            return await trio.lowlevel.checkpoint()
        tenant.announced = False  # if another run has taken it up, that one will end it
        if tenant.run_id is None and tenant.may_have_children:
            # Without marks it is the only tenant, so all that is left over is its own.
            await (self.kill_marked(session_id) if self._plugin_has_spoken else super().tidy())
        if tenant.run_id is None:
            self._tenants.pop(session_id, None)
        return await trio.lowlevel.checkpoint()

    async def tidy(self) -> None:
        if self._instances.stale is not None:
            raise StaleTransport(self._instances.stale)
        await super().tidy()

    async def ping(self) -> None:
        await self._api.send("GET", "/global/health", os.sep)  # it loads no directory

    def serves_others(self, turn: Turn[Any]) -> bool:
        holders = {*self._runs, *(tenant.run_id for tenant in self._tenants.values())}
        return bool(holders - {turn.run_id})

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
            self._api = ServerApi(self._port, self.password, self._explain_loss)
            self._instances = Instances(self._api, self.nursery)
            self.nursery.start_soon(self._listen)

    def receive(self, message: dict[str, Any]) -> None:
        details = message.get("properties")
        if self._port is None or not isinstance(details, dict):
            return
        if message.get("type") == "orca.loaded":
            self._plugin_is_on = self._plugin_has_spoken = True
            self.has_unforeseen_plugins |= self._skips_install and count(details.get("plugins")) > 1
            self._instances.note_plugin(details.get("directory"))
        elif message.get("type") == "orca.held":
            self.nursery.start_soon(self._assign_held, self._request("orca.held", details, ""))

    # Taking a conversation in

    async def _admit(self, turn: Turn[Any], *, continued: bool) -> Instance:
        """Enter the turn's directory, unless the turn must go to another server."""
        # The run that the server was started for has first claim, so that it cannot lose for ever.
        has_company = self.serves_others(turn) or not self._first_run_has_come
        needs_marks = has_company and not (continued or turn.transport_is_new)
        self._first_run_has_come |= turn.transport_is_new
        self._runs.add(turn.run_id)
        turn.on_cleanup(functools.partial(self._forget_run, turn.run_id))
        found = await look_at_directory(turn.options)
        if not (continued or turn.transport_is_new or self._instances.is_loaded(found)):
            self._require_suitable_install(found)
        instance = await self._instances.enter(turn, found, refresh=not continued)
        if turn.options.approvals and not await self._loads_plugin(instance):
            raise launch.refuse_approvals()
        if needs_marks and not (self._plugin_has_spoken or self.options.keep_daemons):
            self._plugin_is_on = await self._loads_plugin(instance)
            if not self._plugin_is_on:
                raise StaleTransport("it is in use, and cannot tell conversations' commands apart")
        return instance

    def _require_suitable_install(self, found: Survey) -> None:
        """Whether a server skips npm's install was settled by its first directory."""
        needed = found.has_users_code or self.has_unforeseen_plugins
        if self._skips_install and needed:
            raise StaleTransport("the user's plugins or tools may need the install that it skips")
        if self._plugin_is_on and found.installs_pending and not (self._skips_install or needed):
            raise StaleTransport("it would wait for an install that nothing needs")

    async def _loads_plugin(self, instance: Instance) -> bool:
        if self._plugin_is_on:
            await instance.setting("/experimental/tool/ids")  # answered once plugins have loaded
            with trio.move_on_after(_PLUGIN_SECONDS):
                await instance.has_plugin.wait()
        return instance.has_plugin.is_set()

    async def _forget_run(self, run_id: str) -> None:
        self._runs.discard(run_id)
        await trio.lowlevel.checkpoint()

    def _claim(self, session_id: str, turn: Turn[Any], translator: OpenCodeTranslator) -> None:
        tenant = self._tenants.setdefault(session_id, _Tenant())
        if tenant.run_id not in (None, turn.run_id):
            raise session_in_use()
        holder_before, tenant.run_id = tenant.run_id, turn.run_id  # a repair finds its own run

        async def let_go() -> None:
            tenant.run_id = holder_before
            tenant.announced |= translator.session_id is not None
            # The events of a turn that was cut short may not all have been read.
            finished = isinstance(translator.result, Ok)
            tenant.may_have_children |= translator.called_tools or not finished
            if not tenant.announced:
                with trio.CancelScope(shield=True):
                    await self.release(session_id)

        turn.on_cleanup(let_go)

    # Events and requests

    async def _listen(self) -> None:
        try:
            with Exchange() as exchange:
                status = await self._api.begin(exchange, "GET", "/global/event")
                if status != 200:
                    error = refusal(
                        "GET /global/event", ApiResponse(status, "is opencode too old?")
                    )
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
            self._assign(self._request(kind, details, str(envelope.get("directory"))))

    def _request(self, kind: str, details: dict[str, Any], directory: str) -> BlockingRequest:
        return BlockingRequest(kind, details, directory, self._api, self.send)

    def _owner(self, request: BlockingRequest) -> Feed[OpenCodeTranslator] | None:
        return owner_of(request.details.get("sessionID"), self.feeds)

    def _assign(self, request: BlockingRequest) -> None:
        feed = self._owner(request)

        async def tell(resolution: Resolution) -> None:
            try:
                await request.tell(resolution)
            except Exception as error:  # this task is the server's, but the failure is one turn's
                if feed is not None:
                    feed.fail(_as_failure(error))

        def respond(resolution: Resolution) -> None:
            self.nursery.start_soon(tell, resolution)

        self.answer(feed, request.resolve, respond, NO_RUN)

    async def _assign_held(self, request: BlockingRequest) -> None:
        # Stdout can be ahead of the event that says whose subagent this is.
        with trio.move_on_after(_ADOPTION_SECONDS):
            while self._owner(request) is None:
                await self._read_events.wait()
        self._assign(request)

    async def _explain_loss(self, loss: ConnectionLost) -> AnyError:
        """Why a connection broke. If the server lives, that need not concern its other runs."""
        with trio.move_on_after(_EXIT_SECONDS):  # most likely it has died, and its exit tells more
            await self._failed.wait()
        self._instances.stale = message = f"the connection to opencode was lost: {loss}"
        return self.error or BackendFailed(TAG, message, "crashed")


def _as_failure(error: Exception) -> BackendFailed:
    if isinstance(error, BackendFailed):
        return error
    return BackendFailed(TAG, f"answering a request raised {error!r}", "internal")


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
