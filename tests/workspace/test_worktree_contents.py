"""Submodules and hooks work in a worktree as they do in the original."""

import shutil

import pytest

from orca_trio import CommandFailed, Ok, Sandbox, command, fs, git, or_throw
from tests.sandbox.conftest import needs_landlock, world  # noqa: F401

from .repositories import checkouts, commit_file, error_of, sh, write_script

LOCAL = ("-c", "protocol.file.allow=always")


def add_nested_submodules(root, run=sh):
    """Give a repository `vendor/lib`, which has `deep`. Neither can be fetched afterwards."""
    lib, deep = root.with_name("lib"), root.with_name("deep")
    for source in (deep, lib):
        run("init", str(source))
        (source / "code").write_text(source.name)
        if source == lib:
            run(*LOCAL, "submodule", "add", str(deep), "deep", cwd=lib)
        run("add", ".", cwd=source)
        run("commit", "-m", "Start", cwd=source)
    run(*LOCAL, "submodule", "add", "--name", "named", str(lib), "vendor/lib", cwd=root)
    run(*LOCAL, "submodule", "update", "--init", "--recursive", cwd=root)
    run("commit", "-m", "Add the library", cwd=root)
    for source in (deep, lib):
        shutil.rmtree(source)


@pytest.fixture
def submodules(repo):
    add_nested_submodules(repo)


async def shell(line, **options):
    return await command().run(["sh", "-ec", line], **options)


async def test_submodules_are_filled_offline_and_go_with_the_checkout(repo, submodules):
    write_script(repo / ".git/modules/named/hooks/pre-commit", "exit 1")
    async with git().worktree() as outer:
        async with git().worktree() as inner:
            assert await fs().read_text("vendor/lib/deep/code") == Ok("deep")
        assert await git().status() == Ok(())
        or_throw(await shell("git submodule update --init --recursive"))
        error_of(await shell("git -C vendor/lib commit --allow-empty -m x"), CommandFailed)
    assert (or_throw(outer).kept, or_throw(inner).kept, checkouts()) == (False, False, 1)
    assert await git().status() == Ok(())
    assert sh("rev-parse", "--show-toplevel", cwd="vendor/lib") == str(repo / "vendor/lib")


BUMP = "git -C vendor/lib commit --allow-empty -m x; git commit -am bump"


async def test_work_in_a_submodule_keeps_the_checkout(repo, submodules):
    verdicts = {
        "touch vendor/lib/deep/new": True,
        BUMP: True,
        "cd vendor/lib/deep; git commit --allow-empty -m x; git checkout HEAD~": True,
        "cd vendor/lib; echo x > code; git stash": True,
        f"{BUMP}; git submodule deinit -f vendor/lib": True,
        f"{BUMP}; git -C '{repo}/vendor/lib' fetch \"$PWD/vendor/lib\" HEAD:refs/heads/got": False,
    }
    for line, kept in verdicts.items():
        async with git().worktree() as made:
            or_throw(await shell(line))
        assert or_throw(made).kept == kept, line


async def test_a_file_in_a_submodule_that_the_original_lacks_is_work(repo, submodules):
    sh("submodule", "deinit", "--all")
    async with git().worktree() as unused:
        assert await fs().exists("vendor/lib/code") == Ok(False)
    async with git().worktree() as used:
        or_throw(await fs().write_text("vendor/lib/patch.py", "precious"))
    assert (or_throw(unused).kept, or_throw(used).kept) == (False, True)


@needs_landlock
async def test_a_confined_command_works_in_submodules_and_not_in_the_originals(world):  # noqa: F811
    add_nested_submodules(world.work, world.git)
    write_script(world.work / ".git/my-hooks/pre-commit", "true")
    world.git("config", "core.hooksPath", ".git/my-hooks")
    commit = "echo x >> code; git commit -qam made"
    confined = {"sandbox": Sandbox(), "env": world.env}
    async with git(world.work).worktree():
        or_throw(await shell(f"cd vendor/lib/deep; {commit}", **confined))
        or_throw(await shell(commit, cwd="vendor/lib", **confined))
        or_throw(await shell("git commit -qam bump", **confined))
        for place in (".", "vendor/lib"):
            rewrite = f'cd {place}; echo x >> "$(git rev-parse --git-path hooks)/pre-commit"'
            assert "denied" in error_of(await shell(rewrite, **confined), CommandFailed).stderr


REFUSE_BAD = "test ! -e bad"


@pytest.mark.parametrize("folder", [".git/hooks", "../it's [shared]", "untracked", "ignored.log"])
async def test_hooks_run_wherever_the_original_has_them(repo, folder):
    write_script(repo / folder / "pre-commit", REFUSE_BAD)
    sh("config", "core.hooksPath", folder)
    async with git().worktree(), git().worktree() as made:
        await commit_file("good")
        assert await git().status() == Ok(())
        or_throw(await shell("touch bad; git add bad"))
        error_of(await git().commit("Ours"), CommandFailed)
        error_of(await shell("git commit -m 'The agents'"), CommandFailed)
        or_throw(await shell("git rm -f bad"))
    assert not or_throw(made).kept


async def test_huskys_hooks_call_the_worktrees_own_scripts(repo):
    write_script(repo / ".husky/_/pre-commit", 'sh "$(dirname "$0")/../pre-commit"')
    (repo / ".husky/_/.gitignore").write_text("*\n")
    sh("config", "core.hooksPath", ".husky/_")
    await commit_file(".husky/pre-commit", REFUSE_BAD)
    (repo / ".husky/pre-commit").write_text("true")
    async with git().worktree() as made:
        or_throw(await shell("touch bad; git add bad"))
        error_of(await git().commit("Ours"), CommandFailed)
        or_throw(await shell("git rm -f bad"))
    assert not or_throw(made).kept
