"""A host that is killed while its git is writing leaves nothing in the way of its rerun."""

import sys

import pytest
import trio

from orca_trio import Ok, git, or_throw

from .repositories import commit_file, sh, write_script

HOST = """
import os, trio
from orca_trio import git

async def main():
    os.environ["HOST"] = str(os.getpid())
    await git().{call}

trio.run(main)
"""


async def run_until_killed(call):
    host = await trio.run_process([sys.executable, "-c", HOST.format(call=call)], check=False)
    assert host.returncode == -9


async def test_a_stuck_write_is_made_to_drop_its_locks(repo):
    holding_the_locks = '[ "$HOST" ] && [ $1 = prepared ] || exit 0; kill -9 $HOST; sleep 1000'
    write_script(".git/hooks/reference-transaction", holding_the_locks)
    (repo / "first").touch()
    sh("add", "first")
    await run_until_killed("commit('First')")
    await commit_file("second")
    assert list(repo.glob(".git/**/*.lock")) == []
    assert sh("show", "--name-only", "--format=").split() == ["first", "second"]


@pytest.mark.parametrize("call", ["fast_forward('side')", "checkout('side')"])
async def test_a_change_of_the_working_tree_is_finished(repo, call):
    sh("checkout", "-b", "side")
    await commit_file("a")
    tip = await commit_file("b")
    sh("checkout", "main")
    (repo / ".git/info").mkdir()
    (repo / ".git/info/attributes").write_text("b filter=slow\n")
    sh("config", "filter.slow.smudge", '[ -z "$HOST" ] || kill -9 $HOST; sleep 0.3; cat')
    await run_until_killed(call)
    or_throw(await git().fast_forward("side"))
    assert (await git().head(), await git().status()) == (Ok(tip), Ok(()))
