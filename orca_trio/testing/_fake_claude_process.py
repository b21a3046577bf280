"""The process behind `FakeClaude`. It needs only the standard library, so that it starts quickly.

One thread reads stdin. It queues prompts, answers the host's control requests at once, and files
the host's answers to ours. The main thread takes one prompt at a time, acts out its script and
sends a result. An interrupt ends whatever the script is waiting for, and with that the turn.

It is as strict as the real CLI: an unknown flag or a line that is not JSON ends it, a prompt that
is not marked as composed is a slash command, an interrupt that comes before the turn is lost, the
end of stdin does not stop a turn, and commands run in sessions of their own. Before a command or an
edit it calls the host's `PreToolUse` hooks, and asks `can_use_tool` if one of them says to. It runs
commands with the shell that `CLAUDE_CODE_SHELL` names, which is how they are confined. Between a
tool and the next response it calls the `PostToolBatch` hook, which may end the turn. It then takes
the prompts that have been queued meanwhile into the same turn.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

SCRIPT_MARK = "\nscript: "

_FLAGS = {
    *("--print", "--input-format", "--output-format", "--verbose", "--include-partial-messages"),
    *("--model", "--effort", "--resume", "--fork-session", "--mcp-config", "--strict-mcp-config"),
    *("--permission-prompt-tool", "--permission-mode", "--tools", "--allowedTools"),
    *("--settings", "--setting-sources", "--system-prompt", "--system-prompt-snapshot"),
    *("--disallowedTools", "--project-config-root"),
}
_VERSION = "2.1.358"
_TOKENS = {"input_tokens": 100, "output_tokens": 7, "cache_read_input_tokens": 40}
_RESPONSE_USD = 0.001
_SESSION_PREFIX = "fake-"
_WRITE_BYTES = 65536

Fields = dict[str, Any]
Acts = list[tuple[str, Fields]]


class Interrupted(Exception):
    """The host asked for the turn to stop."""


class Steered(Exception):
    """A prompt that joined the turn has brought a script of its own."""

    def __init__(self, script: Acts) -> None:
        self.script = script


def text_in(prompt: Fields) -> str:
    content = prompt["message"]["content"]
    return str(content if isinstance(content, str) else content[-1]["text"])


def script_in(text: str) -> Acts:
    """The last script in a text. Sent messages may follow it."""
    return list(json.JSONDecoder().raw_decode(text.rpartition(SCRIPT_MARK)[2])[0])


def new_id(prefix: str) -> str:
    return prefix + os.urandom(8).hex()


def line(message: Fields) -> bytes:
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def die(message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    os._exit(1)


class HostPipes:
    """The program at the other end of stdin and stdout."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Fields]] = {}
        self.interrupted = threading.Event()
        self.on_interrupt: Callable[[], object] | None = None
        self.ignored: set[str] = set()
        self._queued: list[Fields] = []
        self._servers: list[str] = []
        self._takes_no_more = False
        self._responses: dict[str, Fields] = {}
        self._hung_up = False
        self._lock = threading.Condition()

    def write(self, data: bytes) -> None:
        with self._lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def send(self, **message: Any) -> None:
        self.write(line(message))

    def next_prompt(self) -> Fields | None:
        """Wait for one. None means that stdin has closed."""
        with self._lock:
            self._lock.wait_for(lambda: self._queued or self._takes_no_more)
            self.interrupted.clear()
            return self.take_prompt()

    def take_prompt(self) -> Fields | None:
        """The oldest in the queue, if any."""
        with self._lock:
            if not self._queued:
                return None
            self._report(prompt := self._queued.pop(0), "started")
            return prompt

    def pause(self, seconds: float | None) -> None:
        if self.interrupted.wait(seconds):
            raise Interrupted

    def await_response(self, id: str) -> Fields:
        """The answer to one of our requests. It is empty if stdin has closed, so none can come."""
        with self._lock:
            self._lock.wait_for(
                lambda: id in self._responses or self._hung_up or self.interrupted.is_set()
            )
            self.pause(0)
            return self._responses.pop(id, {})

    def read(self) -> None:
        for text in sys.stdin.buffer:
            try:
                message = json.loads(text)
            except ValueError:
                die("Error parsing streaming input line")
            if message["type"] == "user":
                with self._lock:
                    self._queued.append(message)
                    self._report(message, "queued")
                    self._lock.notify()
            elif message["type"] == "control_response":
                with self._lock:
                    self._responses[message["response"]["request_id"]] = message["response"]
                    self._lock.notify()
            else:
                self._obey(message["request_id"], message["request"])
        with self._lock:
            self._hung_up, self._takes_no_more = True, "eof" not in self.ignored
            self._lock.notify()

    def _report(self, prompt: Fields, state: str) -> None:
        self.send(type="command_lifecycle", command_uuid=prompt.get("uuid"), state=state)

    def _obey(self, id: str, request: Fields) -> None:
        body: Fields = {}
        if request["subtype"] == "initialize":
            self.hooks = request.get("hooks") or {}
            body = {"claude_code_version": _VERSION, "hooks_applied": True}
        elif request["subtype"] == "get_hooks_listing":
            body = {"hooks": []}
        elif request["subtype"] == "mcp_set_servers":
            self._servers = list(request["servers"])
        elif request["subtype"] == "mcp_status":
            body = {"mcpServers": [{"name": name, "status": "connected"} for name in self._servers]}
        elif request["subtype"] == "cancel_async_message":
            body = {"cancelled": bool(self._cancel(lambda id: id == request["message_uuid"]))}
        elif request["subtype"] == "interrupt":
            if "interrupt" in self.ignored:
                return
            body = {"cancelled": self._interrupt(queued_too=request.get("cancel_queued", False))}
        response = {"subtype": "success", "request_id": id, "response": body}
        self.send(type="control_response", response=response)

    def _interrupt(self, *, queued_too: bool) -> list[str]:
        with self._lock:
            self.interrupted.set()
            self._lock.notify()
            if self.on_interrupt is not None:
                self.on_interrupt()
            return self._cancel(lambda _: queued_too)

    def _cancel(self, is_chosen: Callable[[str], bool]) -> list[str]:
        with self._lock:
            ids = list(filter(is_chosen, (prompt.get("uuid", "") for prompt in self._queued)))
            self._queued = [prompt for prompt in self._queued if prompt.get("uuid", "") not in ids]
            return ids


