from types import SimpleNamespace

import pytest

from orca_trio import UnsupportedFeature, command, fs, gh, git, loop, until_gates_green

from .repositories import error_of


async def enter_worktree():
    async with git().worktree() as made:
        return made


CALLS = {
    "command": lambda: command().run(["true"]),
    "fs": lambda: fs().write_text("new", "text"),
    "gate": loop("x").step("idle", lambda _: None).until(until_gates_green(["true"])).run,
    "gh": lambda: gh().read_issue(1),
    "git": lambda: git().add(["."]),
    "worktree": enter_worktree,
}


@pytest.mark.parametrize("name", CALLS)
async def test_windows_is_unsupported(name, repo, monkeypatch):
    for module in ("_process.child", "_workspace.commands"):
        windows = SimpleNamespace(platform="win32")
        monkeypatch.setattr(f"orca_trio.{module}.sys", windows, raising=False)
    assert "WSL" in str(error_of(await CALLS[name](), UnsupportedFeature))
    assert not (repo / "new").exists()
