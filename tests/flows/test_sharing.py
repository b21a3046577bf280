"""Runs beneath a flow share transports, and that shows in nothing but their number."""

import contextlib
import contextvars
import functools
from contextlib import asynccontextmanager

import attrs
import pytest
import trio
import trio.testing

from orca_trio import (
    Backend,
    Limits,
    Notice,
    Ok,
    Timeouts,
    UnsupportedFeature,
    codex,
    fallback,
    fan_out,
    flow,
    loop,
    opencode,
    retry,
    times,
)
from orca_trio._conversation.request import resolve_options
from orca_trio.adapter import Reply, StaleTransport, Transport, Wrapper, all_but
from orca_trio.testing import FakeBackend
from tests.support import result_of


@attrs.define(eq=False)
class Server(Transport):
    """Answers `wait` once `go` is set, and anything else at once."""

    go: trio.Event
    is_open: bool = True
    waiting: int = 0
    released: list = attrs.Factory(list)
    trouble: trio.Event = attrs.Factory(trio.Event)

    async def release(self, session_id):
        self.released.append(session_id)
        await trio.lowlevel.checkpoint()


class Shared(Backend):
    tag = "shared"
    supports = frozenset({"cwd", "env", "extra_args", "keep_daemons", "resume", "model"})
    fixed_at_launch = all_but("cwd", "resume", "model")
    shares_transport = True
    raises = None
    """What a task of the server raises once its `trouble` is set."""

    def __init__(self, **options):
        super().__init__(**options)
        self.servers, self.go = [], trio.Event()

    @property
    def open(self):
        return sum(server.is_open for server in self.servers)

    @asynccontextmanager
    async def connect(self, options):
        async def watch():
            await server.trouble.wait()
            raise self.raises

        self.servers.append(server := Server(self.go))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                yield server
                nursery.cancel_scope.cancel()
            await self.hang_up()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            server.is_open = False

    async def hang_up(self):
        await trio.lowlevel.checkpoint()

    async def drive(self, turn):
        turn.transport.waiting += 1
        if turn.prompt == "wait":
            await turn.transport.go.wait()
        return Ok(Reply("done", session_id=turn.options.resume or turn.run_id))


class Polite(Wrapper):
    async def drive(self, turn):
        return await super().drive(turn)


settle = trio.testing.wait_all_tasks_blocked


async def test_runs_and_sessions_share_through_wrappers_nested_flows_and_loops():
    agent = Shared()
    async with flow():
        first = result_of(await agent.run("go"))
        assert agent.servers[0].released == [first.session_id]
        for wrapped in (retry(agent), fallback(agent, FakeBackend()), Polite(agent)):
            result_of(await wrapped.run("go", model="other"))
        async with flow(), agent.session() as session:
            result_of(await session.run("go"))
            result_of(await session.run("go"))
        assert (await loop("x").reason(agent, "go").until(times(2)).run()).is_ok()
        assert (len(agent.servers), agent.open) == (1, 1)
    assert agent.open == 0


async def test_nothing_is_capped_but_how_many_one_crash_can_fail():
    agent = Shared()
    agent.raises = OSError("it fell over")
    one_cycle = loop("x").reason(agent, "wait").until(times(1))
    async with flow(), trio.open_nursery() as nursery:
        convos = [agent.start_soon(nursery, "wait") for _ in range(20)]
        await settle()
        nursery.start_soon(functools.partial(fan_out, [one_cycle.run] * 10, limit=10))
        await settle()
        other, full = sorted(agent.servers, key=lambda server: server.waiting)
        assert (other.waiting, full.waiting) == (14, 16)
        full.trouble.set()
        await settle()
        agent.go.set()
    assert [convo.outcome.type for convo in convos].count("success") == 4


async def test_a_warm_backend_keeps_its_limit():
    agent = Shared()
    async with flow(), agent.warm(limit=2) as warm, trio.open_nursery() as nursery:
        for _ in range(5):
            warm.start_soon(nursery, "wait")
        await settle()
        assert [server.waiting for server in agent.servers] == [2]
        agent.go.set()


