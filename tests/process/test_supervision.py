"""Nothing that an agent starts outlives it, and nothing else is touched."""

import os
import signal
import subprocess
import sys

import pytest
import trio

from orca_trio import Cancelled, Failed, TextDelta, Timeouts, UnsupportedFeature
from orca_trio.testing import Delay, FakeClaude, Fault, Say, Shell, Stall
from tests.support import failure_of, first, is_alive, result_of, until

FAMILY = (
    "sleep 601 & nohup sleep 602 & (sleep 603 &) ; "
    f'{sys.executable} -c \'import os; os.setsid(); os.fork() or os.execvp("sleep", ["s", "604"])\''
)


@pytest.mark.parametrize("ending", ["success", "cancel", "timeout", "crash"])
@pytest.mark.usefixtures("table")
async def test_no_descendant_survives(lab, ending):
    last = {"success": Say("ok"), "crash": Fault.exit(1)}.get(ending, Stall("so"))
    timeouts = Timeouts(idle=0.3 if ending == "timeout" else 60)
    async with lab.agent(Shell(FAMILY), last).autonomous("go", timeouts=timeouts) as convo:
        if ending == "cancel":
            await first(convo, TextDelta)
            assert len(lab.running()) == 5
            await convo.cancel()
        outcome = await convo.await_result()
        assert lab.running() == []
    assert outcome.type == {"success": "success", "cancel": "cancelled"}.get(ending, "failed")


@pytest.mark.usefixtures("table")
async def test_a_descendant_that_scrubs_its_environment_is_found_by_its_parents(lab):
    agent = lab.agent(Shell("env -i sleep 600 & echo $! > pid; wait"))
    async with agent.autonomous("go"):
        pid = await lab.pid_in("pid")
    assert not is_alive(pid)


async def test_strangers_and_other_runs_are_left_alone(lab):
    async with lab.agent(Shell(FAMILY), Stall("so")).autonomous("go") as other:
        await first(other, TextDelta)
        before = lab.running()
        async with lab.agent(Shell(FAMILY), Stall("so")).autonomous("go") as convo:
            await first(convo, TextDelta)
            stranger = await trio.lowlevel.open_process(["sleep", "601"])
        survived = stranger.poll() is None
        stranger.kill()
        await stranger.wait()
        assert survived
        assert lab.running() == before


async def test_an_agent_that_lingers_after_its_result(lab):
    agent = lab.agent(Fault.ignore("eof"), Say("ok"))
    with trio.fail_after(5):
        assert result_of(await agent.run("go")).output == "ok"


async def test_an_agent_may_finish_its_transcript(lab):
    late = Shell("echo whole > transcript")
    result_of(await lab.agent(Say("ok"), Fault.result(), Delay(0.3), late).run("go"))
    assert (lab.folder / "transcript").read_text() == "whole\n"


@pytest.mark.parametrize("holder", ["sleep 600", "yes"])
@pytest.mark.parametrize("answered", [True, False])
async def test_a_grandchild_that_holds_stdout_open(lab, holder, answered):
    result = [Fault.result()] if answered else []
    ending = Fault.spawn(holder), Fault.exit(0)
    with trio.fail_after(10):
        outcome = await lab.agent(Say("ok"), *result, *ending).run("go")
    assert result_of(outcome) if answered else failure_of(outcome, "crashed").exit_code == 0


async def test_an_agent_that_ignores_everything_is_killed(lab):
    agent = lab.agent(Fault.ignore("interrupt", "eof", "sigterm"), Stall("so"))
    async with agent.autonomous("go") as convo:
        await first(convo, TextDelta)
        with trio.fail_after(2):
            await convo.cancel()
    assert convo.outcome == Cancelled()


async def test_overrunning_cleanup_kills_and_is_a_failure(lab):
    agent = lab.agent(Fault.ignore("interrupt", "eof", "sigterm"), Shell(FAMILY), Stall("so"))
    async with agent.autonomous("go", timeouts=Timeouts(cleanup=0.05)) as convo:
        await first(convo, TextDelta)
        with pytest.raises(trio.TooSlowError):
            await convo.cancel()
        assert lab.running() == []
    failure_of(convo.outcome, "cleanup")


