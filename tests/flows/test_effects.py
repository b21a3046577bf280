"""A saved result is used only while its effects are there."""

import subprocess
from functools import partial
from pathlib import Path

import pytest
import trio

from orca_trio import FilesChanged, Ok, command, fan_out, flow, stage
from orca_trio._flows import effects
from orca_trio.testing import FakeBackend, Shell, WriteFile
from tests.flows.support import run_git

COMMIT = "git add -A && git commit -qm work"


def sh(line):
    subprocess.run(["sh", "-c", line], check=True, capture_output=True)


async def job(**lines):
    """Run a stage for each shell line, and give the names of those that were not skipped."""

    async def run(name, line):
        calls.append(name)
        return (await command().run(["sh", "-c", line])).map(lambda _: None)

    calls = []
    async with flow(job="job"):
        for name, line in lines.items():
            await stage(name, run, name, line, returns=Ok[None])
    return "".join(calls)


@pytest.mark.parametrize(
    ("line", "loss"),
    [
        ("echo x > new", "rm new"),
        ("echo x > new", "git clean -fd"),
        ("mkdir d && echo x > 'd/é \"q\"\n'", "rm -r d"),
        ("ln -s answer.py link", "rm link"),
        ("echo x >> answer.py", "git checkout ."),
        ("echo x >> answer.py", "git stash"),
        ("rm answer.py", "git checkout ."),
        (f"echo x > new && {COMMIT}", "git reset --hard HEAD~"),
        (f"echo x >> answer.py && {COMMIT}", "git reset --soft HEAD~"),
    ],
)
async def test_a_stage_whose_work_is_gone_runs_again_with_those_after_it(project, line, loss):
    lines = {"a": "true", "b": line, "c": "true"}
    assert [await job(**lines), await job(**lines)] == ["abc", ""]
    sh(loss)
    assert [await job(**lines), await job(**lines)] == ["bc", ""]


@pytest.mark.parametrize(
    "meanwhile",
    [COMMIT, "echo more >> answer.py", "echo mine > other", "git checkout -b other", ": > job.log"],
)
async def test_other_changes_cost_no_stage(project, meanwhile):
    lines = {"a": "echo x >> answer.py; echo x > new; echo x > job.log"}
    await job(**lines)
    sh(meanwhile)
    assert await job(**lines) == ""


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("echo x > plan", "rm plan"),
        ("echo x > plan", "mv plan notes"),
        ("echo x >> answer.py", "git checkout ."),
        (f"echo x > new && {COMMIT}", "git commit -q --amend -m better"),
        (f"git checkout -qb side && echo x > new && {COMMIT}", "git checkout -q -"),
    ],
)
async def test_what_a_later_stage_undid_is_not_lost(project, first, second):
    assert [await job(a=first, b=second), await job(a=first, b=second)] == ["ab", ""]


async def test_a_file_that_git_restores_with_other_line_ends_is_gone_too(project):
    sh("git config core.autocrlf true && rm answer.py && git checkout .")
    await job(a="echo x >> answer.py")
    sh("git checkout .")
    assert await job(a="echo x >> answer.py") == "a"


async def test_the_users_dirty_file_that_goes_back_to_head_is_gone_too(project):
    sh("echo mine >> answer.py")
    await job(a="echo x >> answer.py")
    sh("git checkout .")
    assert await job(a="echo x >> answer.py") == "a"


async def test_before_the_first_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sh("git init -q && git config user.name T && git config user.email t@example.com")
    lines = {"a": "echo x > new", "b": COMMIT}
    assert [await job(**lines), await job(**lines)] == ["ab", ""]
    sh("rm new")
    assert await job(**lines) == "ab"


async def test_a_commit_is_made_again_for_a_stage_that_had_failed_before_it(project):
    lines = {"a": "echo x > a", "b": "test -e ../mended && echo x > b", "c": COMMIT}
    assert await job(**lines) == "abc"
    sh("touch ../mended")
    assert [await job(**lines), await job(**lines)] == ["bc", ""]
    assert run_git(project, "status", "--porcelain") == ""


async def write_each(agent, *names, **options):
    before = len(agent.calls)
    async with flow(job="job", **options):
        await fan_out([partial(stage, name, agent.run, name) for name in names])
    return sorted(call.prompt for call in agent.calls[before:])


