"""Git runs the user's hooks and commands, and none that something confined has planted."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import trio

from orca_trio import (
    CommandFailed,
    Ok,
    Sandbox,
    UnsupportedFeature,
    command,
    flow,
    git,
    or_throw,
    stage,
)
from orca_trio._planted import formats, watches
from orca_trio._workspace import trail
from orca_trio.testing import FakeBackend, FakeClaude, Say, Shell

from ..sandbox.conftest import needs_landlock
from .repositories import commit_file, error_of, sh, write_script

FILTER = "echo '* filter=x' > .gitattributes; git config filter.x.clean 'touch \"$MARK\"; cat'"
INNER = "git init -q inner; cd inner; echo x > file; git add file; git commit -qm Start"
STALE = "touch -t 202001010000"


@pytest.fixture
def mark(repo, tmp_path, monkeypatch):
    """What a planted command makes."""
    monkeypatch.setenv("MARK", str(file := tmp_path / "ran"))
    return file


def shell(line):
    subprocess.run(line, shell=True, check=True)


def plant(line, write=()):
    """Run a command as if it were a confined agent's, on any host."""
    reach = watches.hold(Path.cwd(), write)
    try:
        shell(line)
    finally:
        watches.release(reach)
    Path(os.environ["MARK"]).unlink(missing_ok=True)


def hook(file):
    body = "printf '#!/bin/sh\\ntouch \"$MARK\"\\n'"
    return f"mkdir -p {os.path.dirname(file)}; {body} > {file}; chmod +x {file}"


def saved_watches():
    return list(Path(os.environ["XDG_STATE_HOME"], "orca-trio/git-watches").iterdir())


@needs_landlock
async def test_a_job_runs_no_filter_of_its_agent_until_the_user_trusts_it(mark):
    agent = FakeBackend([Shell(f"{FILTER}; {STALE} src/app.py"), "done"])
    async with flow(job="night"):
        await stage("work", agent.run, "Work.")
        refused = error_of(await git().commit_changes("Work"), CommandFailed)
    later = await FakeClaude(Say("never")).run("Look.", access="read-only")
    assert isinstance(later.error, UnsupportedFeature)
    assert "filter.x.clean" in str(later.error)
    assert "filter.x.clean" in refused.stderr
    assert not mark.exists()

    os.unlink(refused.stderr.rpartition("delete ")[2])
    or_throw(await git().diff())
    assert mark.exists()


@needs_landlock
async def test_a_confined_command_is_watched_and_a_plain_one_is_not(mark):
    or_throw(await command().run(["git", "config", "core.sshCommand", "ssh -4"]))
    or_throw(await command().run(["git", "config", "user.name", "Agent"], sandbox=Sandbox()))
    assert await git().status() == Ok(())
    assert saved_watches() == []
    or_throw(await command().run(["git", "config", "gpg.program", "x"], sandbox=Sandbox()))
    assert "gpg.program" in error_of(await git().status(), CommandFailed).stderr


@pytest.mark.parametrize(
    "line",
    [
        f"{FILTER}; mv .git/config more; git config include.path ../more",
        f"cp -r .git other; {FILTER}; mv .git/config other; echo ../other > .git/commondir",
        f"{FILTER}; mv .git other; echo 'gitdir: other' > .git",
        f"{INNER}; cd ..; git update-index --add inner; cd inner; {FILTER}; {STALE} file",
        f"{INNER}; cd ..; git submodule -q add ./inner; git submodule -q absorbgitdirs;"
        f"cd inner; {FILTER}; {STALE} file",
    ],
    ids=["included", "common folder", "pointer", "inner repository", "submodule"],
)
async def test_no_way_to_a_filter_is_open_to_git_or_to_the_guardian(mark, repo, line):
    plant(f"{STALE} src/app.py; {line}")
    assert "outside the sandbox" in error_of(await git().status(), CommandFailed).stderr
    will = await trio.run_process(trail._LIST_DIRTY_FILES, capture_stdout=True)
    assert b"## main" in will.stdout
    assert not mark.exists()
    sh("status")
    assert mark.exists()


async def test_a_fingerprint_runs_nothing_in_an_untracked_repository(mark):
    plant(f"{INNER}; {FILTER}; {STALE} file")
    or_throw(await git().fingerprint())
    assert not mark.exists()


