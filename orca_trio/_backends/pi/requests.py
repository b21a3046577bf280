"""Answers the extension's requests: the gate before each call, questions and Python tools."""

from __future__ import annotations

from typing import Any, TypeAlias

from ..._tasks import in_thread
from ..._wire.decoding import MessageDecoder, encode_message
from ..._wire.mcp import image_blocks
from ...adapter import (
    ApprovalRequest,
    Bounds,
    Deny,
    Feed,
    Question,
    ToolOutput,
    judge,
    listed,
    text_of,
)
from .launch import QUESTION_TOOL
from .paths import absolute_path, existing_spelling

Decision: TypeAlias = tuple[bool, str] | ToolOutput
"""Whether a request is granted, with the answer or the reason why not; or a tool's output."""

REFUSAL: Decision = False, "no conversation is running"

_NOT_TEXT = "Pi cannot name a file whose path is not UTF-8"
_decoder = MessageDecoder()


def unpack(text: object) -> dict[str, Any] | None:
    """The JSON object that the extension put in a field meant for text."""
    decoded = _decoder.decode(text.encode(errors="replace")) if isinstance(text, str) else None
    return decoded if isinstance(decoded, dict) else None


def pack(decision: Decision) -> str:
    """A decision, as the text that the extension reads."""
    if isinstance(decision, ToolOutput):
        fields = {"ok": not decision.is_error, "text": decision.text}
        return encode_message({**fields, "images": image_blocks(decision.images)}).decode()
    ok, text = decision
    return encode_message({"ok": ok, "text": text}).decode()


async def decide(request: dict[str, Any], bounds: Bounds, feed: Feed[Any]) -> Decision:
    """Answer one request of the extension."""
    turn = feed.turn
    if request.get("action") == "request":  # the translator has failed a turn that is at its cap
        return feed.live, ""
    name, input = request.get("name"), request.get("input")
    if not isinstance(name, str) or not isinstance(input, dict):
        return False, "the request could not be read"
    if request.get("action") == "approve":
        call_id, server = (text_of(request.get(key)) or None for key in ("id", "server"))
        return await _judge_call(feed, bounds, name, input, call_id, server)
    if request.get("action") == "include":
        return await _judge_instructions(feed, bounds, text_of(input.get("path")))
    if name == QUESTION_TOOL:
        options = map(text_of, listed(input.get("options")))
        said = await turn.ask(Question(text_of(input.get("question")), options))
        return (False, "there is nobody to ask") if said is None else (True, said)
    output = await turn.call_tool(name, input)
    return output.without_images() if request.get("takesImages") is False else output


async def _judge_call(
    feed: Feed[Any],
    bounds: Bounds,
    name: str,
    input: dict[str, Any],
    call_id: str | None,
    server: str | None,
) -> tuple[bool, str]:
    """If the call may run, the text is the path that the tool has to use, if it takes one."""
    path = ""
    if paths := feed.translator.describe(name, input).paths:
        path = written = absolute_path(paths[0], bounds.cwd)
        if path.encode(errors="replace").decode() != path:  # Pi would use some other folder
            return False, feed.turn.refuse(ApprovalRequest(name, input), _NOT_TEXT).reason
        if name != "write" and (path := await in_thread(existing_spelling, written)) != written:
            input = {**input, "path": path}
    decision = await judge(feed, bounds, name, input, call_id, searches=name != "ls", server=server)
    return (False, decision.reason) if isinstance(decision, Deny) else (True, path)


async def _judge_instructions(feed: Feed[Any], bounds: Bounds, path: str) -> tuple[bool, str]:
    """Whether a file of instructions, which is a link, may go into the system prompt."""
    if reason := await in_thread(bounds.refusal, "read", [path]):
        feed.notice(f"a file of instructions was left out: {reason}")
    return reason is None, ""
