import fcntl
import http.server
import os
import threading

import pytest
import trio

from orca_trio import (
    BranchAlreadyExists,
    CommandFailed,
    FileSystemError,
    NothingToCommit,
    Ok,
    PushRejected,
    git,
    or_throw,
)
from tests.support import is_alive, until

from .repositories import commit_file, error_of, sh, write_script


@pytest.fixture(autouse=True)
def foreign_locale(monkeypatch):
    monkeypatch.setenv("LANGUAGE", "de")
    monkeypatch.setenv("LANG", "de_DE.UTF-8")


async def test_odd_paths_are_literal_in_a_first_commit(empty_repo):
    names = ["-A", "*", ":(top)x", ":!y", "a b", "t\tab", "été", '"q"', "line\nbreak", "[o]ther"]
    for name in [*names, "other"]:
        (empty_repo / name).touch()
    error_of(await git().commit("Nothing yet"), NothingToCommit)
    or_throw(await git().add([]))
    or_throw(await git().add(names))
    assert or_throw(await git().commit("First")) == sh("rev-parse", "HEAD")
    assert await git().head() == Ok(sh("rev-parse", "HEAD"))
    assert [entry.path for entry in or_throw(await git().status())] == ["other"]


async def test_unstaged_changes_are_nothing_to_commit(repo):
    (repo / "src/app.py").write_text("edited")
    (repo / "new").touch()
    error_of(await git().commit("Message"), NothingToCommit)


async def test_a_message_is_text(repo):
    sh("config", "commit.cleanup", "strip")
    (repo / "src/app.py").unlink()
    or_throw(await git().add([repo / "src/app.py"]))
    message = "--amend $(é)\n\n# heading\n" + "x" * 200_000
    or_throw(await git("src").commit(message))
    assert sh("log", "-1", "--format=%B") == message


async def test_a_merge_that_changes_nothing_can_be_committed(repo):
    sh("checkout", "-b", "side")
    await commit_file("side")
    sh("checkout", "main")
    sh("merge", "--no-commit", "--no-ff", "-s", "ours", "side")
    or_throw(await git().commit("Merge"))
    assert sh("rev-parse", "HEAD^2") == sh("rev-parse", "side")


async def test_a_refusing_hook_is_a_failure(repo):
    write_script(".git/hooks/pre-commit", "echo 'nothing to commit, says the linter'; exit 1")
    (repo / "new").touch()
    or_throw(await git().add(["new"]))
    assert "the linter" in error_of(await git().commit("Message"), CommandFailed).stderr


async def test_branch_and_checkout(repo):
    or_throw(await git().branch("feature/é"))
    assert sh("branch", "--show-current") == "main"
    assert error_of(await git().branch("feature/é"), BranchAlreadyExists).branch == "feature/é"
    or_throw(await git().checkout("feature/é"))
    assert sh("branch", "--show-current") == "feature/é"
    error_of(await git().branch("no spaces"), CommandFailed)
    error_of(await git().branch("-D"), CommandFailed)


@pytest.mark.parametrize("ref", ["src/app.py", ".", "--force"])
async def test_checkout_never_discards_edits(repo, ref):
    (repo / "src/app.py").write_text("precious")
    error_of(await git().checkout(ref), CommandFailed)
    assert (repo / "src/app.py").read_text() == "precious"


async def test_fast_forward_refuses_to_merge(repo):
    sh("checkout", "-b", "side")
    await commit_file("side")
    sh("checkout", "main")
    tip = await commit_file("main")
    error_of(await git().fast_forward("side"), CommandFailed)
    assert (await git().head(), await git().status()) == (Ok(tip), Ok(()))


async def test_push_and_its_rejection(remote):
    tip = await commit_file("a")
    or_throw(await git().push())
    assert sh("rev-parse", "--abbrev-ref", "@{upstream}") == "origin/main"
    sh("commit", "--amend", "-m", "Rewritten")
    rejection = error_of(await git().push(), PushRejected)
    assert rejection.remote == "origin"
    assert "non-fast-forward" in rejection.stderr
    for branch in ("+main", "*", ":main"):
        error_of(await git().push("origin", branch), CommandFailed)
    assert sh("rev-parse", "main", cwd=remote) == tip


async def test_a_declining_remote_differs_from_a_missing_one(remote):
    write_script(remote / "hooks/pre-receive", "echo protected; exit 1")
    assert "protected" in error_of(await git().push(), PushRejected).stderr
    error_of(await git().push(str(remote.with_name("absent"))), CommandFailed)
    sh("checkout", "--detach")
    assert "detached" in error_of(await git().push(), CommandFailed).stderr


class AsksForPassword(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.end_headers()


async def test_git_never_asks_for_a_password(repo, tmp_path, monkeypatch):
    write_script(tmp_path / "ask", f"touch {tmp_path}/asked")
    monkeypatch.setenv("GIT_ASKPASS", str(tmp_path / "ask"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    sh("config", "core.askPass", str(tmp_path / "ask"))
    with http.server.HTTPServer(("127.0.0.1", 0), AsksForPassword) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = await git().push(f"http://127.0.0.1:{server.server_port}/repo")
    assert "prompts disabled" in error_of(result, CommandFailed).stderr
    assert not (tmp_path / "asked").exists()


async def test_writes_at_once_all_succeed(repo):
    async def add(name):
        (repo / name).touch()
        or_throw(await git().add([name]))

    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(add, str(number))
    assert len(sh("diff", "--cached", "--name-only").split()) == 10


async def test_a_writer_in_another_process_is_waited_for_but_not_for_ever(repo):
    descriptor = os.open(repo / ".git", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    error_of(await git(timeout=0.5).branch("new"), FileSystemError)
    os.close(descriptor)
    or_throw(await git().branch("new"))


async def test_a_write_cancelled_while_it_holds_the_index_leaves_no_lock(repo, tmp_path):
    pid = tmp_path / "pid"
    write_script(tmp_path / "slow", f"echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 1000")
    sh("config", "filter.slow.clean", str(tmp_path / "slow"))
    (repo / ".gitattributes").write_text("new filter=slow\n")
    (repo / "new").write_text("text")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(git().add, ["new"])
        await until(pid.exists)
        assert (repo / ".git/index.lock").exists()
        nursery.cancel_scope.cancel()
    assert not list(repo.glob(".git/**/*.lock"))
    assert not is_alive(int(pid.read_text()))
    await commit_file("next")


async def test_misuse_raises(repo):
    with pytest.raises(TypeError, match="list"):
        await git().add("src")
    with pytest.raises(ValueError, match="empty"):
        await git().add([""])
    with pytest.raises(ValueError, match="null"):
        await git().add(["a\0."])
    with pytest.raises(ValueError, match="empty"):
        await git().commit(" \n")
