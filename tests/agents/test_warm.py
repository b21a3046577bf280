"""Independent conversations on processes that are used again."""

import contextlib
import gc
import os
import random
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import trio
import trio.testing

import orca_trio
from orca_trio import Cancelled, Success, TextDelta, Timeouts
from orca_trio.testing import Delegate, Say, Shell, Stall
from tests.agents.helpers import (
    AWAIT_GO,
    DESCENDANTS,
    LONG_COMMAND,
    agent_pids,
    alt_model,
    converse,
    everything_running,
    instructions_file,
    put,
    sleepers,
    tokens,
    tokens_of,
    tool_is_running,
    turns,
    unconfined,
)
from tests.support import failure_of, first, result_of, until

pytestmark = pytest.mark.agents

on_shared_servers = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("codex", "opencode")]
)
# The pause lets each child leave the shell's session before the shell exits.
DAEMONS = Shell(DESCENDANTS + "sleep 0.3")
KEPT_DAEMON = Shell("setsid sleep 699 >/dev/null 2>&1 & sleep 0.3")


async def test_a_warm_conversation_is_fresh(name, agent, model):
    instructions = model.workdir / instructions_file(name)
    instructions.write_text("Prefer quinces.")
    (model.workdir / "sub").mkdir()
    async with agent.warm() as warm:
        one = result_of(await warm.run(model.prompt(Shell("cd sub"), Say("one"), text="medlar")))
        pids = agent_pids(model)
        assert "Prefer quinces." in turns(model)[-1].text
        instructions.write_text("Prefer damsons.")
        (model.workdir / "newly-untracked.txt").touch()
        two = result_of(await warm.run(model.prompt(Shell("touch here"), Say("two"))))
        assert agent_pids(model) == pids
        shown = turns(model)[-1].text
        # Another process can take the first conversation up while this one stays warm.
        result_of(await agent.run(model.prompt(Say("three")), resume=one.session_id))
        assert "medlar" in turns(model)[-1].text
    assert "Prefer damsons." in shown
    assert "Prefer quinces." not in shown
    assert "medlar" not in shown
    assert ("newly-untracked.txt" in shown) == (name == "claude")  # the rest show no git status
    assert (model.workdir / "here").exists()
    assert one.session_id != two.session_id
    assert tokens(two.usage) == tokens_of(2)
    assert two.usage.cost_usd == pytest.approx(one.usage.cost_usd)


@pytest.mark.pi
async def test_a_warm_pi_runs_an_extension_as_it_now_is(model):
    source = 'export default (pi) => pi.on("before_agent_start", () => ({systemPrompt: "%s"}))'
    async with orca_trio.pi(**model.options).warm() as warm:
        for fruit in ("quince", "greengage"):
            put(model.home / ".pi/agent/extensions/fruit.ts", source % fruit)
            result_of(await warm.run(model.prompt(Say("done"))))
            assert fruit in turns(model)[-1].text


async def test_each_conversation_has_its_own_options(name, agent, model):
    other = model.workdir / "other"
    other.mkdir()

    async def note(file, **options):
        result_of(await warm.run(model.prompt(Shell(f'echo "$WORD" > {file}')), **options))
        return turns(model)[-1]

    async with agent.warm() as warm:
        assert (await note("a", cwd=other, model=alt_model(name))).model == "scripted-alt"
        assert "Rhyme." in (await note("b", access="read-only", system_prompt="Rhyme.")).text
        await note("c", env={"WORD": "quince"})
        plain = await note("d")
    assert plain.model != "scripted-alt"
    assert "Rhyme." not in plain.text
    assert (other / "a").exists()
    assert not (model.workdir / "b").exists()
    assert [(model.workdir / file).read_text() for file in "cd"] == ["quince\n", "\n"]


async def test_leftovers_end_with_the_conversation_and_idle_processes_retire(agent, model, clock):
    async with agent.warm(idle_timeout=1000) as warm:
        result_of(
            await warm.run(model.prompt(Shell(DESCENDANTS + "true")), access=unconfined(agent))
        )
        assert sleepers(model) == []
        assert agent_pids(model)
        await trio.testing.wait_all_tasks_blocked()
        clock.jump(1000)
        await until(lambda: not everything_running(model))


