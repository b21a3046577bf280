import functools

import pytest

from orca_trio import (
    FlowRecord,
    TextDelta,
    WorkEnded,
    WorkStarted,
    flow,
    loop,
    stage,
    times,
)
from orca_trio.testing import FakeBackend

from .support import CRASH, job


async def test_it_gets_every_record_with_its_job_path_and_run(tmp_path):
    records, agent = [], FakeBackend("a plan", CRASH)
    twice = loop("fix").reason(agent, "Fix it.").until(times(2))
    async with job(tmp_path, on_event=records.append):
        await stage("build", twice.run, returns=object)

    assert {(type(each), each.job) for each in records} == {(FlowRecord, "nightly")}
    assert [each.time for each in records] == sorted(each.time for each in records)
    told = []
    for record in records:
        match record.what:
            case WorkStarted(kind, name):
                told.append((record.path, kind, name))
            case WorkEnded(kind, _, status):
                told.append((record.path, kind, status))
    first, second = ("build", "fix #1"), ("build", "fix #2")
    assert told == [
        ((), "flow", "nightly"),
        (("build",), "stage", "build"),
        *((first, "cycle", "fix"), (first, "run", "fake")),
        *((first, "run", "done"), (first, "cycle", "done")),
        *((second, "cycle", "fix"), (second, "run", "fake")),
        *((second, "run", "failed"), (second, "cycle", "failed")),
        (("build",), "loop", "failed"),
        (("build",), "stage", "failed"),
        ((), "flow", "done"),
    ]
    [said] = [each for each in records if isinstance(each.what, TextDelta)]
    started, *_, ended = (each.what for each in records if each.run_id == said.run_id)
    assert (said.what.text, said.path, started.prompt) == ("a plan", first, "Fix it.")
    assert (ended.outcome.result.output, ended.usage.total) == ("a plan", 110)


@pytest.mark.parametrize("error", [ValueError("oops"), SystemExit("oops")])
async def test_one_that_raises_is_logged_once_and_misses_nothing(error, caplog):
    seen, expected = [], []

    def broken(record):
        seen.append(record)
        raise error

    async with flow(on_event=broken), flow(on_event=expected.append, token_budget=1000) as running:
        outcome = await FakeBackend("fine").run("Go.")
    assert (outcome.result.output, running.usage.total) == ("fine", 110)
    assert seen[1:-1] == expected != []
    assert ["oops" in each.message for each in caplog.records] == [True]


async def _watch(record):
    pass


class _Watcher:
    async def __call__(self, record):
        pass


@pytest.mark.parametrize("watcher", [_watch, functools.partial(_watch), _Watcher()])
def test_an_async_one_is_refused(watcher):
    with pytest.raises(TypeError, match="plain function"):
        flow(on_event=watcher)


async def test_one_that_only_gives_a_coroutine_is_logged(caplog):
    async with flow(on_event=lambda record: _watch(record)):
        await FakeBackend("fine").run("Go.")
    assert "plain function" in caplog.text
