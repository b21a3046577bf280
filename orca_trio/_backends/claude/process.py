"""One Claude process, and the turns on it.

A process holds one conversation at a time. Before a warm one takes another, it is sent `/clear`.
That does not make it read its settings again, so one whose settings have changed is replaced.
So is one with `mcp_servers`, since only the end of the process surely ends those.
The sandbox's bounds are worked out afresh for each turn.
"""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

from ..._tasks import in_thread
from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
    Bounds,
    Confinement,
    Feed,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    UnsupportedFeature,
    describe_failure,
    dig,
    listed,
    notice_of_left_out,
    open_confinement,
    string,
)
from . import launch, project, requests
from .messages import TURN, ClaudeMessage
from .reports import SESSION_NOT_FOUND, complaint_in
from .servers import start_servers
from .steering import HeldMessages
from .tools import PLAN_TOOL
from .translator import ClaudeTranslator

_NO_SANDBOX = "You work in no sandbox."
_SANDBOX_REPLACED = (
    "Claude's own sandbox cannot run inside ours, which keeps to its denied paths and has the "
    "network off; Sandbox(network=True) opens it, and sandbox=False leaves it all to Claude"
)
_KEY_BEATS_PLAN = (
    "Claude has a plan's token but uses ANTHROPIC_API_KEY, which is billed by the token; to use "
    'the plan, pass env={"ANTHROPIC_API_KEY": None}'
)


