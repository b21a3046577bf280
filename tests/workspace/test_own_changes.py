"""Where a flow began, and `commit_changes`, which commits what has changed since."""

import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from orca_trio import CommandFailed, Git, NothingToCommit, Ok, ToolCall, flow, fs, git, or_throw
from orca_trio._workspace import marks, own_changes
from orca_trio._workspace.lines import sum_lines, without_users_lines
from orca_trio._workspace.origin import origin_of
from orca_trio.testing import FakeBackend, Shell, WriteFile
from tests.flows.support import Memory

from .repositories import error_of, sh, write_script

LETTERS = "a\nb\nc\nd\ne\nf\n"


def shell(line):
    subprocess.run(line, shell=True, check=True, capture_output=True)


def committed():
    return sh("show", "--format=", "--name-status", "--no-renames").replace("\t", " ").split("\n")


def status():
    return sh("-c", "core.quotePath=false", "status", "--short", "--branch").split("\n")[1:]


async def commit():
    return await git().commit_changes("The job")


@pytest.fixture
def letters(repo):
    (repo / "letters").write_text(LETTERS)
    shell("git add . && git commit -m Letters")
    return repo / "letters"


async def test_all_of_the_job_is_committed_and_none_of_the_user(letters):
    shell("for f in gone run cached turned; do echo $f > $f; done; git add .; git commit -m More")
    shell("echo 1 > staged; git add staged; echo 2 >> staged; echo x > notes; rm letters")
    shell("echo mine >> src/app.py; echo secret > old.log")
    before, odd = status(), os.fsdecode(b"odd \xff*")
    async with flow(cwd="src"):
        shell("rm gone turned; mkdir turned; echo x > turned/in; chmod +x run; ln -s run link")
        shell("git rm --cached cached; echo cached > .gitignore; echo new > new.log")
        Path(odd).write_text("x")
        first = await commit()
        assert first == Ok(sh("rev-parse", "HEAD")) == await commit()
    assert committed() == [
        *("M .gitignore", "D cached", "D gone", "A link", "A new.log", 'A "odd \\377*"'),
        *("M run", "D turned", "A turned/in"),
    ]
    assert status() == [*before, "?? old.log"]
    assert sh("show", ":staged") == "1"


@pytest.mark.parametrize(
    ("users", "jobs", "expected"),
    [
        ("aXcdef", "aXcdeY", "abcdeY"),
        ("aXcdef", "aXYdef", "abYdef"),
        ("aXcdef", "aYcdef", "aYcdef"),
        ("acdef", "acdeY", "abcdeY"),
        ("acdef", "aYcdef", "aYcdef"),
        ("XbcdeZ", "YbcdeZ", "Ybcdef"),
        ("aXZcdef", "aXYcdef", None),
        ("aXZcdef", "aXYZcdef", None),
        ("aXbcdef", "abcdefX", None),
        ("acdef", "aYdef", None),
    ],
)
@pytest.mark.parametrize("staged", [False, True])
async def test_a_file_that_both_changed(letters, users, jobs, expected, staged):
    letters.write_text("\n".join(users) + "\n")
    if staged:
        sh("add", ".")
    async with flow():
        letters.write_text("\n".join(jobs) + "\n")
        result = await commit()
        assert await commit() == result
    assert letters.read_text().split() == list(jobs)
    assert sh("show", "HEAD:letters").split() == list(expected or "abcdef")
    if expected is None:
        assert "cannot be parted" in str(error_of(result, CommandFailed))
    else:
        assert status() == ([] if expected == jobs else ["M  letters" if staged else " M letters"])


def test_edits_in_different_places_always_come_apart():
    def edit(lines, tag):
        at = chance.randrange(1, 5)
        new = [f"{tag}{n}\n" for n in range(chance.randrange(3))]
        return lines[:at] + new + lines[at + chance.randrange(3) :]

    chance = random.Random(1)
    for _ in range(300):
        top, bottom = ([f"{half}{n}\n" for n in range(8)] for half in "tb")
        users, jobs = edit(top, "user"), edit(bottom, "job")
        old, before, now, expected = (
            "".join(lines).encode()
            for lines in (top + bottom, users + bottom, users + jobs, top + jobs)
        )
        assert without_users_lines(old, sum_lines(before), now) == expected


@pytest.mark.parametrize(
    ("users", "jobs"),
    [
        ("echo 'x=f( 1' >> letters", "sed -i 's/x=f( 1/x = f(1/' letters"),
        ("echo draft > new", "echo more >> new"),
        ("echo draft > new", "mv new moved"),
        ("printf 'a\\0' > new", "printf b >> new"),
        ("echo X >> letters; git add .; echo Z >> letters", "sed -i s/a/Y/ letters"),
    ],
)
async def test_what_cannot_be_parted_is_refused(letters, users, jobs):
    shell(users)
    async with flow():
        shell(f"{jobs}; echo x > other")
        assert "cannot be parted" in str(error_of(await commit(), CommandFailed))
    assert sh("log", "-1", "--format=%s") == "Letters"


