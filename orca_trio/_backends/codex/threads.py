"""Loads and unloads a server's threads. A loaded thread is locked against every other process.

Both happen in the server's own tasks, so that a cancelled run leaves neither half done.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import attrs
import trio

from ..._conversation.options import RunOptions
from ..._tasks import in_thread
from ..._values.errors import BackendFailed, Err, OrcaError
from ..._values.tools import ToolOutput
from ..._wire.decoding import dig, listed, string
from ..._wire.failures import session_in_use
from ..._wire.feed import Feed
from ..._wire.rpc import JsonRpcProcess
from . import launch, translator
from .translator import CodexTranslator

Ask: TypeAlias = Callable[[str, Mapping[str, Any]], Awaitable[Any]]

_FIXED_AT_LOAD = ("cwd", "access", "system_prompt", "tools")
_TERMINAL_POLL_SECONDS = 0.01
_TERMINAL_GRACE_SECONDS = 2.0
_SUBAGENT_GRACE_SECONDS = 1.0


@attrs.define(eq=False)
class Thread:
    """A conversation that is loaded, or on its way in or out."""

    options: RunOptions
    id: str = ""
    path: str = ""
    model: str = ""
    holder: object = None
    """The run that is using it."""
    feed: Feed[CodexTranslator] | None = None
    subagents: set[str] = attrs.Factory(set)
    running: dict[str, str] = attrs.Factory(dict)
    """The turn under way on this thread and on each subagent's."""
    token_counts: dict[str, Any] = attrs.Factory(dict)
    """The latest of each, so that a later turn can tell a repeat from new spending."""
    overridden: set[str] = attrs.Factory(set)
    """Which of the model and the effort a run has set. Codex keeps them for later turns."""
    error: OrcaError | None = None
    announced: bool = False
    """Whether a `Started` event has named it."""
    closing: bool = False
    loaded: trio.Event = attrs.Factory(trio.Event)
    closed: trio.Event = attrs.Factory(trio.Event)
    lifetime: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def call_tool(self, name: str, arguments: object) -> ToolOutput:
        """Run a Python tool as a task of the current turn, which must outlive it."""
        outputs = [ToolOutput("the run is over", is_error=True)]
        if self.feed is None:
            return outputs[0]
        turn, done = self.feed.turn, trio.Event()

        async def call() -> None:
            try:
                outputs.append(await turn.call_tool(name, arguments))
            finally:
                done.set()

        turn.nursery.start_soon(call)
        await done.wait()
        return outputs[-1]

    def suits(self, options: RunOptions) -> bool:
        """Whether it can take a turn with these options without being loaded again."""
        answers = self.options.questions or not options.questions
        checks = self.options.approvals or not options.approvals
        return answers and checks and not self.options.differences(options, _FIXED_AT_LOAD)


