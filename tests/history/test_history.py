import contextlib
import functools

import pytest
import trio

from orca_trio import (
    Cancelled,
    Deny,
    FilesChanged,
    Notice,
    Retrying,
    Success,
    TextDelta,
    Usage,
    UsageUpdate,
    UserMessage,
    command,
    flow,
    fs,
    git,
    loop,
    stage,
    times,
    until_gates_green,
)
from orca_trio._conversation.records import current_reporter
from orca_trio._flows.history import writer
from orca_trio._flows.history.entries import read_summary
from orca_trio._flows.history.folders import JobFolder
from orca_trio.testing import Delay, FakeBackend, Say, Shell, Stall, WriteFile
from tests.flows.support import make_project

from .support import CRASH, eventually, job, on_disk, outline, page, ran, shown, the_folder

SECRET = "correct-horse9 battery staple"
KEY = "ghp_" + "Zq7x" * 9


async def test_a_run_is_kept_with_all_that_it_did(tmp_path):
    script = ["Looking.", *ran("pytest -q", "1 failed", failed=True), Notice("old CLI")]
    agent = FakeBackend([*script, Retrying(1, "overloaded"), Shell("git push"), "All done."])
    ask = functools.partial(agent.run, on_approval=lambda _: Deny("leave that to me"))
    async with job(tmp_path):
        await stage("fix", ask, "Fix the test.")

    [fix] = (whole := shown())["children"]
    [run] = fix["children"]
    assert (whole["status"], whole["repository"]) == ("finished", str(tmp_path))
    assert whole["usage"] == fix["usage"] == run["usage"]
    assert (run["usage"]["input"], run["usage"]["cost_usd"]) == (100, 0.001)
    assert (run["prompt"], run["answer"]) == ("Fix the test.", "All done.")
    assert [(step["kind"], step["text"]) for step in run["steps"]][:-1] == [
        *(("text", "Looking."), ("command", "pytest -q"), ("notice", "old CLI")),
        *(("retry", "overloaded"), ("command", "git push"), ("text", "All done.")),
    ]
    assert (run["steps"][1]["output"], run["steps"][1]["failed"]) == ("1 failed", True)
    assert run["steps"][-1]["kind"] == "denial"
    text = "\n".join(page())
    for part in (
        "✗ $ pytest -q",
        "leave that to me",
        "110 tokens · $0.0010",
        "retried: overloaded",
    ):
        assert part in text


async def test_a_failed_run_keeps_its_denials_and_its_last_output(tmp_path):
    agent = FakeBackend([Shell("rm -r x"), *ran("make", "no rule for all", failed=True), CRASH])
    async with job(tmp_path):
        await stage("fix", functools.partial(agent.run, on_approval=lambda _: Deny("never")), "Go.")
    lines = [line.lstrip("│ ") for line in page()]
    assert "no rule for all" in lines
    assert [line for line in lines if line.startswith("denied: ") and line.endswith("never")]
    assert "fake (crashed): it fell over" in lines


async def test_a_stage_that_runs_again_tells_why_and_shows_only_its_new_files(tmp_path):
    agent = FakeBackend(*([WriteFile(name, "x"), "done"] for name in ("a.py", "b.py")))
    make_project(tmp_path)
    for prompt in ("Add a.", "Add b."):
        async with job(tmp_path):
            await stage("fix", agent.run, prompt)
    [fix] = shown()["children"]
    assert [run["files"] for run in fix["children"]] == [["b.py"]]
    assert "│ │ changed: b.py" in page()
    assert [line for line in page() if line.startswith("│ ran again: ")]


async def test_a_long_list_of_files_is_counted(tmp_path):
    async def work() -> None:
        for number in range(250):
            (tmp_path / f"{number:03}.py").touch()

    async with job(make_project(tmp_path)):
        await stage("generate", work)
    assert [line for line in page() if line.endswith("019.py and 230 more")]


async def test_earlier_work_keeps_its_place_among_the_stages(tmp_path):
    agent = FakeBackend(CRASH, "fine")
    for _ in range(2):
        async with job(tmp_path):
            await stage("first", _nothing)
            await agent.run("Go.")
    assert outline() == ["first skipped 2", "fake failed 1", "fake done 2"]


async def test_a_message_to_the_agent_is_kept_without_an_mcp_servers_secret(tmp_path):
    servers = {"wiki": {"url": "http://127.0.0.1:1", "headers": {"X-Wiki": "plainlookingvalue"}}}
    agent = FakeBackend([UserMessage("try plainlookingvalue"), "done"])
    async with job(tmp_path):
        await agent.run("Use plainlookingvalue.", mcp_servers=servers)
    assert "plainlookingvalue" not in on_disk()
    assert [line for line in page() if line.startswith("│ told: try <")]


