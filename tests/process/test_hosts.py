"""Hosts that are set up oddly, or are short of something."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import trio

from orca_trio import Notice, TextDelta, Timeouts, claude
from orca_trio._process import descendants
from orca_trio.testing import FakeClaude, Fault, Say, Shell, Stall
from tests.support import collect, failure_of, first, processes_with, result_of

PRELUDE = """
import os, signal, trio
from orca_trio import command
from orca_trio.testing import FakeClaude, Fault, Say, Shell
"""


async def printed_by_host(code):
    done = await trio.run_process([sys.executable, "-c", PRELUDE + code], capture_stdout=True)
    return done.stdout.decode().strip()


async def test_a_host_that_ignores_sigchld_never_takes_a_failed_command_for_a_success():
    printed = await printed_by_host("""
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(trio.run(command().run, ["sh", "-c", "exit 3"]).err())
""")
    assert "ignores SIGCHLD" in printed


async def test_a_host_that_sigpipe_would_kill_outlives_an_agent_that_stops_reading():
    printed = await printed_by_host("""
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
agent = FakeClaude(at_launch=[Fault.exit(1)], system_prompt="x" * 500_000)
print(trio.run(agent.run, "go").error.kind, signal.pthread_sigmask(signal.SIG_BLOCK, ()))
""")
    assert printed == "launch set()"


@pytest.mark.skipif(sys.platform != "linux", reason="subreapers are Linux's")
async def test_a_host_that_adopts_orphans_is_left_its_own_zombies_and_none_of_ours():
    printed = await printed_by_host("""
import ctypes, psutil, subprocess
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER, as if it were a container's init

async def main():
    async with FakeClaude(Shell("sleep 600 & (setsid sleep 600 &)")).session() as session:
        await session.run("go")
        own = subprocess.Popen(["sh", "-c", "exit 3"])
        os.waitid(os.P_PID, own.pid, os.WEXITED | os.WNOWAIT)
    print(own.wait(), psutil.Process().children())

trio.run(main)
""")
    assert printed == "3 []"


async def test_a_host_that_runs_out_of_descriptors_still_sweeps(tmp_path, exhaust):
    agent = FakeClaude(Shell("sleep 600 &"), Stall("so"), env={"LAB": str(tmp_path)})
    async with agent.autonomous("go") as convo:
        await first(convo, TextDelta)
        exhaust()
    assert processes_with("LAB", str(tmp_path)) == []
    assert convo.outcome.type == "cancelled"


@pytest.mark.parametrize("warm", [False, True])
async def test_running_out_of_descriptors_costs_no_answer(tmp_path, exhaust, warm):
    agent = FakeClaude(Shell("sleep 600 &"), Say("ok"), env={"LAB": str(tmp_path)})
    exhaust()
    async with agent.warm() if warm else nullcontext(agent) as backend:
        for _ in range(2):
            assert result_of(await backend.run("go")).output == "ok"
            assert processes_with("LAB", str(tmp_path)) == []


async def test_a_second_ctrl_c_does_not_spare_a_command_that_ignores_sigterm():
    with trio.fail_after(30):
        printed = await printed_by_host("""
signal.signal(signal.SIGINT, signal.default_int_handler)
script = "trap 'kill -INT $PPID' TERM; kill -INT $PPID; while :; do sleep 0.01; done"
try:
    trio.run(command().run, ["sh", "-c", script])
except KeyboardInterrupt:
    print("interrupted")
""")
    assert printed == "interrupted"


async def test_a_host_that_ignores_sigchld_can_still_run_agents():
    printed = await printed_by_host("""
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(trio.run(FakeClaude(Say("ok")).run, "go").type)
""")
    assert printed == "success"


async def test_an_agent_that_closes_stdout_and_lives_on_has_crashed():
    agent = claude(command=["sh", "-c", "exec sleep 600 >&-"], timeouts=Timeouts(startup=20))
    assert "closed its output" in failure_of(await agent.run("go"), "crashed").message


async def test_a_flood_of_stray_lines_is_reported_only_in_part():
    events, outcome = await collect(FakeClaude(Fault.write(b"y\n", repeat=50_000), Say("ok")), "go")
    assert result_of(outcome).output == "ok"
    assert 0 < sum(isinstance(event, Notice) for event in events) <= 1001


@pytest.mark.skipif(sys.platform != "linux", reason="it is about /proc")
def test_what_is_known_of_a_process_id_is_not_applied_to_its_next_owner(monkeypatch):
    table = descendants.ProcTable()
    this = table.describe(os.getpid())
    monkeypatch.setattr(descendants.ProcTable, "_starts", {(str(this.pid), 0): this.started - 1})
    for _ in range(2):
        assert this.pid in [row.pid for row in table.since(this.started)]
        assert this.pid not in [row.pid for row in table.since(this.started + 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="it is about /proc")
def test_a_process_is_known_by_its_mark_in_the_middle_of_an_exec():
    table, seen = descendants.ProcTable(), []
    env = {"PATH": os.environ["PATH"], "LONG": "x" * 100_000, descendants.MARKS_VARIABLE: "ours"}
    argv = [*["env"] * 200, "sh", "-c", "echo; read _"]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.set_blocking(process.stdout.fileno(), False)
        while not process.stdout.read():
            seen.append(table.marks(process.pid))
    assert seen
    assert all(marks == {"ours"} for marks in seen)
