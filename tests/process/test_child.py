"""What a `Child` can tell of its stdin, and how it ends some descendants but not others."""

import os
import shlex
import signal
import sys
from contextlib import asynccontextmanager

import pytest
import trio

from orca_trio._process.descendants import CONVERSATION_VARIABLE
from tests.process.conftest import only_free
from tests.support import is_alive, until

# Like an agent, it runs each line in a session of its own, and keeps a helper in its own session.
SERVER = """
import os, subprocess, sys
helper = subprocess.Popen(["sleep", "600"])
marked = subprocess.Popen(["sleep", "600"], env={**os.environ, sys.argv[1]: "servers"})
print(marked.pid, file=open("marked", "w"), flush=True)
print(helper.pid, file=open("helper", "w"), flush=True)
for line in sys.stdin:
    mark, _, script = line.partition(" ")
    env = {**os.environ, sys.argv[1]: mark}
    subprocess.Popen(script, shell=True, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
"""
DAEMON = f"{sys.executable} -c " + shlex.quote(
    "import os; os.fork() and os._exit(0); os.setsid(); os.execvp('sh', "
    "['sh', '-c', 'echo $$ > $0; exec sleep 600', os.sys.argv[1]])"
)


@asynccontextmanager
async def serving(lab, **options):
    async with lab.spawn(sys.executable, "-c", SERVER, CONVERSATION_VARIABLE, **options) as child:
        helper = await lab.pid_in("helper")
        yield child
        assert child.running
        assert is_alive(helper)


async def run(lab, child, mark, script, *names):
    child.send(f"{mark} {script}\n".encode())
    return [await lab.pid_in(name) for name in names]


@pytest.mark.usefixtures("table")
async def test_one_conversations_leftovers_are_killed_and_no_others(lab):
    script = (
        f"nohup sleep 600 & echo $! > nohup; {DAEMON} daemon; "
        "(env -i sh -c 'echo $$ > scrubbed; exec sleep 600' &)"
    )
    async with serving(lab) as child:
        ours = await run(lab, child, "1", script, "nohup", "daemon", "scrubbed")
        [other] = await run(lab, child, "12", f"{DAEMON} other", "other")
        await child.kill_marked("1")
        assert not any(map(is_alive, ours))
        assert is_alive(other)


@pytest.mark.parametrize("keep_daemons", [False, True])
async def test_a_marked_helper_is_killed_only_as_a_helper(lab, keep_daemons):
    async with serving(lab, keep_daemons=keep_daemons) as child:
        marked = await lab.pid_in("marked")
        await child.kill_marked("servers")
        assert is_alive(marked)
        await child.kill_helpers("servers")
        assert not is_alive(marked)


async def test_keep_daemons_spares_a_conversations_leftovers(lab):
    async with serving(lab, keep_daemons=True) as child:
        [daemon] = await run(lab, child, "1", f"{DAEMON} daemon", "daemon")
        await child.kill_marked("1")
        assert is_alive(daemon)
    os.kill(daemon, signal.SIGKILL)
    await until(lambda: not is_alive(daemon))


@pytest.mark.usefixtures("table")
async def test_only_the_commands_that_a_turn_is_running_are_killed(lab):
    async with serving(lab) as child:
        looping = "echo $$ > earlier; while :; do sleep 0.01; done"
        spared = await run(lab, child, "-", looping, "earlier")
        before = child.now()
        await until(lambda: child.now() > before)
        turn_began = child.now()
        spared += await run(lab, child, "-", f"{DAEMON} daemon", "daemon")
        script = "(sleep 600 & echo $! > orphan); sleep 600 & echo $! > job; echo $$ > shell; wait"
        running = await run(lab, child, "-", script, "orphan", "job", "shell")
        listed = await child.remember_descendants(turn_began)
        os.kill(running[-1], signal.SIGKILL)  # as an interrupt might, which orphans the rest
        await child.kill_commands(listed)
        assert not any(map(is_alive, running))
        assert all(map(is_alive, spared))


@pytest.mark.parametrize("size", [1, 1_000_000])
@pytest.mark.parametrize("sent", ["before its death", "after its death"])
async def test_a_child_that_died_without_reading_is_known_not_to_have_read(lab, sent, size):
    async with lab.spawn("sh", "-c", "read -r _; echo $$ > ready; exec sleep 600") as child:
        child.send(b"first\n")
        await lab.pid_in("ready")
        point = child.bytes_sent
        if sent == "before its death":
            child.send(b"x" * size)
        assert child.may_have_read(point)
        os.kill(child.pid, signal.SIGKILL)
        await child.wait()
        child.send(b"x" * size)
        in_doubt = sys.platform != "linux" and sent == "before its death"
        assert child.may_have_read(point) == in_doubt
        assert child.may_have_read(point - 1)


async def test_what_is_read_after_stdin_was_closed_counts_as_read(lab):
    async with lab.spawn("sh", "-c", "until [ -e go ]; do sleep 0.01; done; cat") as child:
        child.send(b"prompt\n")
        child.send_eof()
        await trio.Path(lab.folder / "go").touch()
        await child.wait()
        assert child.may_have_read(0)


@pytest.mark.parametrize("shortage", ["real", "total"])
async def test_a_conversation_is_swept_when_the_host_has_no_descriptor(lab, shortage, exhaust):
    async with serving(lab) as child:
        [ours] = await run(lab, child, "1", f"{DAEMON} ours", "ours")
        [other] = await run(lab, child, "2", f"{DAEMON} other", "other")
        [running] = await run(lab, child, "3", "echo $$ > running; exec sleep 600", "running")
        listed = [row for row in await child.remember_descendants(0) if row.pid == running]
        if shortage == "total":
            exhaust()
        with only_free(0):
            await child.kill_marked("1")
            await child.kill_commands(listed)
        assert (is_alive(ours), is_alive(running), is_alive(other)) == (False, False, True)


async def test_starting_and_stopping_do_not_wait_for_the_applications_threads(lab):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter:
        with trio.fail_after(30):
            async with lab.spawn("sleep", "600", eof_grace=0) as child:
                assert child.running
    assert await child.wait() == -signal.SIGTERM


@pytest.mark.parametrize("threads", [True, False])
async def test_an_exit_is_noticed_without_a_pidfd(lab, monkeypatch, threads):
    def refuse(*arguments, **options):
        raise RuntimeError("can't start new thread")

    monkeypatch.delattr(os, "pidfd_open", raising=False)
    if not threads:
        monkeypatch.setattr(trio.to_thread, "run_sync", refuse)
        monkeypatch.setattr("threading.Thread.start", refuse)
    async with lab.spawn("sh", "-c", "sleep 600 & exit 3") as child:
        assert await child.wait() == 3
