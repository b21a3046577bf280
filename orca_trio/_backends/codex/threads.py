"""The threads of one server. A thread is Codex's word for a conversation.

A thread is loading, then loaded, then closing, then closed, and never goes back. While it is
loaded, Codex locks it against every other process, and at most one run holds it. Codex takes some
options only as it loads a thread, so a turn that changes one closes the thread and loads it again.
So does one whose bounds have changed on the disk, since its policy is among those.
What must outlast that, such as the mark on its commands, is kept in its `Lineage`.

Each thread has a task in the server's nursery that takes it through all four states. A cancelled
run therefore leaves nothing half done. Whatever that task raises goes to the thread's own run, and
never to the server, which other runs depend on.

A conversation ends with `release`, which closes its thread and kills what carries its mark. The
runtime can ask for that only once it has been told the thread's id, so a thread that no `Started`
event has announced ends when its run lets go of it.
"""

from __future__ import annotations

import functools
import math
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import trio

from ..._tasks import in_thread, open_plain_nursery
from ..._wire.failures import session_in_use
from ..._wire.mcp import server_patience
from ...adapter import (
    BackendFailed,
    Confinement,
    Err,
    Feed,
    JsonRpcProcess,
    OrcaError,
    RunOptions,
    ToolOutput,
    ToolServer,
    Turn,
    describe_failure,
    dig,
    listed,
    open_confinement,
    string,
)
from . import hooks, items, launch, placeholders
from .approvals import Approvals
from .errors import explain_refusal
from .policy import PolicyMaker, ThreadPolicy, current_bounds
from .schema import tool_description
from .servers import ThreadServers, for_tool_server
from .translator import REQUEST, CodexTranslator

_FIXED_AT_LOAD = (
    *("cwd", "access", "sandbox", "trust_project"),
    *("system_prompt", "tools", "mcp_servers"),
)
_TERMINAL_POLL_SECONDS = 0.01
_TERMINAL_GRACE_SECONDS = 2.0
_SERVER_POLL_SECONDS = 0.25
_SUBAGENT_GRACE_SECONDS = 1.0
_UNLOAD_GRACE_SECONDS = 0.5


@attrs.define(eq=False)
class Lineage:
    """What belongs to a conversation, however often its thread is loaded."""

    mark: str = attrs.Factory(lambda: uuid.uuid4().hex)
    """It is in the environment of every command, a subagent's too."""
    announced: bool = False
    """Whether a `Started` event has named the thread, so that the runtime will release it."""
    may_have_children: bool = False
    """Whether a command may have run. If none has, the process table need not be read."""
    overridden: set[str] = attrs.Factory(set)
    """Which of the model and the effort a run has set. Codex keeps them for later turns."""
    noticed: set[object] = attrs.Factory(set)
    """The notices of its policies that a turn has given."""
    placeholders: tuple[Path, ...] = ()
    """Empty folders that Codex makes for each command, and leaves if that is killed."""


