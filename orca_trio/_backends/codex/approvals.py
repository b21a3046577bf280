"""Decides on the calls of one turn, at the two places where Codex can hold one.

A call comes first to our hook, and then Codex may ask for approval of it. The handler is asked at
the hook, which no rule gets past. It is asked again only if what Codex then wants approved is not
what it saw, as a hook of the user's may have rewritten it. Edits skip the hook, since Codex always
asks about those.

To Codex, an approval also means "and leave the sandbox if need be". To our callers it does not.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs
import msgspec
import trio

from ..._tasks import in_thread
from ..._wire.stamps import home
from ...adapter import ApprovalRequest, Deny, Feed, OrcaError, dig, judge, mapping, string
from . import hooks, items, launch
from .policy import ThreadPolicy
from .rules import breaks_a_rule
from .servers import ThreadServers
from .settings import AskServer
from .translator import HELD, CodexTranslator

_WIDENING = ("additionalPermissions", "networkApprovalContext")
_TRANSCRIPT_DELAYS = (0, 0.01, 0.05, 0.2, 0.5, 1)  # Codex writes it in the background
_CATCH_UP_SECONDS = 5.0
# Codex runs no shell for a script of this shape. It asks about the edit instead.
_PIPED_PATCH = re.compile(r"\s*(cd [^\s;&|]+ && )?apply_patch <<")
_MCP_TOOL = re.compile(r"mcp__(?P<server>.*?)__(?P<tool>.*)")


@attrs.frozen
class Approvals:
    """Each public method gives the reason to refuse a call, or None to let it run."""

    _feed: Feed[CodexTranslator]
    _policy: ThreadPolicy
    _servers: ThreadServers
    _approved: set[tuple[str, str]]
    _ask: AskServer

    async def at_the_hook(self, event: Mapping[str, Any]) -> str | None:
        """Decide on a call that the hook holds, and give it the events that Codex will not."""
        feed, call_id = self._feed, string(event.get("tool_use_id"))
        thread_id = string(event.get("agent_id") or event.get("session_id"))
        with trio.move_on_after(_CATCH_UP_SECONDS):  # the hook can overtake Codex's own output
            await feed.until(lambda: (thread_id, call_id) in feed.translator.hooked)
        feed.translator.hooked.discard((thread_id, call_id))  # a later call may have the same id
        name, input = self._call_at_the_hook(event)
        kind, command, _ = feed.translator.describe(name, input)
        is_patch = command is not None and _PIPED_PATCH.match(command)
        if kind == "python" or (is_patch and not self._breaks_a_rule(command)):
            return None
        held = {"threadId": thread_id, "id": call_id, "name": name, "input": input}
        feed.push({"method": HELD, "params": held})
        place = {"threadId": thread_id, "turnId": event.get("turn_id"), "itemId": call_id}
        objection = None if command is None else await self._object_to_command(command, place)
        call_id = self._id_in(place)
        server = self._servers.callers_name(_server_at_the_hook(event))
        if (reason := await self._decide(name, input, call_id, objection, server)) is not None:
            feed.push({"method": HELD, "params": {**held, "refusal": reason}})
        else:
            self._approved.add(_key(name, input) if command is None else (call_id, command))
        return reason

    async def command(self, request: Mapping[str, Any]) -> str | None:
        """Decide on Codex's request to run a command."""
        name, input = items.shell_call(request)
        command, call_id = input["command"], self._id_in(request)
        objection = await self._object_to_command(command, request)
        if objection is None and self._was_approved((call_id, command)):
            return None
        return await self._answer(name, input, call_id, objection)

    async def edit(self, request: Mapping[str, Any]) -> str | None:
        """Decide on Codex's request to apply a patch."""
        call_id = self._id_in(request)
        input = self._feed.translator.open_inputs.get(call_id, {})
        cwd = self._feed.turn.options.cwd
        paths = [os.path.join(cwd, path) for path in items.edited_by(input)]
        objection = await in_thread(self._object_to_edit, paths)
        return await self._answer(launch.EDIT, input, call_id, objection)

    async def mcp_tool(self, server: str, tool: str, input: Mapping[str, Any]) -> str | None:
        """Decide on Codex's request to call an MCP server's tool."""
        name = self._feed.translator.name_mcp_tool(server, tool)
        if self._was_approved(_key(name, input)):
            return None
        return await self._answer(name, input, None, None)

    def _id_in(self, request: Mapping[str, Any]) -> str:
        thread_id, item_id = string(request.get("threadId")), string(request.get("itemId"))
        return self._feed.translator.id_of(thread_id, item_id)

    def _call_at_the_hook(self, event: Mapping[str, Any]) -> items.NamedInput:
        """The name and input that the call's item would have."""
        name, input = string(event.get("tool_name")), mapping(event.get("tool_input"))
        options = self._feed.turn.options
        if name == hooks.SHELL:
            return launch.SHELL, {"command": string(input.get("command")), "cwd": event.get("cwd")}
        if name == launch.VIEW:
            if (path := string(input.get("path"))).startswith("~/"):
                path = f"{home(options.environ)}{path[1:]}"
            return name, {"path": os.path.join(options.cwd, path)}
        if found := _MCP_TOOL.fullmatch(name):
            name = self._feed.translator.name_mcp_tool(found["server"], found["tool"])
        return name, input

    def _was_approved(self, key: tuple[str, str]) -> bool:
        found = key in self._approved
        self._approved.discard(key)
        return found

    async def _answer(
        self, name: str, input: Mapping[str, Any], call_id: str | None, objection: str | None
    ) -> str | None:
        """What Codex asks about needs a yes from somebody, which `judge` alone does not."""
        turn = self._feed.turn
        if turn.options.approvals:
            return await self._decide(name, input, call_id, objection)
        decision = await turn.ask(ApprovalRequest(name, input))
        return decision.reason if isinstance(decision, Deny) else None

    async def _decide(
        self,
        name: str,
        input: Mapping[str, Any],
        call_id: str | None,
        objection: str | None,
        server: str | None = None,
    ) -> str | None:
        if objection is not None:
            return self._feed.turn.refuse(ApprovalRequest(name, input), objection).reason
        decision = await judge(self._feed, self._policy.bounds, name, input, call_id, server=server)
        return decision.reason if isinstance(decision, Deny) else None

    def _object_to_edit(self, paths: list[str]) -> str | None:
        """What the bounds allow, and Codex or the user's profile keeps read-only. This blocks."""
        bounds, profile = self._policy.bounds, self._policy.profile
        if profile is None or any("\0" in path for path in paths) or bounds.refusal("edit", paths):
            return None  # `judge` has better words for these
        kept = next((path for path in paths if not profile.lets_change(path)), None)
        return kept and f"Codex's own settings keep {kept} read-only"

    def _breaks_a_rule(self, command: str | None) -> bool:
        asks = self._feed.turn.options.approvals
        rules = [rule for rule in self._policy.rules if not (rule.only_asks and asks)]
        return breaks_a_rule(command or "", rules)

    async def _object_to_command(self, command: str, request: Mapping[str, Any]) -> str | None:
        options = self._feed.turn.options
        if self._breaks_a_rule(command):
            return "a rule in the project's .codex/rules forbids this command"
        can_leave = options.approvals and launch.is_sandboxed(options)
        if not can_leave or request.get("kind") == "writeStdin":
            return None
        outside = f'access="{options.access}" allows no command outside the sandbox'
        if any(request.get(field) for field in _WIDENING):
            return outside
        # A request to run unsandboxed looks like any other. Only the model's own call shows it.
        if (call := await self._call_behind(request)) is None:
            return f"{outside}, and this one could not be shown to stay inside"
        return outside if _asks_to_leave(call) else None

    async def _call_behind(self, request: Mapping[str, Any]) -> dict[str, Any] | None:
        path = ""
        with suppress(OrcaError):
            thread = await self._ask("thread/read", {"threadId": request.get("threadId")})
            path = string(dig(thread, "thread", "path"))
        ids = string(request.get("turnId")), string(request.get("itemId"))
        for delay in _TRANSCRIPT_DELAYS if path else ():
            await trio.sleep(delay)
            if call := await in_thread(items.call_behind, path, *ids):
                return call
        return None


def _server_at_the_hook(event: Mapping[str, Any]) -> str:
    """The MCP server that a call goes to, or nothing."""
    if (name := string(event.get("tool_name"))) == "read_mcp_resource":
        return string(dig(event, "tool_input", "server"))
    return found["server"] if (found := _MCP_TOOL.fullmatch(name)) else ""


def _key(name: str, input: Mapping[str, Any]) -> tuple[str, str]:
    """A request about an MCP tool names no call, and its hook respells the tool's name."""
    return re.sub(r"\W", "_", name), msgspec.json.encode(input, order="sorted").decode()


def _asks_to_leave(call: Mapping[str, Any]) -> bool:
    try:
        arguments = msgspec.json.decode(string(call.get("arguments")), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return True
    return arguments.get("sandbox_permissions") not in (None, "use_default")
