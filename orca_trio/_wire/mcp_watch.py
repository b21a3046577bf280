"""Finds out whether the caller's MCP servers have started, for an agent that never tells.

Each stdio server runs under a shell that notes its progress in a file: it is *launched*, and then
it has *answered*, or is *missing*, or has *exited*. A server at a URL is greeted by us instead.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from string import punctuation
from typing import Any
from urllib.parse import quote, urlsplit

import attrs
import trio

from .._conversation.turn import Turn
from .._sandbox.confinement import open_confinement
from .._tasks import in_thread, open_plain_nursery
from .._values.mcp_servers import HttpMcpServer, McpServer, StdioMcpServer
from .mcp import server_failure, server_patience

# The note is written before the first line is passed on, so it is there once the agent has that.
_WATCHER = """
echo launched > "$0"
command -v -- "$1" > /dev/null || { echo missing > "$0"; exit 127; }
exec "$@" | {
    IFS= read -r line || { echo exited > "$0"; exit 1; }
    echo answered > "$0"
    printf '%s\\n' "$line"
    exec cat
}
"""
_REASONS = {"missing": "there is no such program", "exited": "it exited before it answered"}
_POLL_SECONDS = 0.02
_LAUNCH_SECONDS = 5.0
_GREETING = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "orca_trio", "version": "1"},
    },
}
_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_SESSION_HEADER = "mcp-session-id"


async def watch_mcp_servers(
    turn: Turn[Any], hand_over: Callable[[Mapping[str, McpServer]], Awaitable[object]]
) -> None:
    """Wait until the run's `mcp_servers` have started, for an agent that does not report that.

    A stdio server has started once it has written a line. A server at a URL is sent an `initialize`
    of our own, unless the agent may reach it through a proxy, and must not answer with an error.

    Args:
        turn: The turn, before its prompt is sent.
        hand_over: Gives the agent the servers that it is called with, which stand in for the run's.
            The agent must launch them within five seconds of its return.

    Raises:
        BackendFailed: With `kind="launch"`, naming a server that has not started.
    """
    if not turn.options.mcp_servers:
        await hand_over({})
        return
    async with open_confinement(turn.options) as private, open_plain_nursery() as nursery:
        watch = _ServerWatch(turn, private.temp)
        # It begins at once, since some agents do not return until a mute server has answered.
        nursery.start_soon(watch.until_all_have_started)
        await hand_over(watch.stand_ins())
        watch.launch_deadline = trio.current_time() + _LAUNCH_SECONDS


@attrs.define
class _ServerWatch:
    _turn: Turn[Any]
    _notes: Path
    launch_deadline: float = float("inf")

    def stand_ins(self) -> dict[str, McpServer]:
        servers = dict(self._turn.options.mcp_servers)
        for name, server in servers.items():
            if isinstance(server, StdioMcpServer):
                args = ("-c", _WATCHER, str(self._notes / name), server.command, *server.args)
                servers[name] = StdioMcpServer("/bin/sh", args, server.env)
        return servers

    async def until_all_have_started(self) -> None:
        deadline = trio.current_time() + server_patience(self._turn)
        for name, server in self._turn.options.mcp_servers.items():
            with trio.move_on_at(deadline) as waiting:
                trouble = await (
                    self._greet(server) if isinstance(server, HttpMcpServer) else self._follow(name)
                )
            if waiting.cancelled_caught:
                raise server_failure(self._turn.backend, name, None)
            if trouble is not None:
                raise server_failure(self._turn.backend, name, trouble)

    async def _follow(self, name: str) -> str | None:
        """Why a stdio server has not started, or None once it has."""
        while (state := await in_thread(_read_note, self._notes / name)) != "answered":
            if state in _REASONS:
                return _REASONS[state]
            if state is None and trio.current_time() > self.launch_deadline:
                return "the agent did not launch it"
            await trio.sleep(_POLL_SECONDS)
        return None

    async def _greet(self, server: HttpMcpServer) -> str | None:
        if _may_take_a_proxy(server.url, self._turn.options.environ):
            return None  # our own way there would say nothing of the agent's
        seconds = server_patience(self._turn) + 1  # this ends a thread that has been abandoned
        return await in_thread(_trouble_with, server, seconds, abandon_on_cancel=True)


def _read_note(note: Path) -> str | None:
    try:
        return note.read_text().strip()
    except FileNotFoundError:
        return None


def _may_take_a_proxy(url: str, environ: Mapping[str, str]) -> bool:
    parts = urlsplit(url)
    names = (f"{parts.scheme}_proxy", "all_proxy")
    has_one = any(environ.get(name) or environ.get(name.upper()) for name in names)
    return has_one and parts.hostname not in ("localhost", "127.0.0.1", "::1")


def _trouble_with(server: HttpMcpServer, seconds: float) -> str | None:
    """Why a server at a URL cannot be used, if it cannot. This blocks."""
    import ssl  # most programs never need these, so they do not load them
    from http.client import HTTPException

    try:
        status, session = _request(server, seconds, "POST", _HEADERS, json.dumps(_GREETING))
    except ssl.SSLCertVerificationError:
        return None  # the agent may trust an authority that we do not
    except (OSError, HTTPException, ValueError) as error:  # its text may quote the URL
        return f"it could not be reached ({type(error).__name__})"
    if session:
        with suppress(OSError, HTTPException, ValueError):
            _request(server, seconds, "DELETE", {_SESSION_HEADER: session})
    return f"it answered HTTP {status}" if status >= 400 else None


def _request(
    server: HttpMcpServer,
    seconds: float,
    method: str,
    headers: Mapping[str, str],
    body: str | None = None,
) -> tuple[int, str | None]:
    """The response's status, and the session that it names. No redirect is followed."""
    from http.client import HTTPConnection, HTTPSConnection

    url = urlsplit(server.url)
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    target = quote(f"{url.path or '/'}{'?' * bool(url.query)}{url.query}", safe=punctuation)
    given = {name.lower(): value for name, value in server.headers.items()}
    with closing(connect(url.netloc.rpartition("@")[2], timeout=seconds)) as connection:
        connection.request(method, target, body, {"user-agent": "orca_trio", **given, **headers})
        with connection.getresponse() as response:
            return response.status, response.getheader(_SESSION_HEADER)