@attrs.define(eq=False)
class CodexThread:
    """A conversation that is loaded, or on its way in or out."""

    options: RunOptions
    id: str = ""
    lineage: Lineage = attrs.Factory(Lineage)
    path: str = ""
    """Of its transcript."""
    model: str = ""
    confinement: Confinement = attrs.field(init=False, repr=False)
    policy: ThreadPolicy = attrs.field(init=False, repr=False)
    watch: launch.StreamWatch = attrs.field(default=launch.watch_stream({}, math.inf), repr=False)
    """These are there once it has loaded without an error."""
    servers: ThreadServers = attrs.Factory(ThreadServers)
    servers_mark: str = attrs.Factory(lambda: uuid.uuid4().hex)
    """It is on the caller's MCP servers, which end with this load, and outlast an interrupt."""
    servers_deadline: float = 0.0
    """When it must be known whether those have started."""
    has_its_profile: bool = False
    """Whether a turn has selected it. Codex keeps it, and reads all settings anew if told again."""
    was_interrupted: bool = False
    """Whether the run that holds it has had its commands killed."""
    approved: set[tuple[str, str]] = attrs.Factory(set)
    """The calls of this turn that were approved at the hook, and that Codex may ask about again."""
    run_id: str | None = None
    """The run that holds it."""
    feed: Feed[CodexTranslator] | None = None
    subagents: set[str] = attrs.Factory(set)
    running: dict[str, str] = attrs.Factory(dict)
    """The turn under way on this thread and on each subagent's."""
    token_counts: dict[str, Any] = attrs.Factory(dict)
    """The latest of each, so that a later turn can tell a repeat from new spending."""
    error: Exception | None = None
    """What its task raised."""
    loaded: trio.Event = attrs.Factory(trio.Event)
    closing: trio.Event = attrs.Factory(trio.Event)
    closed: trio.Event = attrs.Factory(trio.Event)

    def suits(self, options: RunOptions) -> bool:
        """Whether it can take a turn with these options without being loaded again."""
        lacks_questions = options.questions and not self.options.questions
        lacks_approvals = options.approvals and not self.options.approvals
        lacks_cap = options.limits.requests is not None and self.options.limits.requests is None
        is_hasty = not self.watch.covers(options.timeouts.idle)
        differs = self.options.differences(options, _FIXED_AT_LOAD)
        return not (lacks_questions or lacks_approvals or lacks_cap or is_hasty or differs)

    async def is_outdated(self, options: RunOptions) -> bool:
        """Whether what it must protect has changed since it was loaded, as after `git init`."""
        return await current_bounds(self.confinement, options) != self.policy.bounds

    def note_turn(self) -> None:
        """Keep what the latest turn has shown of the conversation, and stop feeding that turn."""
        if self.feed is not None:
            latest, self.feed = self.feed.translator, None
            self.approved.clear()
            self.lineage.announced |= latest.session_id is not None
            # Only a new thread sends the raw items, without which some calls go unreported.
            self.lineage.may_have_children |= latest.called_tools or bool(self.options.resume)


