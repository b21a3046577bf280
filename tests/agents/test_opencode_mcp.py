"""`mcp_servers=` on OpenCode, which keeps servers by directory and knows tools only by name."""

import sys

import psutil
import pytest

from orca_trio import ToolCall, opencode
from orca_trio.testing import CallTool, Delegate, Say
from tests.agents.helpers import agent_pids, put, refusal_of, tool_is_running, turns
from tests.agents.test_mcp import WAITING_COMMAND, small_server, words
from tests.support import collect, failure_of, is_alive, result_of, until

pytestmark = [pytest.mark.agents, pytest.mark.opencode]


def polite_server(log):
    """It ends with its input. It also floods its stderr, and leaves a process behind."""
    server = small_server(log)
    script = log.with_suffix(".py")
    opening = """import subprocess, sys
sys.stderr.write("x" * 2_000_000)
subprocess.Popen(["sleep", "655"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
"""
    script.write_text(opening + script.read_text())
    return server


def look_up(word, server="docs"):
    return CallTool(f"{server}_lookup", {"word": word})


async def test_each_conversation_has_its_own_servers_even_without_the_plugin(model, tmp_path):
    docs = polite_server(tmp_path / "docs.log")
    without = {"extra_args": ["--pure"], "sandbox": False}
    agent = opencode(**model.options, **without, mcp_servers={"docs": docs.entry})
    async with agent.warm() as warm:
        async with warm.autonomous(model.prompt(WAITING_COMMAND, look_up("quince"))) as convo:
            await tool_is_running(model)
            prompt = model.prompt(look_up("medlar"), Delegate(model.prompt(look_up("sloe"))))
            events, outcome = await collect(warm, prompt, access="read-only")
            assert list(result_of(outcome).denials) == []
            assert [e.kind for e in events if isinstance(e, ToolCall)] == ["mcp", "agent", "mcp"]
            assert list(map(is_alive, docs.pids)) == [True, False]
            [left_behind] = psutil.Process(docs.pids[0]).children()
            (model.workdir / "go").touch()
            result_of(await convo.await_result())
        assert not any(map(is_alive, (*docs.pids, left_behind.pid)))
        pids = agent_pids(model)
        async with warm.session() as session:
            result_of(await session.run("Hello."))
            psutil.Process(docs.pids[2]).kill()
            await until(lambda: not psutil.pid_exists(docs.pids[2]))
            result_of(await session.run(model.prompt(look_up("rowan"))))
        assert (len(docs.pids), len(pids), agent_pids(model)) == (4, 2, pids)
    assert words(docs) == ["medlar", "sloe", "quince", "rowan"]


async def test_a_name_that_could_be_anothers_is_not_exempt(model, tmp_path):
    ours, theirs = polite_server(tmp_path / "ours.log"), small_server(tmp_path / "theirs.log")
    local = {"type": "local", "command": [sys.executable, *theirs.entry["args"]]}
    config = {"mcp": {"docs_old": local}, "permission": {"docs_*": "ask"}}
    put(model.workdir / "opencode.json", config)
    options = {"trust_project": True, "access": "read-only"}
    async with opencode(**model.options, **options).warm() as warm:
        task = Delegate(model.prompt(look_up("medlar")))
        prompt = model.prompt(look_up("quince"), task, look_up("sloe", "docs_old"), Say("done"))
        result_of(await warm.run(prompt, mcp_servers={"docs": ours.entry}))
        assert (words(ours), words(theirs)) == (["quince", "medlar"], [])
        assert "docs_old_lookup" not in turns(model)[0].tools
        missing = {name: {"command": "no-such-program"} for name in ("one", "two")}
        error = failure_of(await warm.run("Hello.", mcp_servers=missing), "launch")
        assert "there is no program 'no-such-program'" in error.message
        hidden = await warm.run("Hello.", mcp_servers={"docs_old_too": ours.entry})
        assert "rename" in refusal_of(hidden, "mcp_servers")
