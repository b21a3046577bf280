"""Sound flows pass `check_flow`, which touches nothing of the user's and leaves nothing behind."""

import contextlib
import itertools
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import trio

from orca_trio import (
    GitHub,
    Ok,
    Result,
    claude,
    command,
    fallback,
    fan_out,
    flow,
    fs,
    gh,
    git,
    loop,
    ok,
    open_sqlite_store,
    or_throw,
    retry,
    review_and_fix,
    stage,
)
from orca_trio.testing import (
    Answer,
    CallTool,
    Delay,
    FakeBackend,
    Stall,
    UsageLimit,
    WriteFile,
    check_flow,
)
from orca_trio.testing._flow_check import _FlowCheck
from tests.flows.support import FAILING_TEST, Memory, load_examples, make_project, run_git

FIX = WriteFile("answer.py", "VALUE = 42\n")
PROJECT = {"test_answer.py": FAILING_TEST, "answer.py": "VALUE = 0\n"}


@pytest.fixture
def examples(monkeypatch):
    """With a quick gate, and few reruns. ORCA_TRIO_WHOLE_KIT has all, and cuts at every save."""
    if os.environ.get("ORCA_TRIO_WHOLE_KIT"):
        monkeypatch.setattr("orca_trio.testing._flow_check.cuts._PARTS_OF_A_RESPONSE", ())
        return load_examples()
    rerun, numbers = _FlowCheck._check_point, itertools.count(1)

    async def every_twelfth(*arguments):
        return None if next(numbers) % 12 else await rerun(*arguments)

    monkeypatch.setattr(_FlowCheck, "_check_point", every_twelfth)
    module = load_examples()
    module.TESTS[:] = ["grep", "-q", "42", "answer.py"]
    module.GREEN = module.until_gates_green(module.TESTS, protect=module.TEST_FILES)
    return module


async def test_the_repair_example_passes(examples):
    clean = Answer({"findings": []})
    agent = FakeBackend(FIX, clean, clean)
    report = await check_flow(partial(examples.repair, agent), files=PROJECT)
    assert (type(report.result), report.not_compared, len(agent.calls)) == (Ok, (), 3)
    assert "after an agent's WriteFile, in cycle 1 of the loop 'repair'" in report.points


async def test_the_race_example_passes(examples):
    async def job():
        return await examples.race(FakeBackend(Stall()), FakeBackend(FIX))

    report = await check_flow(job, files=PROJECT)
    assert (type(report.result), report.not_compared) == (Ok, ())
    assert "after `git merge`" in report.points


async def test_the_stages_example_passes(examples, autojump_clock):
    async def job():
        agent = FakeBackend(Answer(["a", "b"]), [Delay(200), WriteFile("a", "")], FIX)
        return await examples.build_feature(agent, "Add two")

    report = await check_flow(job)
    assert isinstance(report.result, Ok)
    assert {
        "after an agent's answer, in the stage 'plan'",
        "just after the stage 'plan' is saved",
        "after an agent's WriteFile, in the stage 'task 2'",
        "after `git commit`",
    } <= set(report.points)
    assert str(report).endswith(f"{len(report.points)}. after the job has ended")


async def test_sessions_tools_retries_and_counting_replies_raise_no_alarm(autojump_clock):
    def note() -> str:
        with open("notes", "a") as notes:
            notes.write("noted\n")
        return "ok"

    replies = iter([[CallTool("note"), UsageLimit(times=1), "first"], "prose", "[2]"])
    agent = retry(FakeBackend(lambda call: next(replies), tools=[note]))

    async def job():
        async with flow(job="talk"), agent.session() as session:
            first = await stage("one", session.run, "One.")
            return first, await stage("two", partial(session.run, schema=list[int]), "Two.")

    first, second = (await check_flow(job)).result
    assert (first.result.output, second.result.structured) == ("first", [2])


async def test_a_review_that_is_resumed_after_a_fix_gets_its_second_answer(monkeypatch):
    rerun = _FlowCheck._check_point

    async def only_after_a_cycle(self, point, *rest):
        if point.name.startswith("just after a loop's progress is saved, in cycle 1"):
            tried.append(await rerun(self, point, *rest))

    async def job():
        findings = [{"path": "answer.py", "problem": "it is wrong"}]
        reviewer = FakeBackend(Answer({"findings": findings}), Answer({"findings": []}))
        async with flow(job="review"):
            await stage("write", fs().write_text, "answer.py", "VALUE = 41\n")
            return await review_and_fix(FakeBackend(FIX), reviewer, concerns=["bugs"])

    tried = []
    monkeypatch.setattr(_FlowCheck, "_check_point", only_after_a_cycle)
    assert (await check_flow(job)).result.unwrap().iterations == 1
    assert tried


async def test_parallel_stages_may_end_in_any_order_and_a_file_may_hold_a_time():
    async def job():
        async def work(name):
            await trio.sleep(os.urandom(1)[0] / 25_000)
            ended.append((await stage(name, agent.run, "Work.")).result.output)
            return ok()

        async def stamp() -> None:
            Path("stamp").write_text(str(time.time()))

        agent, ended = FakeBackend("x", "y"), []
        async with flow(job="both"):
            await stage("stamp", stamp)
            await fan_out([partial(work, name) for name in "ab"])
        return ended

    assert (await check_flow(job)).not_compared == ("the file 'stamp'",)


