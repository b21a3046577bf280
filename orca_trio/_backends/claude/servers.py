"""Starts the caller's MCP servers in a Claude process.

They go in a control request. That keeps their secrets off the command line and the disk, and it is
the one way in which Claude expands no variables. At launch, each name is only given a placeholder,
which keeps a server of the same name in the user's or the project's settings from being started.
"""

from __future__ import annotations

import json
from typing import Any

import trio

from ..._wire.mcp import SERVER_NAME, server_command, server_failure, server_patience
from ...adapter import HttpMcpServer, McpServer, RunOptions, Turn, dig, listed, string
from .messages import AskClaude

_SOURCE = "dynamic"
"""Claude's word for a server that came from its host."""
# Claude starts a server in its configuration root, which may be our stand-in for the project.
# It does so through a shell, which would drop some variables, so they all travel inside one.
_PACKED_ENV = "ORCA_TRIO_SERVER_ENV"
_SETUP = f"""import json
os.environ.update(json.loads(os.environ.pop("{_PACKED_ENV}")))
os.chdir(os.environ["PWD"])"""
_SECONDS_TO_LAUNCH = 5.0
_LONGEST_WAIT_SECONDS = 2_000_000  # JavaScript's timers hold little more


def flags_for_servers(options: RunOptions) -> list[str]:
    """They name the server of Python tools, and the placeholders."""
    if not (servers := _hosted_by_us(*_own_server(options), *options.mcp_servers)):
        return []
    flags = [f"--mcp-config={json.dumps({'mcpServers': servers})}"]
    return flags + [f"--allowedTools=mcp__{name}" for name in _own_server(options)]


def environment_for_servers(options: RunOptions) -> dict[str, str]:
    """Has Claude give up on a mute server, and name it, shortly before `Timeouts.startup` ends."""
    startup = min(options.timeouts.startup, _LONGEST_WAIT_SECONDS)
    seconds = startup - min(_SECONDS_TO_LAUNCH, startup / 2)
    return {"MCP_TIMEOUT": str(round(seconds * 1000))} if options.mcp_servers else {}


async def start_servers(turn: Turn[Any], ask_claude: AskClaude) -> None:
    """Return once each of the run's `mcp_servers` is connected.

    Raises:
        BackendFailed: With `kind="launch"`, naming one that is not.
    """
    options = turn.options
    servers = _hosted_by_us(*_own_server(options))  # the request removes any that it leaves out
    servers |= {name: _entry(server, options) for name, server in options.mcp_servers.items()}
    with trio.move_on_after(server_patience(turn)) as waiting:
        response = await ask_claude({"subtype": "mcp_set_servers", "servers": servers})
    if waiting.cancelled_caught:  # it reads no other request meanwhile, so it cannot be asked which
        raise server_failure(turn.backend, " or ".join(options.mcp_servers), None)
    listing = listed(dig(await ask_claude({"subtype": "mcp_status"}), "response", "mcpServers"))
    states = {string(dig(each, "name")): dig(each, "status") for each in listing}
    for name in options.mcp_servers:
        reason = dig(response, "error") or dig(response, "response", "errors", name)
        if reason or states.get(name) != "connected":
            state = f"Claude lists it as {states.get(name, 'missing')}"
            raise server_failure(turn.backend, name, string(reason) or state)


def callers_server_in(hook: dict[str, Any], options: RunOptions) -> str | None:
    """The name of the one of `mcp_servers` whose tool a hook is called for, if any.

    The tool's name cannot tell, since Claude spells the names of other servers alike.
    """
    name = string(dig(hook, "mcp_server", "name"))
    is_callers = name in options.mcp_servers and dig(hook, "mcp_server", "source") == _SOURCE
    return name if is_callers else None


def _own_server(options: RunOptions) -> list[str]:
    return [SERVER_NAME] if options.tools else []


def _hosted_by_us(*names: str) -> dict[str, Any]:
    return {name: {"type": "sdk", "name": name} for name in names}


def _entry(server: McpServer, options: RunOptions) -> dict[str, Any]:
    entry = {"alwaysLoad": True}  # else the tools are behind a search, which read-only runs lack
    if isinstance(server, HttpMcpServer):
        return {**entry, "type": "http", "url": server.url, "headers": dict(server.headers)}
    command, *args = server_command(server, _SETUP)
    folder = str(options.cwd)
    env = {_PACKED_ENV: json.dumps({"CLAUDE_PROJECT_DIR": folder, **server.env, "PWD": folder})}
    return {**entry, "type": "stdio", "command": command, "args": args, "env": env}
