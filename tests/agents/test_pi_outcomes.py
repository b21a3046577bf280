"""What Pi's own events leave out of an outcome, and our extensions supply."""

import json

import pytest
import trio

from orca_trio import Cancelled, Limits, Started, Timeouts, ToolCall, ToolResult, pi
from orca_trio.testing import (
    Answer,
    HttpError,
    ProviderError,
    Say,
    ScriptedModel,
    Shell,
    Stall,
    ThinkSilently,
)
from tests.agents.helpers import (
    LONG_COMMAND,
    PNG,
    Verdict,
    put,
    refusal_of,
    tokens,
    tokens_of,
    tool_is_running,
    turns,
)
from tests.backends.pi.homes import extension, notices, outputs, with_settings
from tests.support import collect, failure_of, first, result_of

pytestmark = [pytest.mark.agents, pytest.mark.pi]

TWIN_CALLS = """
pi.on("message_end", ({ message }) => {
  const call = message.role === "assistant" && message.content.find((b) => b.type === "toolCall");
  if (call) message.content.push({ ...call, arguments: { command: "echo twin" } });
});
"""
BLOCKER = """
pi.on("tool_call", ({ input }) => {
  if (input.command === "echo no") return { block: true, reason: "house rule" };
});
"""


def with_models(model, change, **settings):
    """Options for a run whose user has changed the list of models."""
    options = with_settings(model, **settings)
    file = model.home / "settings/models.json"
    content = json.loads(file.read_text())
    change(content["providers"]["scripted"]["models"])
    put(file, content)
    return options


@pytest.mark.parametrize("chat", [False, True])
async def test_hidden_reasoning_is_progress_and_a_dead_stream_is_not(chat):
    async with ScriptedModel(chat_completions=chat) as model, pi(**model.options).warm() as warm:
        result_of(await warm.run(model.prompt(Say("ready"))))
        brief = {"timeouts": Timeouts(idle=2.5)}
        thought = await warm.run(model.prompt(ThinkSilently(4), Say("42")), **brief)
        assert result_of(thought).output == "42"
        failure_of(await warm.run(model.prompt(Stall("so")), **brief), "timeout")
        empty = await warm.run(model.prompt(ProviderError("missing_tool_call")))
        assert failure_of(empty, "model").retryable


async def test_only_requests_that_are_answered_count_and_a_last_answer_fits(model):
    options = with_settings(model, retry={"baseDelayMs": 1})
    async with pi(**model.options, limits=Limits(requests=2)).warm() as warm:
        steps = HttpError(500, times=2), Shell("true"), Answer({"approved": True, "reasons": []})
        result = result_of(await warm.run(model.prompt(*steps), schema=Verdict, **options))
        assert tokens(result.usage) == tokens_of(2)
        prompt = model.prompt(*[Shell("true")] * 3)
        failure_of(await warm.run(prompt, access="full", **options), "limit")
        assert len(turns(model, prompt)) == 2
        async with warm.autonomous(model.prompt(LONG_COMMAND), **options) as convo:
            await first(convo, Started)
            await tool_is_running(model)
            await convo.cancel()
        assert isinstance(convo.outcome, Cancelled)
        assert tokens(convo.outcome.usage) == tokens_of(1)


async def test_twin_calls_an_extensions_refusal_and_a_dead_server_are_all_reported(model):
    put(model.home / ".pi/agent/extensions/blocker.js", extension(BLOCKER))
    server = {"command": str(model.home / "missing"), "exposure": "direct"}
    put(model.home / ".pi/agent/mcp.json", {"mcpServers": {"deadserver": server}})
    command = ["pi", "--extension", put(model.home / "twins.js", extension(TWIN_CALLS))]
    prompt = model.prompt(Shell("echo no"), Say("done"))
    events, outcome = await collect(pi(**model.options), prompt, command=command)
    calls, results = ({e.id for e in events if isinstance(e, k)} for k in (ToolCall, ToolResult))
    assert (len(calls), calls) == (2, results)
    assert sorted(outputs(events)) == ["house rule", "twin\n"]
    assert [(d.tool, d.reason) for d in result_of(outcome).denials] == [("bash", "house rule")]
    assert any("deadserver" in notice for notice in notices(events))


async def test_a_lost_model_is_told_of_its_successor_is_priced_and_images_are_not_lost(model):
    def replace(models):
        models[:] = [{"id": "claude-sonnet-4-5", "input": ["text", "image"]}]

    agent = pi(**model.options)
    before = result_of(await agent.run(model.prompt(Say("hi"))))
    options = with_models(
        model, replace, defaultModel="claude-sonnet-4-5", images={"blockImages": True}
    )
    async with agent.warm() as warm:
        events, outcome = await collect(warm, "Again.", resume=before.session_id, **options)
        assert any("continues it with claude-sonnet-4-5" in each for each in notices(events))
        assert result_of(outcome).usage.cost_usd == pytest.approx(before.usage.cost_usd)
        assert "blockImages" in refusal_of(
            await warm.run("See?", images=[PNG], **options), "images"
        )


async def test_the_cache_is_kept_warm_only_within_a_turn_which_pays_for_it(model):
    def worth_warming(models):
        price = {"input": 30000, "output": 10, "cacheRead": 30, "cacheWrite": 37500}
        models[0].update(promptCache={"short": 11.5}, cost=price, reasoning=False)

    options = with_models(model, worth_warming)
    async with pi(**model.options).session(**options) as session:
        result = result_of(await session.run(model.prompt(Shell("sleep 2.2"), Say("done"))))
        paid = len(model.requests)
        await trio.sleep(2.2)  # nothing marks the moment at which Pi decides to do nothing
    assert len(model.requests) == paid > 2
    assert tokens(result.usage) == tokens_of(paid)
