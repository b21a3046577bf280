"""A `pi --mode rpc` process: puts it in the right session, prompts it and interrupts it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import trio

from ...adapter import (
    AgentProcess,
    AnyError,
    BackendFailed,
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
    text_of,
)
from .launch import require_capable_model, require_offered_tools, turn_settings
from .requests import answer, unpack
from .translator import TURN, Message, PiTranslator

_CHANNEL = "orca-trio"  # the name of the extension's command, status line and dialogs
_DIALOGS = ("select", "confirm", "input", "editor")
_UNKNOWN_MODEL = re.compile(r'Model ".*" not found')


class PiProcess(AgentProcess):
    """Pi holds one session at a time, and runs commands as they come: so we send one by one."""

    message_type = Message

    def __init__(self, program: Program, options: RunOptions) -> None:
        super().__init__(program, options)
        self._used = False
        self._has_extension = False
        self._live_id: str | None = None
        self._prompted: Feed[PiTranslator] | None = None
        self._answered: trio.Event | None = None
        self._report: dict[str, Any] | None = None
        self._extension_error = ""

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Run one turn."""
        settings = turn_settings(turn.options)
        translator = PiTranslator(self.program.tag, turn.options.limits.retries)
        feed = self.follow(turn, translator, self._abort)
        await self._enter_session(turn.options)
        report = await self._call_extension("configure", **settings)
        self._live_id = self._check_session(turn.options, report)
        require_capable_model(turn.options, report)
        require_offered_tools(settings, report)
        permitted = settings["harmless"] if settings["readOnly"] else None
        feed.push(Message(TURN, data={"sessionId": self._live_id, "permitted": permitted}))
        await self._prompt(feed)
        return await feed.result()

    async def tidy(self) -> None:
        # Another process may add to the session now, so resuming it must read the file again.
        self._live_id = None
        await super().tidy()

    def receive_all(self, messages: Sequence[Message]) -> None:
        events = [m for m in messages if m.type == "message_update" or not self._intercept(m)]
        if self.feeds:
            self.feeds[-1].push_all(events)

    def receive(self, message: Message) -> None:
        self.receive_all((message,))

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        if not self.spoke and (found := _UNKNOWN_MODEL.search(output)):
            message = f"{found[0]}; `pi --list-models` shows those that you can use"
            return BackendFailed(self.program.tag, message, "model")
        return super().diagnose(exit_code, output)

    async def _enter_session(self, options: RunOptions) -> None:
        used, self._used = self._used, True
        if options.resume is not None and options.resume == self._live_id and not options.fork:
            return
        self._live_id = None
        await self._require_extension()
        if options.resume is not None:
            found = await self._call_extension("resume", id=options.resume, fork=options.fork)
            if found.get("missing"):
                message = f"Pi has no session {options.resume!r}"
                raise describe_failure(self.program.tag, message, kind="session_not_found")
        elif used and dig(await self._request("new_session"), "cancelled") is not False:
            raise StaleTransport("an extension kept Pi from starting a new session")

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
            error = UnsupportedFeature("cwd", f"this Pi can resume that session only in {cwd}")
            self.fail(error)  # its next new session would be there too
            raise error
        return session_id

    async def _prompt(self, feed: Feed[PiTranslator]) -> None:
        text = feed.turn.prompt
        images = [
            {"type": "image", "data": image.base64, "mimeType": image.media_type}
            for image in feed.turn.options.images
        ]
        await trio.lowlevel.checkpoint_if_cancelled()
        self._prompted = feed
        if text.startswith("/"):
            await self._call_extension("say", content=[{"type": "text", "text": text}, *images])
        else:
            self.send({"type": "prompt", "message": text, "images": images})

    async def _abort(self, feed: Feed[PiTranslator]) -> None:
        if not self._has_extension:  # nothing has begun, and waiting for the launch would be slow
            raise self._give_up("Pi was stopped as it started", "crashed")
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

        response: Message = await self.requests.ask(send, lambda _: answered.set())
        if response.success is not True:
            raise self._give_up(f"Pi refused {type}: {text_of(response.error)}", "protocol")
        return response.data

    async def _call_extension(self, action: str, **fields: object) -> dict[str, Any]:
        self._report, self._extension_error = None, "it gave no answer"
        request = msgspec.json.encode({"action": action, **fields}).decode()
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

    def _intercept(self, message: Message) -> bool:
        """Handle what is meant for the process. False leaves the message to the turn."""
        if message.type == "response" and message.id is not None:
            self.requests.resolve(message.id, message)
        elif message.type == "extension_ui_request" and message.method in _DIALOGS:
            self._on_dialog(message)
        elif message.type == "extension_ui_request" and message.status_key == _CHANNEL:
            self._report = unpack(message.status_text)
        elif message.type == "extension_error" and message.event == "command":
            self._extension_error = text_of(message.error)
        else:
            return False
        return True

    def _on_dialog(self, dialog: Message) -> None:
        request = unpack(dialog.placeholder) if dialog.title == _CHANNEL else None
        if request is not None and self.feeds:
            turn = self.feeds[-1].turn
            turn.nursery.start_soon(self._answer_dialog, dialog.id, turn, request)
            return
        self.send({"type": "extension_ui_response", "id": dialog.id, "cancelled": True})
        if self.feeds:
            self.feeds[-1].notice(f"refused a dialog from an extension: {text_of(dialog.title)}")

    async def _answer_dialog(self, id: object, turn: Turn[Any], request: dict[str, Any]) -> None:
        self.send({"type": "extension_ui_response", "id": id, "value": await answer(turn, request)})
