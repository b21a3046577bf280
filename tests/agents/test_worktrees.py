"""A confined agent in a worktree that has submodules, on the real CLIs."""

import pytest

from orca_trio import flow, git, or_throw
from orca_trio.testing import Shell, WriteFile
from tests import probes
from tests.support import result_of
from tests.workspace.test_worktree_contents import add_nested_submodules

pytestmark = pytest.mark.agents


async def test_its_commits_in_submodules_and_its_ignored_files_keep_the_checkout(agent, model):
    work, env = model.workdir, model.options["env"]

    def run(*arguments, cwd=work):
        return probes.git(cwd, env, *arguments)

    (work / ".gitignore").write_text("*.log\n")
    run("add", ".gitignore")
    add_nested_submodules(work, run)
    commits = "for d in vendor/lib/deep vendor/lib .; do git -C $d commit -qam made; done"
    for step in (Shell(f"echo x >> vendor/lib/deep/code; {commits}"), WriteFile("notes.log", "x")):
        async with flow(env=env), git(work).worktree() as made:
            worktree = or_throw(made)
            result_of(await agent.run(model.prompt(step)))
        assert run("status", "--porcelain", cwd=worktree.path) == ""
        assert worktree.kept
    assert (worktree.path / "notes.log").exists()
    assert run("log", "--branches", "--format=%s").count("made") == 1
