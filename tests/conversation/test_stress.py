"""One run's trouble stays its own, and the host's trouble is not blamed on the agent."""

import dataclasses
import math
import os
import threading
import time
from contextlib import asynccontextmanager

import attrs
import pytest
import trio
import trio.testing

from orca_trio import (
    ApprovalRequest,
    BackendFailed,
    Deny,
    Err,
    Notice,
    Ok,
    Question,
    Started,
    TextDelta,
    Timeouts,
    ToolResult,
)
from orca_trio._tasks import queueing
from orca_trio.adapter import Backend, Reply, Transport
from orca_trio.testing import Answer, CallTool, FakeBackend, FakeClaude, Say
from tests.conversation.adapters import Connected, Driven, Echo
from tests.support import collect, failure_of, result_of


@attrs.define(eq=False)
class Server(Transport):
    open: bool = True
    frozen: bool = False
    released: list = attrs.Factory(list)

    async def release(self, session_id):
        await trio.sleep(math.inf if self.frozen or session_id == "stuck" else 1)
        self.released.append(session_id)


class Servers(Backend):
    """The prompt names the session. "long" takes a minute."""

    tag = "servers"
    supports = frozenset({"resume"})
    shares_transport = True

    def __init__(self, **options):
        super().__init__(**options)
        self.servers = []

    @asynccontextmanager
    async def connect(self, options):
        self.servers.append(server := Server())
        try:
            yield server
        finally:
            server.open = False

    async def drive(self, turn):
        await trio.sleep(math.inf if turn.transport.frozen else 0)
        turn.emit(Started(turn.options.resume or turn.prompt))
        if turn.prompt == "raises":
            turn.on_cleanup(fail_to_clean_up)
        if turn.prompt == "hangs":
            turn.on_cleanup(trio.sleep_forever)
        await trio.sleep(60 if turn.prompt == "long" else 0)
        return Ok(Reply("ok"))


async def fail_to_clean_up():
    raise OSError("no descriptor is left")


@pytest.mark.parametrize("trouble", ["raises", "hangs", "stuck", "slow"])
async def test_a_failed_cleanup_on_a_shared_transport_fails_only_its_run(trouble, autojump_clock):
    agent = Servers()
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        neighbour = warm.start_soon(nursery, "long")
        await trio.testing.wait_all_tasks_blocked()
        failure_of(await warm.run(trouble, timeouts=Timeouts(cleanup=0.5)), "cleanup")
        assert trio.current_time() == 0.5
        result_of(await warm.run("later"))
        result_of(await neighbour.await_result())
        assert [server.open for server in agent.servers] == [False, True]
    assert (trouble in agent.servers[0].released) == (trouble != "stuck")


@pytest.mark.parametrize("reuse", ["warm", "session"])
async def test_a_frozen_transport_costs_one_timeout(reuse, autojump_clock):
    agent = Servers()
    async with getattr(agent, reuse)() as reused:
        result_of(await reused.run("one"))
        agent.servers[0].frozen = True
        failure_of(await reused.run("two"), "timeout")
        assert not agent.servers[0].open
        result_of(await reused.run("three"))


async def test_a_frozen_transport_is_closed_though_an_idle_session_holds_it(autojump_clock):
    agent = Servers()
    async with agent.warm() as warm, warm.session() as idle, warm.session() as session:
        await idle.run("idle"), await session.run("busy")
        agent.servers[0].frozen = True
        failure_of(await session.run("two"), "timeout")
        assert not agent.servers[0].open  # or it would keep its locks on their contexts
        assert result_of(await session.run("three")).session_id == "busy"
        assert result_of(await idle.run("two")).session_id == "idle"


async def test_callers_who_give_up_early_do_not_keep_a_frozen_transport_for_ever(autojump_clock):
    agent, outcomes = Servers(), []
    async with agent.warm() as warm:
        await warm.run("one")
        agent.servers[0].frozen = True
        for _ in range(4):
            with trio.move_on_after(25):
                outcomes.append(await warm.run("go"))
    assert [outcome.type for outcome in outcomes] == ["success"]


async def test_a_timeout_after_the_agent_has_spoken_keeps_the_transport(autojump_clock):
    agent = Servers()
    async with agent.warm() as warm:
        failure_of(await warm.run("long", timeouts=Timeouts(idle=1)), "timeout")
        result_of(await warm.run("go"))
    assert len(agent.servers) == 1


async def test_every_transport_that_fails_to_close_is_raised_or_logged(caplog):
    class WillNotClose(Echo):
        supports = frozenset({"model"})

        @asynccontextmanager
        async def connect(self, options):
            yield
            raise OSError(f"{options.model} is stuck")

    async def use_three():
        async with WillNotClose().warm() as warm:
            for model in "abc":
                result_of(await warm.run("go", model=model))

    with pytest.raises(OSError, match="is stuck") as raised:
        await use_three()
    told = [str(raised.value), *(str(record.exc_info[1]) for record in caplog.records)]
    assert sorted(told) == ["a is stuck", "b is stuck", "c is stuck"]


