"""The threads of one server. A thread is Codex's word for a conversation.

A thread is loading, then loaded, then closing, then closed, and never goes back. While it is
loaded, Codex locks it against every other process, and at most one run holds it. Codex takes some
options only as it loads a thread, so a turn that changes one closes the thread and loads it again.
What must outlast that, such as the mark on its commands, is kept in its `Lineage`.

Each thread has a task in the server's nursery that takes it through all four states. A cancelled
run therefore leaves nothing half done. Whatever that task raises goes to the thread's own run, and
never to the server, which other runs depend on.

A conversation ends with `release`, which closes its thread and kills what carries its mark. The
runtime can ask for that only once it has been told the thread's id, so a thread that no `Started`
event has announced ends when its run lets go of it.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import trio

from ..._tasks import in_thread, open_plain_nursery
from ..._wire.failures import session_in_use
from ..._wire.stamps import Stamp, home, stamp_files
from ...adapter import (
    BackendFailed,
    Err,
    Feed,
    JsonRpcProcess,
    OrcaError,
    RunOptions,
    ToolOutput,
    ToolServer,
    describe_failure,
    dig,
    listed,
    string,
)
from . import items, launch
from .translator import CodexTranslator, explain_refusal

AskServer: TypeAlias = Callable[[str, Mapping[str, Any]], Awaitable[Any]]

_FIXED_AT_LOAD = ("cwd", "access", "system_prompt", "tools")
_TERMINAL_POLL_SECONDS = 0.01
_TERMINAL_GRACE_SECONDS = 2.0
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


@attrs.define(eq=False)
class CodexThread:
    """A conversation that is loaded, or on its way in or out."""

    options: RunOptions
    id: str = ""
    lineage: Lineage = attrs.Factory(Lineage)
    path: str = ""
    """Of its transcript."""
    model: str = ""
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

    async def call_tool(self, name: str, arguments: object) -> ToolOutput:
        """Run a Python tool for the current turn."""
        if self.feed is None:
            return ToolOutput("the run is over", is_error=True)
        return await self.feed.turn.call_tool(name, arguments)

    def suits(self, options: RunOptions) -> bool:
        """Whether it can take a turn with these options without being loaded again."""
        lacks_questions = options.questions and not self.options.questions
        lacks_approvals = options.approvals and not self.options.approvals
        differs = self.options.differences(options, _FIXED_AT_LOAD)
        return not (lacks_questions or lacks_approvals or differs)

    def note_turn(self) -> None:
        """Keep what the latest turn has shown of the conversation, and stop feeding that turn."""
        if self.feed is not None:
            latest, self.feed = self.feed.translator, None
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
        self._places_without_env_filter: set[tuple[Path, Stamp]] = set()

    async def ask(self, method: str, request: Mapping[str, Any]) -> Any:
        """The result of a request. Raises `BackendFailed` if it is refused."""
        response = await self._server.call(method, request)
        if isinstance(response, Err):
            message, kind = explain_refusal(self._tag, method, response.err_value.message)
            raise describe_failure(self._tag, message, kind=kind)
        return response.ok_value

    # Holding a thread

    async def claim(self, options: RunOptions, run_id: str) -> CodexThread:
        """The thread for a run, which may still be loading. Undo this with `let_go`."""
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
            if thread.error is not None:
                thread.closing.set()
            if not thread.lineage.announced and thread.run_id is None:
                thread.closing.set()
                with trio.move_on_after(_UNLOAD_GRACE_SECONDS if thread.loaded.is_set() else 0):
                    await thread.closed.wait()
                await self._kill_children(thread.lineage)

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
        models = listed(dig(await self.ask("model/list", {"includeHidden": True}), "data"))
        if lapsed:
            settings = await read_settings(self.ask, options)
            defaults = launch.default_choice(models, settings, options.model)
            choice |= {name: defaults[name] for name in lapsed}
        launch.require_capable(models, choice.get("model") or thread.model, options)
        return choice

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
            await self._stay_loaded(thread)
            await self._unload(thread)
        except Exception as error:
            thread.error = thread.error or error
        finally:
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
            async with open_plain_nursery() as nursery:  # for the server of its Python tools
                await self._load(thread, nursery)
                thread.loaded.set()
                await thread.closing.wait()
                nursery.cancel_scope.cancel()
        except Exception as error:
            thread.error = error
            if thread.feed is not None:
                message = f"the server of the Python tools failed: {error}"
                thread.feed.fail(BackendFailed(self._tag, message, "internal"))
                await thread.closing.wait()  # an interrupt needs the thread's messages
        thread.loaded.set()
        thread.closing.set()

    async def _load(self, thread: CodexThread, nursery: trio.Nursery) -> None:
        options = thread.options
        # One stat is quicker than handing the check to a worker.
        if not os.path.isdir(options.cwd):  # noqa: ASYNC240
            raise BackendFailed(self._tag, f"the cwd {options.cwd} is not a directory", "launch")
        settings = await self._settings_for(options)
        tool_server = await self._serve_late_tools(thread, nursery)
        marks = self._server.variables_that_mark(thread.lineage.mark)
        method, request = launch.for_thread(options, settings, tool_server, marks)
        opened = await self.ask(method, request)
        if not (id := string(dig(opened, "thread", "id"))):
            raise BackendFailed(self._tag, f"the answer to {method} names no thread", "protocol")
        self.by_id.pop(thread.id, None)
        thread.id, thread.path = id, string(dig(opened, "thread", "path"))
        thread.model = string(dig(opened, "model"))
        self.by_id[id], self._lineages[id] = thread, thread.lineage
        # Codex restores a thread's first instructions, whatever it is told now.
        if options.resume is not None and (text := options.system_prompt):
            await self.ask("thread/inject_items", launch.for_developer_message(id, text))

    async def _settings_for(self, options: RunOptions) -> object:
        """The user's configuration, or None where a request for it would be wasted.

        Most threads need it only to see that no filter drops their mark. That finding stands until
        the files change.
        """
        folder = Path(options.environ.get("CODEX_HOME") or home(options.environ) / ".codex")
        files = stamp_files(folder / "config.toml", options.cwd / ".codex/config.toml")
        place = (options.cwd, frozenset(files))
        if place in self._places_without_env_filter and not launch.needs_settings(options):
            return None
        settings = await read_settings(self.ask, options)
        if not launch.filters_environment(settings):
            self._places_without_env_filter.add(place)
        return settings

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
        server = ToolServer(tools, thread.call_tool)
        return launch.for_tool_server(await nursery.start(server.run), server.headers)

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


async def read_settings(ask: AskServer, options: RunOptions) -> Any:
    """The user's configuration, as it holds in a run's directory."""
    return dig(await ask("config/read", {"cwd": str(options.cwd)}), "config")


def _canonical(thread_id: str) -> str:
    """Codex accepts any spelling of a UUID, and two spellings must not share a thread."""
    try:
        return str(uuid.UUID(thread_id))
    except ValueError:
        return thread_id
