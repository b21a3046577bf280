"""What Codex does not say by itself: a long wait, hidden reasoning, a blocked prompt."""

import psutil
import pytest
import trio

from orca_trio import Limits, Notice, Timeouts, codex
from orca_trio.testing import (
    Delegate,
    HttpError,
    ProviderError,
    Say,
    ScriptedModel,
    Shell,
    ThinkSilently,
)
from tests.agents.helpers import tokens_of, tool_is_running, turns
from tests.agents.test_codex import configure
from tests.agents.test_codex_safety import add_users_hooks, hook
from tests.support import collect, failure_of, result_of, until

pytestmark = [pytest.mark.agents, pytest.mark.codex]


async def test_ten_minutes_of_hidden_reasoning_are_no_timeout(model, clock):
    enough = trio.Event()
    prompt = model.prompt(ThinkSilently(until=enough), Say("42"))
    async with codex(**model.options).warm() as warm, warm.autonomous(prompt) as convo:
        await until(lambda: turns(model))
        await trio.sleep(0.5)  # no event marks the start of the reasoning
        for _ in range(6):
            clock.jump(110)
            await trio.sleep(0.2)  # Codex is asked whether it is still there
        enough.set()
        assert result_of(await convo.await_result()).output == "42"


async def test_a_codex_that_freezes_in_hidden_reasoning_is_idle(model, clock):
    async with codex(**model.options).autonomous(model.prompt(ThinkSilently(3600))) as convo:
        await until(lambda: turns(model))
        await trio.sleep(0.5)
        for child in psutil.Process().children(recursive=True):
            if "app-server" in child.cmdline():
                child.suspend()
        clock.jump(160)
        await trio.sleep(0.1)
        clock.jump(300)
        with trio.fail_after(30):
            assert "idle" in failure_of(await convo.await_result(), "timeout").message


async def test_failures_that_look_like_work_or_like_success():
    async with ScriptedModel() as model:
        add_users_hooks(
            model, {"UserPromptSubmit": hook("! grep -q taboo || { echo no >&2; exit 2; }")}
        )
        configure(model, tables='[mcp_servers.dead]\ncommand = "/nonexistent"')
        async with codex(**model.options).warm() as warm, warm.session() as session:
            assert not failure_of(await session.run("A taboo."), "model").retryable
            assert turns(model) == []
            assert result_of(await session.run(model.prompt(Say("hi")))).output == "hi"
            outcome = await session.run(model.prompt(ProviderError("missing_tool_call")))
            assert (failure_of(outcome, "model").retryable, outcome.usage) == (True, tokens_of(1))
            events, outcome = await collect(warm, model.prompt(HttpError(429, retry_after=7200)))
            assert failure_of(outcome, "rate_limited").retry_after == pytest.approx(7200, abs=60)
            for access in ("write", "full"):
                prompt = model.prompt(Shell("sleep 0.2; echo log=$RUST_LOG."))
                events, outcome = await collect(warm, prompt, access=access)
                assert "log=." in turns(model)[-1].text
                assert any("`dead`" in e.message for e in events if isinstance(e, Notice))


async def test_a_cap_can_come_late_in_a_session_and_spares_repeats_and_other_hooks():
    async with ScriptedModel() as model:
        add_users_hooks(model, {"UserPromptSubmit": hook("touch hooked")})
        options = {"access": "full", "extra_args": ["-c", "features.hooks=false"]}
        async with codex(**model.options, **options).session() as session:
            result_of(await session.run(model.prompt(Say("hi")), timeouts=Timeouts(idle=99)))
            prompt = model.prompt(HttpError(500, times=1), Shell("touch a"), Shell("touch b"))
            failure_of(await session.run(prompt, limits=Limits(requests=1)), "limit")
            assert {path.name for path in model.workdir.iterdir()} == {".git", "a"}
            result_of(await session.run(model.prompt(Shell("true"), Say("hi"))))


async def test_a_subagents_response_is_counted_when_its_tool_is_cancelled(model):
    prompt = model.prompt(Delegate(model.prompt(Shell("touch running; sleep 600"))))
    async with codex(**model.options).autonomous(prompt) as convo:
        await tool_is_running(model)
    assert convo.outcome.usage == tokens_of(len(turns(model)))
