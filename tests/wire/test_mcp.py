"""Our MCP server, and the servers that other tests use, against the official client."""

from contextlib import asynccontextmanager

import httpx2
import pytest
import trio
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from orca_trio import Image
from orca_trio.adapter import ToolServer, refuse_mcp
from tests import mcp_servers
from tests.agents.helpers import PNG
from tests.conversation.adapters import Driven
from tests.support import is_alive, result_of

# The official client leaves its async generators to the collector, whichever server it talks to.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")


@asynccontextmanager
async def client_of(url, headers, **settings):
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **settings) as client,
    ):
        yield client


async def serving(tools, use):
    async def drive(turn):
        server = ToolServer(turn.options.tools, turn.call_tool)
        await use(await turn.nursery.start(server.run), server.headers)

    outcome = await Driven(drive, tools=tools).run("x")
    if cause := getattr(getattr(outcome, "error", None), "__cause__", None):
        raise cause
    result_of(outcome)


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def draw() -> Image:
    """Draw a dot."""
    return Image.of(PNG)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_lists_and_calls_our_tools(mode):
    async def use(url, headers):
        async with client_of(url, headers, mode=mode) as client:
            listed = (await client.list_tools()).tools
            assert [(tool.name, tool.description) for tool in listed] == [
                ("add", "Add two numbers."),
                ("draw", "Draw a dot."),
            ]
            assert listed[0].input_schema["required"] == ["a"]
            answer = await client.call_tool("add", {"a": 2})
            assert (answer.content[0].text, answer.is_error) == ("3", False)
            assert (await client.call_tool("draw")).content[-1].mime_type == "image/png"
            assert (await client.call_tool("add", {"a": "two"})).is_error
            assert (await client.call_tool("absent")).is_error
            with pytest.raises(MCPError, match="only tools"):
                await client.list_resources()

    await serving([add, draw], use)


async def test_a_call_that_the_official_client_gives_up_is_cancelled():
    began, ended = trio.Event(), trio.Event()

    async def wait() -> None:
        """Wait for ever."""
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.set()

    async def use(url, headers):
        async with client_of(url, headers) as client:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.call_tool, "wait")
                await began.wait()
                nursery.cancel_scope.cancel()
            with trio.fail_after(10):
                await ended.wait()
            assert (await client.call_tool("add", {"a": 1})).content[0].text == "2"

    await serving([wait, add], use)


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [("2024-11-05",) * 2, ("2025-11-25",) * 2, ("2099-01-01", "2025-11-25"), (None, "2025-11-25")],
)
def test_it_agrees_only_to_a_version_that_it_speaks(asked, agreed):
    request = {"id": 0, "method": "initialize", "params": {"protocolVersion": asked}}
    assert refuse_mcp(request, ())["result"]["protocolVersion"] == agreed


async def test_the_servers_for_other_tests_work_and_keep_a_log(tmp_path):
    async def call(connection):
        async with connection as client:
            answer = await client.call_tool(mcp_servers.TOOL, {"word": "quince"})
        assert answer.content[0].text == "quince is defined"

    stdio = mcp_servers.stdio_server(tmp_path / "stdio")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, Client(StdioServerParameters(**stdio.entry)))
        async with mcp_servers.http_server(tmp_path / "http") as http:
            await call(client_of(**http.entry))
    for server in (stdio, http):
        assert server.calls == [("quince", mcp_servers.TOKEN)]
        assert [is_alive(pid) for pid in server.pids] == [False]
