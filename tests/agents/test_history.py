"""A job's history on the four real CLIs."""

import pytest

from orca_trio import stage
from orca_trio.testing import Say, Shell
from tests.history.support import job, on_disk, shown, the_folder

pytestmark = pytest.mark.agents


async def test_a_job_keeps_what_its_agent_did_where_the_agent_cannot_reach(
    agent, model, monkeypatch
):
    work = model.workdir
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    async with job(work, env={"DEPLOY_TOKEN": "plainlookingvalue"}):
        folder = the_folder().path
        reach = f"cat {folder}/job.json > read; touch {folder}/planted"
        prompt = model.prompt(Shell(reach), Shell("echo plainlookingvalue"), Say("Done."))
        await stage("look", agent.run, prompt)

    assert ((work / "read").read_text(), (folder / "planted").exists()) == ("", False)
    [run] = shown()["children"][0]["children"]
    commands = [step for step in run["steps"] if step["kind"] == "command"]
    assert [step["text"] for step in commands] == [reach, "echo <DEPLOY_TOKEN>"]
    assert (run["answer"], run["usage"]["output"] > 0) == ("Done.", True)
    assert "plainlookingvalue" not in on_disk()
