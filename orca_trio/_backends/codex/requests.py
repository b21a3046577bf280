"""Answers what Codex asks during a turn: approvals, questions and calls of Python tools.

To Codex, an approval also means "and leave the sandbox if need be". To our callers it does not.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from ..._tasks import in_thread
from ..._wire.feed import ask_questions
from ...adapter import Allow, ApprovalRequest, Feed, OrcaError, RunOptions, dig, listed, string
from . import items, launch
from .threads import AskServer, read_settings
from .translator import DENIED, CodexTranslator

_PROTECTED = frozenset({".git", ".codex", ".agents", ".aws"})
_WIDENING = ("additionalPermissions", "networkApprovalContext")
_TRANSCRIPT_DELAYS = (0, 0.01, 0.05, 0.2, 0.5, 1)  # Codex writes it in the background


RpcResult = Mapping[str, Any]

_COMMAND = "item/commandExecution/requestApproval"
_EDIT = "item/fileChange/requestApproval"
_PERMISSIONS = "item/permissions/requestApproval"
_QUESTIONS = "item/tool/requestUserInput"
_TOOL = "item/tool/call"
_ELICITATION = "mcpServer/elicitation/request"

REFUSALS: Mapping[str, RpcResult] = {
    _COMMAND: {"decision": "decline"},
    _EDIT: {"decision": "decline"},
    _PERMISSIONS: {"permissions": {}, "scope": "turn"},
    _QUESTIONS: {"answers": {}},
    _TOOL: {"success": False, "contentItems": [{"type": "inputText", "text": "the run is over"}]},
    _ELICITATION: {"action": "decline"},
}
_ACCEPT = {"decision": "accept"}
_USE_JUDGEMENT = "Nobody is here to answer. Use your own judgement."


@attrs.frozen
class CodexRequest:
    """One request whose method is among `REFUSALS`."""

    _method: str
    _params: dict[str, Any]
    _feed: Feed[CodexTranslator]
    _ask: AskServer

    async def answer(self) -> RpcResult:
        """The response to send."""
        handlers: Mapping[str, Callable[[], Awaitable[RpcResult | None]]] = {
            _COMMAND: self._command,
            _EDIT: self._edit,
            _PERMISSIONS: self._permissions,
            _QUESTIONS: self._questions,
            _TOOL: self._tool,
            _ELICITATION: self._elicitation,
        }
        return await handlers[self._method]() or REFUSALS[self._method]

    async def _command(self) -> RpcResult | None:
        options = self._feed.turn.options
        check = functools.partial(object_to_command, self._ask, options, self._params)
        tool, input = items.shell_call(self._params)
        approved = await self._within_access(tool, check) and await self._approved(tool, input)
        return _ACCEPT if approved else None

    async def _edit(self) -> RpcResult | None:
        options, tool = self._feed.turn.options, launch.EDIT
        input = self._feed.translator.open_inputs.get(string(self._params.get("itemId")), {})
        changes = listed(input.get("changes"))
        check = functools.partial(object_to_edit, self._ask, options, changes)
        approved = await self._within_access(tool, check) and await self._approved(tool, input)
        # Once more, as a path may have become a symbolic link while the handler made up its mind.
        return _ACCEPT if approved and await self._within_access(tool, check) else None

    async def _within_access(self, tool: str, check: Callable[[], Awaitable[str | None]]) -> bool:
        try:
            objection = await check() if self._feed.turn.options.approvals else None
        except OrcaError as error:
            objection = f"it could not be checked against the run's access: {error}"
        if objection is not None:
            await self._deny(tool, objection)
        return objection is None

    async def _permissions(self) -> None:
        access = self._feed.turn.options.access
        await self._deny("request_permissions", f'the run is limited to access="{access}"')

    async def _elicitation(self) -> RpcResult | None:
        """This is also how Codex asks before it calls an MCP server's tool."""
        details = self._params.get("_meta")
        if dig(details, "codex_approval_kind") != "mcp_tool_call":
            return None
        server = string(self._params.get("serverName"))
        if self._feed.turn.options.access == "read-only":
            await self._deny(server, 'access="read-only" allows no tools outside the sandbox')
            return None
        input = {"message": self._params.get("message"), "arguments": dig(details, "tool_params")}
        return {"action": "accept", "content": {}} if await self._approved(server, input) else None

    async def _questions(self) -> RpcResult:
        answers = {}
        for asked in listed(self._params.get("questions")):
            replies = await ask_questions(self._feed.turn, [asked])
            answers[string(dig(asked, "id"))] = {"answers": replies or [_USE_JUDGEMENT]}
        return {"answers": answers}

    async def _tool(self) -> RpcResult:
        name, arguments = string(self._params.get("tool")), self._params.get("arguments")
        output = await self._feed.turn.call_tool(name, arguments or {})
        content = [{"type": "inputText", "text": output.text}]
        return {"success": not output.is_error, "contentItems": content}

    async def _approved(self, tool: str, input: Mapping[str, Any]) -> bool:
        decision = await self._feed.turn.ask(ApprovalRequest(tool, input))
        if isinstance(decision, Allow):
            return True
        await self._explain(tool, decision.reason)
        return False

    async def _deny(self, tool: str, reason: str) -> None:
        denial = {"threadId": self._params.get("threadId"), "tool": tool, "reason": reason}
        self._feed.push({"method": DENIED, "params": denial})
        await self._explain(tool, reason)

    async def _explain(self, tool: str, reason: str) -> None:
        """A refusal has no field for its reason, so that goes into the thread just before it."""
        text = f"The {tool} call was denied: {reason}"
        thread_id = string(self._params.get("threadId"))
        with suppress(OrcaError):  # the refusal stands without it
            await self._ask("thread/inject_items", launch.for_developer_message(thread_id, text))