class ScriptedTurn:
    """One prompt. Each public method is an act of a script."""

    def __init__(self, host: HostPipes, session: str, uuid: str | None, tools: list[str]) -> None:
        self._host = host
        self._session = session
        self._uuid = uuid
        self._tools = tools
        self._responses = 0
        self._thought: str | None = None
        self._fields: Fields = {"result": ""}
        self._on_interrupt: Fields = {"subtype": "error_during_execution", "is_error": True}
        self._denials: list[Fields] = []
        self._has_used_a_tool = False
        self._over = False

    def _play(self, script: Acts) -> None:
        self._send(type="system", subtype="init")
        try:
            self._act_out(script)
        except Interrupted:
            self._fields = self._on_interrupt
        if not self._over:
            self.result()

    def _act_out(self, script: Acts) -> None:
        try:
            for act, arguments in script:
                self._host.pause(0)
                getattr(self, act)(**arguments)
        except Steered as steered:
            self._act_out(steered.script)

    def think(self, text: str) -> None:
        self._thought = text

    def say(self, text: str, repeat: int = 1, gap: float = 0, truncated: bool = False) -> None:
        id = self._begin()
        delta = self._delta(type="text_delta", text=text)
        at_once = 1 if gap else max(1, _WRITE_BYTES // len(delta))
        for sent in range(0, repeat, at_once):
            self._host.write(delta * min(at_once, repeat - sent))
            self._host.pause(gap)
        reason = "max_tokens" if truncated else "end_turn"
        self._end(id, {"type": "text", "text": text * repeat}, reason)
        self._fields = {"result": text * repeat, "stop_reason": reason}

    def answer(self, value: Any) -> None:
        self._call("StructuredOutput", value)
        self._fields = {"result": json.dumps(value), "structured_output": value}

    def stall(self, text: str) -> None:
        if text:
            self._begin()
            self._host.write(self._delta(type="text_delta", text=text))
        self._host.pause(None)

    def delay(self, seconds: float) -> None:
        self._host.pause(seconds)

    def shell(self, command: str) -> None:
        self._use_tool("Bash", {"command": command}, self._run)

    def write_file(self, path: str, content: str) -> None:
        self._use_tool("Write", {"file_path": path, "content": content}, write_to_disk)

    def http_error(self, status: int, times: int | None, retry_after: float | None) -> None:
        retries = 0 if status == 400 else 10 if times is None else times
        for attempt in range(1, retries + 1):
            details = {"error_status": status, "retry_delay_ms": (retry_after or 0) * 1000}
            self._send(type="system", subtype="api_retry", attempt=attempt, error="api", **details)
            self._host.pause(0)
        if times is None or status == 400:
            self.result(is_error=True, api_error_status=status, result=f"API Error: {status}")
            raise Interrupted

    def write(self, data: str, repeat: int, stderr: bool) -> None:
        if stderr:
            sys.stderr.buffer.write(data.encode("latin-1") * repeat)
            sys.stderr.buffer.flush()
        else:
            self._host.write(data.encode("latin-1") * repeat)

    def result(self, **changes: Any) -> None:
        usage = {name: tokens * self._responses for name, tokens in _TOKENS.items()}
        usual = {"subtype": "success", "is_error": False, "usage": usage, "num_turns": 1}
        times = {"duration_ms": 0, "duration_api_ms": 0, "user_message_uuid": self._uuid}
        usual["permission_denials"] = self._denials
        if "usage" not in changes:
            usual["model_usage_since_last_result"] = {"fake": _priced(usage, self._responses)}
        self._send(type="result", **{**usual, **times, **self._fields, **changes})
        self._over = True

    def request(self, **request: Any) -> None:
        self.say(json.dumps(self._ask(**request)))

    def heartbeats(self, gap: float) -> None:
        while True:
            self._send(type="tool_progress", heartbeat=True)
            self._stream(type="ping")
            self._host.pause(gap)

    def spawn(self, command: str) -> None:
        import subprocess

        subprocess.Popen(command, shell=True, start_new_session=True)

    def ignore(self, what: list[str]) -> None:
        self._host.ignored.update(what)
        if "sigterm" in what:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def complete_on_interrupt(self) -> None:
        self._on_interrupt = {"result": "all done"}

    def exit(self, code: int) -> None:
        os._exit(code)

    def _ask(self, **request: Any) -> Fields:
        self._send(type="control_request", request_id=(id := new_id("request-")), request=request)
        return self._host.await_response(id)

    def _run(self, given: Fields) -> tuple[str, bool]:
        import subprocess
        import tempfile

        # A file, because a pipe would stay open for as long as any daemon lives.
        with tempfile.TemporaryFile() as output:
            streams: Fields = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            argv = ["/bin/sh", "-c", given["command"]]
            if shell := os.environ.get("CLAUDE_CODE_SHELL"):  # a script means the same either way
                argv = [shell, "-c", 'exec "$0" "$@"', *argv]
            process = subprocess.Popen(argv, start_new_session=True, **streams)
            self._host.on_interrupt = process.kill  # and not its descendants
            if self._host.interrupted.is_set():
                process.kill()
            failed = process.wait() != 0
            self._host.on_interrupt = None
            self._host.pause(0)
            output.seek(0)
            return output.read().decode(errors="replace"), failed

    def _use_tool(
        self, name: str, given: Fields, act: Callable[[Fields], tuple[str, bool]]
    ) -> None:
        id = self._call(name, given)
        call = {"tool_name": name, "tool_input": given, "tool_use_id": id}
        if name not in self._tools:
            output, failed = f"No such tool available: {name}", True
        elif (decision := self._permission_for(call)).get("behavior") == "allow":
            output, failed = act(decision.get("updatedInput", given))
        else:
            self._denials.append(call)
            output, failed = decision.get("message", "the host gave no permission"), True
        block = {"type": "tool_result", "tool_use_id": id, "content": output, "is_error": failed}
        self._send(type="user", message={"role": "user", "content": [block]})
        self._has_used_a_tool = True

    def _after_the_tools(self) -> None:
        self._has_used_a_tool = False
        if not self._over and "PostToolBatch" in self._host.hooks:
            answer = self._ask(subtype="hook_callback", input={"hook_event_name": "PostToolBatch"})
            if answer.get("response", {}).get("continue") is False:
                self.result(result="", terminal_reason="hook_stopped")
                raise Interrupted
            self._take_queued_prompts()

    def _take_queued_prompts(self) -> None:
        texts = [text_in(prompt) for prompt in iter(self._host.take_prompt, None)]
        if scripted := [text for text in texts if SCRIPT_MARK in text]:
            raise Steered(script_in(scripted[-1]))

    def _permission_for(self, call: Fields) -> Fields:
        if self._over:  # what follows the result is the process's own doing, and no turn's
            return {"behavior": "allow"}
        name, id = call["tool_name"], call["tool_use_id"]
        hooks = self._host.hooks.get("PreToolUse", [])
        matching = (h for h in hooks if name in (h.get("matcher") or name).split("|"))
        outputs = [
            self._call_hook(each, call) for hook in matching for each in hook["hookCallbackIds"]
        ]
        reasons = {o.get("permissionDecision"): o.get("permissionDecisionReason") for o in outputs}
        if "deny" in reasons:
            return {"behavior": "deny", "message": reasons["deny"] or "a hook refused it"}
        if "ask" not in reasons:
            return {"behavior": "allow"}
        answer = self._ask(
            subtype="can_use_tool", tool_name=name, input=call["tool_input"], tool_use_id=id
        )
        return dict(answer.get("response", {}))

    def _call_hook(self, callback_id: str, call: Fields) -> Fields:
        given = {"hook_event_name": "PreToolUse", **call}
        answer = self._ask(
            subtype="hook_callback",
            callback_id=callback_id,
            input=given,
            tool_use_id=call["tool_use_id"],
        )
        if "response" not in answer:  # a hook that was not answered has allowed nothing
            return {"permissionDecision": "deny"}
        return dict(answer["response"].get("hookSpecificOutput", {}))

    def _call(self, name: str, given: Any) -> str:
        id = new_id("toolu_")
        block = {"type": "tool_use", "id": id, "name": name, "input": given}
        self._end(self._begin(), block, "tool_use")
        return id

    def _begin(self) -> str:
        if self._has_used_a_tool:
            self._after_the_tools()
        id = new_id("msg_")
        self._stream(type="message_start", message={"id": id, "usage": _TOKENS})
        if self._thought is not None:
            self._host.write(self._delta(type="thinking_delta", thinking=self._thought))
            self._thought = None
        return id

    def _end(self, id: str, block: Fields, reason: str) -> None:
        self._responses += 1
        self._send(type="assistant", message={"id": id, "model": "fake", "content": [block]})
        self._stream(type="message_delta", delta={"stop_reason": reason}, usage=_TOKENS)

    def _delta(self, **delta: Any) -> bytes:
        event = {"type": "content_block_delta", "index": 0, "delta": delta}
        return self._line(type="stream_event", event=event)

    def _stream(self, **event: Any) -> None:
        self._send(type="stream_event", event=event)

    def _send(self, **message: Any) -> None:
        self._host.write(self._line(**message))

    def _line(self, **message: Any) -> bytes:
        ids = {"session_id": self._session, "parent_tool_use_id": None, "uuid": new_id("") * 2}
        return line({**message, **ids})


def write_to_disk(given: Fields) -> tuple[str, bool]:
    path = given["file_path"]
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.write(given["content"])
    except OSError as error:
        return f"cannot write {path}: {error.strerror}", True
    return f"wrote {path}", False


def parse_flags(arguments: list[str]) -> dict[str, str]:
    flags = dict(flag.partition("=")[::2] for flag in arguments if flag.startswith("-"))
    for flag in flags.keys() - _FLAGS:
        die(f"error: unknown option '{flag}'")
    return flags


def first_session(flags: dict[str, str]) -> str:
    resumed = flags.get("--resume")
    if resumed is not None and not resumed.startswith(_SESSION_PREFIX):
        die(f"No conversation found with session ID: {resumed}")
    return new_id(_SESSION_PREFIX) if resumed is None or "--fork-session" in flags else resumed


def _priced(usage: Fields, responses: int) -> Fields:
    return {
        "inputTokens": usage["input_tokens"],
        "outputTokens": usage["output_tokens"],
        "cacheReadInputTokens": usage["cache_read_input_tokens"],
        "costUSD": _RESPONSE_USD * responses,
    }


def main(at_launch: str, default_script: str, *arguments: str) -> None:
    flags = parse_flags(list(arguments))
    host, session = HostPipes(), first_session(flags)
    tools = flags.get("--tools", "Bash,Write").split(",")
    for act, given in json.loads(at_launch):
        getattr(ScriptedTurn(host, session, None, tools), act)(**given)
    threading.Thread(target=host.read, daemon=True).start()
    while (prompt := host.next_prompt()) is not None:
        text = text_in(prompt)
        script = script_in(text) if SCRIPT_MARK in text else json.loads(default_script)
        if text.startswith("/") and not prompt.get("client_composed"):
            session, script = new_id(_SESSION_PREFIX), []
        ScriptedTurn(host, session, prompt.get("uuid"), tools)._play(script)
    os._exit(0)
