"""Spans, through OpenTelemetry's SDK. A process can set a provider only once."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.features.cases import case, succeed
from orca_trio import flow, stage
from orca_trio.testing import CallTool, FakeBackend

trace.set_tracer_provider(TracerProvider())


async def nothing() -> None:
    """Do nothing."""


@case("{} stages with a run", 20, 500)
async def stages(count, watch):
    agent = FakeBackend(lambda call: "ok")
    async with watch, flow():
        for number in range(count):
            await stage(f"stage {number}", succeed, agent)


@case("a run with {} calls of a Python tool", 20, 2000)
async def tool_calls(count, watch):
    agent = FakeBackend([CallTool("nothing")] * count, tools=[nothing])
    async with watch:
        await succeed(agent)