class Gauge:
    """Drives runs that take a second, and notes how many did so at once."""

    now = most = 0

    async def __call__(self, turn):
        self.now += 1
        self.most = max(self.most, self.now)
        await trio.sleep(1)
        self.now -= 1


async def test_a_place_in_one_pool_is_no_ticket_to_another(autojump_clock):
    gauge = Gauge()
    async with Driven(gauge).warm(limit=1) as inner:

        async def call_on_inner(turn):
            result_of(await inner.run("go"))

        async with Driven(call_on_inner).warm(limit=5) as outer, trio.open_nursery() as nursery:
            convos = [outer.start_soon(nursery, "go") for _ in range(5)]
    assert [convo.outcome.type for convo in convos] == ["success"] * 5
    assert (gauge.most, trio.current_time()) == (1, 5)


async def test_a_borrower_that_outlives_its_lender_keeps_the_place(autojump_clock):
    gauge = Gauge()

    async def drive(turn):
        if turn.prompt != "lender":
            return await gauge(turn)
        for _ in range(3):
            warm.start_soon(nursery, "borrower")
        return await trio.sleep(0.5)

    async with Driven(drive).warm(limit=1) as warm, trio.open_nursery() as nursery:
        await warm.run("lender")
        warm.start_soon(nursery, "stranger")
    assert (gauge.most, trio.current_time()) == (1, 4)


async def test_two_full_pools_whose_runs_call_on_each_other_do_not_deadlock(autojump_clock):
    async def drive(turn):
        await trio.sleep(1)
        if turn.prompt in pools:
            result_of(await pools[turn.prompt].run("go"))

    agent = Driven(drive)
    async with agent.warm(limit=1) as a, agent.warm(limit=1) as b, trio.open_nursery() as nursery:
        pools = {"to a": a, "to b": b}
        convos = [a.start_soon(nursery, "to b"), b.start_soon(nursery, "to a")]
    assert [convo.outcome.type for convo in convos] == ["success"] * 2
    assert trio.current_time() <= 3


async def test_a_wait_for_descriptors_counts_against_no_timeout(autojump_clock):
    class Queues(Connected):
        @asynccontextmanager
        async def connect(self, options):
            await trio.sleep(4)
            with queueing():
                await trio.sleep(10_000)
            yield

    async def drive(turn):
        await trio.sleep(int(turn.prompt))

    agent = Queues(drive, timeouts=Timeouts(startup=10, total=20))
    async with agent.warm() as warm, trio.open_nursery() as nursery:
        in_time, late = (warm.start_soon(nursery, seconds) for seconds in "57")
    result_of(in_time.outcome)
    assert failure_of(late.outcome, "timeout").message.startswith("startup")
    assert trio.current_time() == 10_010


async def test_a_wait_for_a_socket_in_the_middle_of_a_turn_counts_against_none(autojump_clock):
    async def drive(turn):
        turn.emit(TextDelta("so far"))
        with queueing():
            await trio.sleep(10_000)
        await trio.sleep(int(turn.prompt))

    agent = Driven(drive, timeouts=Timeouts(idle=10, total=20))
    result_of(await agent.run("9"))
    failure_of(await agent.run("11"), "timeout")


@pytest.mark.parametrize("timeout", ["idle", "total"])
async def test_an_answer_that_waits_in_a_pipe_is_read_before_a_timeout(timeout, mock_clock):
    async def drive(turn):
        turn.emit(TextDelta("so far"))
        await trio.lowlevel.wait_readable(int(turn.prompt))

    pipes = [os.pipe() for _ in range(20)]
    async with trio.open_nursery() as nursery:
        agent = Driven(drive, timeouts=Timeouts(**{timeout: 3}))
        convos = [agent.start_soon(nursery, str(ours)) for ours, _ in pipes]
        await trio.testing.wait_all_tasks_blocked()
        for _, theirs in pipes:
            os.close(theirs)
        mock_clock.jump(5)
    for ours, _ in pipes:
        os.close(ours)
    assert {convo.outcome.type for convo in convos} == {"success"}


async def test_an_agent_that_was_waiting_for_a_paused_host_gets_time_to_catch_up():
    async def drive(turn):
        await trio.lowlevel.checkpoint()
        time.sleep(0.6)  # noqa: ASYNC251  # the pause itself
        await trio.sleep(0.01)  # the rest of a handshake

    result_of(await Driven(drive).run("go", timeouts=Timeouts(startup=0.05)))


async def test_a_pause_of_the_host_during_cleanup_is_no_overrun():
    async def pause():
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        time.sleep(0.6)  # noqa: ASYNC251  # the pause itself
        await trio.sleep(0.01)

    async def drive(turn):
        turn.on_cleanup(pause)

    result_of(await Driven(drive).run("go", timeouts=Timeouts(cleanup=0.1)))


async def test_runs_that_wait_for_one_transport_share_its_failure_to_connect(autojump_clock):
    class Refused(Connected):
        @asynccontextmanager
        async def connect(self, options):
            await trio.sleep(10)
            raise BackendFailed(self.tag, "not logged in", "auth")
            yield

    async with Refused(None).warm() as warm, trio.open_nursery() as nursery:
        convos = [warm.start_soon(nursery, "go") for _ in range(8)]
    assert [convo.outcome.error.kind for convo in convos] == ["auth"] * 8
    assert trio.current_time() == 10


