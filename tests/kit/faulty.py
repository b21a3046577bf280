"""Three sound adapters, each of which can be given one realistic fault by name.

`Pike` runs the stand-in agent by itself, with Trio's own processes. `Perch` runs it on
`AgentProcess`. `Pond` stays in memory.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import attrs
import trio

from orca_trio.adapter import (
    PROCESS_OPTIONS,
    AgentProcess,
    Allow,
    ApprovalRequest,
    Backend,
    BackendFailed,
    Err,
    Ok,
    Program,
    Question,
    Reply,
    Started,
    TextDelta,
    ToolCall,
    ToolResult,
    TranslatingBackend,
    Translator,
    Usage,
    UsageUpdate,
    UserMessage,
    all_but,
    describe_failure,
)

AGENT = str(Path(__file__).with_name("pike_agent.py"))
AGENT_OPTIONS = {"model", "system_prompt", "access", "on_approval", "resume", "fork"}


class Faulty:
    fault = None

    def unless(self, fault, sound, broken=None):
        return broken if self.fault == fault else sound

    def flags(self, options):
        values = {
            "--model": self.unless("drops model", options.model),
            "--system": self.unless("drops system_prompt", options.system_prompt),
            "--access": self.unless("drops read-only", options.access),
            "--ask": self.unless("never asks", options.approvals),
        }
        return [f"{flag}={value}" for flag, value in values.items() if value]

    def request(self, turn):
        return {
            "prompt": turn.prompt,
            "resume": self.unless("resumes afresh", turn.options.resume),
            "fork": self.unless("drops fork", turn.options.fork),
        }

    async def permit(self, turn, command):
        answer = await turn.ask(ApprovalRequest("shell", {"command": command}))
        allowed = self.unless("ignores Deny", isinstance(answer, Allow), True)
        return self.unless("ignores Allow", allowed, False)


class PikeTranslator(Translator, Faulty):
    resumed = None
    text = ""
    spent = Usage()

    def feed(self, message):
        match message:
            case {"type": "session", "id": id}:
                self.start(self.unless("resumes afresh", id, self.resumed or id))
            case {"type": "text", "text": text}:
                self.text += text
                self.events.append(TextDelta(text))
            case {"type": "call", "id": id, "command": command}:
                self.call(id, "shell", {"command": command})
            case {"type": "result", "id": id, "output": output, "is_error": is_error}:
                self.end_call(id, output, is_error=self.unless("drops is_error", is_error, False))
            case {"type": "usage"}:
                self.count(Usage(message["input_tokens"], message["output_tokens"]))
            case {"type": "end"}:
                self.conclude(message)
            case {"type": "error"}:
                self.give_up(message)
            case {"type": "permit"}:
                pass
            case _ if self.fault == "chokes on the unknown":
                raise ValueError(f"unexpected message: {message}")

    def count(self, usage):
        self.spent = self.unless("keeps the last usage", self.spent, Usage()) + usage
        if self.fault == "doubles usage":
            self.spent += usage
        if self.fault not in ("drops usage", "counts only successes"):
            self.report_usage(self.spent)

    def conclude(self, end):
        self.ended = True
        if self.fault == "counts only successes":
            self.report_usage(self.spent)
        if end["stop_reason"] == "max_tokens" and self.fault != "accepts a cut-off answer":
            self.fail_truncated()
        else:
            self.succeed(end["answer"])

    def give_up(self, error):
        self.ended = True
        if error.get("missing"):
            kind = self.unless("misnames a missing session", "session_not_found", "model")
        else:
            kind = {"calls a refusal a crash": "crashed", "has one kind": "model"}.get(self.fault)
        self.fail(
            error["message"], kind=kind, status=self.unless("drops status", error.get("status"))
        )


class Pike(Backend, Faulty):
    tag = "pike"
    supports = frozenset({"cwd", "env", "inherit_env", "command", "extra_args", *AGENT_OPTIONS})

    async def drive(self, turn):
        result = await self.attempt(turn, self.request(turn))
        is_unknown = result.is_err() and result.err_value.kind == "session_not_found"
        if is_unknown and self.fault == "starts afresh on an unknown id":
            return await self.attempt(turn, {"prompt": turn.prompt})
        return result

    async def attempt(self, turn, request):
        with self.settings_file():
            process = await self.launch(turn)
            try:
                async with trio.open_nursery() as nursery:
                    if self.fault != "leaves stderr unread":
                        nursery.start_soon(drain, process.stderr)
                    await write(process, request)
                    result = await self.converse(turn, process)
                    nursery.cancel_scope.cancel()
                return result
            finally:
                with trio.CancelScope(shield=True):
                    await self.stop(process)

    @contextmanager
    def settings_file(self):
        descriptor, path = tempfile.mkstemp(prefix="pike-")
        if self.fault != "leaks a descriptor":
            os.close(descriptor)
        try:
            yield
        except BaseException:
            if self.fault == "leaks a file when cancelled":
                path = None
            raise
        finally:
            if path and self.fault != "leaks a file":
                os.unlink(path)

    async def launch(self, turn):
        options = turn.options
        command = self.unless("drops command", options.command, self.usual_command)
        argv = [
            *command,
            *self.flags(options),
            *self.unless("drops extra_args", options.extra_args, ()),
        ]
        if self.fault == "uses a shell":
            argv = ["sh", "-c", f'exec {shlex.join(argv)} --title="{turn.prompt}"']
        env = self.unless("drops env", options.environ, None if options.inherit_env else {})
        if self.fault == "drops inherit_env":
            env = {**os.environ, **env}
        try:
            return await trio.lowlevel.open_process(
                argv,
                cwd=self.unless("drops cwd", options.cwd),
                env=env,
                start_new_session=True,
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            )
        except self.unless("lets a missing program raise", OSError, ()) as error:
            raise BackendFailed(self.tag, str(error), "launch") from error

    async def stop(self, process):
        with suppress(ProcessLookupError):
            self.unless("kills only the agent", os.killpg, os.kill)(process.pid, signal.SIGKILL)
        await process.wait()
        for stream in (process.stdin, process.stdout, process.stderr):
            await stream.aclose()

    async def converse(self, turn, process):
        translator = PikeTranslator.for_turn(turn)
        translator.fault, translator.resumed = self.fault, turn.options.resume
        pending = b""
        while data := await process.stdout.receive_some(65536):
            if self.fault == "decodes each read":
                data = data.decode(errors="replace").encode()
            *lines, pending = (pending + data).split(b"\n")
            if self.fault == "takes a read for whole lines" and pending:
                lines, pending = [*lines, pending], b""
            if self.fault == "limits lines" and max(map(len, [*lines, pending])) > 65536:
                return Err(BackendFailed(self.tag, "a line is too long", "protocol"))
            for message in map(json.loads, self.split_further(lines)):
                translator.feed(message)
                turn.emit_all(translator.events)
                translator.events.clear()
                if message.get("type") == "permit":
                    await write(process, {"allow": await self.permit(turn, message["command"])})
                if translator.result is not None:
                    return translator.result
        return await self.explain_exit(await process.wait(), translator)

    def split_further(self, lines):
        if self.fault == "uses splitlines":
            return [part for line in lines for part in line.decode().splitlines()]
        return lines

    async def explain_exit(self, code, translator):
        if self.fault == "misses the end of output":
            await trio.sleep_forever()
        if self.fault == "accepts any exit" or (self.fault == "accepts a clean exit" and code == 0):
            return Ok(Reply(translator.text))
        kind = self.unless("misnames a crash", "crashed", "model")
        return Err(BackendFailed(self.tag, f"pike exited with {code}", kind))


async def drain(stream):
    async for _ in stream:
        pass


async def write(process, message):
    with suppress(trio.BrokenResourceError):
        await process.stdin.send_all(json.dumps(message).encode() + b"\n")


class PerchProcess(AgentProcess, Faulty):
    async def drive(self, turn):
        translator = PikeTranslator.for_turn(turn)
        translator.fault, translator.resumed = self.fault, turn.options.resume
        feed = self.follow(turn, translator, self.interrupt)
        self.send(self.request(turn))
        result = await feed.result()
        if self.fault == "swallows messages":
            turn.emit_all(map(UserMessage, turn.receive_messages_nowait()))
        return result

    async def interrupt(self, feed):
        self.send({"stop": True})
        await feed.until(lambda: feed.translator.ended)

    def receive(self, message):
        async def decide(feed):
            return {"allow": await self.permit(feed.turn, message["command"])}

        if message.get("type") == "permit":
            self.answer(self.newest_feed, decide, self.send, {"allow": False})
        else:
            super().receive(message)


class Perch(TranslatingBackend, Faulty):
    tag = "perch"
    translator = PikeTranslator
    supports = PROCESS_OPTIONS | AGENT_OPTIONS
    steers = True

    @property
    def fixed_at_launch(self):
        stale = {"keeps the first model": ["model"], "keeps the first cwd": ["cwd"]}
        return all_but("resume", "fork", "limits", *stale.get(self.fault, []))

    @property
    def shares_transport(self):
        return self.fault == "cannot share"

    def connect(self, options):
        if self.fault == "drops keep_daemons":
            options = attrs.evolve(options, keep_daemons=False)
        process = PerchProcess(Program("perch", executable="perch"), options)
        process.fault = self.fault
        return process.running(self.flags(options))


class Pond(Backend, Faulty):
    tag = "pond"
    supports = frozenset({"cwd", "env", "tools", "on_question", *AGENT_OPTIONS})
    reports_cost = counts_requests = True

    def __init__(self, scenario, **options):
        super().__init__(**options)
        self.scenario = scenario
        self.sessions = set()

    async def drive(self, turn):
        options, kind, text = turn.options, self.scenario.kind, self.scenario.text
        await trio.lowlevel.checkpoint()
        self.settings = (
            self.fault == "drops model" or options.model,
            self.fault == "drops system_prompt" or options.system_prompt,
        )
        turn.emit(Started(self.open_session(options)))
        spent = each = Usage(100, 7, cost_usd=self.unless("has no cost", 0.01))
        turn.note_request()
        if kind in ("tool", "late_fail", "python_tool", "question"):
            await self.use_tool(turn)
            if self.fault != "counts only successes":
                turn.emit(UsageUpdate(spent))
            if turn.requests_left == 0 and self.fault != "ignores the request limit":
                return Err(BackendFailed(self.tag, "out of requests", "limit"))
            spent = self.unless("keeps the last usage", spent + each, Usage(90, 2, cost_usd=0.01))
        if kind in ("fail", "late_fail", "throttled"):
            return Err(self.refusal(429 if kind == "throttled" else 400))
        turn.emit(
            TextDelta(self.unless("garbles text", text, text.encode("ascii", "replace").decode()))
        )
        if kind == "stall":
            await trio.sleep_forever()
        turn.emit(UsageUpdate(spent))
        if kind == "cut_off" and self.fault != "accepts a cut-off answer":
            return Err(BackendFailed(self.tag, "the answer was cut off", "limit"))
        return Ok(Reply(text, usage=self.unless("doubles usage", spent, spent + spent)))

    def refusal(self, status):
        if self.fault == "raises on a refusal":
            raise RuntimeError(f"HTTP {status}")
        kind = self.unless("has one kind", None, "model")
        return describe_failure(
            self.tag, "refused", kind=kind, status=self.unless("drops status", status)
        )

    def open_session(self, options):
        session = self.unless("resumes afresh", options.resume)
        if session and session not in self.sessions and self.fault != "accepts any id":
            raise BackendFailed(self.tag, "no such session", "session_not_found")
        session = str(uuid.uuid4()) if options.fork or not session else session
        self.sessions.add(session)
        return session

    async def use_tool(self, turn):
        if self.scenario.kind == "question":
            if self.fault != "never asks a question":
                await turn.ask(Question(self.scenario.steps[0].question))
            return
        if self.scenario.kind == "python_tool":
            step = self.scenario.steps[0]
            turn.emit(ToolCall("c1", step.name, step.input))
            if self.fault != "never calls tools":
                await turn.call_tool(step.name, step.input)
            turn.emit(ToolResult("c1", ""))
            return
        options, command = turn.options, self.scenario.command or "true"
        turn.emit(ToolCall("c1", "shell", {"command": command}))
        allowed = self.fault == "drops read-only" or options.access != "read-only"
        if allowed and self.unless("never asks", options.approvals):
            allowed = await self.permit(turn, command)
        failed = not allowed or await self.shell(command, options) != 0
        turn.emit(ToolResult("c1", "", self.unless("drops is_error", failed, not allowed)))

    async def shell(self, command, options):
        process = await trio.lowlevel.open_process(
            ["sh", "-c", command],
            cwd=self.unless("drops cwd", options.cwd),
            env=self.unless("drops env", options.environ),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            return await process.wait()
        finally:
            with suppress(ProcessLookupError):
                self.unless("kills only the shell", os.killpg, os.kill)(process.pid, signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await process.wait()


def factory(adapter, fault=None, *, has_shell=True):
    """A `make_backend` for one of the three adapters, with one fault or none."""

    @asynccontextmanager
    async def make_backend(scenario):
        with tempfile.TemporaryDirectory() as home:
            script = [home, scenario.kind, scenario.text, (has_shell and scenario.command) or ""]
            command = [sys.executable, "-IS", AGENT, *script]
            backend = Pond(scenario) if adapter is Pond else adapter(command=command)
            backend.fault, backend.usual_command = fault, command
            yield backend

    return make_backend
