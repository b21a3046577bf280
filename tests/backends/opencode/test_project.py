"""What is taken from a project that is not trusted, and what a tool call is taken to touch."""

import json
import os

import pytest

from orca_trio._backends.opencode.calls import describe_call
from orca_trio._backends.opencode.launch import survey
from orca_trio._backends.opencode.project import (
    INSTRUCTION_FILES,
    DenyRule,
    Project,
    UnreadableConfig,
    read_instructions,
)
from orca_trio.adapter import Bounds


@pytest.fixture
def root(tmp_path):
    (tmp_path / "repo/.git").mkdir(parents=True)
    (tmp_path / "repo/pkg").mkdir()
    return tmp_path.resolve() / "repo"


def look(root, **environ):
    return survey(root / "pkg", {"HOME": str(root.parent), **environ}, trust_project=False)


def instructions(root, *patterns, hidden=(), project=None):
    bounds = Bounds(cwd=str(root / "pkg"), read_only=False, hidden=tuple(map(str, hidden)))
    texts = read_instructions(project or look(root).project, patterns, INSTRUCTION_FILES, bounds)
    return [text.partition("\n")[2] for text in texts]


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        ("", []),
        ('{"permission": "deny"}', [("*", "*")]),
        ('{"permission": {"edit": "Deny "}}', [("edit", "*")]),
        ('\ufeff/* c */ {"permission": {"edit": "deny", "read": "ask",},} // c', [("edit", "*")]),
        (
            '{"permission": {"bash": {"a // b /* ,}": "deny", "c": "allow"}}}',
            [("bash", "a // b /* ,}")],
        ),
        ('{"port": {env:PORT}, "tools": {"write": false, "bash": true}}', [("edit", "*")]),
        ('{"agent": {"build": {"permission": {"bash": "deny"}}}}', [("bash", "*", "build")]),
        ('{"permission": [1], "agent": {"a": 3}, "tools": "no", "instructions": 5}', []),
    ],
)
def test_deny_rules_are_read_however_they_are_written(root, text, rules):
    (root / "opencode.jsonc").write_text(text)
    assert look(root).project.deny_rules == tuple(DenyRule(*rule) for rule in rules)


@pytest.mark.parametrize(
    "text", ["[]", '{"a": oops}', '{"a": "', "[" * 10**5, '"\\' * 10**5], ids=len
)
def test_a_file_whose_rules_cannot_be_read_is_not_passed_over(root, text):
    (root / "opencode.json").write_text(text)
    with pytest.raises(UnreadableConfig):
        look(root)


def test_only_what_is_not_taken_is_named_as_left_out(root):
    taken = {"$schema": "x", "instructions": ["a"], "permission": {"bash": "deny"}}
    (root / "opencode.json").write_text(json.dumps(taken))
    (root / ".opencode/node_modules").mkdir(parents=True)
    os.mkfifo(root / "pkg/opencode.json")
    assert look(root).project.left_out == ()
    (root / ".opencode/plugins").mkdir()
    (root / ".opencode/plugins/a.js").touch()
    (root / ".opencode/opencode.json").write_text('{"mcp": {}, "permission": "allow"}')
    found = look(root)
    assert found.project.left_out == (
        "../.opencode/opencode.json (mcp, permission)",
        "../.opencode/plugins",
    )
    assert not found.has_users_code


def test_a_change_of_deny_rules_has_the_directory_loaded_again(root):
    before = look(root).stamp
    (root / "opencode.json").write_text('{"permission": "deny"}')
    assert look(root).stamp != before


def test_instructions_come_from_the_first_name_found_and_from_patterns(root):
    for name in ("CLAUDE.md", "pkg/own.txt", "users.txt"):
        (root / name).write_text(name)
    assert instructions(root) == ["CLAUDE.md"]
    (root / "AGENTS.md").symlink_to("CLAUDE.md")
    (root / "pkg/AGENTS.md").write_text("inner")
    (root / "opencode.json").write_text('{"instructions": ["own.*", "", "**x", "\\u0000"]}')
    assert instructions(root, "users.txt") == ["inner", "CLAUDE.md", "users.txt", "pkg/own.txt"]


def test_instructions_lead_to_no_file_outside_the_project_and_to_none_that_is_hidden(root):
    (outside := root.parent / "diary").write_text("outside")
    (root / "pkg/.env").write_text("hidden")
    (root / "AGENTS.md").symlink_to(outside)
    (root / "pkg/AGENTS.md").symlink_to(".env")
    os.mkfifo(root / "pipe")
    patterns = ["../diary", str(outside), "~/diary", "pipe", "pkg"]
    (root / "opencode.json").write_text(json.dumps({"instructions": patterns}))
    assert instructions(root, hidden=[root / "pkg/.env"]) == []


def test_outside_a_repository_a_pattern_does_not_reach_into_the_parents(root):
    (root / ".git").rmdir()
    for name in ("AGENTS.md", "diary.txt", "pkg/own.txt"):
        (root / name).write_text(name)
    project = Project((root / "pkg", root), instruction_patterns=("*.txt", "../*.txt"))
    assert instructions(root, project=project) == ["AGENTS.md", "pkg/own.txt"]


def test_a_user_who_turned_projects_off_gets_no_instructions(root):
    assert look(root, OPENCODE_DISABLE_PROJECT_CONFIG="1").project.folders == ()


def test_a_link_in_place_of_the_project_id_is_found_from_a_worktree(root):
    (root / ".git/worktrees/w").mkdir(parents=True)
    (root / ".git/worktrees/w/commondir").write_text("../..\n")
    (root / "pkg/.git").write_text(f"gitdir: {root}/.git/worktrees/w\n")
    assert look(root).planted_link is None
    (root / ".git/opencode").symlink_to(root.parent / "precious")
    assert look(root).planted_link.resolve() == root.parent / "precious"


PATCH = """*** Begin Patch
*** Add File:\ufeff/a b\r
+*** Add File: content
*** Update File: c/../d
*** Move to: \x1fe
*** Delete File: f
*** End Patch"""


@pytest.mark.parametrize(
    ("name", "input", "facts"),
    [
        ("bash", {"command": "ls", "filePath": "a"}, ("shell", "ls", ())),
        ("bash", {"command": 3}, ("shell", None, ())),
        ("write", {"filePath": "link/../a"}, ("edit", None, ("a",))),
        ("edit", {"filePath": "/link/../a"}, ("edit", None, ("/link/../a",))),
        ("read", {"filePath": "~/a", "path": "b"}, ("read", None, ("~/a",))),
        ("grep", {"filePath": "a"}, ("read", None, (".",))),
        ("apply_patch", {"patchText": PATCH}, ("edit", None, ("/a b", "d", "\x1fe", "f"))),
        ("my_server_erase", {"command": "x"}, ("mcp", None, ())),
        ("scribble", {}, ("other", None, ())),
    ],
)
def test_a_call_is_described_as_opencode_would_carry_it_out(name, input, facts):
    assert describe_call(name, input, ["my.server"]) == facts
