"""Acts out one step on a client's connection, in the terms of the CLI that asked."""

from __future__ import annotations

import json
import math
import re
import secrets
from functools import partial
from typing import Any, Protocol, assert_never

import attrs
import trio

from ..._wire.http import Client
from .._steps import (
    Answer,
    Ask,
    CallTool,
    Cut,
    Delegate,
    HttpError,
    ProviderError,
    ProviderReason,
    Say,
    Shell,
    Stall,
    Step,
    ThinkSilently,
    Thought,
    ToolStep,
    UsageLimit,
    WriteFile,
    think_silently,
)
from . import messages_api, responses_api
from .reply import USAGE, Frames, ModelCall, ModelReply, Rejection
from .request import ModelRequest, ModelTurn, OfferedTool, items_of, offered_tools, read_history
from .scripts import UNSCRIPTED_CALL, ModelScripts, PlannedStep

# Each CLI's name for a tool. It is tried even when not on offer, as a disobedient model might.
_SHELL = {"claude": "Bash", "codex": "exec_command", "opencode": "bash", "pi": "bash"}
_WRITE = {"claude": "Write", "codex": "apply_patch", "opencode": "write", "pi": "write"}
_DELEGATE = {"claude": "Agent", "codex": "spawn_agent", "opencode": "task", "pi": "subagent"}
_ASK = {
    "claude": "AskUserQuestion",
    "codex": "request_user_input",
    "opencode": "question",
    "pi": "ask_user",
}
_PATH_PARAMETER = {"claude": "file_path", "opencode": "filePath"}
_SPAWN_CALL = "call_spawn_"
_AGENT_ID = re.compile(r'"agent_id":\s*"([^"]+)"')

_BATCH_BYTES = 1 << 16
_PING_SECONDS = 1


def content_for(step: ToolStep, request: ModelRequest) -> Say | ModelCall:
    match step:
        case Shell():
            return _shell(step, _choose(request, _SHELL, "shell_command"))
        case WriteFile():
            return _write(step, _choose(request, _WRITE), _cli(request))
        case CallTool():
            return _call(_resolve(step.name, request), dict(step.input))
        case Answer():
            return _answer(step, request)
        case Delegate():
            return _delegate(step, _choose(request, _DELEGATE, "Task"))
        case Ask():
            return _ask(step, _choose(request, _ASK))
        case _:
            assert_never(step)


def wait_for_subagent(request: ModelRequest) -> ModelCall | None:
    """The second half of a `Delegate` on Codex, whose turn would end without its subagent."""
    history = read_history(request.body)
    last = history[-1] if history else None
    if not isinstance(last, ModelTurn) or not "".join(last.call_ids).startswith(_SPAWN_CALL):
        return None
    results = [item for item in items_of(request.body) if item.get("call_id") in last.call_ids]
    if not (spawned := _AGENT_ID.search(str(results[-1].get("output")) if results else "")):
        return None
    arguments = {"targets": [spawned[1]], "timeout_ms": 600_000}
    return _call(_resolve("wait_agent", request), arguments, UNSCRIPTED_CALL)


def _cli(request: ModelRequest) -> str:
    if request.path.endswith("/responses"):
        return "codex"
    agent = request.headers.get("user-agent", "").lower()
    return next((cli for cli in ("claude", "opencode") if cli in agent), "pi")


def _choose(request: ModelRequest, names: dict[str, str], *older_names: str) -> OfferedTool:
    usual = names[_cli(request)]
    offered = {tool.name: tool for tool in offered_tools(request)}
    candidates = (usual, *names.values(), *older_names)
    return next((offered[name] for name in candidates if name in offered), OfferedTool(usual))


def _resolve(name: str, request: ModelRequest) -> OfferedTool:
    tools = offered_tools(request)
    exact = [tool for tool in tools if name in (tool.name, f"{tool.namespace}__{tool.name}")]
    prefixed = [tool for tool in tools if tool.name.endswith((f"_{name}", f".{name}"))]
    # The shortest, so that `add` finds `orca_add` and not `orca_bulk_add`.
    return min(exact or prefixed, key=lambda tool: len(tool.name), default=OfferedTool(name))


def _call(tool: OfferedTool, arguments: Any, id_prefix: str = "call_") -> ModelCall:
    return ModelCall(tool.name, arguments, tool.namespace, id_prefix)


def _shell(step: Shell, tool: OfferedTool) -> ModelCall:
    if tool.name == "exec_command":  # would hand back a running command after ten seconds
        return _call(tool, {"cmd": step.command, "yield_time_ms": 30_000})
    described = {"description": "Run a command"} if "description" in tool.parameters else {}
    return _call(tool, {"command": step.command, **described})


def _write(step: WriteFile, tool: OfferedTool, cli: str) -> ModelCall:
    if tool.name == "apply_patch":
        patch = _patch(step)
        return _call(tool, {tool.parameters[0]: patch} if tool.parameters else patch)
    declared = (name for name in tool.parameters if "path" in name.lower())
    path_parameter = next(declared, _PATH_PARAMETER.get(cli, "path"))
    return _call(tool, {path_parameter: step.path, "content": step.content})


def _patch(step: WriteFile) -> str:
    lines = step.content.removesuffix("\n").split("\n") if step.content else []
    added = "".join(f"+{line}\n" for line in lines)
    return f"*** Begin Patch\n*** Add File: {step.path}\n{added}*** End Patch\n"