class CodexThreads:
    """Every thread of one server."""

    def __init__(self, server: JsonRpcProcess) -> None:
        self.by_id: dict[str, CodexThread] = {}
        """Subagents' ids lead to the thread that started them."""
        self._server = server
        self._tag = server.program.tag
        self._lineages: dict[str, Lineage] = {}
        self._unloading: dict[str, trio.Event] = {}
        self._policies = PolicyMaker(server, self.ask)

    async def ask(self, method: str, request: Mapping[str, Any]) -> Any:
        """The result of a request. Raises `BackendFailed` if it is refused."""
        response = await self._server.call(method, request)
        if isinstance(response, Err):
            message, kind = explain_refusal(self._tag, method, response.err_value.message)
            raise describe_failure(self._tag, message, kind=kind)
        return response.ok_value

    # Holding a thread

    async def claim(self, turn: Turn[Any]) -> CodexThread:
        """The thread for a turn, which may still be loading. Undo this with `let_go`."""
        options, run_id = turn.options, turn.run_id
        wanted = "" if options.fork else _canonical(options.resume or "")
        while (thread := self.by_id.get(wanted)) is not None:
            if thread.run_id not in (None, run_id) or thread.id != wanted:
                raise session_in_use()
            if not thread.closing.is_set() and thread.suits(options):
                thread.run_id = run_id
                return thread
            thread.closing.set()
            await thread.closed.wait()
        if self._server.error is not None:  # its nursery may have closed
            raise self._server.error
        thread = CodexThread(options, wanted, self._lineages.get(wanted, Lineage()), run_id=run_id)
        thread.servers_deadline = trio.current_time() + server_patience(turn)
        if wanted:
            self.by_id[wanted] = thread
        self._server.nursery.start_soon(self._keep, thread)
        return thread

    async def let_go(self, thread: CodexThread, run_id: str) -> None:
        """A run has finished with its thread. This is bounded, and a cancel does not cut it."""
        if thread.run_id != run_id:  # a repair has let go of it already
            return
        thread.note_turn()
        thread.run_id = None
        with trio.CancelScope(shield=True):
            await self._stop_subagents(thread)
            if thread.was_interrupted and not thread.running:
                await placeholders.remove_unused(thread.lineage.placeholders)
            thread.was_interrupted = False
            if thread.error is not None:
                thread.closing.set()
            if not thread.lineage.announced and thread.run_id is None:
                thread.closing.set()
                with trio.move_on_after(_UNLOAD_GRACE_SECONDS if thread.loaded.is_set() else 0):
                    await thread.closed.wait()
                await self._kill_children(thread.lineage)
                await self._kill_servers(thread)

    async def release(self, session_id: str) -> None:
        """End a conversation: give up its lock, and kill what its commands left running."""
        id = _canonical(session_id)
        if (thread := self.by_id.get(id)) is not None and thread.id != id:
            return  # it is a subagent's, which ends with the thread that started it
        if thread is not None and thread.run_id is not None:
            thread.lineage.announced = False  # the run that has taken it up will end it
            return
        lineage = self._lineages.pop(id, None)
        earlier_error = None if thread is None else thread.error  # a run has reported that one
        if thread is not None:
            thread.closing.set()
            await thread.closed.wait()
        if lineage is not None:
            await self._kill_children(lineage)
        if thread is not None and thread.error is not None and earlier_error is None:
            raise thread.error

    async def choose_model(self, thread: CodexThread, options: RunOptions) -> dict[str, Any]:
        """The `model` and `effort` of a turn, where they are to change."""
        given = {"model": options.model, "effort": options.effort}
        choice = {name: value for name, value in given.items() if value is not None}
        lapsed = thread.lineage.overridden - choice.keys()
        if not (lapsed or options.effort or options.images):
            return choice
        models = await self._models()
        if lapsed:
            settings = (await self._policies.settings.read(options)).in_force(options)
            defaults = launch.default_choice(models, settings, options.model)
            choice |= {name: defaults[name] for name in lapsed}
        launch.require_capable(models, choice.get("model") or thread.model, options)
        return choice

    async def _models(self) -> list[Any]:
        return listed(dig(await self.ask("model/list", {"includeHidden": True}), "data"))

    async def call_tool(self, thread: CodexThread, name: str, arguments: object) -> ToolOutput:
        """Run a Python tool for the thread's current turn."""
        if thread.feed is None:
            return ToolOutput("the run is over", is_error=True)
        output = await thread.feed.turn.call_tool(name, arguments)
        with suppress(OrcaError):  # without the list, the provider judges
            if output.images and not launch.takes_images(await self._models(), thread.model):
                return output.without_images()
        return output

    async def skills_in_reach(self, thread: CodexThread, prompt: str) -> list[str]:
        """The names of the skills that Codex would inline, if the prompt could name any."""
        skills = await self._policies.skills(thread.options) if "$" in prompt else []
        off = thread.policy.skills_off
        return [
            string(dig(each, "name")) for each in skills if string(dig(each, "path")) not in off
        ]

    # Judging its calls

    def approvals(self, thread: CodexThread, feed: Feed[CodexTranslator]) -> Approvals:
        """What decides on the calls of a thread's current turn."""
        return Approvals(feed, thread.policy, thread.servers, thread.approved, self.ask)

    async def _answer_hook(self, thread: CodexThread, call: Mapping[str, Any]) -> str | None:
        if call.get("hook_event_name") == hooks.BEFORE_REQUEST:
            await self._admit_request(thread, call)
            return None

        async def decide(feed: Feed[CodexTranslator]) -> str | None:
            return await self.approvals(thread, feed).at_the_hook(call)

        send, receive = trio.open_memory_channel[str | None](1)
        refusal: str | None = "the run is over"
        self._server.answer(thread.feed, decide, send.send_nowait, refusal)
        return await receive.receive()

    async def _admit_request(self, thread: CodexThread, request: Mapping[str, Any]) -> None:
        """Count a request, and hold one that may not be made until an interrupt ends its hook."""
        if not hooks.is_new_request(request):
            return
        if (feed := thread.feed) is not None and feed.live:
            feed.push({"method": REQUEST, "params": {"threadId": thread.id}})
        if feed is None or not feed.live:
            await thread.closing.wait()

    # Stopping its work

    async def interrupt(self, thread_id: str, turn_id: str) -> None:
        """Stop a turn, if it is still running."""
        with suppress(OrcaError):
            await self._server.call("turn/interrupt", {"threadId": thread_id, "turnId": turn_id})

    async def stop_terminals(self, thread_id: str) -> None:
        """Kill a thread's commands, which outlive its turns, even interrupted ones."""
        request = {"threadId": thread_id}
        with trio.move_on_after(_TERMINAL_GRACE_SECONDS):
            while await self._has_terminals(request):
                await self._server.call("thread/backgroundTerminals/clean", request)
                await trio.sleep(_TERMINAL_POLL_SECONDS)  # it answers before they have died

    async def _has_terminals(self, request: Mapping[str, Any]) -> bool:
        response = await self._server.call("thread/backgroundTerminals/list", request)
        return bool(listed(dig(response.ok(), "data")))

    async def _stop_subagents(self, thread: CodexThread) -> None:
        """Subagents do not end with the turn that started them, and would go on spending."""
        for thread_id in thread.subagents & thread.running.keys():
            with trio.move_on_after(_SUBAGENT_GRACE_SECONDS), suppress(OrcaError):
                if turn_id := thread.running.get(thread_id):
                    await self.interrupt(thread_id, turn_id)
                await self.stop_terminals(thread_id)

    async def _kill_children(self, lineage: Lineage) -> None:
        if lineage.may_have_children:
            await self._server.kill_marked(lineage.mark)
            await placeholders.remove_unused(lineage.placeholders)

    async def _kill_servers(self, thread: CodexThread) -> None:
        if thread.options.mcp_servers:
            await self._server.kill_servers(thread.servers_mark)

    async def _kill_servers_if_abandoned(self, thread: CodexThread) -> None:
        """A load cannot be cancelled, and would start servers for a run that is over, and wait."""
        await thread.closing.wait()
        while not thread.loaded.is_set():
            await self._kill_servers(thread)
            with trio.move_on_after(_SERVER_POLL_SECONDS):
                await thread.loaded.wait()

    # The thread's own task

    def note_closed(self, thread_id: str) -> None:
        """Codex has let go of a thread."""
        if (event := self._unloading.get(thread_id)) is not None:
            event.set()

    def abandon(self) -> None:
        """The server has gone, and its locks with it."""
        for event in self._unloading.values():
            event.set()

    @trio.lowlevel.enable_ki_protection
    async def _keep(self, thread: CodexThread) -> None:
        try:
            async with open_confinement(thread.options) as thread.confinement:
                await self._stay_loaded(thread)
                await self._unload(thread)
                await self._kill_servers(thread)
        except Exception as error:
            thread.error = thread.error or error
        finally:
            if thread.lineage.may_have_children:
                left = thread.lineage.placeholders
                await placeholders.remove_unused(left)  # noqa: ASYNC102 - it shields itself
            self.by_id = {id: other for id, other in self.by_id.items() if other is not thread}
            if not thread.lineage.announced:
                self._lineages.pop(thread.id, None)
            if not thread.loaded.is_set():
                thread.error = thread.error or self._server.error
            thread.loaded.set()
            thread.closed.set()

    async def _stay_loaded(self, thread: CodexThread) -> None:
        """Load the thread, and return once it is closing, which a failure also brings about."""
        try:
            async with open_plain_nursery() as nursery:  # for its hook's and tools' servers
                await self._load(thread, nursery)
                thread.loaded.set()
                await thread.closing.wait()
                nursery.cancel_scope.cancel()
        except Exception as error:
            thread.error = error
            if thread.feed is not None:
                message = f"a server of ours on loopback failed: {error}"
                thread.feed.fail(BackendFailed(self._tag, message, "internal"))
                await thread.closing.wait()  # an interrupt needs the thread's messages
        thread.loaded.set()
        thread.closing.set()

    async def _load(self, thread: CodexThread, nursery: trio.Nursery) -> None:
        options = thread.options
        # One stat is quicker than handing the check to a worker.
        if not os.path.isdir(options.cwd):  # noqa: ASYNC240
            raise BackendFailed(self._tag, f"the cwd {options.cwd} is not a directory", "launch")
        marks = self._server.variables_that_mark(thread.lineage.mark)
        decide = functools.partial(self._answer_hook, thread)
        thread.policy, settings = await self._policies.make(
            options, thread.confinement, marks, functools.partial(hooks.serve, nursery, decide)
        )
        thread.lineage.placeholders = thread.policy.placeholders
        texts = [options.system_prompt, *thread.policy.instructions, thread.policy.of_the_project]
        servers = await self._configure_servers(thread, settings, nursery)
        thread.watch = launch.watch_stream(settings, options.timeouts.idle)
        config = {**servers, **thread.policy.config, **thread.watch.config}
        method, request = launch.for_thread(options, settings, config, _paragraphs(texts))
        if thread.policy.profile is not None:
            request["cwd"] = str(thread.policy.profile.cwd)
        try:
            opened = await self.ask(method, request)
        except BackendFailed as error:
            raise thread.servers.explain(error) from None
        if not (id := string(dig(opened, "thread", "id"))):
            raise BackendFailed(self._tag, f"the answer to {method} names no thread", "protocol")
        self.by_id.pop(thread.id, None)
        thread.id, thread.path = id, string(dig(opened, "thread", "path"))
        thread.model = string(dig(opened, "model"))
        self.by_id[id], self._lineages[id] = thread, thread.lineage
        if options.resume is not None:
            await self._instruct_again(thread)

    async def _instruct_again(self, thread: CodexThread) -> None:
        """Codex restores a thread's first instructions, whatever it is told now."""
        files = thread.policy.of_the_project
        is_known = await in_thread(items.transcript_holds, thread.path, files) if files else False
        files = None if is_known else files  # they are long, and loops resume often
        if text := _paragraphs([thread.options.system_prompt, *thread.policy.instructions, files]):
            await self.ask("thread/inject_items", launch.for_developer_message(thread.id, text))

    async def _configure_servers(
        self, thread: CodexThread, settings: object, nursery: trio.Nursery
    ) -> dict[str, Any]:
        tool_server = await self._serve_late_tools(thread, nursery)
        thread.servers = ThreadServers.plan(thread.options, settings)
        if thread.options.mcp_servers:
            nursery.start_soon(self._kill_servers_if_abandoned, thread)
        marks = self._server.variables_that_mark(thread.servers_mark)
        seconds = thread.servers_deadline - trio.current_time()
        return thread.servers.config(thread.options, tool_server, marks, seconds)

    async def _serve_late_tools(self, thread: CodexThread, nursery: trio.Nursery) -> object:
        """Serve over MCP the Python tools that a resumed thread did not begin with.

        Codex's dynamic tools need no server, but it takes them only when a thread starts.
        """
        options = thread.options
        if options.resume is None or not options.tools:
            return None
        stored = await self._server.call("thread/read", {"threadId": options.resume})
        path = string(dig(stored.ok(), "thread", "path"))
        if not (tools := await in_thread(items.tools_missing_from, path, options.tools)):
            return None
        launch.refuse_tools_if_proxied(options.environ)
        described = [attrs.evolve(tool, description=tool_description(tool)) for tool in tools]
        server = ToolServer(described, functools.partial(self.call_tool, thread))
        return for_tool_server(await nursery.start(server.run), server.headers)

    async def _unload(self, thread: CodexThread) -> None:
        with suppress(OrcaError):
            for thread_id in filter(None, (*thread.subagents, thread.id)):
                await self._unsubscribe(thread_id)

    async def _unsubscribe(self, thread_id: str) -> None:
        await self.stop_terminals(thread_id)
        self._unloading[thread_id] = closed = trio.Event()
        try:
            response = await self._server.call("thread/unsubscribe", {"threadId": thread_id})
            if dig(response.ok(), "status") == "unsubscribed":
                await closed.wait()
        finally:
            self._unloading.pop(thread_id, None)


def _paragraphs(texts: list[str | None]) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def _canonical(thread_id: str) -> str:
    """Codex accepts any spelling of a UUID, and two spellings must not share a thread."""
    try:
        return str(uuid.UUID(thread_id))
    except ValueError:
        return thread_id
