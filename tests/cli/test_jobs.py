import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
import trio
from rich.cells import cell_len

from orca_trio import BackendFailed, CommandFailed, Err, Notice, Result, git, or_throw, stage
from orca_trio._cli.dispatch import dispatch
from orca_trio._flows.history.folders import all_job_folders
from orca_trio.testing import FakeBackend
from tests.flows.support import make_project, run_git
from tests.history.support import CRASH, eventually, job, page, ran

from .running import HOSTILE

STALLING = """
import trio
from orca_trio import stage
from orca_trio.testing import FakeBackend, Stall
from tests.history.support import job, ran

async def main():
    async with job("."):
        await stage("plan", FakeBackend("a plan").run, "Plan.")
        await stage("build", FakeBackend([*ran("make all"), Stall()]).run, "Build.")

trio.run(main)
"""


@pytest.fixture
def jobs(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""

    def run(*arguments, cwd=tmp_path):
        monkeypatch.chdir(cwd)
        return dispatch(["jobs", *map(str, arguments)]), *capfd.readouterr()

    return run


@pytest.fixture
def repositories(tmp_path):
    """Three, each with a job of one name. That of the second has failed."""

    async def work(place, reply):
        async with job(place):
            await stage("fix", FakeBackend(reply).run, "Fix it.")

    places = [tmp_path / name for name in ("one", "two", "three")]
    for place, reply in zip(places, ("fine", CRASH, "fine"), strict=True):
        (place / "src").mkdir(parents=True)
        trio.run(work, make_project(place), reply)
    return places


def places_in(output):
    return [Path(json.loads(line)["repository"]) for line in output.splitlines()]


def test_jobs_are_listed_from_anywhere_newest_first(jobs, repositories):
    code, output, _ = jobs()
    _, three, two, error, one = output.splitlines()
    assert code == 0
    assert [line.split()[-1] for line in (one, two, three)] == list(map(str, repositories))
    assert (two.split()[:3], "it fell over" in error) == (["✗", "nightly", "failed"], True)
    assert places_in(jobs("--json", cwd=repositories[0])[1]) == repositories[::-1]
    assert places_in(jobs("--json", "--repo", "two/src")[1]) == [repositories[1]]


def test_show_prefers_the_current_repository_and_else_shows_all(jobs, repositories):
    two = repositories[1]
    assert places_in(jobs("show", "nightly", "--json", cwd=two / "src")[1]) == [two]
    assert places_in(jobs("--json", "--repo", two, "show", "nightly")[1]) == [two]
    assert places_in(jobs("show", "nightly", "--json")[1]) == repositories
    assert "3 repositories have this job; --repo DIR" in jobs("show", "nightly")[1]


async def test_show_ends_with_each_stage_that_failed_and_its_cause(tmp_path):
    async def give_up() -> Result[None, str]:
        await FakeBackend(CRASH).run("Fix it.")
        return Err("gave up")

    async def be_wordy() -> Result[None, str]:
        return Err("one\n\ntwo\nthree\nfour\nfive")

    async with job(tmp_path):
        await stage("api", give_up)
        for reply in (CRASH, "fine"):
            await stage("blog", FakeBackend(reply).run, "Fix it.")
        await stage("cli", be_wordy)
    lines = page()
    assert lines[lines.index("Stages that did not succeed: 2 of 3") + 1 :][:9] == [
        *("✗ api  failed", "  gave up", f"  {CRASH}"),
        *("✗ cli  failed", "  one", "  two", "  three", "  four", ""),
    ]


async def test_a_lone_failure_at_the_end_of_the_tree_is_not_listed_again(tmp_path):
    async with job(tmp_path):
        await stage("plan", FakeBackend("fine").run, "Plan.")
        await stage("build", FakeBackend(CRASH).run, "Build.")
    assert "did not succeed" not in "".join(page())


def test_the_list_gives_the_cause_that_follows_a_failed_command(jobs, tmp_path):
    async def fail() -> Result[None, CommandFailed]:
        return Err(CommandFailed("git commit", 1, "", "the hook said no"))

    async def work():
        async with job(tmp_path):
            await stage("commit", fail)

    trio.run(work)
    assert jobs()[1].endswith("`git commit` exited with 1 the hook said no\n")


def test_forget_never_guesses(jobs, repositories):
    one, two, three = repositories
    code, _, complaint = jobs("forget", "nightly")
    assert (code, f"--repo {two}" in complaint, len(all_job_folders())) == (1, True, 3)
    assert jobs("forget", "nightly", cwd=one)[:2] == (0, f"Forgot 'nightly' in {one}.\n")
    two.rename(two.with_name("gone"))
    assert jobs("forget", "nightly", "--repo", "two")[0] == 0
    assert jobs("forget", "nightly", cwd=one)[0] == 1
    assert [each.repository for each in all_job_folders()] == [three]
    assert jobs("forget", "nightly")[0] == 0
    assert os.listdir(Path(os.environ["XDG_STATE_HOME"], "orca-trio/jobs")) == []


def test_forget_leaves_unsaved_work_and_says_where(jobs, repositories):
    async def work():
        async with job(repositories[0], "draft"), git().worktree() as made:
            (file := or_throw(made).path / "unsaved.txt").write_text("precious")
        return file

    file = trio.run(work)
    assert f"checkout: {file.parent}" in jobs("show", "draft")[1]
    assert json.loads(jobs("show", "draft", "--json")[1])["checkouts"] == [str(file.parent)]
    assert "checkout" not in jobs("show", "nightly", cwd=repositories[0])[1]
    code, output, _ = jobs("forget", "draft")
    assert (code, str(file.parent) in output, file.read_text()) == (0, True, "precious")


def test_forget_clears_away_all_that_holds_no_work(jobs, tmp_path):
    async def commit(file):
        async with git().worktree() as made:
            (or_throw(made).path / file).touch()
            or_throw(await git().commit_changes(file))
        return or_throw(made).branch

    async def work():
        async with job(project, "other"):
            or_throw(await git().fast_forward(others := await commit("others")))
        async with job(project):
            or_throw(await git().fast_forward(await commit("retired")))
        with contextlib.suppress(InterruptedError):
            async with job(project), git().worktree("tidied") as tidied:
                (draft := or_throw(tidied).path / "draft").touch()
                raise InterruptedError
        draft.unlink()
        return others

    async def more():
        with contextlib.suppress(InterruptedError):
            async with job(project):
                await commit("unmerged")
                raise InterruptedError

    project = make_project(tmp_path)
    others = trio.run(work)
    trio.run(more)
    code, output, _ = jobs("forget", "nightly")
    refs = run_git(project, "for-each-ref", "--format=%(refname)", "refs/orca", "refs/heads/orca")
    assert (code, refs.split()) == (0, [f"refs/heads/{output.split()[-1]}", f"refs/{others}"])
    assert len(run_git(project, "worktree", "list").splitlines()) == 1
    assert jobs("forget", "other")[0] == 0
    assert [path.name for path in (project / ".git/orca-worktrees").rglob("*")] == ["jobs"]


def test_what_is_not_there_is_said_plainly_and_nothing_is_made(jobs):
    assert jobs("--json") == (0, "", "")
    assert "no jobs" in jobs()[2]
    for action in ("show", "forget"):
        code, output, complaint = jobs(action, HOSTILE)
        assert (code, output, "\x1b" in complaint) == (1, "", False)
        assert "there is no job" in complaint
    assert not os.path.exists(os.environ["XDG_STATE_HOME"])


def test_a_job_is_shown_while_it_runs_and_after_it_is_killed(jobs, machine):
    machine.env |= {
        "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    with machine.start(command=[sys.executable, "-c", STALLING]):
        eventually(lambda: "$ make all" in jobs("show", "nightly")[1])
        assert json.loads(jobs("--json")[1])["status"] == "running"
        code, _, complaint = jobs("forget", "nightly")
        assert (code, "running" in complaint) == (1, True)
    history = json.loads(jobs("show", "nightly", "--json")[1])
    assert [each["status"] for each in (history, *history["children"])] == [
        *("killed", "done", "killed")
    ]
    with machine.on_terminal("jobs", "show", "nightly") as (_, terminal):
        assert "│ │ $ make all" in terminal.read_all()


async def _hostile_job(place):
    text = f"{HOSTILE}\n✓ forged {'宽' * 60} \x7f\udcff"
    script = [text, *ran(text, text, failed=True), Notice(text), BackendFailed("fake", text)]

    async def nest(depth) -> object:
        if depth:
            return await stage(f"{depth} {HOSTILE}\n✓ forged", nest, depth - 1)
        return await FakeBackend(script).run(text[:-1])

    async with job(place, text):
        await nest(12)
    return text


def test_no_text_can_drive_the_terminal_or_forge_a_line(jobs, tmp_path):
    name = trio.run(_hostile_job, tmp_path)
    for arguments in ([], ["show", name], ["show", name, "--all"]):
        lines = jobs(*arguments)[1].split("\n")
        assert all(map(str.isprintable, lines))
        assert not [line for line in lines if line.replace("│ ", "").startswith("✓ forged")]
        output = jobs(*arguments, "--json")[1]
        assert output.strip().isprintable()
        assert json.loads(output)["name"].startswith(HOSTILE)


@pytest.mark.parametrize("whole", [False, True])
async def test_the_tree_fits_any_terminal(tmp_path, whole):
    await _hostile_job(tmp_path)
    for width in (20, 21, 40, 79, 200):
        assert max(map(cell_len, page(width, whole=whole))) <= width


def test_a_job_that_is_named_after_a_long_request_goes_by_what_the_list_shows(jobs, tmp_path):
    async def work(name):
        async with job(tmp_path, name):
            pass

    request = "Add a\x1b parser.\n\n" + "It must be quick. " * 500
    for name in (request, "short", "alike " * 20 + "1", "alike " * 20 + "2"):
        trio.run(work, name)
    _, *rows = jobs()[1].splitlines()
    assert max(map(len, rows)) < 120 + len(str(tmp_path))
    alike, _, _, listed = (row[2:].partition("  ")[0] for row in rows)
    assert json.loads(jobs("show", listed, "--json")[1])["name"] == request
    assert len(jobs("show", alike, "--json")[1].splitlines()) == 1
    assert (jobs("forget", listed)[0], jobs("forget", alike)[0]) == (0, 0)
    assert sorted(folder.name for folder in all_job_folders()) == ["alike " * 20 + "1", "short"]
