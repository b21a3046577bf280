"""Many turns on one live process."""

import os
import shutil
import signal

import pytest
import trio

from orca_trio import Cancelled, Failed, Started, TextDelta, Timeouts, UnsupportedFeature
from orca_trio.testing import Answer, Say, Shell, Stall
from tests.agents.helpers import (
    AWAIT_GO,
    LONG_COMMAND,
    Verdict,
    agent_pids,
    everything_running,
    sleepers,
    tokens,
    tokens_of,
    tool_is_running,
    turns,
    unconfined,
)
from tests.support import failure_of, first, result_of

pytestmark = pytest.mark.agents


async def test_turns_share_a_context_and_a_process(agent, model):
    async with agent.session() as session:
        one = result_of(await session.run(model.prompt(Say("one"), text="quince")))
        pids = agent_pids(model)
        two = result_of(await session.run(model.prompt(Say("two"))))
        assert agent_pids(model) == pids
        assert "quince" in turns(model)[-1].text
        assert (one.output, two.output) == ("one", "two")
        assert one.session_id == two.session_id == session.id
        assert tokens(two.usage) == tokens_of(1)
        assert two.usage.cost_usd == pytest.approx(one.usage.cost_usd)
        refused = await session.run("x", access="read-only")
        assert isinstance(refused, Failed)
        assert isinstance(refused.error, UnsupportedFeature)
    assert everything_running(model) == []
    async with agent.session(resume=session.id) as later:
        assert result_of(await later.run(model.prompt(Say("three")))).session_id == session.id
    assert "quince" in turns(model)[-1].text


async def test_a_schema_is_for_one_turn(agent, model):
    answer = Answer({"approved": True, "reasons": [], "score": 2})
    async with agent.session() as session:
        result_of(await session.run(model.prompt(Say("one"), text="quince")))
        typed = result_of(await session.run(model.prompt(answer), schema=Verdict))
        plain = result_of(await session.run(model.prompt(Say("prose"))))
    assert (typed.structured, plain.structured) == (Verdict(True, [], 2), None)
    assert plain.output == "prose"
    assert "quince" in turns(model)[-1].text


async def test_the_turn_after_a_cancel_or_a_timeout_gets_its_own_answer(agent, model, slow_clock):
    async def next_turn_is_right(word):
        assert result_of(await session.run(model.prompt(Say(word)))).output == word

    async with agent.session(access=unconfined(agent)) as session:
        await next_turn_is_right("first")
        pids = agent_pids(model)
        async with session.autonomous(model.prompt(Stall("so far"))) as convo:
            await first(convo, TextDelta)
        await next_turn_is_right("after the stream")
        async with session.autonomous(model.prompt(LONG_COMMAND)) as convo:
            await tool_is_running(model)
        assert isinstance(convo.outcome, Cancelled)
        assert "sleep 600" not in sleepers(model)
        await next_turn_is_right("after the tool")
        failure_of(await session.run(model.prompt(Stall()), timeouts=Timeouts(idle=0.2)), "timeout")
        await next_turn_is_right("after the timeout")
        assert agent_pids(model) == pids
        for delay in (0.0002, 0.001, 0.004):
            with trio.move_on_after(delay):
                await session.run(model.prompt(Shell(f"{AWAIT_GO}; touch too-late")))
            await next_turn_is_right(f"after {delay}")
        result_of(await session.run(model.prompt(Shell("touch go; sleep 0.2"))))
    assert not (model.workdir / "too-late").exists()


async def test_the_turn_after_a_crash_resumes_in_a_new_process(agent, model):
    async with agent.session() as session:
        id = result_of(await session.run(model.prompt(Say("one"), text="quince"))).session_id
        async with session.autonomous(model.prompt(Stall("so far"))) as convo:
            await first(convo, TextDelta)
            os.kill(*agent_pids(model), signal.SIGKILL)
            failure_of(await convo.await_result(), "crashed")
        assert result_of(await session.run(model.prompt(Say("two")))).session_id == id
        os.kill(*agent_pids(model), signal.SIGKILL)  # and between turns, where no turn is lost
        assert result_of(await session.run(model.prompt(Say("three")))).output == "three"
    assert "quince" in turns(model)[-1].text


async def test_a_session_outlives_a_crash_as_its_first_turn_starts(agent, model):
    async with agent.session() as session:
        async with session.autonomous(model.prompt(Stall())) as convo:
            await first(convo, Started)
            os.kill(*agent_pids(model), signal.SIGKILL)
            failure_of(await convo.await_result(), "crashed")
        one = result_of(await session.run(model.prompt(Say("one"), text="quince")))
        two = result_of(await session.run(model.prompt(Say("two"))))
    assert (one.output, two.output, one.session_id) == ("one", "two", two.session_id)
    assert "quince" in turns(model)[-1].text


async def test_a_reused_process_works_where_cwd_leads_now(agent, model):
    first_target, second_target, link = (model.workdir / name for name in ("a", "b", "link"))
    async with agent.warm() as warm:
        for target in (first_target, second_target):
            target.mkdir()
            link.unlink(missing_ok=True)
            link.symlink_to(target)
            result_of(await warm.run(model.prompt(Shell(f"touch in-{target.name}")), cwd=link))
        made = sorted(str(path.relative_to(model.workdir)) for path in model.workdir.glob("?/in-*"))
        assert made == ["a/in-a", "b/in-b"]
        shutil.rmtree(second_target)
        failure_of(await warm.run(model.prompt(Say("ok")), cwd=link), "launch")


async def test_a_cancel_spares_what_an_earlier_turn_left_running(agent, model, slow_clock):
    async with agent.session(access=unconfined(agent)) as session:
        daemon = Shell("setsid sleep 655 >/dev/null 2>&1 </dev/null & sleep 0.1")
        result_of(await session.run(model.prompt(daemon)))
        for _ in range(5):
            async with session.autonomous(model.prompt(Shell("touch running; sleep 600"))) as convo:
                await tool_is_running(model)
                await convo.cancel()
                assert sleepers(model) == ["sleep 655"]
