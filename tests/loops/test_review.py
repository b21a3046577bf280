import subprocess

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


@pytest.mark.parametrize("then", ["true", "git add .; git commit -m Bug"])
async def test_changes_inside_a_submodule_are_reviewed(project, then):
    (inner := project / "the lib").mkdir()
    make_project(inner)
    run_git(project, "add", "the lib")
    run_git(project, "commit", "-m", "Add a library")
    await trio.run_process(f"echo BUG > new.py; {then}", shell=True, cwd=inner)
    panel, fixer = reviewer(), FakeBackend(WriteFile("the lib/new.py", "FINE\n"))
    outcome = or_throw(await review_and_fix(fixer, panel, concerns=["bugs"]))
    assert (outcome.stop_reason, outcome.iterations) == ("converged", 1)
    assert "diff --git a/the lib/new.py b/the lib/new.py" in panel.calls[0].prompt
    assert "+++ b/the lib/new.py" in panel.calls[0].prompt


async def test_an_empty_diff_needs_no_agent(project):
    outcome = or_throw(await review_and_fix(FakeBackend()))
    assert (outcome.converged, outcome.feedback) == (True, "Not reviewed: the diff is empty.")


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
    assert ["+BUG" in call.prompt for call in panel.calls] == [True, False]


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


def shell(line):
    subprocess.run(line, shell=True, check=True, capture_output=True)


async def files_shown(**options):
    panel = FakeBackend(CLEAN)
    assert or_throw(await review_and_fix(panel, concerns=["bugs"], **options)).feedback == ""
    lines = panel.calls[0].prompt.splitlines()
    return [line.rpartition(" b/")[2] for line in lines if line.startswith("diff --git")]


async def test_in_a_flow_the_base_is_where_it_began(changed):
    async with flow():
        shell("touch job; git add job; git commit -m Job; touch later")
        assert await files_shown() == ["job", "later", "new.py"]
        assert await files_shown(own_only=True) == ["job", "later"]
    assert isinstance(await review_and_fix(FakeBackend(), own_only=True), Err)


@pytest.mark.parametrize("move", ["checkout other", "pull --no-rebase --no-edit . other"])
async def test_what_a_flow_switches_to_or_pulls_is_not_its_work(project, monkeypatch, move):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00")
    shell("git checkout -b other; echo 1 > theirs; git add .; git commit -m Theirs; git checkout -")
    shell("echo 2 > ours; git add .; git commit -m Ours")
    async with flow():
        shell(f"git {move} && touch job && git add . && git commit -m Job")
        assert await files_shown() == ["job"]


async def test_a_named_base_means_the_merge_base(changed):
    shell(
        "git checkout -b trunk; touch teammate; git add teammate; git commit -m T; git checkout -"
    )
    assert await files_shown(base="trunk") == ["new.py"]


async def test_the_base_that_format_1_saved_is_used(changed):
    store = await Memory().open()
    or_throw(await store.save_note("review-base:review/HEAD", run_git(changed, "rev-parse", "@")))
    shell("git add .; git commit -m Work")
    async with flow(store=store):
        assert await files_shown() == ["new.py"]


async def test_reviewers_and_the_fixer_are_told_the_task(changed):
    panel, fixer = reviewer(), FakeBackend(WriteFile("new.py", "FINE = 1\n"))
    assert or_throw(await review_and_fix(fixer, panel, task="Define {FINE}")).converged
    assert all("Define {FINE}" in call.prompt for call in panel.calls + fixer.calls)


async def test_a_long_diff_is_cut_and_says_where(changed):
    (changed / "data.csv").write_text("1,2,3\n" * 200_000)
    panel = FakeBackend(CLEAN)
    outcome = or_throw(await review_and_fix(panel, concerns=["bugs"]))
    prompt, note = panel.calls[0].prompt, "- data.csv (all but its start)"
    assert (len(prompt) < 20_000, "+BUG" in prompt, note in prompt) == (True, True, True)
    assert outcome.feedback.startswith("Reviewed in part")
    assert note in outcome.feedback


@pytest.mark.parametrize("discard", ["git clean -fd", "rm feature.py; echo FINE > new.py"])
@pytest.mark.parametrize("crashes", [False, True])
async def test_a_fixer_that_discards_the_work_has_not_converged(changed, discard, crashes):
    async def review(*steps):
        async with flow(store=store):
            return await review_and_fix(FakeBackend(lambda call: list(steps)), reviewer())

    (changed / "feature.py").write_text("A_DAY = 1\n")
    store = await Memory().open()
    await review(Shell(discard), *[BackendFailed("fake", "crashed")] * crashes)
    for _ in range(2):
        outcome = or_throw(await review(Shell("true")))
        assert (outcome.stop_reason, "discarded" in outcome.feedback) == ("unfixable", True)
    (changed / "other.py").write_text("NEW_WORK = 1\n")
    assert or_throw(await review()).converged


async def test_each_answer_is_paid_for_once(changed):
    async def review(second, **options):
        return await review_and_fix(FakeBackend(), first, second, store=store, **options)

    store, first = await Memory().open(), FakeBackend(lambda call: CLEAN)
    assert isinstance(await review(FakeBackend(lambda call: BackendFailed("fake", "no"))), Err)
    assert or_throw(await review(FakeBackend(CLEAN, CLEAN))).converged
    assert or_throw(await review(FakeBackend())).converged
    assert len(first.calls) == 2
    assert or_throw(await review(FakeBackend(CLEAN, CLEAN), task="Another")).converged
    assert len(first.calls) == 4
