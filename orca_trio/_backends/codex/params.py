"""From a run's options to the parameters of Codex's requests."""

from __future__ import annotations

from typing import Any

from ..._conversation.options import RunOptions
from ..._values.tools import Tool

GREETING = {
    "clientInfo": {"name": "orca_trio", "version": "1"},
    "capabilities": {
        "experimentalApi": True,
        "optOutNotificationMethods": [
            "account/rateLimits/updated",
            "item/commandExecution/outputDelta",
            "rawResponse/completed",
            "thread/readState/changed",
            "thread/settings/updated",
            "thread/started",
            "thread/status/changed",
            "turn/diff/updated",
        ],
    },
}

_BUILT_IN_PROFILES = {
    "read-only": ":read-only",
    "write": ":workspace",
    "full": ":danger-full-access",
}
# Codex leaves its sandbox for a command that a rule allows, and to repeat an approved command that
# the sandbox blocked. It does neither under a profile that hides a path, even one that is unused.
_SEALED_PROFILE = "orca_trio_sealed"
_HIDDEN_PATH = "/orca-trio-keeps-the-sandbox-on"


def for_thread(options: RunOptions, instructions: str | None) -> tuple[str, dict[str, Any]]:
    """The method that starts, resumes or forks a run's thread, and its parameters."""
    common = {
        "cwd": str(options.cwd),
        "model": options.model,
        "developerInstructions": instructions,
        # Turns widen this. A thread that began writable would mark the project as trusted in the
        # user's config.toml.
        "sandbox": "read-only",
        "approvalPolicy": "never",
        "config": _config(options),
    }
    if options.resume is None:
        tools = [_dynamic_tool(tool) for tool in options.tools]
        return "thread/start", {**common, "dynamicTools": tools, "experimentalRawEvents": True}
    method = "thread/fork" if options.fork else "thread/resume"
    return method, {**common, "threadId": options.resume, "excludeTurns": True}


def for_turn(prompt: str, options: RunOptions) -> dict[str, Any]:
    """The prompt, and the permissions that it runs with."""
    images = [{"type": "image", "url": image.data_url} for image in options.images]
    sealed = options.access == "read-only" or (options.access == "write" and options.approvals)
    return {
        "input": [*images, {"type": "text", "text": prompt}],
        "permissions": _SEALED_PROFILE if sealed else _BUILT_IN_PROFILES[options.access],
        "approvalPolicy": "untrusted" if options.approvals else "never",
        "approvalsReviewer": "user",
    }


def for_developer_message(thread_id: str, text: str) -> dict[str, Any]:
    """What `thread/inject_items` takes to tell the model something without starting a turn."""
    content = [{"type": "input_text", "text": text}]
    message = {"type": "message", "role": "developer", "content": content}
    return {"threadId": thread_id, "items": [message]}


def _config(options: RunOptions) -> dict[str, Any]:
    config: dict[str, Any] = {"thread_unload_delay_secs": 0}  # else it stays locked for a minute
    if options.access != "full":
        config[f"permissions.{_SEALED_PROFILE}"] = {
            "extends": _BUILT_IN_PROFILES[options.access],
            "filesystem": {_HIDDEN_PATH: "deny"},
        }
    if options.questions:
        config["features.default_mode_request_user_input"] = True
        config["suppress_unstable_features_warning"] = True
    return config


def _dynamic_tool(tool: Tool) -> dict[str, Any]:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.input_schema,
    }
