"""Bounds and settings as Codex's profile, and a project's rules. No CLI is needed."""

from pathlib import Path

import pytest

from orca_trio._backends.codex.permissions import build_profile
from orca_trio._backends.codex.rules import breaks_a_rule, parse_rules
from orca_trio._backends.codex.settings import CodexSettings
from orca_trio._sandbox.places import for_commits
from orca_trio.adapter import Bounds

RULES = """
prefix_rule(pattern=["git", ["push", "reset"]], decision="forbidden", justification="no")
prefix_rule(["deploy"], "prompt")
prefix_rule(pattern=["ls"], decision="allow")
prefix_rule(pattern=["cat"])
prefix_rule(pattern=computed, decision="forbidden")
prefix_rule(pattern=[], decision="forbidden")
"""


def settings_of(user=None, project=None):
    layers = [("project", project), ("user", user)]
    return CodexSettings.from_layers([{"name": {"type": t}, "config": c} for t, c in layers])


def selecting(**profile):
    return {"default_permissions": "p", "permissions": {"p": profile}}


def profile_for(root, settings=None, *, make=(), cwd="work", **fields):
    for name in ("work", *make):
        (root / name).mkdir(parents=True, exist_ok=True)
    fields = {
        key: tuple(str(root / name) for name in value) if isinstance(value, list) else value
        for key, value in {"writable": ["work"], "read_only": False, **fields}.items()
    }
    bounds = Bounds(cwd=str(root / "work"), **fields)
    return build_profile(bounds, settings or settings_of(), root / cwd, root / "home", [])


def modes(profile, root):
    inside = (path for path in profile.paths if path.is_relative_to(root))
    return {str(path.relative_to(root)): profile.paths[path] for path in inside}


@pytest.mark.parametrize(
    ("script", "broken"),
    [
        ("git push origin", True),
        ("ls && A=1 /usr/bin/git 'reset'", True),
        ("echo a#b\n(deploy)", True),
        ("bash -lc 'true; git push'", True),
        ("git push; echo 'open", True),
        ("git status; ls; cat x", False),
        ("echo git push 'a; git push'", False),
        ("git", False),
        ("", False),
    ],
)
def test_a_projects_rules_forbid_and_never_allow(script, broken):
    assert breaks_a_rule(script, list(parse_rules(RULES))) == broken


def test_a_file_that_is_not_rules_has_none():
    assert [*parse_rules("prefix_rule("), *parse_rules("\0")] == []


def test_only_what_exists_is_mounted_and_the_way_to_it_cannot_be_renamed(tmp_path):
    profile = profile_for(
        tmp_path,
        make=["work/a/b/secret/inner", "work/.git", "work/.codex/keys"],
        writable=["work", "work/.git", "work/missing"],
        protected=["work/.git/hooks", "work/.git/commondir"],
        hidden=["work/a/b/secret", "work/a/b/secret/inner", "work/absent", "work/.codex/keys"],
    )
    assert modes(profile, tmp_path) == {
        **dict.fromkeys(("work", "work/.git", "work/a", "work/a/b"), "write"),
        **dict.fromkeys(("work/.git/hooks", "work/.codex"), "read"),
        **dict.fromkeys(("work/a/b/secret", "work/.codex/keys"), "deny"),
    }
    assert profile.name != profile_for(tmp_path).name


@pytest.mark.parametrize(
    ("given", "used"), [("link", "link"), ("tmp/link", "work"), ("chain", "work")]
)
def test_a_link_to_the_work_folder_is_writable_only_if_no_command_can_move_it(
    tmp_path, given, used
):
    (tmp_path / "tmp").mkdir()
    for link, target in {"link": "work", "tmp/link": "../work", "chain": "tmp/link"}.items():
        (tmp_path / link).symlink_to(target)
    profile = profile_for(tmp_path, cwd=given, writable=["work", "tmp"])
    assert profile.cwd == tmp_path / used
    assert modes(profile, tmp_path).keys() == {"work", "tmp", used}


def test_settings_can_only_tighten(tmp_path):
    user = selecting(
        extends=":workspace",
        filesystem={"~/.cache": "deny", "~/open": "write", "~/.ssh/a": "read", ":root": "write"},
    )
    project = {"permissions": {"p": {"filesystem": {"~/.cache": "write", "~/x/*.pem": "deny"}}}}
    profile = profile_for(
        tmp_path,
        settings_of(user, project),
        make=["home/.cache/pip", "home/open", "home/.ssh/a"],
        writable=["work", "home/.cache/pip"],
        hidden=["home/.ssh"],
    )
    assert modes(profile, tmp_path) == {
        "work": "write",
        "home/open": "read",
        **dict.fromkeys(("home/.cache", "home/.ssh"), "deny"),
    }
    assert profile.patterns == {":root": "read", f"{tmp_path}/home/x/*.pem": "deny"}


def test_a_profile_that_lists_what_it_reads_is_not_opened_up(tmp_path):
    user = selecting(filesystem={":minimal": "read"})
    assert profile_for(tmp_path, settings_of(user)).patterns == {":minimal": "read"}


@pytest.mark.parametrize(
    ("asked", "user", "expected"),
    [
        (None, {}, {"enabled": True, "allow_local_binding": True}),
        (None, {"sandbox_workspace_write": {"network_access": True}}, {"enabled": True}),
        (None, {"features": {"network_proxy": {"domains": {"a": "allow"}}}}, {"enabled": False}),
        (False, selecting(network={"enabled": True}), {"enabled": False}),
        (True, selecting(network={"domains": {}}), {"enabled": True, "domains": {}}),
    ],
)
def test_the_network(tmp_path, asked, user, expected):
    project = {"sandbox_workspace_write": {"network_access": True}}
    profile = profile_for(tmp_path, settings_of(user, project), network=asked)
    assert profile.network == expected
    assert ("features.network_proxy" in profile.config()) == ("allow_local_binding" in expected)


def test_the_placeholder_of_a_running_command_is_no_repository(tmp_path):
    for folder in (".git", "sub/.git"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".git/HEAD").touch()
    assert list(map(Path, for_commits(str(tmp_path / "sub"))[0])) == [tmp_path / ".git"]