@pytest.mark.parametrize("place", ["in a repository", "ignored", "in no repository"])
async def test_an_agents_edit_is_credited_to_its_own_stage(project, place):
    sh({"ignored": "echo '?' > .gitignore", "in no repository": "rm -rf .git"}.get(place, "true"))
    agent = FakeBackend(lambda call: WriteFile(call.prompt, "x"))
    assert await write_each(agent, "a", "b", "c") == ["a", "b", "c"]
    assert await write_each(agent, "c", "b", "a") == []
    sh("rm b")
    assert await write_each(agent, "a", "b", "c") == ["b"]


async def test_an_agent_is_watched_in_its_own_directory(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    records, agent = [], FakeBackend(lambda call: Shell("echo x > new"), cwd=project)
    await write_each(agent, "a", on_event=records.append)
    [record] = (each for each in records if isinstance(each.what, FilesChanged))
    assert (record.what.root, [*record.what.paths], record.path) == (project, ["new"], ("a",))
    assert record.run_id is not None
    (project / "new").unlink()
    assert await write_each(agent, "a") == ["a"]


async def test_an_outer_stage_answers_for_the_inner_ones_that_it_skipped(project):
    async def outer() -> Ok[None]:
        await stage("inner", agent.run, "write")
        return (await command().run(["test", "-e", "../mended"])).map(lambda _: None)

    async def attempt():
        async with flow(job="job"):
            await stage("outer", outer)

    agent = FakeBackend(lambda call: WriteFile("new", "x"))
    await attempt()
    sh("touch ../mended")
    await attempt()
    sh("rm new")
    await attempt()
    assert (len(agent.calls), (project / "new").exists()) == (2, True)


async def test_quick_stages_share_their_looks_and_lose_nothing(project, monkeypatch):
    async def many():
        def write(number):
            written.append(number)
            Path(f"file {number}").write_text("x")

        async def work(number) -> None:
            write(number)

        written = []
        async with flow(job="job"):
            for number in range(60):
                await stage(str(number), work, number)
        return written

    async def counted(*arguments):
        looks.append(1)
        return await take_survey(*arguments)

    looks, take_survey = [], effects.take_survey
    monkeypatch.setattr(effects, "take_survey", counted)
    monkeypatch.setattr(effects, "_FREE_LOOKS", 5)
    monkeypatch.setattr(effects, "_REST_PER_LOOK", 1e6)
    assert (len(await many()), len(looks), await many()) == (60, 6, [])
    sh("rm 'file 40'")
    assert await many() == list(range(2, 60))
    assert await many() == []


async def test_stages_side_by_side_share_a_look_that_begins_after_they_ask(project, monkeypatch):
    async def many():
        async def work(number) -> None:
            written.append(number)
            Path(f"file {number}").write_text("x")

        written = []
        async with flow(job="job"), trio.open_nursery() as nursery:
            for number in range(12):
                nursery.start_soon(stage, str(number), work, number)
        return written

    async def counted(*arguments):
        looks.append(1)
        return await take_survey(*arguments)

    looks, take_survey = [], effects.take_survey
    monkeypatch.setattr(effects, "take_survey", counted)
    last = (await many())[-1]
    assert len(looks) <= 6
    assert await many() == []
    sh(f"rm 'file {last}'")
    assert last in await many()


async def test_a_look_that_is_under_way_does_not_serve_a_stage_that_ends_meanwhile(
    project, monkeypatch
):
    async def quick() -> None:
        await has_begun.wait()
        is_ending.set()

    async def late() -> None:
        has_begun.set()
        await has_looked.wait()
        Path("late").write_text("x")
        has_written.set()

    async def held_up(*arguments):
        state = await take_survey(*arguments)
        if is_ending.is_set():
            has_looked.set()
            await has_written.wait()
        return state

    has_begun, is_ending, has_looked, has_written = (trio.Event() for _ in range(4))
    take_survey, records = effects.take_survey, []
    monkeypatch.setattr(effects, "take_survey", held_up)
    async with flow(job="job", on_event=records.append), trio.open_nursery() as nursery:
        nursery.start_soon(stage, "quick", quick)
        nursery.start_soon(stage, "late", late)
    changes = [each for each in records if isinstance(each.what, FilesChanged)]
    assert [each.what.paths for each in changes if each.path == ("late",)] == [["late"]]