async def test_cancelling_one_conversation_stops_its_tool_and_spares_the_other(agent, model):
    waits = Shell("touch waiting; while [ ! -e go ]; do sleep 0.05; done")
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        other = warm.start_soon(
            nursery, model.prompt(waits, Say("spared")), access=unconfined(agent)
        )
        await until((model.workdir / "waiting").exists)
        async with warm.autonomous(model.prompt(LONG_COMMAND), access=unconfined(agent)):
            await tool_is_running(model)
        assert "sleep 600" not in sleepers(model)
        (model.workdir / "go").touch()
        assert result_of(await other.await_result()).output == "spared"
        assert sleepers(model) == []


async def never_asked(question):
    raise AssertionError(question)


@on_shared_servers
async def test_leftovers_end_with_their_own_conversation_on_a_server_in_use(agent, model):
    async with (
        agent.warm() as warm,
        warm.session(access="full") as idle,
        trio.open_nursery() as nursery,
    ):
        result_of(await idle.run(model.prompt(KEPT_DAEMON)))
        waits = model.prompt(Shell(f"touch running; {AWAIT_GO}"), Say("spared"))
        busy = warm.start_soon(nursery, waits, access="full")
        await tool_is_running(model)
        pids = agent_pids(model)

        for step in (DAEMONS, Delegate(model.prompt(DAEMONS))):
            result_of(await warm.run(model.prompt(step), access="full"))
            assert sleepers(model) == ["sleep 699"]
        for step in (LONG_COMMAND, Delegate(model.prompt(LONG_COMMAND))):
            async with warm.autonomous(model.prompt(step), access="full"):
                await tool_is_running(model)
            assert sleepers(model) == ["sleep 699"]
        async with warm.session(access="full") as session:
            result_of(await session.run(model.prompt(DAEMONS)))
            # Codex loads the thread again for a turn that can be asked questions.
            result_of(await converse(session, "go on", on_question=never_asked))
            assert "sleep 603" in sleepers(model)
        assert sleepers(model) == ["sleep 699"]
        result_of(await warm.run(model.prompt(DAEMONS), resume=idle.id, fork=True, access="full"))
        assert sleepers(model) == ["sleep 699"]

        (model.workdir / "go").touch()
        assert result_of(await busy.await_result()).output == "spared"
        assert agent_pids(model) == pids
        assert len(pids) == 1


@on_shared_servers
async def test_keep_daemons_spares_leftovers_on_a_server_in_use(name, model):
    agent = getattr(orca_trio, name)(**model.options, keep_daemons=True, access="full")
    try:
        async with agent.warm() as warm, warm.session() as idle:
            result_of(await idle.run("hi"))
            result_of(await warm.run(model.prompt(KEPT_DAEMON)))
            assert sleepers(model) == ["sleep 699"]
    finally:
        for process in everything_running(model):
            process.kill()
    await until(lambda: not everything_running(model))


@on_shared_servers
async def test_a_command_that_is_slow_to_stop_costs_an_idle_session_nothing(agent, model):
    stubborn = Shell("trap '' TERM INT HUP; touch running; sleep 600")
    async with agent.warm() as warm, warm.session(access="full") as idle:
        result_of(await idle.run(model.prompt(KEPT_DAEMON)))
        async with warm.autonomous(model.prompt(stubborn), access="full") as convo:
            await tool_is_running(model)
        assert isinstance(convo.outcome, Cancelled)
        assert sleepers(model) == ["sleep 699"]


@on_shared_servers
async def test_one_runs_trouble_fails_no_other(agent, model):
    (first_folder := model.workdir / "first").mkdir()
    (doomed := model.workdir / "doomed").mkdir()
    (latin := model.workdir / os.fsdecode(b"caf\xe9")).mkdir()
    (link := model.workdir / "link").symlink_to(latin)
    waits = model.prompt(Shell(f"touch running; {AWAIT_GO}"), Say("spared"))
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        assert "UTF-8" in failure_of(await warm.run("x", cwd=latin), "launch").message
        result_of(await warm.run("x", cwd=first_folder))
        shutil.rmtree(first_folder)
        other = warm.start_soon(nursery, waits)
        await tool_is_running(model)
        pids = agent_pids(model)

        assert "UTF-8" in failure_of(await warm.run("x", cwd=latin), "launch").message
        if not isinstance(linked := await warm.run("x", cwd=link), Success):
            failure_of(linked, "launch")
        result_of(await warm.run(model.prompt(Delegate(model.prompt(Shell("touch made"))))))
        assert (model.workdir / "made").exists()
        async with warm.autonomous(model.prompt(Stall("so far")), cwd=doomed) as convo:
            await first(convo, TextDelta)
            shutil.rmtree(doomed)
        assert isinstance(convo.outcome, Cancelled)
        hurried = Timeouts(cleanup=0.001)
        async with warm.autonomous(model.prompt(LONG_COMMAND), timeouts=hurried, access="full"):
            await tool_is_running(model)
        await until(lambda: not sleepers(model))

        assert agent_pids(model) == pids
        (model.workdir / "go").touch()
        assert result_of(await other.await_result()).output == "spared"


