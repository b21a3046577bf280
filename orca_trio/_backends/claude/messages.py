"""The lines that Claude writes, and the hooks through which it calls us.

Only the path of a streamed token is typed. The rest is `Any`, so that one odd field cannot make a
whole message, which may be the result, unreadable.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import msgspec

AskClaude: TypeAlias = Callable[[dict[str, Any]], Awaitable[Any]]
"""Sends a control request, and gives its response."""

TURN = "orca_turn"
"""Our own message to the translator: the prompt has been sent, under `user_message_uuid`."""
REFUSED = "orca_refused"
"""Our own too: we have refused the call whose id is in `request_id`, and have listed that."""

BEFORE_A_TOOL = "PreToolUse"
BEFORE_A_SKILLS_COMMAND = "PreSkillShellCommand"
BEFORE_A_SUBAGENT = "SubagentStart"
AFTER_THE_TOOLS = "PostToolBatch"
AFTER_THE_ANSWER = "Stop"
INSTEAD_OF_A_WORKTREE = "WorktreeCreate"


class _StreamDelta(msgspec.Struct, gc=False, omit_defaults=True):
    text: str | None = None
    thinking: str | None = None
    stop_reason: Any = None


class ClaudeStreamEvent(msgspec.Struct, gc=False, omit_defaults=True):
    type: Any = None
    delta: _StreamDelta | None = None
    message: Any = None
    usage: Any = None
    content_block: Any = None


class ClaudeMessage(msgspec.Struct, gc=False, omit_defaults=True):
    """The fields that we read, from every kind of line. Any of them may be missing or odd."""

    # These four are in the order of a token's line, in which msgspec finds them soonest.
    type: Any = None
    event: ClaudeStreamEvent | None = None
    session_id: Any = None
    parent_tool_use_id: str | None = None
    subtype: Any = None
    message: Any = None
    state: Any = None
    command_uuid: Any = None
    agent_id: Any = None
    task_id: Any = None
    is_synthetic: Any = msgspec.field(default=None, name="isSynthetic")
    tool_result_meta: Any = None
    # Warnings.
    mcp_servers: Any = None
    content: Any = None
    level: Any = None
    rate_limit_info: Any = None
    # Control messages.
    request_id: Any = None
    request: Any = None
    response: Any = None
    # Retries.
    error: Any = None
    error_status: Any = None
    attempt: Any = None
    retry_delay_ms: Any = None
    subagent_retry: Any = None
    # Results.
    user_message_uuid: Any = None
    is_error: Any = None
    result: Any = None
    errors: Any = None
    api_error_status: Any = None
    stop_reason: Any = None
    terminal_reason: Any = None
    prompt_ending: Any = None
    startup_failure_reason: Any = None
    structured_output: Any = None
    permission_denials: Any = None
    usage: Any = None
    model_usage_since_last_result: Any = None
