"""Records each real CLI afresh, and checks that the replay equals the live run.

To renew the transcripts that tests/replay uses, run this with ORCA_UPDATE_TRANSCRIPTS=1.
"""

import os
import shutil

import pytest

from orca_trio import Deny, ToolCall
from orca_trio.testing import Answer, Say, Shell, record, replay
from tests.replay import scenes
from tests.support import collect, result_of

pytestmark = pytest.mark.agents

HOUSE_RULE = "Never feed the orcas."


def facts_in(events):
    """What equality leaves out."""
    return [(e.kind, e.command, e.paths) for e in events if isinstance(e, ToolCall)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=getattr(pytest.mark, n.replace("acp", "opencode")))
        for n in scenes.BACKENDS
    ],
)
async def test_a_replay_equals_the_live_run(name, model, tmp_path):
    scenes.teach(model)
    for file in ("AGENTS.md", "CLAUDE.md"):
        (model.workdir / file).write_text(HOUSE_RULE)
    agent, path = scenes.backend(name, **model.options), tmp_path / "runs.json"
    async with record(path), agent.warm() as warm:
        live = [await scenes.play(warm, prompt) for prompt in scenes.PROMPTS]

    stand_in = await replay(path, agent)
    for prompt, (events, outcome) in zip(scenes.PROMPTS, live, strict=True):
        replayed = await scenes.play(stand_in, prompt)
        assert replayed == (events, outcome)
        assert facts_in(replayed[0]) == facts_in(events)
        assert (replayed[1].usage, replayed[1].session_id) == (outcome.usage, outcome.session_id)
    text = path.read_text()
    assert any(HOUSE_RULE in str(request.body) for request in model.requests)
    assert HOUSE_RULE not in text
    for private in (model.workdir.parent.name, model.env["ANTHROPIC_API_KEY"], model.env["PATH"]):
        assert private not in text
    assert "orca-trio-box-" not in text
    if os.environ.get("ORCA_UPDATE_TRANSCRIPTS"):
        shutil.copyfile(path, scenes.transcript(name))


async def test_a_session_with_a_denial_a_repair_and_an_echoed_key(agent, model, tmp_path):
    key, path = "sk-test-0123456789abcdefghij", tmp_path / "runs.json"
    refused = model.prompt(Shell("touch refused"), Say("fine"))
    repaired = model.prompt(Say("prose"), Say("prose"), Answer({"approved": True, "reasons": []}))
    echoed = model.prompt(Say(key))

    async def deny(request):
        return Deny("not today")

    async def converse(backend):
        async with backend.session(env={"SOME_API_KEY": key}) as session:
            async with session.interactive(refused, on_approval=deny) as convo:
                first = await convo.await_result()
            second = await collect(session, repaired, schema=scenes.Review)
            return first, second, result_of(await session.run(echoed)).output

    async with record(path):
        live = await converse(agent)
    assert [denial.reason for denial in result_of(live[0]).denials] == ["not today"]
    assert live[2] == key
    assert key not in path.read_text()
    assert await converse(await replay(path, agent)) == (*live[:2], "<SOME_API_KEY>")
