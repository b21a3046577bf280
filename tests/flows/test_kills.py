"""SIGKILLs at random moments of a whole job. `ORCA_TRIO_KILLS=100` is the long form."""

import itertools
import os
import random
import signal
import subprocess
import sys
from collections import Counter

import pytest

from tests.flows.support import ROOT, make_project, run_git

KILLS = int(os.environ.get("ORCA_TRIO_KILLS", 3))


def run_job(folder, records=0, seconds=0):
    command = [sys.executable, "-m", "tests.flows.overnight", str(records), str(seconds)]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode == 0, done.stdout.splitlines()


def left_in(folder):
    return {
        "tree": run_git(folder, "ls-tree", "-r", "HEAD"),
        "commits": sorted(run_git(folder, "log", "--no-merges", "--format=%s").splitlines()),
        "status": run_git(folder, "status", "--porcelain"),
        "branches": len(run_git(folder, "branch").splitlines()),
        "checkouts": len(run_git(folder, "worktree", "list").splitlines()),
    }


def dirty_project(folder):
    folder.mkdir()
    (make_project(folder) / "mine").write_text("the user's own")
    return folder


@pytest.mark.timeout(120 + 30 * KILLS)
def test_reruns_end_with_the_tree_of_an_unbroken_run(tmp_path):
    _, lines = run_job(unbroken := dirty_project(tmp_path / "unbroken"))
    expected, records = left_in(unbroken), int(lines[-1])
    assert (expected["status"], expected["branches"], expected["checkouts"]) == ("?? mine", 1, 1)
    assert "counted.2" in expected["tree"]
    chance, kills = random.Random(0), 0
    trials = itertools.count()
    while kills < KILLS:
        folder, finished, stages = dirty_project(tmp_path / str(next(trials))), False, Counter()
        while not finished:
            moment = chance.randint(1, records * 2 // 3) if kills < KILLS else 0
            finished, lines = run_job(folder, moment, chance.uniform(0, 0.03))
            kills += not finished
            stages.update(line for line in lines if line.startswith("done"))
        assert left_in(folder) == expected
        assert [stage for stage, times in stages.items() if times > 1] == []
