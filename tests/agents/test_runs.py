"""A cold run: events, answers, options, schemas, resume and fork."""

import json

import pytest
import trio

import orca_trio
from orca_trio import (
    Failed,
    Started,
    StructuredOutputValidationFailed,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
    flow,
    loop,
    times,
)
from orca_trio.adapter import Wrapper
from orca_trio.testing import Answer, Delegate, Say, Shell, Think, WriteFile
from tests.agents.conftest import BACKENDS
from tests.agents.helpers import PNG, Verdict, alt_model, kinds, tokens, tokens_of, turns
from tests.support import collect, failure_of, result_of

pytestmark = pytest.mark.agents


def only(events, kind):
    [event] = [event for event in events if isinstance(event, kind)]
    return event


async def test_one_script_gives_the_same_events_answer_and_tokens(name, agent, model):
    prompt = model.prompt(Think("hmm"), Shell("echo hi | tee made.txt"), Say("é\u2028!", repeat=2))
    events, outcome = await collect(agent, prompt)
    result = result_of(outcome)
    assert kinds(events) == [
        *("Started", "ThinkingDelta", "ToolCall", "ToolResult", "UsageUpdate"),
        *("TextDelta", "TextDelta", "UsageUpdate"),
    ]
    assert (result.backend, result.output, result.denials) == (name, "é\u2028!é\u2028!", ())
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == result.output
    assert only(events, ThinkingDelta).text == "hmm"
    assert only(events, Started).session_id == result.session_id
    call, returned = only(events, ToolCall), only(events, ToolResult)
    assert call.input["command"] == "echo hi | tee made.txt"
    assert (returned.id, returned.output.strip(), returned.is_error) == (call.id, "hi", False)
    assert (model.workdir / "made.txt").read_text() == "hi\n"
    assert tokens(result.usage) == tokens_of(2)
    assert [e.usage for e in events if isinstance(e, UsageUpdate)][-1] == result.usage
    # Codex has no price of its own, and no price list has the scripted model.
    assert result.usage.cost_usd is None if agent.tag == "codex" else result.usage.cost_usd > 0


async def test_tools_work_in_cwd_with_env_and_a_failing_command_is_an_error(agent, model):
    elsewhere = model.workdir / "sub folder"
    elsewhere.mkdir()
    prompt = model.prompt(
        WriteFile(elsewhere / "edited.txt", "by the tool\n"),
        Shell('echo "$GREETING" > said.txt; exit 3'),
        Say("ok"),
    )
    env = {"GREETING": "hello", "PWD": str(model.home), "CLAUDECODE": "1"}
    events, outcome = await collect(agent, prompt, cwd=elsewhere, env=env)
    assert result_of(outcome).output == "ok"
    assert (elsewhere / "edited.txt").read_text() == "by the tool\n"
    assert (elsewhere / "said.txt").read_text() == "hello\n"
    assert [e.is_error for e in events if isinstance(e, ToolResult)] == [False, True]


async def test_model_effort_system_prompt_and_images_reach_the_model(name, agent, model):
    (model.home / "dot.png").write_bytes(PNG)
    system_prompt = "Speak like a ship's cook. " * 8000
    async with agent.warm() as warm:
        options = {"model": alt_model(name), "system_prompt": system_prompt}
        images = [model.home / "dot.png"]
        result_of(await warm.run(model.prompt(Say("a")), effort="high", images=images, **options))
        result_of(await warm.run(model.prompt(Say("b")), effort="low", **options))
    high, low = turns(model)
    assert high.model == "scripted-alt"
    assert system_prompt.strip() in high.text
    assert len(high.text) > len(system_prompt) + 500, "the CLI's own prompt is kept"
    assert "image/png" in json.dumps(high.body)
    assert "image/png" not in json.dumps(low.body)
    settings = ("thinking", "reasoning", "output_config", "effort")
    assert [high.body.get(key) for key in settings] != [low.body.get(key) for key in settings]


async def test_a_prompt_is_text(agent, model):
    (model.workdir / "private.txt").write_text("the inlined words")
    openings = ["/clear", "/help me", "--version", "!touch banged", "see @private.txt", "x" * 10**6]
    async with agent.warm() as warm:
        for opening in openings:
            prompt = model.prompt(Say("read"), text=opening)
            assert result_of(await warm.run(prompt)).output == "read"
            assert prompt in turns(model)[-1].text
    assert not any("the inlined words" in request.text for request in model.requests)
    assert not (model.workdir / "banged").exists()


async def test_a_schema_gives_a_typed_value(agent, model):
    answer = {"approved": True, "reasons": ["tidy"], "score": 4}
    a_dict = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    async with agent.warm() as warm:
        events, outcome = await collect(warm, model.prompt(Answer(answer)), schema=Verdict)
        assert result_of(outcome).structured == Verdict(True, ["tidy"], 4)
        assert "ToolCall" not in kinds(events)
        assert "reasons" in json.dumps(turns(model)[0].body)
        plain = await warm.run(model.prompt(Answer({"n": 1})), schema=a_dict)
        assert result_of(plain).structured == {"n": 1}
        listed = await warm.run(model.prompt(Answer({"value": [1, 2]})), schema=list[int])
        assert result_of(listed).structured == [1, 2]


