"""The fields of Claude's output that we read.

Only the path of a streamed token is typed. The rest is `Any`, so that one odd field cannot make a
whole message, which may be the result, unreadable.
"""

from __future__ import annotations

from typing import Any

import msgspec

TURN = "orca_turn"
"""Our own message to the translator: the prompt has been sent, under `user_message_uuid`."""


class Delta(msgspec.Struct, gc=False, omit_defaults=True):
    text: str | None = None
    thinking: str | None = None
    stop_reason: Any = None


class StreamEvent(msgspec.Struct, gc=False, omit_defaults=True):
    type: Any = None
    delta: Delta | None = None
    message: Any = None
    usage: Any = None


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    type: Any = None
    event: StreamEvent | None = None
    parent_tool_use_id: str | None = None
    subtype: Any = None
    session_id: Any = None
    message: Any = None
    state: Any = None
    # Control messages.
    request_id: Any = None
    request: Any = None
    response: Any = None
    # Retries.
    error: Any = None
    error_status: Any = None
    retry_delay_ms: Any = None
    # Results.
    user_message_uuid: Any = None
    is_error: Any = None
    result: Any = None
    errors: Any = None
    api_error_status: Any = None
    stop_reason: Any = None
    structured_output: Any = None
    permission_denials: Any = None
    usage: Any = None
    model_usage_since_last_result: Any = None
