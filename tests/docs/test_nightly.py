"""The manual's nightly job, on fakes."""

import os
from pathlib import Path

import pytest

from orca_trio import fallback, flow
from orca_trio.testing import FakeBackend, ProviderError, Shell, WriteFile, check_flow
from tests.docs.nightly import NIGHT, SOURCE, install_make, load_nightly, make_repositories
from tests.flows.support import run_git
from tests.history.support import page

FIX = WriteFile("answer.py", "VALUE = 42\n")


@pytest.fixture
def program(tmp_path, monkeypatch):
    install_make(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return load_nightly()


def test_it_is_under_60_lines_with_no_private_import():
    assert len(SOURCE.splitlines()) < 60
    assert "._" not in SOURCE


@pytest.mark.usefixtures("standing_guardian")
async def test_a_night_that_runs_out_of_budget_and_is_run_again(program, tmp_path, capsys):
    async def night():
        async with flow(cwd=tmp_path):
            status = await program.nightly(fallback(broke, agent), [missing, repo], NIGHT)
        return status, capsys.readouterr().out.splitlines()[:-1]

    [repo], missing = make_repositories(tmp_path, "café crème"), tmp_path / "missing"
    (repo / "answer.py").write_text("mine\n")
    broke = FakeBackend(lambda call: ProviderError("no_credit"))
    agent = FakeBackend(lambda call: [Shell("git push"), FIX])

    program.TOKENS = 1
    status, (first, second) = await night()
    assert (status, second) == (1, f"FAILED {repo}: the tests still fail (budget_exhausted)")
    assert first.startswith(f"FAILED {missing}: ")
    assert first.endswith("No such file or directory")
    assert "Stages that did not succeed: 2 of 2" in page()

    program.TOKENS = 1_000_000
    assert await night() == (1, [first, f"ok     {repo}: mended on {NIGHT}"])
    assert any(line.endswith("leave the push to me") for line in page())
    assert run_git(repo, "show", f"{NIGHT}:answer.py") == "VALUE = 42"
    assert (repo / "answer.py").read_text() == "mine\n"


@pytest.mark.skipif(not os.environ.get("ORCA_TRIO_WHOLE_KIT"), reason="it takes too long")
async def test_it_survives_a_kill_at_any_point(program):
    async def job():
        return await program.nightly(FakeBackend(FIX), [Path.cwd()], NIGHT)

    assert (await check_flow(job, files={"answer.py": "VALUE = 0\n"})).result == 0
