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
from orca_trio._planted import formats, verdicts, watches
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


def trust(complaint):
    for file in complaint.rstrip().rpartition("delete ")[2].split():
        os.unlink(file)


@needs_landlock
async def test_a_job_runs_no_filter_of_its_agent_until_the_user_trusts_it(mark, caplog):
    agent = FakeBackend([Shell(f"{FILTER}; {STALE} src/app.py"), "done"])
    async with flow(job="night"):
        await stage("work", agent.run, "Work.")
        or_throw(await git().commit_changes("Work"))
    later = await FakeClaude(Say("never")).run("Look.", access="read-only")
    assert isinstance(later.error, UnsupportedFeature)
    assert "filter.x.clean" in str(later.error)
    assert "filter.x.clean" in caplog.text
    assert not mark.exists()

    trust(later.error.reason)
    await commit_file("one")
    assert mark.exists()


@needs_landlock
async def test_a_confined_command_is_watched_and_a_plain_one_is_not(mark, remote):
    or_throw(await command().run(["git", "config", "core.sshCommand", "ssh -4"]))
    or_throw(await command().run(["git", "config", "user.name", "Agent"], sandbox=Sandbox()))
    assert await git().push() == Ok(None)
    assert saved_watches() == []
    or_throw(await command().run(["git", "config", "credential.helper", "x"], sandbox=Sandbox()))
    assert "credential.helper" in error_of(await git().push(), CommandFailed).stderr


@pytest.mark.parametrize(
    "line",
    [
        "git config credential.helper store; git config core.sshCommand 'ssh -4'",
        "git config merge.npm.driver 'npx merge'; git config protocol.file.allow always",
        "git checkout -qb topic --track main; git worktree add -q more; git clone -q . fixture",
    ],
)
async def test_what_agents_set_up_in_good_faith_stops_no_work(mark, line):
    shell(FILTER)
    plant(f"{line}; git add -A 2>&1")
    await commit_file("one")
    assert mark.exists()
    assert verdicts.judge(Path.cwd()).against_reading() == []


async def test_git_fails_where_it_cannot_do_without_a_planted_command(mark):
    plant(f"{FILTER}; git config filter.x.required true")
    assert "filter.x.clean" in error_of(await git().add(["."]), CommandFailed).stderr
    assert not mark.exists()


async def test_the_users_filter_runs_in_place_of_a_planted_one(mark):
    sh("config", "--global", "filter.x.clean", "tr a-z A-Z")
    plant(f"{FILTER}; echo word > file")
    or_throw(await git().add(["file"]))
    assert sh("show", ":file") == "WORD"
    assert not mark.exists()


async def test_a_partial_clone_fetches_nothing_through_a_planted_command(mark):
    blob = sh("rev-parse", "HEAD:src/app.py")
    plant(
        "git remote add up ../up; git config remote.up.promisor true; echo x > src/app.py;"
        f"""git config remote.up.uploadpack 'touch "$MARK"'; rm -f .git/objects/*/{blob[2:]}"""
    )
    assert "outside the sandbox" in error_of(await git().diff(), CommandFailed).stderr
    assert verdicts.judge(Path.cwd()).against_reading()
    assert not mark.exists()


@pytest.mark.parametrize(
    "line",
    [
        FILTER,
        f'{FILTER}; sed -i.old \'s/"x"/"\\\\x"/\' .git/config',
        f"{FILTER}; mv .git/config more; git config include.path ../more",
        f"cp -r .git other; {FILTER}; mv .git/config other; echo ../other > .git/commondir",
        f"{FILTER}; mv .git other; echo 'gitdir: other' > .git",
        f"{INNER}; cd ..; git update-index --add inner; cd inner; {FILTER}; {STALE} file",
        f"{INNER}; cd ..; git submodule -q add ./inner; git submodule -q absorbgitdirs;"
        f"cd inner; {FILTER}; {STALE} file",
    ],
    ids=[
        "plain",
        "escaped",
        "included",
        "common folder",
        "pointer",
        "inner repository",
        "submodule",
    ],
)
async def test_no_way_to_a_filter_is_open_to_git_or_to_the_guardian(mark, line, caplog):
    plant(f"{STALE} src/app.py; {line}")
    assert "outside the sandbox" in f"{(await git().status()).err()} {caplog.text}"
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
    assert "git goes on without this" in caplog.text


@pytest.mark.parametrize("folder", [".git/hooks", ".husky/_"])
async def test_the_users_hooks_run_beside_planted_ones(mark, folder):
    write_script(".git/hooks/commit-msg", 'echo "by $(basename "$(dirname "$0")")" >> "$1"')
    moved = "" if folder == ".git/hooks" else f"; git config core.hooksPath {folder}"
    plant(hook(f"{folder}/pre-commit") + moved)
    await commit_file("one")
    assert sh("log", "-1", "--format=%B").endswith("by hooks")
    async with git().worktree():
        await commit_file("two")
        assert sh("log", "-1", "--all", "--format=%B", "--", "two").endswith("by hooks")
    assert not mark.exists()
    assert len(saved_watches()) == 1


async def test_a_worktree_is_sent_to_no_planted_hook_of_the_original(mark):
    sh("config", "core.hooksPath", "untracked")
    plant(hook("untracked/pre-commit"))
    async with git().worktree():
        await commit_file("one")
    assert not mark.exists()


async def test_hooks_that_are_planted_night_after_night_stop_nothing_and_leave_few_records(mark):
    plant(hook(".git/hooks/pre-commit"))
    os.unlink(".git/hooks/pre-commit")
    plant(hook(".git/hooks/pre-commit"))
    assert len(saved_watches()) == 1
    plant("echo '# a newer version' >> .git/hooks/pre-commit")
    await commit_file("one")
    assert not mark.exists()


async def test_a_repository_that_is_made_anew_has_a_clean_record(mark):
    Path(".git/description").touch()
    plant(hook(".git/hooks/pre-commit"))
    shell(f"rm -rf .git; git init -q; {STALE} .git/description; {hook('.git/hooks/pre-commit')}")
    await commit_file("one")
    assert mark.exists()
    assert saved_watches() == []


async def test_hooks_are_skipped_without_a_state_folder(mark, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    monkeypatch.setattr(watches, "_unsaved", [])
    plant(hook(".git/hooks/pre-commit"))
    await commit_file("one")
    assert not mark.exists()
    assert "start your program again" in caplog.text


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
    or_throw(await git().branch("topic"))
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
    await commit_file("one")
    watches.release(reach)
    file.write_text(left_by_a_kill)
    await commit_file("two")
    assert not mark.exists()

    sh("config", "filter.x.clean", 'cat; touch "$MARK"')  # by the user, as the watch is now closed
    await commit_file("three")
    assert mark.exists()


async def test_a_rerun_closes_the_watch_that_a_kill_has_left_open(mark):
    reach = watches.hold(Path.cwd(), ())
    [file] = saved_watches()
    left_by_a_kill = file.read_text()
    watches.release(reach)
    file.write_text(left_by_a_kill)
    watches._tidy_once.cache_clear()  # as in a new process
    plant("true")

    shell(hook(".git/hooks/pre-commit"))
    await commit_file("one")
    assert mark.exists()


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