async def object_to_command(
    ask: AskServer, options: RunOptions, request: Mapping[str, Any]
) -> str | None:
    """Why the command must not be approved, if it must not."""
    if options.access == "full" or request.get("kind") == "writeStdin":
        return None
    outside = f'access="{options.access}" allows no command outside the sandbox'
    if any(request.get(field) for field in _WIDENING):
        return outside
    # A request to run unsandboxed looks like any other. Only the model's own call shows it.
    if (call := await _call_behind(ask, request)) is None:
        return f"{outside}, and this one could not be shown to stay inside"
    return outside if _asks_to_leave(call) else None


async def object_to_edit(ask: AskServer, options: RunOptions, changes: list[Any]) -> str | None:
    """Why the edit must not be approved, if it must not."""
    if options.access == "full":
        return None
    if options.access == "read-only":
        return 'access="read-only" allows no edits'
    if not changes:
        return "the edit does not say which files it changes"
    settings = await read_settings(ask, options)
    extra = listed(dig(settings, "sandbox_workspace_write", "writable_roots"))
    roots = [str(options.cwd), *filter(None, map(string, extra))]
    beyond = await in_thread(_first_beyond, _paths(changes), roots)
    return None if beyond is None else f'access="write" allows no edit to {beyond}'


async def _call_behind(ask: AskServer, request: Mapping[str, Any]) -> dict[str, Any] | None:
    thread = await ask("thread/read", {"threadId": request.get("threadId")})
    path = string(dig(thread, "thread", "path"))
    ids = string(request.get("turnId")), string(request.get("itemId"))
    for delay in _TRANSCRIPT_DELAYS if path else ():
        await trio.sleep(delay)
        if call := await in_thread(items.call_behind, path, *ids):
            return call
    return None


def _asks_to_leave(call: Mapping[str, Any]) -> bool:
    try:
        arguments = msgspec.json.decode(string(call.get("arguments")), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return True
    return arguments.get("sandbox_permissions") not in (None, "use_default")


def _paths(changes: list[Any]) -> Iterator[str]:
    for change in changes:
        yield string(dig(change, "path"))
        if destination := string(dig(change, "kind", "move_path")):
            yield destination


def _first_beyond(paths: Iterable[str], roots: list[str]) -> str | None:
    for path in paths:
        if not path or "\0" in path:
            return path
        real = Path(os.path.realpath(os.path.join(roots[0], path)))
        if not any(_writable(real, Path(os.path.realpath(root))) for root in roots):
            return path
    return None


def _writable(path: Path, root: Path) -> bool:
    return root in path.parents and path.relative_to(root).parts[0].lower() not in _PROTECTED