async def test_a_skipped_stage_shows_what_it_did_even_across_a_start_that_missed_it(tmp_path):
    agent = FakeBackend([*ran("ls"), "a plan"], CRASH, "built")
    for stages in (["plan", "build"], [], ["plan", "build"]):
        async with job(tmp_path):
            for name in stages:
                await stage(name, agent.run, name)

    assert outline() == [
        *("plan skipped 3", "  fake done 1"),
        *("build done 3", "  fake failed 1", "  fake done 3"),
    ]
    assert [start["status"] for start in shown()["starts"]] == ["failed", "finished", "finished"]
    assert shown()["children"][0]["usage"]["input"] == 100
    assert "│ │ $ ls" in page()


async def test_a_loop_keeps_the_cycles_that_it_did_not_repeat(tmp_path):
    agent = FakeBackend("one", CRASH, "two", "three")
    for _ in range(3):
        async with job(tmp_path):
            await loop("fix").reason(agent, "Go.").until(times(3)).run()
    assert outline() == [
        *("fix #1 done 1", "  fake done 1"),
        *("fix #2 done 2", "  fake failed 1", "  fake done 2"),
        *("fix #3 done 2", "  fake done 2"),
        "fix done 3",
    ]


async def _nothing() -> None:
    pass


async def _runs(*replies, prompts="abc"):
    for prompt, reply in zip(prompts, replies, strict=False):
        await FakeBackend(reply).run(prompt)


async def _a_stage_that_copes():
    async def cope() -> None:
        await _runs(CRASH)

    await stage("cope", cope)


async def _a_stage_tried_again():
    agent = FakeBackend(CRASH, "fine")
    for _ in range(2):
        await stage("fix", agent.run, "Go.")


async def _side_by_side(*replies, race=False):
    async def run(reply):
        await FakeBackend(reply).run("Go.")
        if race:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for reply in replies:
            nursery.start_soon(run, reply)


async def _timed_out():
    await stage("first", _nothing)
    with trio.move_on_after(60):
        await _runs(Stall())


async def _a_loop_at_its_ceiling():
    never = until_gates_green(["false"], sandbox=False)
    await loop("fix").step("wait", lambda _: None).until(never).guard(max_iterations=1).run()


async def _a_race_of_loops():
    async def run(name, reply):
        await loop(name).reason(FakeBackend(reply), "Go.").until(times(1)).run()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run, "quick", "fine")
        nursery.start_soon(run, "slow", Stall())


async def _raising(error):
    raise error


async def _exit_after_a_failure():
    await _runs(CRASH)
    raise SystemExit(1)


async def _a_budget_that_cannot_be_metered():
    async def work():
        async with flow(cost_budget=1), trio.open_nursery() as nursery:
            nursery.start_soon(FakeBackend([Delay(1), UsageUpdate(Usage(5)), "a"]).run, "Go.")
            outcome = await FakeBackend([UsageUpdate(Usage()), Stall()]).run("Go.")
        return outcome  # noqa: RET504  # a return inside the nursery is another lint

    await stage("work", work, returns=Success[None])


async def _a_stage_whose_loop_is_cancelled():
    stopped = loop("fix").step("stop", lambda _: Cancelled("no")).until(times(1))
    await stage("work", stopped.run, returns=None)


@pytest.mark.parametrize(
    ("work", "status", "error"),
    [
        (_nothing, "finished", None),
        (lambda: _runs("a", CRASH, "c"), "failed", "fake (crashed): it fell over"),
        (lambda: _runs(CRASH, "a", prompts="aa"), "finished", None),
        (_a_stage_that_copes, "finished", None),
        (_a_stage_tried_again, "finished", None),
        (lambda: _side_by_side(CRASH, CRASH, [Delay(5), "a"]), "failed", "(and 1 more)"),
        (lambda: _side_by_side([Delay(5), "a"], Stall(), race=True), "finished", None),
        (_a_race_of_loops, "finished", None),
        (_timed_out, "cancelled", "run fake"),
        (lambda: _runs([UsageUpdate(Usage(2000)), Stall()]), "failed", "budget of 1000"),
        (lambda: _raising(KeyError("x")), "failed", "KeyError: 'x'"),
        (lambda: _raising(KeyboardInterrupt()), "cancelled", "KeyboardInterrupt"),
        (lambda: _raising(SystemExit(0)), "finished", None),
        (lambda: _raising(SystemExit(3)), "failed", "SystemExit: 3"),
        (_exit_after_a_failure, "failed", "it fell over"),
        (_a_budget_that_cannot_be_metered, "failed", "no price"),
        (_a_stage_whose_loop_is_cancelled, "cancelled", "stage work"),
    ],
)
async def test_the_status_comes_from_the_outermost_work(
    work, status, error, tmp_path, autojump_clock
):
    with contextlib.suppress(KeyError, KeyboardInterrupt, SystemExit):
        async with job(tmp_path, token_budget=1000):
            await work()
    assert shown()["status"] == status
    assert error in shown()["error"] if error else shown()["error"] is None


