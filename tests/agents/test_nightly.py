"""The program of docs/nightly.md as cron would start it, with Claude falling back to Codex."""

import shlex
import sys

import pytest
import trio

from orca_trio.testing import CallTool, ProviderError, Shell
from tests.docs.nightly import SOURCE, install, install_make, make_repositories
from tests.flows.support import run_git
from tests.mcp_servers import stdio_server

pytestmark = [pytest.mark.agents, pytest.mark.claude, pytest.mark.codex]

FIX = Shell("echo 'VALUE = 42' > answer.py")


def look_up(word):
    return CallTool("mcp__docs__lookup", {"word": word})


async def test_a_night_and_a_rerun(model, tmp_path):
    async def run(*arguments):
        place = {"cwd": tmp_path, "env": {**model.env, "PATH": f"{programs}:{model.env['PATH']}"}}
        argv = [sys.executable, *arguments]
        done = await trio.run_process(argv, **place, capture_stdout=True, check=False)
        return done.returncode, done.stdout.decode().splitlines()

    programs, docs = tmp_path / "bin", stdio_server(tmp_path / "docs.log")
    install_make(programs)
    install(programs, "docs-server", f"exec {shlex.join([sys.executable, *docs.entry['args']])}")
    (tmp_path / "nightly.py").write_text(SOURCE)
    repos = broke, green, pushy = make_repositories(model.home, "broke", "green", "pushy é")
    (green / "answer.py").write_text("VALUE = 42\n")
    run_git(green, "commit", "--all", "--message", "Mend it")
    model.when(f"in {pushy}.", look_up("quince"), Shell("git push"), FIX)
    model.when(f"in {broke}.", Shell("true"), ProviderError("no_credit"))
    model.when("partly done", look_up("medlar"), FIX)

    status, (*report, last) = await run("nightly.py", *repos)
    night = last.split()[-1]
    assert (status, report) == (
        0,
        [
            f"ok     {broke}: mended on {night}",
            f"ok     {green}: the tests pass",
            f"ok     {pushy}: mended on {night}",
        ],
    )
    assert {run_git(repo, "show", f"{night}:answer.py") for repo in (broke, pushy)} == {
        "VALUE = 42"
    }
    assert sorted(word for word, _ in docs.calls) == ["medlar", "quince"]
    _, history = await run("-m", "orca_trio", "jobs", "show", night)
    for told in ("denied: Bash: leave the push to me", "going on with codex", "✓ codex"):
        assert told in "\n".join(history)

    requests = len(model.requests)
    status, (*again, missing, _) = await run("nightly.py", *repos, model.home / "vanished")
    assert (status, again, missing.split()[0]) == (1, report, "FAILED")
    assert len(model.requests) == requests