async def test_an_outer_scope_may_fire_at_any_moment(lab):
    agent = lab.agent(Shell("sleep 600 &"), Delay(5), Shell("touch too-late"))
    for delay in (0.0002 * 1.5**step for step in range(17)):
        for while_cancelling in (False, True):
            with trio.CancelScope() as scope:
                async with agent.autonomous("go") as convo:
                    await trio.sleep(delay)
                    scope.relative_deadline = 0.001 if while_cancelling else 0
                    await (convo.cancel() if while_cancelling else convo.await_result())
                    await trio.sleep_forever()
            assert scope.cancelled_caught
            assert isinstance(convo.outcome, Cancelled)
            assert lab.running() == []
    assert not (lab.folder / "too-late").exists()


async def test_keep_daemons_spares_finished_calls_but_not_a_running_one(lab):
    steps = Shell("sleep 600 & echo $! > daemon"), Shell("sleep 600 & echo $! > running; wait")
    async with lab.agent(*steps, keep_daemons=True).autonomous("go"):
        daemon, running = await lab.pid_in("daemon"), await lab.pid_in("running")
    assert (is_alive(daemon), is_alive(running)) == (True, False)
    os.kill(daemon, signal.SIGKILL)
    await until(lambda: not is_alive(daemon))


async def test_a_warm_process_is_swept_and_a_session_only_when_it_closes(lab):
    async with lab.agent(Shell(FAMILY)).warm() as warm:
        result_of(await warm.run("go"))
        [process] = lab.running()
        async with warm.session() as session:
            result_of(await session.run("go"))
            assert len(lab.running()) == 5
        assert lab.running() == [process]


HOST = """
import os, sys, time, trio
from orca_trio.testing import FakeClaude, Fault, Shell

async def main():
    steps = Fault.ignore("eof", "sigterm"), Shell(sys.argv[1]), Shell("echo $$ > ready; sleep 600")
    async with FakeClaude(*steps, env={"LAB": os.getcwd()}).autonomous("go") as convo:
        async for event in convo.events():
            if "fork" in sys.argv and type(event).__name__ == "Started" and not os.fork():
                sys.stdin.read()
                os._exit(0)

trio.run(main)
"""


@pytest.mark.parametrize("how", ["alone", "with its group", "fork"])
async def test_a_killed_host_leaves_nothing(lab, how):
    argv = [sys.executable, "-c", HOST, FAMILY, how]
    host = await trio.lowlevel.open_process(
        argv, cwd=lab.folder, stdin=subprocess.PIPE, start_new_session=True
    )
    async with host.stdin:
        await lab.pid_in("ready")
        assert len(lab.running()) >= 6
        (os.killpg if how == "with its group" else os.kill)(host.pid, signal.SIGKILL)
        await host.wait()
        await until(lambda: not lab.running(), seconds=2)


async def test_a_nested_hosts_agents_end_with_the_outer_run(lab):
    (lab.folder / "host.py").write_text(HOST.replace("env={", "inherit_env=False, env={"))
    inner = Shell(f"{sys.executable} host.py '(sleep 601 &)'")
    async with lab.agent(inner).autonomous("go"):
        await lab.pid_in("ready")
    assert lab.running() == []


async def test_no_child_inherits_the_hosts_stdin(lab):
    code = (
        "import trio; from orca_trio import command;"
        "print(trio.run(command().run, ['cat']).unwrap().stdout or 'nothing')"
    )
    host = await trio.lowlevel.open_process(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    async with host.stdin, host.stdout:
        await host.stdin.send_all(b"typed by the user\n")
        assert await host.wait() == 0
        assert await host.stdout.receive_some() == b"nothing\n"


async def test_windows_is_refused_clearly(monkeypatch):
    monkeypatch.setattr("orca_trio._process.child.sys", type("sys", (), {"platform": "win32"}))
    outcome = await FakeClaude().run("go")
    assert isinstance(outcome, Failed)
    assert isinstance(outcome.error, UnsupportedFeature)
