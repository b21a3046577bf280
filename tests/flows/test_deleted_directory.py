"""With the host's current directory gone, what needs it fails as a value, and says why."""

import pytest

from orca_trio import (
    BackendFailed,
    CommandFailed,
    FileSystemError,
    Ok,
    claude,
    command,
    flow,
    fs,
    gh,
    git,
    loop,
    open_snapshot_store,
    open_sqlite_store,
    or_throw,
    review_and_fix,
    times,
    until_gates_green,
)
from orca_trio.testing import FakeBackend
from tests.workspace.repositories import error_of

from .support import make_project

IDLE = loop("idle").step("idle", lambda _: None)


@pytest.fixture(autouse=True)
def deleted(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()


async def enter_worktree():
    async with git().worktree() as made:
        return made


async def run_in_flow():
    async with flow(cwd="inner"):
        return await command().run(["true"])


CALLS = {
    "status": (lambda: git().status(), CommandFailed),
    "diff": (lambda: git("sub").diff(), CommandFailed),
    "add": (lambda: git().add(["file"]), CommandFailed),
    "commit": (lambda: git().commit("Message"), CommandFailed),
    "worktree": (enter_worktree, CommandFailed),
    "read": (lambda: fs().read_text("file"), FileSystemError),
    "write": (lambda: fs().write_text("sub/file", "text"), FileSystemError),
    "exists": (lambda: fs().exists("../gone"), FileSystemError),
    "command": (lambda: command().run(["true"]), CommandFailed),
    "issue": (lambda: gh().read_issue(1), CommandFailed),
    "pull request": (lambda: gh().create_pull_request("Title"), CommandFailed),
    "flow": (run_in_flow, CommandFailed),
    "gate": (IDLE.until(until_gates_green(["true"])).run, CommandFailed),
    "agent": (loop("x").reason(claude(command=["true"]), "go").until(times(1)).run, BackendFailed),
    "review": (lambda: review_and_fix(FakeBackend()), CommandFailed),
    "sqlite": (lambda: open_sqlite_store("state.db", int), FileSystemError),
    "snapshot": (lambda: open_snapshot_store("../state", int), FileSystemError),
}


@pytest.mark.parametrize("name", CALLS)
async def test_the_error_names_the_cause(name):
    call, kind = CALLS[name]
    assert "the current directory has been deleted" in str(error_of(await call(), kind))


async def test_a_loop_that_cannot_look_at_files_runs_to_its_ceiling():
    outcome = or_throw(await IDLE.until(lambda _: 1).guard(max_iterations=4).run())
    assert outcome.stop_reason == "ceiling"


@pytest.mark.parametrize("open_store", [open_sqlite_store, open_snapshot_store])
async def test_absolute_paths_still_work(open_store, tmp_path):
    store = or_throw(await open_store(make_project(tmp_path) / ".orca/state", int))
    async with store, flow(cwd=tmp_path, store=store), git().worktree() as made:
        or_throw(made)
        or_throw(await fs().write_text("new", "text"))
        assert "+text" in or_throw(await git().diff())
        or_throw(await store.checkpoint(1))
        assert await store.load() == Ok(1)
