import os

import pytest

from .repositories import sh


@pytest.fixture
def empty_repo(tmp_path, monkeypatch, standing_guardian):
    """The current directory: a repository with no commits, and none of the machine's config."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    config = tmp_path / "gitconfig"
    config.write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    root = tmp_path.resolve() / "the repo"
    root.mkdir()
    monkeypatch.chdir(root)
    sh("init", "--initial-branch=main", "--template=")
    return root


@pytest.fixture
def repo(empty_repo):
    (empty_repo / "src").mkdir()
    (empty_repo / "src/app.py").write_text("one\n\ntwo\n")
    (empty_repo / ".gitignore").write_text("*.log\n")
    sh("add", ".")
    sh("commit", "-m", "Start")
    return empty_repo


@pytest.fixture
def remote(repo):
    bare = repo.with_name("remote.git")
    sh("init", "--bare", "--template=", str(bare))
    sh("remote", "add", "origin", str(bare))
    return bare