async def test_hooks_run_and_a_refusal_leaves_the_index_alone(letters):
    shell("echo mine > notes; git add notes")
    async with flow():
        letters.write_text("job\n")
        write_script(".git/hooks/pre-commit", "git diff --cached --name-only >&2; exit 1")
        assert error_of(await commit(), CommandFailed).stderr.split() == ["letters"]
        assert status() == [" M letters", "A  notes"]
        write_script(".git/hooks/pre-commit", "echo tidy > letters; git add letters")
        or_throw(await commit())
    assert (sh("show", "HEAD:letters"), status()) == ("tidy", ["A  notes"])


@pytest.mark.parametrize(
    ("hook", "taken"),
    [
        ("git diff --cached --name-only | xargs git add", "letters"),
        ("git add notes", "notes"),
        ("echo 2 > version; git add version", None),
    ],
)
async def test_a_hook_cannot_slip_the_users_changes_into_the_commit(letters, hook, taken):
    shell("echo mine >> letters; echo mine > notes")
    write_script(".git/hooks/pre-commit", hook)
    async with flow():
        shell("sed -i s/a/job/ letters")
        result = await commit()
    assert status() == [" M letters", "?? notes"]
    assert sh("log", "-1", "--format=%s") == ("Letters" if taken else "The job")
    assert taken is None or error_of(result, CommandFailed).stderr.split()[-1] == taken


async def test_an_ignored_file_that_an_agent_wrote_holds_up_the_commit(repo):
    async def run(*steps):
        async with flow(store=store):
            await FakeBackend([*steps, "done"]).run("Go")
            return await commit()

    shell("echo mine > old.log")
    store, refused = (
        await Memory().open(),
        ToolCall("1", "edit", {}, kind="edit", paths=(repo / "old.log",)),
    )
    or_throw(await run(Shell("echo x > cache.log; echo x > new"), refused))
    for steps in ([WriteFile("work.log", "x")], []):
        assert error_of(await run(*steps), CommandFailed).stderr.split()[-1] == "work.log"
    sh("commit", "--allow-empty", "-m", "Mine")
    or_throw(await run())
    async with flow(store=store):
        async with git().worktree("task"):
            await FakeBackend(WriteFile("work.log", "x")).run("Go")
            error_of(await commit(), CommandFailed)
        or_throw(await commit())
    async with flow(store=store), git().worktree("task"):
        assert "work.log" in str(error_of(await commit(), CommandFailed))


async def test_many_files_that_both_changed_and_some_that_git_converts(repo, monkeypatch):
    monkeypatch.setattr(own_changes, "FILES_AT_ONCE", 3)
    names = ["plain", " a\tb\n", '"é*', "coded", "marked", "crlf", "last"]
    Path(".gitattributes").write_text("coded filter=rot13\nmarked ident\ncrlf text eol=crlf\n")
    for direction in ("clean", "smudge"):
        sh("config", f"filter.rot13.{direction}", "tr a-z n-za-m")

    def write(first):
        for number, name in enumerate(names):
            text = f"{first}\n$Id$\n{number}\n{LETTERS}"
            Path(name).write_text(text, newline="\r\n" if name == "crlf" else "\n")

    write("job")
    sh("add", ".")
    expected = sh("write-tree")
    write("old")
    shell("git add . && git commit -m Old && rm marked && git checkout marked")
    for name in names:
        with open(name, "a", newline="\r\n" if name == "crlf" else "\n") as file:
            file.write("mine\n")
    async with flow():
        for name in names:
            Path(name).write_bytes(Path(name).read_bytes().replace(b"old", b"job", 1))
        or_throw(await commit())
    assert sh("rev-parse", "HEAD^{tree}") == expected
    assert all(b"mine" in Path(name).read_bytes() for name in names)


@pytest.mark.parametrize(("autocrlf", "end"), [("true", "\n"), ("true", "\r\n"), ("input", "\r\n")])
async def test_line_ends_that_git_converts_are_nobodys_change(letters, autocrlf, end):
    sh("config", "core.autocrlf", autocrlf)
    letters.write_text(LETTERS + "mine\n", newline=end)
    async with flow():
        shell("sed -i s/a/job/ letters")
        or_throw(await commit())
    assert (sh("show", "HEAD:letters").split(), status()) == (["job", *"bcdef"], [" M letters"])


@pytest.mark.parametrize("flag", ["assume-unchanged", "skip-worktree"])
async def test_an_edit_that_git_is_told_to_overlook_holds_up_the_commit(letters, flag):
    sh("update-index", f"--{flag}", "letters", "src/app.py")
    store = await Memory().open()
    for reply in (WriteFile("letters", "job\n"), "done"):
        async with flow(store=store):
            await FakeBackend(reply).run("Go")
            assert error_of(await commit(), CommandFailed).stderr.split()[-1] == "letters"
    sh("update-index", f"--no-{flag}", "letters")
    async with flow(store=store):
        or_throw(await commit())
    assert committed() == ["M letters"]


