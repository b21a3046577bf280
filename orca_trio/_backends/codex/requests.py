"""Answers what Codex asks during a turn: approvals, questions and calls of Python tools."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from ..._wire.feed import ask_questions
from ...adapter import Feed, OrcaError, ToolOutput, dig, listed, mapping, string
from . import launch
from .approvals import Approvals
from .settings import AskServer
from .translator import DENIED, CodexTranslator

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
    _approvals: Approvals
    _ask: AskServer
    _call_tool: Callable[[str, object], Awaitable[ToolOutput]]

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
        reason = await self._approvals.command(self._params)
        return _ACCEPT if reason is None else await self._explain(launch.SHELL, reason)

    async def _edit(self) -> RpcResult | None:
        reason = await self._approvals.edit(self._params)
        return _ACCEPT if reason is None else await self._explain(launch.EDIT, reason)

    async def _permissions(self) -> RpcResult | None:
        tool = "request_permissions"
        reason = f'the run is limited to access="{self._feed.turn.options.access}"'
        denial = {"threadId": self._params.get("threadId"), "tool": tool, "reason": reason}
        self._feed.push({"method": DENIED, "params": denial})
        return await self._explain(tool, reason)

    async def _elicitation(self) -> RpcResult | None:
        """This is also how Codex asks before it calls an MCP server's tool."""
        details = mapping(self._params.get("_meta"))
        if details.get("codex_approval_kind") != "mcp_tool_call":
            return None
        server = string(self._params.get("serverName"))
        tool = string(details.get("tool_name")) or server
        reason = await self._approvals.mcp_tool(server, tool, mapping(details.get("tool_params")))
        if reason is None:
            return {"action": "accept", "content": {}}
        return await self._explain(tool, reason)

    async def _questions(self) -> RpcResult:
        answers = {}
        for asked in listed(self._params.get("questions")):
            replies = await ask_questions(self._feed.turn, [asked])
            answers[string(dig(asked, "id"))] = {"answers": replies or [_USE_JUDGEMENT]}
        return {"answers": answers}

    async def _tool(self) -> RpcResult:
        name, arguments = string(self._params.get("tool")), self._params.get("arguments")
        output = await self._call_tool(name, arguments or {})
        content = [{"type": "inputText", "text": output.text}]
        content += [{"type": "inputImage", "imageUrl": image.data_url} for image in output.images]
        return {"success": not output.is_error, "contentItems": content}

    async def _explain(self, tool: str, reason: str) -> RpcResult:
        """The refusal. It has no field for a reason, so that goes into the thread before it."""
        text = f"The {tool} call was denied: {reason}"
        thread_id = string(self._params.get("threadId"))
        with suppress(OrcaError):  # the refusal stands without it
            await self._ask("thread/inject_items", launch.for_developer_message(thread_id, text))
        return REFUSALS[self._method]