def _answer(step: Answer, request: ModelRequest) -> Say | ModelCall:
    for tool in offered_tools(request):
        if tool.name.lower().replace("_", "").endswith("structuredoutput"):
            return _call(tool, step.value)
    return Say(json.dumps(step.value))


def _delegate(step: Delegate, tool: OfferedTool) -> ModelCall:
    if tool.name == "spawn_agent":
        return _call(tool, {"message": step.prompt}, _SPAWN_CALL)
    kind = "general" if tool.name == "task" else "general-purpose"
    return _call(tool, {"description": "Subtask", "prompt": step.prompt, "subagent_type": kind})


def _ask(step: Ask, tool: OfferedTool) -> ModelCall:
    if tool.name == "ask_user":
        return _call(tool, {"question": step.question, "options": list(step.options)})
    options = [{"label": label, "description": label} for label in step.options]
    question: dict[str, Any] = {"question": step.question, "header": "Question", "options": options}
    if tool.name == "AskUserQuestion":
        question["multiSelect"] = False
    elif tool.name == "request_user_input":
        question["id"] = "question"
    return _call(tool, {"questions": [question]})


class _ModelApi(Protocol):
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def usage_limit(self, limit: UsageLimit, request: ModelRequest) -> Rejection: ...
    def rejection(self, reason: ProviderReason, request: ModelRequest) -> Rejection | None:
        """None if the API tells of this failure inside a response, as `ModelReply.failure`."""

    def whole(self, reply: ModelReply) -> dict[str, Any]: ...
    def frames(self, reply: ModelReply) -> Frames: ...


async def respond(request: ModelRequest, scripts: ModelScripts, client: Client) -> None:
    if request.path.endswith("/count_tokens"):
        await client.send_json(200, {"input_tokens": USAGE.input})
    elif (waiting := wait_for_subagent(request)) is not None:
        await _send(_reply(request, waiting), request, client)
    else:
        await _play(scripts.next_step(request), request, client)


async def _play(planned: PlannedStep, request: ModelRequest, client: Client) -> None:
    step = planned.step
    if (rejection := _rejection(step, request)) is not None:
        await client.send_json(rejection.status, rejection.body, rejection.headers)
    elif isinstance(step, ProviderError):
        await _send(attrs.evolve(_reply(request, Say("")), failure=step.reason), request, client)
    elif isinstance(step, Stall | Cut):
        await _break_off(step, _reply(request, Say(step.text), planned.thoughts), request, client)
    else:
        assert isinstance(step, Say | ToolStep), "a script folds each Think into the next planned"
        content = step if isinstance(step, Say) else content_for(step, request)
        await _send(_reply(request, content, planned.thoughts), request, client)


def _api(request: ModelRequest) -> _ModelApi:
    if request.path.endswith("/responses"):
        return responses_api
    return messages_api


def _reply(
    request: ModelRequest, content: Say | ModelCall, thoughts: tuple[Thought, ...] = ()
) -> ModelReply:
    return ModelReply(secrets.token_hex(8), request.model, thoughts, content)


def _rejection(step: Step, request: ModelRequest) -> Rejection | None:
    api = _api(request)
    match step:
        case HttpError(status, retry_after=wait):
            headers = {} if wait is None else {"retry-after": f"{wait:g}"}
            return Rejection(status, api.error(status, f"scripted {status}"), headers)
        case UsageLimit():
            return api.usage_limit(step, request)
        case ProviderError(reason):
            return api.rejection(reason, request)
    return None


async def _break_off(
    step: Stall | Cut, reply: ModelReply, request: ModelRequest, client: Client
) -> None:
    if request.body.get("stream"):
        frames = _api(request).frames(reply)
        await _open_stream(frames, frames.delta if step.text else b"", client)
        if isinstance(step, Cut) and step.cleanly:
            await client.end_events()
    if isinstance(step, Stall):
        await client.wait_until_gone()


async def _send(reply: ModelReply, request: ModelRequest, client: Client) -> None:
    if not request.body.get("stream"):
        for thought in reply.thoughts:
            if isinstance(thought, ThinkSilently):
                await think_silently(thought, trio.lowlevel.checkpoint, math.inf)
        await client.send_json(200, _api(request).whole(reply))
        return
    frames = _api(request).frames(reply)
    await _open_stream(frames, frames.delta, client)
    if isinstance(reply.content, Say) and reply.content.repeat > 1:
        await _repeat(frames.delta, reply.content.repeat - 1, reply.content.gap, client)
    await client.end_events(frames.closing)


async def _open_stream(frames: Frames, first_delta: bytes, client: Client) -> None:
    """Send the opening and the first delta, in as few writes as its silences allow."""
    send, unsent = client.start_events, b""
    for part in frames.opening:
        if isinstance(part, bytes):
            unsent += part
        else:
            await send(unsent)
            send, unsent = client.send_events, b""
            await think_silently(part, partial(send, frames.ping), _PING_SECONDS)
    await send(unsent + first_delta)


async def _repeat(delta: bytes, times: int, gap: float, client: Client) -> None:
    batch = 1 if gap else max(1, _BATCH_BYTES // len(delta))
    for sent in range(0, times, batch):
        await trio.sleep(gap)
        await client.send_events(delta * min(batch, times - sent))
