"""The program that wrote `tests/stores/fixtures/v1-flow`, when format 1 was released."""

from orca_trio import Err, Ok, Result, flow, loop, or_throw, stage, times
from orca_trio.testing import FakeBackend


async def program(store, agent, request, *, cycles, finish):
    async def build() -> Result[str, str]:
        await stage("code", agent.run, "code")
        async with flow(token_budget=10_000) as inner:
            await agent.run("polish")
        return Ok(str(inner.usage.total)) if finish else Err("not yet")

    counting = loop("count", int).reason(agent, "count").step("add", lambda n: n + 1)
    async with flow(store=store, token_budget=10_000) as spent:
        plan = await stage("plan", agent.run, request)
        count = await counting.until(times(3)).guard(max_iterations=cycles).run(0, store=store)
        built = await stage("build", build)
    counted = or_throw(count)
    return plan.result.output, counted.state, counted.usage.total, built, spent.usage.total


def echo():
    return FakeBackend(lambda call: call.prompt)
