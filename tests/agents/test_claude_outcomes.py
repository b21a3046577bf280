"""The outcomes that depend on what only Claude Code does."""

import json

import pytest

from orca_trio import Limits, Notice, claude
from orca_trio.testing import Answer, Delegate, Say, Shell, WriteFile
from tests.agents.helpers import Verdict, tokens, tokens_of, turns
from tests.support import collect, failure_of, result_of

pytestmark = [pytest.mark.agents, pytest.mark.claude]


async def test_the_cap_is_exact_for_subagents_and_structured_answers(model):
    delegating = Delegate(model.prompt(Shell("true"), Say("found"))), Say("done")
    async with claude(**model.options, access="read-only").warm() as warm:
        for most in (1, 2, 3, 4):
            before = len(turns(model))
            outcome = await warm.run(model.prompt(*delegating), limits=Limits(requests=most))
            assert len(turns(model)) - before == most
            if most < 4:
                failure_of(outcome, "limit")
                assert tokens(outcome.usage) == tokens_of(most)
        assert result_of(outcome).output == "done"
        refused = result_of(await warm.run(model.prompt(WriteFile("file", ""))))
        assert [denial.tool for denial in refused.denials] == ["Write"]
    prompt = model.prompt(Answer({"approved": True, "reasons": []}))
    outcome = await claude(**model.options).run(prompt, schema=Verdict, limits=Limits(requests=1))
    assert result_of(outcome).structured.approved
    prompt = model.prompt(Say("Mere prose."), Say("More."))
    outcome = await claude(**model.options).run(prompt, schema=Verdict, limits=Limits(requests=1))
    failure_of(outcome, "limit")
    assert tokens(outcome.usage) == tokens_of(1)


async def test_a_blocked_prompt_fails_and_a_degraded_start_is_told(model):
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "exit 2"}]}]}
    servers = {"mcpServers": {"quince": {"command": "/nonexistent"}}}
    flags = [f"--mcp-config={json.dumps(servers)}"]
    (model.workdir / ".claude").mkdir()
    (model.workdir / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    agent = claude(**model.options, extra_args=flags, trust_project=True)
    events, outcome = await collect(agent, "go", env={"CLAUDE_CODE_OAUTH_TOKEN": "placeholder"})
    assert not failure_of(outcome, "model").retryable
    assert turns(model) == []
    told = " ".join(event.message for event in events if isinstance(event, Notice))
    assert "'quince'" in told
    assert "ANTHROPIC_API_KEY" in told