async def test_two_objects_share_only_if_they_are_known_to_be_alike():
    class Alike(Shared):
        _is_stateless = True

    for kind, expected in ((Shared, 2), (Alike, 1)):
        agents = [kind(), kind()]
        async with flow():
            result_of(await agents[0].run("go"))
            async with agents[1].session() as session:
                result_of(await session.run("go"))
                result_of(await session.run("go"))
                assert sum(len(s.released) for each in agents for s in each.servers) == 1
        assert sum(len(agent.servers) for agent in agents) == expected


async def test_a_transport_that_sharing_would_change_stays_cold():
    single, keeping = Shared(), Shared(keep_daemons=True)
    fragile = Shared(limits=Limits(line_bytes=1000))
    single.shares_transport = False
    async with flow():
        for agent in (single, keeping, fragile):
            result_of(await agent.run("go"))
            assert agent.open == 0


async def test_what_would_start_another_server_does(monkeypatch, tmp_path):
    class LoggedIn(Shared):
        login = "ada"

        async def _read_at_launch(self, options):
            return self.login

    async def starts_a_server(**options):
        before = len(agent.servers)
        result_of(await agent.run("go", **options))
        return len(agent.servers) > before

    agent = LoggedIn()
    monkeypatch.setenv("PATH", "/bin")
    async with flow():
        assert await starts_a_server()
        assert not await starts_a_server(cwd=tmp_path)
        monkeypatch.setenv("TOKEN", "new")
        assert await starts_a_server()
        agent.login = "grace"
        assert await starts_a_server()
        async with flow(env={"TOKEN": "inner"}):
            assert await starts_a_server()
        for relative in ({"extra_args": ["--config=./here"]}, {"env": {"PATH": "bin:/bin"}}):
            assert await starts_a_server(**relative)
            assert not await starts_a_server(**relative)
            assert await starts_a_server(**relative, cwd=tmp_path)


async def test_runs_that_cannot_share_after_all_do_not_wait_for_each_others_servers():
    class Jealous(Shared):
        async def drive(self, turn):
            tries.append(turn.run_id)
            await settle()
            if not turn.transport_is_new:
                raise StaleTransport("it is taken")
            return await super().drive(turn)

    agent, tries = Jealous(), []
    async with flow():
        outcomes = await fan_out([functools.partial(agent.run, "go")] * 8)
    assert all(map(result_of, outcomes))
    assert max(map(tries.count, tries)) == 3


async def test_idle_servers_are_few_and_end_in_time(mock_clock):
    agent = Shared()
    async with flow():
        for number in range(20):
            result_of(await agent.run("go", env={"TASK": str(number)}))
        await settle()
        assert agent.open == 3
        mock_clock.jump(121)
        await settle()
        assert agent.open == 0


async def test_loops_beneath_a_flow_keep_all_their_servers_until_they_end():
    agent = Shared()

    async def pause(state):
        await settle()
        return state

    def one_loop(number):
        steps = loop("x").reason(agent, "go", env={"TASK": str(number)}).step("pause", pause)
        return steps.until(times(2)).run

    async with flow():
        assert all(each.is_ok() for each in await fan_out(map(one_loop, range(6))))
        await settle()
        assert (len(agent.servers), agent.open) == (6, 3)


async def test_a_run_is_not_refused_for_the_options_of_the_run_that_started_the_server():
    class Picky(Shared):
        @asynccontextmanager
        async def connect(self, options):
            await self.go.wait()
            if options.model == "odd":
                raise UnsupportedFeature("model", "it is odd")
            async with super().connect(options) as server:
                yield server

    agent, convos = Picky(), []
    async with flow(), trio.open_nursery() as nursery:
        for model in ("odd", "even", "odd"):
            convos.append(agent.start_soon(nursery, "go", model=model))
            await settle()
        convos.pop().cancel_nowait()
        agent.go.set()
    assert [convo.outcome.type for convo in convos] == ["failed", "success"]


async def test_on_event_has_the_context_of_the_run_and_not_of_the_servers_first():
    class Talkative(Shared):
        @asynccontextmanager
        async def connect(self, options):
            async def read():
                async for turn in turns:
                    turn.emit(Notice(turn.prompt))

            async with super().connect(options) as server, trio.open_nursery() as nursery:
                nursery.start_soon(read)
                yield server
                nursery.cancel_scope.cancel()

        async def drive(self, turn):
            await prompts.send(turn)
            await settle()
            return await super().drive(turn)

    def note(record):
        if isinstance(record.what, Notice):
            seen.append((record.what.message, request.get()))

    agent, request, seen = Talkative(), contextvars.ContextVar("request"), []
    prompts, turns = trio.open_memory_channel(0)
    async with flow(on_event=note):
        for name in "ab":
            request.set(name)
            result_of(await agent.run(name))
    assert (seen, len(agent.servers)) == ([("a", "a"), ("b", "b")], 1)


