"""The MCP servers of one thread: the caller's, ours for Python tools, and the user's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Self

import attrs

from ..._wire.mcp import SERVER_NAME, server_failure
from ...adapter import BackendFailed, HttpMcpServer, McpServer, RunOptions, dig, mapping

_A_YEAR_IN_SECONDS = 365 * 24 * 3600
_TRUSTED = {
    "required": True,
    "default_tools_approval_mode": "approve",  # a handler is asked at our hook
    "tool_timeout_sec": _A_YEAR_IN_SECONDS,  # the run's own timeouts bound a call
}
_NOT_STARTED = "required MCP servers failed to initialize: "
_LONGEST_PROBE_SECONDS = 3.0
_SECONDS_TO_STOP = 2.0
_SHORTEST_TIMEOUT_SECONDS = 1.0
_RUST_TYPES = re.compile(r"Send message error Transport \[\S+\] error: |, when send \w+ request.*")


@attrs.frozen
class ThreadServers:
    """Codex would merge an entry of ours, key by key, into one of the user's with the same name.

    So the user's is turned off, and the caller's gets another name, which no caller can choose.
    """

    _names: Mapping[str, str] = attrs.Factory(dict)
    """The caller's name for each of its servers, by Codex's."""
    _turned_off: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def plan(cls, options: RunOptions, settings: object) -> Self:
        """MCP servers run outside the sandbox, so a read-only run has none of the user's."""
        configured = mapping(dig(settings, "mcp_servers"))
        taken = set(map(_in_tool_names, configured))
        names = {
            f"{SERVER_NAME}_{name}" if _in_tool_names(name) in taken else name: name
            for name in options.mcp_servers
        }
        wanted = set(map(_in_tool_names, (*names, *names.values())))
        turned_off = {
            name: _disabled(server)
            for name, server in configured.items()
            if options.access == "read-only" or _in_tool_names(name) in wanted
        }
        return cls(names, turned_off)

    def callers_name(self, spelling: str) -> str | None:
        """The name in `mcp_servers` of a server that Codex names, if it is one of those."""
        ours = (name for key, name in self._names.items() if spelling in (key, _in_tool_names(key)))
        return next(ours, None)

    def config(
        self, options: RunOptions, tool_server: object, marks: Mapping[str, str], seconds: float
    ) -> dict[str, Any]:
        """The thread's settings.

        Args:
            options: Those that it is loaded with.
            tool_server: From `for_tool_server`, or None.
            marks: Variables by which the processes of the caller's servers can be found.
            seconds: How soon Codex is to say whether those have started.
        """
        entries: dict[str, Any] = dict(self._turned_off)
        for key, name in self._names.items():
            address = _address(options.mcp_servers[name], options, marks)
            entries[key] = {**address, **_TRUSTED, "startup_timeout_sec": _timeout_within(seconds)}
        if tool_server is not None:
            entries[SERVER_NAME] = tool_server
        if options.access != "read-only":  # a whole table would replace that of `extra_args`
            return {f"mcp_servers.{name}": entry for name, entry in entries.items()}
        # As one table, since a name may hold a dot. Apps and plugins bring servers of their own.
        return {"mcp_servers": entries, "features.apps": False, "features.plugins": False}

    def explain(self, error: BackendFailed) -> BackendFailed:
        """Why a thread did not load, in plain words if one of the caller's servers is the cause."""
        causes = error.message.partition(_NOT_STARTED)[2]
        for key, name in self._names.items():
            if found := re.search(rf"(?:^|; ){key}: (.*)", causes, re.DOTALL):
                reason = _RUST_TYPES.sub("", found[1])
                is_late = "timed out" in reason.partition("; ")[0]
                return server_failure(error.backend, name, None if is_late else reason)
        return error


def for_tool_server(url: str, headers: Mapping[str, str]) -> dict[str, Any]:
    """Codex's settings for an MCP server of Python tools."""
    return {"url": url, "http_headers": headers, **_TRUSTED}


def _timeout_within(seconds: float) -> float:
    """The timeout for a server's handshake with which Codex reports a mute one in this time.

    It first probes for the protocol's version, for as long again or for three seconds. And it
    reports a failure only once it has stopped all the servers.
    """
    both = seconds - _SECONDS_TO_STOP
    return max(both - _LONGEST_PROBE_SECONDS, both / 2, _SHORTEST_TIMEOUT_SECONDS)


def _address(server: McpServer, options: RunOptions, marks: Mapping[str, str]) -> dict[str, Any]:
    if isinstance(server, HttpMcpServer):
        return {"url": server.url, "http_headers": server.headers}
    return {
        "command": server.command,
        "args": server.args,
        "cwd": str(options.cwd),
        "env": {**server.env, **marks},
        "env_vars": list(options.environ),  # else it inherits only a handful, such as PATH
    }


def _disabled(server: object) -> dict[str, Any]:
    """This replaces an entry in `extra_args`, and is not valid without an address."""
    address = "command" if dig(server, "command") else "url"
    return {address: dig(server, address), "enabled": False}


def _in_tool_names(name: str) -> str:
    return name.replace("-", "_")
