"""One guardian sweeps for a killed host, and a host's forks hold nothing of ours."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest
import trio
import trio.testing

import orca_trio
from tests.support import is_alive, until

PACKAGE = Path(orca_trio.__file__).parent
PRELUDE = """
import os, sys, threading, time, trio
from pathlib import Path
from orca_trio._process.child import spawn

def start(*argv, **options):
    env = {**os.environ, "LAB": os.getcwd()}
    return spawn(argv, cwd=Path.cwd(), env=env, on_stdout=len, on_stderr=len, **options)

async def hold(name, **options):
    script = f"(sleep 600 & echo $! > {name}-daemon); echo $$ > {name}; exec sleep 600"
    async with start("sh", "-c", script, **options):
        await trio.sleep_forever()

def hold_in_thread(name, **options):
    threading.Thread(target=trio.run, args=[lambda: hold(name, **options)]).start()
    while not os.path.exists(name):
        time.sleep(0.005)
"""


@asynccontextmanager
async def host_running(lab, code, **env):
    """A host that is sent SIGKILL as the block ends."""
    host = await trio.lowlevel.open_process(
        [sys.executable, "-B", "-c", PRELUDE + code],
        cwd=lab.folder,
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
    )
    async with host.stdin:
        try:
            yield host
        finally:
            host.kill()
            with trio.CancelScope(shield=True):
                await host.wait()


def guardians(pid=None):
    children = [child for child in psutil.Process(pid).children() if is_alive(child.pid)]
    return [child for child in children if "orca-trio-guardian" in child.cmdline()]


async def test_all_the_children_share_one_guardian_and_cost_four_descriptors_each(lab):
    async with AsyncExitStack() as stack:
        counts = []
        for _ in range(5):
            await stack.enter_async_context(lab.spawn("cat"))
            await trio.testing.wait_all_tasks_blocked()
            counts.append(psutil.Process().num_fds())
        assert len(guardians()) == 1
        assert counts[-1] - counts[0] <= 4 * 4


async def test_a_host_with_a_loop_in_each_thread_leaves_only_the_daemons_that_it_kept(lab):
    code = "hold_in_thread('a'); hold_in_thread('b'); hold_in_thread('c', keep_daemons=True)\n"
    code += "hold_in_thread('d'); sys.stdin.read()"
    async with host_running(lab, code) as host:
        await lab.pid_in("d")
        kept = await lab.pid_in("c-daemon")
        assert len(guardians(host.pid)) == 1
    await until(lambda: [process.pid for process in lab.running()] == [kept], seconds=10)
    os.kill(kept, signal.SIGKILL)
    await until(lambda: not lab.running())


async def test_a_guardian_that_is_killed_is_replaced(lab):
    async with host_running(lab, "hold_in_thread('a'); trio.run(hold, 'b')") as host:
        await lab.pid_in("b")
        for _ in range(2):
            [killed] = guardians(host.pid)
            killed.kill()
            await until(lambda: not killed.is_running() and guardians(host.pid))  # noqa: B023
    await until(lambda: not lab.running(), seconds=10)


async def test_the_guardian_forgets_children_that_have_finished(lab):
    code = """
async def main():
    for _ in range(20):
        async with start("true"):
            pass
    await hold("b")

hold_in_thread("a")
trio.run(main)
"""
    # The guardian's last act is to run Python, so a stand-in for that shows what it had kept.
    stand_in = "from orca_trio._process import guardian\n"
    stand_in += (
        f"guardian._PYTHON = 'sh', '-c', 'env > $0.new; mv $0.new $0', '{lab.folder}/kept'\n"
    )
    async with host_running(lab, stand_in + code):
        await lab.pid_in("b")
    await until((lab.folder / "kept").exists)
    for process in lab.running():
        process.kill()
    await until(lambda: not lab.running())
    assert (lab.folder / "kept").read_text().count("ORCA_TRIO_FAMILY_") == 2


async def test_a_fork_that_spawns_has_a_guardian_of_its_own(lab):
    code = """
hold_in_thread("a")
if not os.fork():
    Path("fork").write_text(f"{os.getpid()}\\n")
    trio.run(hold, "b")
sys.stdin.read()
"""
    async with host_running(lab, code):
        hosts, forks, fork = [await lab.pid_in(name) for name in ("a", "b", "fork")]
    try:
        await until(lambda: not is_alive(hosts), seconds=10)
        assert is_alive(forks)
    finally:
        os.kill(fork, signal.SIGKILL)
    await until(lambda: not lab.running(), seconds=10)


@pytest.mark.parametrize("installed", ["zipped", "zipped without source", "then removed"])
async def test_the_guardian_needs_none_of_the_packages_files(lab, installed):
    site = lab.folder / "site"
    shutil.copytree(PACKAGE, site / "orca_trio", ignore=shutil.ignore_patterns("__pycache__"))
    path = site if installed == "then removed" else shutil.make_archive(site, "zip", site)
    if installed == "zipped without source":
        with zipfile.PyZipFile(path, "w") as archive:
            archive.writepy(site / "orca_trio")
    code = f"""
import orca_trio, shutil
assert orca_trio.__file__.startswith({str(path)!r})
shutil.rmtree("site")
trio.run(hold, "a")
"""
    async with host_running(lab, code, PYTHONPATH=str(path)):
        await lab.pid_in("a")
    await until(lambda: not lab.running(), seconds=10)


async def test_forks_made_while_children_start_hold_up_none_of_them(lab):
    code = """
import _posixsubprocess, subprocess
spawning, forks = threading.Semaphore(0), []

def slowly(*arguments):  # at this point Popen has its pipe for errors open
    spawning.release()
    time.sleep(0.02)
    return _posixsubprocess.fork_exec(*arguments)

def fork_at_each_spawn():
    while spawning.acquire():
        if not os.fork():
            os.read(0, 1)
            os._exit(0)

async def cat():
    async with start("cat") as child:
        child.send_eof()
        assert await child.wait() == 0

async def main():
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(cat)
    Path("done").write_text("0\\n")

subprocess._fork_exec = slowly
threading.Thread(target=fork_at_each_spawn, daemon=True).start()
trio.run(main)
"""
    async with host_running(lab, code, PYTHONWARNINGS="ignore"):
        with trio.fail_after(20):
            assert await lab.pid_in("done") == 0
