"""The `mcp_servers` option, as far as no backend is concerned."""

import os
import pickle

import pytest
import trio

from orca_trio import Allow, BackendFailed, Deny, Notice, UnsupportedFeature
from orca_trio.adapter import (
    CallFacts,
    Feed,
    HttpMcpServer,
    StdioMcpServer,
    Translator,
    Wrapper,
    all_but,
    judge,
    open_confinement,
)
from orca_trio.testing import FakeBackend, record
from tests.conversation.adapters import Connected, Driven, Echo
from tests.support import collect, result_of

URL = "https://wiki.invalid/mcp"
SECRETS = ["plain words here", "zq81hunter2hunter", "opaque-header", "in/query", "p4thpartp4thpart"]
SERVERS = {
    "docs": {
        "command": "docs",
        "env": {"DOCS_KEY": SECRETS[0], "X": SECRETS[1], "M": "production"},
    },
    "wiki": {
        "url": f"{URL}/{SECRETS[4]}?k=in%2Fquery",
        "headers": {"X-Who": f"Bearer {SECRETS[2]}"},
    },
}


async def test_servers_are_parsed_and_merge_by_name():
    own = {"a": {"command": "old", "args": ["x"]}, "b": {"url": URL}, "c": {"url": URL}}
    agent = FakeBackend("ok", mcp_servers=own)
    given = {"a": {"type": "stdio", "command": "./new", "env": {"K": "${V}"}}, "b": None}
    result_of(await agent.run("x", mcp_servers=given))
    options = agent.calls[0].options
    assert options.mcp_servers == {
        "a": StdioMcpServer(os.path.abspath("new"), (), {"K": "${V}"}),
        "c": HttpMcpServer(URL),
    }
    assert pickle.loads(pickle.dumps(options)) == options


async def test_what_other_programs_write_in_such_files_is_accepted():
    hints = {"description": "Docs.", "autoApprove": [], "alwaysAllow": ["a"], "timeout": 60}
    servers = {
        "a": {"command": "docs", "type": "local", "disabled": False, "enabled": True, **hints},
        "b": {"url": URL, "type": "streamableHttp", "alwaysLoad": True},
        "c": {"url": URL, "type": "sse", "disabled": True},
        "not a name": {"enabled": False},
    }
    agent = FakeBackend("ok", mcp_servers={"c": {"url": URL}})
    result_of(await agent.run("x", mcp_servers=servers))
    expected = {"a": StdioMcpServer("docs"), "b": HttpMcpServer(URL)}
    assert agent.calls[0].options.mcp_servers == expected


