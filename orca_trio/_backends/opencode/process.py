"""One `opencode serve`: its start, its stream of events, and the conversations that share it.

A conversation is a *tenant* from its first turn until it is released, and at most one run holds it
at a time. Our plugin marks each command with the id of its session, so a release kills that
conversation's leftovers and no others. The runtime can release only a session whose id it has been
told, so one that no `Started` event has announced is released by its own run.

Each tenant has its own confinement, and each turn its own gate. The plugin asks that gate before
every tool call, and for the shell of every command. What belongs to no turn is refused.

Without the plugin there are no marks and no gate. Such a server takes only runs that are not
confined, has one tenant at a time, and is stale to any other that comes.

`launch` explains why npm's install is sometimes skipped. For the first directory, that is arranged
in the server's environment, and no run gets the server until the plugin has undone it. For a later
one, the plugin is asked. The setting is the whole server's, so it is made for one directory at a
time, and never while a directory that needs npm is loading.
"""

from __future__ import annotations

import functools
import os
import random
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from typing import Any

import attrs
import trio

from ..._logs import redact_error
from ..._tasks import in_thread
from ..._wire.decoding import EventStream, Stray
from ..._wire.failures import session_in_use
from ..._wire.http import LOOPBACK, ConnectionLost, Exchange, OutOfDescriptors
from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
    Bounds,
    Feed,
    Ok,
    Program,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    UnsupportedFeature,
    dig,
    listed,
    open_confinement,
)
from . import launch
from .decoy import LOADED, PASSED_OVER, Decoy
from .gate import NO_RUN, CallGate, gather_instructions
from .instances import ApiResponse, Instance, Instances, ServerApi, look_at_directory, refusal
from .launch import TAG, PluginPlan, Survey
from .requests import BLOCKING, FROM_THE_PLUGIN, REPORTS, BlockingRequest, Resolution
from .routing import owner_of, route
from .servers import CallersServers
from .sessions import PromptRequest, call_tool, choose_model, compose, open_session
from .steering import Steering, delete_abandoned_messages
from .tenants import Tenant
from .tools import CallersTools, ToolServers
from .translator import OpenCodeTranslator

_LISTENING = re.compile(r"listening on http://(\S+):(\d{1,5})\b")
_DATABASE_CLASH = re.compile(r"sqlite|database is locked|failed (to run the )?query", re.IGNORECASE)
_NO_REGISTRY_ERROR = re.compile(r"ERR_INVALID_URL|Invalid URL")
_STARTS = 5
_EXIT_SECONDS = 1.0
_ADOPTION_SECONDS = 5.0
_PLUGIN_SECONDS = 2.0


@asynccontextmanager
async def open_server(program: Program, options: RunOptions) -> AsyncIterator[OpenCodeServer]:
    """Run a server, with our plugin if it can have it."""
    found = await look_at_directory(options)
    unfit = launch.refusal_without_plugin(options, found)
    if unfit is not None and not launch.can_load_plugin(options):
        raise unfit
    async with open_confinement(options) as private:  # only its folder is used
        if (plugin := launch.plan_plugin(options, found, private.folder)) is not None:
            await in_thread(plugin.write_files)
        async with _start(program, options, found, plugin) as server:
            yield server


@asynccontextmanager
async def _start(
    program: Program, options: RunOptions, found: Survey, plugin: PluginPlan | None
) -> AsyncIterator[OpenCodeServer]:
    """Several that start at once on a new home clash over creating its database, so try again."""
    starts_left = _STARTS
    while True:
        server = OpenCodeServer(program, options, plugin)
        env = launch.environment(options, server.password, plugin)
        async with aclosing(server), server.running(launch.ARGS, env):
            error = await server.connect()
            if plugin and plugin.skips_first_install and await server.skip_did_harm(found):
                plugin = attrs.evolve(plugin, skips_first_install=False, skips_later_installs=False)
                continue
            if error is None:
                yield server
                return
        starts_left -= 1
        if not (starts_left and _DATABASE_CLASH.search(str(error))):
            raise error
        await trio.sleep(random.uniform(0.05, 0.3))


