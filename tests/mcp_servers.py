"""MCP servers on the official package, for tests of `mcp_servers=`. Each is a process of its own.

A server has one tool, `lookup(word)`, which answers `"<word> is defined"`. It adds a line of JSON
to its log when it starts, and for each call.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trio

TOOL = "lookup"
TOKEN = "mcp-test-secret-0123456789"
_VARIABLE = "LOOKUP_TOKEN"


class LoggedServer:
    """`entry` goes in `mcp_servers`. It holds `TOKEN`, which each call logs as it received it."""

    def __init__(self, log, entry):
        self.log, self.entry = log, entry

    @property
    def pids(self):
        """One for each time that it was started."""
        return [line["pid"] for line in self._lines() if "word" not in line]

    @property
    def calls(self):
        """The word and the token of each call."""
        return [(line["word"], line["token"]) for line in self._lines() if "word" in line]

    def _lines(self):
        return map(json.loads, self.log.read_text().splitlines() if self.log.exists() else ())


def stdio_server(log):
    """A server for the agent to start. That takes about a second."""
    args = ["-I", __file__, str(log)]
    return LoggedServer(log, {"command": sys.executable, "args": args, "env": {_VARIABLE: TOKEN}})


@asynccontextmanager
async def http_server(log):
    """A server on loopback, for the length of the block."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = await trio.lowlevel.open_process(
            [sys.executable, "-I", __file__, str(log), str(fd)],
            pass_fds=[fd],
            stdout=subprocess.PIPE,
        )
    try:
        async with process.stdout:
            assert await process.stdout.receive_some(), "the server did not start"
            yield LoggedServer(log, {"url": url, "headers": {"Authorization": f"Bearer {TOKEN}"}})
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


def _serve(log, fd=None):
    def note(**facts):
        with Path(log).open("a") as file:
            print(json.dumps({"pid": os.getpid(), **facts}), file=file)

    note()
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("dictionary", log_level="ERROR")

    @server.tool()
    def lookup(word: str, context: Context) -> str:
        """Look a word up."""
        if fd is None:
            note(word=word, token=os.environ.get(_VARIABLE))
        else:
            header = context.request_context.request.headers.get("authorization", "")
            note(word=word, token=header.removeprefix("Bearer "))
        return f"{word} is defined"

    if fd is None:
        server.run()
        return
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    print("ready", flush=True)
    uvicorn.Server(config).run([socket.socket(fileno=int(fd))])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
