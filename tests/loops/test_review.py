import pytest
import trio

from orca_trio import (
    BackendFailed,
    Err,
    Finding,
    Git,
    Ok,
    StructuredOutputValidationFailed,
    flow,
    or_throw,
    review_and_fix,
)
from orca_trio.testing import Answer, FakeBackend, Shell, WriteFile
from tests.flows.support import Memory, make_project, run_git

BUG = Finding("new.py", "it has a bug", 1, "remove it")
FOUND, CLEAN = Answer({"findings": [BUG]}), Answer({"findings": []})
COMMIT = Shell("git add new.py && git commit -m Fix")


@pytest.fixture
def changed(project):
    (project / "new.py").write_text("BUG = 1\n")
    return project


def reviewer():
    return FakeBackend(lambda call: FOUND if "+BUG" in call.prompt else CLEAN)


async def test_parallel_read_only_reviews_go_to_the_fixer_until_none_remain(changed):
    async def meet(call):
        if len(panel.calls) == 4:
            everyone_started.set()
        await everyone_started.wait()
        return FOUND if "+BUG" in call.prompt else CLEAN

    everyone_started, cycles = trio.Event(), []
    panel, fixer = FakeBackend(meet), FakeBackend(WriteFile("new.py", "FINE = 1\n"))
    outcome = or_throw(await review_and_fix(fixer, panel, panel, on_cycle=cycles.append))
    assert (outcome.stop_reason, outcome.iterations, outcome.state) == ("converged", 1, ())
    assert outcome.usage.total == 9 * fixer.usage.total
    assert [call.options.access for call in panel.calls] == ["read-only"] * 8
    assert fixer.calls[0].prompt.count("new.py:1: it has a bug\nSuggestion: remove it") == 1
    assert [cycle.state for cycle in cycles] == [()]


async def test_an_empty_diff_needs_no_agent(project):
    assert or_throw(await review_and_fix(FakeBackend())).converged


async def test_a_reviewer_that_fails_is_never_a_clean_review(changed):
    error = BackendFailed("fake", "broke")
    assert await review_and_fix(FakeBackend(), FakeBackend(CLEAN, error)) == Err(error)
    result = await review_and_fix(FakeBackend(lambda call: "Looks good to me!"))
    assert isinstance(result.err_value, StructuredOutputValidationFailed)
    cut_short = or_throw(await review_and_fix(FakeBackend(lambda call: CLEAN), token_budget=1))
    assert cut_short.stop_reason == "budget_exhausted"


@pytest.mark.parametrize("base", [None, "HEAD"])
async def test_what_the_fixer_commits_is_still_reviewed(changed, base):
    fixer = FakeBackend([WriteFile("new.py", "BUG = 2\n"), COMMIT])
    outcome = or_throw(await review_and_fix(fixer, reviewer(), base=base, max_iterations=1))
    assert run_git(changed, "status", "--porcelain") == ""
    assert (outcome.stop_reason, outcome.state) == ("ceiling", (BUG,))


async def test_a_rerun_keeps_its_base_until_the_review_is_clean(changed):
    async def review(*replies):
        async with flow(store=store):
            return await review_and_fix(FakeBackend(*replies), panel, concerns=["bugs"])

    store, panel = await Memory().open(), reviewer()
    assert isinstance(await review([COMMIT, BackendFailed("fake", "crashed")]), Err)
    assert or_throw(await review([WriteFile("new.py", "FINE = 1\n"), COMMIT])).iterations == 1
    assert or_throw(await review()).converged
    assert len(panel.calls) == 3


async def test_a_fixer_that_changes_nothing_is_unfixable(changed):
    panel = reviewer()
    outcome = or_throw(await review_and_fix(FakeBackend("I disagree"), panel))
    assert (outcome.stop_reason, outcome.state, len(panel.calls)) == ("unfixable", (BUG,), 2)


async def test_a_fix_that_breaks_a_gate_goes_back_to_the_fixer(changed):
    fixer = FakeBackend(Shell("rm new.py"), WriteFile("new.py", "FINE = 1\n"))
    outcome = or_throw(await review_and_fix(fixer, reviewer(), gates=[["cat", "new.py"]]))
    assert (outcome.stop_reason, outcome.iterations) == ("converged", 2)
    assert "`cat new.py` exited with 1" in fixer.calls[1].prompt


async def test_no_repository_or_no_such_base_is_an_err(project, tmp_path_factory):
    assert isinstance(await review_and_fix(FakeBackend(), base="no-such-branch"), Err)
    async with flow(cwd=tmp_path_factory.mktemp("no-repository")):
        assert isinstance(await review_and_fix(FakeBackend()), Err)


@pytest.mark.parametrize("concerns", [[], "security", [""]])
async def test_concerns_must_be_a_list_of_some(concerns):
    with pytest.raises((TypeError, ValueError)):
        await review_and_fix(FakeBackend(), concerns=concerns)


async def test_a_fake_git_resolves_the_base_too(tmp_path):
    class Fake(Git):
        async def head(self, ref="HEAD"):
            return Ok(f"the hash of {ref}")

        async def diff(self, base=None):
            return Ok(f"+since {base}")

    panel = reviewer()
    async with flow(cwd=tmp_path, git=Fake()):
        assert or_throw(await review_and_fix(panel, base="main")).converged
    assert panel.calls[0].prompt.endswith("+since the hash of main")


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
async def test_before_the_first_commit_everything_is_reviewed(tmp_path, hashes):
    run_git(tmp_path, "init", f"--object-format={hashes}")
    (tmp_path / "new.py").write_text("BUG = 1\n")
    commit = Shell("git add . && git -c user.name=A -c user.email=a@example.com commit -m Fix")
    fixer = FakeBackend([WriteFile("new.py", "BUG = 2\n"), commit])
    async with flow(cwd=tmp_path):
        outcome = or_throw(await review_and_fix(fixer, reviewer(), max_iterations=1))
    assert run_git(tmp_path, "status", "--porcelain") == ""
    assert (outcome.stop_reason, outcome.state) == ("ceiling", (BUG,))


async def test_the_repository_under_review_is_the_fixers(project, tmp_path_factory):
    other = make_project(tmp_path_factory.mktemp("other"))
    (other / "new.py").write_text("BUG = 1\n")
    panel, fixer = reviewer(), FakeBackend(WriteFile("new.py", "FINE = 1\n"), cwd=other)
    assert or_throw(await review_and_fix(fixer, panel)).iterations == 1
    assert {call.options.cwd for call in panel.calls} == {other}


async def test_a_session_cannot_take_two_reviews_at_once(changed):
    async with FakeBackend(WriteFile("new.py", "FINE = 1\n")).session() as session:
        with pytest.raises(ValueError, match="one turn at a time"):
            await review_and_fix(session)
        assert or_throw(await review_and_fix(session, reviewer())).converged
