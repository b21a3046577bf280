"""A throwaway home, work folder and environment for the real CLIs."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import trio

from . import cli_config

_GIT_NAME = "Scripted Model"
_GIT_EMAIL = "scripted@example.invalid"


@attrs.frozen
class Home:
    path: Path
    workdir: Path
    env: dict[str, str]
    config_files: tuple[Path, ...]


@asynccontextmanager
async def open_home(url: str) -> AsyncIterator[Home]:
    root = tempfile.TemporaryDirectory(
        prefix="orca-trio-", dir=_parent_folder(), ignore_cleanup_errors=True
    )
    try:
        yield await trio.to_thread.run_sync(_furnish, root.name, url)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(root.cleanup)


def _parent_folder() -> str | None:
    # Codex's sandbox leaves /tmp writable, which would hide a write outside the work folder.
    # Beneath the user's home, the CLIs would find that user's instructions in a parent folder.
    return "/var/tmp" if os.access("/var/tmp", os.W_OK | os.X_OK) else None


def _furnish(folder: str, url: str) -> Home:
    root = Path(folder).resolve()
    home, workdir, temp = root / "home", root / "work", root / "tmp"
    config = cli_config.config_files(url, home)
    for path, text in {**config, **cli_config.placeholder_files(home)}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    temp.mkdir()
    _make_repository(workdir)
    env = {**_basic_variables(home, temp), **cli_config.variables(url)}
    return Home(home, workdir, env, tuple(config))


def _make_repository(workdir: Path) -> None:
    # Written directly: quicker than `git init`, and free of the host's templates and hooks.
    git = workdir / ".git"
    for folder in ("objects", "refs/heads", "refs/tags", "hooks", "info"):
        (git / folder).mkdir(parents=True)
    (git / "HEAD").write_text("ref: refs/heads/main\n")
    (git / "config").write_text("[core]\n\trepositoryformatversion = 0\n\tbare = false\n")


def _basic_variables(home: Path, temp: Path) -> dict[str, str]:
    return {
        "HOME": str(home),
        "TMPDIR": str(temp),
        "PATH": os.environ.get("PATH", os.defpath),
        "SHELL": shutil.which("bash") or "/bin/sh",
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_AUTHOR_NAME": _GIT_NAME,
        "GIT_AUTHOR_EMAIL": _GIT_EMAIL,
        "GIT_COMMITTER_NAME": _GIT_NAME,
        "GIT_COMMITTER_EMAIL": _GIT_EMAIL,
    }