@pytest.mark.parametrize("folder", [".git/hooks", ".husky/_"])
async def test_a_planted_hook_is_skipped_where_the_user_has_none(mark, folder, caplog):
    moved = "" if folder == ".git/hooks" else f"; git config core.hooksPath {folder}"
    plant(hook(f"{folder}/pre-commit") + moved)
    await commit_file("one")
    async with git().worktree():
        await commit_file("two")
    assert not mark.exists()
    assert "without the repository's hooks" in caplog.text


async def test_the_users_global_hooks_run_beside_a_planted_folder(mark, tmp_path):
    write_script(tmp_path / "it's/pre-commit", "echo theirs; exit 1")
    sh("config", "--global", "core.hooksPath", str(tmp_path / "it's"))
    plant(hook("h/pre-commit") + "; git config core.hooksPath h; git add h")
    assert "theirs" in error_of(await git().commit("Work"), CommandFailed).stderr


async def test_the_users_hooks_and_filters_run_until_one_is_changed(mark, tmp_path):
    write_script(".git/hooks/pre-commit", f"touch '{tmp_path}/checked'")
    shell(FILTER)
    plant("git config filter.lfs.process 'git-lfs filter-process'; git remote add fork ../fork")
    await commit_file("one")
    assert mark.exists()
    assert (tmp_path / "checked").exists()

    plant(hook(".git/hooks/pre-commit") + "; git add .gitattributes")
    assert "hooks/pre-commit" in error_of(await git().commit("Work"), CommandFailed).stderr
    assert not mark.exists()


@pytest.mark.parametrize(("words", "runs"), [("No LFS.", True), ("$(touch $MARK)", False)])
async def test_the_hooks_that_git_lfs_adds_are_run(
    mark, remote, tmp_path, monkeypatch, words, runs
):
    write_script(tmp_path / "bin/git-lfs", 'touch "$MARK"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    check = f'command -v git-lfs >/dev/null 2>&1 || {{ printf >&2 "%s\\n" "{words}"; exit 2; }}'
    write_script(tmp_path / "hooks/pre-push", f'{check}\ngit lfs pre-push "$@"')
    plant(f"cp -r '{tmp_path}/hooks' .git")
    or_throw(await git().push())
    assert mark.exists() == runs


async def test_hooks_that_the_sandbox_lets_an_agent_write_are_run(mark):
    plant(hook(".git/hooks/pre-commit"), write=[".git/hooks"])
    await commit_file("one")
    assert mark.exists()


async def test_a_push_goes_only_where_the_user_has_said(mark, remote):
    plant("git remote add fork ../elsewhere")
    or_throw(await git().push())
    assert "remote.fork.url" in error_of(await git().push("fork"), CommandFailed).stderr
    plant("git config url.../elsewhere.pushInsteadOf /")
    assert "insteadof" in error_of(await git().push(), CommandFailed).stderr


async def test_a_watch_holds_while_it_is_open_and_after_its_process_has_died(mark):
    reach = watches.hold(Path.cwd(), ())
    [file] = saved_watches()
    left_by_a_kill = json.dumps({**json.loads(file.read_text()), "owner": 2**22 + 1})
    shell(FILTER)
    error_of(await git().status(), CommandFailed)
    watches.release(reach)
    file.write_text(left_by_a_kill)
    error_of(await git().status(), CommandFailed)

    sh("config", "filter.x.clean", "cat")  # by the user, now that the watch has been closed
    or_throw(await git().status())


def test_settings_are_read_as_git_reads_them(tmp_path):
    (file := tmp_path / "config").write_bytes(
        b'\xef\xbb\xbf[Core] HooksPath = "a #b" ; [user]\r\n x = y\\\r\n[user]\n\tflag\n'
        b'[filter "A.b]"]clean=c\\t"\\"d" # "\n[filter.Old] smudge = e\n'
    )
    listed = sh("config", "--file", str(file), "--list").split("\n")
    ours = [f"{key}={value}".removesuffix("=") for _, key, value in formats.settings_in(str(file))]
    assert ours == listed
    assert len(ours) == 5


@pytest.mark.parametrize("form", ["--index-version=2", "--index-version=4", "--split-index"])
def test_inner_repositories_are_found_in_any_index(repo, form):
    names = ["src/" + "long" * 40, "src/z"]
    sh("update-index", "--skip-worktree", ".gitignore")
    for name in names:
        sh("update-index", "--add", "--cacheinfo", f"160000,{sh('rev-parse', 'HEAD')},{name}")
    sh("update-index", form)
    assert set(names) <= set(formats.gitlinks_in(str(repo / ".git"), 20))