@pytest.mark.parametrize(
    ("make", "variable"),
    [(codex, "CODEX_HOME"), (opencode, "OPENCODE_CONFIG"), (opencode, "OPENCODE_CONFIG_DIR")],
)
async def test_a_server_whose_configuration_is_at_a_relative_path_is_not_shared(
    make, variable, tmp_path
):
    async def may_share(path):
        env = {"HOME": str(tmp_path), variable: str(path)}
        options = resolve_options({"cwd": tmp_path, "env": env, "inherit_env": False})
        return await make()._read_at_launch(options) is not None

    assert await may_share(tmp_path / "mine")
    assert not await may_share("mine")


async def test_an_idle_server_does_not_make_a_clock_jump(autojump_clock):
    async with flow():
        result_of(await Shared().run("go"))
        await settle(cushion=0.01)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")
    assert trio.current_time() == 0


async def test_what_outlives_the_flow_goes_on_and_then_is_cold():
    async def later():
        await agent.go.wait()
        result_of(await agent.run("go"))

    agent = Shared()
    async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as stack:
        async with flow():
            running = agent.start_soon(nursery, "wait")
            nursery.start_soon(later)
            session = await stack.enter_async_context(agent.session())
            result_of(await session.run("go"))
            await settle()
            unstarted = agent.start_soon(nursery, "wait")
        result_of(await session.run("go"))
        await settle()
        assert [server.waiting for server in agent.servers] == [3, 1]
        agent.go.set()
    assert result_of(running.outcome).output == result_of(unstarted.outcome).output == "done"
    assert (len(agent.servers), agent.open) == (3, 0)


def test_a_flow_in_a_generator_that_is_dropped_lets_trio_end():
    async def answers():
        with contextlib.suppress(ValueError):  # Trio closes it in another context
            async with flow():
                yield await agent.run("go")

    async def main():
        kept.append(answers())
        with trio.move_on_after(60):
            result_of(await anext(kept[0]))
        assert agent.open == 1

    agent, kept = Shared(), []
    trio.run(main)
    assert agent.open == 0


async def test_another_threads_trio_does_not_use_the_flows_servers():
    agent = Shared()
    async with flow():
        result_of(await agent.run("go"))
        result_of(await trio.to_thread.run_sync(trio.run, agent.run, "go"))
        assert [server.is_open for server in agent.servers] == [True, False]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
async def test_an_exception_leaves_as_it_is_once_the_servers_are_closed(error):
    agent = Shared()
    with pytest.raises(type(error)) as caught:  # noqa: PT012
        async with flow():
            await agent.run("go")
            raise error
    assert (caught.value, agent.open) == (error, 0)


async def test_a_cancelled_flow_closes_its_servers():
    agent = Shared()
    with trio.CancelScope() as scope:
        async with flow():
            await agent.run("go")
            scope.cancel()
            await trio.sleep_forever()
    assert (scope.cancelled_caught, agent.open) == (True, 0)


@pytest.mark.parametrize("then", ["in a run", "another run", "the end"])
async def test_an_interrupt_that_lands_in_a_servers_task_comes_out(then):
    async def interrupt():
        await settle()
        agent.servers[0].trouble.set()

    agent = Shared()
    agent.raises = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        async with flow():
            await agent.run("go")
            trio.lowlevel.spawn_system_task(interrupt)
            if then != "in a run":
                await agent.servers[0].trouble.wait()
                await settle()
            if then != "the end":
                await agent.run("wait")
                pytest.fail("the run returned")


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_server_that_fails_to_close_is_logged_and_costs_no_work(
    hangs, caplog, autojump_clock
):
    class Clingy(Shared):
        async def hang_up(self):
            await trio.sleep(float("inf") if hangs else 0)
            raise OSError("it would not hang up")

    agent = Clingy(timeouts=Timeouts(cleanup=7))
    async with flow():
        result_of(await agent.run("go"))
    assert ("longer than 7 s" if hangs else "would not hang up") in caplog.text
    assert agent.open == 0
