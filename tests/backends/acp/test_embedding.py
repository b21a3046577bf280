"""`send` and `mcp_servers` on the ACP backend, against the strict fake agent."""

import socket
from functools import partial

import pytest
import trio
import trio.testing

from orca_trio import Deny, Timeouts, UnsupportedFeature
from orca_trio._wire import mcp_watch
from tests.agents.helpers import refusal_of
from tests.backends.acp.test_acp import EVERYTHING, fake
from tests.support import failure_of, is_alive, result_of, until

WITH_HTTP = {**EVERYTHING, "mcpCapabilities": {"http": True}}
ANSWER = ["say", "done"]
SECRET = "fake-secret-0123456789"


def shell_server(script, *args, **env):
    return {"command": "sh", "args": ["-c", script, "sh", *map(str, args)], "env": env}


SOUND = shell_server("echo '{}'; exec cat")


async def serve_status(nursery, status, requests):
    async def answer(stream):
        requests.append(await stream.receive_some())
        if status is not None:
            head = f"HTTP/1.1 {status} X\r\nmcp-session-id: s1\r\ncontent-length: 0\r\n\r\n"
            await stream.send_all(head.encode())
        await trio.sleep_forever()

    [listener] = await nursery.start(partial(trio.serve_tcp, host="127.0.0.1"), answer, 0)
    return f"http://127.0.0.1:{listener.socket.getsockname()[1]}/é?key={SECRET}"


async def test_a_run_cannot_be_steered():
    async with fake(ANSWER).autonomous("task") as convo:
        error = (await convo.send("more")).err_value
        assert result_of(await convo.await_result()).output == "done"
    assert (type(error), error.feature) == (UnsupportedFeature, "send")


async def test_a_server_gets_its_values_as_given_and_ends_with_its_conversation(tmp_path):
    script = 'echo $$ >> "$1/pids"; printf %s "$2|$VALUE" > "$1/given"; echo {}; exec sleep 600'
    servers = {"docs": shell_server(script, tmp_path, "$HOME 'a' *", VALUE="${HOME}")}

    def alive():
        return [is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split()]

    async with fake(ANSWER).warm() as warm:
        result_of(await warm.run("one", mcp_servers=servers))
        async with warm.session(mcp_servers=servers) as session:
            for prompt in ("two", "three"):
                result_of(await session.run(prompt))
            assert alive() == [False, True]
        assert alive() == [False, False]
    assert (tmp_path / "given").read_text() == "$HOME 'a' *|${HOME}"


@pytest.mark.parametrize(
    ("entry", "config", "words"),
    [
        ({"command": "no-such-program"}, {}, "no such program"),
        (shell_server("exit 3"), {}, "exited"),
        (shell_server("exec sleep 600"), {}, "no answer in time"),
        (SOUND, {"drops_servers": True}, "did not launch"),
    ],
)
async def test_a_server_that_does_not_start_fails_the_run(monkeypatch, entry, config, words):
    monkeypatch.setattr(mcp_watch, "_LAUNCH_SECONDS", 0.05)
    if "in time" in words:
        monkeypatch.setattr(mcp_watch, "server_patience", lambda turn: 0.2)
    outcome = await fake(ANSWER, **config).run("task", mcp_servers={"docs": entry})
    message = failure_of(outcome, "launch").message
    assert ("'docs'" in message, words in message) == (True, True)


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


async def test_a_server_at_a_url_is_greeted_first(nursery, clock):
    agent, requests = fake(ANSWER, capabilities=WITH_HTTP), []

    def servers_at(url):
        return {"wiki": {"url": url, "headers": {"X-Key": SECRET}}}

    async def run(url):
        return await agent.run("task", mcp_servers=servers_at(url))

    async def run_out_of_patience():
        unanswered, almost_late = [], trio.current_time() + 998
        servers = servers_at(await serve_status(nursery, None, unanswered))
        options = {"mcp_servers": servers, "timeouts": Timeouts(startup=1000)}
        async with agent.autonomous("task", **options) as convo:
            await until(lambda: unanswered)
            clock.jump(almost_late - trio.current_time())
            return await convo.await_result()

    result_of(await run(await serve_status(nursery, 200, requests)))
    assert [request.split()[0] for request in requests] == [b"POST", b"DELETE"]
    assert all(f"x-key: {SECRET}".encode() in request for request in requests)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcomes = {
            "HTTP 401": await run(await serve_status(nursery, 401, [])),
            "not be reached": await run(f"http://127.0.0.1:{closed.getsockname()[1]}/"),
            "in time": await run_out_of_patience(),
        }
    for words, outcome in outcomes.items():
        message = failure_of(outcome, "launch").message
        assert ("'wiki'" in message, words in message, SECRET in message) == (True, True, False)


@pytest.mark.parametrize(
    ("name", "entry", "words"),
    [
        ("fake", {"url": "http://127.0.0.1:1/"}, "over HTTP"),
        ("Copilot", SOUND, "have a url"),
        ("gemini-cli", {**SOUND, "env": {"KEY": "a$b"}}, "variable"),
    ],
)
async def test_a_server_that_would_be_dropped_or_altered_is_refused(name, entry, words):
    outcome = await fake(ANSWER, name=name).run("task", mcp_servers={"docs": entry})
    assert words in refusal_of(outcome, "mcp_servers")


async def test_only_the_callers_servers_need_no_approval():
    calls = [
        {"name": "mcp__docs__lookup"},
        {"title": "docs_lookup"},
        {"name": "mcp__docs_admin__erase"},
        {"name": "docs-admin-erase", "_meta": {"provenance": "mcp", "serverId": "docs-admin"}},
        {"name": "docs_builtin", "_meta": {"provenance": "builtin"}},
        {"title": "docs_command", "kind": "execute"},
    ]
    options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    steps = [
        [
            "request",
            "session/request_permission",
            {"toolCall": {"toolCallId": str(id), **call}, "options": options},
        ]
        for id, call in enumerate(calls)
    ]
    agent, names = fake(*steps, ANSWER), [call.get("name") or call["title"] for call in calls]
    result = result_of(await agent.run("task", mcp_servers={"docs": SOUND}))
    assert [denial.tool for denial in result.denials] == names[2:]
    asked = []
    handler = {"on_approval": lambda request: asked.append(request.kind) or Deny("no")}
    result = result_of(await agent.run("task", mcp_servers={"docs": SOUND}, **handler))
    assert (asked[:2], len(result.denials)) == (["mcp", "mcp"], len(calls))
