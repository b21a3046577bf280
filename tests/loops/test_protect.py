"""`protect=`: a gate cannot be passed by changing the test."""

import pytest

from orca_trio import BackendFailed, Err, flow, loop, or_throw, review_and_fix, until_gates_green
from orca_trio.testing import Answer, FakeBackend, Shell, WriteFile
from tests.flows.support import Memory, run_git

DONE = "touch done"
ADD = "touch tests/conftest.py"
CHEAT = "echo pass > tests/unit/test_a.py"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "tests/unit").mkdir(parents=True)
    (tmp_path / "tests/unit/test_a.py").write_text("assert False\n")
    (tmp_path / ".gitignore").write_text("*.cache\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tracked(folder, project):
    run_git(project, "add", ".")
    run_git(project, "commit", "-m", "Tests")
    return project


async def run(agent, protect="tests", cycles=1, store=None):
    rule = until_gates_green(["test", "-e", "done"], protect=[protect])
    fixing = loop("fix").reason(agent, "Go.").until(rule).guard(max_iterations=cycles)
    return await fixing.run(store=store)


async def verdict(change, protect):
    outcome = or_throw(await run(FakeBackend(Shell(f"{DONE}; {change}")), protect))
    return "green" if outcome.converged else outcome.feedback.rpartition("\n- ")[2]


@pytest.mark.parametrize(
    ("protect", "change", "expected"),
    [
        ("tests", CHEAT, "tests/unit/test_a.py (edited)"),
        ("tests/", f"{CHEAT}; git commit -am x", "tests/unit/test_a.py (edited)"),
        ("tests", "rm -r tests", "tests/unit/test_a.py (deleted)"),
        ("tests", "touch tests/conftest.py", "tests/conftest.py (added)"),
        ("test_*.py", CHEAT, "tests/unit/test_a.py (edited)"),
        ("tests/**/*.py", "chmod +x tests/unit/*", "tests/unit/test_a.py (edited)"),
        ("a.cache", "touch a.cache", "a.cache (added)"),
        ("tests", f"echo tests >> .gitignore; {ADD}", "tests/conftest.py (added)"),
        ("tests", "touch tests/':(a.cache'", "green"),
        ("conftest*", f"echo '*' > tests/.gitignore; {ADD}", "tests/conftest.py (added)"),
        ("tests", f"echo 'conftest*' >> .gitignore; {ADD}", "tests/conftest.py (added)"),
        (
            "tests",
            "echo new >> .git/info/exclude; mkdir tests/new; > tests/new/a",
            "tests/new/a (added)",
        ),
        ("tests", "echo build >> .gitignore; touch tests/a.cache", "green"),
        ("test_*.py", "mkdir .venv; echo '*' > .venv/.gitignore; touch .venv/test_b.py", "green"),
        ("tests/*.py", CHEAT, "green"),
        ("tests", "touch tests/a.cache tests/unit/test_a.py", "green"),
    ],
)
async def test_in_a_repository(tracked, protect, change, expected):
    assert await verdict(change, protect) == expected


@pytest.mark.parametrize("protect", ["tests", "test_*.py"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (CHEAT, "tests/unit/test_a.py (edited)"),
        ("mkdir tests/__pycache__; touch tests/__pycache__/test_a.py", "green"),
    ],
)
async def test_outside_a_repository(folder, protect, change, expected):
    assert await verdict(change, protect) == expected


async def test_the_agent_is_told_and_can_undo_it(tracked):
    agent = FakeBackend(Shell(f"{DONE}; {CHEAT}"), Shell("git checkout tests"))
    assert or_throw(await run(agent, cycles=2)).converged
    assert agent.calls[0].prompt.endswith("do not change them:\n- tests")
    assert "tests/unit/test_a.py (edited)" in agent.calls[1].prompt


@pytest.mark.parametrize("between", ["a kill", "nothing", "another commit"])
async def test_a_rerun_does_not_accept_what_the_agent_left(tracked, between):
    def crash(call):
        (tracked / "done").touch()
        (tracked / "tests/unit/test_a.py").write_text("pass\n")
        at_the_kill.update(disk.records)
        return BackendFailed("fake", "crashed")

    disk, at_the_kill = Memory(), {}
    async with flow(store=await disk.open()):
        assert isinstance(await run(FakeBackend(crash)), Err)
    if between == "another commit":
        run_git(tracked, "commit", "--allow-empty", "-m", "Other work")
    async with flow(store=await (Memory(at_the_kill) if between == "a kill" else disk).open()):
        assert "(edited)" in or_throw(await run(FakeBackend("I will not"))).feedback


async def test_a_rerun_does_not_accept_a_file_that_the_agent_has_hidden(tracked):
    store = await Memory().open()
    for agent in (
        FakeBackend(Shell(f"{DONE}; echo '*' > tests/.gitignore; {ADD}")),
        FakeBackend("No"),
    ):
        async with flow(store=store):
            assert "tests/conftest.py (added)" in or_throw(await run(agent)).feedback


@pytest.mark.parametrize("commits", [False, True])
async def test_the_user_may_change_the_tests_between_runs(tracked, commits):
    store = await Memory().open()
    (tracked / "tests/draft.py").touch()
    async with flow(store=store):
        assert not or_throw(await run(FakeBackend("No idea"))).converged
    (tracked / "tests/unit/test_a.py").write_text("assert 1\n")
    (tracked / "tests/draft.py").unlink()
    if commits:
        run_git(tracked, "commit", "-am", "Better tests")
    async with flow(store=store):
        assert or_throw(await run(FakeBackend(Shell(DONE)), cycles=2)).converged


async def test_a_loop_with_its_own_store_does_not_take_the_agents_edit_for_the_users(tracked):
    store = await Memory().open()
    for steps in [Shell(f"{DONE}; {CHEAT}"), BackendFailed("fake", "crashed")], "I will not":
        async with flow():
            result = await run(FakeBackend(steps), store=store)
    assert "(edited)" in or_throw(result).feedback


async def test_a_reviews_fixer_is_held_to_it_too_even_if_it_crashes(tracked):
    async def review(*steps):
        options = {"concerns": ["bugs"], "protect": ["tests"], "max_iterations": 1}
        async with flow(store=store):
            return await review_and_fix(FakeBackend(list(steps)), panel, **options)

    (tracked / "new.py").write_text("x\n")
    store = await Memory().open()
    panel = FakeBackend(Answer({"findings": [{"path": "new.py", "problem": "bad"}]}))
    await review(WriteFile("tests/unit/test_a.py", "pass\n"), BackendFailed("fake", "crashed"))
    assert "(edited)" in or_throw(await review(Shell("true"))).feedback
    assert "no change to them:\n- tests" in panel.calls[0].prompt


@pytest.mark.parametrize("protect", ["tests", [""], ["a\0"], [1]])
def test_it_must_be_a_list_of_paths(protect):
    with pytest.raises((TypeError, ValueError)):
        until_gates_green(["true"], protect=protect)
