"""The shape of what Pi writes to stdout."""

from __future__ import annotations

from typing import Any

import msgspec

TURN = "orca_turn"
"""The type of the one message that is ours: it tells a translator what Pi's events leave out."""


class Message(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """The fields that we read, from every kind of record. Any of them may be missing or odd.

    Most of each delta's line is a usage report; a dict would spend its time building that.
    """

    type: Any = None
    assistant_message_event: Any = None
    message: Any = None
    aborted: Any = None
    will_retry: Any = None
    error_message: Any = None
    # Tool calls
    tool_call_id: Any = None
    tool_name: Any = None
    args: Any = None
    result: Any = None
    is_error: Any = None
    # Responses
    id: Any = None
    command: Any = None
    success: Any = None
    data: Any = None
    error: Any = None
    # Extensions
    event: Any = None
    method: Any = None
    title: Any = None
    placeholder: Any = None
    status_key: Any = None
    status_text: Any = None