class OpenCodeServer(AgentProcess):
    """Events come over HTTP. Stdin and stdout carry only the words of our plugin."""

    eof_grace = 0  # it does not notice
    prompts_on_stdin = False

    _api: ServerApi
    _instances: Instances

    def __init__(self, program: Program, options: RunOptions, plugin: PluginPlan | None) -> None:
        super().__init__(program, options)
        self.password = secrets.token_urlsafe()
        self._plugin = plugin
        self._decoy = Decoy(plugin.decoy) if plugin else None
        self._expects_plugin = plugin is not None
        self._plugin_spoke = trio.Event()
        self._may_skip_installs = plugin is not None and plugin.skips_later_installs
        self._skip_lock = trio.Lock()
        self._skip_began = trio.Event()
        self._port: int | None = None
        self._connected_or_failed = trio.Event()
        self._failed = trio.Event()
        self._read_events = trio.Event()
        self._tool_servers = ToolServers()
        self._callers_servers = CallersServers(options.mcp_servers, self.retire)
        self._tenants: dict[str, Tenant] = {}
        self._gates: dict[Feed[Any], CallGate] = {}
        self._runs: set[str] = set()
        self._reserved = True  # for the run that it was started for, until that run arrives

    async def connect(self) -> AnyError | None:
        """Wait until it is listening and its events flow, or say why they never will."""
        await self._connected_or_failed.wait()
        return self.error

    async def skip_did_harm(self, found: Survey) -> bool:
        """Load the first directory, and say whether to start again with npm left alone."""
        if self.error is not None:  # a launcher such as npx needs the registry itself
            await trio.lowlevel.checkpoint()
            return _NO_REGISTRY_ERROR.search(str(self.error)) is not None
        instance = self._instances.instance_for(found)
        # Only the plugin can give npm its registry back.
        return not await self._loads_plugin(instance) or instance.has_other_plugins

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer a prompt. Raises `StaleTransport` if a new conversation needs another server."""
        options, translator = turn.options, OpenCodeTranslator.for_turn(turn)
        continued = options.resume in self._tenants and not options.fork
        found, instance = await self._admit(turn, continued=continued)
        await self._require_guards(options, found, instance)
        model = await choose_model(instance, options)
        await self._callers_servers.start(turn, instance)
        callers_tools = await CallersTools.find(instance, options)
        session = await open_session(instance, turn.prompt, options, self._instances.drop_unused)
        tenant = self._claim(session.id, turn, translator)
        if options.resume is not None and not continued:
            await delete_abandoned_messages(instance, session.id)
        bounds = await tenant.confine(options)
        self._require_shell_out_of_reach(turn, bounds)
        instructions = await gather_instructions(options, bounds, found.project, instance)
        call = functools.partial(call_tool, turn, instance)
        tool_server = await self._tool_servers.offer(turn, instance, session.id, call)
        body = await compose(turn, instance, session, bounds, tool_server, instructions) | model
        await trio.lowlevel.checkpoint_if_cancelled()
        prompt = PromptRequest(instance, session.id)
        feed = self.follow(turn, translator, prompt.interrupt, mark=session.id)
        is_anothers = functools.partial(self._is_anothers, turn)
        gate = CallGate(
            feed, bounds, tenant.shell, instructions, found.project, callers_tools, is_anothers
        )
        self._keep_gate(feed, gate)
        servers = [*instance.reported("mcpServers"), *options.mcp_servers]
        tools = {"toolServer": tool_server, "mcpServers": servers}
        feed.push({"type": "orca.session", "id": session.id, "after": session.last_copy, **tools})
        tenant.tell_once_of_left_out(turn, found.project, instance.reported("turnedOff"))
        turn.nursery.start_soon(tenant.tell_once_of_dead_servers, feed, instance)
        turn.nursery.start_soon(prompt.submit, feed, body)
        if options.system_prompt:
            turn.nursery.start_soon(prompt.restate, feed, options.system_prompt)
        with closing(Steering(feed, instance, session.id, body)) as steering:
            result = await self.steer(feed, steering.deliver, steering.withdraw)
        if isinstance(result, Ok) and not feed.translator.ended:
            await prompt.interrupt(feed)  # cleanup would be too late for a schema repair
        return result

    async def release(self, session_id: str) -> None:
        if (tenant := self._tenants.get(session_id)) is None:
            return await trio.lowlevel.checkpoint()
        tenant.announced = False  # if another run has taken it up, that one will end it
        if tenant.run_id is None and tenant.may_have_children:
            # Without marks it is the only tenant, so all that is left over is its own.
            has_marks = self._plugin_spoke.is_set()
            await (self.kill_marked(session_id) if has_marks else super().tidy())
        if tenant.run_id is None:
            self._tenants.pop(session_id, None)
            await tenant.aclose()
        return await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """Remove the folders of the conversations that were never released, once it has stopped."""
        while self._tenants:
            await self._tenants.popitem()[1].aclose()

    async def tidy(self) -> None:
        if self._instances.stale is not None:
            raise StaleTransport(self._instances.stale)
        await self._callers_servers.stop()
        await super().tidy()

    async def ping(self) -> None:
        await self._api.send("GET", "/global/health", os.sep)  # it loads no directory

    def serves_others(self, turn: Turn[Any]) -> bool:
        holders = {*self._runs, *(tenant.run_id for tenant in self._tenants.values())}
        return bool(holders - {turn.run_id})

    def fail(self, error: AnyError) -> None:
        super().fail(redact_error(error, {launch.PASSWORD_VARIABLE: self.password}))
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
        kind = message.get("type")
        if kind == "orca.loaded":
            self._plugin_spoke.set()
            rules = self._instances.note_plugin(details)
            self.send({"id": details.get("id"), "denyRules": list(map(attrs.asdict, rules))})
        elif kind == "orca.skipping":
            self._skip_began.set()
        elif kind == "orca.held":
            self.nursery.start_soon(self._assign_held, self._request(kind, details, ""))
        elif kind in FROM_THE_PLUGIN:
            self._assign(self._request(kind, details, ""))
        elif kind in (LOADED, PASSED_OVER) and self._decoy is not None:
            self._decoy.note(kind)
        elif kind in REPORTS:
            self._take_report(kind, details)

    # Taking a conversation in

    async def _admit(self, turn: Turn[Any], *, continued: bool) -> tuple[Survey, Instance]:
        """Enter the turn's directory, unless the turn must go to another server."""
        # A server that cannot be shared goes to the run that it was started for. If another run
        # could take it first, that run might start one server after another and never get any.
        is_taken = self._reserved or self.serves_others(turn)
        needs_marks = is_taken and not (continued or turn.transport_is_new)
        self._reserved &= not turn.transport_is_new
        self._runs.add(turn.run_id)
        turn.on_cleanup(functools.partial(self._forget_run, turn.run_id))
        found = await look_at_directory(turn.options)
        instance = await self._instances.enter(turn, found, refresh=not continued)
        if self._expects_plugin and not instance.has_plugin.is_set():
            may_move = not (continued or (turn.transport_is_new and found.plugin_would_delay))
            await self._prepare_npm(instance, found, may_move=may_move)
        unfit = launch.refusal_without_plugin(turn.options, found)
        if unfit is not None and not await self._loads_plugin(instance):
            if self._plugin is None and launch.can_load_plugin(turn.options):
                raise StaleTransport("it was started without the plugin that this run needs")
            raise unfit
        if needs_marks and not (self._plugin_spoke.is_set() or self.options.keep_daemons):
            self._expects_plugin = await self._loads_plugin(instance)
            if not self._expects_plugin:
                raise StaleTransport("it is in use, and cannot tell conversations' commands apart")
        return found, instance

    async def _require_guards(self, options: RunOptions, found: Survey, instance: Instance) -> None:
        """Two of the plugin's guards lean on OpenCode's internals. See that they have taken."""
        is_gated = options.confined or options.approvals
        if is_gated and instance.has_other_plugins and not instance.report.get("isFirst"):
            danger = "lets another plugin change a call once it is judged"
            raise self._unguarded(danger, "remove your other plugins")
        if found.project.left_out and self._decoy and not await self._decoy.is_left_out(self._api):
            danger = "may load a project that is not trusted"
            raise self._unguarded(danger, "pass trust_project=True")

    def _unguarded(self, danger: str, way_out: str) -> BackendFailed:
        advice = f"install version {self.program.tested_version}, or {way_out}"
        return BackendFailed(TAG, f"this version of opencode {danger}; {advice}", "launch")

    async def _prepare_npm(self, instance: Instance, found: Survey, *, may_move: bool) -> None:
        """See that a directory loads with what it needs from npm, and waits for nothing more."""
        if found.plugin_would_delay and may_move:
            raise StaleTransport("its plugin would make it wait for the user's packages")
        if found.needs_npm:
            async with self._skip_lock:  # wait until npm has its registry
                return
        if found.can_skip_install and self._may_skip_installs:
            async with self._skip_lock:
                loaded = instance.has_plugin.is_set() or await self._load_without_install(instance)
            if may_move and (not loaded or instance.has_other_plugins):
                raise StaleTransport("it cannot safely skip npm's install in this directory")

    async def _load_without_install(self, instance: Instance) -> bool:
        if self._instances.may_be_installing:
            return False
        self._skip_began = trio.Event()
        self.send({"skipInstallIn": instance.directory})
        try:
            with trio.move_on_after(_PLUGIN_SECONDS):
                await self._skip_began.wait()
            return self._skip_began.is_set() and await self._loads_plugin(instance)
        except trio.Cancelled:
            self._instances.stale = "it may be waiting for an install that nothing needs"
            raise
        finally:
            self.send({"skipInstallIn": None})  # the plugin stops by itself only if it loads

    async def _loads_plugin(self, instance: Instance) -> bool:
        if self._expects_plugin and not instance.has_plugin.is_set():
            await instance.setting("/experimental/tool/ids")  # answered once plugins have loaded
            with trio.move_on_after(_PLUGIN_SECONDS):
                await instance.has_plugin.wait()
        return instance.has_plugin.is_set()

    async def _forget_run(self, run_id: str) -> None:
        self._runs.discard(run_id)
        await trio.lowlevel.checkpoint()

    def _claim(self, session_id: str, turn: Turn[Any], translator: OpenCodeTranslator) -> Tenant:
        tenant = self._tenants.setdefault(session_id, Tenant())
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
        return tenant

    def _require_shell_out_of_reach(self, turn: Turn[Any], bounds: Bounds) -> None:
        """The shared shell's place was chosen for the server's first run, not for this one."""
        if self._plugin and any(map(self._plugin.shell.is_relative_to, bounds.writable)):
            reason = f"commands could change the shell that confines them, {self._plugin.shell}"
            raise (
                UnsupportedFeature("sandbox", reason)
                if turn.transport_is_new
                else StaleTransport(reason)
            )

    def _keep_gate(self, feed: Feed[OpenCodeTranslator], gate: CallGate) -> None:
        async def drop() -> None:
            del self._gates[feed]
            await trio.lowlevel.checkpoint()

        self._gates[feed] = gate
        feed.turn.on_cleanup(drop)

    def _is_anothers(self, turn: Turn[Any], session_id: str) -> bool:
        others = [feed for feed in self.feeds if feed.turn.run_id != turn.run_id]
        return session_id in self._tenants or owner_of(session_id, others) is not None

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

    def _take_report(self, kind: str, details: dict[str, Any]) -> None:
        if (feed := self._owner(details)) is not None:
            if kind == "orca.streaming":  # hidden reasoning, or a long argument, has no events
                feed.turn.note_progress()
            else:
                feed.push({"type": kind, "properties": details})
        self.send({"id": details.get("id")})

    def _owner(self, details: dict[str, Any]) -> Feed[OpenCodeTranslator] | None:
        sessions = [details.get("sessionID"), *listed(details.get("callers"))]
        return next(filter(None, (owner_of(each, self.feeds) for each in sessions)), None)

    def _assign(self, request: BlockingRequest) -> None:
        feed = self._owner(request.details)

        async def tell(resolution: Resolution) -> None:
            try:
                await request.tell(resolution)
            except Exception as error:  # this task is the server's, but the failure is one turn's
                if feed is not None:
                    feed.fail(_as_failure(error))

        def respond(resolution: Resolution) -> None:
            self.nursery.start_soon(tell, resolution)

        async def decide(feed: Feed[OpenCodeTranslator]) -> Resolution:
            gate = self._gates.get(feed)  # the turn's cleanup may have begun meanwhile
            return NO_RUN if gate is None else await request.resolve(feed.turn, gate)

        self.answer(feed, decide, respond, request.fallback(has_owner=feed is not None))

    async def _assign_held(self, request: BlockingRequest) -> None:
        # Stdout can be ahead of the event that says whose subagent this is.
        with trio.move_on_after(_ADOPTION_SECONDS):
            while self._owner(request.details) is None:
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
