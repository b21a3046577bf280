"""A host that is short of descriptors waits for them, and can always stop what it started."""

import os
from contextlib import AsyncExitStack, ExitStack

import pytest
import trio
import trio.testing

from orca_trio import command
from orca_trio._process import descriptors
from orca_trio._process.child import SpawnError
from orca_trio._process.descriptors import Allowance, OutOfDescriptors, Rank, nested, stopping
from orca_trio._tasks import QueueTime
from orca_trio._wire.http import Exchange, serve
from orca_trio.adapter import Wrapper
from orca_trio.testing import FakeClaude, Say
from tests.process.conftest import only_free
from tests.support import failure_of, result_of, until

pytestmark = pytest.mark.usefixtures("lab")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(descriptors, "_PATIENCE_SECONDS", 0.1)


def agent(lab, *, idle=False):
    return lab.spawn("cat", is_idle=lambda: idle)


async def all_at_once(count, job):
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(job)


async def test_three_hundred_commands_take_turns():
    results = []

    async def job():
        results.append(await command().run(["cat"], stdin="ok"))

    with only_free(100):
        await all_at_once(300, job)
    assert [result.unwrap().stdout for result in results] == ["ok"] * 300


async def test_runs_take_turns():
    outcomes = []

    async def job():
        outcomes.append(await FakeClaude(Say("ok")).run("go"))

    with only_free(45):
        await all_at_once(12, job)
    assert [result_of(outcome).output for outcome in outcomes] == ["ok"] * 12


@pytest.mark.parametrize("idle", [False, True])
async def test_what_running_agents_need_is_not_stuck_behind_those_that_wait(lab, idle):
    finished = []

    async def job(depth=2):
        async with agent(lab, idle=idle):
            with nested():
                finished.append((await command().run(["true"])).is_ok())
                if depth:
                    await job(depth - 1)

    with only_free(120):
        await all_at_once(40, job)
    assert finished == [True] * 120


async def test_busy_agents_leave_the_application_some_descriptors(lab):
    running = []

    async def job():
        async with agent(lab) as child:
            running.append(child)
            await trio.sleep_forever()

    with only_free(240):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(all_at_once, 100, job)
            await until(lambda: len(running) >= 25)
            with ExitStack() as files:
                for _ in range(40):
                    files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            nursery.cancel_scope.cancel()
    assert len(running) < 40


async def test_the_queue_is_fair_cancellable_and_not_timed(mock_clock):
    served, scopes, clocks = [], {}, {}

    async def job(name):
        clocks[name] = QueueTime()
        clocks[name].adopt_task()
        allowance = Allowance(20, Rank.AGENT)
        with trio.CancelScope() as scopes[name]:
            await allowance.acquire()
            served.append(name)
        allowance.release()

    with only_free(30):
        await (holder := Allowance(20, Rank.AGENT)).acquire()
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(job, name)
                await trio.testing.wait_all_tasks_blocked()
            scopes["a"].cancel()
            mock_clock.jump(100)
            holder.release()
    assert served == ["b", "c", "d"]
    assert clocks["d"].seconds == 100


async def test_with_nothing_to_wait_for_a_run_fails_at_once():
    backend = FakeClaude(Say("ok"))
    with only_free(4), trio.fail_after(10):
        outcome, result = await backend.run("go"), await command().run(["true"])
    assert "ulimit -n" in failure_of(outcome, "launch").message
    assert "ulimit -n" in result.err().stderr


@pytest.mark.usefixtures("impatient")
async def test_idle_agents_are_not_waited_for_without_end(lab):
    with only_free(60), trio.fail_after(30):
        async with AsyncExitStack() as stack:
            with pytest.raises(SpawnError, match="ulimit -n"):  # noqa: PT012
                while True:
                    await stack.enter_async_context(agent(lab, idle=True))
            assert (await command().run(["true"])).is_ok()


async def status_from(port, turn_queue=None):
    with Exchange(turn_queue) as exchange:
        return await exchange.request(port, "GET", "/", {})


async def serving(nursery):
    async def answer(request, client):
        await client.send_nothing(204)

    return int((await nursery.start(serve, answer)).rpartition(":")[2])


