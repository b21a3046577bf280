"""What the Claude backend refuses by itself, with the fake in place of the CLI."""

import json

import pytest

from orca_trio import Allow, Failed, Notice, Sandbox, ToolCall, UnsupportedFeature, claude
from orca_trio._sandbox import host
from orca_trio.testing import FakeClaude, Fault, Say, Shell, WriteFile
from tests.support import collect, failure_of, result_of


def answering(**responses):
    """The command line of a process that only answers control requests, with these responses."""
    script = f"""
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    body = {responses!r}.get(request["request"]["subtype"], {{}})
    response = {{"subtype": "success", "request_id": request["request_id"], "response": body}}
    print(json.dumps({{"type": "control_response", "response": response}}), flush=True)
"""
    return [host.PYTHON, "-c", script]


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ({"hooks_applied": True}, "older than 2.1.345"),
        ({"hooks_applied": True, "claude_code_version": "2.1.99"}, "npm install -g"),
        ({"hooks_applied": False, "claude_code_version": "2.10.0-beta"}, "did not take the hook"),
    ],
)
async def test_a_claude_that_cannot_be_gated_gets_no_prompt(response, words):
    outcome = await claude(command=answering(initialize=response), sandbox=False).run("go")
    assert words in failure_of(outcome, "launch").message


@pytest.mark.skipif(not host.mechanism().cuts_network, reason="read-only has no shell here")
async def test_a_shell_that_an_administrator_has_set_is_not_used_in_silence(tmp_path):
    settings = {"effective": {"env": {"CLAUDE_CODE_SHELL": "/bin/zsh"}}}
    agent = claude(command=answering(get_settings=settings), access="read-only", cwd=tmp_path)
    outcome = await agent.run("go")
    assert isinstance(outcome.error, UnsupportedFeature)
    assert "CLAUDE_CODE_SHELL" in outcome.error.reason


@pytest.mark.default_sandbox
async def test_the_fake_needs_no_mechanism_unless_it_is_given_a_sandbox(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "mechanism", lambda: host.Mechanism("it has nothing"))
    steps = Shell("touch ran"), WriteFile("written", "")
    result_of(await FakeClaude(*steps, cwd=tmp_path).run("go", access="read-only"))
    for strict in (FakeClaude(*steps, sandbox=Sandbox()), claude(command=FakeClaude.command())):
        outcome = await strict.run("go", cwd=tmp_path)
        assert isinstance(outcome, Failed)
        assert "sandbox=False" in outcome.error.reason
    assert list(tmp_path.iterdir()) == []
    result_of(await FakeClaude(*steps, cwd=tmp_path).run("go"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ran", "written"]


async def test_a_python_tool_and_a_tool_of_claudes_may_share_a_name(tmp_path):
    def Bash() -> None:
        """Is no shell."""

    asked = []
    block = {"type": "tool_use", "id": "mine", "name": "mcp__orca__Bash", "input": {}}
    mine = Fault.write({"type": "assistant", "message": {"content": [block]}})
    agent = FakeClaude(mine, Shell("true"), cwd=tmp_path, tools=[Bash])
    events, _ = await collect(agent, "go", on_approval=lambda r: asked.append(r.kind) or Allow())
    calls = [(event.name, event.kind) for event in events if isinstance(event, ToolCall)]
    assert calls == [("Bash", "python"), ("Bash", "shell")]
    assert asked == ["shell"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (json.dumps({"permissions": {"deny": ["Bash", 1], "allow": []}, "$schema": ""}), None),
        (json.dumps({"permissions": {"allow": ["Bash"]}}), "settings.json (permissions)"),
        ('\ufeff{"env": {}, "\\u001b[2J": 1}', "settings.json (env)"),
        ('{"permissions": 1', None),
        ("[" * 100_000, None),
    ],
    ids=["rules", "grants", "odd", "broken", "deep"],
)
async def test_only_what_is_left_out_is_named(text, named, tmp_path):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(text)
    events, outcome = await collect(FakeClaude(Say("ok"), cwd=tmp_path), "go")
    result_of(outcome)
    notices = [event.message for event in events if isinstance(event, Notice)]
    assert [named in message for message in notices] == [True] * bool(named)
