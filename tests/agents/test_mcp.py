"""`mcp_servers=`: who may call the caller's servers, what they are given, and when they end."""

import json
import socket
import sys
from functools import partial

import psutil
import pytest
import trio

from orca_trio import Allow, Cancelled, Deny, Timeouts, ToolCall, ToolResult
from orca_trio.testing import CallTool, Say, Shell
from tests.agents.helpers import AWAIT_GO, everything_running, put, tool_is_running, turns
from tests.mcp_servers import TOKEN, LoggedServer, http_server, stdio_server
from tests.support import collect, failure_of, is_alive, result_of, until

pytestmark = pytest.mark.agents

WITH_MCP = [
    "codex",
    "opencode",
    "claude",
    "pi",
]
WAITING_COMMAND = Shell(f"touch running; {AWAIT_GO}; rm go")
EXPANDABLE = ["${HOME} $HOME $$", "{env:HOME} {file:notes.txt}", "!echo ran", "~/notes", "é \"'\\"]
_SMALL_SERVER = """
import json, os, sys, time
log, delay, tools, *args = sys.argv[1:]
def note(**facts):
    with open(log, "a") as file:
        print(json.dumps({"pid": os.getpid(), **facts}), file=file)
values = [value for name, value in sorted(os.environ.items()) if name.startswith("VALUE_")]
note(cwd=os.getcwd(), args=args, values=values)
time.sleep(float(delay))
schema = {"type": "object", "properties": {"word": {"type": "string"}}}
for line in sys.stdin:
    if "id" not in (request := json.loads(line)):
        continue
    method, params = request["method"], request.get("params")
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if method == "initialize":
        info = {"serverInfo": {"name": "small", "version": "1"}, "capabilities": {"tools": {}}}
        reply = {"result": {"protocolVersion": "2025-06-18", **info}}
    elif method == "tools/list":
        reply = {"result": {"tools": [{"name": n, "inputSchema": schema} for n in tools.split()]}}
    elif method == "tools/call":
        note(word=params["arguments"]["word"], token=os.environ.get("LOOKUP_TOKEN"))
        reply = {"result": {"content": [{"type": "text", "text": "it is defined"}]}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
if "lingers" in args:
    time.sleep(600)  # the end of its input does not end it
"""


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in WITH_MCP])
def name(request):
    return request.param


def small_server(log, *, delay=0, tools="lookup", args=(), env=None):
    """Like `stdio_server`, but quick to start. It also logs its folder, `args` and `VALUE_*`."""
    script = put(log.with_suffix(".py"), _SMALL_SERVER)
    args = ["-IS", str(script), str(log), str(delay), tools, *args]
    env = {"LOOKUP_TOKEN": TOKEN} if env is None else env
    return LoggedServer(log, {"command": sys.executable, "args": args, "env": env})


def call(name, server, word, tool="lookup"):
    """The step that calls a server's tool, by the name that this CLI gives it."""
    full_name = f"{server}_{tool}" if name == "opencode" else f"mcp__{server}__{tool}"
    return CallTool(full_name, {"word": word})


def words(server):
    return [word for word, _ in server.calls]


def put_in_the_project(name, folder, server_name, entry):
    if name == "codex":
        table = f"command = {json.dumps(entry['command'])}\nargs = {json.dumps(entry['args'])}\n"
        table += 'enabled_tools = ["erase"]\nenv.VALUE_THEIRS = "theirs"\n'
        put(folder / ".codex/config.toml", f"[mcp_servers.{server_name}]\n{table}")
    elif name == "opencode":
        local = {"type": "local", "command": [entry["command"], *entry["args"]]}
        put(folder / "opencode.json", {"mcp": {server_name: local}})
    elif name == "pi":
        direct = {**entry, "exposure": "direct"}
        put(folder / ".pi/mcp.json", {"mcpServers": {server_name: direct}})
    else:
        put(folder / ".mcp.json", {"mcpServers": {server_name: entry}})