class Threads:
    """Every thread of one server."""

    def __init__(self, server: JsonRpcProcess) -> None:
        self.by_id: dict[str, Thread] = {}
        """Subagents' ids lead to the thread that started them."""
        self._server = server
        self._tag = server.program.tag
        self._unloading: dict[str, trio.Event] = {}

    async def ask(self, method: str, request: Mapping[str, Any]) -> Any:
        """The result of a request. Raises `BackendFailed` if it is refused."""
        response = await self._server.call(method, request)
        if isinstance(response, Err):
            raise translator.refusal(self._tag, method, response.err_value.message)
        return response.ok_value

    async def claim(self, options: RunOptions, holder: object) -> Thread:
        """The thread for a run, which may still be loading."""
        wanted = "" if options.fork else _canonical(options.resume or "")
        overridden: set[str] = set()
        while (thread := self.by_id.get(wanted)) is not None:
            if thread.holder not in (None, holder) or thread.id != wanted:
                raise session_in_use()
            if not thread.closing and thread.suits(options):
                thread.holder = holder
                return thread
            overridden = thread.overridden
            self.unload_soon(thread)
            await thread.closed.wait()
        thread = Thread(options, wanted, holder=holder, overridden=overridden)
        if wanted:
            self.by_id[wanted] = thread
        self._server.nursery.start_soon(self._load, thread)
        return thread

    def unload_soon(self, thread: Thread) -> None:
        """Stop what it is running and give up its lock. `thread.closed` says when."""
        if not thread.closing:
            thread.closing = True
            self._server.nursery.start_soon(self._unload, thread)

    def note_closed(self, thread_id: str) -> None:
        """Codex has let go of a thread."""
        if (event := self._unloading.get(thread_id)) is not None:
            event.set()

    def abandon(self) -> None:
        """The server has gone, and its locks with it."""
        for event in self._unloading.values():
            event.set()

    async def interrupt(self, thread_id: str, turn_id: str) -> None:
        """Stop a turn, if it is still running."""
        with suppress(OrcaError):
            await self._server.call("turn/interrupt", {"threadId": thread_id, "turnId": turn_id})

    async def stop_subagents(self, thread: Thread) -> None:
        """Subagents do not end with the turn that started them, and would go on spending."""
        for thread_id in thread.subagents & thread.running.keys():
            with trio.move_on_after(_SUBAGENT_GRACE_SECONDS), suppress(OrcaError):
                if turn_id := thread.running.get(thread_id):
                    await self.interrupt(thread_id, turn_id)
                await self.stop_terminals(thread_id)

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

    async def _load(self, thread: Thread) -> None:
        try:
            await self._open(thread)
            # Codex restores a thread's first instructions, whatever it is told now.
            if thread.options.resume is not None and (text := thread.options.system_prompt):
                await self.ask("thread/inject_items", launch.for_developer_message(thread.id, text))
        except OrcaError as error:
            thread.error = error
        finally:
            thread.loaded.set()

    async def _open(self, thread: Thread) -> None:
        options = thread.options
        if not os.path.isdir(options.cwd):  # noqa: ASYNC240  # a thread would cost more than this
            raise BackendFailed(self._tag, f"the cwd {options.cwd} is not a directory", "launch")
        settings = (
            await read_settings(self.ask, options) if launch.needs_settings(options) else None
        )
        method, request = launch.for_thread(options, settings, await self._serve_late_tools(thread))
        opened = await self.ask(method, request)
        if not (id := string(dig(opened, "thread", "id"))):
            raise BackendFailed(self._tag, f"the answer to {method} names no thread", "protocol")
        self.by_id.pop(thread.id, None)
        thread.id, thread.path = id, string(dig(opened, "thread", "path"))
        thread.model = string(dig(opened, "model"))
        self.by_id[id] = thread

    async def _serve_late_tools(self, thread: Thread) -> object:
        options = thread.options
        if options.resume is None or not options.tools:
            return None
        from . import late_tools  # few runs need its HTTP server

        stored = await self._server.call("thread/read", {"threadId": options.resume})
        path = string(dig(stored.ok(), "thread", "path"))
        tools = await in_thread(late_tools.missing_from, path, options.tools)
        if not tools:
            return None
        late_tools.refuse_if_proxied(options.environ)
        return await self._server.nursery.start(
            late_tools.serve_tools, tools, thread.call_tool, thread.lifetime
        )

    async def _unload(self, thread: Thread) -> None:
        try:
            await thread.loaded.wait()
            with suppress(OrcaError):
                for thread_id in filter(None, (*thread.subagents, thread.id)):
                    await self._unsubscribe(thread_id)
        finally:
            self.by_id = {id: other for id, other in self.by_id.items() if other is not thread}
            thread.lifetime.cancel()
            thread.closed.set()

    async def _unsubscribe(self, thread_id: str) -> None:
        await self.stop_terminals(thread_id)
        self._unloading[thread_id] = closed = trio.Event()
        try:
            response = await self._server.call("thread/unsubscribe", {"threadId": thread_id})
            if dig(response.ok(), "status") == "unsubscribed":
                await closed.wait()
        finally:
            self._unloading.pop(thread_id, None)


async def read_settings(ask: Ask, options: RunOptions) -> Any:
    """The user's configuration, as it holds in a run's directory."""
    return dig(await ask("config/read", {"cwd": str(options.cwd)}), "config")


def _canonical(thread_id: str) -> str:
    """Codex accepts any spelling of a UUID, and two spellings must not share a thread."""
    try:
        return str(uuid.UUID(thread_id))
    except ValueError:
        return thread_id