class ClaudeProcess(AgentProcess):
    """Holds one conversation at a time."""

    message_type = ClaudeMessage
    _clearing: str | None = None
    """The id of a `/clear` that has no result yet."""
    _prompt_id: str | None = None
    """The id of the present turn's prompt, once that has been sent."""
    _confinement: Confinement
    _held_to: RunOptions
    """Its options, with whatever the user's settings add to the sandbox."""
    _locked: Sequence[str] = ()
    """The paths that those settings keep from being changed."""
    _bounds: Bounds
    _launched_with: project.Configuration
    _turn_requests: requests.TurnRequests
    """Those of the newest turn."""
    _has_had_a_prompt = False
    _has_a_plan_and_a_key = False
    _refusal_to_start: str | None = None
    _keeps_state = False
    """Whether `/clear` would leave it unlike a new process, in a way that no file shows."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start it and shake hands."""
        async with open_confinement(self.options) as self._confinement:
            self._held_to = self.options
            await self._enforce()
            started = await in_thread(self._prepare)
            async with self.running(started.flags, started.env):
                if started.shell is not None:
                    await self._heed_settings(started.shell)
                await self._shake_hands()
                yield self

    async def drive(self, turn: Turn[Self]) -> Result[Reply, AnyError]:
        """Send the prompt, and wait for its result."""
        feed = self.follow(turn, ClaudeTranslator.for_turn(turn), self._stop_turn)
        self._prompt_id = None
        sent = HeldMessages(feed, self._write_prompt, self._request)
        self._turn_requests = requests.TurnRequests(feed, self._bounds, self._request, sent)
        found = self._launched_with
        if not turn.transport_is_new:
            with self.preparing(feed):
                found = await self._renew(feed)
            self._turn_requests.bounds = self._bounds
        if self.options.mcp_servers and not self._has_had_a_prompt:
            await self._start_servers(turn)
        if turn.options.resume is None or not self._has_had_a_prompt:
            self._report_settings(feed, found)
        self._prompt_id = str(uuid.uuid4())
        self._write_prompt(self._prompt_id, _content(turn, self._reminder()))
        self._has_had_a_prompt = True
        feed.push(ClaudeMessage(TURN, user_message_uuid=self._prompt_id))
        return await self.steer(feed, sent.hold, sent.withdraw)

    async def tidy(self) -> None:
        if self.options.mcp_servers:
            raise StaleTransport("its MCP servers belong to a conversation that has ended")
        await super().tidy()

    def receive_all(self, messages: Sequence[ClaudeMessage]) -> None:
        for message in messages:
            if message.event is None:
                self.receive(message)
        if self.feeds:
            self.feeds[-1].push_all(messages)

    def receive(self, message: ClaudeMessage) -> None:
        if message.type == "control_response":
            self.requests.resolve(dig(message.response, "request_id"), message.response)
        elif message.type == "control_request":
            self._on_request(message)
        elif message.startup_failure_reason:
            self._refusal_to_start = complaint_in(message)
        elif message.type == "result" and message.user_message_uuid == self._clearing:
            self._on_cleared(message)

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        if any(phrase in f"{output} {self._refusal_to_start}" for phrase in SESSION_NOT_FOUND):
            message = f"there is no session {self.options.resume!r}"
            return describe_failure(self.program.tag, message, kind="session_not_found")
        if self.options.access == "full" and "root/sudo" in output:
            message = 'Claude refuses access="full" as root; run as another user, or use "write"'
            return BackendFailed(self.program.tag, message, "launch")
        if self._refusal_to_start is not None:
            return describe_failure(self.program.tag, self._refusal_to_start, kind="launch")
        return super().diagnose(exit_code, output)

    def _prepare(self) -> launch.ClaudeLaunch:
        self._launched_with = found = project.read_configuration(self.options, self._bounds)
        return launch.prepare(self.options, self._confinement, self._bounds, found)

    async def _enforce(self) -> None:
        scratch = str(launch.scratch_folder(self._confinement))
        self._bounds = await self._confinement.enforce(
            self._held_to, also_write=[scratch], lock=self._locked
        )

    async def _heed_settings(self, shell: str) -> None:
        settings = dig(await self._request({"subtype": "get_settings"}), "response")
        if dig(settings, "effective", "env", launch.SHELL_VARIABLE) not in (None, shell):
            reason = (
                f"Claude's settings set {launch.SHELL_VARIABLE}, so its commands cannot be "
                "confined; remove that, or pass sandbox=False"
            )
            raise UnsupportedFeature("sandbox", reason)
        if tighter := launch.with_claudes_own_sandbox(self.options, settings):
            self._held_to, self._locked = tighter, launch.paths_denied_by(settings, "Edit")
            await self._enforce()

    async def _shake_hands(self) -> None:
        response = await self._request(launch.handshake(self.options, self._bounds))
        account = dig(response, "response", "account")
        self._has_a_plan_and_a_key = dig(account, "apiKeySource") == "ANTHROPIC_API_KEY" and (
            dig(account, "tokenSource") in ("claude.ai", "CLAUDE_CODE_OAUTH_TOKEN")
        )
        version = string(dig(response, "response", "claude_code_version"))
        if dig(response, "subtype") == "error":
            problem = f"Claude refused the handshake: {dig(response, 'error')}"
        elif not launch.is_new_enough(version):
            oldest = ".".join(map(str, launch.OLDEST_VERSION))
            problem = (
                f"this Claude is older than {oldest}, so it cannot be held to `access` and "
                f"`on_approval`; upgrade it with `{self.program.install_command}`"
            )
        elif dig(response, "response", "hooks_applied") is not True:
            problem = "Claude did not take the hook that checks each tool call; check extra_args"
        else:
            return
        raise BackendFailed(self.program.tag, problem, "launch")

    async def _start_servers(self, turn: Turn[Self]) -> None:
        try:
            await start_servers(turn, self._request)
        except BaseException:
            self.retire("its MCP servers are not all running")
            raise

    async def _renew(self, feed: Feed[ClaudeTranslator]) -> project.Configuration:
        """Make a process that has waited fit for this turn, or raise `StaleTransport`."""
        if feed.turn.options.resume is not None:
            await self._enforce()
            return self._launched_with
        # Even a process that has never had a turn is stale: it read CLAUDE.md when it started.
        self._clearing = str(uuid.uuid4())
        self._write_prompt(self._clearing, "/clear", as_text=False)
        await self._confinement.clear_temp()
        await self._enforce()
        found = await in_thread(
            project.read_configuration, self.options, self._bounds, abandon_on_cancel=True
        )
        if found != self._launched_with:
            raise StaleTransport("Claude's configuration has changed")
        await feed.until(lambda: self._clearing is None)
        if self._keeps_state:
            raise StaleTransport("Claude could not be cleared")
        return found

    def _report_settings(self, feed: Feed[ClaudeTranslator], found: project.Configuration) -> None:
        if found.left_out:
            feed.notice(notice_of_left_out(found.left_out).message)
        if self._held_to is not self.options:
            feed.notice(_SANDBOX_REPLACED)
        if self._has_a_plan_and_a_key:
            feed.notice(_KEY_BEATS_PLAN)

    def _reminder(self) -> str | None:
        """A resumed session keeps its first system prompt, which may tell of other limits."""
        if self.options.resume is None or self._has_had_a_prompt:
            return None
        limits = self._bounds.instructions or _NO_SANDBOX
        return f"<system-reminder>From here on: {limits}</system-reminder>"

    def _on_cleared(self, result: ClaudeMessage) -> None:
        self._keeps_state |= self._clearing is not None and bool(result.is_error)
        self._clearing = None

    def _write_prompt(self, id: str, content: object, *, as_text: bool = True) -> None:
        message = {"role": "user", "content": content}
        # Without `client_composed`, Claude runs slash commands and inlines `@path` files.
        self.send({"type": "user", "uuid": id, "client_composed": as_text, "message": message})

    async def _request(self, request: dict[str, Any]) -> Any:
        return await self.requests.ask(
            lambda id: self.send({"type": "control_request", "request_id": id, "request": request})
        )

    def _on_request(self, message: ClaudeMessage) -> None:
        request = message.request
        # A process that `extra_args` began in plan mode does not go back to it.
        self._keeps_state |= dig(request, "tool_name") == PLAN_TOOL
        self.answer(
            self.newest_feed,
            lambda _: self._turn_requests.decide(request),
            partial(self._respond, message.request_id),
            requests.refusal(request, self.options.tools),
        )

    def _respond(self, request_id: object, body: dict[str, Any] | None) -> None:
        response = (
            {"subtype": "error", "error": "this client does not support that request"}
            if body is None
            else {"subtype": "success", "response": body}
        )
        self.send({"type": "control_response", "response": {**response, "request_id": request_id}})

    async def _stop_turn(self, feed: Feed[ClaudeTranslator]) -> None:
        if self._prompt_id is None:
            await feed.until(lambda: self._clearing is None)
            return
        # Without `cancel_queued`, an early interrupt is acknowledged and the turn then runs.
        response = await self._request({"subtype": "interrupt", "cancel_queued": True})
        if self._prompt_id not in listed(dig(response, "response", "cancelled")):
            await feed.until(lambda: feed.translator.ended)


def _content(turn: Turn[Any], reminder: str | None) -> object:
    if not turn.options.images and reminder is None:
        return turn.prompt
    sources = [
        {"type": "base64", "media_type": image.media_type, "data": image.base64}
        for image in turn.options.images
    ]
    images = [{"type": "image", "source": source} for source in sources]
    texts = [{"type": "text", "text": text} for text in (reminder, turn.prompt) if text is not None]
    return [*images, *texts]
