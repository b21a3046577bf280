"""What the real CLIs sent, through each translator on the real runtime."""

import re

import attrs
import pytest

from orca_trio import (
    Notice,
    Retrying,
    Sandbox,
    Started,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    Usage,
)
from orca_trio.testing import ScriptedModel, replay
from tests.replay import scenes
from tests.support import failure_of, result_of

pytestmark = pytest.mark.parametrize("name", scenes.BACKENDS)


async def play(name, prompt, **options):
    agent = await replay(scenes.transcript(name), scenes.backend(name, **options))
    return await scenes.play(agent, prompt)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def assert_usage(name, outcome, responses):
    counted = 1 if name == "acp" else responses  # `opencode acp` counts only the last
    expected = sum([ScriptedModel.USAGE] * counted, Usage())
    assert attrs.evolve(outcome.usage, cost_usd=None) == expected


async def test_thinking_a_command_and_an_answer(name, tmp_path):
    events, outcome = await play(name, scenes.SHELL, cwd=tmp_path)
    assert next(e for e in events if not isinstance(e, Notice)) == Started(outcome.session_id)
    assert "".join(event.text for event in of_kind(events, ThinkingDelta)) == "Let me see."
    [call], [result] = of_kind(events, ToolCall), of_kind(events, ToolResult)
    assert call.input["command"] == "echo orca; pwd"
    assert (call.kind, call.command, call.paths) == ("shell", "echo orca; pwd", ())
    assert (result.id, result.is_error) == (call.id, False)
    assert result.output.split() == ["orca", str(tmp_path)]
    said = "".join(event.text for event in of_kind(events, TextDelta))
    assert said == result_of(outcome).output == "naïve 🐋 " * 3
    assert_usage(name, outcome, 2)


async def test_an_edit_is_reported_and_not_made_again(name, tmp_path):
    events, outcome = await play(name, scenes.EDIT, cwd=tmp_path)
    [call], [result] = of_kind(events, ToolCall), of_kind(events, ToolResult)
    assert str(tmp_path / "notes.txt") in str(call.input)
    assert (call.kind, call.command, call.paths) == ("edit", None, (tmp_path / "notes.txt",))
    assert (result.is_error, result_of(outcome).output) == (False, "written")
    assert list(tmp_path.iterdir()) == []
    assert_usage(name, outcome, 2)


async def test_a_subagent(name):
    events, outcome = await play(name, scenes.SUBAGENT)
    own = [event.text for event in of_kind(events, TextDelta) if event.parent_id is None]
    assert own == [result_of(outcome).output] == ["outer answer"]
    inner = [call.input["command"] for call in of_kind(events, ToolCall) if call.parent_id]
    assert inner == ([] if name in ("pi", "acp") else ["echo inner"])
    assert_usage(name, outcome, {"pi": 2, "codex": 5}.get(name, 4))


async def test_the_safety_options_are_taken_but_not_compared_and_no_handler_is_called(name):
    asked = []
    confines = {} if name == "acp" else {"sandbox": Sandbox(hide=["x"]), "trust_project": True}
    usual = await play(name, scenes.SHELL)
    for options in ({"sandbox": False}, {"on_approval": asked.append, **confines}):
        assert await play(name, scenes.SHELL, **options) == usual
    assert asked == []


async def test_a_retry(name):
    events, outcome = await play(name, scenes.RETRY)
    if name == "acp":  # the protocol has no word for a retry; what was sent of "half" stands
        said = "".join(event.text for event in of_kind(events, TextDelta))
        assert result_of(outcome).output == said in ("halfwhole", "whole")
    else:
        assert result_of(outcome).output == "whole"
        [retry] = of_kind(events, Retrying)
        standing = [e.text for e in of_kind(events, TextDelta) if e.message_id != retry.message_id]
        assert standing == ["whole"]


async def test_an_api_error(name):
    events, outcome = await play(name, scenes.API_ERROR)
    assert "scripted 400" in failure_of(outcome, "model").message
    assert of_kind(events, TextDelta) == []


async def test_a_schema(name):
    events, outcome = await play(name, scenes.SCHEMA)
    assert result_of(outcome).structured == scenes.Review(True, ["small"])
    assert of_kind(events, ToolCall) == []
    assert_usage(name, outcome, 1)


def test_it_holds_no_instructions_and_no_path_of_the_machine_that_made_it(name):
    text = scenes.transcript(name).read_text()
    assert not re.findall(r'"role": "(?:system|developer)"|"availableCommands"', text)
    assert not re.findall(r"(?<![\w>])/(?:home|root|Users|tmp|opt|var)/|node_modules", text)
