"""A `pi --mode rpc` process: puts it in the right session, prompts it and interrupts it.

A turn has three steps. The process enters a session, unless it is already in the one to resume.
The caller's MCP servers start with a session, and are stopped when the process is tidied.
Our extension is told the turn's tools, rules and shell, and reports what Pi has made of them.
Only if that report is right is the prompt sent.
"""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

import attrs
import trio

from ..._tasks import in_thread
from ..._wire.decoding import encode_message
from ..._wire.mcp import image_blocks, server_failure, server_patience
from ..._wire.stamps import Stamp
from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
    Bounds,
    Confinement,
    FailureKind,
    Feed,
    Program,
    Reply,
    Result,
    RunOptions,
    StaleTransport,
    Turn,
    UnsupportedFeature,
    describe_failure,
    dig,
    listed,
    load_prices,
    notice_of_left_out,
    open_confinement,
    text_of,
)
from . import launch, project, requests
from .translator import TURN, PiMessage, PiTranslator

_CHANNEL = "orca-trio"  # the name of the extension's command, status line and dialogs
_DIALOGS = ("select", "confirm", "input", "editor")
_UNKNOWN_MODEL = re.compile(r'Model ".*" not found')


class PiProcess(AgentProcess):
    """Holds one session at a time. Pi would run our commands concurrently, so each is awaited."""

    message_type = PiMessage

    _confinement: Confinement
    _extensions_at_launch: Stamp
    _bounds: Bounds
    """Those of the newest turn."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._used = False
        self._has_extension = False
        self._live_id: str | None = None  # the session that it is in, if that is up to date
        self._prompted: Feed[PiTranslator] | None = None  # the last turn whose prompt was sent
        self._answered: trio.Event | None = None  # set once the last command has its response
        self._report: dict[str, Any] | None = None
        self._extension_error = ""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        """Start it with our extension, and keep a confined shell for it."""
        await in_thread(project.require_harmless_start, self.options)
        env = await in_thread(project.environment, self.options)
        self._extensions_at_launch = await in_thread(project.stamp_of_extensions, self.options)
        async with open_confinement(self.options) as self._confinement:
            extensions = await in_thread(launch.copy_extensions, self._confinement.folder)
            async with self.running(launch.arguments(self.options, extensions), env):
                yield self

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Set the process up for the turn, send the prompt, and wait for its result."""
        self._bounds = await self._confinement.enforce(project.naming_agent_folder(turn.options))
        settings = launch.turn_settings(turn.options, self._bounds, self._confinement.shell)
        feed = self.follow(turn, PiTranslator.for_turn(turn), self._abort)
        with self.preparing(feed):
            if enters := not self._continues(turn.options):
                await self._enter_session(turn.options)
                await self._start_servers(turn)
            report = await self._call_extension("configure", **settings)
        self._live_id = self._check_session(turn.options, report)
        launch.require_capable_model(turn.options, report)
        launch.require_offered_tools(settings, report)
        if enters:
            await _tell_what_is_unused(feed, report)
        if report.get("unpriced"):
            await load_prices()
        if (permitted := settings["permitted"]) is not None:
            permitted = [*permitted, *listed(report.get("mcpTools"))]
        data = {"sessionId": self._live_id, "permitted": permitted}
        feed.push(PiMessage(TURN, data={**data, "model": report.get("model")}))
        await self._prompt(feed)
        return await self.steer(feed, self._deliver_message, self._withdraw_messages)

    async def tidy(self) -> None:
        # Another process may add to the session now, so resuming it must read the file again.
        self._live_id = None
        await self._stop_servers()
        await super().tidy()
        await self._confinement.clear_temp()

    def receive_all(self, messages: Sequence[PiMessage]) -> None:
        events = [m for m in messages if m.type == "message_update" or not self._intercept(m)]
        if self.feeds:
            self.feeds[-1].push_all(events)

    def receive(self, message: PiMessage) -> None:
        self.receive_all((message,))

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        if not self.spoke and (found := _UNKNOWN_MODEL.search(output)):
            message = f"{found[0]}; `pi --list-models` shows those that you can use"
            return BackendFailed(self.program.tag, message, "model")
        return super().diagnose(exit_code, output)

    def _continues(self, options: RunOptions) -> bool:
        return options.resume is not None and options.resume == self._live_id and not options.fork

    async def _enter_session(self, options: RunOptions) -> None:
        used, self._used = self._used, True
        self._live_id = None
        if used:
            extensions = await in_thread(project.stamp_of_extensions, self.options)
            if extensions != self._extensions_at_launch:
                raise StaleTransport("Pi's extensions have changed")
        await self._require_extension()
        if options.resume is not None:
            elsewhere = await in_thread(project.other_session_folders, options)
            found = await self._call_extension(
                "resume", id=options.resume, fork=options.fork, elsewhere=elsewhere
            )
            if found.get("missing"):
                message = f"Pi has no session {options.resume!r}"
                raise describe_failure(self.program.tag, message, kind="session_not_found")
        elif used and dig(await self._request("new_session"), "cancelled") is not False:
            raise StaleTransport("an extension kept Pi from starting a new session")

    async def _start_servers(self, turn: Turn[Any]) -> None:
        if not (given := turn.options.mcp_servers):
            return
        servers = {name: attrs.asdict(server) for name, server in given.items()}
        report = await self._call_extension(
            "connect", servers=servers, seconds=server_patience(turn)
        )
        if failure := listed(report.get("failure")):
            raise server_failure(self.program.tag, *failure)

    async def _stop_servers(self) -> None:
        if self.options.mcp_servers and self._has_extension:
            try:
                await self._call_extension("disconnect")
            except BackendFailed as error:  # closing the process ends them too
                raise StaleTransport("Pi could not stop its MCP servers") from error

    async def _require_extension(self) -> None:
        # Without it, our commands would go to the model as prompts, with nothing on guard.
        if not self._has_extension:
            commands = listed(dig(await self._request("get_commands"), "commands"))
            if not any(dig(command, "name") == _CHANNEL for command in commands):
                message = "Pi did not load orca_trio's extension; check command and extra_args"
                raise self._give_up(message, "launch")
            self._has_extension = True

    def _check_session(self, options: RunOptions, report: dict[str, Any]) -> str:
        session_id, cwd = text_of(report.get("sessionId")), text_of(report.get("cwd"))
        if not session_id or (not options.fork and options.resume not in (None, session_id)):
            raise self._give_up(f"Pi opened the wrong session: {session_id!r}", "protocol")
        if options.resume and os.path.realpath(cwd) != os.path.realpath(options.cwd):
            self.retire("its next new session would be in another run's directory")
            raise UnsupportedFeature("cwd", f"this Pi can resume that session only in {cwd}")
        return session_id

    async def _prompt(self, feed: Feed[PiTranslator]) -> None:
        text = feed.turn.prompt
        images = image_blocks(feed.turn.options.images)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._prompted = feed
        if text.startswith("/"):
            await self._call_extension("say", content=[{"type": "text", "text": text}, *images])
        else:
            self.send({"type": "prompt", "message": text, "images": images})

    async def _deliver_message(self, id: str, text: str) -> bool:
        await self._call_extension("steer", id=id, text=text)
        return True

    async def _withdraw_messages(self, _: Sequence[str]) -> None:
        # A message waits in the extension until a request is due, and then briefly in Pi's queue.
        await self._call_extension("withdraw")
        await self._request("clear_queue")

    async def _abort(self, feed: Feed[PiTranslator]) -> None:
        if not self._has_extension:  # ending it is quicker than waiting for it to start
            raise BackendFailed(self.program.tag, "Pi was stopped as it started", "launch")
        if self._answered is not None:
            await self._answered.wait()
        if self._prompted is feed:
            translator = feed.translator
            await feed.until(lambda: translator.running or translator.ended)
            await self._request("abort")
            await feed.until(lambda: translator.ended)

    async def _request(self, type: str, **fields: object) -> Any:
        answered = trio.Event()

        def send(id: str) -> None:
            self._answered = answered
            self.send({"id": id, "type": type, **fields})

        response: PiMessage = await self.requests.ask(send, lambda _: answered.set())
        if response.success is not True:
            raise self._give_up(f"Pi refused {type}: {text_of(response.error)}", "protocol")
        return response.data

    async def _call_extension(self, action: str, **fields: object) -> dict[str, Any]:
        self._report, self._extension_error = None, "it gave no answer"
        request = encode_message({"action": action, **fields}).decode()
        response = await self._request("prompt", message=f"/{_CHANNEL} {request}")
        # Pi 0.99 added this field. Asking for `--version` instead would cost a second launch.
        if dig(response, "disposition") is None:
            raise self._give_up(self._upgrade_advice(), "launch")
        if self._report is None:
            message = f"orca_trio's extension could not {action}: {self._extension_error}"
            advice = f"it is tested with Pi {self.program.tested_version}"
            raise self._give_up(f"{message}; {advice}", "protocol")
        return self._report

    def _upgrade_advice(self) -> str:
        return (
            f"this Pi is too old; upgrade to {self.program.tested_version} or newer with "
            f"`{self.program.install_command}`, after uninstalling @mariozechner/pi-coding-agent "
            "if you have it"
        )

    def _give_up(self, message: str, kind: FailureKind) -> BackendFailed:
        error = BackendFailed(self.program.tag, message, kind)
        self.fail(error)
        return error

    def _intercept(self, message: PiMessage) -> bool:
        """Handle what is meant for the process. False leaves the message to the turn."""
        if message.type == "response" and message.id is not None:
            self.requests.resolve(message.id, message)
        elif message.type == "extension_ui_request" and message.method in _DIALOGS:
            self._on_dialog(message)
        elif message.type == "extension_ui_request" and message.status_key == _CHANNEL:
            self._report = requests.unpack(message.status_text)
        elif message.type == "extension_error" and message.event == "command":
            self._extension_error = text_of(message.error)
        else:
            return False
        return True

    def _on_dialog(self, dialog: PiMessage) -> None:
        request = requests.unpack(dialog.placeholder) if dialog.title == _CHANNEL else None
        if request is not None:
            respond = partial(self._send_decision, dialog.id)
            decide = partial(self._decide, request)
            self.answer(self.newest_feed, decide, respond, requests.REFUSAL)
            return
        self.send({"type": "extension_ui_response", "id": dialog.id, "cancelled": True})
        if feed := self.newest_feed:
            feed.notice(f"refused a dialog from an extension: {text_of(dialog.title)}")

    async def _decide(self, request: dict[str, Any], feed: Feed[Any]) -> requests.Decision:
        return await requests.decide(request, self._bounds, feed)

    def _send_decision(self, id: object, decision: requests.Decision) -> None:
        self.send({"type": "extension_ui_response", "id": id, "value": requests.pack(decision)})


async def _tell_what_is_unused(feed: Feed[PiTranslator], report: dict[str, Any]) -> None:
    # Pi is asked, since `extra_args` can make it trust the project too.
    if not report.get("trusted") and (
        names := await in_thread(project.left_out, feed.turn.options)
    ):
        feed.notice(notice_of_left_out(names).message)
    earlier, model = text_of(report.get("earlierModel")), text_of(report.get("model"))
    if earlier and model and earlier != model and feed.turn.options.model is None:
        feed.notice(f"this session used the model {earlier}, and Pi continues it with {model}")
    if extension := text_of(report.get("displaced")):
        feed.notice(f"the bash tool of {extension} cannot be confined; only sandbox=False uses it")