def freeze(model):
    """Stop the server and its launcher, as a deadlock would, and give their ids."""
    pids = agent_pids(model)
    for process in everything_running(model):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    return pids


@on_shared_servers
async def test_a_frozen_server_costs_one_timeout(agent, model):
    brief = Timeouts(startup=0.5)
    async with agent.warm() as warm:
        earlier = result_of(await warm.run("quince"))
        frozen = freeze(model)
        failure_of(await warm.run("x", resume=earlier.session_id, timeouts=brief), "timeout")
        result_of(await warm.run("medlar", resume=earlier.session_id))
        assert "quince" in turns(model)[-1].text
        assert not frozen & agent_pids(model)


@on_shared_servers
async def test_sessions_on_a_frozen_server_carry_on_in_a_new_one(agent, model):
    brief = Timeouts(startup=0.5)
    async with agent.warm() as warm, warm.session() as one, warm.session() as other:
        result_of(await one.run("quince"))
        result_of(await other.run("medlar"))
        frozen = freeze(model)
        failure_of(await warm.run("x", timeouts=brief), "timeout")
        result_of(await warm.run("x"))
        # On Codex, the frozen server holds the lock of each session's thread.
        for session, word in ((one, "quince"), (other, "medlar")):
            result_of(await session.run("go on"))
            assert word in turns(model)[-1].text
        assert not frozen & agent_pids(model)


async def test_a_crash_fails_its_conversations_and_no_later_ones(name, agent, model):
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        convos = [warm.start_soon(nursery, model.prompt(Stall("so far"))) for _ in range(2)]
        for convo in convos:
            await first(convo, TextDelta)
        assert len(agent_pids(model)) == (1 if name in ("codex", "opencode") else 2)
        for pid in agent_pids(model):
            os.kill(pid, signal.SIGKILL)
        for convo in convos:
            failure_of(await convo.await_result(), "crashed")
        assert result_of(await warm.run(model.prompt(Say("later")))).output == "later"


async def test_closing_cancels_conversations_that_others_own(agent, model):
    async with trio.open_nursery() as nursery:
        async with agent.warm() as warm:
            convo = warm.start_soon(nursery, model.prompt(LONG_COMMAND))
            await tool_is_running(model)
        assert isinstance(convo.outcome, Cancelled)
        assert everything_running(model) == []


def footprint(model):
    gc.collect()
    host = psutil.Process()
    pipes = [fd for fd in os.listdir("/dev/fd") if not _is_socket(fd)]  # the model's come and go
    return len(pipes), len(agent_pids(model)), host.memory_info().rss


def _is_socket(descriptor):
    return Path("/dev/fd", descriptor).is_socket()


@pytest.mark.timeout(900)
async def test_200_turns_with_random_cancels(agent, model):
    dice = random.Random(7)
    finished = 0

    async def turn(number):
        model.requests.clear()  # the stand-in's own log is not the runtime's memory
        prompt = model.prompt(Say(f"<{number}>", repeat=3, gap=0.005))
        async with warm.autonomous(prompt) as convo:
            with trio.move_on_after(dice.uniform(0, 0.15) if dice.random() < 0.3 else 120):
                await convo.await_result()
        texts = {event.text async for event in convo.events() if isinstance(event, TextDelta)}
        assert texts <= {f"<{number}>"}
        assert isinstance(convo.outcome, Success | Cancelled), convo.outcome
        if isinstance(convo.outcome, Success):
            assert convo.outcome.result.output == f"<{number}>" * 3
        return isinstance(convo.outcome, Success)

    async with agent.warm(limit=1) as warm:
        for number in range(200):
            finished += await turn(number)
            if number in (20, 199):
                result_of(await warm.run(model.prompt(Say("settle"))))
            if number == 20:
                pipes, processes, memory = footprint(model)
        pipes_after, processes_after, memory_after = footprint(model)
    assert 100 < finished < 200
    assert (pipes_after, processes_after) == (pipes, processes)
    assert memory_after - memory < 15 * 2**20
