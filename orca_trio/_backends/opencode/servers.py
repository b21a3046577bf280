"""The caller's MCP servers.

OpenCode offers a server's tools, resources and instructions to every session in a directory, and no
rule hides them all. So the servers are fixed at launch, and the runtime gives an OpenCode that has
any to one conversation at a time. They are started by a request, where no value is expanded or
saved, and stopped when that conversation leaves.

OpenCode can neither give up a server that is starting nor hurry one that is stopping. In both cases
it is retired, since all that it started ends with it.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs
import trio

from ..._tasks import in_thread, open_plain_nursery
from ..._wire.mcp import server_command, server_failure, server_patience
from ...adapter import McpServer, OrcaError, StdioMcpServer, Turn, dig, mapping, string
from .instances import Instance
from .launch import PASSWORD_VARIABLE, TAG

_NO_TIMEOUT_MS = 2**31 - 1
_STOP_SECONDS = 1.0
# OpenCode never reads a server's stderr, so one that logs would block once the pipe was full.
_WITHOUT_STDERR = "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)"


@attrs.define
class CallersServers:
    """Those of one OpenCode."""

    _given: Mapping[str, McpServer] = attrs.field(repr=False)
    _retire: Callable[[str], None]
    _started_in: dict[str, Instance] = attrs.Factory(dict)

    async def start(self, turn: Turn[Any], instance: Instance) -> None:
        """See that all are running in a directory. One that has died since is started again."""
        pending, failures = list(self._given), list[OrcaError]()

        async def connect(name: str) -> None:
            try:
                await _connect(instance, name, self._given[name], turn.options.environ)
                pending.remove(name)
            except OrcaError as error:  # several may fail at once, and the run has one failure
                failures.append(error)
                patience.cancel()

        if not pending:
            return
        try:
            with trio.move_on_after(server_patience(turn)) as patience:
                if self._started_in.get(instance.directory) is instance:
                    states = mapping(await instance.call("GET", "/mcp"))
                    pending = [n for n in pending if dig(states, n, "status") != "connected"]
                self._started_in[instance.directory] = instance
                async with open_plain_nursery() as nursery:
                    for name in pending:
                        nursery.start_soon(connect, name)
        finally:
            if pending:
                self._retire("an MCP server may still be starting")
        if pending:
            raise failures[0] if failures else server_failure(TAG, pending[0], None)

    async def stop(self) -> None:
        """End them all, or else retire the OpenCode."""
        running = [(each, name) for each in self._started_in.values() for name in self._given]
        self._started_in = {}

        async def disconnect(instance: Instance, name: str) -> None:
            with suppress(OrcaError):
                await instance.call("POST", f"/mcp/{name}/disconnect")  # it waits for the exit
                running.remove((instance, name))

        with trio.move_on_after(_STOP_SECONDS):
            async with open_plain_nursery() as nursery:
                for server in running:
                    nursery.start_soon(disconnect, *server)
        if running:
            self._retire("an MCP server did not stop")


async def _connect(
    instance: Instance, name: str, server: McpServer, environ: Mapping[str, str]
) -> None:
    states = await instance.call("POST", "/mcp", {"name": name, "config": config_for(server)})
    if (status := dig(states, name, "status")) == "connected":
        return
    reason = string(dig(states, name, "error")) or str(status)
    if isinstance(server, StdioMcpServer):  # OpenCode knows only that the launcher has ended
        path = {**environ, **server.env}.get("PATH")
        if await in_thread(shutil.which, server.command, os.X_OK, path) is None:
            reason = f"there is no program {server.command!r}"
    raise server_failure(TAG, name, reason)


def config_for(server: McpServer) -> dict[str, Any]:
    """A server as `POST /mcp` takes it. Its `timeout` bounds calls too, so it is given none."""
    way: dict[str, Any]
    if isinstance(server, StdioMcpServer):
        env = {PASSWORD_VARIABLE: "", **server.env}
        command = server_command(server, _WITHOUT_STDERR)
        way = {"type": "local", "command": command, "environment": env}
    else:
        way = {"type": "remote", "url": server.url, "headers": dict(server.headers), "oauth": False}
    return {**way, "timeout": _NO_TIMEOUT_MS}
