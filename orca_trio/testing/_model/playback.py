"""Acts out one step on a client's connection."""

from __future__ import annotations

import secrets
from typing import Any, Protocol

import trio

from ..._wire.http import Client
from .._steps import Cut, HttpError, Say, Stall
from . import messages_api, responses_api
from .reply import USAGE, Call, Frames, Reply
from .request import ModelRequest
from .scripts import Beat, Scripts
from .tool_calls import ToolStep, content_for, wait_for_subagent

_BATCH_BYTES = 1 << 16


class _Api(Protocol):
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def whole(self, reply: Reply) -> dict[str, Any]: ...
    def frames(self, reply: Reply) -> Frames: ...


async def respond(request: ModelRequest, scripts: Scripts, client: Client) -> None:
    if request.path.endswith("/count_tokens"):
        await client.send_json(200, {"input_tokens": USAGE.input})
    elif (waiting := wait_for_subagent(request)) is not None:
        await _send(_reply(request, waiting), request, client)
    else:
        await _play(scripts.next_beat(request), request, client)


async def _play(beat: Beat, request: ModelRequest, client: Client) -> None:
    step = beat.step
    if isinstance(step, HttpError):
        await _refuse(step, request, client)
    elif isinstance(step, Stall | Cut):
        await _break_off(step, _reply(request, Say(step.text), beat.thoughts), request, client)
    else:
        assert isinstance(step, Say | ToolStep), "a script folds each Think into the next beat"
        content = step if isinstance(step, Say) else content_for(step, request)
        await _send(_reply(request, content, beat.thoughts), request, client)


def _api(request: ModelRequest) -> _Api:
    if request.path.endswith("/responses"):
        return responses_api
    return messages_api


def _reply(request: ModelRequest, content: Say | Call, thoughts: tuple[str, ...] = ()) -> Reply:
    return Reply(secrets.token_hex(8), request.model, thoughts, content)


async def _refuse(step: HttpError, request: ModelRequest, client: Client) -> None:
    headers = {} if step.retry_after is None else {"retry-after": f"{step.retry_after:g}"}
    body = _api(request).error(step.status, f"scripted {step.status}")
    await client.send_json(step.status, body, headers)


async def _break_off(
    step: Stall | Cut, reply: Reply, request: ModelRequest, client: Client
) -> None:
    if request.body.get("stream"):
        frames = _api(request).frames(reply)
        await client.start_events(frames.opening + (frames.delta if step.text else b""))
        if isinstance(step, Cut) and step.cleanly:
            await client.end_events()
    if isinstance(step, Stall):
        await client.wait_until_gone()


async def _send(reply: Reply, request: ModelRequest, client: Client) -> None:
    if not request.body.get("stream"):
        await client.send_json(200, _api(request).whole(reply))
        return
    frames = _api(request).frames(reply)
    await client.start_events(frames.opening + frames.delta)
    if isinstance(reply.content, Say):
        await _repeat(frames.delta, reply.content.repeat - 1, reply.content.gap, client)
    await client.end_events(frames.closing)


async def _repeat(delta: bytes, times: int, gap: float, client: Client) -> None:
    batch = 1 if gap else max(1, _BATCH_BYTES // len(delta))
    for sent in range(0, times, batch):
        await trio.sleep(gap)
        await client.send_events(delta * min(batch, times - sent))
