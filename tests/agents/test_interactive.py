"""Approvals, questions and Python tools."""

import contextvars

import pytest
import trio

from orca_trio import Allow, Cancelled, Denial, Deny, Question, ToolCall, ToolResult
from orca_trio.testing import Ask, CallTool, Delegate, Say, Shell, WriteFile
from tests.agents.helpers import converse, turns
from tests.support import collect, failure_of, result_of

pytestmark = pytest.mark.agents

who = contextvars.ContextVar("who")


async def test_each_command_and_edit_is_put_to_the_handler(agent, model):
    asked = []

    async def on_approval(request):
        asked.append(request)
        return Deny("not that one") if "refused" in str(request.input) else Allow()

    prompt = model.prompt(
        Shell("ls"),
        Shell("touch allowed-shell"),
        Shell("touch refused-shell"),
        WriteFile(model.workdir / "allowed-edit", "x\n"),
        WriteFile(model.workdir / "refused-edit", "x\n"),
        Say("finished"),
    )
    async with agent.session() as session:
        result = result_of(await converse(session, prompt, on_approval=on_approval))
        assert "not that one" in turns(model)[-1].text
        result_of(await session.run(model.prompt(Shell("touch unasked"))))
    assert result.output == "finished"
    assert len(asked) == 5
    assert [request.input["command"] for request in asked[:2]] == ["ls", "touch allowed-shell"]
    assert result.denials == tuple(Denial(asked[n].tool, "not that one") for n in (2, 4))
    made = {path.name for path in model.workdir.iterdir()}
    assert made == {".git", "allowed-shell", "allowed-edit", "unasked"}


async def test_a_subagent_is_asked_too_and_read_only_is_not_lifted(name, agent, model):
    asked = []

    async def allow(request):
        asked.append(request.input.get("command"))
        return Allow()

    async with agent.warm() as warm:
        task = model.prompt(Shell("touch by-subagent"))
        result_of(await converse(warm, model.prompt(Delegate(task)), on_approval=allow))
        assert ("touch by-subagent" in asked) == (name != "pi")  # which has no subagents
        writes = model.prompt(Shell("touch lifted"), WriteFile(model.workdir / "lifted", "x\n"))
        result_of(await converse(warm, writes, on_approval=allow, access="read-only"))
    assert not (model.workdir / "lifted").exists()


async def test_a_handler_that_raises_or_is_cancelled_denies_the_call(agent, model):
    waiting, ended = trio.Event(), []

    async def raises(request):
        raise KeyError("oops")

    async def waits(request):
        waiting.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.append(True)

    async with agent.session() as session:
        outcome = await converse(session, model.prompt(Shell("touch no")), on_approval=raises)
        assert isinstance(failure_of(outcome, "internal").__cause__, KeyError)
        async with session.interactive(model.prompt(Shell("touch no")), on_approval=waits) as convo:
            await waiting.wait()
            await convo.cancel("never mind")
        assert (convo.outcome, ended) == (Cancelled("never mind"), [True])
        assert result_of(await session.run(model.prompt(Say("still here")))).output == "still here"
    assert not (model.workdir / "no").exists()


async def test_questions_reach_a_handler_and_never_block_without_one(agent, model):
    asked = []

    async def on_question(question):
        asked.append(question)
        return "neither: quince"

    script = (Ask("Which fruit?", ["apple", "pear"]), Say("thanks"))
    async with agent.warm() as warm:
        result_of(await converse(warm, model.prompt(*script), on_question=on_question))
        assert "neither: quince" in turns(model)[-1].text
        assert result_of(await warm.run(model.prompt(*script))).output == "thanks"
    assert asked == [Question("Which fruit?", ("apple", "pear"))]


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b + 40000


async def whoami() -> str:
    """Say who started the run."""
    return f"it was {who.get()}"


def explode() -> None:
    """Fail."""
    raise ValueError("the fuse was lit")


async def test_python_tools(agent, model):
    prompt = model.prompt(
        CallTool("add", {"a": 2, "b": 3}),
        CallTool("whoami"),
        CallTool("add", {"a": "two"}),
        CallTool("explode"),
        Say("finished"),
    )
    who.set("the test")
    events, outcome = await collect(agent, prompt, tools=[add, whoami, explode], access="read-only")
    assert result_of(outcome).output == "finished"
    assert result_of(outcome).denials == ()
    calls = [event for event in events if isinstance(event, ToolCall)]
    results = [event for event in events if isinstance(event, ToolResult)]
    assert [call.name for call in calls] == ["add", "whoami", "add", "explode"]
    assert [result.is_error for result in results] == [False, False, True, True]
    assert [result.output for result in results[:2]] == ["40005", "it was the test"]
    assert "the fuse was lit" in turns(model)[-1].text
    assert "Add two numbers." in str(turns(model)[0].body)
    again = model.prompt(CallTool("add", {"a": 8}))
    result_of(await agent.run(again, tools=[add], resume=outcome.session_id))
    assert "40009" in turns(model)[-1].text


async def test_tools_are_private_to_their_conversation_and_cancelled_with_it(agent, model):
    entered, ended = trio.Event(), []

    async def linger() -> None:
        """Wait."""
        entered.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.append(who.get())

    async with agent.warm() as warm, trio.open_nursery() as nursery:
        who.set("the first")
        convo = warm.start_soon(nursery, model.prompt(CallTool("linger")), tools=[linger])
        await entered.wait()
        for tools in ([add], []):
            prompt = model.prompt(CallTool("linger"), Say("not found"))
            assert result_of(await warm.run(prompt, tools=tools)).output == "not found"
            offered = turns(model, prompt)[0].tools
            assert not any(tool.endswith("linger") for tool in offered)
            assert any(tool.endswith("add") for tool in offered) == bool(tools)
        await convo.cancel()
        assert ended == ["the first"]
        who.set("the second")
        result_of(await warm.run(model.prompt(CallTool("whoami")), tools=[whoami]))
        assert "it was the second" in turns(model)[-1].text