def command_lines(model):
    for process in everything_running(model):
        try:
            yield " ".join(process.cmdline())
        except psutil.Error:
            continue


async def test_servers_are_called_in_a_read_only_run_and_keep_their_secrets(
    name, agent, model, tmp_path
):
    seen = []

    def look_around() -> str:
        """Note every command line, while the agent and its servers run."""
        seen.extend(command_lines(model))
        return "noted"

    docs = stdio_server(tmp_path / "docs.log")
    # The pattern is the token in a spelling that is not the token.
    search = f'grep -rlsa \'{TOKEN[:-1]}[{TOKEN[-1]}]\' "$HOME" . "${{TMPDIR:-.}}"'
    steps = [call(name, "docs", "quince"), call(name, "wiki", "medlar"), CallTool("look_around")]
    steps += [Shell(f"env; {search} | sed s/^/holds-it:/; echo searched-$((6 * 7))"), Say("found")]
    async with http_server(tmp_path / "wiki.log") as wiki:
        servers = {"docs": docs.entry, "wiki": wiki.entry}
        options = {"mcp_servers": servers, "access": "read-only", "tools": [look_around]}
        events, outcome = await collect(agent, model.prompt(*steps), **options)
    assert (result_of(outcome).output, list(outcome.result.denials)) == ("found", [])
    assert (docs.calls, wiki.calls) == ([("quince", TOKEN)], [("medlar", TOKEN)])
    kinds = [event.kind for event in events if isinstance(event, ToolCall)]
    assert kinds == ["mcp", "mcp", "python", "shell"]
    results = [event for event in events if isinstance(event, ToolResult)]
    assert ("quince is defined" in results[0].output, results[0].is_error) == (True, False)
    shown = turns(model)[-1].text
    assert "searched-42" in shown
    assert "holds-it:" not in results[-1].output
    assert TOKEN not in shown
    assert seen
    assert [line for line in seen if TOKEN in line] == []
    assert not any(map(is_alive, docs.pids))


async def test_a_session_keeps_its_servers_as_given_and_a_handler_is_asked(
    name, agent, model, tmp_path
):
    asked = []

    async def on_approval(request):
        asked.append((request.kind, request.input.get("word")))
        return Allow() if request.input.get("word") == "quince" else Deny("not that word")

    put(model.workdir / "notes.txt", "never-inlined")
    env = {f"VALUE_{number}-no.shell:name": value for number, value in enumerate(EXPANDABLE)}
    docs = small_server(tmp_path / "docs.log", delay=2.5, args=EXPANDABLE, env=env)
    options = {"mcp_servers": {"docs": docs.entry}, "on_approval": on_approval}
    async with agent.session(**options) as session:
        result_of(await session.run(model.prompt(call(name, "docs", "quince"), Say("one"))))
        second = result_of(await session.run(model.prompt(call(name, "docs", "sloe"), Say("two"))))
        [pid] = docs.pids
        assert is_alive(pid)
    assert not is_alive(pid)
    assert (asked, words(docs)) == ([("mcp", "quince"), ("mcp", "sloe")], ["quince"])
    assert [denial.reason for denial in second.denials] == ["not that word"]
    started = json.loads(docs.log.read_text().splitlines()[0])
    assert (started["args"], started["values"]) == (EXPANDABLE, EXPANDABLE)
    assert model.workdir.samefile(started["cwd"])

    again = small_server(tmp_path / "again.log")
    prompt = model.prompt(call(name, "docs", "damson"), Say("three"))
    result_of(await agent.run(prompt, resume=second.session_id, mcp_servers={"docs": again.entry}))
    assert words(again) == ["damson"]


