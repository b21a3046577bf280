"""`run_from_asyncio`, and what happens without it."""

import asyncio
import contextvars
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import fastapi
import httpx
import pytest
import trio

import orca_trio
from orca_trio import Cancelled, TextDelta, claude, command, flow, run_from_asyncio
from orca_trio.testing import FakeBackend, FakeClaude, Shell, Stall
from tests.support import first, processes_with, result_of, until


@pytest.fixture(autouse=True)
def nothing_is_left():
    hooks, handler = sys.get_asyncgen_hooks(), signal.getsignal(signal.SIGINT)
    yield
    assert not trio.lowlevel.in_trio_run()
    assert (sys.get_asyncgen_hooks(), signal.getsignal(signal.SIGINT)) == (hooks, handler)


async def passes(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_result_comes_back():
    outcome = asyncio.run(run_from_asyncio(FakeBackend("done").run, "go"))
    assert result_of(outcome).output == "done"


@pytest.mark.parametrize(
    "error", [KeyError("k"), ExceptionGroup("g", [OSError()]), TimeoutError(), SystemExit(3)]
)
def test_an_exception_comes_back_as_itself(error):
    async def fail():
        await trio.lowlevel.checkpoint()
        raise error

    async def main():
        with pytest.raises(type(error)) as caught:
            await run_from_asyncio(fail)
        return caught.value

    assert asyncio.run(main()) is error


def test_calls_may_overlap_or_follow_at_any_moment_and_keep_their_own_variables():
    variable = contextvars.ContextVar("variable")

    async def read(steps):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        mine = variable.get()
        variable.set(None)
        return mine

    async def caller(number):
        variable.set(number)
        await passes(number)
        return [await run_from_asyncio(read, steps) for steps in (0, 3, 1)]

    async def main():
        return [await asyncio.gather(caller(0), caller(delay)) for delay in range(40)]

    assert asyncio.run(main()) == [[[0] * 3, [delay] * 3] for delay in range(40)]


def test_loops_in_several_threads_are_independent():
    barrier = threading.Barrier(3)

    async def meet():
        await trio.to_thread.run_sync(barrier.wait, 60)
        return (await command().run(["echo", "hi"])).unwrap().stdout

    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(asyncio.run, [run_from_asyncio(meet) for _ in range(3)])
    assert list(answers) == ["hi\n"] * 3


def test_one_call_can_use_what_another_holds_open():
    async def hold(opened):
        async with FakeBackend(Stall("so far")).autonomous("go") as convo:
            opened.set_result(convo)
            return await convo.await_result()

    async def main():
        opened = asyncio.Future()
        holder = asyncio.create_task(run_from_asyncio(hold, opened))
        convo = await opened
        assert (await run_from_asyncio(first, convo, TextDelta)).text == "so far"
        send, read = partial(convo.send, "hi"), partial(first, convo, TextDelta)
        for direct in (convo.await_result, convo.cancel, send, read):
            with pytest.raises(RuntimeError, match="run_from_asyncio"):
                await direct()
        await run_from_asyncio(convo.cancel, "enough")
        return await holder

    assert asyncio.run(main()) == Cancelled("enough")


class SlowToStop:
    """Trio work whose cleanup lasts until the test lets it end."""

    def __init__(self):
        self.started, self.stopping = asyncio.Event(), asyncio.Event()
        self.may_stop = trio.Event()
        self.stopped = False

    async def __call__(self):
        try:
            self.started.set()
            await trio.sleep_forever()
        finally:
            self.stopping.set()
            with trio.CancelScope(shield=True):
                await self.may_stop.wait()
            self.stopped = True


def test_cancelling_again_and_again_does_not_cut_the_cleanup_short_or_touch_another_call():
    async def main():
        work, other = SlowToStop(), trio.Event()
        bystander = asyncio.create_task(run_from_asyncio(other.wait))
        task = asyncio.create_task(run_from_asyncio(work))
        await work.started.wait()
        task.cancel("enough")
        await work.stopping.wait()  # Trio wakes through a thread, so no count of passes is enough
        for _ in range(3):
            task.cancel("enough")
            await passes()
        cut_short = task.done()
        work.may_stop.set()
        assert not cut_short
        with pytest.raises(asyncio.CancelledError, match="enough"):
            await task
        assert work.stopped
        other.set()
        await bystander

    asyncio.run(main())


@pytest.mark.parametrize("delay", range(12))
def test_a_cancellation_is_never_lost(delay):
    async def main():
        task = asyncio.create_task(run_from_asyncio(trio.lowlevel.checkpoint))
        await passes(delay)
        in_time = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == in_time

    asyncio.run(main())


def test_a_failed_cleanup_outranks_the_cancellation():
    async def work():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("stuck")

    async def main():
        async with asyncio.timeout(0):
            await run_from_asyncio(work)

    with pytest.raises(OSError, match="stuck"):
        asyncio.run(main())


def test_anyio_neither_spins_during_the_cleanup_nor_hides_a_cancellation_of_the_task():
    async def in_scope(scope, work):
        with scope:
            await run_from_asyncio(work)

    async def main():
        work, scope = SlowToStop(), anyio.CancelScope()
        task = asyncio.create_task(in_scope(scope, work))
        await work.started.wait()
        scope.cancel()
        await passes(50)
        assert task.cancelling() == 1
        task.cancel()
        await passes()
        work.may_stop.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


async def by_cancel(call, running):
    task = asyncio.create_task(call())
    await running()
    while task.cancel():
        await asyncio.wait([task], timeout=0.001)
    assert task.cancelled()


async def by_timeout(call, running):
    async def expire():
        await running()
        timeout.reschedule(0)

    timeout, timer = asyncio.timeout(None), asyncio.create_task(expire())
    with pytest.raises(TimeoutError):
        async with timeout:
            await call()
    await timer


async def by_task_group(call, running):
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(call())
            await running()
            raise KeyError
    assert task.cancelled()


async def by_anyio(call, running):
    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await running()
        group.cancel_scope.cancel()


async def by_leaving_the_loop(call, running):
    task = asyncio.create_task(call())
    await running()
    return task


@pytest.mark.parametrize(
    "stop", [by_cancel, by_timeout, by_task_group, by_anyio, by_leaving_the_loop]
)
def test_no_process_is_left_by_the_time_that_the_cancellation_is_raised(stop, tmp_path):
    script = FakeClaude.command(Shell("setsid sleep 601 & touch running; sleep 600"))
    agent = claude(command=script, cwd=tmp_path, env={"MARK": str(tmp_path)})
    left = []

    async def call():
        try:
            await run_from_asyncio(agent.run, "go")
        except asyncio.CancelledError:
            left.append(processes_with("MARK", str(tmp_path)))
            raise

    asyncio.run(stop(call, partial(run_from_asyncio, until, (tmp_path / "running").exists)))
    assert left == [[]]


INTERRUPTED = """
import asyncio, os
from orca_trio import command, run_from_asyncio

async def work():
    try:
        await command().run(["sh", "-c", f"kill -INT {{os.getpid()}}; sleep 600"])
    finally:
        print("cleaned up")

try:
    {}(run_from_asyncio(work))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_ctrl_c_is_raised_after_the_cleanup(runner):
    shown = subprocess.check_output([sys.executable, "-c", INTERRUPTED.format(runner)], timeout=60)
    assert shown == b"cleaned up\ninterrupted\n"


def test_a_callback_that_does_not_wake_the_loop_is_run_all_the_same():
    """Jupyter queues one so when its stop button is pressed."""

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        loop.call_later(0.01, threading.Timer(0.02, loop.call_soon, [task.cancel]).start)
        await run_from_asyncio(trio.sleep_forever)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main(), debug=False)


def test_the_loops_signal_handlers_work_during_a_call_and_after_it():
    async def signal_and_wait(event):
        os.kill(os.getpid(), signal.SIGUSR1)
        await event.wait()

    async def main():
        loop, during, after = asyncio.get_running_loop(), trio.Event(), asyncio.Event()
        loop.add_signal_handler(signal.SIGUSR1, during.set)
        await run_from_asyncio(signal_and_wait, during)
        loop.add_signal_handler(signal.SIGUSR1, after.set)
        await signal_and_wait(after)
        return during.is_set(), after.is_set()

    assert asyncio.run(main()) == (True, True)


def test_fastapi_serves_several_requests_at_once():
    app, agent = fastapi.FastAPI(), FakeBackend(lambda call: call.prompt)

    @app.get("/")
    async def ask(prompt: str):
        return result_of(await run_from_asyncio(agent.run, prompt)).output

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await asyncio.gather(*(client.get(f"http://app/?prompt={n}") for n in range(5)))

    assert [response.json() for response in asyncio.run(main())] == list("01234")


def test_a_block_that_is_left_open_fails_its_own_call_and_no_other():
    async def main():
        go_on = trio.Event()
        other = asyncio.create_task(run_from_asyncio(go_on.wait))
        with pytest.raises(RuntimeError, match="leave each block"):
            await run_from_asyncio(lambda: trio.open_nursery().__aenter__())
        go_on.set()
        await other

    asyncio.run(main())


def test_misuse_is_named():
    with pytest.raises(TypeError, match="async_fn must be a function, not int"):
        asyncio.run(run_from_asyncio(3))
    with pytest.raises(RuntimeError, match="Trio code already"):
        trio.run(run_from_asyncio, trio.sleep, 0)


async def enter(block):
    async with block:
        pass


AGENT = FakeBackend("done")
DIRECT_CALLS = {
    "run": lambda: AGENT.run("go"),
    "autonomous": lambda: enter(AGENT.autonomous("go")),
    "interactive": lambda: enter(AGENT.interactive("go")),
    "session": lambda: enter(AGENT.session()),
    "warm": lambda: enter(AGENT.warm()),
    "flow": lambda: enter(flow()),
    "stage": lambda: orca_trio.stage("plan", AGENT.run, "go"),
    "fan_out": lambda: orca_trio.fan_out([partial(AGENT.run, "go")]),
    "loop": lambda: orca_trio.loop("fix").reason(AGENT, "go").until(orca_trio.times(1)).run(),
    "review": lambda: orca_trio.review_and_fix(AGENT),
    "command": lambda: command().run(["true"]),
    "git": lambda: orca_trio.git().status(),
    "commit": lambda: orca_trio.git().commit("message"),
    "worktree": lambda: enter(orca_trio.git().worktree()),
    "fs": lambda: orca_trio.fs().exists("."),
    "gh": lambda: orca_trio.gh().read_issue(1),
    "sqlite": lambda: orca_trio.open_sqlite_store("state.db", int),
    "snapshot": lambda: orca_trio.open_snapshot_store("state.json", int),
    "progress": lambda: enter(orca_trio.show_progress()),
}


@pytest.mark.parametrize("name", DIRECT_CALLS)
def test_awaiting_directly_names_the_way(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="run_from_asyncio"):
        asyncio.run(DIRECT_CALLS[name]())
    assert (AGENT.calls, list(tmp_path.iterdir())) == ([], [])
