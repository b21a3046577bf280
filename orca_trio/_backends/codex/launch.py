"""Codex's own tools, and the parameters of its requests for a run's options."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._values.tools import MAX_OUTPUT_BYTES
from ...adapter import (
    RunOptions,
    Tool,
    ToolKind,
    UnsupportedFeature,
    count,
    dig,
    listed,
    string,
)
from .schema import tool_description

SHELL = "exec_command"
EDIT = "apply_patch"
VIEW = "view_image"
SCRIPT = "exec"
"""Most of OpenAI's models call the other tools from JavaScript, which this one runs."""
TOOL_KINDS: Mapping[str, ToolKind] = {
    SHELL: "shell",
    EDIT: "edit",
    VIEW: "read",
    "read_mcp_resource": "mcp",
    "web_search": "web",
    "spawn_agent": "agent",
    "wait_agent": "agent",
    **dict.fromkeys(("send_input", "resume_agent", "close_agent"), "agent"),
    **dict.fromkeys(("send_message", "followup_task", "interrupt_agent", "list_agents"), "agent"),
    SCRIPT: "other",
    "image_generation": "other",
    "sleep": "other",
}
"""Codex's own tools, by the names that their events have."""

GREETING = {
    "clientInfo": {"name": "orca_trio", "version": "1"},
    "capabilities": {
        "experimentalApi": True,
        "optOutNotificationMethods": [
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

_USUAL_STREAM_SECONDS = 300
_STREAM_SETTING = "stream_idle_timeout_ms"
_LINKED_MENTION = r"(?<=\[\$)(?=[\w:-]+\]\s*\()"


def is_sandboxed(options: RunOptions) -> bool:
    """Whether Codex's sandbox is on. Nothing else could keep a shell read-only."""
    return options.confined or options.access == "read-only"


class StreamWatch(NamedTuple):
    """How long Codex lets a model's stream go without even a ping, which only Codex can see."""

    usual: float
    """By the user's settings."""
    seconds: float
    config: Mapping[str, Any]

    def covers(self, idle: float) -> bool:
        """Whether we have not made it shorter than a turn's `Timeouts.idle`."""
        return self.seconds >= min(self.usual, idle)


def watch_stream(settings: object, idle: float) -> StreamWatch:
    """Bring Codex's limit down to just above `Timeouts.idle`. A built-in provider's is fixed."""
    name = string(dig(settings, "model_provider"))
    provider = dig(settings, "model_providers", name)
    usual = count(dig(provider, _STREAM_SETTING)) / 1000 or _USUAL_STREAM_SECONDS
    if (seconds := idle + 1) >= usual or not dig(provider, "name") or "." in name:
        return StreamWatch(usual, usual, {})
    key = f"model_providers.{name}.{_STREAM_SETTING}"
    return StreamWatch(usual, seconds, {key: int(seconds * 1000)})


def for_thread(
    options: RunOptions,
    settings: object,
    config: Mapping[str, Any],
    instructions: str | None,
) -> tuple[str, dict[str, Any]]:
    """The method that starts, resumes or forks a run's thread, and its parameters."""
    common = {
        "cwd": str(options.cwd),
        "model": options.model,
        "developerInstructions": _after_the_users(settings, instructions),
        # Turns widen this. A thread that began writable would mark the project as trusted in the
        # user's config.toml.
        "sandbox": "read-only",
        "approvalPolicy": "never",
        "config": {**_config(options), **config},
    }
    if options.resume is None:
        tools = [_dynamic_tool(tool) for tool in options.tools]
        return "thread/start", {**common, "dynamicTools": tools, "experimentalRawEvents": True}
    method = "thread/fork" if options.fork else "thread/resume"
    return method, {**common, "threadId": options.resume, "excludeTurns": True}


def for_turn(
    prompt: str, options: RunOptions, profile: str | None, skills: Iterable[str]
) -> dict[str, Any]:
    """The prompt, and the permissions that it runs with. With no `profile`, the last one holds."""
    images = [{"type": "image", "url": image.data_url} for image in options.images]
    return {
        "input": [*images, *plain_text(prompt, skills)],
        **({} if profile is None else {"permissions": profile}),
        "approvalPolicy": "untrusted" if options.approvals else "never",
        "approvalsReviewer": "user",
    }


def plain_text(text: str, skills: Iterable[str]) -> list[dict[str, str]]:
    """Input that Codex passes on as it is.

    Codex inlines any of its `skills` that a text names as `$name` or links to. It looks at each
    part by itself, so the text is cut in two after such a `$`, and loses no character.
    """
    mentions = [rf"(?<=\$)(?={re.escape(name)}(?![\w-]))" for name in skills if name]
    parts = re.split("|".join([_LINKED_MENTION, *mentions]), text) if "$" in text else [text]
    return [{"type": "text", "text": part} for part in parts]


def for_developer_message(thread_id: str, text: str) -> dict[str, Any]:
    """What `thread/inject_items` takes to tell the model something without starting a turn."""
    content = [{"type": "input_text", "text": text}]
    message = {"type": "message", "role": "developer", "content": content}
    return {"threadId": thread_id, "items": [message]}


def refuse_tools_if_proxied(environ: Mapping[str, str]) -> None:
    """Raise if Codex would send its calls, and their secret, to a proxy."""
    from ..._wire.http import LOOPBACK  # it loads h11, which few runs need

    variables = {name.lower(): value for name, value in environ.items() if value}
    exempt = {host.strip() for host in variables.get("no_proxy", "").split(",")}
    if variables.keys() & {"http_proxy", "all_proxy"} and not exempt & {LOOPBACK, "*"}:
        reason = f"to add tools to a Codex session behind a proxy, put {LOOPBACK} in NO_PROXY"
        raise UnsupportedFeature("tools", reason)


def default_choice(models: list[Any], settings: object, chosen: str | None) -> dict[str, Any]:
    """The `model` and `effort` that a new thread would have, given the model that a run chose."""
    usual = next((dig(each, "model") for each in models if dig(each, "isDefault")), None)
    model = chosen or dig(settings, "model") or usual
    effort = dig(_described(models, model), "defaultReasoningEffort")
    return {"model": model, "effort": dig(settings, "model_reasoning_effort") or effort}


def require_capable(models: list[Any], name: str, options: RunOptions) -> None:
    """Refuse what a model lacks. Of one that Codex does not list, only its provider can judge."""
    model = _described(models, name)
    offered = listed(dig(model, "supportedReasoningEfforts"))
    levels = [string(dig(level, "reasoningEffort")) for level in offered]
    if levels and options.effort not in (None, *levels):
        reason = f"{name} has these levels: {', '.join(levels)}; {options.effort!r} is not one"
        raise UnsupportedFeature("effort", reason)
    if options.images and not takes_images(models, name):
        raise UnsupportedFeature("images", f"Codex lists {name} as a model that takes none")


def takes_images(models: list[Any], name: str) -> bool:
    """False only for a model that Codex lists as one that takes none."""
    inputs = listed(dig(_described(models, name), "inputModalities"))
    return not inputs or "image" in inputs


def _described(models: list[Any], name: object) -> object:
    return next((each for each in models if dig(each, "model") == name), None)


def _after_the_users(settings: object, instructions: str | None) -> str | None:
    configured = string(dig(settings, "developer_instructions"))
    return f"{configured}\n\n{instructions}" if configured and instructions else instructions


def _config(options: RunOptions) -> dict[str, Any]:
    config: dict[str, Any] = {"thread_unload_delay_secs": 0}  # else it stays locked for a minute
    offline = options.confined and options.sandbox and options.sandbox.network is False
    # The provider runs a search by itself, so no handler could be asked about one.
    if offline or options.access == "read-only" or options.approvals:
        config["web_search"] = "disabled"
    if is_sandboxed(options) and options.approvals:
        # Only a direct call can be checked for a request to leave the sandbox: a script can
        # compute its arguments.
        config["features.code_mode.direct_only_tool_namespaces"] = ["functions"]
    if options.approvals:  # else commands could be typed into a shell that was approved once
        config["features.unified_exec_tty"] = False
    if options.tools:  # else it cuts their results; it takes four bytes for a token
        config["tool_output_token_limit"] = MAX_OUTPUT_BYTES // 4
    if options.questions:
        config["features.default_mode_request_user_input"] = True
        config["suppress_unstable_features_warning"] = True
    return config


def _dynamic_tool(tool: Tool) -> dict[str, Any]:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool_description(tool),
        "inputSchema": tool.input_schema,
    }