async def test_requests_take_turns():
    statuses = []

    async def job():
        statuses.append(await status_from(port))

    async with trio.open_nursery() as nursery:
        port = await serving(nursery)
        with only_free(40):
            await all_at_once(200, job)
        nursery.cancel_scope.cancel()
    assert statuses == [204] * 200


async def test_at_the_limit_a_request_to_stop_goes_ahead_of_those_that_wait(lab, caplog):
    async with agent(lab), trio.open_nursery() as nursery:
        port = await serving(nursery)
        await (slow_request := Allowance(1, Rank.REQUEST)).acquire()
        slow_request.opened()
        with only_free(0) as held, trio.fail_after(10):
            nursery.start_soon(status_from, port)
            await trio.testing.wait_all_tasks_blocked()

            async def abort():
                with stopping():
                    assert await status_from(port) == 204
                nursery.cancel_scope.cancel()

            nursery.start_soon(abort)
            await trio.testing.wait_all_tasks_blocked()
            os.close(held.pop())  # for the server, which is in this process too
            try:
                await trio.sleep_forever()
            finally:
                slow_request.release()
    assert caplog.records == []


async def test_a_request_with_no_descriptor_does_not_blame_the_server():
    async with trio.open_nursery() as nursery:
        port = await serving(nursery)
        with only_free(0), pytest.raises(OutOfDescriptors, match="ulimit -n"):
            await status_from(port)
        nursery.cancel_scope.cancel()


async def test_turns_that_wait_for_a_socket_hold_up_nothing_and_can_be_withdrawn():
    begun, may_end, last, results = [], trio.Event(), trio.CancelScope(), []

    async def long_turn(request, client):
        begun.append(request)
        await may_end.wait()
        await client.send_nothing(204)

    async def turn(queue):
        try:
            results.append(await status_from(slow_port, queue))
        except OutOfDescriptors:
            results.append("withdrawn")

    async with trio.open_nursery() as servers:
        port = await serving(servers)
        slow_port = int((await servers.start(serve, long_turn)).rpartition(":")[2])
        with only_free(100), trio.fail_after(30):
            async with trio.open_nursery() as turns:
                for count in range(1, 101):
                    turns.start_soon(turn, last if count == 100 else trio.CancelScope())
                    await trio.testing.wait_all_tasks_blocked()
                assert 0 < len(begun) < 50
                assert await status_from(port) == 204
                assert (await command().run(["true"])).is_ok()
                last.cancel()
                await until(lambda: results)
                may_end.set()
        servers.cancel_scope.cancel()
    assert results == ["withdrawn"] + [204] * 99


@pytest.mark.usefixtures("impatient")
async def test_a_run_does_not_wait_for_ever_behind_open_sessions():
    backend, outcomes = FakeClaude(Say("ok")), []
    with only_free(40), trio.fail_after(20):
        async with AsyncExitStack() as stack:
            while not outcomes or outcomes[-1].type == "success":
                session = await stack.enter_async_context(backend.session())
                outcomes.append(await session.run("go"))
    assert len(outcomes) > 1
    assert "ulimit -n" in failure_of(outcomes[-1], "launch").message


async def test_idle_warm_processes_make_room_for_runs_that_wait(lab):
    with only_free(80), trio.fail_after(25):  # less than the wait for sessions that stay idle
        async with FakeClaude(Say("ok")).warm(limit=40) as warm, trio.open_nursery() as nursery:
            convos = [warm.start_soon(nursery, "go") for _ in range(40)]
    assert [convo.outcome.type for convo in convos] == ["success"] * 40


async def test_a_wrapper_can_start_another_run_while_its_own_holds_a_process(lab):
    class Judged(Wrapper):
        async def drive(self, turn):
            reply = await super().drive(turn)
            result_of(await self.inner.run("judge"))
            return reply

    with only_free(120), trio.fail_after(25):
        async with trio.open_nursery() as nursery:
            convos = [Judged(FakeClaude(Say("ok"))).start_soon(nursery, "go") for _ in range(30)]
    assert [convo.outcome.type for convo in convos] == ["success"] * 30
