"""Codex's own tools, and the parameters of its requests for a run's options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._wire.mcp import SERVER_NAME
from ...adapter import RunOptions, Tool, ToolKind, UnsupportedFeature, dig, listed, mapping, string

SHELL = "exec_command"
EDIT = "apply_patch"
SCRIPT = "exec"
"""Most of OpenAI's models call the other tools from JavaScript, which this one runs."""
TOOL_KINDS: Mapping[str, ToolKind] = {
    SHELL: "shell",
    EDIT: "edit",
    "view_image": "read",
    "web_search": "web",
    "spawn_agent": "agent",
    "wait_agent": "agent",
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
_POLICY = "shell_environment_policy"
_A_YEAR_IN_SECONDS = 365 * 24 * 3600


def needs_settings(options: RunOptions) -> bool:
    """Whether `for_thread` has a use for the user's configuration, which costs a request."""
    return options.system_prompt is not None or options.access == "read-only"


def filters_environment(settings: object) -> bool:
    """Whether the user's policy gives commands only the variables that it lists."""
    filters = mapping(dig(settings, _POLICY, "filters"))
    return bool(dig(settings, _POLICY, "include_only")) or "include" in filters.values()


def for_thread(
    options: RunOptions, settings: object, tool_server: object, marks: Mapping[str, str]
) -> tuple[str, dict[str, Any]]:
    """The method that starts, resumes or forks a run's thread, and its parameters."""
    common = {
        "cwd": str(options.cwd),
        "model": options.model,
        "developerInstructions": _instructions(options, settings),
        # Turns widen this. A thread that began writable would mark the project as trusted in the
        # user's config.toml.
        "sandbox": "read-only",
        "approvalPolicy": "never",
        "config": {
            **_config(options),
            **_mcp_config(options, settings, tool_server),
            **_marking_config(settings, marks),
        },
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


def for_tool_server(url: str, headers: Mapping[str, str]) -> dict[str, Any]:
    """Codex's settings for an MCP server of Python tools."""
    return {
        "url": url,
        "http_headers": headers,
        "required": True,
        "default_tools_approval_mode": "approve",
        "tool_timeout_sec": _A_YEAR_IN_SECONDS,  # the run's own timeouts bound a call
    }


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
    inputs = listed(dig(model, "inputModalities"))
    offered = listed(dig(model, "supportedReasoningEfforts"))
    levels = [string(dig(level, "reasoningEffort")) for level in offered]
    if levels and options.effort not in (None, *levels):
        reason = f"{name} has these levels: {', '.join(levels)}; {options.effort!r} is not one"
        raise UnsupportedFeature("effort", reason)
    if inputs and options.images and "image" not in inputs:
        raise UnsupportedFeature("images", f"Codex lists {name} as a model that takes none")


def _described(models: list[Any], name: object) -> object:
    return next((each for each in models if dig(each, "model") == name), None)


def _instructions(options: RunOptions, settings: object) -> str | None:
    configured = string(dig(settings, "developer_instructions"))
    if configured and options.system_prompt is not None:
        return f"{configured}\n\n{options.system_prompt}"
    return options.system_prompt


def _config(options: RunOptions) -> dict[str, Any]:
    config: dict[str, Any] = {"thread_unload_delay_secs": 0}  # else it stays locked for a minute
    if options.access != "full":
        config[f"permissions.{_SEALED_PROFILE}"] = {
            "extends": _BUILT_IN_PROFILES[options.access],
            "filesystem": {_HIDDEN_PATH: "deny"},
        }
    if options.access != "full" and options.approvals:
        # Only a direct call can be checked for a request to leave the sandbox: a script can
        # compute its arguments.
        config["features.code_mode.direct_only_tool_namespaces"] = ["functions"]
    if options.approvals:  # else commands could be typed into a shell that was approved once
        config["features.unified_exec_tty"] = False
    if options.questions:
        config["features.default_mode_request_user_input"] = True
        config["suppress_unstable_features_warning"] = True
    return config


def _marking_config(settings: object, marks: Mapping[str, str]) -> dict[str, Any]:
    """Dotted keys add to the user's own policy, where a table would replace it."""
    config: dict[str, Any] = {f"{_POLICY}.set.{name}": value for name, value in marks.items()}
    # Codex applies a list of what to include last, even to the variables that it has just set.
    if only := listed(dig(settings, _POLICY, "include_only")):
        config[f"{_POLICY}.include_only"] = [*only, *marks]
    elif filters_environment(settings):
        config |= {f"{_POLICY}.filters.{name}": "include" for name in marks}
    return config


def _mcp_config(options: RunOptions, settings: object, tool_server: object) -> dict[str, Any]:
    """MCP servers run outside the sandbox, and apps and plugins bring servers of their own."""
    ours = {} if tool_server is None else {SERVER_NAME: tool_server}
    if options.access != "read-only":
        return {f"mcp_servers.{name}": server for name, server in ours.items()}
    # As one table, since a name may hold a dot.
    configured = mapping(dig(settings, "mcp_servers"))
    theirs = {name: _disabled(server) for name, server in configured.items()}
    return {"mcp_servers": theirs | ours, "features.apps": False, "features.plugins": False}


def _disabled(server: object) -> dict[str, Any]:
    """This replaces an entry in `extra_args`, and is not valid without an address."""
    address = "command" if dig(server, "command") else "url"
    return {address: dig(server, address), "enabled": False}


def _dynamic_tool(tool: Tool) -> dict[str, Any]:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.input_schema,
    }
