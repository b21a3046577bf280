"""Worktrees, commits, protected files and reviews, with plain git beside the first two."""

from pathlib import Path

import trio

from benchmarks.features.cases import case
from orca_trio import flow, git, loop, or_throw, review_and_fix, until_gates_green
from orca_trio.testing import Answer, FakeBackend, WriteFile

FEW, MANY = 100, 5000


async def plain_git(*arguments):
    await trio.run_process(["git", *arguments], capture_stdout=True, capture_stderr=True)


def write(count, text, step=1):
    for number in range(0, count, step):
        path = Path(f"tests/{number // 100}/{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n" * 20 + text)


async def make_repository(files):
    write(files, "")
    await plain_git("init")
    await plain_git("add", ".")
    await plain_git("-c", "gc.auto=0", "-c", "maintenance.auto=false", "commit", "-m", "Begin")


@case("a worktree of {} files", FEW, MANY, repeats=1)
async def worktree(files, watch):
    await make_repository(files)
    async with watch, git().worktree() as made:
        or_throw(made)


@case("  plain git, {}", FEW, MANY, repeats=1)
async def plain_worktree(files, watch):
    await make_repository(files)
    async with watch:
        await plain_git("worktree", "add", "copy")
        await plain_git("worktree", "remove", "copy")


@case("commit_changes, a tenth of {} files", FEW, MANY, repeats=1)
async def commit_changes(files, watch):
    await make_repository(files)
    async with flow():
        write(files, "CHANGED = 1\n", step=10)
        async with watch:
            or_throw(await git().commit_changes("Change"))


@case("  the same, beside as many of the user's, {}", FEW, MANY, repeats=1)
async def commit_own_changes(files, watch):
    await make_repository(files)
    write(files, "THEIRS = 1\n", step=10)
    async with flow():
        for path in await trio.Path().glob("tests/*/*[05].py"):
            await path.write_text("OURS = 1\n" + await path.read_text())
        async with watch:
            or_throw(await git().commit_changes("Change"))


@case("  plain git, a tenth of {}", FEW, MANY, repeats=1)
async def plain_commit(files, watch):
    await make_repository(files)
    write(files, "CHANGED = 1\n", step=10)
    async with watch:
        await plain_git("add", ".")
        await plain_git("commit", "-m", "Change")


async def three_cycles(files, watch, protect):
    await make_repository(files)
    agent = FakeBackend(*(WriteFile(name, "") for name in ("one", "two", "done")))
    green = until_gates_green(["test", "-e", "done"], protect=protect)
    async with watch:
        assert or_throw(await loop("fix").reason(agent, "Go.").until(green).run()).converged


@case("3 cycles, protect= on {} files", FEW, MANY, repeats=1)
async def protected(files, watch):
    await three_cycles(files, watch, ["tests"])


@case("  without protect=, {}", FEW, MANY, repeats=1)
async def unprotected(files, watch):
    await three_cycles(files, watch, [])


@case("review_and_fix, a tenth of {} files", FEW, MANY, repeats=1)
async def review(files, watch):
    await make_repository(files)
    write(files, "CHANGED = 1\n", step=10)
    found = Answer({"findings": [{"path": "tests/0/0.py", "problem": "a bug"}]})
    fixer = FakeBackend(WriteFile("tests/0/0.py", "FIXED = 1\n"))
    reviewer = FakeBackend(lambda call: Answer({"findings": []}) if fixer.calls else found)
    async with watch:
        outcome = or_throw(await review_and_fix(fixer, reviewer))
    assert (outcome.converged, outcome.iterations) == (True, 1), outcome
