"""Cancellation, timeouts and a killed host leave nothing alive, and the session resumable."""

import json
import sys

import pytest
import trio

from orca_trio import Cancelled, Started, TextDelta, Timeouts, ToolCall
from orca_trio.testing import Say, Shell, Stall
from tests.agents.helpers import (
    AWAIT_GO,
    DESCENDANTS,
    LONG_COMMAND,
    everything_running,
    sleepers,
    tool_is_running,
    turns,
    unconfined,
)
from tests.support import failure_of, first, result_of, until

pytestmark = pytest.mark.agents


async def assert_gone_and_resumable(agent, model, outcome):
    assert everything_running(model) == []
    resumed = await agent.run(model.prompt(Say("back")), resume=outcome.session_id)
    assert result_of(resumed).output == "back"
    assert result_of(resumed).session_id == outcome.session_id


async def test_cancel_before_the_first_event(agent, model):
    async with agent.autonomous(model.prompt(Shell("touch too-late"))) as convo:
        await until(lambda: everything_running(model))
        await convo.cancel("early")
    assert convo.outcome == Cancelled("early")
    assert everything_running(model) == []
    assert not (model.workdir / "too-late").exists()


async def test_cancel_as_soon_as_it_has_started(agent, model):
    async with agent.autonomous(model.prompt(Stall())) as convo:
        await first(convo, Started)
        await convo.cancel()
    assert convo.outcome == Cancelled()
    await assert_gone_and_resumable(agent, model, convo.outcome)


async def test_cancel_mid_stream(agent, model):
    async with agent.autonomous(model.prompt(Stall("so far"), text="quince")) as convo:
        await first(convo, TextDelta)
        await convo.cancel("enough")
    assert convo.outcome == Cancelled("enough")
    await assert_gone_and_resumable(agent, model, convo.outcome)
    assert "quince" in turns(model)[-1].text


async def test_cancel_mid_tool(name, agent, model):
    bound, seconds = 0.5 if name == "claude" else 1.0, []
    while len(seconds) < 8 and min(seconds, default=bound) >= bound:  # a busy machine gets retries
        async with agent.autonomous(model.prompt(LONG_COMMAND)) as convo:
            await tool_is_running(model)
            began = trio.current_time()
            await convo.cancel("stop")
            seconds.append(trio.current_time() - began)
            assert everything_running(model) == []
        assert convo.outcome == Cancelled("stop")
    assert min(seconds) < bound
    await assert_gone_and_resumable(agent, model, convo.outcome)


async def test_an_outer_scope_cancels_mid_tool(agent, model):
    with trio.CancelScope() as scope:
        async with agent.autonomous(model.prompt(LONG_COMMAND), access=unconfined(agent)) as convo:
            await tool_is_running(model)
            await until(lambda: len(sleepers(model)) >= 4)
            scope.cancel()
            await convo.await_result()
    assert scope.cancelled_caught
    assert isinstance(convo.outcome, Cancelled)
    assert convo.signal.aborted
    assert everything_running(model) == []


async def test_daemons_end_with_a_successful_run_unless_kept(agent, model):
    detach = "setsid sh -c ': > go; exec sleep 600' >/dev/null 2>&1 </dev/null"
    prompt = model.prompt(Shell(f"{detach} & {AWAIT_GO}"))
    result_of(await agent.run(prompt, access=unconfined(agent), keep_daemons=True))
    [daemon] = everything_running(model)
    try:
        result_of(
            await agent.run(model.prompt(Shell(DESCENDANTS + "true")), access=unconfined(agent))
        )
        assert everything_running(model) == [daemon]
    finally:
        daemon.kill()
    await until(lambda: not everything_running(model))


async def test_startup_timeout(agent, model):
    async with agent.autonomous(model.prompt(Stall()), timeouts=Timeouts(startup=0.02)) as convo:
        assert "startup" in failure_of(await convo.await_result(), "timeout").message
    assert not convo.signal.aborted
    assert everything_running(model) == []


async def test_idle_timeout_spares_a_silent_tool_but_not_a_stalled_model(agent, model, clock):
    prompt = model.prompt(Shell(f"touch running; {AWAIT_GO}; touch survived"), Stall("so far"))
    async with agent.autonomous(prompt, timeouts=Timeouts(idle=100)) as convo:
        await first(convo, ToolCall)
        await tool_is_running(model)
        clock.jump(250)
        (model.workdir / "go").touch()
        await first(convo, TextDelta)
        clock.jump(101)
        message = failure_of(await convo.await_result(), "timeout").message
    assert "idle" in message
    assert "TextDelta" in message
    assert (model.workdir / "survived").exists()
    assert not convo.signal.aborted
    await assert_gone_and_resumable(agent, model, convo.outcome)


async def test_total_timeout_mid_tool(agent, model, clock):
    async with agent.autonomous(model.prompt(LONG_COMMAND), timeouts=Timeouts(total=200)) as convo:
        await first(convo, ToolCall)
        await tool_is_running(model)
        clock.jump(200)
        assert "total" in failure_of(await convo.await_result(), "timeout").message
    assert not convo.signal.aborted
    await assert_gone_and_resumable(agent, model, convo.outcome)


HOST = """
import json, sys, trio, orca_trio
name, prompt, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
trio.run(getattr(orca_trio, name)(**options).run, prompt)
"""


async def test_a_killed_host_leaves_nothing(name, agent, model):
    prompt = model.prompt(LONG_COMMAND, Shell("touch too-late"))
    options = json.dumps({**model.options, "access": unconfined(agent)}, default=str)
    argv = [sys.executable, "-c", HOST, name, prompt, options]
    host = await trio.lowlevel.open_process(argv)
    try:
        await tool_is_running(model)
    finally:
        host.kill()
        with trio.CancelScope(shield=True):
            await host.wait()
    await until(lambda: not everything_running(model), seconds=2)
    assert not (model.workdir / "too-late").exists()
    assert list((model.home.parent / "tmp").glob("orca*")) == []