async def test_a_comment_in_a_stage_of_its_own_passes_and_the_fake_shows_one_run():
    class Board(GitHub):
        def __init__(self):
            self.posted = []

        async def comment(self, number, body):
            self.posted.append(body)
            return ok(f"url {len(self.posted)}")

    async def job():
        async with flow(job="tell", gh=board):
            return await stage("tell", gh().comment, 7, "Done.", returns=Result[str, object])

    board = Board()
    assert (await check_flow(job)).result == Ok("url 1")
    assert vars(board) == {"posted": ["Done."]}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's repository, as a git hook sees it, and a check that all is as it was."""
    (project := tmp_path / "project").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.chdir(make_project(project))
    monkeypatch.setenv("GIT_DIR", str(project / ".git"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def facts():
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
        environ = {name: v for name, v in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        timers = [each for each in threading.enumerate() if isinstance(each, threading.Timer)]
        return files, environ, Path.cwd(), list(temporary.iterdir()), timers

    before = facts()
    yield project
    assert facts() == before
    assert not Path(os.environ["XDG_STATE_HOME"]).exists()


async def test_relative_paths_and_stores_lead_into_the_scratch_repository(home):
    async def publish() -> str:
        Path("answer.py").write_text("VALUE = 1\n")
        commit = or_throw(await git().commit_changes("Answer"))
        or_throw(await git().push())
        return f"{commit[:8]} {or_throw(await gh().create_pull_request('Answer')).url}"

    async def job():
        async with or_throw(await open_sqlite_store("state.db", int)) as store, flow(store=store):
            return await stage("publish", publish)

    async with flow(cwd=home):
        assert (await check_flow(job)).result.endswith("/pull/1")
    assert run_git(home, "rev-list", "--count", "HEAD") == "1"


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (lambda home: FakeBackend(FIX).run("go", cwd=home), "outside the scratch repository"),
        (lambda home: git(home).branch("new"), "outside the scratch repository"),
        (lambda home: fs().write_text(home / "new", ""), "outside the scratch repository"),
        (lambda home: open_sqlite_store(home / "state.db", int), "outside the scratch repository"),
        (lambda home: command().run(["/nowhere/gh", "--version"]), "runs the real gh"),
        (
            lambda _: fallback(FakeBackend(), claude(command=["false"])).run("go"),
            "use a FakeBackend",
        ),
    ],
)
async def test_what_is_real_is_refused_even_if_the_job_hides_the_error(home, deed, message):
    async def job():
        with contextlib.suppress(ValueError):
            await deed(home)

    with pytest.raises(ValueError, match=message):
        await check_flow(job)


async def test_a_store_that_cannot_be_put_back_is_refused(home):
    async def job():
        async with await Memory().open() as store:
            await store.checkpoint(1)

    with pytest.raises(ValueError, match="cannot be put back"):
        await check_flow(job)


async def test_an_error_or_a_cancellation_of_the_first_run_is_passed_on(home):
    async def job():
        async with flow(job="broken"):
            raise KeyError("mine")

    async def cancelled():
        async with flow(job="cancelled"):
            await stage("wait", FakeBackend(lambda call: scope.cancel() or Stall()).run, "Wait.")

    with pytest.raises(KeyError, match="mine"):
        await check_flow(job)
    with trio.CancelScope() as scope:
        await check_flow(cancelled)
    assert scope.cancelled_caught
    with pytest.raises(ValueError, match="inside the repository"):
        await check_flow(job, files={"../outside": ""})


async def test_two_checks_take_turns():
    async def look() -> str:
        return os.getcwd()

    async def job():
        async with flow(job="where"):
            return await stage("look", look)

    async def check():
        return Ok((await check_flow(job)).result)

    one, other = await fan_out([check, check])
    assert one != other


async def test_a_loop_is_stuck_after_as_many_cycles_wherever_it_is_killed():
    async def job():
        idle = loop("idle").step("wait", lambda _: None).until(lambda _: 1)
        async with flow(job="work"):
            outcome = or_throw(await idle.guard(max_iterations=4).run())
        return outcome.stop_reason, outcome.iterations

    report = await check_flow(job)
    assert report.result == ("stuck", 3)
    assert "cycle 3 of the loop 'idle'" in str(report)
    assert report.not_compared == (
        "all after the loop 'idle' is stuck, as a rerun goes on with it",
    )


async def test_a_job_may_leave_a_folder_that_nobody_can_write_to():
    async def job():
        Path("cache/module").mkdir(parents=True, exist_ok=True)
        Path("cache").chmod(0o555)  # as Go and Nix do
        async with flow(job="work"):
            await stage("nap", trio.sleep, 0, returns=None)
        return Path("cache").stat().st_mode & 0o777

    assert (await check_flow(job)).result == 0o555