@pytest.mark.parametrize(
    ("servers", "message"),
    [
        ([], "mcp_servers must be a mapping"),
        ({"mcpServers": SERVERS}, "not the whole file"),
        *(
            ({name: {"url": URL}}, "a server named")
            for name in ("", "a b", "a__b", "a_", "é", "a\n")
        ),
        *(({name: {"url": URL}}, "kept for") for name in ("orca", "Orca-tools")),
        ({"a" * 33: {"url": URL}}, "at most 32"),
        ({"a-b": {"url": URL}, "A_b": {"url": URL}}, "'a-b' and 'A_b'"),
        ({"a": "hush"}, r"\['a'\] must be a mapping"),
        ({"a": {}}, r"\['a'\] needs either"),
        ({"a": {"command": "x", "url": URL}}, "needs either"),
        ({"a": {"command": "x", "headers": {}}}, r"\['a'\] has the key 'headers'"),
        ({"a": {"command": " "}}, r"\['a'\]\['command'\] is empty"),
        ({"a": {"command": ["x", "hush"]}}, r"\['command'\] must be str"),
        ({"a": {"command": "x", "args": "hush"}}, r"\['args'\] must be a list"),
        ({"a": {"command": "x", "env": {"PORT": 1}}}, r"\['env'\]\['PORT'\] must be str"),
        ({"a": {"command": "x", "env": {"K": "hush\0"}}}, "NUL"),
        ({"a": {"command": "x", "env": {"K=hush": ""}}}, "holds '='"),
        ({"a": {"url": URL, "type": "sse"}}, r"\['type'\] must be 'http'.*streamable HTTP"),
        ({"a": {"url": URL, "type": ["hush"]}}, r"\['type'\] must be"),
        ({"a": {"url": URL, "disabled": "hush"}}, r"\['disabled'\] must be"),
        *(({"a": {"command": "x", key: "hush"}}, key) for key in ("cwd", "disabledTools")),
        *(({"a": {"url": url}}, r"\['url'\] must be") for url in ("hush", "http://a:hush")),
        ({"a": {"url": URL, "headers": {"K": "hush\r\nX: y"}}}, r"\['K'\] must be one line"),
        ({"a": {"url": URL, "headers": {"K: hush": ""}}}, "not that of an HTTP header"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_quoted(servers, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        FakeBackend(mcp_servers=servers)
    assert "hush" not in str(caught.value)


async def test_a_backend_refuses_servers_until_it_supports_them_and_a_session_fixes_them():
    assert (await Echo().run("x", mcp_servers=SERVERS)).error.feature == "mcp_servers"
    result_of(await Echo(mcp_servers=SERVERS).run("x", mcp_servers=dict.fromkeys(SERVERS)))
    assert "mcp_servers" in Echo.fixed_at_launch
    async with FakeBackend(lambda _: "ok").session(mcp_servers=SERVERS) as session:
        result_of(await session.run("x", mcp_servers=SERVERS))
        refused = await session.run("x", mcp_servers={"docs": None})
        assert isinstance(refused.error, UnsupportedFeature)


class AddsServers(Wrapper):
    async def drive(self, turn):
        return await super().drive(turn.replace(mcp_servers=SERVERS))


@pytest.mark.parametrize("by_a_wrapper", [False, True])
async def test_secrets_stay_out_of_errors_notices_and_reprs(by_a_wrapper):
    leak = ", ".join([*SECRETS, "production", URL])
    inner = FakeBackend([Notice(leak), BackendFailed("fake", leak, "launch", stderr=leak)])
    agent = AddsServers(inner) if by_a_wrapper else Wrapper(inner, mcp_servers=SERVERS)
    async with agent.autonomous("x") as convo:
        shown = repr((await convo.await_result(), [e async for e in convo.events()], inner.calls))
    assert [secret for secret in SECRETS if secret in shown] == []
    assert f"production, {URL}" in shown


async def test_secrets_stay_out_of_recordings(tmp_path):
    async with record(tmp_path / "run.json"):
        await collect(FakeBackend([Notice("n")], mcp_servers=SERVERS), ", ".join(SECRETS))
    saved = (tmp_path / "run.json").read_text()
    assert "MCP_WIKI_SECRET" in saved
    assert [secret for secret in SECRETS if secret in saved] == []


class SeesOnlyMcp(Translator):
    def feed(self, message):
        pass

    def describe(self, name, input):
        return CallFacts("mcp")


@pytest.mark.parametrize(
    ("server", "handler", "decision"),
    [
        ("docs", None, Allow()),
        ("docs", lambda request: Deny(request.kind), Deny("mcp")),
        ("users-own", lambda _: Allow(), Deny("this run is read-only")),
        (None, None, Deny("this run is read-only")),
    ],
)
async def test_only_a_handler_stands_before_the_callers_servers(server, handler, decision):
    async def drive(turn):
        async with open_confinement(turn.options) as confinement:
            bounds = await confinement.enforce(turn.options)
        feed = Feed(turn, SeesOnlyMcp.for_turn(turn))
        assert await judge(feed, bounds, "lookup", {}, server=server) == decision

    agent = Driven(drive, mcp_servers=SERVERS, access="read-only", sandbox=False)
    agent.supports = FakeBackend.supports
    result = result_of(await agent.run("x", on_approval=handler))
    assert len(result.denials) == isinstance(decision, Deny)


@pytest.mark.parametrize(
    ("servers", "unfixed", "transports"),
    [(SERVERS, (), 2), (SERVERS, ("mcp_servers",), 1), ({}, (), 1)],
)
async def test_a_transport_that_was_launched_with_servers_is_not_shared(
    servers, unfixed, transports, autojump_clock
):
    used = set()

    async def drive(turn):
        used.add(turn.transport)
        await trio.sleep(1)

    class Agent(Connected):
        supports = FakeBackend.supports
        fixed_at_launch = all_but(*unfixed)

    async with Agent(drive, mcp_servers=servers).warm() as warm:
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(warm.run, "x")
        result_of(await warm.run("x"))
    assert len(used) == transports
