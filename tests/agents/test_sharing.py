"""Runs beneath a flow share a server, and are each as a cold one would be."""

import json
import shutil

import pytest
import trio

import orca_trio
from orca_trio import flow
from orca_trio.testing import Say, Shell
from tests.agents.helpers import AWAIT_GO, DESCENDANTS, agent_pids, put, sleepers, turns
from tests.support import result_of, until

pytestmark = pytest.mark.agents

SKILL = "---\nname: bletting\ndescription: How to blet medlars.\n---\nWait."


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("codex", "opencode")]
)
async def test_new_backends_share_a_server_that_keeps_up_with_the_disk(name, model):
    def agent(**options):
        return getattr(orca_trio, name)(**model.options | {"trust_project": True} | options)

    (doomed := model.workdir.with_name("doomed")).mkdir()
    (model.workdir / "AGENTS.md").write_text("Prefer quinces.")
    async with flow(), trio.open_nursery() as nursery:
        result_of(await agent(cwd=doomed).run(model.prompt(Say("one"))))
        pids = agent_pids(model)
        waits = Shell(f"touch waiting; {AWAIT_GO}")
        other = agent().start_soon(nursery, model.prompt(waits, Shell("touch after"), Say("two")))
        await until((model.workdir / "waiting").exists)
        shutil.rmtree(doomed)  # where the server was started
        result_of(await agent(access="full").run(model.prompt(Shell(DESCENDANTS + "sleep 0.3"))))
        assert sleepers(model) == []
        (model.workdir / "go").touch()
        assert result_of(await other.await_result()).output == "two"
        assert (model.workdir / "after").exists()

        (model.workdir / "AGENTS.md").write_text("Prefer damsons.")
        (skill := model.workdir / ".agents/skills/bletting").mkdir(parents=True)
        (skill / "SKILL.md").write_text(SKILL)
        doomed.mkdir()
        result_of(await agent(cwd=doomed).run(model.prompt(Shell("touch anew"))))
        assert (doomed / "anew").exists()
        result_of(await agent().run(model.prompt(Say("three"))))
        shown = turns(model)[-1].text
        assert ("damsons" in shown, "quinces" in shown, "blet" in shown) == (True, False, True)
        assert len(pids) == 1
        assert agent_pids(model) == pids


@pytest.mark.codex
async def test_a_shared_codex_sees_each_change_to_a_folder_of_skills(model):
    agent = orca_trio.codex(**model.options, trust_project=True, access="full")
    folders = (model.workdir / ".agents/skills", model.home / ".codex/skills")
    for number, folder in enumerate(folders):
        put(folder / "old/SKILL.md", SKILL.replace("bletting", f"old{number}"))
    async with flow():
        result_of(await agent.run(model.prompt(Say("one"))))
        for number, folder in enumerate(folders):
            (folder / "old/SKILL.md").unlink()
            put(folder / "new/SKILL.md", SKILL.replace("bletting", f"new{number}"))
            result_of(await agent.run(model.prompt(Say("two"))))
            shown = turns(model)[-1].text
            assert (f"- old{number}:" in shown, f"- new{number}:" in shown) == (False, True)


@pytest.mark.codex
async def test_a_new_login_gets_a_new_codex(model):
    agent = orca_trio.codex(**model.options)
    async with flow():
        result_of(await agent.run(model.prompt(Say("one"))))
        (model.home / ".codex/auth.json").write_text('{"OPENAI_API_KEY": "placeholder"}')
        result_of(await agent.run(model.prompt(Say("two"))))
        assert len(agent_pids(model)) == 2


@pytest.mark.opencode
async def test_an_opencode_with_mcp_servers_in_its_configuration_stays_cold(model):
    servers = {"mcp": {"browser": {"type": "local", "command": ["true"], "enabled": False}}}
    (model.workdir / "opencode.json").write_text(json.dumps(servers))
    async with flow():
        agent = orca_trio.opencode(**model.options, trust_project=True)
        result_of(await agent.run(model.prompt(Say("one"))))
        assert not agent_pids(model)
