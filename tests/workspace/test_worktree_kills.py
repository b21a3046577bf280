"""A job with worktrees is killed at random instants, and its reruns end as an unbroken run does."""

import os
import random
import sys

import trio

from .repositories import branches, checkouts, sh, write_script
from .test_worktree_contents import add_nested_submodules

JOBS = int(os.environ.get("ORCA_TRIO_KILLED_JOBS", "1"))
KILLS_A_JOB = 3

# It dies a moment after its nth start of a process or change to a folder, so also while git runs.
HOST = """
import itertools, os, sys, threading, trio
from types import NoneType
from orca_trio import NothingToCommit, flow, fs, git, open_sqlite_store, or_throw

name, fatal, delay = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
steps = itertools.count(1)

def count(event, _):
    if event in ("subprocess.Popen", "os.rename", "os.remove", "os.mkdir") and next(steps) == fatal:
        threading.Timer(delay, os.kill, (os.getpid(), 9)).start()

async def work(branch, file):
    async with git().worktree(branch) as made:
        print(or_throw(made).path, flush=True)
        assert or_throw(await fs().read_text("vendor/lib/deep/code")) == "deep"
        (or_throw(made).path / file).write_text(file)
        or_throw(await git().add([file]))
        done = await git().commit(file)
        assert done.is_ok() or done.err_value == NothingToCommit(), done
    or_throw(await git().fast_forward(or_throw(made).branch))

async def main():
    async with or_throw(await open_sqlite_store(f"../{name}.db", NoneType)) as store:
        sys.addaudithook(count)
        async with flow(store=store):
            await work(None, f"{name}-generated")
            await work(name, f"{name}-named")

trio.run(main)
"""
STEPS = 330
"""About as many as an unbroken run has."""


async def test_reruns_after_kills_leave_all_the_work_and_nothing_else(repo):
    add_nested_submodules(repo)
    write_script(repo / "hooks.log/pre-commit", "true")
    sh("config", "core.hooksPath", "hooks.log")
    chance, kills = random.Random(13), 0
    for name in map("job{}".format, range(JOBS)):
        start, paths = sh("rev-parse", "HEAD"), set()
        for fatal in [*(chance.randint(1, STEPS) for _ in range(KILLS_A_JOB)), 0]:
            argv = [sys.executable, "-c", HOST, name, str(fatal), str(chance.random() / 200)]
            host = await trio.run_process(
                argv, check=False, capture_stdout=True, capture_stderr=True
            )
            assert host.returncode in (0, -9), host.stderr.decode()
            kills += host.returncode == -9
            paths.update(host.stdout.splitlines())
        files = [f"{name}-generated", f"{name}-named"]
        assert sh("log", "--reverse", "--format=%s", f"{start}..").split() == files
        assert [(repo / file).read_text() for file in files] == files
        assert (len(paths), checkouts(), branches()) == (2, 1, [name, "main"])
        assert sh("status", "--porcelain") == ""
        assert [path.name for path in (repo / ".orca-worktrees").iterdir()] == [".gitignore"]
        assert [*repo.glob(".git/**/*.lock"), *repo.glob(".git/worktrees/*")] == []
        sh("branch", "--delete", name)
    print(kills, "kills")
    assert kills >= JOBS
