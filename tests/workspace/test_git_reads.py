import os
import shutil

import pytest

from orca_trio import CommandFailed, Ok, StatusEntry, git, or_throw
from orca_trio._workspace import commands

from .repositories import error_of, sh, write_script


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_status_tells_staged_from_unstaged(repo):
    assert await git().status() == Ok(())
    sh("mv", "src/app.py", "src/new name.py")
    (repo / "src/new name.py").write_text("edited")
    (repo / "deep/er").mkdir(parents=True)
    (repo / "deep/er/é\n").touch()
    (repo / "ignored.log").touch()
    assert or_throw(await git().status()) == (
        StatusEntry("src/app.py", "deleted", None),
        StatusEntry("src/new name.py", "added", "modified"),
        StatusEntry("deep/er/é\n", None, "untracked"),
    )


async def test_status_paths_can_be_added_from_a_subfolder(repo):
    (repo / "top").touch()
    (repo / "src/app.py").write_text("edited")
    paths = [entry.path for entry in or_throw(await git("src").status())]
    assert paths == ["app.py", "../top"]
    or_throw(await git("src").add(paths))
    assert sh("diff", "--cached", "--name-only").split() == ["src/app.py", "top"]


async def test_status_reports_a_conflict(repo):
    (repo / "src/app.py").write_text("stashed\n")
    sh("stash")
    (repo / "src/app.py").write_text("committed\n")
    sh("commit", "-am", "Clash")
    with pytest.raises(Exception, match="non-zero"):
        sh("stash", "pop")
    assert await git().status() == Ok((StatusEntry("src/app.py", None, "conflicted"),))
    assert "+<<<<<<<" in or_throw(await git().diff())


async def test_a_long_status_is_whole(repo):
    names = sorted(f"{number:0200}" for number in range(300))
    for name in names:
        (repo / name).touch()
    assert [entry.path for entry in or_throw(await git().status())] == names


async def test_diff_has_every_kind_of_change_and_writes_nothing(repo):
    (repo / "staged").write_text("in the index\n")
    sh("add", "staged")
    (repo / "néw").write_text("untracked\n")
    (repo / "src/app.py").unlink()
    (repo / "x.log").write_text("ignored\n")
    before = contents_of(repo / ".git")
    patch = or_throw(await git("src").diff())
    or_throw(await git().fingerprint())
    assert {"+in the index", "+++ b/néw", "+untracked", "-two"} <= set(patch.splitlines())
    assert "ignored" not in patch
    assert contents_of(repo / ".git") == before


@pytest.mark.parametrize("setting", ["core.autocrlf", "core.ignoreStat"])
async def test_reads_are_the_same_once_all_is_staged(repo, setting):
    sh("config", setting, "true")
    (repo / "src/app.py").rename(repo / "moved.py")
    (repo / "src").rmdir()
    (repo / "src").symlink_to("elsewhere")
    (repo / "deep/er").mkdir(parents=True)
    (repo / "deep/er/line\nbreak").write_bytes(b"one\r\ntwo\r\n")
    (repo / "binary").write_bytes(b"\0\1")
    (repo / "empty").touch()
    os.utime(repo / "empty", (0, 0))
    write_script(repo / "script", "true")
    patch, fingerprint = or_throw(await git().diff()), or_throw(await git().fingerprint())
    sh("add", "--all")
    assert patch.splitlines() == sh("-c", "core.abbrev=12", "diff", "--cached").splitlines()
    assert "rename to moved.py" in patch
    assert [await git().diff(), await git().fingerprint()] == [Ok(patch), Ok(fingerprint)]


async def test_new_files_have_their_places_among_the_edited_ones(repo):
    for name in ("a b", 'src/"quoted"', "src/app.py", "src/app.py b", "src.txt", "src0", "z\tz"):
        (repo / name).write_text("diff --git a/a b/a\nno line end")
    patch = or_throw(await git("src").diff())
    sh("add", "--all")
    assert patch.splitlines() == sh("-c", "core.abbrev=12", "diff", "--cached").splitlines()


async def test_a_file_committed_with_its_line_ends_keeps_them_in_a_fingerprint(repo):
    (file := repo / "dos").write_bytes(b"one\r\n")
    sh("add", "dos")
    sh("commit", "-m", "Keep the line ends")
    sh("config", "core.autocrlf", "input")
    clean = await git().fingerprint()
    file.write_bytes(b"another\r\n")
    edited = await git().fingerprint()
    sh("add", "dos")
    assert await git().fingerprint() == edited != clean
    file.write_bytes(b"one\r\n")
    assert await git().fingerprint() == clean


async def test_reads_run_no_hook(repo):
    write_script(repo / ".git/hooks/post-index-change", "touch ran")
    (repo / "new").touch()
    or_throw(await git().diff())
    or_throw(await git().fingerprint())
    assert not (repo / "ran").exists()


async def test_an_empty_repository_may_take_the_place_of_a_file(repo):
    clean = or_throw(await git().fingerprint())
    (repo / "src/app.py").unlink()
    sh("init", "src/app.py")
    assert "-two" in or_throw(await git().diff())
    assert or_throw(await git().fingerprint()) != clean


async def test_fingerprint_follows_the_executable_bit(repo):
    (repo / "new").touch()
    seen = {or_throw(await git().fingerprint())}
    for name in ("new", "src/app.py"):
        (repo / name).chmod(0o755)
        seen.add(or_throw(await git().fingerprint()))
    assert len(seen) == 3


