"""Acts out one step on a client's connection, in the API that the client speaks."""

from __future__ import annotations

import math
import secrets
from functools import partial
from typing import Any, Protocol

import attrs
import trio

from ..._wire.http import Client
from .._steps import (
    Cut,
    HttpError,
    ProviderError,
    ProviderReason,
    Say,
    Stall,
    Step,
    ThinkSilently,
    Thought,
    ToolStep,
    UsageLimit,
    think_silently,
)
from . import chat_api, gemini_api, messages_api, responses_api
from .reply import USAGE, Frames, ModelCall, ModelReply, Rejection
from .request import (
    ApiName,
    ModelRequest,
    api_of,
    counts_tokens,
    wants_stream,
)
from .scripts import UNSCRIPTED_CALL, ModelScripts
from .tool_calls import content_for, wait_for_subagent

_BATCH_BYTES = 1 << 16
_PING_SECONDS = 1


class _ModelApi(Protocol):
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def usage_limit(self, limit: UsageLimit, request: ModelRequest) -> Rejection: ...
    def rejection(self, reason: ProviderReason, request: ModelRequest) -> Rejection | None:
        """None if the API tells of this failure inside a response, as `ModelReply.failure`."""

    def whole(self, reply: ModelReply) -> dict[str, Any]: ...
    def frames(self, reply: ModelReply) -> Frames: ...


_APIS: dict[ApiName, _ModelApi] = {
    "messages": messages_api,
    "responses": responses_api,
    "chat": chat_api,
    "gemini": gemini_api,
}


@attrs.frozen
class Responder:
    """The answering of one request."""

    _request: ModelRequest
    _client: Client
    _repeat_call_ids: bool

    @property
    def _api(self) -> _ModelApi:
        return _APIS[api_of(self._request)]

    async def respond(self, scripts: ModelScripts) -> None:
        if counts_tokens(self._request):
            field = "totalTokens" if api_of(self._request) == "gemini" else "input_tokens"
            await self._client.send_json(200, {field: USAGE.input})
        elif (waiting := wait_for_subagent(self._request)) is not None:
            await self._send(self._reply(waiting))
        else:
            planned = scripts.next_step(self._request)
            await self._play(planned.step, planned.thoughts)

    async def _play(self, step: Step, thoughts: tuple[Thought, ...]) -> None:
        if (rejection := self._rejection(step)) is not None:
            await self._client.send_json(rejection.status, rejection.body, rejection.headers)
        elif isinstance(step, ProviderError):
            await self._send(attrs.evolve(self._reply(Say("")), failure=step.reason))
        elif isinstance(step, Stall | Cut):
            await self._break_off(step, self._reply(Say(step.text), thoughts))
        else:
            assert isinstance(step, Say | ToolStep), "a script folds thoughts into the next step"
            content = step if isinstance(step, Say) else content_for(step, self._request)
            if isinstance(content, ModelCall) and content.id_prefix == UNSCRIPTED_CALL:
                thoughts = ()  # the step is still to come, and they belong to its response
            await self._send(self._reply(content, thoughts))

    def _reply(self, content: Say | ModelCall, thoughts: tuple[Thought, ...] = ()) -> ModelReply:
        reply_id = secrets.token_hex(8)
        call_id = "0" if self._repeat_call_ids else reply_id
        return ModelReply(reply_id, call_id, self._request.model, thoughts, content)

    def _rejection(self, step: Step) -> Rejection | None:
        match step:
            case HttpError(status, retry_after=wait):
                headers = {} if wait is None else {"retry-after": f"{wait:g}"}
                return Rejection(status, self._api.error(status, f"scripted {status}"), headers)
            case UsageLimit():
                return self._api.usage_limit(step, self._request)
            case ProviderError(reason):
                return self._api.rejection(reason, self._request)
        return None

    async def _break_off(self, step: Stall | Cut, reply: ModelReply) -> None:
        if wants_stream(self._request):
            frames = self._api.frames(reply)
            await _open_stream(frames, frames.delta if step.text else b"", self._client)
            if isinstance(step, Cut) and step.cleanly:
                await self._client.end_events()
        if isinstance(step, Stall):
            await self._client.wait_until_gone()

    async def _send(self, reply: ModelReply) -> None:
        if not wants_stream(self._request):
            for thought in reply.thoughts:
                if isinstance(thought, ThinkSilently):
                    await think_silently(thought, trio.lowlevel.checkpoint, math.inf)
            await self._client.send_json(200, self._api.whole(reply))
            return
        frames = self._api.frames(reply)
        await _open_stream(frames, frames.delta, self._client)
        if isinstance(reply.content, Say) and reply.content.repeat > 1:
            await _repeat(frames.delta, reply.content.repeat - 1, reply.content.gap, self._client)
        await self._client.end_events(frames.closing)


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