async def test_a_wrong_answer_is_repaired_or_fails(agent, model):
    right = Answer({"approved": False, "reasons": [], "score": 1})
    async with agent.warm() as warm:
        prompt = model.prompt(Say("Looks fine to me."), right)
        result = result_of(await warm.run(prompt, schema=Verdict))
        assert result.structured == Verdict(False, [], 1)
        assert tokens(result.usage) == tokens_of(len(turns(model, prompt)))
        wrong = await warm.run(model.prompt(*[Answer({"approved": "yes"})] * 12), schema=Verdict)
    assert isinstance(wrong, Failed), wrong
    assert isinstance(wrong.error, StructuredOutputValidationFailed), wrong
    assert wrong.error.issues[0].startswith("$")


async def test_resume_remembers_and_fork_leaves_the_original_alone(agent, model):
    original = result_of(await agent.run(model.prompt(Say("noted"), text="The word is quince.")))
    forked = result_of(
        await agent.run(
            model.prompt(Say("f"), text="medlar"), resume=original.session_id, fork=True
        )
    )
    assert "quince" in turns(model)[-1].text
    assert forked.session_id != original.session_id
    resumed = result_of(
        await agent.run(model.prompt(Say("r")), resume=original.session_id, system_prompt="Rhyme.")
    )
    assert resumed.session_id == original.session_id
    assert "quince" in turns(model)[-1].text
    assert "Rhyme." in turns(model)[-1].text
    assert "medlar" not in turns(model)[-1].text
    assert tokens(forked.usage) == tokens(resumed.usage) == tokens_of(1)
    assert resumed.usage.cost_usd == pytest.approx(original.usage.cost_usd)


async def test_an_unknown_session_is_not_found(agent, model):
    async with agent.warm() as warm:
        for unknown in ("0e0e0e0e-0e0e-4e0e-8e0e-0e0e0e0e0e0e", "nonsense", "../a/b"):
            failure_of(await warm.run("go on", resume=unknown), "session_not_found")
        failure_of(await warm.run("go on", resume="nonsense", fork=True), "session_not_found")
    assert turns(model) == []


async def test_a_subagent_is_marked_and_counted(name, agent, model):
    task = model.prompt(Shell("touch by-subagent"), Say("inner answer"))
    events, outcome = await collect(agent, model.prompt(Delegate(task), Say("outer answer")))
    result = result_of(outcome)
    assert result.output == "outer answer"
    assert tokens(result.usage) == tokens_of(len(turns(model)))
    own = [e.text for e in events if isinstance(e, TextDelta) and e.parent_id is None]
    assert own == ["outer answer"]
    if name == "pi":  # it has no subagents, so the call fails
        assert only(events, ToolResult).is_error
    else:
        assert (model.workdir / "by-subagent").exists()
        assert any(isinstance(e, ToolCall) and e.parent_id for e in events)


async def test_eight_at_once_on_mixed_backends_on_a_new_home(model):
    answers = {}

    async def ask(number, name):
        backend = getattr(orca_trio, name)(**model.options)
        answers[number] = result_of(await backend.run(model.prompt(Say(f"#{number}")))).output

    async with trio.open_nursery() as nursery:
        for number, name in enumerate(BACKENDS * 2):
            nursery.start_soon(ask, number, name)
    assert answers == {number: f"#{number}" for number in range(8)}


class FollowsUp(Wrapper):
    def __init__(self, inner, follow_up):
        super().__init__(inner)
        self.follow_up = follow_up

    async def drive(self, turn):
        first = (await super().drive(turn.replace(f"Quince. {turn.prompt}"))).unwrap()
        return await super().drive(turn.replace(self.follow_up, resume=first.session_id))


async def test_a_wrapper_keeps_access_and_is_counted_once_however_it_is_used(name, model):
    inner = getattr(orca_trio, name)(**model.options, access="read-only")
    agent = FollowsUp(inner, model.prompt(Say("followed")))
    task = model.prompt(WriteFile("made", "x"), Say("tried"))
    async with flow() as spent:
        outcomes = [await agent.run(task)]
        async with agent.warm() as warm, warm.session() as session:
            outcomes += [await warm.run(task), await session.run(task), await session.run(task)]
        assert (await loop("once").reason(agent, task).until(times(1)).run()).unwrap().converged
    assert [result_of(outcome).output for outcome in outcomes] == ["followed"] * 4
    assert not (model.workdir / "made").exists()
    assert len(turns(model, "Quince.")) == len(turns(model)) == 15
    assert tokens(spent.usage) == tokens_of(15)
