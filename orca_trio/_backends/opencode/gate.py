"""One turn's limits, applied to each thing that OpenCode or our plugin asks about."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import trio

from ..._tasks import in_thread
from ...adapter import (
    Allow,
    ApprovalRequest,
    Bounds,
    Deny,
    Feed,
    RunOptions,
    ToolCall,
    dig,
    judge,
    load_prices,
    mapping,
    string,
)
from .calls import BOOKKEEPING_TOOLS
from .instances import Instance
from .launch import PRIVATE_VARIABLES, instruction_names
from .project import INSTRUCTION_FILES, Project, read_instructions
from .tools import CallersTools
from .translator import OpenCodeTranslator

NO_RUN = Deny("the run that this belongs to has ended")

_CALL_SECONDS = 1.0
_MESSAGE_SECONDS = 5.0


@attrs.define
class CallGate:
    """Our plugin holds every call here. OpenCode's own rules come afterwards, and may ask too."""

    _feed: Feed[OpenCodeTranslator]
    _bounds: Bounds
    _shell: Path
    _instructions: str
    _project: Project
    _callers_tools: CallersTools
    _is_anothers: Callable[[str], bool]
    """Whether a session belongs to another conversation."""
    _held: set[str] = attrs.Factory(set)

    async def judge_held(self, details: dict[str, Any]) -> Allow | Deny:
        """Decide on a call that the plugin holds. No earlier decision counts for it."""
        feed, tool, input = self._feed, string(details.get("tool")), mapping(details.get("input"))
        if feed.translator.is_python_tool(tool) or tool in BOOKKEEPING_TOOLS:
            return Allow()
        if reason := await self._refusal_of_side_effects(tool, input):
            return feed.turn.refuse(ApprovalRequest(tool, input), reason)
        call_id = None
        if feed.turn.options.approvals:  # only a handler is told the id, so only it waits for that
            call = await self._announced(
                details.get("sessionID"), details.get("callID"), self._held
            )
            self._held.add(call_id := call.id if call else string(details.get("callID")))
        server, searches = self._callers_tools.server_of(tool, input), tool == "grep"
        return await judge(
            feed, self._bounds, tool, input, call_id, searches=searches, server=server
        )

    async def judge_permission(self, details: dict[str, Any]) -> Allow | Deny:
        """Answer one of OpenCode's own "ask" rules. What its rules deny never comes here."""
        turn, translator = self._feed.turn, self._feed.translator
        permission = string(details.get("permission"))
        if self._is_settled(permission):
            return Allow()
        call = await self._announced(details.get("sessionID"), dig(details, "tool", "callID"))
        call = call or ToolCall("", permission, mapping(details.get("metadata")))
        kind, command, paths = translator.describe(call.name, call.input)
        request = ApprovalRequest(
            call.name, call.input, kind=kind, command=command, paths=paths, call_id=call.id or None
        )
        return await turn.ask(request)

    def shell_settings(self) -> dict[str, Any]:
        """What the plugin is to run a command with. With no shell named, it uses the user's."""
        if not self._bounds.confined:
            return {"shell": None, "unset": []}
        unset = [name for name in PRIVATE_VARIABLES if name not in self._bounds.pass_env]
        return {"shell": str(self._shell), "unset": unset}

    async def judge_model_request(self, details: dict[str, Any]) -> Deny | dict[str, Any]:
        """Decide whether a request to the model may go, and what the plugin is to add to it."""
        if not await self._is_within_cap(string(details.get("messageID"))):
            return NO_RUN
        if not any(dig(details, "rates", key) for key in ("input", "output")):
            self._feed.turn.nursery.start_soon(load_prices)
        # OpenCode has just read a trusted project's files, and a command may have made one a link.
        if self._bounds.confined and self._feed.turn.options.trust_project:
            paths = _instruction_files(self._project.folders)
            if reason := await in_thread(self._refusal_to_read, paths):
                return {"refusal": reason}
        return {"text": self._instructions}

    async def _is_within_cap(self, message_id: str) -> bool:
        """One that is not waits for the turn's end. Refused sooner, a subagent would be retried."""
        feed, translator = self._feed, self._feed.translator
        if feed.turn.requests_left is not None:
            with trio.move_on_after(_MESSAGE_SECONDS):  # stdout can be ahead of the events
                await feed.until(lambda: translator.knows(message_id) or not feed.live)
            await feed.until(lambda: translator.lets_through(message_id) or not feed.live)
        return feed.live

    def _is_settled(self, permission: str) -> bool:
        """Whether the answer follows from the options, or from the decision on the held call."""
        options, translator = self._feed.turn.options, self._feed.translator
        if options.access == "full" or translator.is_python_tool(permission):
            return True
        if self._callers_tools.server_of(permission, {}) is not None:
            return True
        if permission == "external_directory":  # the bounds say what may be done out there
            return True
        if permission == "doom_loop" or permission in BOOKKEEPING_TOOLS:
            return False
        # The handler has been asked about every call of any other kind.
        return options.approvals and translator.describe(permission, {}).kind not in (
            "read",
            "agent",
        )

    async def _announced(
        self, session: object, wire_id: object, besides: Iterable[str] = ()
    ) -> ToolCall | None:
        """The call's event, which a request can overtake."""
        if not isinstance(wire_id, str):
            return None

        def find() -> ToolCall | None:
            calls = self._feed.translator.running_calls(string(session), wire_id)
            return next((call for call in reversed(calls) if call.id not in besides), None)

        with trio.move_on_after(_CALL_SECONDS):
            await self._feed.until(find)
        return find()

    async def _refusal_of_side_effects(self, tool: str, input: Mapping[str, Any]) -> str | None:
        """Some tools reach further than their arguments say."""
        if tool == "task" and self._is_anothers(string(input.get("task_id"))):
            return "that session belongs to another conversation, which has its own limits"
        if tool not in ("grep", "read") or not self._bounds.confined:
            return None
        named = self._feed.translator.describe(tool, input).paths
        paths = [_normalized(Path(self._bounds.cwd, each)) for each in named]
        if tool == "grep":
            return await in_thread(self._refusal_to_read, _folders_around_files(paths))
        # `read` adds the instruction files of the folders between the file and `cwd`.
        cwd = self._bounds.cwd
        above = (each for path in paths for each in path.parents if str(each).startswith(cwd))
        between = [folder for folder in above if str(folder) != cwd]
        if not between:
            return None
        return await in_thread(self._refusal_to_read, _instruction_files(between))

    def _refusal_to_read(self, paths: Iterable[str]) -> str | None:
        return self._bounds.refusal("read", [path for path in paths if "\0" not in path])


async def gather_instructions(
    options: RunOptions, bounds: Bounds, project: Project, instance: Instance
) -> str:
    """What is added to OpenCode's own prompt: the files that it did not read, and the limits."""
    files: list[str] = []
    if not options.trust_project:
        patterns, names = instance.reported("instructions"), instruction_names(options.environ)
        files = await in_thread(
            read_instructions, project, patterns, names, bounds, abandon_on_cancel=True
        )
    return "\n\n".join(filter(None, [*files, bounds.instructions]))


def _normalized(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _instruction_files(folders: Iterable[Path]) -> Iterable[str]:
    """Those that exist. Iterating blocks."""
    paths = (os.path.join(folder, name) for folder in folders for name in INSTRUCTION_FILES)
    return filter(os.path.lexists, paths)


def _folders_around_files(paths: Iterable[Path]) -> Iterable[str]:
    """Given a file, or a path with nothing there, `grep` searches its folder. Iterating blocks."""
    for path in paths:
        if not os.path.isdir(path):
            yield os.path.dirname(os.path.realpath(path) if os.path.exists(path) else path)