@pytest.mark.parametrize("operation", ["merge", "rebase", "cherry-pick", "stash pop"])
async def test_a_conflict_is_an_error(letters, operation):
    shell("git checkout -b other; echo 1 > letters; git commit -am 1; git checkout main")
    shell("echo 3 > letters; git stash; echo 2 > letters; git commit -am 2")
    shell(f"! git {operation} {'' if ' ' in operation else 'other'}")
    head = sh("rev-parse", "HEAD")
    async with flow():
        shell("echo x > new")
        error_of(await commit(), CommandFailed)
    assert sh("rev-parse", "HEAD") == head


async def test_what_the_agent_committed_or_put_back_gives_head(letters):
    letters.write_text("broken\n")
    async with flow():
        shell("git checkout letters; echo x > new; git add new; git commit -m Agent")
        assert await commit() == Ok(sh("rev-parse", "HEAD"))
    assert sh("log", "-1", "--format=%s") == "Agent"


async def test_files_of_an_inner_repository_are_not_lost_in_silence(repo):
    async with flow():
        shell("git init inner; echo x > inner/file")
        assert "inner repositories" in str(error_of(await commit(), CommandFailed))


async def test_before_the_first_commit(empty_repo):
    shell("echo mine > notes")
    async with flow():
        error_of(await commit(), NothingToCommit)
        shell("echo x > new")
        or_throw(await commit())
    assert (committed(), status()) == (["A new"], ["?? notes"])


async def test_nested_flows_inherit_and_a_worktree_begins_clean(repo):
    assert "no flow began" in str(error_of(await commit(), CommandFailed))
    shell("echo mine > notes")
    async with flow():
        shell("echo x > outer")
        async with git().worktree() as made, flow():
            or_throw(await fs().write_text("notes", "the job's"))
            assert origin_of().start.base == or_throw(made).base
            assert sh("show", f"{or_throw(await commit())}:notes") == "the job's"
        async with flow(cwd="src"), flow(store=await Memory().open()):
            or_throw(await commit())
    assert committed() == ["A outer"]


async def test_entry_is_one_real_process_and_reads_little(repo, monkeypatch, autojump_clock):
    class Untouchable(Git):
        def __getattribute__(self, name):
            raise AssertionError(name)

    read, real = [], marks.version_of
    monkeypatch.setattr(marks, "version_of", lambda file: read.append(file.name) or real(file))
    monkeypatch.setenv("GIT_TRACE", str(repo.parent / "trace"))
    for number in range(600):
        (repo / f"small{number}").write_text("x")
    with (repo / "huge").open("wb") as huge:
        huge.truncate(2**33)
    with trio.fail_after(1):
        async with flow(git=Untouchable()), flow():
            assert len(origin_of().start.users) == 601
    assert (len(read), "huge" in read, trio.current_time()) == (500, False, 0)
    assert (repo.parent / "trace").read_text().count("built-in: git") == 1


async def test_a_flow_works_without_git(repo, monkeypatch):
    monkeypatch.setenv("PATH", str(repo))
    async with flow(store=await Memory().open()):
        assert origin_of() is None


@pytest.mark.parametrize(
    ("ending", "nested"),
    [("kill", False), ("kill", True), ("cancel", False), ("exception", False), ("return", True)],
)
async def test_a_rerun_knows_whose_changes_are_whose(letters, ending, nested):
    def enter():
        return flow(cwd=letters.parent.parent if nested else None, store=store)

    shell("echo mine > notes")
    disk = Memory()
    store = await disk.open()
    with trio.CancelScope() as scope, suppress(ZeroDivisionError):
        async with enter(), flow(cwd=letters.parent):
            shell("echo job > first; rm letters")
            at_the_kill = dict(disk.records)
            if ending == "cancel":
                scope.cancel()
            await trio.sleep(1 / 0 if ending == "exception" else 0)
    if ending == "kill":
        store = await Memory(at_the_kill).open()
    else:
        shell("echo mine > later; echo mine >> src/app.py")
    async with enter(), flow(cwd=letters.parent):
        shell("echo job > second")
        or_throw(await commit())
    assert committed() == ["A first", "D letters", "A second"]


async def test_the_users_edit_of_a_file_that_the_job_left(letters):
    store = await Memory().open()
    async with flow(store=store):
        shell("echo job >> letters; echo job > other")
    shell("echo mine >> letters")
    for _ in range(2):
        async with flow(store=store):
            assert "letters" in str(error_of(await commit(), CommandFailed))
    shell("git checkout letters; echo mine >> letters")
    async with flow(store=store):
        or_throw(await commit())
    assert (committed(), status()) == (["A other"], [" M letters"])


async def test_a_round_begins_when_somebody_else_has_moved_head(repo):
    async def run(*, commits=False, approved=False):
        async with flow(store=store):
            if commits:
                sh("commit", "--allow-empty", "-m", "Job")
            await origin_of().note_review(approved=approved)
            return origin_of().round, sh("log", "-1", "--format=%s", origin_of().start.base)

    store = await Memory().open()
    assert await run(commits=True) == await run() == (0, "Start")
    sh("commit", "--allow-empty", "-m", "Monday")
    assert await run(approved=True) == (1, "Start")
    sh("commit", "--allow-empty", "-m", "Tuesday")
    assert await run() == await run() == (2, "Tuesday")
