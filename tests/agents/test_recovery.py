"""`retry`, `fallback`, `Limits.requests` and `cost_budget` on the real CLIs."""

import pytest

import orca_trio
from orca_trio import (
    Cancelled,
    Limits,
    Retrying,
    ToolCall,
    ToolResult,
    UsageUpdate,
    claude,
    codex,
    fallback,
    flow,
    retry,
)
from orca_trio.testing import Delegate, Say, ScriptedModel, Shell, UsageLimit
from tests.agents.helpers import tokens, tokens_of, turns
from tests.support import collect, failure_of, first, result_of

pytestmark = pytest.mark.agents

PRICED_MODELS = {"claude": "claude-sonnet-4-5", "codex": "gpt-5"}


def note(word):
    return Shell(f"echo {word} >> log")


def notes(model):
    log = model.workdir / "log"
    words = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return words


async def test_a_usage_limit_is_waited_out_and_no_command_is_repeated(name, clock):
    async with ScriptedModel(subscription=True) as model:
        agent = retry(getattr(orca_trio, name)(**model.options, limits=Limits(requests=3)))
        steps = note("one"), UsageLimit(resets_in=7200, times=1), note("two"), Say("finished")
        async with agent.autonomous(model.prompt(*steps)) as convo:
            assert "trying again in" in (await first(convo, Retrying)).message
            before = convo.session_id
            clock.jump(7300)
            result = result_of(await convo.await_result())
        assert (result.output, result.session_id) == ("finished", before)
        assert notes(model) == ["one", "two"]
        assert tokens(result.usage) == tokens_of(3)


@pytest.mark.claude
@pytest.mark.codex
async def test_codex_finishes_what_claude_began_and_keeps_the_session():
    async with ScriptedModel(subscription=True) as model:
        model.when("the job", note("claude"), UsageLimit(resets_in=7200))
        model.when("may be partly done", note("codex"), Say("finished"))
        agent = fallback(retry(claude(**model.options), max_wait=60), codex(**model.options))
        async with agent.session() as session:
            events, outcome = await collect(session, "Do the job.")
            later = result_of(await session.run(model.prompt(Say("still here"))))
        result = result_of(outcome)
        assert (result.backend, result.output, notes(model)) == (
            "codex",
            "finished",
            ["claude", "codex"],
        )
        assert tokens(result.usage) == tokens_of(3)
        assert sum(isinstance(event, Retrying) for event in events) == 1
        assert (later.backend, later.session_id) == ("codex", result.session_id)


async def test_no_tool_call_runs_beyond_the_cap_and_the_session_carries_on(name, agent, model):
    steps, three = [note(n) for n in range(5)], Limits(requests=3)
    async with agent.warm() as warm:
        enough = await warm.run(model.prompt(*steps[:2], Say("done")), limits=three)
        assert (result_of(enough).output, notes(model)) == ("done", ["0", "1"])
        async with warm.session() as session:
            prompt = model.prompt(*steps, Say("done"))
            events, outcome = await collect(session, prompt, limits=three)
            assert not failure_of(outcome, "limit").retryable
            assert notes(model) == ["0", "1", "2"]
            assert (len(turns(model, prompt)), tokens(outcome.usage)) == (3, tokens_of(3))
            calls = [sum(isinstance(e, kind) for e in events) for kind in (ToolCall, ToolResult)]
            assert calls == [3, 3]
            assert result_of(await session.run("Carry on.", limits=three)).output == "done"
            assert notes(model) == ["3", "4"]
        if name != "pi":  # which has no subagents
            failure_of(
                await warm.run(model.prompt(Delegate(model.prompt(*steps))), limits=three), "limit"
            )
            assert len(notes(model)) <= 2


async def test_a_cost_budget_stops_within_one_response(name, agent, model):
    chosen = {"model": PRICED_MODELS.get(name)}  # the scripted home gives the others a price
    async with agent.warm() as warm:
        events, outcome = await collect(warm, model.prompt(note("priced"), Say("done")), **chosen)
        costs = [event.usage.cost_usd for event in events if isinstance(event, UsageUpdate)]
        assert 0 < costs[0] == pytest.approx(result_of(outcome).usage.cost_usd / 2)
        async with flow(cost_budget=1.5 * costs[0]) as spent:
            outcome = await warm.run(model.prompt(*(note(n) for n in range(9))), **chosen)
        if name == "codex":  # the one that has no price of its own
            assert result_of(await warm.run(model.prompt(Say("hi")))).usage.cost_usd is None
    assert isinstance(outcome, Cancelled)
    assert 1.5 * costs[0] <= spent.usage.cost_usd < 3.01 * costs[0]
    assert len(notes(model)) <= 1 + 3
