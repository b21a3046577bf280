"""Wrappers, policies, prices, steering, MCP servers and embedding."""

import asyncio

import trio

from benchmarks.features.cases import case, succeed
from orca_trio import (
    Allow,
    BackendFailed,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    fallback,
    flow,
    retry,
    run_from_asyncio,
    stage,
    to_json,
)
from orca_trio.adapter import Wrapper, load_prices, priced
from orca_trio.testing import CallTool, FakeBackend, FakeClaude, Say, WriteFile

OVERLOADED = BackendFailed("fake", "try later", "rate_limited", retry_after=0)


def always(reply):
    return FakeBackend(lambda call: reply)


def calls(count):
    """The events of so many tool calls, none of which is run."""
    pairs = ((ToolCall(str(n), "Read", {"n": n}), ToolResult(str(n), "text")) for n in range(count))
    return [event for pair in pairs for event in pair]


@case("{} runs, bare", 20, 200)
async def bare(count, watch):
    async with watch:
        for _ in range(count):
            await succeed(always("ok"))


@case("{} runs in a wrapper, retry and fallback", 20, 200)
async def wrapped(count, watch):
    agent = Wrapper(fallback(retry(always("ok")), always("spare")))
    async with watch:
        for _ in range(count):
            await succeed(agent)


@case("retry, {} failed attempts", 10, 500)
async def retries(count, watch):
    agent = retry(FakeBackend(*[OVERLOADED] * count, "ok"), attempts=count + 1)
    async with watch:
        await succeed(agent)


@case("fallback, past {} backends", 2, 100)
async def fallbacks(count, watch):
    agent = fallback(*(always(OVERLOADED) for _ in range(count)), always("ok"))
    async with watch:
        await succeed(agent)


@case("fallback, a session of {} turns", 20, 1000)
async def long_session(count, watch):
    async with watch, fallback(always("ok"), always("spare")).session() as session:
        for _ in range(count):
            await succeed(session)


async def edits(count, watch, **options):
    prompt = FakeClaude.prompt(*(WriteFile(f"{n}.txt", "text") for n in range(count)), Say("ok"))
    async with FakeClaude(**options).session() as session:
        await succeed(session)
        async with watch:
            assert not (await succeed(session, prompt)).denials


@case("{} edits, no policy", 10, 300)
async def no_policy(count, watch):
    await edits(count, watch)


@case("{} edits, a plain on_approval", 10, 300)
async def plain_policy(count, watch):
    await edits(count, watch, on_approval=lambda request: Allow())


async def prices(count, watch, model):
    await load_prices()
    priced(Usage(input=1), model)  # the first call builds an index
    async with watch:
        for number in range(count):
            usage = priced(Usage(input=1000 + number, output=100, cache_read=5000), model)
            await trio.lowlevel.checkpoint()
    return usage.cost_usd


@case("{} prices, a listed model", 10, 1000)
async def listed_prices(count, watch):
    assert await prices(count, watch, "claude-sonnet-4-5") > 0


@case("{} prices, an unlisted model", 10, 1000)
async def unlisted_prices(count, watch):
    assert await prices(count, watch, "a-model-of-our-own") is None


async def steer(count, watch, script):
    async with watch, FakeBackend(lambda call: script).autonomous("go") as convo:
        for number in range(count):
            (await convo.send(f"message {number}")).unwrap()
        assert (await convo.await_result()).type == "success"
    assert sum([isinstance(event, UserMessage) async for event in convo.events()]) == count


@case("send, {} messages as the agent works", 50, 5000)
async def sends(count, watch):
    await steer(count, watch, [*calls(count), "ok"])


@case("send, {} messages, and then a retry", 50, 5000)
async def sends_and_retry(count, watch):
    async def speak() -> None:
        """Send the messages."""
        for number in range(count):
            (await convo.send(f"message {number}")).unwrap()

    agent = retry(FakeBackend([CallTool("speak"), OVERLOADED], "ok", tools=[speak]))
    async with watch, agent.autonomous("go") as convo:
        assert (await convo.await_result()).result.output == "ok"


@case("mcp_servers, a cold run with {}", 1, 100)
async def mcp_servers(count, watch):
    servers = {f"s{n}": {"command": "true", "env": {"KEY": f"key-{n:020}"}} for n in range(count)}
    async with watch:
        await succeed(FakeClaude(Say("ok")), mcp_servers=servers)


async def finished(deltas):
    async with FakeClaude(Say("token", repeat=deltas)).autonomous("go") as convo:
        await convo.await_result()
    return convo


@case("events(start=), the last 100 of {}", 1000, 100_000, repeats=1)
async def late_start(count, watch):
    convo = await finished(count)
    async with watch:
        assert len([event async for event in convo.events(start=count - 100)]) >= 100


@case("events() and to_json, {} events", 1000, 50_000, repeats=1)
async def json_events(count, watch):
    convo = await finished(count)
    async with watch:
        async for event in convo.events():
            to_json(event)


@case("to_json, a tool result of {} MB", 1, 10)
async def json_result(megabytes, watch):
    event = ToolResult("1", "é of output\n" * (megabytes * 10**6 // 13))
    async with watch:
        to_json(event)


@case("run_from_asyncio, {} runs one by one", 20, 200)
async def from_asyncio(count, watch):
    async def main():
        for _ in range(count):
            await run_from_asyncio(succeed, always("ok"))

    async with watch:  # in a thread, since one has only one Trio run, so no stall is seen
        await trio.to_thread.run_sync(asyncio.run, main())


@case("on_event, {} stages of 20 tool calls", 10, 300)
async def on_event(count, watch):
    records, agent = [], always([*calls(20), "ok"])
    async with watch, flow(on_event=records.append):
        for number in range(count):
            await stage(f"stage {number}", succeed, agent)
    assert len(records) >= 2 * count