async def test_diff_against_a_base(repo):
    (repo / "src/app.py").write_text("three\n")
    sh("commit", "-am", "Edit")
    assert await git().diff() == Ok("")
    assert "+three" in or_throw(await git().diff("HEAD~"))
    assert "names no commit" in error_of(await git().diff("absent"), CommandFailed).stderr
    error_of(await git().diff("--output=written"), CommandFailed)


async def test_reads_with_no_commits_yet(empty_repo):
    empty = or_throw(await git().fingerprint())
    assert await git().diff() == Ok("")
    (empty_repo / "a").write_text("first\n")
    assert "+first" in or_throw(await git().diff())
    assert or_throw(await git().fingerprint()) != empty
    assert "no commits yet" in error_of(await git().head(), CommandFailed).stderr


async def test_a_large_diff_is_whole_or_an_error(repo, monkeypatch):
    (repo / "big").write_text("line\n" * 400_000)
    assert or_throw(await git().diff()).count("+line\n") == 400_000
    monkeypatch.setattr(commands, "WHOLE_OUTPUT_BYTES", 100_000)
    assert "larger than" in error_of(await git().diff(), CommandFailed).stderr
    for half in ("big", "src/app.py"):
        (repo / half).write_text("line\n" * 10_000)
    assert "larger than" in error_of(await git().diff(), CommandFailed).stderr


async def test_config_and_inherited_variables_change_nothing(repo, tmp_path, monkeypatch):
    (repo / "src/app.py").write_text("one\n\nthree\n")
    (repo / "src/é").write_text("new\n")
    tool = git("src")
    expected = [await tool.status(), await tool.diff(), await tool.fingerprint()]
    assert all(isinstance(result, Ok) for result in expected)
    write_script(tmp_path / "differ", "echo wrong")
    with (tmp_path / "gitconfig").open("a") as config:
        config.write(
            f"[diff]\nexternal = {tmp_path}/differ\nnoprefix = true\ncontext = 0\nrelative = true\n"
            "suppressBlankEmpty = true\n[color]\nui = always\ndiff = always\nstatus = always\n"
            "[core]\nquotePath = true\nabbrev = 20\npager = false\nsplitIndex = true\n"
            "[status]\nshowUntrackedFiles = no\nbranch = true\nrelativePaths = false\n"
        )
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"):
        monkeypatch.setenv(name, str(tmp_path / "elsewhere"))
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u0")
    monkeypatch.setenv("GIT_LITERAL_PATHSPECS", "1")
    assert [await tool.status(), await tool.diff(), await tool.fingerprint()] == expected


async def test_fingerprint_follows_content_and_head_only(repo):
    async def fingerprint():
        return or_throw(await git().fingerprint())

    app = repo / "src/app.py"
    clean = await fingerprint()
    (repo / "x.log").write_text("ignored")
    os.utime(app, (1, 1))
    assert await fingerprint() == clean
    app.write_text("aaa")
    edited = await fingerprint()
    sh("add", ".")
    assert await fingerprint() == edited
    app.write_text("bbb")
    edited_again = await fingerprint()
    app.write_text("one\n\ntwo\n")
    assert await fingerprint() == clean
    sh("commit", "-m", "Move HEAD")
    assert len({clean, edited, edited_again, await fingerprint()}) == 4


@pytest.mark.parametrize("tracked", [False, True])
async def test_fingerprint_sees_into_an_inner_repository(repo, tracked):
    sh("init", "inner")
    if tracked:
        sh("commit", "--allow-empty", "-m", "Inner", cwd="inner")
        sh("add", "inner")
    seen = set()
    for text in ("a", "b", "a"):
        (repo / "inner/file").write_text(text)
        seen.add(or_throw(await git().fingerprint()))
    assert len(seen) == 2


async def test_outside_a_repository_is_an_error(repo, monkeypatch):
    shutil.rmtree(repo / ".git")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(repo.parent))
    monkeypatch.setenv("LANGUAGE", "de")
    for call in (git().status, git().diff, git().head, git().fingerprint):
        assert "not a git repository" in error_of(await call(), CommandFailed).stderr


async def test_head_resolves_a_ref(repo):
    sh("tag", "--annotate", "--message=Tag", "v1")
    start = sh("rev-parse", "HEAD")
    sh("commit", "--allow-empty", "-m", "Later")
    assert or_throw(await git().head("v1")) == start
    assert "names no commit" in error_of(await git().head("v2"), CommandFailed).stderr


async def test_a_path_that_git_cannot_track_is_an_error_and_not_left_out(repo):
    (repo / "git~1").mkdir()
    (repo / "git~1/work").write_text("unseen")
    for call in (git().diff, git().fingerprint):
        assert "'git~1/work'" in error_of(await call(), CommandFailed).stderr


async def test_fingerprint_tells_a_lost_empty_file_from_a_lost_intention(repo):
    (repo / "empty").touch()
    sh("add", "empty")
    sh("commit", "-m", "Add an empty file")
    clean = or_throw(await git().fingerprint())
    (repo / "intended").write_text("text")
    sh("add", "--intent-to-add", "intended")
    (repo / "intended").unlink()
    assert or_throw(await git().fingerprint()) == clean
    (repo / "empty").unlink()
    assert or_throw(await git().fingerprint()) != clean


async def test_staging_a_repository_in_place_of_a_file_keeps_the_fingerprint(repo):
    (repo / "src/app.py").unlink()
    sh("init", "src/app.py")
    sh("commit", "--allow-empty", "-m", "Inner", cwd="src/app.py")
    unstaged = or_throw(await git().fingerprint())
    sh("add", "--all")
    assert or_throw(await git().fingerprint()) == unstaged
