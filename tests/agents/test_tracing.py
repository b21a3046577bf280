"""Spans nest rightly whatever the order in which a CLI announces a call and asks for its tool."""

import pytest

from orca_trio.testing import CallTool, Say, Shell
from tests.spans import Spans
from tests.support import result_of

pytestmark = pytest.mark.agents


async def test_each_call_has_one_span_and_a_python_tool_runs_inside_it(name, agent, model):
    spans = Spans()

    async def look(at: str) -> str:
        """Look somewhere."""
        with spans.own(f"at {at}"):
            return "nothing"

    calls = [CallTool("look", {"at": place}) for place in "ab"]
    prompt = model.prompt(*calls, Shell("echo unrecorded"), Say("unrecorded"))
    async with agent.warm() as warm:
        with spans.own("request"):
            result = result_of(await warm.run(prompt, tools=[look]))
    run = f"request > invoke_agent {name}"
    [shell] = (
        span for span in spans.ended if span.attributes.get("orca_trio.tool.kind") == "shell"
    )
    looks = [f"{run} > execute_tool look > at {place}" for place in "ab"]
    assert spans.lineages() == sorted([*looks, f"{run} > {shell.name}"])
    tools = [span.attributes for span in spans.ended if span.name.startswith("execute_tool")]
    assert all(
        tool["gen_ai.tool.call.id"] and tool["orca_trio.outcome"] == "done" for tool in tools
    )
    attributes = spans[f"invoke_agent {name}"].attributes
    assert attributes["gen_ai.usage.input_tokens"] == result.usage.total - result.usage.output > 0
    assert "unrecorded" not in spans.text()
