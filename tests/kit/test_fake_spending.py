"""FakeBackend spends tokens and requests as a real agent does: one response at a time."""

import pytest

from orca_trio import Cancelled, Limits, TextDelta, ToolResult, Usage, UsageUpdate, flow, retry
from orca_trio.testing import Delegate, FakeBackend, HttpError, Think, UsageLimit, WriteFile
from tests.support import collect, failure_of, result_of

NOTES = [WriteFile(str(number), "") for number in range(5)]


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda: "".join(sorted(path.name for path in tmp_path.iterdir()))


@pytest.mark.parametrize(
    "script",
    [NOTES[:3], [*NOTES[:2], Think("hm"), NOTES[2], "ok"], [*NOTES[:3], lambda call: "ok"]],
)
async def test_each_response_reports_its_share_after_its_tool(written, script):
    usage = Usage(1000, 100, 10, 20, cost_usd=1.0)
    events, outcome = await collect(FakeBackend(script, usage=usage), "go")
    reports = [event.usage for event in events if isinstance(event, UsageUpdate)]
    assert [report.total for report in reports] == [113, 339, 678, 1130]
    assert [report.cost_usd for report in reports] == pytest.approx([0.1, 0.3, 0.6, 1])
    order = [type(event) for event in events if isinstance(event, ToolResult | UsageUpdate)]
    assert order == [ToolResult, UsageUpdate] * 3 + [UsageUpdate]
    assert outcome.usage == usage


async def test_a_script_that_grows_still_costs_the_same(written):
    fake = FakeBackend([NOTES[0], lambda call: NOTES])
    events, outcome = await collect(fake, "go")
    totals = [event.usage.total for event in events if isinstance(event, UsageUpdate)]
    assert (len(totals), totals, outcome.usage) == (7, sorted(totals), fake.usage)


@pytest.mark.parametrize("budget", [{"token_budget": 150}, {"cost_budget": 1.5}])
async def test_a_budget_stops_a_run_between_two_steps(written, budget):
    async with flow(**budget) as spent:
        outcome = await FakeBackend(NOTES, usage=Usage(2100, cost_usd=21)).run("go")
    assert isinstance(outcome, Cancelled)
    assert (written(), spent.usage.total) == ("01", 300)


async def test_a_script_with_its_own_usage_pays_only_then(written):
    async with flow(token_budget=1):
        outcome = await FakeBackend([*NOTES, "ok", UsageUpdate(Usage(7))]).run("go")
    assert (result_of(outcome).usage, written()) == (Usage(7), "01234")


async def test_the_last_requests_tool_runs_and_the_session_carries_on(written):
    three = Limits(requests=3)
    async with FakeBackend([*NOTES, "finished"], usage=Usage(2100)).session() as session:
        outcome = await session.run("go", limits=three)
        assert not failure_of(outcome, "limit").retryable
        assert (written(), outcome.usage) == ("012", Usage(600))
        assert result_of(await session.run("Carry on.", limits=three)).output == "finished"
    assert written() == "01234"


@pytest.mark.parametrize(
    ("script", "needed"),
    [
        (NOTES[:2], 3),
        ([Think("hm"), NOTES[0], Think("hm"), "ok"], 2),
        ([NOTES[0], HttpError(500, times=2), "ok"], 2),
        ([NOTES[0], UsageLimit(times=1), NOTES[1], "ok"], 3),
        ([NOTES[0], TextDelta("o"), TextDelta("k")], 2),
        ([Delegate("look"), "ok"], 3),
    ],
)
async def test_what_counts_as_a_request(written, autojump_clock, script, needed):
    result_of(await retry(FakeBackend(script)).run("go", limits=Limits(requests=needed)))
    short = await retry(FakeBackend(script)).run("go", limits=Limits(requests=needed - 1))
    assert "Limits.requests" in failure_of(short, "limit").message


async def test_a_repair_needs_a_request_too():
    outcome = await FakeBackend("prose", "[1]").run(
        "go", schema=list[int], limits=Limits(requests=1)
    )
    assert "Limits.requests" in failure_of(outcome, "limit").message