@pytest.mark.parametrize(
    ("calls", "error"),
    [
        ("push true", "nowhere"),
        ("true false", "false"),
        ("write true", "directory"),
        ("false run", None),
        ("commit", None),
        ("checkout branch checkout", None),
        ("coping", None),
        ("merge merge-another", "new"),
        ("merge branch merge", None),
    ],
)
async def test_an_err_of_the_workspace_fails_the_job_unless_it_is_made_good(calls, error, tmp_path):
    async def coping() -> None:
        await git().push("nowhere")

    known = {
        "push": lambda: git().push("nowhere"),
        "write": lambda: fs().write_text(".", "text"),
        "true": lambda: command().run(["true"]),
        "false": lambda: command().run(["false"]),
        "run": lambda: FakeBackend("fixed").run("Fix it."),
        "commit": lambda: git().commit("Nothing"),
        "checkout": lambda: git().checkout("new"),
        "branch": lambda: git().branch("new"),
        "merge": lambda: git().fast_forward("new"),
        "merge-another": lambda: git().fast_forward("HEAD"),
        "coping": lambda: stage("coping", coping),
    }
    async with job(make_project(tmp_path)):
        for name in calls.split():
            await known[name]()
    assert shown()["status"] == ("failed" if error else "finished")
    assert error is None or error in shown()["error"]


async def test_the_cycle_of_a_races_loser_is_cancelled_and_has_not_failed(tmp_path):
    async with job(tmp_path):
        await _a_race_of_loops()
    assert {"quick #1 done 1", "slow #1 cancelled 1"} <= set(outline())


async def test_usage_reaches_the_summary_as_promptly_as_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_CATCH_UP_SECONDS", 3600)
    async with job(tmp_path):
        await _runs("a", "b")
        # It is all that a kill would leave of the job's total, for every later start.
        eventually(lambda: read_summary(the_folder().summary).usage.total == 220)


async def test_a_loop_that_falls_short_fails_the_job(tmp_path):
    async with job(tmp_path):
        await _a_loop_at_its_ceiling()
    assert shown()["status"] == "failed"
    assert shown()["error"] == "loop fix: the loop stopped: ceiling\n`false` exited with 1"


async def test_an_exception_is_shown_with_its_traceback_whatever_its_str_does(tmp_path):
    class Odd(Exception):
        def __str__(self):
            raise RuntimeError

    with pytest.raises(Odd):
        async with job(tmp_path):
            await _raising(Odd())
    assert shown()["error"] == "Odd"
    assert any("in _raising" in line for line in page())


async def test_a_job_leaves_the_mock_clock_where_it_was(tmp_path, autojump_clock):
    async with job(tmp_path):
        await FakeBackend([Delay(100), "late"]).run("Go.")
    assert trio.current_time() == 100


@pytest.mark.parametrize("source", ["host", "flow", "run"])
async def test_no_secret_reaches_the_disk(source, tmp_path, monkeypatch):
    env = {"DEPLOY_TOKEN": SECRET}
    if source == "host":
        monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    both = f"use {SECRET} and {KEY} now"
    long = [f"{'x ' * size}{both}{' y' * size}" for size in (985, 995, 4990, 4995)]
    script = [
        *(TextDelta(letter, message_id=str(n)) for n, letter in enumerate(both)),
        *(event for text in (both, *long) for event in ran(text, text, failed=True)),
        *(Notice(both), Retrying(1, both), Say(f"{both} ", repeat=5000)),
    ]
    agent = FakeBackend(script, env=env if source == "run" else None)

    async def work() -> None:
        await agent.run(both)
        await stage(both, _raising, ValueError(both), returns=None)

    with pytest.raises(ValueError, match="use"):
        async with job(tmp_path, env=env if source == "flow" else None):
            await stage("work", work)
    written = on_disk()
    assert written.count("use <DEPLOY_TOKEN> and <redacted> now") > 8
    assert [part for part in ("horse", "battery", "staple", "Zq7x") if part in written] == []


async def test_what_a_running_agent_has_done_is_shown_without_half_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr("orca_trio._flows.history.writer._CATCH_UP_SECONDS", 0.01)
    script = [*ran("make"), UsageUpdate(Usage(7)), Stall(f"The key is {KEY[:12]}")]
    async with job(tmp_path), FakeBackend(script).autonomous("Go.") as conversation:
        await trio.to_thread.run_sync(eventually, lambda: "│ saying: The key is …" in page())
        await trio.to_thread.run_sync(eventually, lambda: shown()["usage"]["input"] == 7)
        assert (outline(), "│ $ make" in page()) == (["fake running 1"], True)
        assert "Zq7x" not in on_disk()
        await conversation.cancel()


async def test_a_record_that_cannot_be_understood_costs_only_itself(tmp_path, caplog):
    async with job(tmp_path):
        current_reporter().report(FilesChanged(tmp_path, [None]))
        await _runs("fine")
    assert (outline(), "left out" in caplog.text) == (["fake done 1"], True)


async def test_a_job_inside_another_has_a_tree_of_its_own(tmp_path):
    async def inner() -> None:
        async with job(tmp_path, "inner"):
            await stage("within", _nothing)

    async with job(tmp_path):
        await stage("around", inner)
    JobFolder.of("nightly", tmp_path).forget()
    assert outline() == ["within done 1"]