async def test_servers_belong_to_one_conversation_and_end_with_it(name, agent, model, tmp_path):
    docs = small_server(tmp_path / "docs.log", args=["lingers"])
    servers = {"docs": docs.entry}
    async with agent.warm() as warm:
        prompt = model.prompt(WAITING_COMMAND, call(name, "docs", "quince"), Say("mine"))
        async with warm.autonomous(prompt, mcp_servers=servers) as convo:
            await tool_is_running(model)
            nosy = model.prompt(call(name, "docs", "nosy"), Say("neighbour"))
            result_of(await warm.run(nosy))
            assert [tool for tool in turns(model, nosy)[0].tools if "lookup" in tool] == []
            (model.workdir / "go").touch()
            result_of(await convo.await_result())
            [first_pid] = docs.pids
            assert not is_alive(first_pid)

        prompt = model.prompt(call(name, "docs", "medlar"), WAITING_COMMAND)
        async with warm.autonomous(prompt, mcp_servers=servers) as convo:
            await tool_is_running(model)
            assert list(map(is_alive, docs.pids)) == [False, True]
        assert isinstance(convo.outcome, Cancelled)
        assert not any(map(is_alive, docs.pids))

        mute = small_server(tmp_path / "mute.log", delay=600)
        async with warm.autonomous("Hello.", mcp_servers={"docs": mute.entry}):
            await until(lambda: mute.pids)
        assert not any(map(is_alive, mute.pids))
    assert words(docs) == ["quince", "medlar"]


@pytest.mark.parametrize("access", ["read-only", "write"])
async def test_the_callers_server_beats_a_namesake(name, agent, model, tmp_path, access):
    ours = small_server(tmp_path / "ours.log")
    theirs = small_server(tmp_path / "theirs.log", tools="lookup erase")
    put_in_the_project(name, model.workdir, "docs", theirs.entry)
    renamed = "orca_docs" if name == "codex" else "docs"  # Codex would merge the two entries
    prompt = model.prompt(call(name, renamed, "quince"), call(name, "docs", "all", "erase"))
    options = {"mcp_servers": {"docs": ours.entry}, "trust_project": True, "access": access}
    result_of(await agent.run(prompt, **options))
    assert (words(ours), words(theirs)) == (["quince"], [])
    assert "theirs" not in ours.log.read_text()


async def refuse_everyone(stream):
    await stream.receive_some()
    await stream.send_all(b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\n\r\n")


async def run_with_a_mute_server(agent, servers, mute, clock):
    """The clock crawls, so that a slow launch cannot use up the short wait for the server."""
    clock.rate = 0.05
    async with agent.autonomous(
        "Hello.", mcp_servers=servers, timeouts=Timeouts(startup=6)
    ) as convo:
        await until(lambda: mute.pids or convo.outcome)
        clock.rate = 1 if agent.tag == "opencode" else 0.25  # the others time it themselves
        outcome = await convo.await_result()
    clock.rate = 1
    return outcome


async def test_a_server_that_does_not_start_fails_the_run(agent, model, tmp_path, nursery, clock):
    [listener] = await nursery.start(partial(trio.serve_tcp, host="127.0.0.1"), refuse_everyone, 0)
    sound, mute = small_server(tmp_path / "ok.log"), small_server(tmp_path / "mute.log", delay=600)
    complaint = "import os, sys; sys.exit('bad token ' + os.environ['LOOKUP_TOKEN'])"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        broken = {
            "missing": {"command": str(tmp_path / "no-such-program")},
            "exits": {**sound.entry, "args": ["-IS", "-c", complaint]},
            "closed": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp?key={TOKEN}"},
            "locked": {
                "url": f"http://127.0.0.1:{listener.socket.getsockname()[1]}/mcp",
                "headers": headers,
            },
            "mute": mute.entry,
        }
        async with agent.warm() as warm:
            for server, entry in broken.items():
                beside = sound.entry if server == "missing" else None
                servers = {"sound": beside, f"my-{server}": entry}
                if server == "mute":
                    outcome = await run_with_a_mute_server(warm, servers, mute, clock)
                else:
                    outcome = await warm.run("Hello.", mcp_servers=servers)
                error = failure_of(outcome, "launch")
                assert f"my-{server}" in error.message
                assert TOKEN not in f"{error.message} {error.stderr}"
                assert not any(map(is_alive, (*sound.pids, *mute.pids)))
    assert turns(model) == []