async def test_a_session_that_cannot_resume_never_changes_its_transport_in_silence(monkeypatch):
    transports = []

    async def drive(turn):
        transports.append(turn.transport)

    async with Connected(drive).session() as session:
        await session.run("one")
        monkeypatch.setenv("UNRELATED", "changed")
        result_of(await session.run("two"))
        async with session.interactive("three", on_approval=drive) as convo:
            assert (await convo.await_result()).error.feature == "on_approval"
    assert transports == [transports[0]] * 2


async def test_sync_tools_that_start_runs_never_wait_for_each_others_threads():
    together = threading.Barrier(45)

    def ping() -> str:
        return "pong"

    def delegate() -> str:
        together.wait(30)
        helper = FakeBackend([CallTool("ping"), "ok"], tools=[ping])
        return trio.from_thread.run(helper.run, "go").type

    agent = FakeBackend(lambda call: [CallTool("delegate"), "ok"], tools=[delegate])
    async with trio.open_nursery() as nursery:
        convos = [agent.start_soon(nursery, "go") for _ in range(45)]
    events = [event for convo in convos async for event in convo.events()]
    assert [event.output for event in events if isinstance(event, ToolResult)] == ["success"] * 45


class Forgetful(Backend):
    """Names its session before it has saved it."""

    tag = "forgetful"
    supports = frozenset({"resume", "fork"})

    def __init__(self):
        self.saved = {"original"}

    async def drive(self, turn):
        resume = turn.options.resume
        if resume is not None and resume not in self.saved:
            return Err(BackendFailed(self.tag, "there is no such session", "session_not_found"))
        id = resume if resume and not turn.options.fork else f"after {resume}: {turn.prompt}"
        turn.emit(Started(id))
        if turn.prompt == "die":
            return Err(BackendFailed(self.tag, "it died", "crashed"))
        self.saved.add(id)
        return Ok(Reply("ok"))


@pytest.mark.parametrize("origin", [None, "original"])
async def test_a_session_whose_first_turn_was_never_saved_starts_afresh(origin):
    async with Forgetful().session(resume=origin, fork=bool(origin)) as session:
        failure_of(await session.run("die"), "crashed")
        events, outcome = await collect(session, "two")
        assert result_of(outcome).session_id == session.id == f"after {origin}: two"
        assert [type(event) for event in events] == [Notice, Started]
        assert result_of(await session.run("three")).session_id == outcome.session_id


async def test_a_session_that_has_lost_finished_turns_says_so():
    agent = Forgetful()
    async with agent.session() as session, agent.session(resume="unknown") as resumed:
        result_of(await session.run("one"))
        agent.saved.clear()
        failure_of(await session.run("two"), "session_not_found")
        failure_of(await resumed.run("one"), "session_not_found")


@dataclasses.dataclass
class Score:
    value: int

    def __post_init__(self):
        assert self.value > 0, "must be positive"
        assert 1 / (self.value - 13)


@pytest.mark.parametrize(("value", "problem"), [(-1, "must be positive"), (13, "ZeroDivision")])
async def test_whatever_a_types_own_check_raises_is_told_to_the_agent(value, problem):
    def keep(score: Score) -> str:
        return "kept"

    call = CallTool("keep", {"score": {"value": value}})
    agent = FakeBackend([call, Answer({"value": value})], Answer({"value": 1}), tools=[keep])
    events, outcome = await collect(agent, "go", schema=Score)
    [result] = [event for event in events if isinstance(event, ToolResult)]
    assert (result.is_error, problem in result.output) == (True, True)
    assert problem in agent.calls[1].prompt
    assert result_of(outcome).structured == Score(1)


async def test_a_deleted_host_directory_fails_only_what_needs_it(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    agent = FakeClaude(Say("ok"))
    async with agent.warm() as warm, agent.session() as session:
        for outcome in [await agent.run("go", cwd="sub"), await session.run("go")]:
            assert "has been deleted" in failure_of(outcome, "launch").message
        failure_of(await warm.run("go"), "launch")
        failure_of(await agent.run("go", cwd=tmp_path, command="./agent"), "launch")
        result_of(await warm.run("go", cwd=tmp_path))
    result_of(await Echo().run("go"))


async def test_a_handlers_text_can_always_be_sent():
    name = os.fsdecode(b"caf\xe9")

    async def deny(request):
        return Deny(f"not {name}")

    async def answer(question):
        return name

    async def drive(turn):
        denial = await turn.ask(ApprovalRequest("shell", {}))
        return Ok(Reply(f"{denial.reason}, {await turn.ask(Question('Which?'))}"))

    async with Driven(drive).interactive("go", on_approval=deny, on_question=answer) as convo:
        result = result_of(await convo.await_result())
    assert (result.output, result.denials[0].reason) == ("not caf?, caf?", "not caf?")
