"""`add` takes another way for a long list, which must end where plain git does."""

import os
import shutil
import subprocess

import pytest

from orca_trio import CommandFailed, git, or_throw

from .repositories import error_of, sh

FILLER = [f"filler/{number}" for number in range(150)]


def write(root, *names, text="text"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def changed(repo):
    write(repo, "same", "edited", "gone", "left", "to-folder", "to-file/a", "to-link/a", "tree/a")
    write(repo, "run", "sparse/a", "sparse/b", "calm/a", "tracked.log")
    sh("add", "--force", ".")
    sh("commit", "-m", "More")
    sh("update-index", "--skip-worktree", "sparse/a")
    for name in ("gone", "to-folder", "sparse/a", "tree/a"):
        (repo / name).unlink()
    for name in ("to-file", "to-link"):
        shutil.rmtree(repo / name)
    write(repo, "edited", "left", "to-folder/a", "to-file", "tree/b/c", "tree/x.log", text="new")
    write(repo, "tracked.log", "src/new", "-A", "*", "line\nbreak", "é", "trees", *FILLER, text="2")
    (repo / "to-link").symlink_to("src")
    (repo / "run").chmod(0o755)
    (repo / "empty").mkdir()
    return repo


@pytest.mark.parametrize("folder", [".", "src"])
async def test_a_long_list_stages_what_plain_git_would(changed, folder):
    names = ["same", "edited", "gone", "to-folder", "to-file", "to-link", "tree/", "run", "sparse"]
    names += ["calm", "tracked.log", "-A", "*", "line\nbreak", "é", "empty", *FILLER]
    paths = [os.path.join(os.path.relpath(".", folder), name) for name in names]
    paths.append(str(changed / "src"))
    before = (changed / ".git/index").read_bytes()
    sh("--literal-pathspecs", "add", "--", *paths, cwd=folder)
    expected = sh("ls-files", "--stage")
    (changed / ".git/index").write_bytes(before)
    or_throw(await git(folder).add(paths))
    assert sh("ls-files", "--stage") == expected


@pytest.mark.parametrize("bad", ["missing", "tree/x.log", "../outside"])
async def test_a_bad_path_in_a_long_list_is_an_err(changed, bad):
    error_of(await git().add([*FILLER, bad]), CommandFailed)
    assert sh("diff", "--cached", "--name-only") == ""


async def test_a_long_list_does_not_become_pathspecs(changed, tmp_path, monkeypatch):
    """Git tries each pathspec on each file, so their number makes the cost quadratic."""
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "trace"))
    or_throw(await git().add(FILLER))
    assert "pathspec-from-file" not in (tmp_path / "trace").read_text()
    assert sh("diff", "--cached", "--name-only").split() == sorted(FILLER)


async def test_a_long_list_resolves_conflicts(repo):
    for branch in ("left", "right"):
        sh("checkout", "-b", branch, "main")
        write(repo, "kept", "dropped", text=branch)
        sh("add", ".")
        sh("commit", "-m", branch)
    with pytest.raises(subprocess.CalledProcessError):
        sh("merge", "left")
    write(repo, "kept", *FILLER)
    (repo / "dropped").unlink()
    or_throw(await git().add(["kept", "dropped", *FILLER]))
    assert [entry for entry in or_throw(await git().status()) if entry.unstaged] == []
